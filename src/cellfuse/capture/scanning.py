"""A call of `scan` that a tracer is recording."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from . import rows
from .compiling import compiled, is_skipped
from .exporting import exported
from .tracing import Step


def scan(
    run: Callable, backend: str, step: Step, init: Any, xs: Any, steps: int | None, reverse: bool, stops: bool
) -> tuple[Any, Any]:
    """`run` takes the other arguments, and returns `(ys, carry)` as if there were no tracer.

    If the loop `stops`, the step's output is a pair, whose second part says when.
    """
    if is_skipped():
        return torch.compiler.disable(run)(backend, step, init, xs, steps, reverse, stops)
    if steps is None:
        raise ValueError("To be exported or compiled in one graph, scan needs length or xs beside until.")
    if not all(isinstance(t, Tensor) for t in optree.tree_leaves(init)):
        raise TypeError("To be exported or compiled in one graph, scan's carry must hold only tensors.")
    first = [*optree.tree_leaves(xs), *optree.tree_leaves(init), torch.empty(0)][0]
    inputs, cell, state = xs, step, init
    if not optree.tree_leaves(xs):  # only an input can carry the number of steps
        inputs, cell = torch.zeros(steps, device=first.device), partial(_without_input, step)
    if stops:
        cell, state = partial(_standing_still, cell), (init, first.new_ones((), dtype=torch.bool))
    if torch.compiler.is_exporting():
        unrolled = partial(_run_traced, run, "reference", reverse, cell, inputs, state)
        ys, state = exported(cell, inputs, state, 0, reverse, unrolled)
    else:
        ys, state = compiled(partial(_run_traced, run, backend, reverse), cell, inputs, state, 0)
    if not stops:
        return ys, state
    count = ys[1].sum().item()
    torch._check(count >= 1)
    torch._check(count <= steps)
    return (optree.tree_map(lambda y: y.narrow(0, steps - count if reverse else 0, count), ys[0]),), state[0]


def _without_input(step: Step, _: Tensor, carry: Any) -> tuple[Any, Any]:
    return step(None, carry)


def _standing_still(step: Step, x: Any, state: tuple[Any, Tensor]) -> tuple[Any, Any]:
    """A graph takes all steps. Those after the end keep the carry, and their outputs are cut off."""
    (carry, running), old = state, optree.tree_leaves(state[0])
    (y, ended), carry = step(x, carry)
    return (y, running), (rows.by_row(running, carry, old, [0] * len(old)), running & ~ended.bool().all())


def _run_traced(run: Callable, backend: str, reverse: bool, step: Step, xs: Any, init: Any) -> Any:
    return run(backend, step, init, xs, optree.tree_leaves(xs)[0].shape[0], reverse, False)
