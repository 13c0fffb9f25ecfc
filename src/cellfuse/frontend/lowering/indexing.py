"""Reading and writing at indices that are known only at run time.

Each operator says which elements of a tensor an index chooses among. `_Choice` sorts the axes into the IR's
`[lines, size, block]`, whatever their order, and the operators differ in nothing else.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ... import ir
from ...ir import Blocks, Node
from ...ir.indexing import hits, scattered
from ...passes.integers import EXACT, Integers
from ..errors import MixesRows, NotCompilable
from .index_maps import Capture, IndexMap, RowOrder, Space, Value, View, compact, is_shared
from .movement import move
from .pointwise import Rules, computing_type

aten = torch.ops.aten
_FEW = 4  # indices to a line
_MOST_COMPARISONS = 1 << 15  # of more indices with all positions, in a row. PyTorch is faster beyond


def pinned(index: Node) -> Node:
    """An index that the backward pass is sure to see as the forward pass did.

    It is saved for each step and row, unless it is the same for all. PyTorch would compute only one of those.
    """
    varying: set[Node] = set()
    for x in ir.walk([index]):
        sources = x.args[:1] if x.op == "custom" else x.args  # the others serve its gradient
        if not varying.isdisjoint(sources) or not (x.args or x.op in ("const", "vector")):
            varying.add(x)
    return ir.apply("index", index) if index in varying and index.op != "index" else index


def in_range(space: Space, index: Node, size: int, wraps: bool = False) -> Node:
    """Require it to be valid. If it `wraps`, negative ones count from the end."""
    if size > EXACT:
        raise NotCompilable("an axis of more than 2**24 elements")
    (low, high), index = Integers([index]).ranges[index], pinned(index.to(torch.int64))
    if low < 0 and wraps:
        space.require((index >= -size) & (index < size))
        return ir.where(index < 0, index + size, index)
    if low < 0 or high >= size:
        space.require((index >= 0) & (index < size))
    return index


def is_table(value: Value) -> TypeGuard[Capture]:
    return isinstance(value, Capture) and not is_shared(value)


def per_row(func: Any, args: tuple) -> list[Tensor]:
    """The indices of a real call that have a row for each sequence, such as the labels of CTC.

    They are read at run time even if they stay the same from step to step, since the next call brings others.
    """
    if func.overloadpacket is aten.gather:
        _, dim, index = args[:3]
        return [index] if index.dim() > 1 and dim % index.dim() and bool((index != index[:1]).any()) else []
    if func.overloadpacket is aten.index_select or (rows := args[1][0]) is None or rows.numel() < 2:
        return []

    def counts(t: Tensor) -> bool:
        return t.flatten().tolist() == list(range(rows.numel()))

    others = [t for t in args[1][1:] if t is not None and t.dtype == rows.dtype == torch.int64]
    return [t for t in others if t.shape[:1] == rows.shape[:1] and counts(rows) and not counts(t)]


def table_of(space: Space, table: Capture, elements: np.ndarray | None = None) -> Node:
    """A tensor that all rows share, or these elements of it, as one vector."""
    size = math.prod(table.shape)
    if elements is None or np.array_equal(elements.ravel(), np.arange(size)):
        view = View("vector", table.number, (size,), table.dtype)
    else:
        view = View("vector", table.number, (elements.size,), table.dtype, pick=elements.tobytes())
    return ir.leaf("vector", space.view(view), view.shape[0], table.dtype)


class _Part(NamedTuple):
    """Some elements of a tensor, by their flat numbers, in any shape."""

    value: Value
    elements: np.ndarray

    def rows(self) -> np.ndarray | None:
        return compact(self.value.rows.ravel()[self.elements]) if isinstance(self.value, IndexMap) else None

    def node(self, order: RowOrder) -> Node:
        if isinstance(self.value, Capture):
            return order.space.read(self.value, order.distinct_rows(self.elements))
        return order.node(self.value.map(lambda a: np.broadcast_to(a.ravel()[self.elements], order.shape)))


def _elements(value: Value) -> np.ndarray:
    return np.arange(math.prod(value.shape)).reshape(value.shape or 1)


def _distinct(index: Value) -> np.ndarray:
    """Its elements, but only the first along an axis to which it was expanded."""
    if isinstance(index, Capture) or not index.shape:
        return _elements(index)
    sizes = np.broadcast_shapes(compact(index.rows).shape, compact(index.columns).shape)
    return _elements(index)[tuple(map(slice, sizes))]


class _Choice:
    """For each element of `shape`, the `indices` choose along the last axes of `source`, one for each.

    All parts broadcast to `shape` in their other axes. `values` are those that are to be written.
    """

    def __init__(
        self,
        space: Space,
        shape: Sequence[int],
        source: _Part,
        indices: list[_Part],
        wraps: bool,
        values: _Part | None = None,
    ) -> None:
        self.space, self.shape, self.values, rank = space, tuple(shape), values, len(shape)
        outer, sizes = source.elements.shape[:rank], source.elements.shape[rank:]
        source = source._replace(elements=source.elements.reshape(*outer, -1))
        parts = [*indices, source._replace(elements=source.elements[..., 0]), *([values] if values else [])]
        rows = next((rows for part in parts if (rows := part.rows()) is not None), None)
        self.rows = (
            compact(space.by_rows(Capture(0, self.shape, torch.bool, 0)).rows) if rows is None else rows
        )
        by_index = np.broadcast_shapes(*(index.elements.shape for index in indices))
        self.is_table = (
            is_table(source.value)
            and values is None
            and all(min(outer[a], max(by_index[a], self.rows.shape[a])) == 1 for a in range(rank))
        )
        batch = [a for a in range(rank) if self.rows.shape[a] > 1]
        self.block = [a for a in range(rank) if a not in batch and by_index[a] == 1 < outer[a]]
        self.count = [a for a in range(rank) if a not in batch and outer[a] == 1]
        self.lines = [a for a in range(rank) if a not in self.block + self.count]
        self.blocks = Blocks(math.prod(sizes), math.prod(shape[a] for a in self.block))
        self.per_line = math.prod(shape[a] for a in self.count)
        self.source_axes = [*self.lines, rank, *self.block]
        self.source = source._replace(elements=self._along(source.elements, self.source_axes))

        axes = self.lines + self.count
        order = self._order(axes)
        self.index = ir.const(0, order.width, torch.int64)
        for index, size in zip(indices, sizes, strict=True):
            x = in_range(space, self._node(index, axes), size, wraps)
            self.index = x if index is indices[0] else self.index * size + x
        self.index = pinned(self.index)
        comparisons = self.index.width * self.blocks.size * self.blocks.block
        if self.blocks.size > EXACT or (
            self.per_line > _FEW and comparisons > _MOST_COMPARISONS and not self.is_table
        ):
            raise NotCompilable("many indices into a long axis")

    def _along(self, array: np.ndarray, axes: list[int]) -> np.ndarray:
        """With these axes alone. The one after those of `shape` is that along which the indices choose."""
        array = array if array.ndim > len(self.shape) else array[..., None]
        others = [a for a in range(array.ndim) if a not in axes]
        return array.transpose(others + axes)[(0,) * len(others) + (...,)]

    def _order(self, axes: list[int]) -> RowOrder:
        sizes = (*self.shape, self.blocks.size)
        return RowOrder(self.space, np.broadcast_to(self._along(self.rows, axes), [sizes[a] for a in axes]))

    def _node(self, part: _Part, axes: list[int]) -> Node:
        return part._replace(elements=self._along(part.elements, axes)).node(self._order(axes))

    def read(self) -> IndexMap:
        if self.is_table:
            assert isinstance(self.source.value, Capture)
            source = table_of(self.space, self.source.value, self.source.elements)
        else:
            source = self.source.node(self._order(self.source_axes))
        axes = self.lines + self.count + self.block
        found = self._order(axes).wrap(ir.take(source, self.index, self.blocks))
        return found.map(lambda a: a.transpose(np.argsort(axes)))

    def write(self, adds: float | None = None, fills: bool = False) -> IndexMap:
        """The whole source, with the values written or, times `adds`, added. What `fills` is one number."""
        assert self.values is not None
        order, target = self._order(self.source_axes), self.source.value
        places = np.broadcast_to(self.source.elements, order.shape)
        if len(np.unique(places)) < places.size:
            raise (
                MixesRows if isinstance(target, Capture) else NotCompilable("several values for one element")
            )
        dtype, lines = computing_type(target.dtype), self.index.width // self.per_line
        old, values = self.source.node(order).to(dtype), self.values
        values = values._replace(value=self.space.cast(values.value, target.dtype))

        def spread(x: Node) -> Node:
            return scattered(x, self.index, lines, self.blocks)

        axes = self.lines + self.count + self.block
        if adds is not None:
            new = old + spread(self._node(values, axes).to(dtype) * adds)
        elif self.per_line == 1:
            new = ir.where(
                hits(self.index, lines, self.blocks), self._node(values, self.source_axes).to(dtype), old
            )
        else:
            times = spread(ir.const(1, self.index.width * self.blocks.block, torch.int64))
            if fills:
                new = ir.where(times > 0, self._node(values, self.source_axes).to(dtype), old)
            else:
                self.space.require(times <= 1)  # PyTorch gives a gradient even to the values that lose
                new = ir.where(times > 0, spread(self._node(values, axes).to(dtype)), old)

        def put_back(whole: Tensor, part: Tensor) -> Tensor:
            return whole.flatten().index_put((torch.from_numpy(places.copy()),), part).view(whole.shape)

        return move(self.space, put_back, [target, order.wrap(new.to(target.dtype))])[0]


def _number(value: Any, dtype: torch.dtype) -> Value:
    return value if isinstance(value, Value) else Capture(0, (), dtype, ir.const(value, 1, dtype).attr)


def _is_fill(value: Value) -> bool:
    return isinstance(value, Capture) and value.constant is not None


def _broadcast(value: Value, rank: int) -> _Part:
    """With that many axes. It may have more at the front, of size 1."""
    return _Part(value, _elements(value).reshape((*[1] * rank, *value.shape)[-rank:]))


def _by_tensors(space: Space, input: Value, indices: Sequence[Any], values: Value | None = None) -> _Choice:
    """`input[indices]`, where constant indices may stand beside computed ones."""
    given: list[Any] = []
    for index in indices:
        if isinstance(index, Value) and index.dtype in (torch.bool, torch.uint8):
            raise NotCompilable("a mask, by which the number of elements changes from step to step")
        is_mask = isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)
        given += index.nonzero().unbind(1) if is_mask else [index]
    axes = [axis for axis, index in enumerate(given) if index is not None]
    computed = [axis for axis in axes if isinstance(given[axis], Value)]
    inner = np.broadcast_shapes(*(given[axis].shape for axis in axes)) or (1,)
    rest = [size for axis, size in enumerate(input.shape) if axis not in axes]
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # indices that lie apart go to the front
    ones = (1,) * len(inner)

    def aligned(a: np.ndarray) -> np.ndarray:
        return a.reshape(*[1] * before, *(*ones, *a.shape)[-len(ones) :], *[1] * (len(rest) - before))

    def constant(axis: int, index: Any) -> Any:
        if index is None:
            return slice(None)
        return np.zeros(ones, np.int64) if axis in computed else compact(index.cpu().numpy())

    elements = _elements(input)
    firsts = elements[tuple(constant(axis, index) for axis, index in enumerate(given))]
    offsets = elements[tuple(slice(None) if axis in computed else 0 for axis in range(elements.ndim))]
    source = _Part(input, np.add.outer(firsts, offsets))
    shape = (*rest[:before], *inner, *rest[before:])
    parts = [_Part(given[axis], aligned(_distinct(given[axis]))) for axis in computed]
    return _Choice(space, shape, source, parts, True, values and _broadcast(values, len(shape)))


def _by_element(space: Space, input: Value, dim: int, index: Value, values: Value | None = None) -> _Choice:
    """As in `gather` and `scatter`, whose input may be larger than the index."""
    shape, elements = index.shape or (1,), _elements(input)
    dim %= len(shape)
    elements = elements[tuple(slice(None if axis == dim else size) for axis, size in enumerate(shape))]
    part = values and _broadcast(values, len(shape))
    source = _Part(input, elements[..., None].swapaxes(dim, -1))
    return _Choice(space, shape, source, [_Part(index, _distinct(index))], False, part)


def by_slice(
    space: Space, input: Value, dim: int, index: Value, values: Value | None = None, wraps: bool = False
) -> _Choice:
    """As in `index_select`."""
    elements = _elements(input)
    dim, rank = dim % elements.ndim, elements.ndim
    shape = [math.prod(index.shape) if axis == dim else size for axis, size in enumerate(elements.shape)]
    along = _Part(index, _elements(index).reshape([-1 if axis == dim else 1 for axis in range(rank)]))
    part = values and _Part(values, _elements(values).reshape(shape if values.shape else [1] * rank))
    return _Choice(space, shape, _Part(input, elements[..., None].swapaxes(dim, -1)), [along], wraps, part)


def _index_put(
    space: Space, input: Value, indices: Sequence[Any], values: Value, accumulate: bool
) -> IndexMap:
    return _by_tensors(space, input, indices, values).write(1 if accumulate else None, _is_fill(values))


def _scatter(
    space: Space,
    input: Value,
    dim: int,
    index: Value,
    src: Any = None,
    value: Any = None,
    reduce: str | None = None,
) -> IndexMap:
    if reduce not in (None, "add"):
        raise NotCompilable(f"the reduction `{reduce}`")
    if src and src.shape != index.shape:
        raise NotCompilable("a source that is larger than the index, for which PyTorch has no gradient")
    values = _number(src or value, input.dtype)
    return _by_element(space, input, dim, index, values).write(1 if reduce else None, _is_fill(values))


def _index_add(space: Space, input: Value, dim: int, index: Value, source: Value, alpha: float) -> IndexMap:
    return by_slice(space, input, dim, index, source).write(alpha)


def _index_fill(space: Space, input: Value, dim: int, index: Value, value: Any) -> IndexMap:
    return by_slice(space, input, dim, index, _number(value, input.dtype), wraps=True).write(fills=True)


def gather(space: Space, input: Value, dim: int, index: Value) -> IndexMap:
    return _by_element(space, input, dim, index).read()


# Operands keep their types. `movement` has the first four too, for indices that are all constant.
RULES: Rules = {
    aten.index: lambda space, input, indices: _by_tensors(space, input, indices).read(),
    aten.index_select: lambda space, input, dim, index: by_slice(space, input, dim, index).read(),
    aten.gather: gather,
    aten.index_put: _index_put,
    aten.take: lambda space, input, index: _by_tensors(
        space, input.reshape(math.prod(input.shape)), [index]
    ).read(),
    aten.scatter: _scatter,
    aten.scatter_add: lambda space, input, dim, index, src: _scatter(
        space, input, dim, index, src, None, "add"
    ),
    aten.index_add: _index_add,
    aten.index_copy: lambda space, input, dim, index, source: by_slice(
        space, input, dim, index, source
    ).write(),
    aten.index_fill: _index_fill,
}
