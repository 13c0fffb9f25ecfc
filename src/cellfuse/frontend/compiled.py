"""A step that has been observed and lowered, and how a call hands its tensors to the step's program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from .. import ir
from ..ir import Node
from ..ir.calls import CallFailed, is_call
from ..ir.interpreter import Values, interpret
from ..ops import draw
from ..passes.dependence import Dependence
from ..passes.influence import Influence
from ..passes.integers import EXACT
from ..passes.legalize import working_type
from ..runtime.arithmetic import Arithmetic
from ..runtime.devices import backend_for
from ..runtime.program import Program, program_for
from ..runtime.stages import Run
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
from .replay import prologue_of, run_ops
from .trace import Op, Ref, Trace

Forms = dict[int, Ref]  # by number


class CheckFailed(NotCompilable):
    """`status` is negative for each step and row at which a run-time check has failed."""

    def __init__(self, status: Tensor) -> None:
        super().__init__(
            "these values fail a run-time check of the kernel: an index is out of range, an integer is too "
            "large, or a branch goes a way that has not been compiled"
        )
        self.status = status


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

    def bind(self, found: list[Any], masks: list[Tensor], write: bool = True) -> "Binding | None":
        """Run the prologue on what the guard has `found`. None if a value that Python has read is another."""
        if self.would_spoil_capture():
            return None
        count, taken = len(self.trace.captures), set[int]()
        values = {ref.number: t for ref, t in zip(self.trace.captures, found, strict=False)}
        try:
            if self.prologue and not run_ops(self.prologue, values, masks):
                return None
        except (RuntimeError, IndexError):  # a real step will raise it again, or catch it
            return None
        scopes, carried = found[count : count + len(self.writes)], found[count + len(self.writes) :]
        for scope, (name, number) in zip(scopes, self.writes if write else (), strict=False):
            scope[name] = values[number]
        if len(self.paths) > 1 and torch.is_grad_enabled():
            for number, t in values.items():
                users = {i for i, reached in enumerate(self.lowered.reached) if number in reached}
                if t.requires_grad and 0 < len(users) < len(self.paths):
                    values[number] = _IfTaken.apply(t, users, taken)
        program, device = program_for(self.lowered.step, self.arithmetic), self.arithmetic.device
        views = [view.of(values[view.number]) for view in self.lowered.views]
        if device.type != "cpu":  # a number may lie on the host
            views = [t.to(device) for t in views]
        dtype, constant = self.arithmetic.dtype, list[Any]([None]) * len(program.sources)
        for i, number in program.constant:
            fits = views[number].dtype == dtype or self.lowered.views[number].kind == "whole"
            constant[i] = views[number] if fits else views[number].to(dtype)
        tensors, owners = carried[: self.carrying.own], carried[self.carrying.own :]
        return Binding(self, program, found[:count], views, constant, scopes, tensors, owners, taken)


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


class _IfTaken(torch.autograd.Function):
    """A weight gets no gradient, rather than zeros, unless a path that uses it has been taken."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, users: set[int], taken: set[int]) -> Tensor:
        ctx.users, ctx.taken = users, taken
        ctx.set_materialize_grads(False)
        return t.view_as(t)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, None, None]:
        return g if ctx.users & ctx.taken else None, None, None


