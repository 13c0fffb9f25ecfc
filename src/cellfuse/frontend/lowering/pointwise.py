"""ATen's pointwise operators in terms of the IR's. Parameters have the names of ATen's schemas."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ... import ir
from ...ir import Node, Operand, apply, where
from ..errors import NotCompilable
from .index_maps import Space

aten = torch.ops.aten
Rules = dict[Any, Callable[..., Any]]


def computing_type(dtype: torch.dtype) -> torch.dtype:
    is_half = dtype.is_floating_point and dtype.itemsize < 4
    return torch.int32 if dtype == torch.bool else torch.float32 if is_half else dtype


def unary(op: str, input: Node) -> Node:
    return apply(op, input)


def _binary(op: str, input: Operand, other: Operand) -> Node:
    return apply(op, input, other)


exp, log, sqrt, tanh, sigmoid = (partial(unary, op) for op in ("exp", "log", "sqrt", "tanh", "sigmoid"))


def relu(input: Node) -> Node:
    return where(input <= 0, 0, input)


def mirrored(x: Node) -> Node:
    """Reverses the order of numbers, and undoes itself. Negation would wrap an integer around."""
    return -x if x.dtype.is_floating_point else -1 - x


def _minimum(input: Node, other: Node) -> Node:
    return mirrored(apply("maximum", mirrored(input), mirrored(other)))


def _clamp(input: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    """PyTorch 2.14 changed the gradient at a bound, which a state of zeros does reach."""
    if any(isinstance(bound, float) and math.isnan(bound) for bound in (min, max)):
        raise NotCompilable("a bound that is NaN")
    if torch.__version__ < "2.14":
        if isinstance(min, Node) and isinstance(max, Node):
            min = where(min.eq(max), min.detach(), min)  # no gradient where it meets the upper one
        return _closed_clamp(input, min, max)
    result = input
    if min is not None:
        result = apply("maximum", result, min) if isinstance(min, Node) else where(result <= min, min, result)
    if max is not None:
        result = _minimum(result, max) if isinstance(max, Node) else where(result >= max, max, result)
    if isinstance(min, Node) and isinstance(max, Node):
        return where(min.eq(max), _closed_clamp(input, min, max), result)
    return result


def _clamp_as(
    input: Node, result: torch.dtype, min: Operand | None = None, max: Operand | None = None
) -> Node:
    """A bound is rounded to the result's type first, so values of that type can tie with it."""
    return _clamp(input, *(ir.const(x, 1, result).attr if isinstance(x, float) else x for x in (min, max)))


def _closed_clamp(input: Node, min: Operand | None, max: Operand | None) -> Node:
    """At a bound, the whole gradient goes to the input. NaN passes, but passes no gradient back."""
    result = where(input.eq(input), input, input.detach()) if input.dtype.is_floating_point else input
    if min is not None:
        result = where(result < min, min, result)
    if max is not None:
        result = where(result > max, max, result)
    for bound in (min, max):
        if isinstance(bound, Node) and bound.dtype.is_floating_point:
            result = where(bound.eq(bound), result, math.nan)
    return result


def _hardtanh(input: Node, min_val: float, max_val: float) -> Node:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def _softplus(input: Node, beta: float, threshold: float) -> Node:
    return apply("softplus", input, attr=(beta, threshold))


def _elu(input: Node, alpha: float, scale: float, input_scale: float) -> Node:
    return apply("elu", input, attr=(alpha, scale, input_scale))


def _gelu(input: Node, approximate: str) -> Node:
    if approximate == "tanh":
        return input * 0.5 * (1 + tanh((input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)))
    return apply("gelu", input)


def _round(input: Node, decimals: int = 0) -> Node:
    if decimals:
        raise NotCompilable("the argument `decimals`")
    return apply("round", input)


def _pow(input: Operand, exponent: Operand) -> Node:
    if isinstance(input, Node) and not isinstance(exponent, Node):
        return input * input if exponent == 2 else ir.power(input, exponent)
    return apply("pow", input, exponent)


