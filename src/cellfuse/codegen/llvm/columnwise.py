"""The machine code of fused loops with a batch row in each vector lane. A column is then one vector."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ... import ir
from ...ir import Node
from ...passes.plan import ACCUMULATIONS, INDICES, FusedLoop, Place, Store, instructions, load
from .elementwise import position
from .emit import Function, Pointer, Value, Variable
from .functions import POINTWISE

_MOST_IN_A_RUN = 72  # instructions, for a run to be written out inside the loop over the runs


@dataclass
class ColumnwiseWriter:
    """It writes one step, as `passes.unrolling` has arranged it."""

    f: Function
    element: str
    lanes: int
    address: Callable[[Place], Pointer]
    registers: dict[Place, Variable]  # the columns that do not lie in memory
    indices: list[int]  # the plan's, which gain tables
    values: dict[Node, Value] = field(default_factory=dict)

    def write(self, fused: FusedLoop) -> None:
        if fused.is_straight:
            return self._straight(fused)
        taken = [store for store in fused.stores if store.value.op == "take"]
        for store in taken:
            self._take(store, fused.runs)
        if others := tuple(store for store in fused.stores if store not in taken):
            self._rolled(fused._replace(stores=others))

    def _take(self, store: Store, runs: int) -> None:
        """Each lane reads from a place of its own."""
        f, lanes, (size, block, lines) = self.f, self.lanes, store.value.attr
        source, index = (x.attr.place for x in store.value.args)
        with f.loop(0, runs) as run:
            positions = position(self._load(index, run), size, "i32")
            with f.loop(0, block) as column:
                value = f.constant(0, self.element, lanes)
                for lane in range(lanes):
                    at = (run // (runs // lines) * size + positions.lane(lane).cast("zext", "i64")) * block
                    at = at + column if _is_shared(source) else (at + column) * lanes + lane
                    value = value.with_lane(lane, (self.address(source) + at).load())
                (self.address(store.place) + (run * block + column) * lanes).store(value)

    def _straight(self, fused: FusedLoop) -> None:
        for place, value, *_ in fused.stores:
            if place.buffer.kind == "row":
                self._evaluate(load(1, place, "one"))
            if place in self.registers:
                self.registers[place].set(self._evaluate(value))
            else:
                self.address(place).store(self._evaluate(value))

    def _evaluate(self, root: Node) -> Value:
        values = self.values
        for x in ir.walk([root], stop=values):
            if x in values:
                continue
            if x.op != "load":
                values[x] = POINTWISE[x.op](*(values[arg] for arg in x.args))
            elif register := self.registers.get(x.attr.place):
                values[x] = register.get()
            else:
                values[x] = self._load(x.attr.place, 0)
        return values[root]

    def _load(self, place: Place, column: Value | int) -> Value:
        if _is_shared(place):
            return (self.address(place) + column).load().splat(self.lanes)
        return (self.address(place) + column * self.lanes).load(self.lanes)

    def _rolled(self, fused: FusedLoop) -> None:
        f, nodes = self.f, fused.nodes()
        written_out = fused.width * max(instructions(fused), 1) <= _MOST_IN_A_RUN
        offsets = {
            x: np.reshape(fused.offsets(x.attr, self.indices), fused.shape) for x in nodes if not x.args
        }
        with f.loop(0, fused.runs) as run:
            finders = {x: self._finder(index, run, written_out) for x, index in offsets.items()}
            totals = {  # a scan is in doubles, as in PyTorch
                store: Variable(
                    f.constant(ACCUMULATIONS[kind][0], "double" if store.scan else self.element, self.lanes)
                )
                for store in fused.stores
                if (kind := store.reduction or store.scan)
            }

            def write_column(column: Value | int) -> None:
                values: dict[Node, Value] = {}
                for x in nodes:
                    if x.args:
                        values[x] = POINTWISE[x.op](*(values[arg] for arg in x.args))
                    else:
                        values[x] = self._load(x.attr.place, finders[x](column))
                for store in fused.stores:
                    value = values[store.value]
                    if total := totals.get(store):
                        before, op = total.get(), ACCUMULATIONS[store.reduction or store.scan or ""][1]
                        total.set(POINTWISE[op](before, _as(value, before.element)))
                        value = _as(total.get(), self.element)
                    if not store.reduction:
                        (self.address(store.place) + (run * fused.width + column) * self.lanes).store(value)

            if written_out:
                for number in range(fused.width):
                    write_column(number)
            else:
                with f.loop(0, fused.width) as column:
                    write_column(column)
            for store, total in totals.items():
                if store.reduction:
                    (self.address(store.place) + run * self.lanes).store(total.get())

    def _finder(
        self, index: np.ndarray, run: Value, written_out: bool
    ) -> Callable[[Value | int], Value | int]:
        """From a column to `index[run, column]`, by arithmetic where that is regular."""
        within = index[0] - index[0, 0]
        if not (index == index[:, :1] + within).all():
            whole = self._entries(index.ravel())
            return lambda column: whole(run * index.shape[1] + column)
        start, shift = self._entries(index[:, 0])(run), within.item if written_out else self._entries(within)
        return lambda column: start + shift(column)

    def _entries(self, entries: np.ndarray) -> Callable:
        first, steps = int(entries[0]), set(np.diff(entries).tolist()) or {0}
        if len(steps) == 1:
            return lambda i: i * min(steps) + first
        table = self.address(Place(INDICES, len(self.indices)))
        self.indices.extend(entries.tolist())
        return lambda i: (table + i).load()


def _is_shared(place: Place) -> bool:
    return place.buffer.kind in ("shared", "constants")


def _as(value: Value, element: str) -> Value:
    if value.element == element:
        return value
    return value.cast("fpext" if element == "double" else "fptrunc", element)
