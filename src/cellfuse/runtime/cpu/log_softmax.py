"""The log-probabilities of targets under a packed output layer, with no logits in main memory."""

from functools import cache

import torch
from torch import Tensor

from ...codegen.llvm import target
from ...codegen.llvm.log_softmax import log_softmax
from ...codegen.llvm.tiles import Tiling
from . import chunks, native
from .bounds import address, region
from .gemm import Packed
from .threads import launch, threads_for

_PIECE_ROWS, _PIECE_WORDS = 48, 512  # so that a piece's logits and weights fit in a core's cache


def picked_log_softmax(a: Tensor, b: Packed, bias: Tensor, picks: Tensor) -> Tensor:
    """`[N]`: `log_softmax(bias + a @ b)` at column `picks` of each row."""
    (rows, inner), columns, tiling, dtype = a.shape, b.shape[-1], b.library.tiling, b.panels.dtype
    (a, bias, picks), out = _checked(a, b, bias, picks, ()), a.new_empty(rows)
    pairs = -(-columns // (2 * _PIECE_WORDS * tiling.per_word))  # an even number shares out better
    width = -(-columns // (2 * pairs * tiling.panel)) * tiling.panel
    count, (pieces, combine, _) = -(-columns // width), _tasks(tiling)
    threads = threads_for((rows + chunks.ROWS_PER_STEP) * inner * columns // tiling.per_word)
    size = threads * (tiling.scratch + _PIECE_ROWS * width) * dtype.itemsize
    space = native.workspace(size)
    most = max(chunks.WORK_PER_LAUNCH * threads // (max(inner, 64) * columns * _PIECE_ROWS), 1) * _PIECE_ROWS
    for top in range(0, rows, most):
        some = slice(top, top + (height := min(most, rows - top)))
        parts = a.new_empty(1 + 2 * count, height)
        sizes = _PIECE_ROWS, width, height, inner, columns, inner, b.panels.stride(0), b.library.matmul
        buffers = *map(address, (a[some], b.panels, bias, parts)), region(space.data_ptr(), size)
        launch(pieces, threads, [0, *sizes, *buffers, address(picks[some])], flush_denormals=True)
        launch(combine, 1, [height, count, address(parts), address(out[some])], flush_denormals=True)
    return out


def picked_logits(a: Tensor, b: Packed, bias: Tensor, picks: Tensor) -> Tensor:
    """`[N, K]`: `bias + a @ b` at the columns `picks` `[N, K]` of each row."""
    (a, bias, picks), out = _checked(a, b, bias, picks, picks.shape[-1:]), a.new_empty(picks.shape)
    size = (b.library.tiling.scratch + b.library.tiling.panel) * a.itemsize
    space, sizes = native.workspace(size), (picks.numel(), picks.shape[1], *b.shape, b.panels.stride(0))
    buffers = *map(address, (a, b.panels, bias, out)), region(space.data_ptr(), size), address(picks)
    launch(_tasks(b.library.tiling)[2], 1, [*sizes, b.library.matmul, *buffers], flush_denormals=True)
    return out


def _checked(a: Tensor, b: Packed, bias: Tensor, picks: Tensor, each: tuple[int, ...]) -> list[Tensor]:
    """The three tensors, contiguous."""
    shapes, dtype = [(len(a), *b.shape[:-1]), b.shape[-1:], (len(a), *each)], b.panels.dtype
    forms = [(t.shape, t.dtype, t.is_cpu) for t in (a, bias, picks)]
    if forms != [*zip(shapes, (dtype, dtype, torch.int64), [True] * 3, strict=True)] or not b.shape.numel():
        raise ValueError(f"the features, bias and targets do not match weights of {list(b.shape)}: {forms}")
    return [t.contiguous() for t in (a, bias, picks)]


@cache
def _tasks(tiling: Tiling) -> list[native.Function]:
    return native.load(log_softmax(target.current(), tiling), "pieces", "combine", "pick")
