"""Write a plan's short fused loops out column by column, for kernels with a batch row in each vector lane.

A column is then an expression of width 1. Slices, broadcasts and transpositions cost nothing, equal
expressions are one, and a value goes through memory only on its way to a loop that stays rolled.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from .. import ir
from ..ir import Node
from .plan import ACCUMULATIONS, CONSTANTS, FusedLoop, Place, Plan, Store, instructions, load

_MOST_INSTRUCTIONS = 2500  # that are written out in one step; the time to compile grows faster than they do
_COSTLY, _MOST_COSTLY = 20, 6  # instructions of a column that hide a loop's own; such columns written out
_STORE = 8  # instructions that take as long to compile
_MOST_HELD = 64  # columns of a fused loop whose results may stay in registers


def unroll(plan: Plan, fused_loops: Sequence[FusedLoop]) -> list[FusedLoop]:
    """The same work, with fused loops of shape (1, 1) for what is written out.

    Their expressions mean the values that memory held when the step began or a rolled loop ended. So
    whoever runs them must read a state's column before storing to it.
    """
    short, columns = _shortest(fused_loops), _Columns(plan)
    found, last = list[FusedLoop](), list[FusedLoop]()
    for i, fused in enumerate(fused_loops):
        if i in short:
            columns.write_out(fused)
        elif any(store.place.buffer.kind == "row" for store in fused.stores) and not _adds_to_totals(fused):
            last.append(fused)  # it copies to states, whose old values an expression may yet need
        else:
            found += [columns.stored(_read_by([fused])), fused]
    results = {buffer for buffer in plan.arguments if buffer.kind in ("stream", "row")}
    found += [columns.stored(results | _read_by(last)), *last]
    return [fused for fused in found if fused.stores]


def stored_columns(fused: FusedLoop) -> int:
    """Those that go through memory even if the loop is written out."""
    counts = (fused.runs if store.reduction else fused.columns for store in fused.stores)
    return sum(count for count in counts if count > _MOST_HELD)


def _shortest(fused_loops: Sequence[FusedLoop]) -> set[int]:
    found, total = set(), 0.0
    for i, fused in sorted(enumerate(fused_loops), key=lambda item: item[1].columns):
        size = fused.columns * max(instructions(fused), 0.25) + _STORE * stored_columns(fused)
        possible = not any(store.scan or store.value.op == "take" for store in fused.stores)
        helps = fused.columns <= _MOST_COSTLY or instructions(fused) < _COSTLY
        if fused.is_straight or (possible and helps and total + size <= _MOST_INSTRUCTIONS):
            found.add(i)
            total += size
    return found


def _adds_to_totals(fused: FusedLoop) -> bool:
    return not _read_by([fused]).isdisjoint(store.place.buffer for store in fused.stores)


def _read_by(fused_loops: Iterable[FusedLoop]) -> set:
    return {x.attr.place.buffer for fused in fused_loops for x in fused.nodes() if x.op == "load"}


class _Columns:
    def __init__(self, plan: Plan) -> None:
        self.indices = plan.indices
        self.zeros = {load(1, Place(CONSTANTS, i), "one") for i, c in enumerate(plan.constants) if c == 0}
        self.values: dict[Place, Node] = {}
        self.unstored: dict[Place, Node] = {}

    def write_out(self, fused: FusedLoop) -> None:
        values: dict[Node, list[Node]] = {}
        for x in fused.nodes():
            if x.op == "load":
                values[x] = [
                    self._read(x.attr.place.shifted(at)) for at in fused.offsets(x.attr, self.indices)
                ]
            else:
                values[x] = [ir.node(x.op, args, 1) for args in zip(*map(values.get, x.args), strict=True)]
        for store in fused.stores:
            found = values[store.value]
            if store.reduction:
                op, starts = ACCUMULATIONS[store.reduction][1], range(0, fused.columns, fused.width)
                found = [reduce(partial(self._apply, op), found[i : i + fused.width]) for i in starts]
            for column, value in enumerate(found):
                place = store.place.shifted(column)
                self.values[place] = self.unstored[place] = value

    def stored(self, buffers: set) -> FusedLoop:
        """A fused loop that puts in memory what those buffers still lack."""
        places = [place for place in self.unstored if place.buffer in buffers]
        return FusedLoop(1, 1, tuple(Store(place, self.unstored.pop(place)) for place in places))

    def _read(self, place: Place) -> Node:
        return self.values.get(place) or load(1, place, "one")

    def _apply(self, op: str, *args: Node) -> Node:
        """The gradient of a gather pads its sums with zeros."""
        if op == "add" and not self.zeros.isdisjoint(args):
            return args[args[0] in self.zeros]
        return ir.node(op, args, 1)
