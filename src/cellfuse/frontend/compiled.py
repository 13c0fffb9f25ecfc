"""A step that has been observed and lowered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import ir
from ..ir import Node
from ..ir.calls import is_call
from ..passes.dependence import Dependence
from ..passes.influence import Influence
from ..passes.legalize import working_type
from ..runtime.arithmetic import Arithmetic
from ..runtime.devices import backend_for, is_capturing
from .containers import NOT_APART
from .errors import NotCompilable
from .guards import Guard
from .lowering import Lowered, lower
from .lowering.custom_gradients import with_backward_passes
from .lowering.real_arithmetic import in_real_arithmetic
from .lowering.small_weights import with_small_weights_flat, with_views_folded
from .observation import Observation
from .paths import joint_guard, with_path
from .plain_loop import batch_axis_of
from .replay import prologue_of
from .trace import Op, Ref, Trace

if TYPE_CHECKING:
    from .binding import Binding

Forms = dict[int, Ref]  # by number


class CompiledStep:
    """It holds none of the cell's tensors. `operands` is the type to which autocast rounds for matmuls.

    With an `earlier` binding, what was `seen` is a further path through that step.
    """

    def __init__(
        self, seen: Observation, operands: torch.dtype | None, earlier: "Binding | None" = None
    ) -> None:
        assert seen.trace is not None
        self.trees, self.refilled, self.carrying = seen.trees, seen.refilled, seen.carrying
        self.renews_containers = seen.renews_containers
        self.paths: tuple[Trace, ...] = (seen.trace,)
        self.guard: Guard = lambda cell: None  # set once the step is trusted
        self.capture_names = [seen.snapshot.items[id(t)].name for t in seen.recorder.captures]
        self.writes = [(name, ref.number) for _, name, ref in seen.writes]
        self.reads_flags = seen.recorder.reads_flags
        self.keys: list[tuple] = []  # under which it is known
        self.dead_ends = 0  # calls in a row that it has left to the plain loop
        self.may_overwrite = seen.carry.inputs  # what a further path is expected to change in place
        self.fruitless = 0  # observed steps that showed no further path to compile
        if earlier:
            self._add_to(earlier, seen)
        extended = [
            replace(path, outputs=(*path.outputs, *(path.inputs[i] for i in sorted(self.carrying.inputs))))
            for path in self.paths
        ]
        self.trace = trace = extended[-1]
        inlined = list(map(with_backward_passes, extended))
        paths = [in_real_arithmetic(path) for path in inlined]
        if earlier and any(a.ops != b.ops for a, b in zip(paths, inlined, strict=True)):
            raise NotCompilable("complex or sparse tensors in a step that takes several paths")
        self.lowered = lowered = lower(paths, seen.batch)
        self.outputs = [
            (tuple(n for i, n in enumerate(ref.shape) if i != axis), ref.dtype)
            for ref, axis in zip(trace.outputs, lowered.axes.outputs, strict=True)
        ]
        self.borrowed: frozenset[Node] = frozenset()  # leaves whose memory the plain loop would not keep
        reached = set().union(*Influence(lowered.step).after(1, holds=False))
        self.inert = frozenset(x for x in lowered.step.states if x not in reached)  # which get no gradient
        matmuls = (x for x in lowered.step.nodes() if x.op == "matmul")
        self.products = sum(x.args[0].width * x.width // x.attr.groups for x in matmuls)  # for each row
        self._judge_rows(seen.batch)

        forms = {ref.number: ref for path in paths for op in path.ops for ref in op.refs()}
        self.arithmetic = _arithmetic(lowered, forms, trace.device, operands)
        if trace.device.type == "cpu" and self.arithmetic.operands is None:
            self.lowered = with_small_weights_flat(lowered, bool(trace.differentiable))
            if len(paths) == 1:
                self.lowered = with_views_folded(self.lowered, paths[0])

        wanted = [view.number for view in self.lowered.views] + [number for _, number in self.writes]
        ops = (op for path in paths for op in prologue_of(path, wanted))
        self.prologue = tuple({repr(op): op for op in ops}.values() if earlier else ops)
        self.needs_host = _needs_host(lowered, self.prologue, forms, trace.device)
        # Whether the step holds for any batch above 1.
        lends = any(ref.number < 0 for op in self.prologue for ref in op.refs())
        self.any_batch = lowered.any_batch and not (
            seen.recorder.reads_batch or lends or seen.batch is None or self.carrying
        )

    def _judge_rows(self, batch: int | None) -> None:
        axes, calls = self.lowered.axes, filter(is_call, self.lowered.step.nodes())
        expected = tuple(batch_axis_of(ref.shape, axes.size) for ref in self.trace.states)
        self.mixes_rows = not all(x.op == "call" and x.attr.by_row for x in calls)
        # Whether sequences can have lengths of their own, since no row depends on another.
        self.by_row = {*axes.inputs, *axes.outputs} <= {0} and axes.states == expected
        self.by_row &= not (self.mixes_rows or self.carrying or len(self.paths) > 1 or None in expected)
        # Whether a call is one run of the program, on the caller's tensors as they are.
        self.is_direct = self.by_row and axes.are_first and batch is not None
        self.is_plain = self.is_direct and not self.lowered.checked

    def _add_to(self, earlier: "Binding", seen: Observation) -> None:
        old, captures = earlier.step, seen.recorder.captures
        self.carrying = self.carrying.joined(old.carrying)
        self.renews_containers &= old.renews_containers
        if self.carrying.spoils_containers and not self.renews_containers:
            raise NotCompilable(NOT_APART)
        forms = [
            (
                s.trees,
                s.refilled,
                s.carrying.joined(self.carrying),
                s.writes,
                [(ref.shape, ref.dtype) for ref in s.paths[0].outputs],
            )
            for s in (self, old)
        ]
        if forms[0] != forms[1]:
            raise NotCompilable("the step's paths differ in what they return or keep")
        places = {id(t): i for i, t in enumerate(earlier.captures)}
        known = [places.get(id(t)) for t in captures]
        self.paths = with_path(old.paths, self.paths[0], known)
        self.capture_names = old.capture_names + [
            n for n, i in zip(self.capture_names, known, strict=True) if i is None
        ]
        found = [*earlier.captures, *earlier.scopes, *earlier.carried, *earlier.owners]
        self.guard = joint_guard(old.guard, seen.guard, found, seen.found, len(places), len(captures))
        self.reads_flags |= old.reads_flags

    def would_spoil_capture(self) -> bool:
        return self.needs_host and is_capturing(self.arithmetic.device)

    def equals(self, other: "CompiledStep") -> bool:
        mine, theirs = (
            (
                s.lowered.step,
                s.lowered.views,
                s.lowered.axes,
                repr(s.prologue),
                s.writes,
                s.carrying,
                s.trees[0],
            )
            for s in (self, other)
        )
        return mine == theirs


def _arithmetic(
    lowered: Lowered, forms: Forms, device: torch.device, operands: torch.dtype | None
) -> Arithmetic:
    """Weights that are all of one half type make that the type of matmuls' operands."""
    step, backend = lowered.step, backend_for(device)
    calls, dtype = set(filter(is_call, step.nodes())), working_type(step)
    if calls and not backend.fuses and not calls <= {x for x in Dependence(step).hoisted if x.op != "call"}:
        raise NotCompilable("an operation that only PyTorch can run, between kernels")
    weights = {forms[view.number].dtype for view in lowered.views if view.kind == "weight"}
    if weights in ({torch.bfloat16}, {torch.float16}):
        (operands,) = weights
    return Arithmetic(device, dtype, operands if dtype == torch.float32 else None, backend.allows_tf32())


def _needs_host(lowered: Lowered, prologue: Sequence[Op], forms: Forms, device: torch.device) -> bool:
    """Whether a call waits for its device or copies from the host, where the plain loop need not."""
    early = ir.walk(x.attr for x in lowered.step.nodes() if isinstance(x.attr, Node) and not x.args)
    on_host = {number for number, ref in forms.items() if ref.device != device}
    return (
        lowered.checked
        or any(op.func in (torch.equal, Tensor.tolist) for op in prologue)
        or any(view.pick or view.number in on_host for view in lowered.views)
        or any(x.op == "gather" for x in early)
    )
