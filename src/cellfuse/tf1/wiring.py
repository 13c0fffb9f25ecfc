"""Arithmetic that a graph does between a language model's parts, and that its variables do not show."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from .graph import ACTIVATIONS, ADDS, CONCATS, COPIES, SCALINGS, Graph
from .names import Layer
from .tensors import STORED

_ARITHMETIC = {"Sub", "AddN", "BiasAdd", "Minimum", "ClipByValue", *ADDS, *SCALINGS, *ACTIVATIONS}
_MOVES = {
    *COPIES,
    *CONCATS,
    *("Exit", "Merge", "NextIteration", "Select", "SelectV2", "StopGradient"),
    *("Reshape", "Squeeze", "ExpandDims", "Transpose", "Pack", "Unpack", "Split", "Slice", "StridedSlice"),
    *(f"TensorArray{verb}V{n}" for verb in ("Read", "Write", "Gather", "Scatter") for n in (2, 3)),
} - {"Cast"}  # lengths and masks, however they were computed, arrive through a cast
_LOSSES = {"SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits"}


def extra_arithmetic(graph: Graph, layers: list[Layer], output_weights: str) -> Any:
    """A node that changes the values on their way to a cell, the output layer or the loss, if one is found.

    The search gives up at operations that it does not know, so that it never blames an ordinary model.
    """
    own = re.compile("|".join(rf"(^|/){re.escape(layer.name)}(_\d+)?/" for layer in layers))
    products = [product for layer in layers for product in graph.products(layer)]
    if not products or not all(own.search(product.name) for product in products):
        return None  # the cells' own arithmetic cannot be told from any other
    starts = [graph.input_of(product) for product in products]
    names = [output_weights, output_weights + "/part_0"]
    output = graph.after(names, {"MatMul"}, {"Transpose", *COPIES, *CONCATS})
    starts += output.input[:1] if output else []
    found = list(_arithmetic_before(graph, starts, own, _ARITHMETIC))
    if loss := output and graph.after([output.name], _LOSSES, _MOVES | _ARITHMETIC):
        found += _arithmetic_before(graph, loss.input[:1], own, _ARITHMETIC - ADDS - {"BiasAdd"})
    return next(iter(found), None)


def _arithmetic_before(
    graph: Graph, starts: list[str], own: re.Pattern[str], ops: Collection[str]
) -> Iterator[Any]:
    pending, seen = list(starts), set()
    while pending:
        node = graph.nodes.get(pending.pop().partition(":")[0])
        if node is None or node.name in seen or own.search(node.name):
            continue
        seen.add(node.name)
        if (before := graph.undropped(node)) is not node:
            pending += [before.name] if before else []
        elif node.op in _MOVES:
            pending += node.input
        elif node.op in ops and any(a.key == "T" and "f" in STORED.get(a.value.type, "") for a in node.attr):
            yield node
