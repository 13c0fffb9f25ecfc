"""Long work as several launches, between which Python sees signals such as Ctrl-C.

The cuts follow from the shapes alone, never from a clock, so a call always gives the same bits.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest

import numpy as np

from ...codegen.llvm.tiles import BLOCK_ROWS
from ..layout import Layout

WORK_PER_LAUNCH = 1 << 32  # multiplications for one thread: 40 ms on a recent core, 0.4 s on an old one
ROWS_PER_STEP = 4  # whose arithmetic takes as long as reading the weights
Chunk = tuple[int, int, int, int]  # a range of sequences, and a range of steps in the order in which they run


def is_brief(layout: Layout, row_cost: int) -> bool:
    """Whether a whole pass may be one native call. Lengths differ from call to call, so it has none."""
    return layout.table is None and (layout.rows + ROWS_PER_STEP * layout.steps) * row_cost <= WORK_PER_LAUNCH


def launches(layout: Layout, groups: int, reverse: bool, row_cost: int) -> Sequence[Sequence[Chunk]]:
    """For each launch of a loop, the chunk of each thread group. All groups advance by about equal work."""
    shares = pairwise(layout.shares(groups))
    if (layout.rows + ROWS_PER_STEP * layout.steps) * row_cost <= WORK_PER_LAUNCH:
        return [[(first, bound, 0, layout.steps) for first, bound in shares]]
    counts = np.full(layout.steps, layout.batch) if layout.table is None else layout.table[:, 1]
    counts, most_rows = counts[::-1] if reverse else counts, max(WORK_PER_LAUNCH // row_cost, 1)
    chunks = (_chunks(counts, first, bound, most_rows) for first, bound in shares)
    return list(zip_longest(*chunks, fillvalue=(0, 0, 0, 0)))


def _chunks(counts: np.ndarray, first: int, bound: int, most_rows: int) -> Iterator[Chunk]:
    """Sequences are cut only where a matmul starts a new block, so that no sum changes its order."""
    height = max(most_rows // BLOCK_ROWS, 1) * BLOCK_ROWS
    for top in range(first, bound, height):
        bottom = min(top + height, bound)
        rows = counts.clip(top, bottom) - top
        work = rows + ROWS_PER_STEP * (rows > 0)
        starts = np.flatnonzero(np.diff((work.cumsum() - work) // most_rows, prepend=-1))
        for begin, end in pairwise([*starts.tolist(), len(counts)]):
            yield top, bottom, begin, end
