"""How a loop, which holds integers as floats, keeps them exact.

An integer is proved small, or else checked at run time. One that follows from the inputs alone needs neither
until it meets the rest of the step: PyTorch computes it for all steps at once, in its own type.
"""

import math
from collections.abc import Callable, Iterable

import torch

from .. import ir
from ..ir import OPS, Node

Range = tuple[float, float]
EXACT = 2**24  # float32 holds every whole number up to this
KEEP_VALUES = {"where", "maximum", "max", "batch_max", "detach", "straight_through", "tie", "cast", "index"}
_UNKNOWN = (-math.inf, math.inf)


class InexactInteger(Exception):
    """A loop would have to compute with a constant that it cannot hold."""

    def __init__(self, x: Node) -> None:
        super().__init__(f"{x.dtype} arithmetic with a constant beyond 2**24")
        self.node = x


class Integers:
    """What is known of `roots` and all that they need, provided that the `checked` nodes pass."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self.ranges: dict[Node, Range] = {}
        self.early: set[Node] = set()  # those that follow from the inputs alone
        self.large: set[Node] = set()  # the early integers that may not fit a float
        self.checked: dict[Node, None] = {}
        roots = list(roots)
        for x in ir.walk(roots):
            if _may_be_early(x) and self.early.issuperset(x.args):
                self.early.add(x)
            args = [self.ranges[arg] if x in self.early else self._enter(arg, x) for arg in x.args]
            low, high = _range(x, args)
            least, most = _limits(x.dtype)
            self.ranges[x] = (low, high) if least <= low and high <= most else _UNKNOWN
            if self.ranges[x] == _UNKNOWN and not x.dtype.is_floating_point:
                if x in self.early:
                    self.large.add(x)
                else:
                    self.ranges[x] = self._check(x)
        for x in roots:
            self._enter(x, x)

    def _enter(self, x: Node, user: Node) -> Range:
        """Of a table, only what is taken has to fit. A constant that is only compared may be rounded."""
        if x not in self.large or (user.op == "take" and x is user.args[0]):
            return self.ranges[x]
        if x.op != "const":
            return self._check(x)
        if user.op not in {*ir.COMPARISONS, "where", "maximum", "concat"}:
            raise InexactInteger(user)
        return _UNKNOWN

    def _check(self, x: Node) -> Range:
        self.checked[x] = None
        return _limits(x.dtype)


def requirements(roots: Iterable[Node]) -> list[Node]:
    """The truth values that must hold at every step for these nodes' integers to be exact."""
    conditions = []
    for x in Integers(roots).checked:
        limits, value = torch.iinfo(x.dtype), x.to(torch.float32)
        if limits.max < EXACT:
            conditions.append((value >= limits.min) & (value <= limits.max))
        else:
            conditions.append(ir.apply("abs", value) < EXACT)  # 2**24 + 1 would be rounded to 2**24
        if x.op in ("sum", "batch_sum"):  # its terms may cancel
            conditions.append(ir.rebuild(x, [ir.apply("abs", x.args[0].to(torch.float32))]) < EXACT)
    return conditions


def _may_be_early(x: Node) -> bool:
    if not x.args:
        return x.op in ("input", "fixed", "vector", "const")
    return x.op not in ("take", "index") and OPS[x.op].kind not in ("matmul", "call")


def _limits(dtype: torch.dtype) -> Range:
    """Of the values that neither overflow their type nor leave the floats' exact range."""
    if dtype == torch.bool:
        return 0, 1
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return max(limits.min, -EXACT), min(limits.max, EXACT)


def _range(x: Node, args: list[Range]) -> Range:
    if x.dtype == torch.bool or x.op == "one_hot":
        return 0, 1
    if x.op == "modulo":
        return min(args[1][0] + 1, 0), max(args[1][1] - 1, 0)
    if x.op in ("take", "where"):
        args = args[:1] if x.op == "take" else args[1:]
    if _UNKNOWN in args:
        return _UNKNOWN
    if x.op in _RANGES:
        return _RANGES[x.op](x, *args)
    if x.op in KEEP_VALUES or OPS[x.op].kind == "movement":
        return min(a[0] for a in args), max(a[1] for a in args)
    return _UNKNOWN


def _product(a: Range, b: Range) -> Range:
    corners = [p * q for p in a for q in b]
    return min(corners), max(corners)


def _quotient(x: Node, a: Range, b: Range) -> Range:
    if b[0] <= 0:
        return _product(a, (-1, 1))
    corners = [p // q for p in a for q in b]
    return min(corners), max(corners)


_RANGES: dict[str, Callable[..., Range]] = {
    "const": lambda x: (x.attr, x.attr),
    "iota": lambda x, like: (0, x.attr.size - 1),
    "add": lambda x, a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda x, a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda x, a, b: _product(a, b),
    "maximum": lambda x, a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "floor_divide": _quotient,
    "neg": lambda x, a: (-a[1], -a[0]),
    "abs": lambda x, a: (0, max(map(abs, a))),
    "sign": lambda x, a: (-1, 1),
    "sum": lambda x, a: _product(a, (x.args[0].width // x.width,) * 2),
    "cumsum": lambda x, a: _product(a, (1, x.width // x.attr)),
    "cumprod": lambda x, a: (-1, 1) if a[0] >= -1 and a[1] <= 1 else _UNKNOWN,
}
