"""Every operation of the IR, with its type rule, reference implementation and gradient.

Gradients follow PyTorch's formulas, so they cancel, overflow and break ties where its own do.
Arithmetic is in float32, float64 or integers. The half types occur only as results of `cast`.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import nodes as ir
from .nodes import OPS, Node, Op, TypeRule, apply, where
from .type_rules import ANY, COMPARISON, FLOATS, NUMBERS, is_any, is_float, is_number, same_width, uniform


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

# Pointwise operations


def _pointwise(
    name: str,
    gradient: Callable[..., Any] | None,
    types: TypeRule = FLOATS,
    reference: Callable[..., Tensor] | None = None,
    expansion: Callable[..., Node] | None = None,
    arity: int = 1,
) -> None:
    """The functions take the node's attr, a tuple of parameters, after its arguments.

    `gradient(g, y, *args)` returns a node or a tuple. The reference is by default `torch.<name>`.
    """
    function = reference or getattr(torch, name)

    def pull_back(x: Node, g: Node, y: Node, *args: Node) -> tuple:
        assert gradient is not None
        found = gradient(g, y, *args, *(x.attr or ()))
        return found if isinstance(found, tuple) else (found,)

    OPS[name] = Op(
        "pointwise",
        types,
        lambda x, *tensors: function(*tensors, *(x.attr or ())),
        gradient and pull_back,
        expansion and (lambda x, *args: expansion(*args, *(x.attr or ()))),
        (arity,),
    )


exp, log, sqrt, sigmoid = (partial(apply, name) for name in ("exp", "log", "sqrt", "sigmoid"))


def _zero(g: Node, *unused: Any) -> Node:
    return ir.const(0, g.width, g.dtype)


def _share(g: Node, mine: Node, other: Node) -> Node:
    return where(mine < other, 0, where(mine.eq(other), g * 0.5, g))


def _pow_gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return (
        where(b.eq(0), 0, g * (b * apply("pow", a, b - 1))),
        g * where(a.eq(0) & (b >= 0), 0, y * log(a)),
    )


def _atan2_gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    squares = a * a + b * b
    scale = where(squares.eq(0), 0, 1 / squares)
    return g * b * scale, g * -a * scale


def _rounding(dtype: torch.dtype) -> None:
    """To that type and back. A gradient is rounded on its way through, as by a cast."""
    name = f"round_{str(dtype).removeprefix('torch.')}"
    _pointwise(name, lambda g, y, a: apply(name, g), reference=lambda t: t.to(dtype).to(t.dtype))


_ERF_SLOPE = 2 / math.sqrt(math.pi)

# Primitives: each has a line in every code generator.
_pointwise("add", lambda g, y, a, b: (g, g), NUMBERS, arity=2)
_pointwise("sub", lambda g, y, a, b: (g, -g), NUMBERS, arity=2)
_pointwise("mul", lambda g, y, a, b: (g * b, g * a), NUMBERS, arity=2)
_pointwise("div", lambda g, y, a, b: (g / b, -g * (y / b)), arity=2)
_pointwise("pow", _pow_gradient, arity=2)
_pointwise("fmod", lambda g, y, a, b: (g, -g * apply("trunc", a / b)), arity=2)
_pointwise("atan2", _atan2_gradient, arity=2)
_pointwise("maximum", lambda g, y, a, b: (_share(g, a, b), _share(g, b, a)), NUMBERS, arity=2)
_pointwise("neg", lambda g, y, a: -g, NUMBERS)
_pointwise("abs", lambda g, y, a: g * apply("sign", a), NUMBERS)
_pointwise("sqrt", lambda g, y, a: g / (2 * y))
_pointwise("exp", lambda g, y, a: g * y)
_pointwise("exp2", lambda g, y, a: g * y * math.log(2))
_pointwise("expm1", lambda g, y, a: g * (y + 1))
_pointwise("log", lambda g, y, a: g / a)
_pointwise("log2", lambda g, y, a: g / (a * math.log(2)))
_pointwise("log10", lambda g, y, a: g / (a * math.log(10)))
_pointwise("log1p", lambda g, y, a: g / (a + 1))
_pointwise("sigmoid", lambda g, y, a: g * (y * (1 - y)))
_pointwise("sin", lambda g, y, a: g * apply("cos", a))
_pointwise("cos", lambda g, y, a: g * -apply("sin", a))
_pointwise("tan", lambda g, y, a: g * (1 + y * y))
_pointwise("asin", lambda g, y, a: g * (1 / sqrt(1 - a * a)))
_pointwise("acos", lambda g, y, a: g * (-1 / sqrt(1 - a * a)))
_pointwise("atan", lambda g, y, a: g / (a * a + 1))
_pointwise("sinh", lambda g, y, a: g * apply("cosh", a))
_pointwise("cosh", lambda g, y, a: g * apply("sinh", a))
_pointwise("tanh", lambda g, y, a: g * (1 - y * y))
_pointwise("asinh", lambda g, y, a: g * (1 / sqrt(a * a + 1)))
_pointwise("acosh", lambda g, y, a: g * (1 / sqrt(a * a - 1)))
_pointwise("atanh", lambda g, y, a: g / (1 - a * a))
_pointwise("erf", lambda g, y, a: _ERF_SLOPE * exp(-(a * a)) * g)
_pointwise("erfc", lambda g, y, a: -_ERF_SLOPE * exp(-(a * a)) * g)
for _name in ("floor", "ceil", "trunc", "round"):
    _pointwise(_name, _zero)
for _name in ("lt", "le", "eq", "ne"):
    _pointwise(_name, None, COMPARISON, arity=2)
for _dtype in (torch.float32, torch.bfloat16, torch.float16):
    _rounding(_dtype)
_pointwise(
    "where",
    lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    TypeRule(
        lambda args, attr: args[1].dtype,
        lambda x: [arg.dtype for arg in x.args] == [torch.bool, x.dtype, x.dtype] and same_width(x),
    ),
    lambda condition, a, b: torch.where(condition.bool(), a, b),
    arity=3,
)

# Composites: functions whose gradient is not that of their formula, or would cancel if it were.


def power(a: Node, n: float) -> Node:
    """`a ** n`, by multiplication where PyTorch does so."""
    if n == 1:
        return a
    return sqrt(a) if n == 0.5 else apply("rsqrt", a) if n == -0.5 else apply("power", a, attr=(float(n),))


def _power(a: Node, n: float) -> Node:
    square, inverse = a * a, 1 / a
    products: dict[float, Node] = {2: square, 3: square * a, 4: square * square, -1: inverse, -2: 1 / square}
    products[-3] = inverse * inverse * inverse
    return products.get(n) or apply("pow", a, n)


def _lerp(a: Node, b: Node, weight: Node) -> Node:
    """From the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    near = apply("abs", weight) < 0.5
    return where(near, weight, weight - 1) * (b - a) + where(near, a, b)


