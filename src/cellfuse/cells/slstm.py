"""The sLSTM of Beck et al.'s xLSTM."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import saveable
from .checks import check_sizes
from .layer import Layer
from .linear import Linear, weight


@saveable
class SLSTMState(NamedTuple):
    """Memory c and normaliser n, both divided by exp(m) so that they cannot overflow, and output h."""

    c: Any
    n: Any
    m: Any
    h: Any


class SLSTMCell(Layer):
    """An LSTM with an exponential input gate and a normaliser. Units see only their own head's output.

    i, j, f, o = x · kernel + bias + h · recurrent_kernel, head by head
    c' = σ(f + forget_bias)·c + exp(i)·tanh(j);  n' = σ(f + forget_bias)·n + exp(i);  h' = σ(o)·c'/n'
    """

    def __init__(
        self, input_size: int, num_units: int, *, num_heads: int = 1, forget_bias: float = 1.0
    ) -> None:
        super().__init__(input_size, num_units)
        check_sizes(num_heads=num_heads)
        if num_units % num_heads:
            raise ValueError(f"num_heads must divide num_units; got {num_heads} and {num_units}.")
        self.num_heads, self.forget_bias = num_heads, forget_bias
        self.state_size = SLSTMState(*[num_units] * 4)
        width = num_units // num_heads
        self.input = Linear(input_size, 4 * num_units)
        self.recurrent_kernel = weight(num_heads, width, 4 * width)
        self.recurrent_rows = {"recurrent_kernel": 0}

    def forward(self, x: Tensor, state: SLSTMState) -> tuple[Tensor, SLSTMState]:  # [B, I], 4 × [B, H]
        c, n, m, h = state
        heads = (self.num_heads, -1)
        recurrent = torch.einsum("bhd,hde->bhe", h.unflatten(1, heads), self.recurrent_kernel)
        gates = self.input(x).unflatten(1, heads) + recurrent
        i, j, f, o = (gate.flatten(1) for gate in gates.chunk(4, -1))
        log_f = F.logsigmoid(f + self.forget_bias) + m
        m = torch.where(n == 0, i, torch.maximum(i, log_f))  # an empty memory has no scale yet
        i, f = (i - m).exp(), (log_f - m).clamp(max=0).exp()
        c, n = f * c + i * j.tanh(), f * n + i
        h = o.sigmoid() * c / n
        return h, SLSTMState(c, n, m, h)
