"""The nodes of the IR, and the functions that build them.

Every value is a flat row of `width` numbers of one `dtype`. Nodes are interned, so equal expressions are
the same object and whole steps compare and hash cheaply.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import torch


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    args: tuple[Node, ...]
    width: int
    attr: Any
    dtype: torch.dtype

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Node) -> Node:
        return where(self, other, False)

    def __or__(self, other: Node) -> Node:
        return where(self, True, other)

    def __invert__(self) -> Node:
        return self.eq(False)

    __radd__ = __add__
    __rmul__ = __mul__

    def eq(self, other: Operand) -> Node:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Node:
        return apply("ne", self, other)

    def detach(self) -> Node:
        return apply("detach", self) if self.dtype.is_floating_point and self.op != "const" else self

    def to(self, dtype: torch.dtype) -> Node:
        if dtype == self.dtype:
            return self
        if self.op == "const":
            return const(self.attr, self.width, dtype)
        return self.ne(0) if dtype == torch.bool else node("cast", (self,), self.width, (dtype,))

    def __repr__(self) -> str:
        return f"<{self.op} {self.width} {self.dtype}>"


Operand = Node | float


class Weight(NamedTuple):
    """Rows `start:stop` of a matrix, or of each of the `groups` blocks of a block-diagonal one."""

    matrix: int
    start: int
    stop: int
    groups: int = 1
    transposed: bool = False
    shared: bool = False  # all blocks are one matrix

    def alone(self) -> Weight:
        """A shared matrix as a plain one, for rows that are cut into their groups."""
        return self._replace(groups=1, shared=False) if self.shared else self


class TypeRule(NamedTuple):
    result: Callable[[Sequence[Node], Any], torch.dtype]  # from the arguments and the attr
    accepts: Callable[[Node], bool]  # the arguments' types and widths


class Op(NamedTuple):
    """An entry of the registry.

    `reference(x, *tensors)` computes node `x` from matrices with a row for each batch row.
    `gradient(x, g, y, *args)` gives each argument's gradient or None, from the result `y` and its gradient
    `g`. An operation without one passes no gradient. One with `expansion(x, *args)` is composite: the
    planner writes it in primitives, so code generators never see it.
    """

    kind: Literal["leaf", "pointwise", "movement", "reduction", "scan", "matmul", "lookup", "call"]
    types: TypeRule
    reference: Callable[..., torch.Tensor] | None = None
    gradient: Callable[..., tuple[Any, ...]] | None = None
    expansion: Callable[..., Node] | None = None
    arity: Sequence[int] = (1,)  # the numbers of arguments that it may have


OPS: dict[str, Op] = {}  # filled by `registry`
_interned: WeakValueDictionary[tuple, Node] = WeakValueDictionary()
_interning = threading.RLock()


def node(
    op: str, args: Sequence[Node], width: int, attr: Any = None, dtype: torch.dtype | None = None
) -> Node:
    """Only a leaf is told its `dtype`."""
    if args or dtype is None:
        dtype = OPS[op].types.result(args, attr)
    key = (op, tuple(args), width, repr(attr) if op == "const" else attr, dtype)  # repr tells 0.0 from -0.0
    with _interning:
        return _interned.setdefault(key, Node(op, tuple(args), width, attr, dtype))


def leaf(op: str, attr: Any, width: int, dtype: torch.dtype = torch.float32) -> Node:
    return node(op, (), width, attr, dtype)


def const(value: float, width: int, dtype: torch.dtype = torch.float32) -> Node:
    """`value` as a tensor of that type would hold it."""
    if value in (0, 1):
        value = float(value) if dtype.is_floating_point else int(value)
    else:
        exact = torch.int64 if isinstance(value, int) else torch.float64
        value = torch.tensor(value, dtype=exact, device="cpu").to(dtype).item() * 1  # True becomes 1
    return leaf("const", value, width, dtype)


def is_const(x: Node, value: float) -> bool:
    return x.op == "const" and x.attr == value


def apply(op: str, *operands: Operand, attr: tuple = ()) -> Node:
    """A pointwise operation. Numbers take the width and type of the last operand that is a node."""
    model = next(x for x in reversed(operands) if isinstance(x, Node))
    args = [x if isinstance(x, Node) else const(x, model.width, model.dtype) for x in operands]
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
    if neutral is not None and is_const(args[1], neutral):
        return args[0]
    if neutral is not None and op in ("add", "mul") and is_const(args[0], neutral):
        return args[1]
    return node(op, args, model.width, attr or None)


def where(condition: Node, then: Operand, otherwise: Operand) -> Node:
    return apply("where", condition, then, otherwise)


def part(x: Node, start: int, width: int) -> Node:
    if width == x.width:
        return x
    if x.op == "const":
        return const(x.attr, width, x.dtype)
    if x.op == "slice":
        return part(x.args[0], x.attr + start, width)
    if x.op == "concat":
        cuts = [(p, max(start - at, 0), min(start + width - at, p.width)) for at, p in pieces(x)]
        return concat([part(p, first, last - first) for p, first, last in cuts if first < last])
    return node("slice", (x,), width, start)


def concat(parts: Iterable[Node]) -> Node:
    flat: list[Node] = []
    for x in (piece for whole in parts for _, piece in pieces(whole)):
        last = flat[-1] if flat else x
        adjacent = last.op == x.op == "slice" and last.args == x.args and last.attr + last.width == x.attr
        if adjacent:
            flat[-1] = part(x.args[0], last.attr, last.width + x.width)
        else:
            flat.append(x)
    return flat[0] if len(flat) == 1 else node("concat", flat, sum(x.width for x in flat))


def pieces(x: Node) -> list[tuple[int, Node]]:
    """The parts of a concatenation with their offsets; any other node is its own only part."""
    found, at = [], 0
    for piece in x.args if x.op == "concat" else (x,):
        found.append((at, piece))
        at += piece.width
    return found


def repeat(x: Node, times: int) -> Node:
    if x.op == "const":
        return const(x.attr, x.width * times, x.dtype)
    return x if times == 1 else node("repeat", (x,), x.width * times)


def gather(x: Node, index: Sequence[int]) -> Node:
    if x.op == "const":
        return const(x.attr, len(index), x.dtype)
    if x.op in ("gather", "repeat"):
        sources = index_of(x)
        return gather(x.args[0], [sources[i] for i in index])
    return node("gather", (x,), len(index), tuple(index))


def index_of(x: Node) -> Sequence[int]:
    """For each column of a gather or a repeat, the column of the argument that it holds."""
    times = x.width // x.args[0].width
    return x.attr if x.op == "gather" else [column // times for column in range(x.width)]


def reduce(op: str, x: Node, runs: int = 1) -> Node:
    """`sum` or `max` of each of `runs` equal runs of the row."""
    return x if runs == x.width else node(op, (x,), runs)


def scan(op: str, x: Node, runs: int = 1) -> Node:
    """`cumsum` or `cumprod` along each of `runs` equal runs of the row."""
    return x if runs == x.width else node(op, (x,), x.width, runs)


def rebuild(x: Node, args: Sequence[Node]) -> Node:
    """`x` on other arguments of the same widths."""
    if x.op == "concat":
        return concat(args)
    if x.op == "slice":
        return part(args[0], x.attr, x.width)
    return node(x.op, args, x.width, x.attr, x.dtype)


def walk(roots: Iterable[Node], stop: Container[Any] = ()) -> list[Node]:
    """All that `roots` need, arguments first. Nodes in `stop` are listed, but not what lies behind them."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        x, expanded = stack.pop()
        if expanded or x in stop:
            order[x] = None
        elif x not in order:
            stack.append((x, True))
            stack.extend((arg, False) for arg in reversed(x.args))
    return list(order)


class Step(NamedTuple):
    """`states[i]` becomes `updates[i]` at the next step; `outputs` are collected from every step."""

    states: tuple[Node, ...]
    updates: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def nodes(self) -> list[Node]:
        return walk((*self.states, *self.updates, *self.outputs))

    def update_of(self) -> dict[Node, Node]:
        return dict(zip(self.states, self.updates, strict=True))

    def rewrite(self, rule: Callable[[Node, dict[Node, Node]], Node]) -> Step:
        """Replace each node by `rule(node, replacements so far)`."""
        new: dict[Node, Node] = {}
        for x in self.nodes():
            new[x] = rule(x, new)
        return Step(*(tuple(new[x] for x in roots) for roots in self))
