"""Leave to PyTorch, one call a step, what has no rule or mixes batch rows.

A result that can lie in rows comes back to the kernel. Any other, such as a complex spectrum, is
deferred, and the operators that read it join the same call.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from ... import ir
from ...ir import Node
from ...ir.calls import Routine
from ..errors import MixesRows, NotCompilable
from ..trace import Constant, Op, Ref, Trace, defaults, each, named_arguments
from .index_maps import Capture, IndexMap, RowOrder, Space, Value, View, compact, is_shared
from .real_arithmetic import require_finite
from .rules import functional

aten = torch.ops.aten
# Each slice of the first argument along its first axis gives that slice of the result.
_BY_ROW = {
    getattr(aten, name.format(rank))
    for rank in (2, 3)
    for name in (
        *("convolution", "max_pool{}d_with_indices", "avg_pool{}d", "_adaptive_avg_pool{}d"),
        *("adaptive_max_pool{}d", "upsample_nearest{}d", "upsample_bilinear2d", "upsample_bicubic2d"),
    )
}
_MOST_SHARED = 1 << 12  # elements of a result without a batch axis, of which each row then holds a copy
_READS_MEMORY = ("as_strided", "resize", "set", "empty")
# A call's operands are not laid out as the real tensors were.
_ANY_STRIDES: dict[Any, Callable] = {
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), torch.reshape),
    aten._reshape_alias.default: lambda t, size, stride: t.reshape(size),
    aten.view_as_complex.default: lambda t: torch.complex(t[..., 0], t[..., 1]),
}


@dataclass(eq=False)
class _Work:
    func: Any
    args: tuple
    kwargs: dict[str, Any]
    tracks_gradient: bool = True
    in_place: bool = False  # then its result keeps the type of its first argument

    def operands(self) -> list[Any]:
        return list(each(Value, (self.args, *self.kwargs.values())))  # type: ignore[arg-type]


@dataclass(eq=False)
class _Deferred:
    """Result `index` of work that PyTorch will do."""

    work: _Work
    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Whole(View):
    """A tensor of the prologue as it is."""

    def of(self, t: Tensor) -> Tensor:
        return t


class Delegation:
    """To the rules a deferred result is a capture with a negative number, which they refuse to read."""

    def __init__(self, space: Space, trace: Trace) -> None:
        self.space = space
        reads = (ref for op in trace.ops if op.func is not aten.detach.default for ref in op.refs())
        self._uses = Counter(ref.number for ref in (*reads, *trace.outputs, *trace.updates))
        self._sole: dict[tuple[Node, tuple[int, ...]], _Deferred] = {}  # results that only one operator reads
        self._deferred: dict[int, _Deferred] = {}
        self.fused: list[Op] = []
        self.contents: dict[Routine, list[_Work]] = {}

    def results(self, op: Op, args: tuple, kwargs: dict, fuse: Callable[[], Sequence]) -> Sequence:
        """What `fuse` gives, if it can."""
        if not any(ref.dtype.is_complex or ref.sparse for ref in (*op.refs(), *op.results)):
            with suppress(Exception):  # a rule's signature and its code are all that it supports
                found = fuse()
                if not any(isinstance(value, IndexMap) and is_shuffled(self.space, value) for value in found):
                    self.fused.append(op)
                    return found
        func = functional(op.func)
        if isinstance(func, OpOverload):
            _check_pure(func, named_arguments(func, args, kwargs))
            if "check_errors" in defaults(func):  # a check that follows then has nothing left to find
                kwargs = kwargs | {"check_errors": True}
        work = _Work(func, args, kwargs, op.tracks_gradient, in_place=func is not op.func)
        found = [
            self._placed(_Deferred(work, i, tuple(r.shape), r.dtype), r) for i, r in enumerate(op.results)
        ]
        if "check_errors" in kwargs:  # even if the result is not used
            require_finite(self.space, found[0])
        return found

    def holds(self, ref: Ref) -> bool:
        return ref.number in self._deferred

    def resolved(self, value: Any) -> Any:
        """What a call reads. Calls that follow each other become one."""
        if isinstance(value, IndexMap) and self._sole and (order := _order_of(self.space, value)):
            return self._sole.get((order.node(value), value.shape), value) if order.is_leading else value
        return self._deferred[value.number] if _is_deferred(value) else value

    def _placed(self, value: _Deferred, ref: Ref) -> Value:
        shape, space, size = value.shape, self.space, math.prod(value.shape)
        folded = any(t.shape[:1] == shape[:1] and isinstance(t, IndexMap) for t in value.work.operands())
        order = None
        if size and (space.batch == 1 or (folded and shape and shape[0] % space.batch == 0)):
            order = space.leading(shape)
        elif size and space.batch in shape:
            order = space.along(shape, shape.index(space.batch))
        if value.dtype.is_complex or ref.sparse or not (order or 0 < size <= _MOST_SHARED):
            if value.work.in_place:
                raise NotCompilable("a change in place to a tensor that the kernel does not hold")
            assert ref.number < 0
            self._deferred[ref.number] = value
            return Capture(ref.number, shape, value.dtype)
        writer = _Writer(self)
        call = writer.call(value, order)
        self.contents[call.attr], x = list(writer.works), call.to(value.dtype)
        if order and order.is_leading and self._uses[ref.number] == 1:
            self._sole[x, shape] = value
        return order.wrap(x) if order else space.shared(x, shape)


def _is_deferred(value: Any) -> bool:
    return isinstance(value, Capture) and value.number < 0 and not is_shared(value)


def is_shuffled(space: Space, value: IndexMap) -> bool:
    """Whether rows are missing or out of order. All that reads such a tensor would mix rows."""
    present, first = np.unique(compact(value.rows), return_index=True)
    return bool(value.rows.size and (len(present) < space.batch or (np.diff(first) < 0).any()))


def _check_pure(func: OpOverload, named: dict[str, Any]) -> None:
    writes = func._schema.is_mutable or (named.get("training") and named.get("running_mean") is not None)
    random = torch.Tag.nondeterministic_seeded in func.tags and named.get("dropout_p") != 0
    if writes or random or func is aten.view.dtype or func.overloadpacket.__name__.startswith(_READS_MEMORY):
        raise NotCompilable("the compiler has no rule for it")
    if named.get("sparse") or named.get("sparse_grad"):
        raise NotCompilable("a sparse gradient")
    indices = each(Value, named.get("indices"))  # type: ignore[arg-type]
    by_position = func is aten.index.Tensor and all(t.dtype in (torch.int64, torch.int32) for t in indices)
    if torch.Tag.dynamic_output_shape in func.tags and not by_position:
        raise NotCompilable("the shape of its result depends on values")


def _order_of(space: Space, value: IndexMap) -> RowOrder | None:
    """None unless all batch rows have the same share in it."""
    try:
        order = space.order([value])
        order.node(value)
    except MixesRows:
        return None
    return order


class _Writer:
    """The Python source of one call."""

    def __init__(self, delegation: Delegation) -> None:
        self.space, self.resolved = delegation.space, delegation.resolved
        self.rows: dict[Node, str] = {}
        self.whole: dict[int, str] = {}
        self.differentiable: set[str] = set()  # of those names
        self.works: dict[_Work, str] = {}
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []
        self.by_row = True
        self._reach: dict[_Work, set[str]] = {}  # the operands in each result's history

    def call(self, value: _Deferred, order: RowOrder | None) -> Node:
        """Without an `order`, each row gets a copy of the whole result."""
        for work in self._in_turn(value):
            self._add(work)
        result, self.differentiable = self._operand(value)
        size, batch = math.prod(value.shape), self.space.batch
        width = order.width if order else size
        self.by_row &= bool(order and order.is_leading)
        if not order:
            result = f"{result}.reshape(1, -1).expand({batch}, -1)"
        elif not order.is_leading:
            result = f"{result}.take({self._index(order.by_row(np.arange(size)))})"
        elif value.shape != (batch, width):
            result = f"{result}.reshape(-1, {width})"
        lines = [*self.lines, f"return {result}"]
        parameters = ", ".join([*self.rows.values(), *self.whole.values()])
        source, names = "\n    ".join([f"def call({parameters}):", *lines]), dict(self.constants)
        exec(source, names)
        described = {n: Constant(c) if isinstance(c, Tensor) else c for n, c in self.constants.items()}
        routine = Routine(
            f"{source}\n{described}",
            names.pop("call"),
            ", ".join(dict.fromkeys(_name(work.func) for work in self.works)),
            self.space.batch,
            tuple(self.whole),
            tuple(name in self.differentiable for name in self.whole.values()),
            self.by_row,
        )
        wide = any(t.dtype == torch.float64 for t in self.rows) or value.dtype == torch.float64
        args = [
            (x if name in self.differentiable else x.detach()).to(torch.float64 if wide else torch.float32)
            for x, name in self.rows.items()
        ]
        return ir.node("call", args, width, routine)

    def _in_turn(self, value: _Deferred) -> Iterable[_Work]:
        order: dict[_Work, None] = {}
        stack = [(value.work, False)]
        while stack:
            work, expanded = stack.pop()
            if expanded:
                order[work] = None
            elif work not in order:
                operands = map(self.resolved, work.operands())
                stack += [(work, True), *((t.work, False) for t in operands if isinstance(t, _Deferred))]
        return order

    def _add(self, work: _Work) -> None:
        reach = self._reach[work] = set()

        def written(argument: Any) -> str:
            if isinstance(argument, Value):
                text, sources = self._operand(self.resolved(argument))
                reach.update(sources if work.tracks_gradient and work.func is not aten.detach.default else ())
                return text if work.tracks_gradient else f"{text}.detach()"
            if isinstance(argument, tuple) and any(True for _ in each(Value | Tensor, argument)):  # type: ignore[arg-type]
                return f"({''.join(written(item) + ', ' for item in argument)})"
            return self._constant(argument)

        first, *others = work.operands()
        per_row = getattr(work.func, "overloadpacket", None) in _BY_ROW and not isinstance(first, Capture)
        self.by_row &= per_row and all(isinstance(t, Capture) and t.number >= 0 for t in others)
        given = [*map(written, work.args), *(f"{name}={written(x)}" for name, x in work.kwargs.items())]
        function = self._constant(work.func)
        if work.func in _ANY_STRIDES:
            function = f"{self._constant(_ANY_STRIDES)}[{function}]"
        self.works[work] = f"v{len(self.works)}"
        self.lines.append(f"{self.works[work]} = {function}({', '.join(given)})")

    def _operand(self, value: Any) -> tuple[str, set[str]]:
        """An expression for it, and the parameters to which it passes a gradient."""
        inexact = value.dtype.is_floating_point or value.dtype.is_complex
        if isinstance(value, _Deferred):
            text, sources = self.works[value.work], self._reach[value.work]
            text = f"{self._constant(_result)}({text}, {value.index})"
            if not value.work.in_place:
                return text, sources if inexact else set()
        elif isinstance(value, Capture) and value.columns is None:
            number = self.space.view(Whole("whole", value.number, value.shape, value.dtype))
            text = self.whole.setdefault(number, f"w{len(self.whole)}")
            sources = {text}
        else:
            x, form = self._in_rows(value)
            name = self.rows.setdefault(x, f"r{len(self.rows)}")
            text, sources = name + form, {name}
        return f"{text}.to({self._constant(value.dtype)})", sources if inexact else set()

    def _in_rows(self, value: Any) -> tuple[Node, str]:
        """A node that holds it, and what makes the tensor of that node's matrix."""
        order = _order_of(self.space, value) if isinstance(value, IndexMap) else None
        if order and order.is_leading and value.shape:
            return order.node(value), "" if value.shape == (
                self.space.batch,
                order.width,
            ) else f".reshape{(-1, *value.shape[1:])}"
        self.by_row = False
        rows = compact(value.rows) if isinstance(value, IndexMap) else np.array(0)
        used, places = np.unique(
            columns := compact(np.asarray(value.columns).reshape(value.shape)), return_inverse=True
        )
        index = rows * len(used) + places.reshape(columns.shape)
        return self.space.arrange(used), f".take({self._index(index)}).expand({value.shape})"

    def _index(self, array: np.ndarray) -> str:
        with torch.inference_mode(False):
            return self._constant(torch.tensor(np.asarray(array), device=self.space.device))

    def _constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name


def _result(results: Any, index: int) -> Tensor:
    return results if isinstance(results, Tensor) else results[index]


def _name(func: Any) -> str:
    return getattr(func, "overloadpacket", func).__name__
