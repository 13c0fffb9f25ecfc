"""Where the plain loop leaves a gradient None, a kernel must not make it zeros."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .compiled import CompiledStep


def keep_missing(states: list[Tensor], first_node: int) -> None:
    """A kernel leads autograd to the steps before it even if it has no gradient for them.

    Their custom Functions would take None for zeros, and pass those on.
    """
    nodes = [t.grad_fn for t in states if t.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if node._sequence_nr() >= first_node:
            if isinstance(node, BackwardCFunction):
                node.register_hook(_none_for_none)
            fresh = {earlier for earlier, _ in node.next_functions if earlier} - seen
            nodes += fresh
            seen |= fresh


def _none_for_none(found: tuple, given: tuple) -> tuple | None:
    return (None,) * len(found) if all(g is None for g in given) else None


def paths_differ(step: CompiledStep) -> bool:
    """Whether the paths that were taken decide which tensors get a gradient."""
    return len(step.paths) > 1 and torch.is_grad_enabled() and len(set(step.lowered.reached)) > 1


def if_reached(t: Tensor, number: int, reached: set[int]) -> Tensor:
    """It gets its gradient only if the backward pass has added its `number` to that set."""
    return _IfReached.apply(t, number, reached) if t.requires_grad else t


def note_reach(step: CompiledStep, results: Sequence[Tensor], taken: list[int], *sets: set[int]) -> None:
    """A result that gets a gradient adds to the `sets` what it reaches by the paths `taken`, in order."""

    def note(result: int, g: Tensor | None) -> None:
        found = () if g is None else _reach(step, result, taken)
        for each in sets:
            each.update(found)

    for i, t in enumerate(results):
        if t.requires_grad:
            t.register_hook(partial(note, i))


def _reach(step: CompiledStep, result: int, taken: list[int]) -> set[int]:
    states = {ref.number: len(step.outputs) + i for i, ref in enumerate(step.trace.states)}
    always = [result] if result < len(step.outputs) else []  # an output counts at every step
    live, found, before = [result], set[int](), set[int]()
    for path in reversed(taken):
        before = set().union(*(step.lowered.reached[path][i] for i in live))
        live = always + [states[number] for number in before & states.keys()]
        found |= before
    return found - states.keys() | before


class _IfReached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, number: int, reached: set[int]) -> Tensor:
        ctx.number, ctx.reached = number, reached
        ctx.set_materialize_grads(False)
        return t.view_as(t)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, None, None]:
        return g if ctx.number in ctx.reached else None, None, None
