"""Searching along an axis: for its largest values, its order, or given values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ... import ir
from ...ir import Blocks, Node, where
from ...ir.indexing import broadcast, hits, scattered
from ..errors import NotCompilable
from .index_maps import IndexMap, RowOrder, Space, Value
from .indexing import pinned
from .pointwise import Rules, computing_type, mirrored
from .reductions import Runs

aten = torch.ops.aten
_MOST_SORTED = 64  # elements, all of whose pairs are compared
_MOST_ROUNDS = 32  # of `topk`, each of which passes over the axis


def _runs(space: Space, input: Value, dim: int | None) -> Runs:
    return Runs(space, space.cast(input, computing_type(input.dtype)), dim)


def _positions(runs: Runs) -> Node:
    return ir.iota(runs.x.width, Blocks(runs.size), torch.int64)


def _argmax(runs: Runs, x: Node) -> Node:
    """The first of equal values. NaN is the largest."""
    hit = x.eq(runs.spread(runs.max(x))) | x.ne(x)
    return pinned(-runs.max(where(hit, -_positions(runs), 1 - runs.size)))


def _arg(key: Callable[[Node], Node]) -> Callable[..., IndexMap]:
    def rule(space: Space, input: Value, dim: int | None, keepdim: bool) -> IndexMap:
        runs = _runs(space, input, dim)
        return runs.reduced.wrap(_argmax(runs, key(runs.x.detach())))

    return rule


def _extreme(key: Callable[[Node], Node]) -> Callable[..., list[IndexMap]]:
    """Unlike in `amax`, of equal values only the first gets the gradient."""

    def rule(space: Space, input: Value, dim: int, keepdim: bool) -> list[IndexMap]:
        runs = _runs(space, input, dim)
        index = _argmax(runs, key(runs.x.detach()))
        floats = runs.x.dtype.is_floating_point
        value = ir.take(runs.x, index, Blocks(runs.size)) if floats else key(runs.max(key(runs.x)))
        return [runs.reduced.wrap(value), runs.reduced.wrap(index)]

    return rule


def _with_values(space: Space, runs: Runs, index: Node) -> list[IndexMap]:
    """The values at some indices of each run, and those, along the axis that the runs came from."""
    shape = (*runs.reduced.shape, index.width // runs.reduced.width)
    order = RowOrder(space, np.broadcast_to(runs.rows[..., None], shape))
    found = (order.wrap(x) for x in (ir.take(runs.x, index, Blocks(runs.size)), index))
    return [value.map(lambda a: np.moveaxis(a, runs.last, runs.axes)) for value in found]


def _topk(space: Space, input: Value, k: int, dim: int, largest: bool, sorted: bool) -> list[IndexMap]:
    """PyTorch breaks ties by the accidents of its algorithm, so a tie is left to it."""
    runs, found = _runs(space, input, dim), []
    if k > min(_MOST_ROUNDS, runs.size - 1) or (k > 1 and not sorted) or not input.dtype.is_floating_point:
        raise NotCompilable("many results, unsorted ones, or integers")
    rest, lines = (runs.x if largest else -runs.x).detach(), runs.reduced.width
    for _ in range(k):
        found.append(index := _argmax(runs, rest))
        best, rest = runs.max(rest), where(hits(index, lines, Blocks(runs.size)), -math.inf, rest)
        space.require(runs.max(rest) < best)
    by_run = np.arange(k * lines).reshape(k, lines).T.ravel().tolist()
    index = ir.concat(found) if 1 in (k, lines) else ir.gather(ir.concat(found), by_run)
    return _with_values(space, runs, index)


def _sort(space: Space, input: Value, dim: int, descending: bool, stable: Any = None) -> list[IndexMap]:
    """An element's rank is the number of those that go before it. It is stable, and NaN is the largest."""
    runs = _runs(space, input, dim)
    lines, size, x = runs.reduced.width, runs.size, runs.x.detach()
    if size > _MOST_SORTED:
        raise NotCompilable(f"an axis of more than {_MOST_SORTED} elements")
    mine, other = ir.repeat(x, size), broadcast(x, (lines, 1, size), (lines, size, size))
    low, high = (mine, other) if descending else (other, mine)
    earlier = ir.iota(mine.width, Blocks(size), torch.int64) < ir.iota(
        mine.width, Blocks(size, size), torch.int64
    )
    before = where(earlier, (low <= high) | high.ne(high), ~(high <= low) & low.eq(low))
    ranks = ir.reduce("sum", before.to(torch.int64), x.width)
    return _with_values(space, runs, pinned(scattered(_positions(runs), ranks, lines, Blocks(size))))


def _searchsorted(
    space: Space, sorted_sequence: Value, input: Value, right: bool, side: Any, out_int32: bool
) -> IndexMap:
    """The number of boundaries below each value. They are required to be in order."""
    if not isinstance(input, Value) or len(sorted_sequence.shape) > len(input.shape) > 0:
        raise NotCompilable("a number as the value")
    *lines, size = sorted_sequence.shape
    shape = (*input.shape, size)
    dtype = computing_type(torch.promote_types(input.dtype, sorted_sequence.dtype))
    values = space.cast(input, dtype).reshape(*input.shape, 1)
    bounds = space.cast(sorted_sequence, dtype).reshape(*lines, *[1] * bool(lines), size)
    order = space.order([values, bounds], shape)
    x, bound = order.node(values), order.node(bounds)
    below = (~(bound > x) if right or side == "right" else ~(bound >= x)).to(torch.int64)
    runs = Runs(space, order.wrap(below), -1)
    count = runs.sum(runs.x)
    space.require((_positions(runs) < runs.spread(count)).eq(runs.x.ne(0)))
    return runs.reduced.wrap(count)


def _bucketize(space: Space, input: Value, boundaries: Value, right: bool, out_int32: bool) -> IndexMap:
    return _searchsorted(space, boundaries, input, right, None, out_int32)


def _isin(space: Space, elements: Value, test_elements: Value, invert: bool) -> IndexMap:
    if (count := math.prod(test_elements.shape)) > _MOST_SORTED:
        raise NotCompilable(f"more than {_MOST_SORTED} elements to look for")
    dtype = torch.promote_types(elements.dtype, test_elements.dtype)
    pair = (
        space.cast(elements, dtype).reshape(*elements.shape, 1),
        space.cast(test_elements, dtype).reshape(count),
    )
    order = space.order(pair, (*elements.shape, count))
    runs = Runs(space, order.wrap(order.node(pair[0]).eq(order.node(pair[1])).to(torch.int32)), -1)
    return runs.reduced.wrap(runs.max(runs.x).eq(0 if invert else 1))


def _same(x: Node) -> Node:
    return x


# Operands keep their types.
RULES: Rules = {
    aten.argmax: _arg(_same),
    aten.argmin: _arg(mirrored),
    aten.max.dim: _extreme(_same),
    aten.min.dim: _extreme(mirrored),
    aten.topk: _topk,
    aten.sort: _sort,
    aten.isin.Tensor_Tensor: _isin,
    aten.searchsorted: _searchsorted,
    aten.bucketize: _bucketize,
}
