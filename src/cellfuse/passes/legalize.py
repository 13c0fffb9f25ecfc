"""Fit a typed step to loops, which hold every value in one floating type: the *working* type.

That type is the widest that the step uses. A narrower float is rounded after each operation, and an
integer must be proved small enough to be exact. Other integers never enter a loop: what reads them is
*precomputed* by PyTorch, for all steps at once and in its own type, and arrives as a leaf.
"""

import math
from collections.abc import Callable

import torch

from .. import ir
from ..ir import OPS, Node, Step

Range = tuple[float, float]
_EXACT = 2**24  # float32 holds every whole number up to this
_UNKNOWN = (-math.inf, math.inf)
_KEEP_VALUES = {"where", "maximum", "max", "detach", "straight_through", "tie", "cast"}
_NEVER_ROUND = {*_KEEP_VALUES, "neg", "abs", "sign", "floor", "ceil", "trunc", "round"}


class InexactInteger(Exception):
    """An integer that may be large would have to be held in a loop."""

    def __init__(self, x: Node) -> None:
        super().__init__(f"{x.dtype} values that may be large, from the state or as a result")
        self.node = x


def working_type(step: Step) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in step.nodes()) else torch.float32


def legalize(step: Step) -> Step:
    """Every node is of the working type or boolean. A precomputed leaf has its expression as its attr."""
    working, ranges = working_type(step), _ranges(step)
    large = {x for x, bounds in ranges.items() if bounds == _UNKNOWN and not x.dtype.is_floating_point}
    kinds: dict[Node, set[str]] = {}  # of the leaves and matmuls behind a node
    if inexact := next((x for roots in step for x in roots if x in large), None):
        raise InexactInteger(inexact)

    def fit(x: Node, new: dict[Node, Node]) -> Node:
        kinds[x] = (
            {x.op}
            if not x.args or OPS[x.op].kind in ("matmul", "call")
            else set().union(*(kinds[a] for a in x.args))
        )
        dtype = torch.bool if x.dtype == torch.bool else working
        if x in large:
            return x
        if OPS[x.op].kind == "lookup" or not large.isdisjoint(x.args):
            if not kinds[x] <= {"input", "fixed", "vector", "const"}:
                raise InexactInteger(x.args[0])
            return ir.leaf("input", x, x.width, dtype)
        if x.op == "const":
            return ir.const(x.attr, x.width, dtype)
        if not x.args:
            return ir.leaf(x.op, x.attr, x.width, dtype)
        args = [new[arg] for arg in x.args]
        if x.op == "cast":
            result, source = args[0].to(working), x.args[0].dtype
            if source.is_floating_point and not x.dtype.is_floating_point:
                return ir.apply("trunc", result)
            rounds = source != torch.bool and not (source.is_floating_point and _holds(x.dtype, source))
        else:
            result = ir.rebuild(x, args)
            rounds = OPS[x.op].kind != "movement" and x.op not in _NEVER_ROUND
        if rounds and x.dtype.is_floating_point and x.dtype != working:
            return ir.apply(f"round_{str(x.dtype).removeprefix('torch.')}", result)
        return result

    return step.rewrite(fit)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def _integer_limits(dtype: torch.dtype) -> torch.iinfo:
    return torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)


def _product(a: Range, b: Range) -> Range:
    corners = [p * q for p in a for q in b]
    return min(corners), max(corners)


_RANGES: dict[str, Callable[..., Range]] = {
    "const": lambda x: (x.attr, x.attr),
    "add": lambda x, a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda x, a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda x, a, b: _product(a, b),
    "neg": lambda x, a: (-a[1], -a[0]),
    "abs": lambda x, a: (0, max(map(abs, a))),
    "sign": lambda x, a: (-1, 1),
    "sum": lambda x, a: _product(a, (1, x.args[0].width // x.width)),
    "cumsum": lambda x, a: _product(a, (1, x.width // x.attr)),
    "cumprod": lambda x, a: (-1, 1) if a[0] >= -1 and a[1] <= 1 else _UNKNOWN,
}


def _ranges(step: Step) -> dict[Node, Range]:
    """Bounds on the values that neither overflow their type nor leave the floats' exact range."""
    ranges: dict[Node, Range] = {}
    for x in step.nodes():
        args = [ranges[arg] for arg in x.args]
        if x.dtype == torch.bool or x.op == "one_hot":
            low, high = 0.0, 1.0
        elif _UNKNOWN in args:
            low, high = _UNKNOWN
        elif x.op in _KEEP_VALUES or OPS[x.op].kind == "movement":
            low, high = min(a[0] for a in args), max(a[1] for a in args)
        else:
            low, high = _RANGES[x.op](x, *args) if x.op in _RANGES else _UNKNOWN
        limits = torch.finfo(x.dtype) if x.dtype.is_floating_point else _integer_limits(x.dtype)
        exact = max(limits.min, -_EXACT) <= low and high <= min(limits.max, _EXACT)
        ranges[x] = (low, high) if exact else _UNKNOWN
    return ranges
