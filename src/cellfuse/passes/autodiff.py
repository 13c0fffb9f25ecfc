"""The gradient of a step is another step, run in the opposite direction."""

from collections import defaultdict
from functools import reduce
from itertools import accumulate, pairwise
from operator import add
from typing import NamedTuple

from .. import ir
from ..ir import OPS, Node, Partial, Step, calls
from .dependence import Dependence
from .influence import differentiable_args
from .legalize import working_type
from .narrow import is_narrow

# For a sum over time, the column at which each leaf's gradient starts. Equal gradients share their columns.
Totals = dict[Node, dict[Node, int]]


class Backward(NamedTuple):
    """The backward step. Its first states carry the gradients of the forward states."""

    step: Step
    incoming: tuple[Node, ...]  # its inputs: the gradients of the forward outputs
    saved_leaves: tuple[Node, ...]  # its other inputs, which stand for the forward values `saved`
    totals: Totals  # its other states
    gradients: dict[Node, Node]  # for any other forward leaf, one of its outputs
    table_reads: tuple[tuple[Node, Node, Node], ...]  # a forward read, and as outputs its index and gradient

    @property
    def saved(self) -> list[Node]:
        return [x.attr for x in self.saved_leaves]


def differentiate(
    step: Step, wanted: frozenset[Node | int], unused: frozenset[int] = frozenset()
) -> Backward:
    """`wanted` holds the leaves, and the numbers of the matrices, whose gradients are needed.

    No gradient arrives at the `unused` results, outputs first, then states. Zeros would not do: they turn
    an infinite slope into NaN, and give a parameter that had no part in the loss a gradient.
    """
    nodes, flow = step.nodes(), Dependence(step)
    narrow = is_narrow(step)
    value = _forward_values(nodes, set() if narrow else flow.owned)
    live = {*step.states, *wanted}  # all that a needed gradient passes through
    for x in nodes:
        if not live.isdisjoint((*differentiable_args(x), *calls.matrices_of(x, differentiable=True))):
            live.add(x)

    dtype = working_type(step)
    carries = tuple(ir.leaf("state", ("grad", i), x.width, dtype) for i, x in enumerate(step.states))
    incoming = tuple(ir.leaf("input", ("grad", i), x.width, dtype) for i, x in enumerate(step.outputs))
    parts: dict[Node, list] = defaultdict(list)  # of a node's gradient, by first column
    of_updates = enumerate(zip(step.updates, carries, strict=True), len(step.outputs))
    of_outputs = enumerate(zip(step.outputs, incoming, strict=True))
    for i, (x, g) in (*of_updates, *of_outputs):
        if i not in unused and x.dtype.is_floating_point:
            parts[x].append((0, g))

    gathered: dict[Node, list] = defaultdict(list)
    gradients, outers, reads = {}, [], []
    for x in reversed(nodes):
        if gathered[x]:
            parts[x].append((0, _scatter(gathered[x], x, live)))
        if x not in live or not parts[x]:
            continue
        g = _assemble(parts[x], x.width)
        if not x.args:
            gradients[x] = g
        elif ir.is_table_read(x):
            reads += [(x, value[x.args[1]], g)] if x.args[0] in wanted else []
        elif x.op == "call":
            whole, shares = calls.pull_back(x, g, [value[arg] for arg in x.args], live)
            outers.append(whole)
            for arg, columns_of_whole in shares:
                parts[arg].append((0, columns_of_whole))
        elif pull_back := OPS[x.op].gradient:
            for arg, share in zip(x.args, pull_back(x, g, value[x], *map(value.get, x.args)), strict=True):
                columns, share = share if isinstance(share, Partial) else (0, share)
                if share is not None:
                    (parts if isinstance(columns, int) else gathered)[arg].append((columns, share))
        if x.op == "matmul" and x.attr.matrix in wanted:
            outers.append(ir.node("outer", (value[x.args[0]], g), 0, x.attr))

    updates = tuple(gradients.pop(x, ir.const(0, x.width, dtype)) for x in step.states)
    outputs = (*outers, *(x for read in reads for x in read[1:]))
    backward, totals = _sum_in_loop(Step(carries, updates, outputs), gradients, narrow)
    saved = tuple(x for x in backward.nodes() if x.op == "saved")
    return Backward(ir.verify(backward, "differentiate"), incoming, saved, totals, gradients, tuple(reads))


