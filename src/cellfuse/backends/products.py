"""Large matrix products, by the fastest means that the device has."""

import torch
from torch import Tensor


def matmul(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    *,
    out: Tensor | None = None,
    operands: torch.dtype | None = None,
) -> Tensor:
    """`addend + a @ b` for matrices of any strides, outside autograd.

    `addend` is a row, or a matrix that may be `out` itself. `operands` is a narrower type to which `a`
    and `b` are rounded first; the sums and the result keep the type of `a`.
    """
    with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
        if operands is not None:
            a, b = a.to(operands).to(a.dtype), b.to(operands).to(b.dtype)
        return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