class Binding(NamedTuple):
    """A compiled step with one cell's tensors."""

    step: CompiledStep
    program: Program
    captures: list[Tensor]
    views: list[Tensor]
    constant: list[Any]  # for each of the program's sources, its tensor if that is a matrix or a vector
    scopes: list[dict]  # that the prologue has written to
    carried: list[Tensor]  # the states that the step keeps for itself, as they are now
    owners: list[Any]  # of the slots that hold them
    taken: set[int]  # the paths that have run
    prepared: dict | None = None  # where a frozen cell keeps its packed weights

    def all_states(self, state: Any) -> list[Tensor]:
        return optree.tree_leaves(state) + self.carried

    def leave(self, state: Any, finals: list[Tensor]) -> Any:
        """Write back what the step carries, and return the rest as the loop's next state."""
        if carrying := self.step.carrying:
            same: dict[tuple, Tensor] = {}  # as after `self.h = h`
            names = zip(*([ref.number for ref in path.updates] for path in self.step.paths), strict=True)
            finals = [same.setdefault(name, t) for name, t in zip(names, finals, strict=True)]
            finals = carrying.write_back(self.owners, self.all_states(state), finals)
            count = len(finals) - carrying.own
            finals, self.carried[:] = finals[:count], finals[count:]
        return self.step.trees[1].unflatten(finals)

    def draw(self, rows: int) -> list[Tensor | None]:
        """The noise that `run` would draw. None stands for a draw that nothing uses."""
        noise: list[Tensor | None] = [None] * len(self.step.lowered.draws)
        for _, source in self.program.varying:
            if source.op == "noise":
                kind, number, dtype = source.attr
                noise[number] = draw(kind, rows, source.width, dtype, self.program.arithmetic.device)
        return noise

    def sources(
        self, xs: list[Tensor], states: list[Tensor], run: Run, noise: Sequence[Any] = ()
    ) -> list[Tensor]:
        """A matrix for each of the program's sources. Draws are made afresh, or are the streams `noise`."""
        layout, (device, dtype, *_) = run.layout, self.program.arithmetic
        tensors = self.constant.copy()
        for i, source in self.program.varying:
            op, attr = source.op, source.attr
            if op == "state":
                t = layout.sort(states[attr])
                if source in self.step.inert and layout.table is None:  # its graph may have been freed
                    t = t.detach()
            elif type(attr) is int:
                t = layout.pack(xs[attr]) if op == "input" else layout.sort(self.views[attr])
            elif op == "noise":
                kind, number, own_type = attr
                t = noise[number] if noise else draw(kind, layout.rows, source.width, own_type, device)
            else:
                t = self._precompute(attr, xs, run)
            t = t if t.dim() == 2 else t.reshape(len(t), source.width)
            tensors[i] = t if t.dtype == dtype else t.to(dtype)
        return tensors

    def run(
        self,
        xs: list[Tensor],
        states: list[Tensor],
        run: Run,
        noise: Sequence[Any] = (),
        execute: Callable[[list[Tensor]], Sequence[Tensor]] | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the final states. `execute` stands in for the program."""
        tensors, layout = self.sources(xs, states, run, noise), run.layout
        borrowed = []
        if self.step.borrowed:
            given = {*map(id, xs), *map(id, states), *map(id, self.captures)}
            for i, (source, t) in enumerate(zip(self.program.sources, tensors, strict=True)):
                if source in self.step.borrowed and (id(t) in given or t._is_view()):
                    borrowed.append(i)
        results = execute(tensors) if execute else self.program(tensors, run, borrowed)
        if self.step.lowered.checked:
            results = list(results)
            status = results.pop(len(self.step.outputs)).detach()
            if not execute and layout.rows and status.min() < 0:
                raise CheckFailed(status)
            if len(self.step.paths) > 1:
                self.taken.update(status.unique().tolist())
        outputs = [
            layout.unpack(t if t.dtype == dtype else t.to(dtype), shape)
            for t, (shape, dtype) in zip(results, self.step.outputs, strict=False)
        ]
        finals = [
            _like(layout.unsort(t), old) for t, old in zip(results[len(outputs) :], states, strict=True)
        ]
        for i, old in enumerate(states if layout.table is not None or not layout.rows else ()):
            if old.dtype in (torch.int32, torch.int64):  # a large one has passed no check, so it took no step
                finals[i] = finals[i].where((old > -EXACT) & (old < EXACT), old)
        return outputs, finals

    def _precompute(self, root: Node, xs: list[Tensor], run: Run) -> Tensor:
        layout = run.layout
        values: Values = dict(enumerate(self.views))
        for x in ir.walk([root]):
            if x.op == "input":
                values[x] = layout.pack(xs[x.attr]).reshape(layout.rows, x.width)
            elif x.op == "vector":
                values[x] = self.views[x.attr][None]
            elif x.op == "fixed":
                values[x] = layout.spread(layout.sort(self.views[x.attr]))
        try:
            if not self.step.is_plain and not is_capturing(layout.device):
                _check_ids(root, values, layout.device)
            return interpret([root], values, layout.device)[root].expand(layout.rows, -1)
        except (IndexError, RuntimeError) as error:
            raise CallFailed from error


def _check_ids(root: Node, values: Values, device: torch.device) -> None:
    """The loop may never come to a bad id, and a GPU does not recover from looking one up."""
    for x in ir.walk([root]):
        if ir.OPS[x.op].kind == "lookup":
            ids = interpret(x.args, values, device)[x.args[0]]
            size = len(values[x.attr.number]) if x.op == "lookup" else x.width // x.args[0].width
            if ((ids < (-size if x.op == "lookup" and x.attr.wraps else 0)) | (ids >= size)).any():
                raise IndexError


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _like(t: Tensor, model: Tensor) -> Tensor:
    return t if t.dtype == model.dtype and model.dim() == 2 else t.view(model.shape).to(model.dtype)
