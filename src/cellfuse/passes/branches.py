"""Join the paths that a step has been seen to take into one step, which selects between them."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import ir
from ..ir import Node
from ..ir.calls import matrices_of


class Path(NamedTuple):
    decisions: tuple[tuple[Node, bool], ...]  # each condition that Python tested, and what it found
    results: tuple[Node, ...]


def join(paths: Sequence[Path], depth: int = 0) -> tuple[Node, ...]:
    """Raises `ValueError` unless the paths part where one condition has two answers."""
    while len(paths) > 1:
        if (
            len(conditions := {path.decisions[depth][0] for path in paths if depth < len(path.decisions)})
            != 1
        ):
            raise ValueError("the paths differ before they part")
        sides = [[path for path in paths if path.decisions[depth][1] == answer] for answer in (True, False)]
        depth += 1
        if all(sides):
            return _select(conditions.pop(), join(sides[0], depth), join(sides[1], depth))
    return paths[0].results


def _select(condition: Node, then: Sequence[Node], otherwise: Sequence[Node]) -> tuple[Node, ...]:
    """The choice is made as early as it can be: what both sides do alike is done once."""
    common = set(ir.walk(then)).intersection(ir.walk(otherwise)).union(ir.walk([condition]))
    sides = _Side(condition, common), _Side(~condition, common)
    joined: dict[tuple[Node, Node], Node] = {}
    pending = list(zip(then, otherwise, strict=True))
    while pending:
        a, b = pair = pending[-1]
        if a is b:
            joined[pair] = a
        elif a in common or b in common or not _alike(a, b):
            joined[pair] = ir.where(ir.repeat(condition, a.width), sides[0].gated(a), sides[1].gated(b))
        elif missing := [args for args in zip(a.args, b.args, strict=True) if args not in joined]:
            pending += missing
            continue
        else:
            joined[pair] = ir.rebuild(a, [joined[args] for args in zip(a.args, b.args, strict=True)])
        pending.pop()
    return tuple(joined[pair] for pair in zip(then, otherwise, strict=True))


def _alike(a: Node, b: Node) -> bool:
    forms = [(x.op, x.attr, x.width, [(arg.width, arg.dtype) for arg in x.args]) for x in (a, b)]
    same_table = not (ir.is_table_read(a) or ir.is_table_read(b)) or a.args[:1] == b.args[:1]
    return bool(a.args) and forms[0] == forms[1] and same_table


class _Side:
    """What only one side computes. When it is not taken it may hold NaN, which must reach no gradient."""

    def __init__(self, taken: Node, common: set[Node]) -> None:
        self.taken, self.common, self.new = taken, common, dict[Node, Node]()

    def gated(self, root: Node) -> Node:
        if root in self.common:
            return root
        for x in ir.walk([root], stop=self.common):
            if x not in self.new:
                self.new[x] = self._rebuilt(x)
        return self.new[root]

    def _rebuilt(self, x: Node) -> Node:
        if x in self.common or not x.args:
            return x if x.op in ("const", "saved") else self._gate(x, x.detach())
        args = [self.new[arg] for arg in x.args]
        if ir.is_table_read(x):
            args[0] = x.args[0]
        elif matrices_of(x, differentiable=True):  # a weight's gradient multiplies by these
            args = [self._gate(arg, 0) for arg in args]
        elif x.op != "lookup":
            return ir.rebuild(x, args)
        return self._gate(result := ir.rebuild(x, args), result.detach())

    def _gate(self, x: Node, otherwise: ir.Operand) -> Node:
        return ir.where(ir.repeat(self.taken, x.width), x, otherwise) if x.dtype.is_floating_point else x
