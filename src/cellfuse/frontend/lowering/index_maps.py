"""Map tensors of any shape onto the IR's flat rows.

A traced tensor is an *index map*: for each element, its batch row and the IR column that holds it. Views,
slices and concatenations are therefore lowered by running PyTorch's own operator on those indices, and an
operation that mixes batch rows shows as indices that disagree. The arrays are broadcast along the axes on
which they are constant, so a large batch costs little.
"""

import copy
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ir
from ...ir import Node
from ..errors import MixesRows, NotCompilable

_MOST_SLICES = 64  # beyond this, a gather makes less code


class IndexMap(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def map(self, rearrange: Callable[[np.ndarray], np.ndarray]) -> "IndexMap":
        return IndexMap(rearrange(self.rows), rearrange(self.columns), self.dtype)

    def reshape(self, *shape: int) -> "IndexMap":
        return self.map(lambda a: a.reshape(shape))


class Capture(NamedTuple):
    """A tensor that belongs to no batch row, read as `dtype`.

    It is tensor `number` of the prologue, unless it has `columns`. Then it is *shared*: it changes from
    step to step, as a counter does, and each row holds a copy of it in those columns.
    """

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    constant: float | None = None  # the value of all its elements, if that is known
    like: IndexMap | None = None  # the row value that lent it its shape
    is_mask: bool = False  # whether it holds truth values, which as integers are known to be small
    columns: np.ndarray | None = None

    def reshape(self, *shape: int) -> "Capture":
        return self._replace(shape=shape, like=None)


Value = IndexMap | Capture


def is_shared(value: Any) -> bool:
    return isinstance(value, Capture) and value.columns is not None


def _map_values(function: Callable[[Value], Any], tree: Any) -> Any:
    if isinstance(tree, Value):
        return function(tree)
    if type(tree) is dict:
        return {name: _map_values(function, item) for name, item in tree.items()}
    return type(tree)(_map_values(function, item) for item in tree) if type(tree) in (tuple, list) else tree


class View(NamedTuple):
    """How a tensor of the prologue becomes an operand, by PyTorch operations that autograd follows."""

    kind: str  # "vector", "fixed", "weight" or "table"
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # first take this shape, and permute it so
    pick: bytes | None = None  # or take these elements first (int64)
    copies: int = 1  # then repeat each block of a block-diagonal weight

    def of(self, t: Tensor) -> Tensor:
        if self.order is not None:
            axes, order = self.order
            t = (t if t.shape == axes else t.reshape(axes)).permute(order)
        if self.pick is not None:
            t = t.flatten()[np.frombuffer(self.pick, np.int64).copy()]
        if t.shape != self.shape:
            t = t.reshape(self.shape)
        if t.dtype != self.dtype:
            t = t.to(self.dtype)
        return t if self.copies == 1 else t.reshape(-1, *t.shape[-2:]).repeat_interleave(self.copies, 0)


def compact(a: np.ndarray) -> np.ndarray:
    """`a` with size 1 on each axis along which it is constant."""
    if not a.size:
        return a
    a = a[(*(slice(None) if stride else slice(1) for stride in a.strides), ...)]
    for axis in range(a.ndim):
        first, last = (a[(slice(None),) * axis + (end,)] for end in (slice(1), slice(-1, None)))
        if a.shape[axis] > 1 and first.flat[-1] == last.flat[-1] and (a == first).all():
            a = first
    return a


class Space:
    """The columns of all nodes of one trace, numbered in a row, and its views of the prologue's tensors."""

    is_shared = False  # whether its one row stands for what all rows of a batch share

    def __init__(self, batch: int, device: torch.device) -> None:
        self.batch, self.device = batch, device
        self.views: dict[View, int] = {}
        self.checks: list[Node] = []
        self.filters: set[int] = set()  # the captures by which large convolutions have been fused
        self.left_out: set[int] = set()  # those by which none may be
        self.copied = 0  # columns that every row computes alike, for shared values
        self._starts: dict[Node, int] = {}
        self._nodes: list[Node] = []
        self._bounds, self._told = [0], 0

    def columns(self, x: Node) -> np.ndarray:
        if x not in self._starts:
            self._starts[x] = self._bounds[-1]
            self._nodes.append(x)
            self._bounds.append(self._bounds[-1] + x.width)
        return np.arange(self._starts[x], self._starts[x] + x.width)

    def new_nodes(self) -> list[Node]:
        """Those that have been given columns since the last call."""
        found, self._told = self._nodes[self._told :], len(self._nodes)
        return found

    def view(self, view: View) -> int:
        if view.number < 0:
            raise MixesRows("a weight that changes from step to step")
        return self.views.setdefault(view, len(self.views))

    def require(self, condition: Node) -> None:
        """From the first step at which this is false anywhere, the call goes on in the plain loop."""
        if not ir.is_const(condition, 1):
            self.checks.append(condition)

    def shared(self, x: Node, shape: Sequence[int]) -> Value:
        """The tensor that `x` holds whole, and alike, in every row."""
        columns = self.columns(x).reshape(shape)
        return self._as_shared(IndexMap(np.broadcast_to(0, shape), columns, x.dtype))

    def _as_shared(self, value: Any) -> Any:
        if self.batch == 1 or not isinstance(value, IndexMap):
            return value
        return Capture(-1, value.shape, value.dtype, columns=value.columns.ravel())

    def on_shared(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(space, *operands)`. If they are all shared or captured, then so are its results."""
        values: list[Value] = []
        _map_values(values.append, operands)
        if not any(map(is_shared, values)) or any(isinstance(value, IndexMap) for value in values):
            return function(self, *operands)

        def as_row(value: Any) -> Any:
            if not is_shared(value):
                return value._replace(like=None) if isinstance(value, Capture) else value
            return single.leading(value.shape).wrap(self.whole(value))

        single = copy.copy(self)  # it has the same columns and views
        single.batch, single.is_shared = 1, True
        before = self._bounds[-1]
        results = function(single, *_map_values(as_row, operands))
        self.copied += self._bounds[-1] - before
        return _map_values(self._as_shared, results)

    def along(self, shape: Sequence[int], axis: int) -> "RowOrder":
        """The order of a tensor that has the batch on that axis."""
        rows = np.arange(self.batch).reshape(-1, *[1] * (len(shape) - axis - 1))
        return RowOrder(self, np.broadcast_to(rows, shape))

    def leading(self, shape: Sequence[int]) -> "RowOrder":
        """The order of a tensor whose first axis is the batch, or has the batch outermost."""
        if self.batch == 1:
            return RowOrder(self, np.broadcast_to(0, shape))
        if not shape or shape[0] % self.batch:
            raise MixesRows(f"a tensor of shape {list(shape)} that mixes batch rows, or is shared by them")
        rows = np.arange(self.batch).repeat(shape[0] // self.batch).reshape(-1, *[1] * (len(shape) - 1))
        return RowOrder(self, np.broadcast_to(rows, shape))

    def order(self, values: Sequence[Any], shape: Sequence[int] | None = None) -> "RowOrder":
        """The order in which `values`, broadcast to `shape`, meet."""
        shape = values[0].shape if shape is None else shape
        for value in (*values, *(v.like for v in values if isinstance(v, Capture))):
            if isinstance(value, IndexMap):
                return RowOrder(self, np.broadcast_to(value.rows, shape))
        return self.leading(shape)

    def by_rows(self, value: Value) -> IndexMap:
        if isinstance(value, IndexMap):
            return value
        order = self.order([value])
        return order.wrap(order.node(value))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype or not math.prod(value.shape):
            return value._replace(dtype=dtype)
        if isinstance(value, Capture) and value.columns is not None:
            return self.shared(self.whole(value).to(dtype), value.shape)
        if isinstance(value, Capture):
            constant = None if value.constant is None else ir.const(value.constant, 1, dtype).attr
            is_mask = value.is_mask or value.dtype == torch.bool
            return value._replace(dtype=dtype, constant=constant, is_mask=is_mask)
        order = self.order([value])
        return order.wrap(order.node(value).to(dtype))

    def whole(self, value: Capture) -> Node:
        """All of it, in each row."""
        return self.read(value, np.arange(math.prod(value.shape))[None])

    def arrange(self, columns: np.ndarray) -> Node:
        """The node made of these columns."""
        first, last = (bisect_right(self._bounds, end) - 1 for end in (columns.min(), columns.max()))
        if first == last:
            return select(self._nodes[first], columns - self._bounds[first])
        bounds = np.array(self._bounds[first : last + 1])
        owners = np.searchsorted(bounds, columns, "right") - 1
        index, cuts = columns - bounds[owners], np.flatnonzero(np.diff(owners)) + 1
        if len(cuts) < _MOST_SLICES:
            parts = zip(owners[[0, *cuts]], np.split(index, cuts), strict=True)
            return ir.concat(select(self._nodes[first + owner], part) for owner, part in parts)
        used, ranks = np.unique(owners, return_inverse=True)
        sources = [self._nodes[first + owner] for owner in used]
        offsets = np.cumsum([0] + [x.width for x in sources])
        return ir.gather(ir.concat(sources), (index + offsets[ranks]).tolist())

    def read(self, capture: Capture, elements: np.ndarray) -> Node:
        """The `elements`, `[B or 1, width]`, of a capture: a vector if all rows meet the same ones."""
        number, size, dtype = capture.number, math.prod(capture.shape), capture.dtype
        if capture.constant is not None:
            return ir.const(capture.constant, elements.shape[1], dtype)
        if capture.columns is not None:
            columns = capture.columns[elements]
            if (columns != columns[0]).any():
                raise MixesRows
            return self.arrange(columns[0]).to(dtype)
        if capture.is_mask and not dtype.is_floating_point:
            return self.read(capture._replace(dtype=torch.bool, is_mask=False), elements).to(dtype)
        width = size // self.batch
        if (elements == elements[0]).all():
            view, index = View("vector", number, (size,), dtype), elements[0]
        elif size % self.batch == 0 and (elements == elements[0] + np.arange(0, size, width)[:, None]).all():
            view, index = View("fixed", number, (self.batch, width), dtype), elements[0]
        else:
            view = View("fixed", number, elements.shape, dtype, pick=elements.tobytes())
            index = np.arange(elements.shape[1])
        return select(ir.leaf(view.kind, self.view(view), view.shape[-1], dtype), index)


def select(x: Node, index: np.ndarray) -> Node:
    """These columns of `x`: as a repeated slice, a few slices, or else a gather."""
    first, count = int(index[0]), int(index[-1] - index[0]) + 1
    if count > 0 and np.array_equal(index, np.arange(first, first + count).repeat(len(index) // count)):
        return ir.repeat(ir.part(x, first, count), len(index) // count)
    cuts = np.flatnonzero(np.diff(index) != 1) + 1
    runs = len(cuts) + 1
    scattered = runs > 4 and len(index) < 2 * runs  # most runs are single columns
    low, high = int(index.min()), int(index.max())  # the gradient costs as much for columns never read
    broadcast = runs > 4 and len(index) >= 2 * (high + 1 - low)
    if scattered or broadcast or runs > _MOST_SLICES:
        return ir.gather(ir.part(x, low, high + 1 - low), (index - low).tolist())
    return ir.concat(ir.part(x, int(run[0]), len(run)) for run in np.split(index, cuts))


class RowOrder:
    """A shape, and which batch row each of its elements belongs to. A row's elements are taken in order."""

    def __init__(self, space: Space, rows: np.ndarray) -> None:
        if not rows.size:
            raise NotCompilable("an empty tensor")
        self.space, self.shape, self._rows = space, rows.shape, compact(rows)
        self.width = rows.size // space.batch
        # The tensor as [before, line, after], where only the line tells rows apart.
        varying = [axis for axis, size in enumerate(self._rows.shape) if size > 1] or [0, -1]
        first, last = varying[0], varying[-1] + 1
        before, across, after = self.shape[:first], self.shape[first:last], self.shape[last:]
        self._grid = math.prod(before), math.prod(across), math.prod(after)
        self._one_row = (*before, *[1] * len(across), *after)
        line = np.broadcast_to(self._rows, (*[1] * len(before), *across, *[1] * len(after))).ravel()
        places = np.argsort(line, kind="stable")
        if not np.array_equal(line[places], np.arange(space.batch).repeat(len(line) // space.batch)):
            raise MixesRows
        self._places = places.reshape(space.batch, -1)
        self.is_leading = self._grid[0] == 1 and bool((np.diff(line) >= 0).all())  # the batch is outermost

    def by_row(self, array: Any) -> Any:
        """`[B, width]`, from an array or a tensor of this shape."""
        return array.reshape(self._grid)[:, self._places].swapaxes(0, 1).reshape(-1, self.width)

    def distinct_rows(self, array: np.ndarray) -> np.ndarray:
        """`by_row` of an array that is broadcast to this shape, or `[1, width]` if all rows agree."""
        small = compact(np.broadcast_to(array, self.shape))
        if any(size > limit for size, limit in zip(small.shape, self._one_row, strict=True)):
            return self.by_row(np.broadcast_to(small, self.shape))
        row = np.broadcast_to(small, self._one_row).reshape(self._grid[0], 1, -1)
        return row.repeat(self._places.shape[1], 1).reshape(1, -1)

    def node(self, value: Value) -> Node:
        if isinstance(value, Capture):
            known = value.constant is not None
            elements = np.array(0) if known else np.arange(math.prod(value.shape)).reshape(value.shape)
            return self.space.read(value, self.distinct_rows(elements))
        columns = self.distinct_rows(value.columns)
        if (columns != columns[0]).any() or (compact(value.rows) != self._rows).any():
            raise MixesRows
        return self.space.arrange(columns[0])

    def wrap(self, x: Node) -> IndexMap:
        return self.place(self.space.columns(x), x.dtype)

    def place(self, row: np.ndarray, dtype: torch.dtype) -> IndexMap:
        """The tensor in which each batch row has these columns."""
        before, line, after = self._grid
        if line == self.space.batch:
            columns = np.broadcast_to(row.reshape(self._one_row), self.shape)
        else:
            ranks = np.argsort(self._places, axis=None) % self._places.shape[1]
            columns = row.reshape(before, -1, after)[:, ranks].reshape(self.shape)
        return IndexMap(np.broadcast_to(self._rows, self.shape), columns, dtype)
