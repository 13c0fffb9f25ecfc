"""The traced steps as graphs of their own, and which of them the last one stands for."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import InstructionTranslator

from . import marks
from .functions import restore_functions
from .listings import Listing, needs_gradient
from .probing import Reach, probe

_SPARE_STEPS = 4  # beside two for each tensor of the state, which a change may have to pass through


class _Span:
    """The nodes from one `marks.begin` to the next `marks.finish`."""

    def __init__(self, begin: Any, finish: Any) -> None:
        used = {node.args[1]: node for node in begin.users}
        self.inputs: list[Any] = [used.get(place) for place in range(len(begin.args[0]))]
        self.state, self.results = list(begin.args[1]), finish.args
        nodes, given = list(begin.graph.nodes), {*self.inputs, *self.state}
        first = nodes.index(begin) + 1
        self.own = [node for node in nodes[first : nodes.index(finish)] if node not in given]
        read = {*finish.all_input_nodes, *(other for node in self.own for other in node.all_input_nodes)}
        self.borrowed: list[fx.Node] = []  # operands, and numbers that Dynamo reads once for all steps
        for node in reversed(nodes[:first]):
            if node in read and node not in given:
                self.borrowed.insert(0, node)
                read.update(node.all_input_nodes)

    def stands_for(self, other: "_Span", module_of: Callable) -> bool:
        """Whether this step, given the other's inputs and state, does just what the other does."""
        if not marks.fit(_examples(self.state), _examples(other.state)):
            return False
        given = [*other.inputs, *other.state]
        theirs = Listing(other.bound_to(given), module_of)
        text = theirs.text([node for node in other.own if node not in self.borrowed], other.results)
        constants = {repr(name) for node, name in theirs.names.items() if node and not needs_gradient(node)}
        return text == Listing(self.bound_to(given), module_of, constants).text(self.own, self.results)

    def bound_to(self, given: Sequence[Any]) -> dict[fx.Node, Any]:
        """Of several parts of the state that are one tensor, the first counts."""
        return dict(reversed(list(zip([*self.inputs, *self.state], given, strict=True))))


def _examples(nodes: Sequence[fx.Node]) -> list[Tensor]:
    return [node.meta["example_value"] for node in nodes]


def _steps(graph: fx.Graph) -> list[_Span]:
    return list(map(_Span, _calls(graph, marks.begin), _calls(graph, marks.finish)))


def _calls(graph: fx.Graph, mark: Callable) -> list[Any]:
    return graph.find_nodes(op="call_function", target=mark)


@torch.compiler.assume_constant_result
def is_within_step() -> bool:
    return any(
        _calls(tracer.graph, marks.begin) for tracer in InstructionTranslator.current_tx().output.tracers
    )


@torch.compiler.assume_constant_result
def settled_after() -> int | None:
    """The number of first steps that the last one cannot stand for. None if more have to be traced."""
    output = InstructionTranslator.current_tx().output
    begins = _calls(output.graph, marks.begin)
    begins[-1].meta["seen"] = seen = _what_python_sees(begins[-1].args[1], output.graph)
    earlier = [begin.meta["seen"] for begin in begins[1:-1]]  # the first state's containers are the caller's
    if seen in earlier:
        steps = _steps(output.graph)
        differ = [t for t, step in enumerate(steps) if not steps[-1].stands_for(step, output.nn_modules.get)]
        if not differ or differ[-1] <= earlier.index(seen):
            return differ[-1] + 1 if differ else 0
    elif len(earlier) < 2 * len(seen) + _SPARE_STEPS:
        return None
    return marks.refuse("its steps keep differing in what Python does. Branch on a tensor, with torch.where.")


def _what_python_sees(state: Sequence[fx.Node], graph: fx.Graph) -> list[tuple]:
    """Of each tensor, beside its shape and type. It may be one from outside, or another part of the state."""
    outside = {id(node.meta.get("example_value")) for node in graph.find_nodes(op="placeholder")}
    tensors = _examples(state)
    ids = list(map(id, tensors))
    return [
        (id(t) if id(t) in outside else ids.index(id(t)), t.requires_grad, t.is_leaf, str(t.stride()))
        for t in tensors
    ]


