"""A kernel takes over from the plain loop, for as many steps as its run-time checks allow."""

from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from ..ir.calls import CallFailed
from ..runtime.layout import Layout, RaggedLayout
from ..runtime.stages import Run
from .arranging import as_rows, from_rows
from .binding import Binding, CheckFailed
from .missing_gradients import keep_missing
from .plain_loop import PlainLoop

_LEAST_STEPS = 16  # that a kernel runs before a loop is asked whether it has ended
Noise = list[Tensor | None]  # of one step's draws


class Arguments(NamedTuple):
    """Those of `Binding.run`, and the layout before lengths made it ragged."""

    xs: list[Tensor]
    states: list[Tensor]
    run: Run
    padded: Layout


def kernel_arguments(loop: PlainLoop, binding: Binding, count: int) -> Arguments:
    """For the loop's next `count` steps."""
    inputs, layout, lengths = loop.remaining(count)
    xs, states, axes = optree.tree_leaves(inputs), binding.all_states(loop.state), binding.step.lowered.axes
    if carrying := binding.step.carrying:  # autograd must be able to save them
        states = [t.clone() if i in carrying.kept or t.is_inference() else t for i, t in enumerate(states)]
    python_follows = count < loop.left and not loop.stops  # its steps may change the inputs too
    xs = [t.clone() if python_follows or i in carrying.inputs else t for i, t in enumerate(xs)]
    if _rearranges(loop, binding):
        xs = as_rows([x.movedim(loop.time_axis, 0) for x in xs], axes.inputs, axes.size, at=1)
        states, layout = (
            as_rows(states, axes.states, axes.size),
            Layout(count, axes.size, True, layout.device),
        )
    run = Run(layout if lengths is None else RaggedLayout(layout, lengths), loop.reverse, binding.prepared)
    return Arguments(xs, states, run, layout)


def as_kernel_results(loop: PlainLoop, binding: Binding, results: list[Tensor]) -> list[Tensor]:
    """The loop's outputs and final states, laid out as `Binding.run` returns them."""
    if not _rearranges(loop, binding):
        return results
    axes = binding.step.lowered.axes
    ys = [y.movedim(min(loop.time_axis, y.dim() - 1), 0) for y in results[: len(axes.outputs)]]
    return as_rows(ys, axes.outputs, axes.size, at=1) + as_rows(results[len(ys) :], axes.states, axes.size)


def _rearranges(loop: PlainLoop, binding: Binding) -> bool:
    axes = binding.step.lowered.axes
    return not axes.are_first or (axes.size != loop.layout.batch and not binding.step.any_batch)


def run_kernel(loop: PlainLoop, binding: Binding) -> list[Noise]:
    """Take the loop's remaining steps, or stop short of one whose check fails.

    Python is then to take that step, and the one before, whose results it may change in place. Returns the
    noise of each. Fresh noise would make whatever led to the failure too rare.
    """
    if loop.outputs and torch.is_grad_enabled():
        keep_missing(binding.all_states(loop.state), loop.first_node)
    while not loop.done:
        count = min(loop.left, max(loop.taken, _LEAST_STEPS)) if loop.stops else loop.left
        attempt, failed = _Attempt(loop, binding, count), range(0)
        while count:  # a kernel changes nothing, so it can be run again on fewer steps
            try:
                outputs, overwritten, states = attempt.run(count)
            except (CheckFailed, CallFailed) as failure:
                good = attempt.steps_before(failure)
                failed = range(count := max(good - 1, 0), good + 1)
                continue
            last = _first(outputs[1].reshape(count, -1).all(1), loop.reverse) if loop.stops else None
            failed = failed if last is None else range(0)
            if last is not None and last + 1 < count:
                count = last + 1
                continue
            for i, new in zip(sorted(binding.step.carrying.inputs), overwritten, strict=True):
                # Without a write, autograd must not be told of one.
                if not new.equal(x := optree.tree_leaves(loop.remaining(count)[0])[i]):
                    x.copy_(new)
            loop.extend(outputs, binding.leave(loop.state, states), count, stopped=last is not None)
            break
        if failed:
            return [attempt.noise_at(step) for step in failed]
    return []


class _Attempt:
    """Runs the first few of `count` steps, always on the same noise."""

    def __init__(self, loop: PlainLoop, binding: Binding, count: int) -> None:
        self.loop, self.binding, self.whole = loop, binding, kernel_arguments(loop, binding, count)
        self.last = self.whole
        self.noise = binding.draw(self.whole.run.layout.rows)

    def run(self, count: int) -> tuple[Any, list[Tensor], list[Tensor]]:
        """The outputs, the inputs that have changed in place, and the states."""
        loop, binding, noise = self.loop, self.binding, self.noise
        if count < self.whole.padded.steps:
            self.last = kernel_arguments(loop, binding, count)
            noise = [t if t is None else self.last.run.layout.pack(self._during(t, 0, count)) for t in noise]
        xs, states, run, _ = self.last
        ys, finals = binding.run(xs, states, run, noise)
        axes = binding.step.lowered.axes
        if _rearranges(loop, binding):
            ys = from_rows(ys, axes.outputs, at=1)
            ys = [y.movedim(0, min(loop.time_axis, y.dim() - 1)).contiguous() for y in ys]
            finals = [t.contiguous() for t in from_rows(finals, axes.states)]
        tree = binding.step.trees[0]
        return tree.unflatten(ys[: tree.num_leaves]), ys[tree.num_leaves :], finals

    def steps_before(self, failure: Exception) -> int:
        if not isinstance(failure, CheckFailed):
            return 0
        failed = self.last.run.layout.unpack(failure.status, ()) < 0
        return _first(failed.any(int(self.last.padded.time_major)), self.loop.reverse) or 0

    def noise_at(self, step: int) -> Noise:
        return [t if t is None else self._during(t, step, 1).flatten(0, 1) for t in self.noise]

    def _during(self, noise: Tensor, start: int, count: int) -> Tensor:
        _, _, run, padded = self.whole
        start = padded.steps - start - count if run.reverse else start
        return run.layout.unpack(noise, noise.shape[1:]).narrow(1 - padded.time_major, start, count)


def _first(flags: Tensor, reverse: bool) -> int | None:
    found = torch.nonzero(flags.flip(0) if reverse else flags)
    return int(found[0]) if len(found) else None
