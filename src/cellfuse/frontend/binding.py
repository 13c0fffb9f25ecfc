"""How a call hands its tensors to a compiled step's program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from .. import ir
from ..ir import Node
from ..ir.calls import CallFailed
from ..ir.interpreter import Values, interpret
from ..ops import draw
from ..passes.integers import EXACT
from ..runtime.devices import is_capturing
from ..runtime.program import Program, program_for
from ..runtime.stages import Run
from .compiled import CompiledStep
from .errors import NotCompilable
from .missing_gradients import if_reached, note_reach, paths_differ
from .replay import run_ops


class CheckFailed(NotCompilable):
    """`status` is negative for each step and row at which a run-time check has failed."""

    def __init__(self, status: Tensor) -> None:
        super().__init__(
            "these values fail a run-time check of the kernel: an index is out of range, an integer is too "
            "large, or a branch goes a way that has not been compiled"
        )
        self.status = status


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
    reached: set[int]  # the prologue's tensors that a backward pass has come to, if that depends on paths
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
        trace, reached = self.step.trace, set[int]()
        if gated := paths_differ(self.step):
            xs, states = (
                [if_reached(t, ref.number, reached) for t, ref in zip(given, refs, strict=True)]
                for given, refs in ((xs, trace.inputs), (states, trace.states))
            )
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
            if gated:
                taken = layout.unpack(status, ()).amax(int(layout.time_major)).long().tolist()
                note_reach(self.step, results, taken[:: -1 if run.reverse else 1], reached, self.reached)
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


def bind(step: CompiledStep, found: list[Any], masks: list[Tensor], write: bool = True) -> Binding | None:
    """Run the prologue on what the guard has `found`. None if a value that Python has read is another."""
    if step.would_spoil_capture():
        return None
    count, reached = len(step.trace.captures), set[int]()
    values = {ref.number: t for ref, t in zip(step.trace.captures, found, strict=False)}
    try:
        if step.prologue and not run_ops(step.prologue, values, masks):
            return None
    except (RuntimeError, IndexError):  # a real step will raise it again, or catch it
        return None
    scopes, carried = found[count : count + len(step.writes)], found[count + len(step.writes) :]
    for scope, (name, number) in zip(scopes, step.writes if write else (), strict=False):
        scope[name] = values[number]
    if paths_differ(step):
        values = {number: if_reached(t, number, reached) for number, t in values.items()}
    program, device = program_for(step.lowered.step, step.arithmetic), step.arithmetic.device
    views = [view.of(values[view.number]) for view in step.lowered.views]
    if device.type != "cpu":  # a number may lie on the host
        views = [t.to(device) for t in views]
    dtype, constant = step.arithmetic.dtype, list[Any]([None]) * len(program.sources)
    for i, number in program.constant:
        fits = views[number].dtype == dtype or step.lowered.views[number].kind == "whole"
        constant[i] = views[number] if fits else views[number].to(dtype)
    tensors, owners = carried[: step.carrying.own], carried[step.carrying.own :]
    return Binding(step, program, found[:count], views, constant, scopes, tensors, owners, reached)


def _check_ids(root: Node, values: Values, device: torch.device) -> None:
    """The loop may never come to a bad id, and a GPU does not recover from looking one up."""
    for x in ir.walk([root]):
        if ir.OPS[x.op].kind == "lookup":
            ids = interpret(x.args, values, device)[x.args[0]]
            size = len(values[x.attr.number]) if x.op == "lookup" else x.width // x.args[0].width
            if ((ids < (-size if x.op == "lookup" and x.attr.wraps else 0)) | (ids >= size)).any():
                raise IndexError


def _like(t: Tensor, model: Tensor) -> Tensor:
    return t if t.dtype == model.dtype and model.dim() == 2 else t.view(model.shape).to(model.dtype)
