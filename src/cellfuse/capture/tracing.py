"""The first steps of a loop, traced by Dynamo until one of them stands for all that follow.

Dynamo supplies the guards and the tensors that a step captures, and refuses a step that has side effects or
branches on values. Python can still tell steps apart by their states: by identity, `requires_grad` or form.
So steps are traced on the real initial state, and then each on the last one's, until all of that recurs.
When the graph is run or traced further, a route puts a loop in their place.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, fx, nn
from torch._dynamo.comptime import comptime
from torch._guards import detect_fake_mode
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ..frontend.containers import contents, mutable_parts, refill
from . import effects, marks
from .graphs import LoopGraph, settled_after
from .marks import refuse
from .modes import is_transformed

Step = Callable[[Any, Any], tuple[Any, Any]]  # (x, state) -> (output, state)


def traced_loop(
    route: Callable, step: Step, inputs: Any, state: Any, time: int, lengths: Tensor | None = None
) -> tuple[Any, Any]:
    """`(outputs, state)`, with time on the axis `time`. Only Dynamo may run this.

    `route(graph, operands, forms)` computes the results of a `LoopGraph`. `forms` are tensors like them, or
    None if the loop has to be run as it is. It must be a global function or a `partial` of one, on constants.
    """
    containers = [(path, part, contents(part)) for path, part in mutable_parts(state)]
    comptime(effects.lend_state)
    result = dynamo_bypassing_wrapper(
        partial(_as_loop, route), _first_steps, step, inputs, state, containers, time, lengths
    )
    comptime(effects.return_state)
    return result


def _first_steps(
    step: Step, inputs: Any, state: Any, containers: list, time: int, lengths: Tensor | None
) -> tuple[Any, Any]:
    xs, x_layout = optree.tree_flatten(inputs)
    current, taken = state, []
    x = marks.begin(xs, _tensors(state), time, lengths)
    comptime(effects.note)
    while (peeled := settled_after()) is None:
        old = _tensors(current)
        output, current = step(x_layout.unflatten(x), current)
        comptime(effects.compare)
        (ys, y_layout), (ends, layout) = optree.tree_flatten(output), optree.tree_flatten(current)
        if not all(isinstance(t, Tensor) for t in (*ys, *ends)):
            refuse("the step returns more than tensors. Start a count from x.new_zeros(()), not from 0.")
        marks.finish(ys, ends)
        taken.append((ys + ends, y_layout.paths(), layout.paths()))
        if taken[0][1:] != taken[-1][1:] or not marks.fit(ys + ends, taken[0][0]):
            refuse("the form of the step's output or state keeps changing. Give each a fixed shape and type.")
        if lengths is not None:  # as in the plain loop, where rows that have ended keep their state
            current = layout.unflatten([torch.where(a == a, a, b) for a, b in zip(ends, old, strict=True)])
        if any(marks.widest(t) != t.dtype for t in ends):
            current = optree.tree_map(lambda t: t.to(marks.widest(t)), current)
        x = marks.begin(xs, _tensors(current), time, lengths)
    results = marks.end([parts for parts, _, _ in taken], len(ys), xs[0], time, peeled)
    outputs, final = y_layout.unflatten(results[: len(ys)]), layout.unflatten(results[len(ys) :])

    written = [(path, part) for path, part, before in containers if not _are_same(contents(part), before)]
    returned = dict(mutable_parts(current))
    if any(returned.get(path) is not part for path, part in written):
        refuse("the step writes to a list or dict of its state, and returns another. Write to a copy.")
    refill(state, final, [path for path, _ in written])
    return outputs, final


def _tensors(tree: Any) -> list[Tensor]:
    """A first state may also hold numbers, which become constants of the first step."""
    return [t for t in optree.tree_leaves(tree) if isinstance(t, Tensor)]


def _are_same(these: list, those: list) -> bool:
    return len(these) == len(those) and all(a is b for a, b in zip(these, those, strict=True))


def _as_loop(route: Callable, traced: fx.GraphModule) -> Callable:
    if "loop" not in traced.meta:
        traced.meta["loop"] = LoopGraph(traced)
    graph = traced.meta["loop"]

    def loop(*operands: Any) -> Sequence[Tensor]:
        tensors, forms = [t for t in operands if isinstance(t, Tensor)], None
        if (
            any(type(t) not in (Tensor, nn.Parameter) and is_fake(t) for t in tensors)
            and not is_transformed()
        ):
            # A real tensor among them, such as a global one, is traced as a constant once it is cloned.
            operands = tuple(t.clone() if isinstance(t, Tensor) and not is_fake(t) else t for t in operands)
            with disable_proxy_modes_tracing(), _no_new_symbols(tensors):
                forms = graph.probe(operands)
        return route(graph, operands, forms)

    return loop


def _no_new_symbols(tensors: list[Tensor]) -> AbstractContextManager:
    """For an `.item()` in the step, by which Dynamo also reads a number that has changed between calls."""
    shapes = getattr(detect_fake_mode(tensors), "shape_env", None)
    return nullcontext() if shapes is None else shapes.ignore_fresh_unbacked_symbols()
