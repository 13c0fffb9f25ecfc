"""The operations of the IR, each with its type rule, reference implementation and gradient.

`pointwise` adds the pointwise ones, and `indexing` those with run-time indices.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import nodes as ir
from .nodes import OPS, Node, Op, TypeRule, where
from .type_rules import is_any, is_float, is_number, same_width, uniform


class Partial(NamedTuple):
    """A gradient for some of an argument's columns: from `columns` on, or for each that it lists."""

    columns: int | tuple[int, ...]
    gradient: Node


class Table(NamedTuple):
    """The attr of `lookup`, whose ids pick rows of matrix `number`."""

    number: int
    dtype: torch.dtype
    padding: int | None = None  # a row that gets no gradient
    sparse: bool = False
    wraps: bool = False  # whether negative ids count from the end


# Leaves. `input`, `noise` and `saved` differ at every step and row, `state` is carried from the step before,
# `fixed` differs by row but not by step, and `vector` and `const` are the same everywhere.

for _name in ("input", "noise", "saved", "state", "fixed", "vector", "const"):
    OPS[_name] = Op("leaf", TypeRule(lambda args, attr: torch.float32, lambda x: True), arity=(0,))

# Movement, reductions and scans. The last two act on each of some equal runs of the row.


def _runs(t: Tensor, count: int) -> Tensor:
    return t.unflatten(1, (count, t.shape[1] // count))


def _concat(x: Node, *parts: Tensor) -> Tensor:
    rows = next((len(part) for part in parts if len(part) != 1), 1)
    return torch.cat([part.expand(rows, -1) for part in parts], 1)


def _max(x: Node, t: Tensor) -> Tensor:
    runs = _runs(t, x.width)
    hit = (runs == runs.amax(2, keepdim=True)) | runs.isnan()  # or a NaN would reach the others' gradients
    return runs.where(hit, runs.detach()).amax(2)


def _max_gradient(x: Node, g: Node, y: Node, a: Node) -> tuple[Node]:
    run = a.width // x.width
    # Never the saved maximum: other code may compute its argument again with other last bits.
    hit = a.eq(ir.repeat(ir.reduce("max", a, x.width), run)) | a.ne(a)
    return (where(hit, ir.repeat(g / ir.reduce("sum", hit.to(g.dtype), x.width), run), 0),)


def _sum_from_end(x: Node, runs: int) -> Node:
    run = x.width // runs
    flip = [start + i for start in range(0, x.width, run) for i in reversed(range(run))]
    return ir.gather(ir.scan("cumsum", ir.gather(x, flip), runs), flip)


def _cumprod_gradient(x: Node, g: Node, y: Node, a: Node) -> tuple[Node]:
    """Up to a run's first zero it divides. That zero takes the products without it, and the rest nothing."""
    zeros = ir.scan("cumsum", a.eq(0).to(a.dtype), x.attr)
    before, first = zeros.eq(0), zeros.eq(1) & a.eq(0)
    without = ir.scan("cumprod", where(first, 1, a), x.attr)
    divided = _sum_from_end(where(before, g * y, 0), x.attr) / where(before, a, 1)
    return (where(before, divided, where(first, _sum_from_end(g * without, x.attr), 0)),)


def _divides(x: Node) -> bool:
    return x.args[0].width % x.width == 0


OPS["slice"] = Op(
    "movement",
    uniform(is_any, lambda x: 0 <= x.attr <= x.args[0].width - x.width),
    lambda x, t: t.narrow(1, x.attr, x.width),
    lambda x, g, y, a: (Partial(x.attr, g),),
)
OPS["concat"] = Op(
    "movement",
    uniform(is_any, lambda x: sum(arg.width for arg in x.args) == x.width),
    _concat,
    lambda x, g, y, *args: tuple(ir.part(g, at, piece.width) for at, piece in ir.pieces(x)),
    arity=range(2, sys.maxsize),
)
OPS["repeat"] = Op(  # each element several times
    "movement",
    uniform(is_any, lambda x: x.width % x.args[0].width == 0),
    lambda x, t: t[:, :, None].expand(-1, -1, x.width // t.shape[1]).flatten(1),
    lambda x, g, y, a: (ir.reduce("sum", g, a.width),),
)
OPS["gather"] = Op(  # by a constant index
    "movement",
    uniform(is_any, lambda x: len(x.attr) == x.width and 0 <= min(x.attr) <= max(x.attr) < x.args[0].width),
    lambda x, t: t[:, list(x.attr)],
    lambda x, g, y, a: (Partial(x.attr, g),),
)
OPS["sum"] = Op(
    "reduction",
    uniform(is_number, _divides),
    lambda x, t: _runs(t, x.width).sum(2, dtype=t.dtype),
    lambda x, g, y, a: (ir.repeat(g, a.width // x.width),),
)
OPS["max"] = Op("reduction", uniform(is_number, _divides), _max, _max_gradient)
_SCAN = uniform(is_number, lambda x: same_width(x) and x.width % x.attr == 0)
OPS["cumsum"] = Op(
    "scan",
    _SCAN,
    lambda x, t: _runs(t, x.attr).cumsum(2, dtype=t.dtype).flatten(1),
    lambda x, g, y, a: (_sum_from_end(g, x.attr),),
)
OPS["cumprod"] = Op(
    "scan", _SCAN, lambda x, t: _runs(t, x.attr).cumprod(2, dtype=t.dtype).flatten(1), _cumprod_gradient
)

# Operations with a matrix, which their references take last.


def _matmul_fits(x: Node) -> bool:
    weight, (row, *addend) = x.attr, x.args
    inner = x.width if weight.transposed else row.width
    fits = inner == (weight.stop - weight.start) * weight.groups
    return fits and not (x.width % weight.groups or row.width % weight.groups or _differ(addend, x.width))


def _differ(args: Sequence[Node], width: int) -> bool:
    return any(arg.width != width for arg in args)


def _matmul(x: Node, row: Tensor, *rest: Tensor) -> Tensor:
    *addend, matrix = rest
    blocks = matrix.expand(x.attr.groups, -1, -1)
    return sum(addend, torch.einsum("bgk,gkn->bgn", _runs(row, x.attr.groups), blocks).flatten(1))


def _matmul_gradient(x: Node, g: Node, y: Node, row: Node, *addend: Node) -> tuple[Node, ...]:
    return ir.node("matmul", [g], row.width, x.attr._replace(transposed=True)), *[g for _ in addend]


def _lookup(x: Node, ids: Tensor, matrix: Tensor) -> Tensor:
    table = x.attr
    found = matrix[ids] if table.wraps else F.embedding(ids, matrix, table.padding, sparse=table.sparse)
    return found.flatten(1)


def _takes_ids(x: Node) -> bool:
    return x.args[0].dtype in (torch.int32, torch.int64) and x.width % x.args[0].width == 0


# A row, and perhaps an addend.
OPS["matmul"] = Op("matmul", uniform(is_float, _matmul_fits), _matmul, _matmul_gradient, arity=(1, 2))
# A weight's gradient from (row, gradient), summed over all steps and rows.
OPS["outer"] = Op("matmul", uniform(is_float, lambda x: x.width == 0), arity=(2,))
# These check their ids, and PyTorch runs them for all steps at once, under its own autograd.
OPS["lookup"] = Op("lookup", TypeRule(lambda args, table: table.dtype, _takes_ids), _lookup)
OPS["one_hot"] = Op(
    "lookup",
    TypeRule(lambda args, attr: torch.int64, _takes_ids),
    lambda x, ids: F.one_hot(ids, x.width // ids.shape[1]).flatten(1),
)

REDUCTIONS = frozenset(name for name, op in OPS.items() if op.kind == "reduction")
SCANS = frozenset(name for name, op in OPS.items() if op.kind == "scan")
