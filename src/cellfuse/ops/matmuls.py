"""Large matmuls, by the fastest means that the device has."""

from typing import Literal

import torch
from torch import Tensor

from ..runtime.backend import Prepared
from ..runtime.devices import backend_for

Precision = Literal["float32", "bfloat16", "int8"]
# The `operands` that each stands for.
PRECISIONS: dict[str, torch.dtype | None] = {"float32": None, "bfloat16": torch.bfloat16, "int8": torch.int8}


def check_precision(precision: Precision) -> Precision:
    if precision not in tuple(PRECISIONS):
        raise ValueError(f'precision must be "float32", "bfloat16" or "int8", not {precision!r}.')
    return precision


def has_bfloat16(device: torch.device) -> bool:
    """Whether `matmul` is faster there with bfloat16 `operands`."""
    return backend_for(device).has_bfloat16()


def prepare(b: Tensor, operands: torch.dtype | None = None) -> Prepared:
    """`b` in the form that `matmul` reads fastest, for a matrix that is used many times and never changes.

    With `torch.int8`, a float32 matrix on the CPU is quantised with a scale for each column, and `matmul`
    quantises each row of `a` with a scale of its own. Any other matrix stays as exact as it is.
    """
    return backend_for(b.device).prepare(b, operands)


def matmul(
    a: Tensor,
    b: Prepared,
    addend: Tensor | None = None,
    *,
    out: Tensor | None = None,
    operands: torch.dtype | None = None,
    flush_denormals: bool = False,
) -> Tensor:
    """`addend + a @ b` for matrices of any strides, outside autograd.

    `addend` is a row, or a matrix that may be `out` itself. `operands` is a narrower type to which `a`
    and `b` are rounded first; the sums and the result are then float32. `flush_denormals` lets the CPU take
    denormals for zeros, which is much faster on some processors.
    """
    return backend_for(a.device).matmul(a, b, addend, out, operands, flush_denormals)
