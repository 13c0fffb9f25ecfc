"""One step, traced by Dynamo, that stands for a whole loop.

Dynamo supplies the guards and the tensors that the step captures, and refuses a step that has side effects
or branches on values. When its graph is run or traced further, a route puts a loop in the step's place.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import detect_fake_mode
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ..frontend.bytecode import accesses
from ..frontend.natives import is_library
from .functions import restore_functions
from .probing import probe

Step = Callable[[Any, Any], tuple[Any, Any]]  # (x, state) -> (output, state)


def traced_loop(
    route: Callable, step: Step, inputs: Any, state: Any, time: int, extras: Sequence[Tensor] = ()
) -> tuple[Any, Any]:
    """`(outputs, state)`, with time on the axis `time`. Only Dynamo may run this.

    `route(graph, operands, forms)` computes the results of a `StepGraph`. `forms` are tensors like them, or
    None if the operands are real. It must be a global function, or a `partial` of one with constants.
    """
    (xs, x_layout), (start, layout) = optree.tree_flatten(inputs), optree.tree_flatten(state)

    def body() -> tuple[Any, Any]:
        given, draws = _begin(xs, start, list(extras), time), _python_draws()
        advances = _advances()
        output, new = step(x_layout.unflatten(given[: len(xs)]), layout.unflatten(given[len(xs) :]))
        if _python_draws() != draws:
            raise ValueError("the step draws from Python's random module. Use torch.rand and its kin.")
        if _advances() != advances:
            raise ValueError("the step calls next on an iterator. Pass its items as an input.")
        (ys, y_layout), (ends, end_layout) = optree.tree_flatten(output), optree.tree_flatten(new)
        if len(ends) != len(start) or not all(_fits(a, b) for a, b in zip(ends, start, strict=True)):
            raise ValueError("the step changes the form of its state. Start from a state of the final form.")
        results = _end(ys, ends, xs[0], time)
        return y_layout.unflatten(results[: len(ys)]), end_layout.unflatten(results[len(ys) :])

    return dynamo_bypassing_wrapper(partial(_as_loop, route), body)


@torch.compiler.assume_constant_result
def _python_draws() -> int:
    """Dynamo would make each once, for all steps."""
    return len(InstructionTranslator.current_tx().output.random_calls)


@torch.compiler.assume_constant_result
def _advances() -> int:
    """Calls of `next(name)` in the user's code so far. Dynamo overlooks them on some kinds of iterator."""
    traced = InstructionTranslator.current_tx().output.tracing_context.traced_code
    found = (access for code in traced if not is_library(code) for access in accesses(code).at.values())
    return sum(access[:2] == ("global", "next") and any((access.operands or ())[:1]) for access in found)


def _fits(new: Any, old: Tensor) -> bool:
    rounded = torch.is_autocast_enabled(old.device.type) and old.is_floating_point()
    return isinstance(new, Tensor) and new.shape == old.shape and (new.dtype == old.dtype or rounded)


@torch.compiler.allow_in_graph
def _begin(xs: list[Tensor], start: list[Tensor], extras: list[Tensor], time: int) -> list[Tensor]:
    """Marks a step's arguments. Later states need gradients even if the first does not, and Dynamo asks."""
    tracks = torch.is_grad_enabled()
    state = [t.new_zeros(t.shape).requires_grad_(tracks and t.is_floating_point()) for t in start]
    return [t.clone() for t in (*(x.select(time, 0) for x in xs), *state)]


@torch.compiler.allow_in_graph
def _end(ys: list[Tensor], ends: list[Tensor], x: Tensor, time: int) -> list[Tensor]:
    """Marks a step's results, and has the forms of the loop's. Under autocast those are not rounded."""
    kind = x.device.type
    rounded = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    results = [y.expand(x.shape[time], *y.shape).movedim(0, min(time, y.dim())) for y in ys] + ends
    return [
        t.to(torch.float32 if t.dtype == rounded else t.dtype).clone(memory_format=torch.contiguous_format)
        for t in results
    ]


def _as_loop(route: Callable, traced: fx.GraphModule) -> Callable:
    if "step" not in traced.meta:
        traced.meta["step"] = StepGraph(traced)

    def loop(*operands: Any) -> Sequence[Tensor]:
        tensors, forms = [t for t in operands if isinstance(t, Tensor)], None
        if any(map(is_fake, tensors)):
            # A real tensor among them, such as a global one, is traced as a constant once it is cloned.
            operands = tuple(t.clone() if isinstance(t, Tensor) and not is_fake(t) else t for t in operands)
            with disable_proxy_modes_tracing(), _no_new_symbols(tensors):
                traced.meta["step"].probe(operands)
                forms = traced(*operands)
        return route(traced.meta["step"], operands, forms)

    return loop


def _no_new_symbols(tensors: list[Tensor]) -> AbstractContextManager:
    """For an `.item()` in the step, by which Dynamo also reads a number that has changed between calls."""
    shapes = getattr(detect_fake_mode(tensors), "shape_env", None)
    return nullcontext() if shapes is None else shapes.ignore_fresh_unbacked_symbols()


class StepGraph:
    """What lies between the two marks. `module` maps `(*x, *state, *captured)` to `(outputs, state)`."""

    def __init__(self, traced: Any) -> None:
        (begin,), (end,) = (traced.graph.find_nodes(op="call_function", target=f) for f in (_begin, _end))
        operands = traced.graph.find_nodes(op="placeholder")
        *whole, self.time = begin.args
        self._whole = [[operands.index(node) for node in part] for part in whole]
        self._results = [node.args[1] for node in traced.graph.output_node().args[0]]

        graph = fx.Graph()
        given = [graph.placeholder(f"given_{i}") for i in range(len(whole[0]) + len(whole[1]))]
        self._captured = [
            i for i, node in enumerate(operands) if set(node.users) - {begin, end} or _returns(end, node)
        ]
        copies = {operands[i]: graph.placeholder(f"captured_{i}") for i in self._captured}
        copies |= {node: given[node.args[1]] for node in begin.users}
        for node in traced.graph.nodes:
            if node is end:
                break
            if node not in copies and node is not begin and node.op != "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(fx.map_arg(tuple(map(tuple, end.args[:2])), copies.__getitem__))
        restore_functions(graph, traced)
        self.module = fx.GraphModule(traced, graph)
        self.sources: list[set[int]] = []  # for each result, the operands that its gradient reaches

    def probe(self, operands: Sequence[Any]) -> None:
        """Refuse a step that writes to its operands, and find `sources`."""
        captured, xs, start, _ = self.split(operands)
        given = _begin(list(xs), list(start), [], self.time)
        found = probe(self.module.forward, given[: len(xs)], given[len(xs) :], captured)
        places = [*self._whole[0], *self._whole[1], *self._captured]
        self.sources = [{places[place] for place in found[i]} for i in self._results]

    def split(self, operands: Sequence[Any]) -> list[tuple]:
        """What the step captures, the inputs, the initial state and the extras."""
        return [tuple(operands[i] for i in part) for part in (self._captured, *self._whole)]

    def results(self, outputs: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        """In the order of Dynamo's graph."""
        return [(*outputs, *state)[i] for i in self._results]


def _returns(end: Any, node: fx.Node) -> bool:
    return node in (*end.args[0], *end.args[1])
