"""Lengths and resets as inputs of the step, so that a graph holds for any values of them."""

from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

from ..frontend import plain_loop
from ..frontend.containers import copy_of
from .tracing import Step


def batch_axes(cell: Any, state: Any, batch: int) -> list[int]:
    """For each tensor of the state. A size that a tracer leaves free must not be compared with a number."""
    leaves, axes = optree.tree_leaves(state), []
    for place, t in enumerate(leaves):
        found = [axis for axis, size in enumerate(t.shape) if _is_free(size)] if _is_free(batch) else []
        if len(found) > 1:
            found = [axis for axis in found if statically_known_true(t.shape[axis] == batch)] or found
        found = found or [axis for axis, size in enumerate(t.shape) if size == batch]
        if len(found) > 1 and found[-1] == t.dim() - 1:  # a width that happens to be the same
            found = found[:-1]
        if len(found) > 1 and hasattr(cell, "zero_state"):
            one, two = (optree.tree_leaves(cell.zero_state(rows))[place].shape for rows in (1, 2))
            found = [axis for axis in found if one[axis] != two[axis]]
        if not found or (len(found) > 1 and batch != 1):
            raise ValueError(
                "lengths and resets need a state in which exactly one axis has the batch's size. "
                "Trace the model with another batch size."
            )
        axes.append(found[0])
    return axes


def _is_free(size: Any) -> bool:
    return not isinstance(size, Tensor) and not has_static_value(size)  # jit.trace's sizes are tensors


def restarting(step: Step, fresh: Any, axes: list[int]) -> Step:
    """Its inputs are `(x, reset)`."""
    return lambda inputs, state: step(inputs[0], by_row(inputs[1], fresh, state, axes))


def holding(step: Step, axes: list[int]) -> Step:
    """Its inputs are `(x, live)`. A row that is not live puts out zeros, and keeps its state."""

    def held(inputs: Any, state: Any) -> tuple[Any, Any]:
        (x, live), old = inputs, optree.tree_leaves(state)
        output, new = step(x, state)
        return optree.tree_map(lambda y: choose(live, y, 0), output), by_row(live, new, old, axes)

    return held


class Ending(NamedTuple):
    """The state of a loop that runs on after its last output has said "stop".

    It then repeats its last step and drops the results, since the next might not be defined.
    """

    carry: Any
    running: Tensor
    before: Any  # the carry that the next step gets
    x: Any  # the last real input

    @staticmethod
    def at_start(carry: Any, xs: Any) -> "Ending":
        running = optree.tree_leaves(xs)[0].new_ones((), dtype=torch.bool)
        return Ending(carry, running, carry, optree.tree_map(lambda x: x[0], xs))


def standing_still(step: Step, x: Any, state: Ending) -> tuple[Any, Ending]:
    x = either(state.running, x, state.x)
    output, carry = step(x, copy_of(state.before))
    running = state.running & ~optree.tree_leaves(output)[-1]
    return output, Ending(
        either(state.running, carry, state.carry), running, either(running, carry, state.before), x
    )


def either(flag: Tensor, marked: Any, others: Any) -> Any:
    return by_row(flag, marked, others, [0] * len(optree.tree_leaves(others)))


def with_live(inputs: Any, lengths: Tensor, time: int) -> tuple[Any, Tensor]:
    """The inputs of `holding`. Padding becomes a real input, since it may be NaN or an index out of range."""
    first = optree.tree_leaves(inputs)[0]
    steps, longest = first.shape[time], lengths.argmax(0, keepdim=True)
    if torch._C._are_functorch_transforms_active():  # `vmap` takes no assertion, but checks an index
        lengths = torch.arange(steps + 1, device=lengths.device).index_select(0, lengths.long())
    else:
        torch._assert_async(((lengths >= 0) & (lengths <= steps)).all(), "sequence_length is out of range")
    live = (torch.arange(steps, device=first.device)[:, None] < lengths).movedim(0, time)

    def filled(x: Tensor) -> Tensor:
        real = x.narrow(time, 0, 1).index_select(1 - time, longest).detach()
        return choose(live, x, choose(lengths.index_select(0, longest) > 0, real, 0))

    return optree.tree_map(filled, inputs), live


def by_row(mask: Tensor, marked: Any, others: Any, axes: list[int]) -> Any:
    """A state with the rows of `marked` where `mask` is true."""
    leaves, layout = optree.tree_flatten(marked)
    parts = zip(leaves, optree.tree_leaves(others), axes, strict=True)
    return layout.unflatten([choose(mask[(None,) * axis], a, b) for a, b, axis in parts])


def choose(mask: Tensor, marked: Tensor, others: Tensor | int) -> Tensor:
    if marked.dtype != torch.bool:
        return plain_loop.choose(mask, marked, others)
    others = others if isinstance(others, int) else others.int()
    return plain_loop.choose(mask, marked.int(), others).bool()  # ONNX Runtime has no Where for booleans
