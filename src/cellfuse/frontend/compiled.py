"""A step that has been observed and lowered, and how a call hands its tensors to the step's program."""

from collections.abc import Callable, Sequence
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
from ..passes.legalize import working_type
from ..runtime.arithmetic import Arithmetic
from ..runtime.devices import backend_for
from ..runtime.program import Program, program_for
from ..runtime.stages import Run
from .errors import NotCompilable
from .guards import Guard
from .lowering import lower
from .lowering.small_weights import with_small_weights_flat
from .observation import Observation
from .plain_loop import batch_axis_of
from .replay import prologue_of, run_ops


class CheckFailed(NotCompilable):
    """`status` is negative for each step and row at which a run-time check has failed."""

    def __init__(self, status: Tensor) -> None:
        super().__init__(
            "these values fail a run-time check of the kernel: an index is out of range, an integer is too "
            "large, or a branch goes a way that has not been compiled"
        )
        self.status = status


class CompiledStep:
    """It holds none of the cell's tensors. `operands` is the type to which autocast rounds for matmuls."""

    def __init__(self, seen: Observation, operands: torch.dtype | None) -> None:
        assert seen.trace is not None
        self.trace, self.trees, self.refilled = seen.trace, seen.trees, seen.refilled
        self.lowered = lowered = lower(seen.trace, seen.batch)
        self.guard: Guard = lambda cell: None  # set once the step is trusted
        self.capture_names = [seen.snapshot.items[id(t)].name for t in seen.recorder.captures]
        self.outputs = [
            (tuple(n for i, n in enumerate(ref.shape) if i != axis), ref.dtype)
            for ref, axis in zip(seen.trace.outputs, lowered.axes.outputs, strict=True)
        ]
        self.writes = [(name, ref.number) for _, name, ref in seen.writes]
        wanted = [view.number for view in lowered.views] + [number for _, number in self.writes]
        self.prologue = prologue_of(seen.trace, wanted)
        # Whether the step holds for any batch above 1.
        lends = any(ref.number < 0 for op in self.prologue for ref in op.refs())
        self.any_batch = lowered.any_batch and not (seen.recorder.reads_batch or lends or seen.batch is None)
        self.reads_flags = seen.recorder.reads_flags
        self.borrowed: frozenset[Node] = frozenset()  # leaves whose memory the plain loop would not keep

        device, dtype, axes = seen.trace.device, working_type(lowered.step), lowered.axes
        calls = set(filter(is_call, lowered.step.nodes()))
        # Whether sequences can have lengths of their own, since no row depends on another.
        first = all(axis == 0 for axis in (*axes.inputs, *axes.outputs))
        self.by_row = (
            first
            and not calls
            and all(
                axis is not None and axis == batch_axis_of(ref.shape, axes.size)
                for ref, axis in zip(seen.trace.states, axes.states, strict=True)
            )
        )
        # Whether a call is one run of the program, on the caller's tensors as they are.
        self.is_direct = self.by_row and axes.are_first and seen.batch is not None
        self.is_plain = self.is_direct and not lowered.checked
        if (
            calls
            and not backend_for(device).fuses
            and not (calls <= Dependence(lowered.step).hoisted and all(x.op != "call" for x in calls))
        ):
            raise NotCompilable("an operation that only PyTorch can run, between kernels")
        forms = {ref.number: ref for op in seen.trace.ops for ref in op.refs()}
        weights = {forms[view.number].dtype for view in lowered.views if view.kind == "weight"}
        if weights in ({torch.bfloat16}, {torch.float16}):
            (operands,) = weights
        rounding = operands if dtype == torch.float32 else None
        self.arithmetic = Arithmetic(device, dtype, rounding, backend_for(device).allows_tf32())
        if device.type == "cpu" and rounding is None:
            self.lowered = with_small_weights_flat(lowered)

    def equals(self, other: "CompiledStep") -> bool:
        mine, theirs = ((s.lowered.step, s.lowered.views, repr(s.prologue), s.writes) for s in (self, other))
        return mine == theirs and self.trees[0] == other.trees[0]

    def bind(self, found: list[Any], masks: list[Tensor], write: bool = True) -> "Binding | None":
        """Run the prologue on what the guard has `found`. None if a value that Python has read is another."""
        count = len(self.trace.captures)
        values = {ref.number: t for ref, t in zip(self.trace.captures, found, strict=False)}
        try:
            if self.prologue and not run_ops(self.prologue, values, masks):
                return None
        except (RuntimeError, IndexError):  # a real step will raise it again, or catch it
            return None
        for scope, (name, number) in zip(found[count:], self.writes if write else (), strict=False):
            scope[name] = values[number]
        program, device = program_for(self.lowered.step, self.arithmetic), self.arithmetic.device
        views = [view.of(values[view.number]) for view in self.lowered.views]
        if device.type != "cpu":  # a number may lie on the host
            views = [t.to(device) for t in views]
        dtype, constant = self.arithmetic.dtype, list[Any]([None]) * len(program.sources)
        for i, number in program.constant:
            constant[i] = views[number] if views[number].dtype == dtype else views[number].to(dtype)
        return Binding(self, program, found[:count], views, constant)


class Binding(NamedTuple):
    """A compiled step with one cell's tensors."""

    step: CompiledStep
    program: Program
    captures: list[Tensor]
    views: list[Tensor]
    constant: list[Any]  # for each of the program's sources, its tensor if that is a matrix or a vector
    prepared: dict | None = None  # where a frozen cell keeps its packed weights

    def all_states(self, state: Any) -> list[Tensor]:
        return optree.tree_leaves(state)

    def leave(self, state: Any, finals: list[Tensor]) -> Any:
        return self.step.trees[1].unflatten(finals)

    def again(self) -> "Binding":
        return self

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
        outputs = [
            layout.unpack(t if t.dtype == dtype else t.to(dtype), shape)
            for t, (shape, dtype) in zip(results, self.step.outputs, strict=False)
        ]
        return outputs, [
            _like(layout.unsort(t), old) for t, old in zip(results[len(outputs) :], states, strict=True)
        ]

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
            return interpret([root], values, layout.device)[root].expand(layout.rows, -1)
        except (IndexError, RuntimeError) as error:
            raise CallFailed from error


def _like(t: Tensor, model: Tensor) -> Tensor:
    return t if t.dtype == model.dtype and model.dim() == 2 else t.view(model.shape).to(model.dtype)
