"""Cells that no vendor has a kernel for, written as their users write them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..cells.base import RNNCell

Pair = tuple[Tensor, Tensor]


class _Spike(torch.autograd.Function):
    """A step function, with the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return g / (1 + 10 * excess.abs()) ** 2


class Spiking(RNNCell):
    """Leaky integrate-and-fire neurons that hear each other: v' = 0.9v + Wx + Us − s;  s' = [v' > 1]"""

    def __init__(self, input_size: int, num_units: int) -> None:
        super().__init__()
        self.state_size = (num_units, num_units)
        self.W, self.U = nn.Linear(input_size, num_units), nn.Linear(num_units, num_units, bias=False)

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        potential, spikes = state
        potential = 0.9 * potential + self.W(x) + self.U(spikes) - spikes.detach()
        spikes = _Spike.apply(potential - 1)
        return spikes, (potential, spikes)


class WorldModel(RNNCell):
    """A recurrent state-space model. It gives its belief, a sample, and the prior's and posterior's moments.

    The input stands for both the action and the embedded observation.
    """

    def __init__(self, input_size: int, num_units: int, latents: int = 32) -> None:
        super().__init__()

        def head(width: int) -> nn.Module:
            return nn.Sequential(nn.Linear(width, num_units), nn.ELU(), nn.Linear(num_units, 2 * latents))

        self.state_size = (num_units, latents)
        self.embed, self.gru = nn.Linear(latents + input_size, num_units), nn.GRUCell(num_units, num_units)
        self.prior, self.posterior = head(num_units), head(num_units + input_size)

    def forward(self, x: Tensor, state: Pair) -> tuple[tuple[Tensor, ...], Pair]:
        belief, sample = state
        belief = self.gru(F.elu(self.embed(torch.cat([sample, x], 1))), belief)
        posterior = self.posterior(torch.cat([belief, x], 1))
        mean, spread = posterior.chunk(2, 1)
        sample = mean + (F.softplus(spread) + 0.1) * torch.randn_like(mean)
        return (belief, sample, self.prior(belief), posterior), (belief, sample)


class MinGRU(RNNCell):
    """z = σ(Zx);  h' = (1 − z)·h + z·Wx"""

    def __init__(self, input_size: int, num_units: int) -> None:
        super().__init__()
        self.state_size, self.gates = num_units, nn.Linear(input_size, 2 * num_units)

    def forward(self, x: Tensor, h: Tensor) -> Pair:
        z, new = self.gates(x).chunk(2, 1)
        h = (1 - z.sigmoid()) * h + z.sigmoid() * new
        return h, h
