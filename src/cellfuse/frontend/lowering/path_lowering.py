"""Lower the operators of one trace, which is one path through a step."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Self

import numpy as np
import torch
from torch._ops import OpOverload

from ... import ir
from ...ir import OPS, Node, Step
from ...passes.branches import Path
from ...passes.influence import Reach, reach
from ...passes.integers import InexactInteger, requirements
from ...passes.simplify import row_by_row
from ..custom_functions import CustomGradient
from ..errors import MixesRows, NotCompilable
from ..trace import Constant, Op, Ref, Trace, changes_first_argument, data, named_arguments
from . import movement
from .aliasing import Tensors
from .batch_axes import Axis, BatchAxes
from .custom_gradients import Backward, begin_backward, end_backward
from .delegation import Delegation, is_shuffled
from .index_maps import Capture, IndexMap, RowOrder, Space, Value, View, compact, is_shared
from .real_arithmetic import require_finite
from .rules import FILLING, apply_rule, functional

aten = torch.ops.aten
_DTYPES = {
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}


class PathLowering:
    def __init__(self, trace: Trace, axes: BatchAxes, space: Space, delegates: bool) -> None:
        self.trace, self.axes, self.space = trace, axes, space
        self.delegation = Delegation(space, trace) if delegates else None
        self.decisions: list[tuple[Node, bool]] = []
        self.noise: list[Node] = []
        self.functions: list[Backward] = []
        self.tensors = Tensors(self.space)
        self.draws: list[RowOrder] = []
        self.any_batch = self.space.batch > 1 and axes.are_first
        self.made: list[tuple[int, IndexMap]] = []  # each result, after the number of its op
        self.checked: set[Node] = set()
        self.through_data: set[int] = set()  # families
        # For each family, the given and the prologue's tensors that are in its autograd history.
        self.history: dict[int, set[Ref]] = defaultdict(set)
        self.leaves: dict[int, Node] = {}
        for op, refs, places in (("input", trace.inputs, axes.inputs), ("state", trace.states, axes.states)):
            for i, (ref, axis) in enumerate(zip(refs, places, strict=True)):
                self._give(op, i, ref, axis)
        for number, operation in enumerate(trace.ops):
            try:
                self._add(number, operation)
            except NotCompilable as error:
                raise self._blame(number, error) from None
            except Exception as error:  # a rule's signature and its code are all that it supports
                raise self._blame(
                    number, NotCompilable("the compiler has no rule for these arguments")
                ) from error

    def _give(self, op: str, number: int, ref: Ref, axis: Axis) -> None:
        if ref.dtype not in _DTYPES:
            raise NotCompilable(f"a {ref.dtype} tensor among the inputs or the state")
        if not ref.shape.numel():
            raise NotCompilable("an empty tensor")
        width = ref.shape.numel() // (1 if axis is None else self.space.batch)
        x = self.leaves[ref.number] = ir.leaf(op, number, width, ref.dtype)
        self.tensors.declare(ref)
        self.tensors.define(
            ref,
            self.space.shared(x, ref.shape) if axis is None else self.space.along(ref.shape, axis).wrap(x),
        )
        self.history[ref.number].add(ref)

    def _blame(self, number: int, error: NotCompilable) -> NotCompilable:
        """Mixed rows show only where they meet, so look back for what dropped or reordered some."""
        for earlier, value in self.made if isinstance(error, MixesRows) else ():
            if is_shuffled(self.space, value):
                number, error = earlier, MixesRows()
                break
        return NotCompilable(f"`{self.trace.ops[number].name}`: {error}, at {self.trace.lines[number]}")

    def _add(self, number: int, op: Op) -> None:
        refs, in_place = op.refs(), changes_first_argument(op.func)
        detaches = op.func in (aten.detach.default, aten.detach_.default, data)
        for ref in () if in_place else op.results:
            is_view = bool(refs) and (ref.place is None or ref.place.storage != ref.number)
            self.tensors.declare(ref, refs[0] if is_view else None, detaches or not op.tracks_gradient)
            if op.func is data or (is_view and self.tensors.family(refs[0]) in self.through_data):
                self.through_data.add(self.tensors.family(ref))
        if not op.on_rows:
            return self._note_prologue(op, in_place)
        if op.func is aten._local_scalar_dense.default:
            self.any_batch = False
            return self.decisions.append((self._result(refs[0], None), op.answer == "True"))
        if op.func is aten._linalg_check_errors.default:  # what came before has checked for itself
            return None
        if op.func is require_finite:
            return require_finite(self.space, self.tensors.read(refs[0]))
        if not op.results:
            raise NotCompilable("the compiler has no rule for it")
        if op.func is begin_backward:
            return self.functions.append(Backward(self.tensors, op, len(self.functions)))
        if op.func is end_backward:
            self.functions[-1].end(op)
            return self._note_history(op, list(op.args[1]))
        if detaches and self.delegation and self.delegation.holds(refs[0]):
            op = op._replace(func=aten.detach.default, tracks_gradient=False)
        elif detaches:
            return self.tensors.define(op.results[0], refs[0])
        for ref in (*refs, *op.results):
            foreign = not self.delegation if ref.dtype.is_complex or ref.sparse else ref.dtype not in _DTYPES
            may_move = ref.device.type == "cpu" and ref not in op.results  # `bind` copies it from the host
            if foreign or (ref.device != self.space.device and not may_move):
                raise NotCompilable(f"a {'sparse ' * ref.sparse}{ref.dtype} tensor on {ref.device}")
        if in_place and self.tensors.family(refs[0]) in self.through_data:
            raise NotCompilable("a change in place through `.data`")

        values = self._results(op)
        self._note_history(op, refs)
        for i, ref in enumerate(op.results):
            value = (
                self.space.cast(values[i].reshape(*ref.shape), ref.dtype) if any(values[i : i + 1]) else None
            )
            if value is not None and in_place:
                (self.tensors.write if op.tracks_gradient else self.tensors.write_untracked)(ref, value)
            else:
                as_it_is = op.tracks_gradient or (self.delegation and self.delegation.holds(ref))
                self.tensors.define(ref, value if as_it_is or not value else self.tensors.detached(value))
            if isinstance(value, IndexMap):
                self.made.append((number, value))
                self.any_batch &= sum(size > 1 for size in compact(value.rows).shape) == 1
            elif value is not None:
                self.any_batch = False
        self._check_types()

    def _results(self, op: Op) -> Sequence[Value]:
        if not any(ref.shape.numel() for ref in op.results):
            return [IndexMap(none := np.zeros(ref.shape, np.int64), none, ref.dtype) for ref in op.results]
        args, kwargs = op.call(self.tensors.read, lambda *args, **kwargs: (args, kwargs))
        func = functional(op.func)
        if isinstance(func, OpOverload) and func.overloadpacket in movement.VIEWS | movement.COPIES:
            self.any_batch &= movement.keeps_batch_whole(func, named_arguments(func, args, kwargs))

        def rule(space: Space, args: tuple, kwargs: dict) -> Sequence[Value]:
            return apply_rule(space, op, args, kwargs, self._noise)

        # A shared value may meet a capture that has a row for each sequence, as in `ones_like(h) * t`.
        shape, batch = op.results[0].shape, self.space.batch
        spreads = shape[:1] == (batch,) and any(
            isinstance(value := self.tensors.read(ref), Capture)
            and not is_shared(value)
            and ref.shape[:1] == (batch,)
            for ref in op.refs()
        )
        if spreads and any(is_shared(self.tensors.read(ref)) for ref in op.refs()):
            with suppress(MixesRows):
                return rule(self.space, args, kwargs)
        fuse = partial(self.space.on_shared, rule, args, kwargs)
        return self.delegation.results(op, args, kwargs, fuse) if self.delegation else fuse()

    def _noise(self, kind: str, order: RowOrder, dtype: torch.dtype) -> Node:
        if order.space.is_shared:
            raise MixesRows("a draw that all rows share")
        self.draws.append(order)
        self.any_batch &= order.is_leading
        self.noise.append(ir.leaf("noise", (kind, len(self.noise), dtype), order.width, dtype))
        return self.noise[-1]

    def _check_types(self) -> None:
        """An operator may take types that the IR's operations do not, as `floor` takes integers."""
        for x in ir.walk(self.space.new_nodes(), stop=self.checked):
            if x not in self.checked and not OPS[x.op].types.accepts(x):
                raise NotCompilable(f"the compiler has no rule for it on {x.args[0].dtype}")
            self.checked.add(x)

    def _note_prologue(self, op: Op, in_place: bool) -> None:
        """Tensors that hold one number become constants of the IR."""
        packet, constants = getattr(op.func, "overloadpacket", None), self.tensors.constants
        for ref in op.results:
            if ref.place is None:
                continue
            if in_place or "out" in op.kwargs or isinstance(op.func, CustomGradient):
                constants.pop(ref.place.storage, None)
            elif packet in FILLING and ref.dtype in _DTYPES:
                assert isinstance(op.func, OpOverload)
                value = FILLING[packet]
                value = (
                    named_arguments(op.func, op.args, op.kwargs)[value] if isinstance(value, str) else value
                )
                constants[ref.place.storage] = ir.const(value, 1, ref.dtype).attr, ref.dtype
                lender = op.refs()[0] if op.name.endswith("_like") else None
                if lender and isinstance(like := self.tensors.read(lender), IndexMap):
                    self.tensors.lenders[ref.number] = like
            elif packet is aten.clone and isinstance(op.args[0], Constant) and ref.shape.numel() == 1:
                constants[ref.place.storage] = op.args[0].tensor.item() * 1, ref.dtype

    def _note_history(self, op: Op, refs: list[Ref]) -> None:
        if op.tracks_gradient and not op.name.endswith("_like"):
            sources = set().union(*map(self._history_of, refs))
            for ref in op.results:
                if ref.dtype.is_floating_point or ref.dtype.is_complex:
                    self.history[self.tensors.family(ref)] |= sources

    def _history_of(self, ref: Ref) -> set[Ref]:
        if not (ref.dtype.is_floating_point or ref.dtype.is_complex):
            return set()
        mine = {ref} if ref.number in self.trace.differentiable and not ref.dtype.is_complex else set()
        return mine | self.history.get(self.tensors.family(ref), set())

    def finish(self, number: int) -> Self:
        """`path` has the next states, the outputs, and this path's `number` or -1."""
        trace = self.trace
        self.states = tuple(self.leaves[ref.number] for ref in trace.states)
        self.axes = axes = self.axes._replace(outputs=tuple(map(self._axis_of, trace.outputs)))
        self.any_batch &= axes.are_first
        updates = tuple(map(self._result, trace.updates, axes.states))
        step = Step(self.states, updates, tuple(map(self._result, trace.outputs, axes.outputs)))
        step = self._with_whole_history(step)
        self.reached = tuple(frozenset(self._numbers(reach(x))) for x in step.outputs + step.updates)
        checks = [*self.space.checks, *(row_by_row(x if answer else ~x) for x, answer in self.decisions)]
        self.space.checks.clear()
        try:
            checks += requirements([*step.states, *step.updates, *step.outputs, *checks])
        except InexactInteger as error:
            raise NotCompilable(f"{error}{self.place_of(error.node)}") from None
        status = ir.const(number, 1, torch.int32)
        if checks:
            failed = ir.reduce("max", ir.concat((~x).to(torch.int32) for x in dict.fromkeys(checks)))
            status = ir.where(failed > 0, -1, status)
        self.path = Path(tuple(self.decisions), (*step.updates, *step.outputs, status))
        return self

    def place_of(self, x: Node) -> str:
        culprit = self.space.columns(x)[0]
        number = next((n for n, value in self.made if (compact(value.columns) == culprit).any()), None)
        return "" if number is None else f", at {self.trace.lines[number]}"

    def _axis_of(self, ref: Ref) -> Axis:
        """An output's. One that no row has a part in is spread over them if it can be."""
        value, batch = self.tensors.read(ref), self.space.batch
        if is_shared(value) or batch not in ref.shape or (batch == 1 and not self.axes.are_first):
            return None
        varies = compact(value.rows).shape if isinstance(value, IndexMap) else ()
        return varies.index(batch) if batch in varies else ref.shape.index(batch)

    def _result(self, ref: Ref, axis: Axis) -> Node:
        try:
            if ref.dtype not in _DTYPES or ref.device != self.space.device:
                raise NotCompilable(f"the step returns a {ref.dtype} tensor on {ref.device}")
            value = self.tensors.read(ref)
            self.any_batch &= isinstance(value, IndexMap)
            if axis is not None:
                return self.space.along(ref.shape, axis).node(value)
            if not ref.shape.numel():
                raise NotCompilable("an empty tensor")
            if isinstance(value, Capture):
                return self.space.whole(value)
            if self.space.batch > 1:
                raise MixesRows(f"a result of shape {list(ref.shape)}, which has no batch axis")
            return self.space.leading(ref.shape).node(value)
        except NotCompilable as error:
            makers = [number for number, op in enumerate(self.trace.ops) if ref in op.results]
            raise self._blame(makers[-1], error) if makers else error from None

    def _numbers(self, leaves: Reach) -> set[int]:
        """Of the tensors that those leaves stand for."""
        views, givens = list(self.space.views), {leaf: number for number, leaf in self.leaves.items()}
        found = {givens[x] for x in leaves if x in givens}
        for x in leaves:
            if isinstance(x, int) or x.op in ("vector", "fixed", "lookup"):
                found.add(views[x if isinstance(x, int) else getattr(x.attr, "number", x.attr)].number)
        return found

    def _with_whole_history(self, step: Step) -> Step:
        """A tensor that autograd would reach gets zeros, even if none of its elements reaches the result."""
        differentiable = set(self.trace.differentiable)

        def tied(x: Node, ref: Ref) -> Node:
            reached = self._numbers(reach(x))
            for source in sorted(self._history_of(ref)):
                if source.number in differentiable - reached and source.shape.numel():
                    x = ir.apply("tie", x, ir.repeat(self._first_element(source), x.width).to(x.dtype))
            return x

        ends = (*step.outputs, *step.updates)
        found = tuple(map(tied, ends, (*self.trace.outputs, *self.trace.updates)))
        return Step(step.states, found[len(step.outputs) :], found[: len(step.outputs)])

    def _first_element(self, ref: Ref) -> Node:
        if ref.number in self.leaves:
            return ir.part(self.leaves[ref.number], 0, 1)
        view = View("vector", ref.number, (1,), ref.dtype, pick=bytes(8))
        return ir.leaf("vector", self.space.view(view), 1, ref.dtype)
