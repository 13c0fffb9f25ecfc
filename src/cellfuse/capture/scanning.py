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
from .modes import is_exporting, is_transformed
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
    if stops and not all(isinstance(t, Tensor) for t in optree.tree_leaves(init)):
        raise TypeError("To be exported or compiled in one graph with until, init must hold only tensors.")
    if not optree.tree_leaves(xs):  # only an input can carry the number of steps
        devices = [t.device for t in optree.tree_leaves(init) if isinstance(t, Tensor)]
        xs, step = torch.zeros(steps, device=devices[0] if devices else None), partial(_without_input, step)
    if stops:
        step = partial(_with_one_answer, step)
    if is_exporting():
        plain = partial(_run_traced, run, "reference", reverse, stops)
        ys, carry = exported(plain, step, xs, init, 0, reverse, stops)
    else:
        ys, carry = compiled(
            partial(_run_traced, run, backend, reverse, stops), step, xs, init, 0, None, stops
        )
    if not stops:
        return ys, carry
    ended = ys[1].flip(0) if reverse else ys[1]
    count = ((ended.long().cumsum(0) - ended.long()) == 0).sum().item()
    torch._check(count >= 1)
    torch._check(count <= steps)
    return (optree.tree_map(lambda y: y.narrow(0, steps - count if reverse else 0, count), ys[0]),), carry


def _without_input(step: Step, _: Tensor, carry: Any) -> tuple[Any, Any]:
    return step(None, carry)


def _with_one_answer(step: Step, x: Any, carry: Any) -> tuple[Any, Any]:
    (y, ended), carry = step(x, carry)
    return (y, ended.bool().all()), carry


def _run_traced(
    run: Callable, backend: str, reverse: bool, stops: bool, step: Step, xs: Any, init: Any
) -> Any:
    """With an output for each input. The caller cuts off those after the end."""
    steps = optree.tree_leaves(xs)[0].shape[0]
    if not stops:
        return run(backend, step, init, xs, steps, reverse, False)
    if torch.compiler.is_compiling() or is_transformed():
        start = rows.Ending.at_start(init, xs)
        ys, end = run(backend, partial(rows.standing_still, step), start, xs, steps, reverse, False)
        return ys, end.carry
    (ys, _), carry = run(backend, partial(_with_answer_apart, step), init, xs, steps, reverse, True)

    def padded(y: Tensor) -> Tensor:
        rest = y.new_zeros(steps - len(y), *y.shape[1:])
        return torch.cat([rest, y] if reverse else [y, rest])

    return optree.tree_map(padded, ys), carry


def _with_answer_apart(step: Step, x: Any, carry: Any) -> tuple[Any, Any]:
    ys, carry = step(x, carry)
    return (ys, ys[-1]), carry
