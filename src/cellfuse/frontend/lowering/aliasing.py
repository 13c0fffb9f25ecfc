"""What each traced tensor holds, as the step changes memory in place and reads it through views."""

import math

import torch

from ... import ir
from ..errors import NotCompilable
from ..trace import Ref
from .index_maps import Capture, IndexMap, Space, Value
from .movement import through_memory


class Tensors:
    """Tensors that share memory also share their gradient's history, unless one was detached from another.

    Such a *family* goes by the number of its first tensor. Memory belongs to the last family to write it.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.constants: dict[int | None, tuple[float, torch.dtype]] = {}  # by storage
        self.lenders: dict[int, IndexMap] = {}  # by number: the row values that lent their shapes
        self._refs: dict[int, Ref] = {}
        self._values: dict[int, tuple[int, Value | Ref | None]] = {}  # with the version of their memory
        self._families: dict[int, int] = {}
        self._parents: dict[int, int] = {}
        self._written: dict[int, tuple[int, int, Value]] = {}  # by storage: version, family and contents

    def family(self, ref: Ref) -> int:
        return self._families.get(ref.number, ref.number)

    def declare(self, ref: Ref, viewed: Ref | None = None, detached: bool = False) -> None:
        self._refs[ref.number] = ref
        if viewed is not None and detached:
            self._parents[ref.number] = self.family(viewed)
        elif viewed is not None:
            self._families[ref.number] = self.family(viewed)

    def define(self, ref: Ref, value: Value | Ref | None) -> None:
        """A `Ref` stands for that tensor detached, should it ever be read. None is a result with no rule."""
        self._values[ref.number] = self._version(ref), value

    def read(self, ref: Ref) -> Value:
        version, value = self._values.get(ref.number, (0, ...))
        if version != self._version(ref):
            value = self._read_again(ref)
        elif isinstance(value, Ref):
            value = self.detached(self.read(value))
        elif value is None:
            raise NotCompilable("it uses the index of a maximum or minimum, or another secondary result")
        elif not isinstance(value, Value):
            return self._capture(ref)
        self.define(ref, value)
        return value

    def write(self, ref: Ref, value: Value) -> None:
        assert ref.place is not None
        base, family = self._refs[ref.place.storage], self.family(ref)
        whole = value
        if (ref.shape, ref.place) != (base.shape, base.place):
            whole = self.space.on_shared(through_memory, self._contents(ref), base, ref, value)
        self._written[base.number] = self._version(ref) + 1, family, whole
        self.define(ref, value)

    def write_untracked(self, ref: Ref, value: Value) -> None:
        """Under `no_grad` the memory takes new values, but keeps its history."""
        assert ref.place is not None
        base = self._refs[ref.place.storage]
        version, owner, old = self._written.get(base.number) or (0, self.family(base), self.read(base))
        if (ref.shape, ref.place) != (base.shape, base.place):
            value = self.space.on_shared(through_memory, old, base, ref, value)
        self._written[base.number] = version + 1, owner, self.with_gradient_of(value, old)

    def detached(self, value: Value) -> Value:
        return self.space.on_shared(_detached, value)

    def with_gradient_of(self, value: Value, old: Value) -> Value:
        return self.space.on_shared(_with_gradient_of, value, old) if value.dtype.is_floating_point else value

    def _version(self, ref: Ref) -> int:
        return self._written[ref.place.storage][0] if ref.place and ref.place.storage in self._written else 0

    def _capture(self, ref: Ref) -> Capture:
        constant, dtype = self.constants.get(ref.place and ref.place.storage, (None, None))
        constant = constant if dtype == ref.dtype else None
        return Capture(ref.number, tuple(ref.shape), ref.dtype, constant, self.lenders.get(ref.number))

    def _contents(self, ref: Ref) -> Value:
        """All of the memory that `ref` lies in, as its family sees it."""
        assert ref.place is not None
        base = self._refs[ref.place.storage]
        _, owner, whole = self._written.get(base.number) or (0, self.family(base), self.read(base))
        family: int | None = self.family(ref)
        if family == owner:
            return whole
        while family is not None and family != owner:
            family = self._parents.get(family)
        if family is None:
            raise NotCompilable("it reads a tensor after an in-place change to a detached view of it")
        return self.detached(whole)

    def _read_again(self, ref: Ref) -> Value:
        assert ref.place is not None
        base, whole = self._refs[ref.place.storage], self._contents(ref)
        if (ref.shape, ref.place) == (base.shape, base.place):
            return self.space.on_shared(Space.by_rows, whole)
        return self.space.on_shared(through_memory, whole, base, ref)


def _detached(space: Space, value: Value) -> IndexMap:
    value = space.by_rows(value)
    if not value.dtype.is_floating_point or not math.prod(value.shape):
        return value
    order = space.order([value])
    return order.wrap(order.node(value).detach())


def _with_gradient_of(space: Space, value: Value, old: Value) -> IndexMap:
    order = space.order([value, old])
    return order.wrap(ir.apply("straight_through", order.node(value), order.node(old)))
