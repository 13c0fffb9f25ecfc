"""The IR's pointwise primitives on vectors."""

from collections.abc import Callable
from functools import partial

from . import exponentials
from .emit import Value
from .rounding import rounded
from .trigonometry import by_lane, cos, sin

_NO_VECTORS = ("tan", "asin", "acos", "atan", "atan2", "acosh", "erfc", "fmod")
BY_LANE = {"float": _NO_VECTORS, "double": (*_NO_VECTORS, "pow", "erf")}  # which call the C library

POINTWISE: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -a,
    "lt": lambda a, b: (a < b).select(a.like(1), 0),
    "le": lambda a, b: (a <= b).select(a.like(1), 0),
    "eq": lambda a, b: a.equals(b).select(a.like(1), 0),
    "ne": lambda a, b: a.differs(b).select(a.like(1), 0),
    "where": lambda condition, a, b: condition.differs(0).select(a, b),
    "maximum": lambda a, b: a.differs(a).select(a, (a > b).select(a, b)),
    "abs": lambda a: a.intrinsic("fabs"),
    "sqrt": lambda a: a.intrinsic("sqrt"),
    "floor": lambda a: a.intrinsic("floor"),
    "ceil": lambda a: a.intrinsic("ceil"),
    "trunc": lambda a: a.intrinsic("trunc"),
    "round": lambda a: a.intrinsic("rint"),
    "round_float32": partial(rounded, dtype="float32"),
    "round_bfloat16": partial(rounded, dtype="bfloat16"),
    "round_float16": partial(rounded, dtype="float16"),
    "exp": exponentials.exp,
    "exp2": partial(exponentials.exp, binary=True),
    "expm1": exponentials.expm1,
    "log": exponentials.log,
    "log2": exponentials.log2,
    "log10": exponentials.log10,
    "log1p": exponentials.log1p,
    "sigmoid": exponentials.sigmoid,
    "tanh": exponentials.tanh,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "asinh": exponentials.asinh,
    "atanh": exponentials.atanh,
    "sin": sin,
    "cos": cos,
    "pow": lambda a, b: exponentials.pow_float32(a, b) if a.element == "float" else by_lane("pow", a, b),
    "erf": lambda a: exponentials.erf_float32(a) if a.element == "float" else by_lane("erf", a),
    **{name: partial(by_lane, name) for name in _NO_VECTORS},
}
