"""Matmuls on the CPU: check the operands, share out the work and call the generated code."""

from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...codegen.llvm import target
from ...codegen.llvm.library import Pieces, Sizes, library
from ...codegen.llvm.quantized import LONGEST, QuantizedTiling, quantized_library
from ...codegen.llvm.tiles import BLOCK_ROWS, TILE_ROWS, Tiling
from .. import memory
from . import chunks, native
from .bounds import address, region
from .quantizing import quantized_panels
from .threads import launch, threads_for

_WORTH_THREADS = 50_000  # elements to pack
_NARROWEST = 128  # side of a matrix, below which other costs count for more than its size


class Library(NamedTuple):
    """The addresses of the generated functions."""

    tiling: Tiling
    matmul: int
    multiply: int
    pack: int = 0
    add_layers: int = 0


class Packed(NamedTuple):
    """A matrix, or a stack of them, in panels."""

    panels: Tensor
    shape: torch.Size
    library: Library

    def columns(self, cut: slice) -> "Packed":
        """Of a single matrix, from the start of a panel on."""
        panel = self.library.tiling.panel
        panels = self.panels[cut.start // panel : -(-cut.stop // panel)]
        return Packed(panels, torch.Size((self.shape[0], cut.stop - cut.start)), self.library)


@cache
def library_for(dtype: torch.dtype, operands: torch.dtype | None) -> Library:
    if dtype == torch.float32 and operands == torch.int8:
        words = QuantizedTiling.for_target(target.current())
        matmul, multiply = native.load(quantized_library(target.current(), words), "matmul", "multiply")
        return Library(words, matmul, multiply)
    rounds = dtype == torch.float32 and operands in (torch.bfloat16, torch.float16)
    rounding = str(operands).removeprefix("torch.") if rounds else None
    tiling = Tiling.of(target.current(), native.ELEMENTS[dtype], rounding)
    return Library(tiling, *native.load(library(target.current(), tiling), *Library._fields[1:]))


def _by_rows(t: Tensor) -> Tensor:
    return torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t.detach())


def _readable(t: Tensor) -> Tensor:
    return t if 1 in t.stride()[-2:] else _by_rows(t)


