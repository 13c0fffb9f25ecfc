"""Matrix products on the CPU: check the operands, share out the work and call the generated code."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import memory
from . import native, target
from .tiles import BLOCK_ROWS, TILE_ROWS, Tiling, library

ELEMENTS = {torch.float32: "float", torch.float64: "double"}


class Library(NamedTuple):
    tiling: Tiling
    product: int
    multiply: int
    pack: int


class Packed(NamedTuple):
    """A matrix, or a stack of them, in panels."""

    panels: Tensor
    shape: torch.Size
    library: Library


def handles(t: Tensor) -> bool:
    return t.is_cpu and t.dtype in ELEMENTS


@cache
def library_for(dtype: torch.dtype, operands: torch.dtype | None) -> Library:
    rounds = dtype == torch.float32 and operands in (torch.bfloat16, torch.float16)
    tiling = Tiling.of(
        target.current(), ELEMENTS[dtype], str(operands).removeprefix("torch.") if rounds else None
    )
    return Library(tiling, *native.load(library(target.current(), tiling), "product", "multiply", "pack"))


def _readable(t: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    strides = t.stride()
    if 1 in strides[-2:] and not t.is_neg():
        return t, strides
    t = torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t.detach())
    return t, t.stride()


def pack(b: Tensor, operands: torch.dtype | None) -> Packed:
    code = library_for(b.dtype, operands)
    b, strides = _readable(b)
    *blocks, inner, columns = b.shape
    count, size = (
        -(-columns // code.tiling.panel) * (blocks[0] if blocks else 1),
        code.tiling.panel_size(inner),
    )
    panels = memory.empty(count, size, b.dtype, b.device)
    context = [b.data_ptr(), panels.data_ptr(), inner, columns, strides[0], *strides[-2:], size]
    native.launch(code.pack, count, context, parallel=count * size > 50_000)
    return Packed(panels, b.shape, code)


def multiply(
    a: Tensor, b: Tensor | Packed, addend: Tensor | None, out: Tensor, operands: torch.dtype | None
) -> None:
    (rows, inner), columns = a.shape, b.shape[-1]
    data = b.panels if isinstance(b, Packed) else b
    tensors = (data, out) if addend is None else (data, out, addend)
    if (
        b.shape != (inner, columns)
        or out.shape != (rows, columns)
        or any([t.dtype != a.dtype or not t.is_cpu for t in tensors])
    ):
        found = ", ".join(
            f"{list(shape)} {t.dtype} on {t.device}"
            for shape, t in ((a.shape, a), (b.shape, data), (out.shape, out))
        )
        raise ValueError(f"the operands and the result of a product do not match: {found}")
    if addend is not None and addend.shape != out.shape:
        addend = addend.expand(rows, columns)
    if not (rows and inner and columns):
        out.detach().zero_() if addend is None else out.detach().copy_(addend.detach())
    elif out.stride(1) == 1:
        _multiply(a, b, addend, out, operands)
    elif out.stride(0) == 1 and isinstance(b, Tensor) and (addend is None or addend.stride(0) == 1):
        _multiply(b.t(), a.t(), None if addend is None else addend.t(), out.t(), operands)
    else:
        result = memory.empty(rows, columns, a.dtype, a.device)
        _multiply(a, b, addend, result, operands)
        out.detach().copy_(result)


def _multiply(
    a: Tensor, b: Tensor | Packed, addend: Tensor | None, out: Tensor, operands: torch.dtype | None
) -> None:
    (rows, inner), columns = a.shape, b.shape[1]
    a, a_strides = _readable(a)
    if isinstance(b, Packed):
        code, right, b_strides = b.library, b.panels, (0, 0, b.panels.shape[1])
    else:
        code, (right, strides) = library_for(a.dtype, operands), _readable(b)
        b_strides = (*strides, 0)  # type: ignore[assignment]
    if addend is not None and addend.stride(1) != 1:
        addend = addend.detach().contiguous()
    # Few rows are bound by reading B, which costs about as much as four rows of arithmetic.
    threads = native.threads_for((rows + 4) * inner * columns)
    workspace = native.workspace(code.tiling.scratch * threads * a.itemsize)
    context = [
        *(0, *_piece(rows, columns, threads, code.tiling.panel)),
        *(a.data_ptr(), right.data_ptr(), 0 if addend is None else addend.data_ptr(), out.data_ptr()),
        *(workspace.data_ptr(), rows, inner, columns, *a_strides, *b_strides),
        *(0 if addend is None else addend.stride(0), out.stride(0)),
    ]
    native.launch(code.multiply, threads, context)


def _piece(rows: int, columns: int, threads: int, panel: int) -> tuple[int, int]:
    """The size of the pieces of C. Each copies its own operands, so they are few and as square as can be."""
    down, across, panels = -(-rows // BLOCK_ROWS), 1, -(-columns // panel)
    while down * across % threads and down * across < 4 * threads:
        if columns * down > 2 * rows * across and across < panels:
            across += 1
        else:
            down += 1
    return -(-rows // (down * TILE_ROWS)) * TILE_ROWS, -(-panels // across) * panel
