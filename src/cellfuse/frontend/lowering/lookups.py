"""Rows of a table, and one-hot codes.

PyTorch looks up ids that follow from the step's input, for all steps at once. The loop looks up the others.
"""

import math

import numpy as np
import torch

from ... import ir
from ...ir import Blocks, Node
from ...ir.indexing import hits
from ...passes.integers import Integers
from ..errors import NotCompilable
from .index_maps import Capture, IndexMap, RowOrder, Space, Value, View
from .indexing import in_range, is_table, pinned, table_of


def _spread(space: Space, ids: IndexMap, x: Node, each: tuple[int, ...]) -> IndexMap:
    """`x` holds a block of that shape for each id."""
    rows = ids.rows.reshape(ids.shape + (1,) * len(each))
    return RowOrder(space, np.broadcast_to(rows, ids.shape + each)).wrap(x)


def _is_early(x: Node) -> bool:
    return x in Integers([x]).early


def look_up(
    space: Space,
    table: Capture,
    ids: IndexMap,
    wraps: bool = False,
    padding: int | None = None,
    sparse: bool = False,
) -> IndexMap:
    each, x = table.shape[1:], space.order([ids]).node(ids)
    blocks = Blocks(table.shape[0], math.prod(each))
    if _is_early(x):
        number = space.view(View("table", table.number, tuple(blocks), table.dtype))
        attr = ir.Table(number, table.dtype, padding, sparse, wraps)
        return _spread(space, ids, ir.node("lookup", [x], x.width * blocks.block, attr), each)
    if sparse:
        raise NotCompilable("a sparse gradient, for ids that the step computes")
    x = pinned(in_range(space, x, blocks.size, wraps))
    found = ir.take(table_of(space, table), x, blocks)
    if padding is not None:
        found = ir.where(ir.repeat(x.eq(padding), blocks.block), found.detach(), found)
    return _spread(space, ids, found, each)


def embedding(space: Space, weight: Value, indices: Value, padding_idx: int, sparse: bool) -> IndexMap:
    if not is_table(weight) or not isinstance(indices, IndexMap):
        raise NotCompilable("a table that changes from step to step")
    return look_up(space, weight, indices, padding=None if padding_idx < 0 else padding_idx, sparse=sparse)


def one_hot(space: Space, tensor: IndexMap, num_classes: int = -1) -> IndexMap:
    if num_classes == -1:
        raise NotCompilable("without num_classes, its width changes from step to step")
    x = space.order([tensor]).node(tensor)
    if _is_early(x):
        code = ir.node("one_hot", [x], x.width * num_classes)
    else:
        code = hits(pinned(in_range(space, x, num_classes)), x.width, Blocks(num_classes)).to(torch.int64)
    return _spread(space, tensor, code, (num_classes,))


def ids_among(indices: object) -> IndexMap | None:
    """The ids, if `table[indices]` has nothing else."""
    only = indices[0] if type(indices) is tuple and len(indices) == 1 else indices
    return only if isinstance(only, IndexMap) and only.dtype in (torch.int32, torch.int64) else None
