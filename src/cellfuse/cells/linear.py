"""One kernel over several inputs, laid out and initialised as in TensorFlow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .checks import check_sizes

Initializer = Callable[[Tensor], object]  # fills its argument, as the functions of torch.nn.init do


def weight(*shape: int, initializer: Initializer | None = None) -> nn.Parameter:
    """A new parameter, by default Glorot uniform; a vector's length is both its fan-in and its fan-out."""
    values = torch.empty(shape)
    if initializer is None:
        fan_in = shape[-2] if len(shape) > 1 else shape[-1]
        bound = math.sqrt(6 / (fan_in + shape[-1]))
        values.uniform_(-bound, bound)
    else:
        filled = initializer(values)
        if isinstance(filled, Tensor):  # also serves functions that return a new tensor, like torch.ones_like
            values.copy_(filled)
    return nn.Parameter(values)


def affine(inputs: Sequence[Tensor], kernel: Tensor, bias: Tensor | None) -> Tensor:
    """[x₁, …, xₙ] · kernel + bias"""
    try:
        y = (torch.cat(tuple(inputs), -1) if len(inputs) > 1 else inputs[0]) @ kernel
    except RuntimeError as error:
        # Explained after the fact, so that a correct step pays for no checks.
        shapes = " and ".join(f"{list(x.shape)} {x.dtype}" for x in inputs)
        if sum(x.shape[-1] for x in inputs) != len(kernel):
            raise ValueError(
                f"Got {shapes}, but the kernel expects widths that add up to {len(kernel)}. "
                "Check the input_size that the cell was built with, and the state's width."
            ) from error
        error.add_note(f"Multiplying {shapes} by a {kernel.dtype} kernel on {kernel.device}.")
        raise
    return y if bias is None else y + bias


class Linear(nn.Module):
    """y = [x₁, …, xₙ] · kernel + bias, with `kernel` of shape [Σ input_sizes, output_size].

    Call it with the inputs one by one or as a list.
    """

    def __init__(
        self,
        input_sizes: int | Sequence[int],
        output_size: int,
        bias: bool = True,
        bias_start: float = 0.0,
        *,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
    ) -> None:
        super().__init__()
        self.input_sizes = tuple(input_sizes) if isinstance(input_sizes, Sequence) else (input_sizes,)
        self.output_size = output_size
        for input_size in self.input_sizes or [None]:
            check_sizes(input_size=input_size, output_size=output_size)
        self.kernel = weight(sum(self.input_sizes), output_size, initializer=kernel_initializer)
        start = bias_initializer or (lambda values: values.fill_(bias_start))
        self.bias = weight(output_size, initializer=start) if bias else None

    def forward(self, first: Tensor | Sequence[Tensor], *rest: Tensor) -> Tensor:
        inputs: Any = (*first, *rest) if isinstance(first, list | tuple) else (first, *rest)
        return affine(inputs, self.kernel, self.bias)

    def extra_repr(self) -> str:
        return f"{list(self.input_sizes)}, {self.output_size}, bias={self.bias is not None}"
