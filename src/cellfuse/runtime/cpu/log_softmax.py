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
    forms = [(t.shape, t.dtype, t.is_cpu) for t in (a, bias, picks)]
    wanted = [((rows, *b.shape[:-1]), dtype, True), ((columns,), dtype, True), ((rows,), torch.int64, True)]
    if forms != wanted or not inner * columns:
        raise ValueError(f"the features, bias and targets do not match weights of {list(b.shape)}: {forms}")
    a, bias, picks, out = a.contiguous(), bias.contiguous(), picks.contiguous(), a.new_empty(rows)
    pairs = -(-columns // (2 * _PIECE_WORDS * tiling.per_word))  # an even number shares out better
    width = -(-columns // (2 * pairs * tiling.panel)) * tiling.panel
    count, (pieces, combine) = -(-columns // width), _tasks(tiling)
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


@cache
def _tasks(tiling: Tiling) -> list[native.Function]:
    return native.load(log_softmax(target.current(), tiling), "pieces", "combine")