def _forward_values(nodes: list[Node], owned: set[Node]) -> dict[Node, Node]:
    """Matmuls and states are saved, and the `owned` operands and sums. The rest is computed again."""
    operands = {x.args[0] for x in nodes if x.op == "matmul"}
    operands.update(arg for x in nodes if x.op == "call" for arg in x.args)
    # Several stages compare these with their maximum, and must all see the same last bits.
    compared = {x.args[0] for x in nodes if x.op == "batch_max" and x.args[0].args}
    value: dict[Node, Node] = {}
    for x in nodes:
        costly = x in owned and (x in operands or x.op in ("sum", *ir.SCANS))
        if costly or x in compared or calls.is_call(x) or x.op in ("state", "matmul", "index"):
            value[x] = ir.leaf("saved", x, x.width, x.dtype)
        else:
            value[x] = ir.rebuild(x, [value[arg] for arg in x.args])
    return value


def _assemble(parts: list[tuple[int, Node]], width: int) -> Node:
    """Add up gradients that each cover a stretch of a row."""
    cuts = sorted({0, width, *(at for at, _ in parts), *(at + g.width for at, g in parts)})
    stretches = []
    for start, stop in pairwise(cuts):
        here = [ir.part(g, start - at, stop - start) for at, g in parts if at <= start < at + g.width]
        stretches.append(reduce(add, here, ir.const(0, stop - start, parts[0][1].dtype)))
    return ir.concat(stretches)


def _scatter(gathers: list[tuple[tuple[int, ...], Node]], x: Node, live: set[Node | int]) -> Node:
    """The gradient of all gathers from `x`, as one gather from their gradients. Gaps read a zero."""
    source = ir.concat(g for _, g in gathers)
    readers: list[list[int]] = [[] for _ in range(x.width)]
    for place, column in enumerate(column for index, _ in gathers for column in index):
        readers[column].append(place)
    for at, piece in ir.pieces(x):
        if piece not in live:  # such as padding, whose many readers would set the width for all columns
            readers[at : at + piece.width] = [[]] * piece.width
    while len(readers) > 1 and not readers[-1]:
        readers.pop()
    most = max(1, *map(len, readers))
    # Neighbouring gaps read neighbouring zeros, so that vectors can run across the columns.
    index = [i for at, row in enumerate(readers) for i in row + [source.width + at] * (most - len(row))]
    if max(index) >= source.width:
        source = ir.concat([source, ir.const(0, len(readers), source.dtype)])
    total, rest = ir.reduce("sum", ir.gather(source, index), len(readers)), x.width - len(readers)
    return ir.concat([total, ir.const(0, rest, source.dtype)]) if rest else total


def _sum_in_loop(step: Step, gradients: dict[Node, Node], narrow: bool) -> tuple[Step, Totals]:
    """Add `gradients` to the step. Those that a loop has at hand leave that table for one running total."""
    flow = Dependence(step._replace(outputs=(*step.outputs, *gradients.values())))
    together = defaultdict(list)
    for x, g in gradients.items():
        if x.op != "input" and (narrow or g in flow.owned):
            together[x.op, flow.depth[g]].append(x)
    states, updates, totals = list(step.states), list(step.updates), {}
    for leaves in together.values():
        parts = list(dict.fromkeys(map(gradients.__getitem__, leaves)))
        starts = dict(zip(parts, accumulate((g.width for g in parts), initial=0), strict=False))
        addend = ir.concat(parts)
        states.append(ir.leaf("state", ("sum", len(states)), addend.width, addend.dtype))
        updates.append(states[-1] + addend)
        totals[states[-1]] = {x: starts[gradients.pop(x)] for x in leaves}
    return Step(tuple(states), tuple(updates), (*step.outputs, *gradients.values())), totals