def pack(b: Tensor, operands: torch.dtype | None) -> Packed:
    too_long = operands == torch.int8 and not (b.numel() and b.shape[-2] <= LONGEST)
    code = library_for(b.dtype, None if too_long else operands)
    if isinstance(code.tiling, QuantizedTiling):
        return Packed(quantized_panels(b, code.tiling), b.shape, code)
    b = _readable(b)
    strides = b.stride()
    *blocks, inner, columns = b.shape
    count = -(-columns // code.tiling.panel) * (blocks[0] if blocks else 1)
    size = code.tiling.panel_size(inner)
    panels = memory.empty(count, size, b.dtype, b.device)
    arguments = [address(b), address(panels), inner, columns, strides[0], *strides[-2:], size]
    launch(code.pack, count, arguments, parallel=count * size > _WORTH_THREADS)
    return Packed(panels, b.shape, code)


def multiply(
    a: Tensor,
    b: Tensor | Packed,
    addend: Tensor | None,
    out: Tensor,
    operands: torch.dtype | None,
    flush_denormals: bool,
) -> None:
    if operands == torch.int8 and isinstance(b, Tensor):
        b = pack(b, operands)
    packed = isinstance(b, Packed)
    if isinstance(b, Packed) and isinstance(b.library.tiling, QuantizedTiling) and a.stride(-1) != 1:
        a = _by_rows(a)
    right = b.panels if isinstance(b, Packed) else b
    forms = [(t.shape, t.stride(), t.dtype, t.is_cpu) for t in (a, right, out, addend) if t is not None]
    job = _job(b.shape, b.library if isinstance(b, Packed) else operands, torch.get_num_threads(), *forms)
    if job is not None and job.long:
        _in_halves(a, b, addend, out, operands, flush_denormals)
    elif job is not None:
        pointers = (address(right), address(a)) if job.transposed else (address(a), address(right))
        _launch(job, pointers, 0 if addend is None else address(addend), address(out), flush_denormals)
    elif a.numel() and out.numel():  # go through copies that the code can take
        result = memory.empty(*out.shape, a.dtype, a.device)  # type: ignore[call-arg]
        start_rows = None if addend is None else _by_rows(addend.expand(out.shape))
        multiply(
            _readable(a), b if packed else _readable(right), start_rows, result, operands, flush_denormals
        )
        out.detach().copy_(result)
    else:
        out.detach().copy_(0 if addend is None else addend.detach())  # type: ignore[arg-type]


def _launch(job: "_Job", operands: tuple[int, int], addend: int, out: int, flush_denormals: bool) -> None:
    code, pieces, sizes = job.library, job.pieces, job.sizes
    space, pitch = native.workspace(job.scratch + job.layers), code.tiling.padded(sizes.columns)
    scratch = region(space.data_ptr(), job.scratch)
    layers = region(space.data_ptr() + job.scratch, job.layers)
    ends, own = ((0, layers), sizes._replace(c_pitch=pitch)) if job.layers else ((addend, out), sizes)
    arguments = [*pieces, *operands, *ends, scratch, *own, *[0] * pieces.threads]
    launch(code.multiply, pieces.threads, arguments, flush_denormals=flush_denormals)
    if job.layers:
        shape = -(-sizes.inner // pieces.depth), sizes.rows, sizes.columns
        arguments = [layers, addend, out, *shape, pitch, sizes.addend_pitch, sizes.c_pitch]
        launch(code.add_layers, sizes.rows, arguments, flush_denormals=flush_denormals)


def _in_halves(
    a: Tensor,
    b: Tensor | Packed,
    addend: Tensor | None,
    out: Tensor,
    operands: torch.dtype | None,
    flush_denormals: bool,
) -> None:
    """Cut the longest side, so that no launch keeps Ctrl-C waiting. Panels cannot be cut across."""
    (rows, inner), columns = a.shape, b.shape[-1]
    part = partial(multiply, operands=operands, flush_denormals=flush_denormals)
    a, out = a.detach(), out.detach()
    start = None if addend is None else addend.detach().expand(rows, columns)
    panel = b.library.tiling.panel if isinstance(b, Packed) else 1
    if isinstance(b, Tensor) and inner > max(rows, columns):
        part(a[:, : inner // 2], b[: inner // 2], start, out)
        part(a[:, inner // 2 :], b[inner // 2 :], out, out)
    elif columns > max(rows, panel):
        middle = -(-columns // (2 * panel)) * panel
        for cut in (slice(0, middle), slice(middle, columns)):
            right = b.columns(cut) if isinstance(b, Packed) else b[:, cut]
            part(a, right, None if start is None else start[:, cut], out[:, cut])
    else:
        for cut in (slice(0, rows // 2), slice(rows // 2, rows)):
            part(a[cut], b, None if start is None else start[cut], out[cut])


class _Job(NamedTuple):
    library: Library
    scratch: int  # bytes
    layers: int  # bytes for the threads' own sums, if they share the inner axis
    transposed: bool  # computed as Cᵀ = Bᵀ · Aᵀ
    pieces: Pieces
    sizes: Sizes
    long: bool  # too much for one launch


class _Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool


@lru_cache(maxsize=4096)
def _job(
    b_shape: torch.Size, rounding: Library | torch.dtype | None, most_threads: int, *given: tuple
) -> _Job | None:
    """None if the code cannot take the operands as they lie in memory. `rounding` is a packed B's library.

    `given` are the forms of A, B, C and any addend, as plain tuples because those are quicker to make.
    `most_threads` only keys the cache.
    """
    forms = list(map(_Form._make, given))
    _check(b_shape, forms)
    (rows, inner), columns, dtype = forms[0].shape, b_shape[-1], forms[0].dtype
    a, b, c, *addend = (form.strides for form in forms)
    start = addend[0] if addend else c
    if addend and forms[-1].shape != (rows, columns):  # one row for all
        start = (0, start[-1])
    transposed = c[1] != 1 and not isinstance(rounding, Library)
    if transposed:
        rows, columns, a, b, c, start = columns, rows, b[::-1], a[::-1], c[::-1], start[::-1]
    if not (rows and inner and columns and 1 in a and 1 in b and c[1] == start[1] == 1):
        return None
    sizes = Sizes(rows, inner, columns, a[0], a[1], b[0], b[1], 0, addend_pitch=start[0], c_pitch=c[0])
    if isinstance(rounding, Library):
        code, sizes = rounding, sizes._replace(b_inner=0, b_column=0, panel_size=b[0])
    else:
        code = library_for(dtype, rounding)
    threads = threads_for((rows + chunks.ROWS_PER_STEP) * inner * columns)
    long = rows * inner * max(columns, code.tiling.lanes) > chunks.WORK_PER_LAUNCH * threads and rows > 1
    pieces, padded = _pieces(sizes, threads, code.tiling.panel), code.tiling.padded(columns)
    scratch, layers = code.tiling.scratch * threads, rows * padded * threads * (pieces.depth < inner)
    return _Job(code, scratch * dtype.itemsize, layers * dtype.itemsize, transposed, pieces, sizes, long)


def _check(b_shape: torch.Size, forms: list[_Form]) -> None:
    a, _, c, *addend = forms
    (rows, inner), columns = a.shape, b_shape[-1]
    fits = b_shape == (inner, columns) and c.shape == (rows, columns)
    fits = fits and all(form.shape in ((columns,), (1, columns), c.shape) for form in addend)
    if not fits or not all(form.dtype == a.dtype and form.is_cpu for form in forms):
        found = ", ".join(
            f"{list(shape)} {dtype}{'' if is_cpu else ' off the CPU'}" for shape, _, dtype, is_cpu in forms
        )
        raise ValueError(f"the operands, result and addend of a matmul do not match: {found}")


def _pieces(sizes: Sizes, threads: int, panel: int) -> Pieces:
    """Where A has many rows in memory, threads share those, as they do in the loops before and after.

    Writing what another core has read can take ten times as long. Otherwise pieces are few and square.
    """
    rows, inner, columns = sizes[:3]
    by_inner = sizes.a_inner != 1  # then A's rows in memory are the inner axis
    deep = by_inner or inner >= 16 * max(rows, columns)
    if deep and not sizes.panel_size and inner >= 2 * threads * max(min(rows, columns), _NARROWEST):
        return Pieces(threads, -(-inner // threads), rows, columns)
    down, across, panels = -(-rows // BLOCK_ROWS), 1, -(-columns // panel)
    side = columns if by_inner else min(columns, max(inner, _NARROWEST))
    while down * across % threads and down * across < 4 * threads:
        if side * down > 2 * rows * across and across < panels:  # each piece copies its own part of B
            across += 1
        else:
            down += 1
    return Pieces(threads, inner, -(-rows // (down * TILE_ROWS)) * TILE_ROWS, -(-panels // across) * panel)
