"""Large matrix products, by the fastest means that the device has."""

import torch
from torch import Tensor

from . import memory
from .cpu import gemm

Prepared = Tensor | gemm.Packed


def prepare(b: Tensor, operands: torch.dtype | None = None) -> Prepared:
    """`b` in the form that `matmul` reads fastest, for a matrix that is used many times and never changes."""
    return gemm.pack(b, operands) if gemm.handles(b) else rounded(b.detach(), operands)


def rounded(t: Tensor, operands: torch.dtype | None) -> Tensor:
    """`t` as `matmul` would convert it, for an operand of several products. The CPU converts as it reads."""
    if operands is None or t.dtype == operands or gemm.handles(t):
        return t
    if t.stride(0) == 1 and t.stride(1) != 1:
        return rounded(t.T, operands).T
    # Tensor cores run at full speed only on rows that start at multiples of 16 bytes.
    rows, width = t.shape
    return t.new_empty(rows, -(-width // 8) * 8, dtype=operands)[:, :width].copy_(t)


def matmul(
    a: Tensor,
    b: Prepared,
    addend: Tensor | None = None,
    *,
    out: Tensor | None = None,
    operands: torch.dtype | None = None,
) -> Tensor:
    """`addend + a @ b` for matrices of any strides, outside autograd.

    `addend` is a row, or a matrix that may be `out` itself. `operands` is a narrower type to which `a`
    and `b` are rounded first; the sums and the result are then float32.
    """
    if gemm.handles(a):
        if out is None:
            out = memory.empty(a.shape[0], b.shape[-1], a.dtype, a.device)
        gemm.multiply(a, b, addend, out, operands)
        return out
    assert isinstance(b, Tensor)
    if torch.is_grad_enabled() or torch.is_autocast_enabled(a.device.type):
        with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
            return matmul(a, b, addend, out=out, operands=operands)
    if operands is None:
        return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
    a, b = rounded(a, operands), rounded(b, operands)
    if addend is None:
        return torch.mm(a, b, torch.float32, out=out)
    product = torch.mm(a, b, torch.float32)
    return torch.add(product, addend, out=product if out is None else out)
