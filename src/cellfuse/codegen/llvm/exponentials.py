"""Exponentials, logarithms and what follows from them, on vectors, to a few units in the last place.

Denormal arguments and results are right, but no formula passes through a denormal on its way to a saturated
result: that would take a hundred cycles on some processors.
"""

import math
from typing import NamedTuple

from .emit import Value


class _Format(NamedTuple):
    integer: str
    mantissa_bits: int
    bias: int
    exp_terms: list[float]  # of (exp(r) - 1) / r, for |r| ≤ ln 2 / 2
    log_terms: int

    @property
    def headroom(self) -> int:
        """A shift of the exponent that makes any denormal normal."""
        return self.mantissa_bits + 9


# Fitted for the least relative error in float32, which saves the gates one term of Taylor's series.
_EXP_FITTED = [1, 0.499999982, 0.166665435, 0.0416672005, 0.00836654117, 0.00138825231]
_EXP_SERIES = [1 / math.factorial(k) for k in range(1, 14)]
FORMATS = {
    "float": _Format("i32", 23, 127, _EXP_FITTED, 5),
    "double": _Format("i64", 52, 1023, _EXP_SERIES, 11),
}
_LN2 = math.log(2)
# Constants in two parts, of which the first multiplies any exponent exactly.
_LN2_HIGH, _LN2_LOW = 22713 / 32768, 1.4286068203094173e-06
_LOG10_2_HIGH, _LOG10_2_LOW = 1233 / 4096, 4.605038981195214e-06
_SATURATED = 40  # from here on, exp(-x) is lost beside 1 in either type
# erf(x) = tanh(x + x · P(x²)) on 0..4, fitted for the least relative error in float32
_ERF = [
    0.12837925,
    0.102769897,
    -0.000195432558,
    -0.000614626142,
    8.4462346e-05,
    -4.75474582e-06,
    2.21676772e-08,
    5.68917133e-09,
]
# erf(x) = x + x · S(x²) is Taylor's series, which loses less near 0
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) - (k == 0) for k in range(7)
]


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.intrinsic("fmuladd", b, c)


