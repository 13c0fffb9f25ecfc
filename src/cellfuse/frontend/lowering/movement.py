"""Operators that only move elements are lowered by running them on indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import ir
from ..errors import MixesRows, NotCompilable
from ..trace import each
from .index_maps import IndexMap, RowOrder, Space, Value, compact

aten = torch.ops.aten


def move(
    space: Space, function: Callable[..., Any], operands: Sequence[Value], filler: float = 0
) -> list[IndexMap]:
    """`function(*operands)`, all of one type. Where it leaves a 0 of its own, the result holds `filler`.

    Rows and columns are counted from 1 meanwhile. A capture belongs to no row yet, and its elements are
    counted down from -1.
    """
    rows, columns, captures, taken = list[Tensor](), list[Tensor](), [], 0
    for value in operands:
        if isinstance(value, IndexMap):
            codes = compact(value.rows) + 1, compact(value.columns) + 1
        else:
            size = math.prod(value.shape) if value.constant is None else 1
            elements = np.arange(size).reshape(value.shape if value.constant is None else ())
            codes = np.array(0), -1 - taken - elements
            captures.append((value, taken, size))
            taken += size
        for found, code in zip((rows, columns), codes, strict=True):
            found.append(torch.from_numpy(np.array(code, np.int64)).expand(value.shape))
    results = (each(Tensor, function(*indices)) for indices in (rows, columns))
    dtype = operands[0].dtype
    return [
        _decode(space, row.numpy(), column.numpy(), dtype, captures, filler)
        for row, column in zip(*results, strict=True)
    ]


def _decode(
    space: Space, rows: np.ndarray, columns: np.ndarray, dtype: torch.dtype, captures: list, filler: float
) -> IndexMap:
    shape, rows, columns = rows.shape, compact(rows), compact(columns)
    if (columns > 0).all():
        return IndexMap(np.broadcast_to(rows - 1, shape), np.broadcast_to(columns - 1, shape), dtype)
    order = _order_around(space, rows, shape)
    codes = order.distinct_rows(columns)
    row = codes[0] - 1
    if (codes != codes[0])[:, codes[0] >= 0].any():
        raise MixesRows
    if (filled := codes[0] == 0).any():
        row[filled] = space.columns(ir.const(filler, int(filled.sum()), dtype))
    for capture, taken, size in captures:
        elements = -1 - taken - codes
        mine = (elements >= 0) & (elements < size)
        if (mine != mine[0]).any():
            raise MixesRows
        if mine.any():
            row[mine[0]] = space.columns(space.read(capture, elements[:, mine[0]]))
    return order.place(row, dtype)


def _order_around(space: Space, rows: np.ndarray, shape: tuple[int, ...]) -> RowOrder:
    """Elements that belong to no row join the one that they lie beside."""
    for axis in range(rows.ndim if space.batch > 1 else 0):
        line = rows.max(tuple(other for other in range(rows.ndim) if other != axis), keepdims=True)
        if line.all() and ((rows == line) | (rows == 0)).all():
            return RowOrder(space, np.broadcast_to(line - 1, shape))
    if space.batch > 1 and rows.any():
        raise MixesRows
    return space.leading(shape)


def run_on_indices(space: Space, func: Any, named: dict[str, Any], dtype: torch.dtype) -> list[IndexMap]:
    """An operator of `VIEWS` or `COPIES`. Its index arguments are constants."""
    filler, named = 0, dict(named)
    if func.overloadpacket is aten.constant_pad_nd:
        filler, named["value"] = named["value"], 0
    operands = [space.cast(value, dtype) for value in each(Value, list(named.values()))]  # type: ignore[arg-type]

    def function(*indices: Tensor) -> Any:
        remaining = iter(indices)

        def fill(value: Any) -> Any:
            if isinstance(value, Value):
                return next(remaining)
            return list(map(fill, value)) if isinstance(value, tuple | list) else _on_cpu(value)

        filled = {"self" if name == "input" else name: fill(value) for name, value in named.items()}
        return _STAND_FOR.get(func.overloadpacket, func)(**filled)

    return move(space, function, operands, filler)


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _index_put(self: Tensor, indices: list, values: Tensor, accumulate: bool) -> Tensor:
    hits = aten.index_put(torch.zeros_like(self), indices, self.new_ones(()), True)
    if accumulate or (hits > 1).any():  # PyTorch gives a gradient even to the values that lose
        raise NotCompilable("several values for one element")
    return aten.index_put(self.contiguous(), indices, values)


_STAND_FOR: dict[Any, Callable] = {  # indices are not laid out as the real tensors are
    **dict.fromkeys((aten.view, aten._unsafe_view), lambda self, size: self.reshape(size)),
    aten._reshape_alias: lambda self, size, stride: self.reshape(size),
    aten.clone: lambda self, memory_format: self,
    aten.index_put: _index_put,
}


def packets(names: str) -> set:
    return {getattr(aten, name) for name in names.split()}


VIEWS = packets(
    "alias view _unsafe_view _reshape_alias squeeze unsqueeze t transpose permute expand select slice split "
    "split_with_sizes unsafe_split unsafe_split_with_sizes unbind diagonal unfold"
)
COPIES = packets(
    "clone cat stack repeat flip roll index index_select gather index_put constant_pad_nd tril triu "
    "diag_embed reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d"
)


_RESHAPING = packets(
    "clone alias view _unsafe_view _reshape_alias squeeze unsqueeze t transpose permute expand"
)
_ALONG_DIM = packets("cat stack slice select split split_with_sizes unsafe_split unbind index_select")


def keeps_batch_whole(func: Any, named: dict[str, Any]) -> bool:
    """Whether a move would do the same at any other batch size. A size in it is taken to follow the batch."""
    packet = func.overloadpacket
    whole = (
        packet is aten.slice and not named["start"] and (named["end"] or 0) >= 2**62 and named["step"] == 1
    )
    if packet in _RESHAPING or packet is aten.stack or whole:
        return True
    values = each(IndexMap, [*named.values()])
    return packet in _ALONG_DIM and all(v.shape and compact(v.rows).shape[named["dim"]] == 1 for v in values)


def through_memory(
    space: Space, whole: Value, outer: Any, inner: Any, value: Value | None = None
) -> IndexMap:
    """The view `inner` of `outer`, which holds `whole`; or all of that, with `value` written to the view."""

    def function(indices: Tensor, new: Tensor | None = None) -> Tensor:
        memory = torch.empty_strided(outer.shape, outer.place.stride, dtype=torch.int64, device="cpu")
        offset = inner.place.offset - outer.place.offset
        view = memory.copy_(indices).as_strided(inner.shape, inner.place.stride, offset)
        if new is None:
            return view
        view.copy_(new)
        return memory

    if outer.dtype != inner.dtype:
        raise NotCompilable("a change in place through a view of another type")
    (result,) = move(space, function, [whole] if value is None else [whole, value])
    return result
