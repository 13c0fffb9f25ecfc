"""Large matrix products, by the fastest means that the device has."""

import torch
from torch import Tensor

from . import memory
from .cpu import gemm

Prepared = Tensor | gemm.Packed


def prepare(b: Tensor, operands: torch.dtype | None = None) -> Prepared:
    """A snapshot of `b` in the form that `matmul` reads fastest, for a matrix that is used many times."""
    if gemm.handles(b):
        return gemm.pack(b, operands)
    return b.detach().to(operands or b.dtype, copy=True)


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
    and `b` are rounded first; the sums and the result keep the type of `a`.
    """
    if gemm.handles(a):
        if out is None:
            out = memory.empty(a.shape[0], b.shape[-1], a.dtype, a.device)
        gemm.multiply(a, b, addend, out, operands)
        return out
    assert isinstance(b, Tensor)
    with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
        if operands is None or operands == a.dtype:
            return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
        product = torch.mm(a.to(operands), b.to(operands), out_dtype=torch.float32)
        if addend is None:
            return product if out is None else out.copy_(product)
        return torch.add(product, addend, out=product if out is None else out)