def _logaddexp(a: Node, b: Node) -> Node:
    gap = where(a.eq(b), 0, apply("abs", a - b))  # equal infinities have no difference
    return apply("maximum", a, b) + apply("log1p", exp(-gap))


def _elu(a: Node, alpha: float, scale: float, rate: float) -> Node:
    return where(a <= 0, apply("expm1", a * rate) * (alpha * scale), a * scale)


def _elu_gradient(g: Node, y: Node, a: Node, alpha: float, scale: float, rate: float) -> Node:
    return g * where(a <= 0, exp(a * rate) * (alpha * scale * rate), scale)


def _mish_gate(a: Node) -> Node:
    return apply("tanh", apply("log1p", exp(a)))


def _normal_cdf(a: Node) -> Node:
    return 0.5 * (1 + apply("erf", a * math.sqrt(0.5)))


def _modulo(a: Node, b: Node) -> Node:
    """By the quotient nearer to zero, whose product with `b` is no larger than `a`."""
    rest = a - apply("trunc", a / b) * b
    return where(rest * b < 0, rest + b, rest)


def _first(a: Node, *others: Any) -> Node:
    return a


_pointwise("detach", None, ANY, expansion=_first)
_pointwise(  # Of the casts, `legalize` leaves only those of truth values, which loops hold as 0 and 1.
    "cast",
    lambda g, y, a, dtype: g.to(a.dtype) if a.dtype.is_floating_point else None,
    TypeRule(lambda args, attr: attr[0], same_width),
    Tensor.to,
    _first,
)
_pointwise(  # The first argument, with the gradient going to the second: a change in place under no_grad.
    "straight_through",
    lambda g, y, a, b: (None, g),
    ANY,
    lambda a, b: a.detach() - (b.detach() - b).nan_to_num(0.0),
    _first,
    arity=2,
)
_pointwise(  # The first argument. The second is part of its history, and gets zeros rather than None.
    "tie",
    lambda g, y, a, b: (g, _zero(g)),
    ANY,
    lambda a, b: torch.where(torch.ones_like(a, dtype=torch.bool), a, b),
    _first,
    arity=2,
)
_pointwise(  # Saved for the backward pass: computed again with other last bits, it might point elsewhere.
    "index", None, NUMBERS, Tensor.detach, _first
)
# Python's // and % on integers. Floats give them exactly for all integers that they hold exactly.
_pointwise(
    "floor_divide",
    None,
    NUMBERS,
    lambda a, b: a.detach() // b.detach(),
    lambda a, b: apply("floor", a / b),
    arity=2,
)
_pointwise("modulo", None, NUMBERS, lambda a, b: (a % b).detach(), _modulo, arity=2)
_pointwise("sign", _zero, NUMBERS, expansion=lambda a: (a > 0).to(a.dtype) - (a < 0).to(a.dtype))
_pointwise("reciprocal", lambda g, y, a: -g * y * y, expansion=lambda a: 1 / a)  # y² alone may be flushed
_pointwise("rsqrt", lambda g, y, a: g * y * y * y * -0.5, expansion=lambda a: 1 / sqrt(a))
_pointwise(
    "power",
    lambda g, y, a, n: g * (n * power(a, n - 1)) if n else _zero(g),
    reference=torch.pow,
    expansion=_power,
)
_pointwise(
    "lerp", lambda g, y, a, b, weight: (g * (1 - weight), g * weight, g * (b - a)), expansion=_lerp, arity=3
)
_pointwise(
    "logaddexp", lambda g, y, a, b: (g * sigmoid(a - b), g * sigmoid(b - a)), expansion=_logaddexp, arity=2
)
_pointwise("elu", _elu_gradient, reference=torch.ops.aten.elu, expansion=_elu)
_pointwise(  # PyTorch's gradient takes the rate from alpha as a float32
    "celu",
    lambda g, y, a, alpha: _elu_gradient(g, y, a, alpha, 1, 1 / ir.const(alpha, 1).attr),
    expansion=lambda a, alpha: _elu(a, alpha, 1, 1 / alpha),
)
_pointwise(
    "softplus",
    lambda g, y, a, beta, threshold: where(a * beta > threshold, g, g * sigmoid(a * beta)),
    reference=F.softplus,
    expansion=lambda a, beta, threshold: where(a * beta > threshold, a, apply("log1p", exp(a * beta)) / beta),
)
_pointwise(
    "log_sigmoid",
    lambda g, y, a: g * sigmoid(-a),
    reference=F.logsigmoid,
    expansion=lambda a: where(a > 0, 0, a) - apply("log1p", exp(-apply("abs", a))),
)
_pointwise(
    "hardsigmoid",
    lambda g, y, a: where((a > -3) & (a < 3), g * 0.1666666716337204, 0),  # PyTorch's slope is a float32
    reference=F.hardsigmoid,
    expansion=lambda a: where(a <= -3, 0, where(a >= 3, 6, a + 3)) / 6,
)
_pointwise(
    "hardswish",
    lambda g, y, a: where(a <= -3, 0, where(a < 3, g * (a / 3 + 0.5), g)),
    reference=F.hardswish,
    expansion=lambda a: a * where(a <= -3, 0, where(a >= 3, 6, a + 3)) / 6,
)
_pointwise(
    "silu",
    lambda g, y, a: g * sigmoid(a) * (1 + a * (1 - sigmoid(a))),
    reference=F.silu,
    expansion=lambda a: a * sigmoid(a),
)
_pointwise(
    "mish",
    lambda g, y, a: g * (_mish_gate(a) + a * sigmoid(a) * (1 - _mish_gate(a) * _mish_gate(a))),
    reference=F.mish,
    expansion=lambda a: a * _mish_gate(a),
)
_pointwise(
    "gelu",
    lambda g, y, a: g * (_normal_cdf(a) + a * (exp(a * a * -0.5) * (1 / math.sqrt(2 * math.pi)))),
    reference=F.gelu,
    expansion=lambda a: a * _normal_cdf(a),
)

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
    hit = (a.eq(ir.repeat(ir.reduce("max", a, x.width), run)) | a.ne(a)).to(g.dtype)
    return (hit * ir.repeat(g / ir.reduce("sum", hit, x.width), run),)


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

POINTWISE = frozenset(name for name, op in OPS.items() if op.kind == "pointwise")
PRIMITIVES = frozenset(name for name in POINTWISE if OPS[name].expansion is None)
COMPARISONS = frozenset(name for name, op in OPS.items() if op.types is COMPARISON)
REDUCTIONS = frozenset(name for name, op in OPS.items() if op.kind == "reduction")
SCANS = frozenset(name for name, op in OPS.items() if op.kind == "scan")
