"""The plain loop, which defines what every fast path must compute."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from ..runtime.layout import Layout
from .containers import copy_of
from .masks import one_step
from .observation import unhooked
from .rounding import RoundedMatmuls


class _Within(ExitStack):
    """All that is in force during one step."""

    def __init__(self, masks: list[Tensor], kind: str, operands: torch.dtype | None) -> None:
        super().__init__()
        self.masks, self.kind, self.operands = masks, kind, operands

    def __enter__(self) -> Any:
        self.enter_context(one_step(self.masks))
        if self.operands:
            self.enter_context(RoundedMatmuls(self.kind, self.operands))


Stepper = Callable[[Any, Any, Any, AbstractContextManager], Any]  # (cell, x, state, within) -> its result


def _call(cell: Any, x: Any, state: Any, within: AbstractContextManager) -> Any:
    with within:
        return cell(x, state)


class Restarting:
    """The cell that a `reset` mask makes of another. Its inputs are `(x, reset)`."""

    def __init__(self, cell: Any, fresh: Any) -> None:
        self.inner, self.fresh = cell, fresh

    def __call__(self, inputs: tuple[Any, Tensor], state: Any) -> tuple[Any, Any]:
        return self.inner(inputs[0], self.restarted(inputs[1], state))

    def restarted(self, reset: Tensor, state: Any) -> Any:
        return choose_state(reset, self.fresh, state)


class Holding:
    """The cell that lengths make of another. Its inputs are `(x, live)`."""

    def __init__(self, cell: Any) -> None:
        self.inner = cell

    def __call__(self, inputs: tuple[Any, Tensor], state: Any) -> tuple[Any, Any]:
        old = optree.tree_leaves(state)
        output, new = self.inner(inputs[0], state)
        return held(inputs[1], output, new, old)


class PlainLoop:
    """Over a padded batch, a step at a time. Any of its steps can be left to a kernel.

    Unless it is `batched`, nothing is known of a batch axis. If it `stops`, the step's output is a pair, and
    the loop ends when all of the second part is true.
    """

    def __init__(
        self,
        cell: Any,
        inputs: Any,
        state: Any,
        layout: Layout,
        lengths: np.ndarray | None,
        reverse: bool,
        operands: torch.dtype | None,
        masks: list[Tensor],
        batched: bool = True,
        stops: bool = False,
    ) -> None:
        self.cell, self.inputs, self.state, self.layout = cell, inputs, state, layout
        self.lengths, self.reverse, self.masks = lengths, reverse, masks
        self.batched, self.stops, self.time_axis = batched, stops, 0 if layout.time_major else 1
        self.outputs: list[Any] = []  # of each step since a kernel last ran
        self._earlier: list[Any] = []  # stacked
        self._earlier_steps, self._stopped = 0, False
        self._within = _Within(masks, layout.device.type, operands)
        self._times = range(max(layout.steps, 1))[:: -1 if reverse else 1]
        self.start, self.first_node = state, torch.autograd._get_sequence_nr()  # autograd numbers its nodes
        self.holder = state  # whose lists and dicts the steps would write to, were they not given copies
        self._unbound: list[Any] | None = None
        if lengths is not None or not layout.steps:
            self.state = copy_of(state)  # as at every later step

    @cached_property
    def live(self) -> Tensor | None:
        """`[T, B]`: which rows have not ended."""
        lengths = self.lengths if self.layout.steps else np.zeros(self.layout.batch, np.int64)
        if lengths is None:
            return None
        return torch.from_numpy(np.arange(len(self._times))[:, None] < lengths).to(self.layout.device)

    @cached_property
    def filled(self) -> tuple[list[Tensor], optree.PyTreeSpec]:
        """The inputs, time first. Finished rows get a real one, so that no padding can reach a gradient."""
        leaves, tree = optree.tree_flatten(self.inputs)
        leaves = [x.movedim(self.time_axis, 0) for x in leaves]
        if not self.layout.steps:  # one step on zeros shows what the outputs would look like
            leaves = [x.new_zeros(1, *x.shape[1:]) for x in leaves]
        elif (lengths := self.lengths) is not None and (live := self.live) is not None:
            with unhooked():  # whether it is needed depends on what is known of the step
                leaves = [
                    choose(live, x, x[0, lengths.argmax()].detach() if lengths.any() else 0) for x in leaves
                ]
            if isinstance(self.cell, Restarting):
                leaves[-1] = leaves[-1] & live
        return leaves, tree

    @property
    def taken(self) -> int:
        return self._earlier_steps + len(self.outputs)

    @property
    def left(self) -> int:
        return len(self._times) - self.taken

    @property
    def done(self) -> bool:
        stopped = bool(self.outputs[-1][1].all()) if self.stops and self.outputs else self._stopped
        return stopped or not self.left

    def next_input(self) -> Any:
        t, (leaves, tree) = self._times[self.taken], self.filled
        return tree.unflatten([x[t] for x in self._unbound or leaves])

    def advance(self, stepper: Stepper = _call, on_copies: bool = False) -> None:
        live, holds = self.live, self.state is self.holder and not on_copies
        old = live is not None and optree.tree_leaves(self.state)  # the step may refill a list or a dict
        result = stepper(self.cell, self.next_input(), self.state, self._within)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{type(self.cell).__name__}.forward must return the pair (output, state), "
                f"but returned a {type(result).__name__}. If they are the same, return h, h."
            )
        output, self.state = result
        if live is not None and not self.batched:  # there is no step
            self.state = optree.tree_structure(self.state).unflatten(old)  # type: ignore[arg-type]
        elif live is not None:
            output, self.state = held(live[self._times[self.taken]], output, self.state, old)
        self.outputs.append(output)
        if holds:
            self.holder = self.state

    def finish(self, stepper: Stepper = _call) -> tuple[Any, Any]:
        if not self.done:
            leaves = self.filled[0]
            versions = [x._version for x in leaves if x.requires_grad]
            self.advance(stepper)
            # The gradient of each `x[t]` would be as large as all of `x`, but only those may change in place.
            if versions == [x._version for x in leaves if x.requires_grad]:
                self._unbound = [x.unbind() for x in leaves]
        while not self.done:
            self.advance(stepper)
        self._stack()
        parts = self._earlier[:: -1 if self.reverse else 1]
        outputs = parts[0] if len(parts) == 1 else optree.tree_map(self._along_time(torch.cat), *parts)
        if not self.layout.steps:
            outputs = optree.tree_map(lambda y: y.narrow(min(self.time_axis, y.dim() - 1), 0, 0), outputs)
        return outputs, self.state

    def window(self, count: int) -> slice:
        """The times of the next `count` steps."""
        start = self.left - count if self.reverse else self.taken
        return slice(start, start + count)

    def remaining(self, count: int) -> tuple[Any, Layout, np.ndarray | None]:
        """The inputs of the next `count` steps, with their layout and lengths."""
        layout, start = self.layout, self.window(count).start
        if count == layout.steps and layout.table is None:
            return self.inputs, layout, self.lengths
        inputs = optree.tree_map(lambda x: x.narrow(self.time_axis, start, count), self.inputs)
        lengths = None if self.lengths is None else (self.lengths - start).clip(0, count)
        return inputs, Layout(count, layout.batch, layout.time_major, layout.device), lengths

    def extend(self, outputs: Any, state: Any, count: int, stopped: bool = False) -> None:
        """Something else has taken the next `count` steps."""
        self._stack()
        self._earlier.append(self._collected(outputs, count))
        self.state, self._earlier_steps, self._stopped = state, self._earlier_steps + count, stopped

    def _stack(self) -> None:
        if self.outputs:
            outputs, self._stopped = self.outputs[:: -1 if self.reverse else 1], self.done
            self._earlier.append(
                optree.tree_map(self._along_time(torch.stack), *map(self._collected, outputs))
            )
            self._earlier_steps, self.outputs = self.taken, []

    def _collected(self, output: Any, *steps: int) -> Any:
        """With one answer for each step, since the shape of `until`'s may change."""
        return (
            (output[0], output[1].reshape(*steps, output[1].numel() // max((1, *steps))).all(-1))
            if self.stops
            else output
        )

    def _along_time(self, join: Callable) -> Callable:
        """An output without axes has only that of time."""
        return lambda *ys: join(ys, min(self.time_axis, ys[0].dim() - (join is torch.cat)))


def held(live: Tensor, output: Any, new: Any, old: Any) -> tuple[Any, Any]:
    """The output and the state of a step that rows which are not `live` have sat out."""
    return optree.tree_map(lambda y: choose(live, y, 0), output), choose_state(live, new, old)


def choose(mask: Tensor, marked: Tensor, others: Tensor | int) -> Tensor:
    others = marked.new_zeros(()) if isinstance(others, int) else others
    for _ in range(marked.dim() - mask.dim()):
        mask = mask.unsqueeze(-1)
    return torch.where(mask, marked, others)


def batch_axis_of(shape: Sequence[int], batch: int) -> int | None:
    """The first that has the batch's size, as in `[batch, width]` or `[layers, batch, width]`."""
    for axis in range(len(shape) - (len(shape) > 1)):
        if shape[axis] == batch:
            return axis
    return None


def choose_state(mask: Tensor, marked: Any, others: Any) -> Any:
    """Leaves are matched by position, so that a plain tuple may stand for a named one."""
    leaves, tree = optree.tree_flatten(marked)
    pairs = zip(leaves, optree.tree_leaves(others), strict=True)
    return tree.unflatten([choose(_at_batch_axis(mask, a), a, b) for a, b in pairs])


def _at_batch_axis(mask: Tensor, state: Tensor) -> Tensor:
    for _ in range(batch_axis_of(state.shape, mask.shape[0]) or 0 if state.dim() > 2 else 0):
        mask = mask.unsqueeze(0)
    return mask
