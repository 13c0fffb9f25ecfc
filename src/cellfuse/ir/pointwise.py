"""The registry's pointwise operations, each with its type rule, reference implementation and gradient.

Gradients follow PyTorch's formulas, so they cancel, overflow and break ties where its own do.
Arithmetic is in float32, float64 or integers. The half types occur only as results of `cast`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import nodes as ir
from .custom import CUSTOM
from .nodes import OPS, Node, Op, TypeRule, apply, where
from .type_rules import ANY, COMPARISON, FLOATS, NUMBERS, same_width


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


def _xlogy(a: Node, b: Node) -> Node:
    return where(a.eq(0) & b.eq(b), 0, a * log(b))


def _xlogy_gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return where(a.eq(0) & (b <= 0), 0, _xlogy(g, b)), g * a / b


def _hypot(a: Node, b: Node) -> Node:
    """Scaled by the larger, whose square might overflow."""
    a, b = apply("abs", a), apply("abs", b)
    large, small = where(a < b, b, a), where(a < b, a, b)
    ratio = where(large.eq(0), small, small / large)
    return where(a.eq(math.inf) | b.eq(math.inf), math.inf, large * sqrt(1 + ratio * ratio))


def _log_sigmoid(a: Node) -> Node:
    return where(a > 0, 0, a) - apply("log1p", exp(-apply("abs", a)))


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
_pointwise("xlogy", _xlogy_gradient, expansion=_xlogy, arity=2)
_pointwise("hypot", lambda g, y, a, b: (g * (a / y), g * (b / y)), expansion=_hypot, arity=2)
_pointwise(  # of logits and targets
    "logistic_loss",
    lambda g, y, a, b: ((sigmoid(a) - b) * g, -a * g),
    reference=lambda a, b: torch.ops.aten.binary_cross_entropy_with_logits(
        *torch.broadcast_tensors(a, b), reduction=0
    ),
    expansion=lambda a, b: (1 - b) * a - _log_sigmoid(a),
    arity=2,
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
    expansion=_log_sigmoid,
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

OPS["custom"] = CUSTOM

POINTWISE = frozenset(name for name, op in OPS.items() if op.kind == "pointwise")
PRIMITIVES = frozenset(name for name in POINTWISE if OPS[name].expansion is None)
COMPARISONS = frozenset(name for name, op in OPS.items() if op.types is COMPARISON)
