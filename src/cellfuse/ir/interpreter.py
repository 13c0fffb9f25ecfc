"""The IR in PyTorch operations, from the registry's reference implementations."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from .nodes import OPS, Node, Weight, walk

Values = dict[Node | int, Tensor]  # by node, or by the number of a matrix
Adjust = Callable[
    [Node, Tensor, list[Tensor]], Tensor
]  # sees a node's value and arguments, and may replace it


def block(matrices: Mapping[Node | int, Tensor], weight: Weight) -> Tensor:
    """The matrix, or the stack of blocks, by which a matmul multiplies."""
    matrix = matrices[weight.matrix]
    if weight.stop - weight.start != matrix.shape[-2]:
        matrix = matrix.narrow(-2, weight.start, weight.stop - weight.start)
    if weight.shared:
        matrix = matrix.expand(weight.groups, -1, -1)
    return matrix.mT if weight.transposed else matrix


def evaluate(x: Node, args: Sequence[Tensor], device: torch.device) -> Tensor:
    """A constant, or an operation on its arguments. What is the same for all rows may have a single row."""
    if x.op == "const":
        return torch.full((1, x.width), x.attr, dtype=x.dtype, device=device)
    reference = OPS[x.op].reference
    assert reference is not None
    return reference(x, *args)


def interpret(
    roots: Iterable[Node], values: Values, device: torch.device, adjust: Adjust | None = None
) -> Values:
    """Add `roots` and all that they need to `values`, which holds the leaves as matrices."""
    for x in walk(roots, stop=values):
        if x not in values:
            args = [values[arg] for arg in x.args]
            if x.op in ("matmul", "lookup"):
                args.append(block(values, x.attr) if x.op == "matmul" else values[x.attr.number])
            args += [values[number] for number in x.attr.whole] if x.op == "call" else []
            value = evaluate(x, args, device)
            values[x] = adjust(x, value, args) if adjust else value
    return values
