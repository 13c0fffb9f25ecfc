"""Rewrites that move work out of the time loop."""

from collections import Counter
from functools import reduce
from itertools import groupby
from operator import add

import torch

from .. import ir
from ..ir import Node, Step
from .dependence import Dependence
from .legalize import legalize


def split_matmuls(step: Step) -> Step:
    """`cat([x, h]) @ W` becomes `x @ W[:I] + h @ W[I:]`, of which only the second must wait."""
    flow = Dependence(step)

    def split(x: Node, new: dict[Node, Node]) -> Node:
        if x.op != "matmul" or x.attr.groups > 1:
            return ir.rebuild(x, [new[arg] for arg in x.args])
        matmuls = []
        for _, run in groupby(ir.pieces(x.args[0]), lambda piece: flow.tied(piece[1], x)):
            offsets, parts = zip(*run, strict=True)
            row = ir.concat(new[part] for part in parts)
            rows = x.attr._replace(start=offsets[0], stop=offsets[0] + row.width)
            matmuls.append(ir.node("matmul", [row], x.width, rows))
        return reduce(add, matmuls)

    return step.rewrite(split)


def fold_sums(step: Step) -> Step:
    """A sum of matmuls and biases becomes a chain in which each matmul starts from the one before.

    Biases come first and waiting matmuls last, so the loop reads one addend and saves one result. A part of
    the sum that holds no matmul keeps its own order, in which large terms may cancel.
    """
    flow, nodes = Dependence(step), step.nodes()
    uses = Counter([*step.updates, *step.outputs, *(arg for x in nodes for arg in x.args)])
    foldable, inner = set[Node](), set[Node]()  # matmuls and sums of them; the sums inside other sums
    for x in nodes:
        parts = [arg for arg in x.args if arg in foldable and uses[arg] == 1] if x.op == "add" else []
        if parts or x.op == "matmul":
            foldable.add(x)
            inner.update(parts)

    def fold(x: Node, new: dict[Node, Node]) -> Node:
        if x.op != "add" or x not in foldable or x in inner:
            return ir.rebuild(x, [new[arg] for arg in x.args])
        matmuls, biases, others, pending = [], list[Node](), list[Node](), list(x.args[::-1])
        while pending:
            term = pending.pop()
            if term not in inner:
                (biases if term.op == "vector" else others).append(new[term])
            elif term.op == "add":
                pending += term.args[::-1]
            else:
                matmuls.append(term)
        total = [reduce(add, biases)] if biases else []  # the chain so far, if there is any
        for matmul in sorted(matmuls, key=lambda m: (m not in flow.hoisted, flow.depth[m])):
            total = [ir.rebuild(matmul, [new[matmul.args[0]], *total])]
        return reduce(add, total + others)

    return step.rewrite(fold)


def row_by_row(check: Node) -> Node:
    """A check that fails at the same steps, with no need for the other rows if it is `all` or `not any`."""
    x, holds = check, True
    while x.op == "eq" and x.args[0].dtype == torch.bool and ir.is_const(x.args[1], 0):
        x, holds = x.args[0], not holds
    if x.op != "eq" or x.args[0].op != "batch_max" or not ir.is_const(x.args[1], 0 if holds else 1):
        return check
    (flags,) = x.args[0].args
    return ~flags.args[0] if flags.op == "cast" and flags.args[0].dtype == torch.bool else check


PASSES = (legalize, split_matmuls, fold_sums)


def optimise(step: Step) -> Step:
    for rewrite in PASSES:
        step = ir.verify(rewrite(step), rewrite.__name__)
    return step