class LoopGraph:
    """`steps` are modules for the first steps. The last of them serves all others too.

    Each maps `(*x, *state, *captured)` to `(outputs, state)`.
    """

    def __init__(self, traced: Any) -> None:
        begin, (end,) = _calls(traced.graph, marks.begin)[0], _calls(traced.graph, marks.end)
        operands = traced.graph.find_nodes(op="placeholder")
        xs, start, self.time, lengths = begin.args
        self._given = [[operands.index(node) for node in part if node] for part in (xs, start, [lengths])]
        self._results = [node.args[1] for node in traced.graph.output_node().args[0]]

        steps = _steps(traced.graph)
        steps = [*steps[: end.args[-1]], steps[-1]]
        used = {node for step in steps for node in step.borrowed}
        self._captured = [i for i, node in enumerate(operands) if node in used]
        self.steps = [_module(traced, step, [operands[i] for i in self._captured]) for step in steps]
        self.reach: Reach

    def probe(self, operands: Sequence[Any]) -> list[Tensor]:
        """Tensors like the results. Refuses a step that writes to its operands, and finds `reach`."""
        captured, xs, start, _ = self.split(operands)
        x = marks.begin(list(xs), [], self.time, None)
        taken, self.reach = probe([step.forward for step in self.steps], x, start, captured)
        return self.results(
            marks.end([[*ys, *ends] for ys, ends in taken], len(taken[0][0]), xs[0], self.time, 0), ()
        )

    def sources(self, operands: Sequence[Any], may_stop: bool) -> list[set[int]]:
        """For each result, the places of the operands that its gradient reaches."""
        _, xs, _, lengths = self.split(operands)
        places = [*self._given[0], *self._given[1], *self._captured]
        found = self.reach.after(xs[0].shape[self.time], fewest=0 if lengths else 1 if may_stop else None)
        return [{places[place] for place in found[i]} for i in self._results]

    def unreached(self, operands: Sequence[Any]) -> set[int]:
        """The places of the operands that need a gradient, and get none in any number of steps."""
        places = [*self._given[0], *self._given[1], *self._captured]
        reached = {places[place] for part in self.reach.after(sys.maxsize, fewest=1) for place in part}
        return {i for i, t in enumerate(operands) if getattr(t, "requires_grad", False)} - reached

    def cell(self, captured: tuple) -> Callable:
        steps = [TracedStep(step, captured) for step in self.steps]
        return TracedSteps(steps) if len(steps) > 1 else steps[0]

    def split(self, operands: Sequence[Any]) -> list[tuple]:
        """What the steps capture, the inputs, the initial state, and the lengths if there are any."""
        return [tuple(operands[i] for i in part) for part in (self._captured, *self._given)]

    def results(self, outputs: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        """In the order of Dynamo's graph."""
        return [(*outputs, *state)[i] for i in self._results]


class TracedStep:
    def __init__(self, step: fx.GraphModule, captured: tuple) -> None:
        self.step, self.captured = step, captured

    def __call__(self, x: tuple, state: tuple) -> tuple[tuple, tuple]:
        return self.step.forward(*x, *state, *self.captured)


class TracedSteps:
    """For one call, which takes the steps in their order and then stays with the last."""

    def __init__(self, steps: Sequence[TracedStep]) -> None:
        *self.first, self.last = steps

    def __call__(self, x: tuple, state: tuple) -> tuple[tuple, tuple]:
        return (self.first.pop(0) if self.first else self.last)(x, state)


def _module(root: fx.GraphModule, step: _Span, captured: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    given = step.bound_to([graph.placeholder(f"given_{i}") for i in range(len(step.inputs + step.state))])
    copies = {node: graph.placeholder(f"captured_{i}") for i, node in enumerate(captured)} | given
    for node in step.borrowed + step.own:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(tuple(map(tuple, step.results)), copies.__getitem__))
    restore_functions(graph, root)
    return fx.GraphModule(root, graph)
