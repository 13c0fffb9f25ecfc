"""Loops that are linear in their states, rewritten to run on many chunks of time at once.

Over a chunk, such a state goes from `h` to `factor · h + offset`. The step run from zero gives the offset,
and its linear part gives the factor. A much shorter loop over the chunks then finds where each starts, and
from there the step itself runs again. So every result comes from the step's own arithmetic.

Factors can overflow or cancel where the loop's values do not. That shows as a chunk which does not end where
the next has started, and `mismatch` finds it.
"""

import math
from collections.abc import Container
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import torch

from .. import ir
from ..ir import OPS, Node, Step
from .integers import EXACT
from .partition import Loop

UNIT = 2.0**32  # of factors, so that one underflows only where its product with any usual state does too
_MOST_LEVELS = 4
_LONGEST_MEMORY = 16  # steps
_ULPS = 16  # that a chunk's start may be off, for each that the loop's own rounding could cost


class Level(NamedTuple):
    """A pass for some states, which depend on no others but those of earlier levels. It runs those too."""

    loop: Loop
    factors: dict[Node, Node]  # for each of its own states, a further one that starts at `UNIT`


class Chunked(NamedTuple):
    levels: list[Level]
    last: Loop  # with the outputs
    bounds: dict[Node, Node]  # for each state of a level, a further one: how far rounding may have moved it
    totals: list[Node]  # the other states. Each chunk adds up its own share of them


def in_chunks(loop: Loop, dtype: torch.dtype) -> Chunked | None:
    """None unless each column of each state is linear in itself alone, or is soon forgotten."""
    step, inputs = loop.step, set(loop.inputs)
    if any(x.op == "matmul" and x not in inputs for x in ir.walk((*step.updates, *step.outputs), inputs)):
        return None
    updates = step.update_of()
    totals = [x for x in step.states if type(x.attr) is tuple and x.attr[0] == "sum"]  # of gradients
    order = _levels({x: new for x, new in updates.items() if x not in totals}, inputs)
    if not step.states or order is None:
        return None
    levels, earlier, bounds = [], dict[Node, Node](), {}
    for states in order:
        factors = {x: ir.leaf("state", ("factor", x), x.width, dtype) for x in states}
        earlier |= {x: updates[x] for x in states}
        further = {}
        for x, factor in factors.items():
            bound, zero = ir.leaf("state", ("bound", x), x.width, dtype), ir.const(0, x.width, dtype)
            if gain := _linear_part(updates[x], x, factor, inputs):
                kept = _linear_part(updates[x], x, bound, inputs) or zero
                added = _linear_part(updates[x], x, zero, inputs, rounds=True) or zero
            elif _is_forgotten(x, updates[x], inputs):
                gain, kept, added = zero, zero, _abs(updates[x].to(dtype))
            else:
                return None
            # The error grows with a gate above 1, but a loop in exact arithmetic has none to grow.
            kept = ir.where(_abs(kept) < bound, _abs(kept), bound)
            further[factor], bounds[x] = gain, bound
            updates[bound] = kept + added + torch.finfo(dtype).tiny
        levels.append(Level(_loop(earlier | further, (), inputs), factors))
    return Chunked(levels, _loop(updates, step.outputs, inputs), bounds, totals)


def carry(width: int, dtype: torch.dtype) -> Loop:
    """A step for each chunk, from its factor and its offset to its start."""
    h, (factor, offset) = ir.leaf("state", 0, width, dtype), _inputs(2, width, dtype)
    return Loop(Step((h,), (factor * h * (1 / UNIT) + offset,), (h,)), (factor, offset), ())


def mismatch(width: int, dtype: torch.dtype) -> Loop:
    """From a chunk's end, its bound and the next chunk's start: 1 if rounding cannot explain the gap."""
    end, bound, start = inputs = _inputs(3, width, dtype)
    allowed = bound * (_ULPS * torch.finfo(dtype).eps)
    integers = reduce(Node.__and__, [ir.apply("round", x).eq(x) & (_abs(x) <= EXACT) for x in (end, start)])
    close = (_abs(end - start) <= allowed) & (allowed < math.inf) & ~integers
    agree = close | end.eq(start) | (end.ne(end) & start.ne(start))
    return Loop(Step((), (), (ir.reduce("max", (~agree).to(dtype)),)), inputs, ())


