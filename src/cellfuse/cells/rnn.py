"""Cells without gates."""

import torch
from torch import Tensor, nn

from .checks import Activation, check_activation
from .layer import Layer
from .linear import Linear, affine, weight


class BasicRNNCell(Layer):
    """h' = activation([x, h] · kernel + bias)"""

    def __init__(
        self,
        input_size: int,
        num_units: int,
        *,
        activation: Activation | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, num_units)
        self.activation = check_activation(activation)
        self.kernel = weight(input_size + num_units, num_units)
        self.bias = weight(num_units, initializer=nn.init.zeros_)
        self.recurrent_rows = {"kernel": input_size}
        self.to(dtype=dtype)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:  # [B, I], [B, H]
        h = self.activation(affine([x, h], self.kernel, self.bias))
        return h, h


class IndRNNCell(Layer):
    """Li et al.'s independently recurrent cell: each unit sees only its own past.

    h' = activation(x · kernel + bias + u·h), by default with ReLU and u uniform in 0..1.
    """

    def __init__(self, input_size: int, num_units: int, *, activation: Activation = torch.relu) -> None:
        super().__init__(input_size, num_units)
        self.activation = check_activation(activation)
        self.input = Linear(input_size, num_units)
        self.u = weight(num_units, initializer=nn.init.uniform_)
        self.recurrent_rows = {"u": 0}

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:  # [B, I], [B, H]
        h = self.activation(self.input(x) + self.u * h)
        return h, h
