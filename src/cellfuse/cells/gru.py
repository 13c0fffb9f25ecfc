"""Gated recurrent units. A kernel's gate order is r (reset), u (update)."""

from functools import partial

import torch
from torch import Tensor, nn

from .checks import Activation, check_activation
from .layer import Layer
from .linear import Initializer, Linear


class GRUCell(Layer):
    """Cho et al.'s GRU, which resets the state before the product. `torch.nn.GRU` does so after it.

    r, u = σ([x, h] · W + b);  n = activation([x, r·h] · Wn + bn);  h' = u·h + (1 − u)·n
    """

    def __init__(
        self,
        input_size: int,
        num_units: int,
        *,
        activation: Activation | None = None,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, num_units)
        self.activation = check_activation(activation)
        sizes = [input_size, num_units]
        linear = partial(Linear, kernel_initializer=kernel_initializer, bias_initializer=bias_initializer)
        self.gates = linear(sizes, 2 * num_units, bias_start=1.0)
        self.candidate = linear(sizes, num_units)
        self.recurrent_rows = {"gates.kernel": input_size, "candidate.kernel": input_size}
        self.to(dtype=dtype)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:  # [B, I], [B, H]
        r, u = self.gates(x, h).sigmoid().chunk(2, -1)
        n = self.activation(self.candidate(x, r * h))
        h = n + u * (h - n)
        return h, h


class CudnnCompatibleGRUCell(Layer):
    """The GRU of cuDNN and `torch.nn.GRU`, which resets after the product.

    r, u = σ([x, h] · W + b);  n = tanh(x · Wx + bx + r·(h · Wh + bh));  h' = u·h + (1 − u)·n
    """

    def __init__(
        self,
        input_size: int,
        num_units: int,
        *,
        kernel_initializer: Initializer | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, num_units)
        self.gates = Linear(
            [input_size, num_units], 2 * num_units, bias_start=1.0, kernel_initializer=kernel_initializer
        )
        self.candidate = nn.ModuleDict(
            {
                "input_projection": Linear(input_size, num_units, kernel_initializer=kernel_initializer),
                "hidden_projection": Linear(num_units, num_units, kernel_initializer=kernel_initializer),
            }
        )
        self.recurrent_rows = {"gates.kernel": input_size, "candidate.hidden_projection.kernel": 0}
        self.to(dtype=dtype)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:  # [B, I], [B, H]
        r, u = self.gates(x, h).sigmoid().chunk(2, -1)
        n = torch.tanh(self.candidate["input_projection"](x) + r * self.candidate["hidden_projection"](h))
        h = n + u * (h - n)
        return h, h


class MinGRUCell(Layer):
    """Feng et al.'s minimal GRU, whose gate and candidate depend on the input alone.

    z, n = x · kernel + bias;  h' = (1 − σ(z))·h + σ(z)·n
    """

    def __init__(self, input_size: int, num_units: int) -> None:
        super().__init__(input_size, num_units)
        self.gates = Linear(input_size, 2 * num_units)
        self.recurrent_rows = {}

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:  # [B, I], [B, H]
        z, n = self.gates(x).chunk(2, -1)
        h = h + z.sigmoid() * (n - h)
        return h, h