def _inputs(count: int, width: int, dtype: torch.dtype) -> tuple[Node, ...]:
    return tuple(ir.leaf("input", i, width, dtype) for i in range(count))


def _abs(x: Node) -> Node:
    return ir.apply("abs", x)


def _loop(updates: dict[Node, Node], outputs: tuple[Node, ...], inputs: Container[Node]) -> Loop:
    read = tuple(x for x in ir.walk((*updates.values(), *outputs), inputs) if x in inputs)
    return Loop(Step(tuple(updates), tuple(updates.values()), outputs), read, ())


def _levels(updates: dict[Node, Node], inputs: Container[Node]) -> list[tuple[Node, ...]] | None:
    """None if some states depend on each other, or there would be too many passes."""
    others = {
        x: [y for y in ir.walk([new], inputs) if y in updates and y is not x] for x, new in updates.items()
    }
    sorter, levels = TopologicalSorter(others), []
    try:
        sorter.prepare()
    except CycleError:
        return None
    while ready := sorter.get_ready():
        levels.append(ready)
        sorter.done(*ready)
    return levels if len(levels) <= _MOST_LEVELS else None


def _linear_part(
    update: Node, state: Node, seed: Node, inputs: Container[Node], rounds: bool = False
) -> Node | None:
    """`a · seed`, if `update` is `a · state + b` column by column.

    If it `rounds`, each operation adds the size of its result, which bounds the step's error over epsilon.
    """
    parts = {state: seed}

    def follow(root: Node, stop: Container[Node]) -> bool:
        for x in ir.walk([root], stop):
            if x in stop or x in parts or not any(arg in parts for arg in x.args):
                continue
            if expansion := OPS[x.op].expansion:
                if not follow(inner := expansion(x, *x.args), x.args):
                    return False
                parts.update({x: parts[inner]} if inner in parts else {})
                continue
            zero = ir.const(0, x.width, seed.dtype)
            match x.op, [arg in parts for arg in x.args]:
                case "add" | "sub" | "neg", _:
                    op = "add" if rounds and x.op == "sub" else x.op
                    parts[x] = ir.apply(op, *(parts.get(arg, zero) for arg in x.args))
                case ("mul", [False, True]) | ("mul" | "div", [True, False]):
                    parts[x] = ir.apply(x.op, *(parts.get(arg, arg) for arg in x.args))
                case "where", [False, _, _]:
                    parts[x] = ir.where(x.args[0], *(parts.get(arg, zero) for arg in x.args[1:]))
                case _:
                    return False
            if rounds:
                parts[x] = _abs(parts[x]) + _abs(x)
        return True

    return parts.get(update) if follow(update, inputs) else None


def _is_forgotten(state: Node, update: Node, inputs: Container[Node]) -> bool:
    """Whether nothing of it is left after a few steps, as in a convolution's window."""
    nodes, left = ir.walk([update], inputs), torch.ones(1, state.width, device="cpu")
    for _ in range(_LONGEST_MEMORY):
        reached = {state: left}  # positive in the columns that depend on the first state
        for x in (x for x in nodes if x is not state):
            args = [] if x in inputs else [reached[arg] for arg in x.args]
            if x.op in ("slice", "concat", "repeat", "gather", "sum") and args:
                reached[x] = OPS[x.op].reference(x, *args)  # type: ignore[misc]
            else:
                terms = (t if x.op in ir.POINTWISE and t.shape[1] == x.width else t.max() for t in args)
                reached[x] = sum(terms, left.new_zeros(1, x.width)).sign()
        if not (left := reached[update].sign()).any() or left.all():
            break
    return not left.any()