def polynomial(x: Value, coefficients: list[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _split_exp(
    x: Value, shift: Value | int = 0, binary: bool = False, terms: int | None = None
) -> tuple[Value, Value, Value]:
    """`(q, r, scale)` with exp(x), or 2^x if `binary`, = (1 + q · r) · scale · 2^shift.

    The caller keeps `scale` in range. It is 0 at 2^-bias, and infinite at 2^(bias + 1).
    """
    form = FORMATS[x.element]
    rounder = 1.5 * 2**form.mantissa_bits + form.bias - shift  # leaves the biased exponent in the low bits
    rounded = x + rounder if binary else fma(x, 1 / _LN2, rounder)
    n = rounded - rounder
    r = (x - n) * _LN2 if binary else fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    q = polynomial(r, form.exp_terms[:terms])
    return q, r, (rounded.cast("bitcast", form.integer) << form.mantissa_bits).cast("bitcast", x.element)


def exp(x: Value, binary: bool = False, times: float = 1) -> Value:
    """The power of two comes in two factors, since it need not be a normal number."""
    form, unit, negative = FORMATS[x.element], 1 if binary else _LN2, x < 0
    room = form.headroom
    x = x.at_least(-(form.bias + room) * unit).at_most((form.bias + 3) * unit)
    q, r, scale = _split_exp(x, negative.select(x.like(-room), room), binary)
    factor = negative.select(x.like(times * 2.0**-room), times * 2.0**room)
    return fma(q, r * factor, factor) * scale


def exp_below_zero(x: Value) -> Value:
    """For the terms of a sum that has one of 1: what would be denormal is 0."""
    q, r, scale = _split_exp(x.at_least(-FORMATS[x.element].bias * _LN2))
    return fma(q, r, 1) * scale


def _bounded_expm1(x: Value, shift: Value | int = 0) -> Value:
    q, r, scale = _split_exp(x, shift)
    return fma(q, r * scale, -(1 - scale))  # unlike scale - 1, this keeps the sign of -0


def expm1(x: Value) -> Value:
    form, large = FORMATS[x.element], x > 2 * _SATURATED
    x = x.at_least(-_SATURATED).at_most((form.bias + 3) * _LN2)
    return _bounded_expm1(x, large.select(x.like(4), 0)) * large.select(x.like(16), 1)


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)), with both sides scaled down so that exp(-x) overflows only when the result is 0."""
    form = FORMATS[x.element]
    one, top = 2.0**-form.headroom, (form.bias + 1 + form.headroom) * _LN2
    q, r, scale = _split_exp((-x).at_least(-_SATURATED).at_most(top), form.headroom)
    return one / fma(fma(q, r, 1), scale, one)


def _bounded_tanh(x: Value) -> Value:
    e = _bounded_expm1(x + x)
    return e / (e + 2)


def tanh(x: Value) -> Value:
    return _bounded_tanh(x.intrinsic("fabs").at_most(_SATURATED / 2)).intrinsic("copysign", x)


def sinh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    e = _bounded_expm1(size.at_most(_SATURATED))
    return (size > _SATURATED).select(exp(size, times=0.5), (e + e / (e + 1)) * 0.5).intrinsic("copysign", x)


def cosh(x: Value) -> Value:
    half = exp(x.intrinsic("fabs"), times=0.5)
    return half + 0.25 / half.at_most(math.exp(_SATURATED))


def erf_float32(x: Value) -> Value:
    size = x.intrinsic("fabs").at_most(4)
    near_zero, beyond = (fma(size, polynomial(size * size, terms), size) for terms in (_ERF_SERIES, _ERF))
    return (size < 0.5).select(near_zero, _bounded_tanh(beyond)).intrinsic("copysign", x)


def _split_log(x: Value, terms: int | None = None) -> tuple[Value, Value]:
    """`(n, log m)` with x = 2^n · m and m near 1. Where the logarithm is not finite, the second holds it."""
    form = FORMATS[x.element]
    denormal = x < 2.0 ** (1 - form.bias)
    normal = denormal.select(x * 2.0**form.headroom, x)
    bits, root_half = (value.cast("bitcast", form.integer) for value in (normal, x.like(math.sqrt(0.5))))
    exponent = ((bits - root_half + (form.bias << form.mantissa_bits)) >> form.mantissa_bits) - form.bias
    f = (bits - (exponent << form.mantissa_bits)).cast("bitcast", x.element) - 1
    # log m = 2 atanh s = f - s · (f - rest), in which f is exact and the errors fall on a small term.
    s = f / (f + 2)
    square = s * s
    minus_rest = polynomial(square, [-2 / (2 * k + 1) for k in range(1, terms or form.log_terms)])
    log_m = fma(-s, fma(square, minus_rest, f), f)
    narrow = exponent if form.integer == "i32" else exponent.cast("trunc", "i32")  # AVX2 converts no i64
    n = narrow.cast("sitofp", x.element) - denormal.select(x.like(form.headroom), 0)
    beyond = x.equals(0).select(-math.inf, x.like(math.nan))
    return n, (x > 0).select((x < math.inf).select(log_m, x), beyond)


def log(x: Value) -> Value:
    n, log_m = _split_log(x)
    return fma(n, _LN2, log_m)


def log2(x: Value) -> Value:
    n, log_m = _split_log(x)
    return fma(log_m, 1 / _LN2, n)


def log10(x: Value) -> Value:
    n, log_m = _split_log(x)
    return fma(n, _LOG10_2_HIGH, fma(log_m, math.log10(math.e), n * _LOG10_2_LOW))


def log1p(x: Value) -> Value:
    u = x + 1
    return (u.equals(1) | x.equals(math.inf)).select(x, log(u) * (x / (u - 1)))


def pow_float32(a: Value, b: Value) -> Value:
    """In doubles, to ten digits or so, which keeps exact powers exact."""
    size = a.intrinsic("fabs")
    n, log_m = _split_log(size.cast("fpext", "double"), terms=7)
    exponent = b.cast("fpext", "double") * fma(log_m, 1 / _LN2, n)
    q, r, scale = _split_exp(exponent.at_least(-200).at_most(200), binary=True, terms=8)
    result = (b.equals(0) | size.equals(1)).select(1, fma(q, r * scale, scale).cast("fptrunc", "float"))
    whole, even = (x.intrinsic("trunc").equals(x) for x in (b, b * 0.5))
    signed = even.select(result, result.intrinsic("copysign", a))
    return whole.select(signed, ((a < 0) & (size < math.inf)).select(math.nan, result))


def asinh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    large, square = size > 1e9, size.at_most(1e9) * size.at_most(1e9)
    excess = square / ((square + 1).intrinsic("sqrt") + 1)
    result = log1p(size + large.select(-1, excess)) + large.select(x.like(_LN2), 0)
    return result.intrinsic("copysign", x)


def atanh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    result = log1p((size + size) / (1 - size)) * 0.5
    return (size > 1).select(math.nan, result).intrinsic("copysign", x)
