"""Sine and cosine on vectors, and the C library's functions for what has no vector form."""

import math
from fractions import Fraction
from functools import partial

from .emit import Value, Variable
from .exponentials import FORMATS, fma, polynomial

_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459") / 2
_LARGEST = {"float": 3e4, "double": 1e9}  # argument that three parts of π/2 reduce well
_TERMS = {"float": 5, "double": 9}  # of Taylor's series, up to π/4


def by_lane(name: str, *arguments: Value) -> Value:
    """The C library's function: slow, but rare in cells."""
    f, result = arguments[0].code, Variable(arguments[0])
    with f.loop(0, arguments[0].lanes) as i:
        scalars = [argument.lane(i) for argument in arguments]
        found = f.call(name + "f" * (scalars[0].element == "float"), *scalars, like=scalars[0])
        result.set(result.get().with_lane(i, found))
    return result.get()


def _parts_of_half_pi(bits: int) -> list[float]:
    """Rounded down, so that taking away none of them leaves -0 as it is."""
    parts, rest = [], _HALF_PI
    for _ in range(3):
        unit = Fraction(2) ** (math.frexp(rest)[1] - bits)
        parts.append(float(rest // unit * unit))
        rest %= unit
    return parts


def _sine(name: str, quarter_turns: int, x: Value) -> Value:
    """sin(x + quarter_turns · π/2). The reduction is exact only with a fused multiply-add."""
    f, form = x.code, FORMATS[x.element]
    if not (f.module.target.has("fma") or f.module.target.is_arm):
        return by_lane(name, x)
    rounder = 1.5 * 2**form.mantissa_bits  # leaves the number of quarter turns in the low bits
    rounded, r = fma(x, 2 / math.pi, rounder), x
    for part in _parts_of_half_pi(form.mantissa_bits + 1):
        r = (rounded - rounder).intrinsic("fma", -part, r)
    even, odd = (
        polynomial(r * r, [(-1) ** k / math.factorial(2 * k + first) for k in range(_TERMS[x.element])])
        for first in (0, 1)
    )
    quadrant = rounded.cast("bitcast", form.integer) + quarter_turns
    size = (quadrant & 1).equals(0).select(r * odd, even)
    result, large = (
        Variable((quadrant & 2).equals(0).select(size, -size)),
        x.intrinsic("fabs") > _LARGEST[x.element],
    )
    any_large = large.cast("bitcast", f"i{x.lanes}", 0).differs(0)
    with f.when(f.call("llvm.expect.i1", any_large, any_large.like(0), like=any_large)):
        result.set(large.select(by_lane(name, x), result.get()))
    return result.get()


sin, cos = partial(_sine, "sin", 0), partial(_sine, "cos", 1)