def _div(space: Space, input: Operand, other: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        return _quotient(space, input, other, floors=rounding_mode == "floor")
    is_mask = isinstance(input, Node) and input.op == "cast" and input.args[0].dtype == torch.bool
    if is_mask and isinstance(other, float) and other > 1e-30:  # dropout's, which need not divide each time
        assert isinstance(input, Node)
        return input * (1 / ir.const(other, 1, input.dtype).attr)
    return apply("div", input, other)


def _division(space: Space, input: Operand, other: Operand) -> tuple[Node, Node]:
    """Both as nodes. PyTorch objects to an integer divisor of 0."""
    a, b = apply("modulo", input, other).args
    if not b.dtype.is_floating_point and not (b.op == "const" and b.attr):
        space.require(b.ne(0))
    return a, b


def _opposed(rest: Node, other: Node) -> Node:
    """Where rounding the quotient down and rounding it toward zero differ."""
    return rest.ne(0) & (other < 0).ne(rest < 0)


def _quotient(space: Space, input: Operand, other: Operand, floors: bool) -> Node:
    a, b = _division(space, input, other)
    if not a.dtype.is_floating_point:
        down = apply("floor_divide", a, b)
        return down if floors else down + _opposed(apply("modulo", a, b), a).to(a.dtype)
    if not floors:
        return apply("tie", apply("trunc", a.detach() / b.detach()), a + b)
    rest = apply("fmod", a.detach(), b.detach())  # a / b may have been rounded up to a whole number
    near = (a.detach() - rest) / b.detach() - _opposed(rest, b).to(a.dtype)
    whole = apply("floor", near)
    whole = where(b.eq(0), a.detach() / b.detach(), where(near - whole > 0.5, whole + 1, whole))
    return apply("tie", whole, a + b)


def _remainder(space: Space, input: Operand, other: Operand) -> Node:
    a, b = _division(space, input, other)
    if not a.dtype.is_floating_point:
        return apply("modulo", a, b)
    rest = apply("fmod", a, b)
    return where(_opposed(rest, b), rest + b, rest)


def _fmod(space: Space, input: Operand, other: Operand) -> Node:
    a, b = _division(space, input, other)
    if a.dtype.is_floating_point:
        return apply("fmod", a, b)
    rest = apply("modulo", a, b)
    return where(_opposed(rest, a), rest - b, rest)


def _low_bits(input: Node, other: Operand) -> Node:
    """`&` with a truth value, or with a number such as 7."""
    a, b = apply("modulo", input, other).args
    if b.op == "const" and 0 <= b.attr < torch.iinfo(b.dtype).max and not b.attr & (b.attr + 1):
        return apply("modulo", a, b.attr + 1)
    for number, bit in ((a, b), (b, a)):
        if bit.op == "cast" and bit.args[0].dtype == torch.bool:
            return apply("modulo", number, 2) * bit
    raise NotCompilable("the compiler has no rule for it on these integers")


def _shift(op: str, input: Node, other: Operand) -> Node:
    if isinstance(other, Node) or not 0 <= other < min(torch.iinfo(input.dtype).bits - 1, 24):
        raise NotCompilable("the compiler has no rule for it on these integers")
    return apply(op, input, 2**other)


def _is_infinite(input: Node, sign: int) -> Node:
    return input.to(torch.promote_types(input.dtype, torch.float32)).eq(sign * math.inf)


def _nan_to_num(
    input: Node, nan: float | None, posinf: float | None, neginf: float | None, result: torch.dtype
) -> Node:
    most = torch.finfo(result).max
    finite = where(input.eq(math.inf), most if posinf is None else posinf, input)
    finite = where(input.eq(-math.inf), -most if neginf is None else neginf, finite)
    return where(input.eq(input), finite, nan or 0.0)


def _logit(input: Node, eps: float | None) -> Node:
    z = input if eps is None else where(input < eps, eps, where(input > 1 - eps, 1 - eps, input))
    return log(z / (1 - z))


def _softshrink(input: Node, lambd: float) -> Node:
    return where(apply("abs", input) <= lambd, 0, where(input > 0, input - lambd, input + lambd))


# An entry of the registry stands for ATen's operator of its name, unless that has a rule below.
_NAMESAKES = {
    name for name in ir.POINTWISE - ir.COMPARISONS - {"detach", "index", "log_sigmoid"} if hasattr(aten, name)
}


def _add(*operands: ir.Operand) -> Node:
    """The IR drops a zero, but adding one turns -0 into 0."""
    like = next(x for x in operands if isinstance(x, Node))
    a, b = (x if isinstance(x, Node) else ir.const(x, like.width, like.dtype) for x in operands)
    return ir.node("add", [a, b], a.width) if a.dtype.is_floating_point else a + b


# Operands are converted to the result's type, or to float32 where that is a half type.
ARITHMETIC: Rules = {
    **{
        getattr(aten, name): partial(rule, name)
        for arity, rule in ((1, unary), (2, _binary))
        for name in _NAMESAKES
        if ir.OPS[name].arity == (arity,)
    },
    aten.round: _round,
    aten.sgn: partial(unary, "sign"),
    aten.log_sigmoid_forward: partial(unary, "log_sigmoid"),
    aten.add: lambda input, other, alpha: _add(input, other * alpha),
    aten.sub: lambda input, other, alpha: input - other * alpha,
    aten.rsub: lambda input, other, alpha: other - input * alpha,
    aten.mul: lambda input, other: input * other,
    aten.div: _div,
    aten.pow: _pow,
    aten.floor_divide: lambda space, input, other: _quotient(space, input, other, floors=True),
    aten.remainder: _remainder,
    aten.fmod: _fmod,
    aten.frac: lambda input: input - apply("trunc", input),
    aten.deg2rad: lambda input: input * (math.pi / 180),
    aten.rad2deg: lambda input: input * (180 / math.pi),
    aten.fmax: lambda input, other: where((input >= other) | other.ne(other), input, other),
    aten.fmin: lambda input, other: where((input <= other) | other.ne(other), input, other),
    aten.addcmul: lambda input, tensor1, tensor2, value: input + tensor1 * value * tensor2,
    aten.addcdiv: lambda input, tensor1, tensor2, value: input + tensor1 * value / tensor2,
    aten.lerp: lambda input, end, weight: apply("lerp", input, end, weight),
    aten.minimum: _minimum,
    aten.heaviside: lambda input, values: where(input.eq(0), values, (input > 0).to(input.dtype)),
    **dict.fromkeys((aten.clamp, aten.clamp_min, aten.clamp_max), _clamp_as),
    aten.nan_to_num: _nan_to_num,
    aten.relu: relu,
    aten.hardtanh: _hardtanh,
    aten.threshold: lambda input, threshold, value: where(input <= threshold, value, input),
    aten.leaky_relu: lambda input, negative_slope: where(input > 0, input, input * negative_slope),
    aten._prelu_kernel: lambda input, weight: where(input > 0, input, input * weight),
    aten.elu: _elu,
    aten.celu: lambda input, alpha: apply("celu", input, attr=(alpha,)),
    aten.gelu: _gelu,
    aten.softplus: _softplus,
    aten.softshrink: _softshrink,
    aten.hardshrink: lambda input, lambd: where(apply("abs", input) <= lambd, 0, input),
    aten.logit: _logit,
}
# Operands are converted to the result's type, but for a `condition` or a `mask`.
SELECTIONS: Rules = {
    aten._to_copy: lambda input, dtype, layout, device, non_blocking, memory_format, pin_memory: input,
    aten.copy: lambda src, input, non_blocking: src,
    aten.fill: lambda input, value: value,
    aten.zero: lambda input: 0,
    aten.where: lambda condition, input, other: where(condition, input, other),
    aten.masked_fill: lambda input, mask, value: where(mask, value, input),
}
# Operands are converted to their common type.
COMPARISONS: Rules = {
    aten.lt: lambda input, other: input < other,
    aten.le: lambda input, other: input <= other,
    aten.gt: lambda input, other: input > other,
    aten.ge: lambda input, other: input >= other,
    aten.eq: lambda input, other: input.eq(other),
    aten.ne: lambda input, other: input.ne(other),
    aten.isnan: lambda input: input.ne(input),
    aten.isinf: lambda input: _is_infinite(input, 1) | _is_infinite(input, -1),
    aten.isposinf: lambda input: _is_infinite(input, 1),
    aten.isneginf: lambda input: _is_infinite(input, -1),
}
# Operands are converted to truth values. The bitwise operators are these on truth values alone.
LOGIC: Rules = {
    aten.logical_not: lambda input: ~input,
    aten.logical_and: lambda input, other: input & other,
    aten.logical_or: lambda input, other: input | other,
    aten.logical_xor: lambda input, other: input.ne(other),
}
BITWISE: Rules = {
    getattr(aten, f"bitwise_{name}"): LOGIC[getattr(aten, f"logical_{name}")]
    for name in ("not", "and", "or", "xor")
}
INTEGER_BITS: Rules = {
    aten.bitwise_and: _low_bits,
    aten.bitwise_not: lambda input: mirrored(input),
    aten.__lshift__: partial(_shift, "mul"),
    aten.__rshift__: partial(_shift, "floor_divide"),
}
