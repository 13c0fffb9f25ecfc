"""Operations of kind `call`, which see the whole batch of one step, and which PyTorch runs between kernels.

Their references take the rows of exactly one step. No sequence may be missing from them.
"""

import sys
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from itertools import accumulate, compress

import torch
from torch import Tensor

from . import nodes as ir
from .nodes import OPS, Node, Op
from .type_rules import NUMBERS, is_float, is_number, uniform


@dataclass(frozen=True)
class Routine:
    """The attr of `call`. `function` takes a matrix for each argument, then the tensors `whole`.

    It is pure, returns a matrix with a row for each batch row, and leaves its gradient to autograd.
    """

    source: str  # equal for equal functions
    function: Callable[..., Tensor] = field(compare=False)
    name: str
    batch: int
    whole: tuple[int, ...]  # numbered as matrices are, but of any shape and type
    differentiable: tuple[bool, ...]  # for each of those
    by_row: bool  # whether each row's result follows from that row alone, so that any number may be given


class CallFailed(Exception):
    """An operator raised an error. The plain loop will raise it again, or catch it, or never get that far."""


def is_call(x: Node) -> bool:
    return OPS[x.op].kind == "call"


def needs_its_batch(x: Node) -> bool:
    """Whether it holds for only one batch size."""
    return x.op == "batch_sum" or (x.op == "call" and not x.attr.by_row)


def matrices_of(x: Node, differentiable: bool = False) -> tuple[int, ...]:
    """The numbers of those that it reads, or of those to which it passes a gradient."""
    if x.op == "call":
        return tuple(compress(x.attr.whole, x.attr.differentiable)) if differentiable else x.attr.whole
    return (x.attr.matrix,) if x.op == "matmul" else ()


def across(kind: str, x: Node, batch: int | None = None, runs: int | None = None) -> Node:
    """The `sum` or `max` of each column over the batch, in every row. A `max` may be of `runs` of columns.

    A sum needs `batch` if `x` may be the same in all rows, since the interpreter then holds only one.
    """
    return ir.node(f"batch_{kind}", [x], runs or x.width, batch if kind == "sum" else None)


def pull_back(
    x: Node, g: Node, args: list[Node], live: Container[Node | int]
) -> tuple[Node, list[tuple[Node, Node]]]:
    """Differentiate a `call` at the forward values `args`.

    Gives a node that must be computed for the whole tensors to get their gradients, and each live argument's.
    """
    wanted = matrices_of(x, differentiable=True)
    needs = (*(arg in live for arg in x.args), *(n in live and n in wanted for n in x.attr.whole))
    record, needed = ir.node("record", [x], 1, needs), list(compress(x.args, needs))
    *starts, width = accumulate((arg.width for arg in needed), initial=0)
    whole = ir.node("call_gradient", [g, ir.leaf("saved", record, 1, x.dtype), *args], width or 1, record)
    return ir.part(whole, 0, 1), [
        (arg, ir.part(whole, at, arg.width)) for arg, at in zip(needed, starts, strict=True)
    ]


def _call(x: Node, *tensors: Tensor) -> Tensor:
    args, whole = tensors[: len(x.args)], tensors[len(x.args) :]
    rows = max(map(len, args)) if x.attr.by_row else x.attr.batch
    with torch._C._DisableAutocast():
        return x.attr.function(*(t.expand(rows, -1) for t in args), *whole).to(args[0].dtype)


def _max_gradient(x: Node, g: Node, y: Node, a: Node) -> tuple[Node]:
    run = a.width // x.width
    hit = a.eq(ir.repeat(across("max", a, runs=x.width), run)) | a.ne(a)
    sums = across("sum", ir.concat([g, ir.reduce("sum", hit.to(g.dtype), x.width)]))
    return (ir.where(hit, ir.repeat(ir.part(sums, 0, x.width) / ir.part(sums, x.width, x.width), run), 0),)


def _max(x: Node, t: Tensor) -> Tensor:
    runs = t.unflatten(1, (x.width, -1))
    hit = (runs == runs.amax((0, 2), True)) | runs.isnan()  # or a NaN would reach the others' gradients
    return runs.where(hit, runs.detach()).amax((0, 2)).expand(len(t), -1)


_FLOATS, _MANY = uniform(is_float, lambda x: True), range(1, sys.maxsize)

OPS["batch_sum"] = Op(
    "call",
    NUMBERS,
    lambda x, t: t.expand(x.attr or len(t), -1).sum(0, dtype=t.dtype).expand_as(t),
    lambda x, g, y, a: (across("sum", g),),
)
OPS["batch_max"] = Op(
    "call", uniform(is_number, lambda x: x.args[0].width % x.width == 0), _max, _max_gradient
)
OPS["call"] = Op("call", _FLOATS, _call, arity=_MANY)  # `pull_back` gives its gradient
# Autograd's record of a call, without numbers. Its attr flags the operands that need gradients.
OPS["record"] = Op("call", _FLOATS)
# From (gradient, record, *arguments): the needed gradients side by side. Like `outer`, it also adds
# to the gradients of matrices.
OPS["call_gradient"] = Op("call", _FLOATS, arity=_MANY)
