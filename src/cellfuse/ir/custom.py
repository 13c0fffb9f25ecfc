"""The operation `custom`: a value whose gradient the user has written, as in an `autograd.Function`.

Its arguments are the value, the Function's inputs side by side, and what the gradient's formula reads. That
formula is an expression in the leaves that `placeholder` makes.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from . import nodes as ir
from .interpreter import interpret
from .nodes import OPS, Node, Op, Step, TypeRule


@dataclass(frozen=True)
class Formula:
    """The attr. Lowering leaves `root` among the arguments, where passes treat it like any other value."""

    number: int  # a gradient need not be linear, so two equal calls stay apart
    root: Node | None = None

    def __iter__(self) -> Any:
        return iter(())  # it has no parameters to print


def placeholder(what: Literal["gradient", "value"] | int, number: int, like: Node) -> Node:
    """For the incoming gradient, the value itself, or that argument after the first two."""
    return ir.leaf("saved", (what, number), like.width, like.dtype)


def close_formulas(step: Step) -> Step:
    """Move each formula from its node's arguments to its attr, so that no forward pass computes it."""
    forward: set[Node] = set()
    pending = [x for roots in step for x in roots]
    while pending:
        if (x := pending.pop()) not in forward:
            forward.add(x)
            pending += x.args[:2] if x.op == "custom" else x.args

    def close(x: Node, new: dict[Node, Node]) -> Node:
        if x.op != "custom":
            return ir.rebuild(x, [new[arg] for arg in x.args])
        inner: dict[Node, Node] = {}
        read: list[Node] = []
        for y in ir.walk(x.args[2:], stop=forward):
            if y.op in ("const", "saved"):
                inner[y] = y
            elif y in forward or not y.args:
                inner[y] = placeholder(len(read), x.attr.number, y)
                read.append(new[y])
            elif OPS[y.op].kind in ("pointwise", "movement", "reduction", "scan") and y.op != "index":
                inner[y] = ir.rebuild(y, [inner[arg] for arg in y.args])
            else:
                raise NotImplementedError(y.op)
        formula = Formula(x.attr.number, inner[x.args[2]])
        return ir.node("custom", [new[x.args[0]], new[x.args[1]], *read], x.width, formula)

    return step.rewrite(close) if any(x.op == "custom" for x in forward) else step


def _filled(root: Node, g: Any, y: Any, read: Sequence[Any]) -> dict[Any, Any]:
    meanings = dict[Any, Any](enumerate(read)) | {"gradient": g, "value": y}
    return {x: meanings[x.attr[0]] for x in ir.walk([root]) if x.op == "saved"}


def _gradient(x: Node, g: Node, y: Node, value: Node, inputs: Node, *read: Node) -> tuple[Node | None, ...]:
    new = _filled(x.attr.root, g, y, read)
    for node in ir.walk([x.attr.root]):
        if node not in new:
            new[node] = ir.rebuild(node, [new[arg] for arg in node.args])
    return None, new[x.attr.root], *[None] * len(read)


class _Reference(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, root: Node, value: Tensor, inputs: Tensor, *read: Tensor) -> Tensor:
        result = value.expand(max(map(len, (value, inputs, *read))), -1).clone()
        ctx.root = root
        ctx.save_for_backward(result, *read)
        return result

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        result, *read = ctx.saved_tensors
        found = interpret([ctx.root], _filled(ctx.root, g, result, read), g.device)[ctx.root]
        return None, None, found.expand(len(g), -1), *[None] * len(read)


def _reference(x: Node, value: Tensor, *rest: Tensor) -> Tensor:
    return _Reference.apply(x.attr.root, value.detach(), *rest) if torch.is_grad_enabled() else value


CUSTOM = Op(
    "pointwise",
    TypeRule(lambda args, attr: args[0].dtype, lambda x: x.args[0].width == x.width),
    _reference,
    _gradient,
    lambda x, value, *rest: value,
    range(2, sys.maxsize),
)
