"""A state such as `[layers, batch, width]` whose first axis only happens to have the batch's size.

Lengths and resets would silently hold or restart layers rather than rows, so a real step has to tell.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import optree
import torch
from torch import Tensor

from .compiled import CompiledStep
from .draws import Draws
from .errors import NotCompilable
from .observation import Observation, observe, unhooked
from .plain_loop import PlainLoop, Restarting, batch_axis_of
from .replay import replay


def may_mislead(states: list[Tensor]) -> bool:
    return any(t.dim() > 2 and len(t) > 1 and len(t) in t.shape[1:-1] for t in states)


class Moved:
    """The cell whose states have the batch first, from one that has it on those `axes`."""

    def __init__(self, cell: Any, axes: Sequence[int]) -> None:
        self.inner, self.axes = cell, tuple(axes)

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        output, state = self.inner(x, self.back(state))
        return output, self.forth(state)

    def forth(self, state: Any) -> Any:
        leaves, tree = optree.tree_flatten(state)
        return tree.unflatten([t.movedim(axis, 0) for t, axis in zip(leaves, self.axes, strict=True)])

    def back(self, state: Any) -> Any:
        leaves, tree = optree.tree_flatten(state)
        return tree.unflatten(
            [t.movedim(0, axis).contiguous() for t, axis in zip(leaves, self.axes, strict=True)]
        )


def find_batch_axes(loop: PlainLoop) -> tuple[list[int] | None, bool]:
    """Take a step. Returns the axes, unless the shapes told them, and whether the step can be forgotten."""
    draws, observations = Draws(), []

    def stepper(cell: Any, x: Any, state: Any, within: Any) -> Any:
        if isinstance(cell, Restarting):
            cell, x, state = cell.inner, x[0], cell.restarted(x[1], state)
        result, seen = observe(cell, x, state, draws, within, aliased=True)
        observations.append(seen)
        return result

    try:
        with unhooked():
            loop.advance(stepper)
    finally:
        if not (pure := bool(observations) and not observations[0].problem):
            draws.commit()
    seen, batch = observations[0], loop.layout.batch
    if seen.trace is None:
        return None, pure
    assumed = [batch_axis_of(ref.shape, batch) or 0 for ref in seen.trace.states]
    axes = _by_lowering(seen, batch) or _by_trial(seen, assumed, loop.masks)
    if axes != assumed and not pure:
        raise ValueError(
            f"the state has the batch on axis {max(axes)}, but its first axis has the same size, so "
            "lengths and resets would act on that. Transpose the state inside the step."
        )
    return None if axes == assumed else axes, pure


def _by_lowering(seen: Observation, batch: int) -> list[int] | None:
    with suppress(NotCompilable):
        step = None if seen.problem else CompiledStep(seen, None)
        if step and step.lowered.axes.size == batch and not step.mixes_rows:
            return [axis or 0 for axis in step.lowered.axes.states]
    return None


def _by_trial(seen: Observation, assumed: list[int], masks: list[Tensor]) -> list[int]:
    """See where a change to one row's input arrives."""
    trace, recorder = seen.trace, seen.recorder
    assert trace is not None
    xs, states = seen.given[: len(trace.inputs)], seen.given[len(trace.inputs) :]

    def updates(row: int | None) -> list[Tensor]:
        changed = [x.detach().clone() for x in xs]
        if row is not None:
            for x, old in zip(changed, xs, strict=True):
                x[row] = old[1 - row].detach() + 1 if x.is_floating_point() else old[1 - row]
        results = replay(trace, [*changed, *states], recorder.captures, list(masks), recorder.noise)[0]
        return results[len(trace.outputs) :]

    try:
        with unhooked():
            before, *after = map(updates, (None, 0, 1))
    except (LookupError, RuntimeError):  # the step has no meaning for that input
        return assumed
    axes = []
    for first, old, *new in zip(assumed, before, *after, strict=True):
        moved = [~torch.isclose(old, t, rtol=0, atol=0, equal_nan=True) for t in new]
        fits = (
            axis
            for axis in range(first, old.dim() - 1)
            if old.shape[axis] == len(xs[0])
            and all(m.sum() == m.select(axis, row).sum() for row, m in enumerate(moved))
        )
        axes.append(next(fits, first))
    return axes
