"""`t[i]` for a computed `i` without axes, which is a view whose place in memory changes from step to step.

The trace is rewritten so that such a view has its own memory. What is written there is copied back at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..custom_functions import renumbered
from ..errors import NotCompilable
from ..trace import Op, Place, Ref, Trace, changes_first_argument
from .index_maps import IndexMap, Space, Value
from .indexing import by_slice, is_table
from .lookups import look_up
from .pointwise import Rules
from .rewriting import Rewriter


def select_at(t: Tensor, dim: int, index: Tensor) -> Tensor:
    """Stands in a trace for reading the index and selecting by that number."""
    return t.select(dim, int(index))


def _read(space: Space, input: Value, dim: int, index: Value) -> IndexMap:
    if dim == 0 and is_table(input) and isinstance(index, IndexMap):
        return look_up(space, input, space.by_rows(space.cast(index, torch.int64)), wraps=True)
    return by_slice(space, input, dim, index, wraps=True).read()


def _written(space: Space, input: Value, dim: int, index: Value, values: Value) -> IndexMap:
    return by_slice(space, input, dim, index, values, wraps=True).write()


RULES: Rules = {select_at: _read, _written: _written}


def with_fixed_places(trace: Trace) -> Trace:
    return _Subscripts(trace).rewritten() if any(op.func is select_at for op in trace.ops) else trace


class _Subscript(NamedTuple):
    view: Ref
    base: Ref
    dim: int
    position: Ref
    offset: int  # that the view had in the observed step


class _Subscripts(Rewriter):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.moved: dict[int, Ref] = {}  # by number: those views, and the views of them
        self.subscripts: dict[int, _Subscript] = {}  # by their new storage
        self.stale: set[int] = set()  # storages

    def result(self, ref: Ref) -> Ref:
        ref = self.moved.get(ref.number, ref)
        if ref.place and ref.place.storage in self.stale:
            raise NotCompilable("a view by a computed index is used after a change to what it views")
        return ref

    def add(self, op: Op) -> None:
        given, new_op = op.refs(), renumbered(op._replace(results=()), self.result)
        refs = new_op.refs()
        if op.func is select_at and (place := (view := op.results[0]).place):
            base, dim, index = new_op.args
            self.emit(op, torch.ops.aten.clone.default, (index,), index := self.new(index, ()))
            self.moved[view.number] = view._replace(place=Place(view.number, place.stride, 0))
            self.subscripts[view.number] = _Subscript(self.moved[view.number], base, dim, index, place.offset)
        elif refs and (old := given[0].place) and (new := refs[0].place) and new != old:
            for ref in op.results:
                if ref.place and ref.place.storage == old.storage:
                    offset = ref.place.offset - self.subscripts[new.storage].offset
                    self.moved[ref.number] = ref._replace(place=Place(new.storage, ref.place.stride, offset))
        results = tuple(self.moved.get(ref.number, ref) for ref in op.results)
        self.ops.append(new_op._replace(results=results))
        if changes_first_argument(op.func):
            self._copy_back(op, refs[0])

    def _copy_back(self, op: Op, target: Ref) -> None:
        """Through each subscript that leads to the target. All other views of that memory go stale."""
        written = []
        while target.place:
            written.append(target.place.storage)
            if (found := self.subscripts.get(target.place.storage)) is None:
                break
            self.emit_update(op, _written, found.base, found.dim, found.position, found.view)
            target = found.base
        for storage, other in self.subscripts.items():
            viewed = other.base.place and other.base.place.storage
            if storage not in written and (viewed in written or viewed in self.stale):
                self.stale.add(storage)
