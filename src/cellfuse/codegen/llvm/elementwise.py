"""The machine code of a plan's fused loops: vector loops along one row.

A broadcast or a transposition arrives as a gather. Its index is mostly regular, in *stretches* that stand
still or count up, and then one look-up serves a whole stretch.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ... import ir
from ...ir import Node
from ...passes.plan import ACCUMULATIONS, INDICES, FusedLoop, Place, Store, instructions, stretch
from .emit import Function, Pointer, Value, Variable
from .functions import POINTWISE
from .tiles import Tiling

_COMBINE = {kind: (neutral, POINTWISE[op]) for kind, (neutral, op) in ACCUMULATIONS.items()}
_CACHE_LINE = 64
_MOST_FOR_TWO = 110  # instructions; two vectors of a longer loop would not fit the registers
_SHORTEST_STRETCH = 3  # below this, lanes are filled one by one


@dataclass
class ElementwiseWriter:
    f: Function
    address: Callable[[Place], Pointer]  # of a place in the row at hand
    ahead: Value  # the rows of a stream from there to about the next step's
    indices: list[int]  # the plan's, which gain the tables of stretches
    tiling: Tiling

    def write(self, fused: FusedLoop) -> None:
        across = [store for store in fused.stores if self._reduces_across(store, fused)]
        for store in across:
            self._across(store, self._index(store.value, fused))
        taken = [store for store in fused.stores if store.value.op == "take"]
        for store in taken:
            self._take(store, fused.runs)
        if stores := tuple(store for store in fused.stores if store not in across + taken):
            self._along(fused._replace(stores=stores))

    def _take(self, store: Store, runs: int) -> None:
        source, index = (self.address(x.attr.place) for x in store.value.args)
        size, block, lines = store.value.attr
        lanes = self._lanes_for(block, 2)
        with self.f.loop(0, runs) as run:
            start = source + (run // (runs // lines) * size + position((index + run).load(), size)) * block
            for column, _, mask in self._vectors(block, lanes):
                (self.address(store.place) + run * block + column).store(
                    (start + column).load(lanes, mask), mask
                )

    def _index(self, x: Node, fused: FusedLoop) -> np.ndarray:
        return np.array(self.indices[x.attr.table : x.attr.table + x.width]).reshape(fused.shape)

    def _table(self, index: np.ndarray) -> Pointer:
        self.indices.extend(index.ravel().tolist())
        return self.address(Place(INDICES, len(self.indices) - index.size))

    def _lanes_for(self, length: int, vectors: int) -> int:
        return min(1 << (length - 1).bit_length(), vectors * self.tiling.lanes)

    def _vectors(self, length: int, lanes: int) -> Iterator[tuple[Value, int, Value | None]]:
        """The first column, the count and the mask of a loop's whole vectors, then of any partial one."""
        whole = length // lanes * lanes
        if whole:
            with self.f.loop(0, whole, lanes) as column:
                yield column, lanes, None
        if whole < length:
            yield self.f.constant(whole), length - whole, self.f.first_lanes(length - whole, lanes)

    def _reduces_across(self, store: Store, fused: FusedLoop) -> bool:
        """Whether neighbouring runs read neighbouring columns, as in a sum over an axis that is not last."""
        if not store.reduction or not _is_gather(store.value):
            return False
        length, stride = stretch(self._index(store.value, fused).T)
        return stride == 1 and length >= _SHORTEST_STRETCH

    def _across(self, store: Store, index: np.ndarray) -> None:
        """A reduction with a run in each lane."""
        f, (runs, width), (length, _) = self.f, index.shape, stretch(index.T)
        neutral, combine = _COMBINE[store.reduction or ""]
        lanes, table = self._lanes_for(length, 4), self._table(index[::length])
        with f.loop(0, runs // length) as block:
            for column, count, mask in self._vectors(length, lanes):
                source = self.address(store.value.attr.place) + column
                total = Variable(f.constant(neutral, self.tiling.element, lanes))
                with f.loop(block * width, (block + 1) * width) as term:
                    total.set(combine(total.get(), (source + (table + term).load()).load(lanes, mask)))
                (self.address(store.place) + block * length + column).store_first(total.get(), count)

    def _along(self, fused: FusedLoop) -> None:
        f, address = self.f, self.address
        nodes = ir.walk(store.value for store in fused.stores)
        length, strides = fused.width, {}
        for x in filter(_is_gather, nodes):
            own, stride = stretch(self._index(x, fused))
            if math.gcd(length, own) >= _SHORTEST_STRETCH:
                length, strides[x] = math.gcd(length, own), stride
        tables = {x: self._table(self._index(x, fused)[:, ::length]) for x in strides}
        # Gates are long chains of dependent instructions, so two vectors go side by side.
        lanes, pieces = (
            self._lanes_for(length, 2 if instructions(fused) <= _MOST_FOR_TWO else 1),
            fused.width // length,
        )
        places = [x.attr.place for x in nodes if x.op == "load" and x.attr.mode == "each"]
        places += [store.place for store in fused.stores if not store.reduction]
        streamed = [place for place in places if place.buffer.kind == "stream"]

        with f.loop(0, fused.runs) as run:
            totals = {
                store: Variable(f.constant(_COMBINE[store.reduction][0], self.tiling.element, lanes))
                for store in fused.stores
                if store.reduction
            }
            with f.loop(run * pieces, (run + 1) * pieces) as piece:
                starts: dict[Node, Pointer] = {}  # of the loads that count up
                values: dict[Node, Value] = {}  # at first, of those that stand still
                for x in (x for x in nodes if x.op == "load"):
                    source, mode = address(x.attr.place), x.attr.mode
                    if x in tables:
                        source += (tables[x] + piece).load()
                    if mode == "each" or strides.get(x) == 1:
                        starts[x] = source + (piece * length if mode == "each" else 0)
                    elif mode != "gather" or x in tables:
                        values[x] = (source + (run if mode == "run" else 0)).load().splat(lanes)
                varying = [x for x in nodes if x not in values]
                for column, count, mask in self._vectors(length, lanes):
                    at = piece * length + column
                    for x in varying:
                        if x in starts:
                            values[x] = (starts[x] + column).load(lanes, mask)
                        elif x.op == "load":
                            values[x] = self._lane_by_lane(x, at, count, lanes)
                        else:
                            values[x] = POINTWISE[x.op](*(values[arg] for arg in x.args))
                    for store in fused.stores:
                        value = values[store.value]
                        if store.reduction:
                            neutral, combine = _COMBINE[store.reduction]
                            term = mask.select(value, neutral) if mask else value
                            totals[store].set(combine(totals[store].get(), term))
                        else:
                            (address(store.place) + at).store_first(value, count)
                    for place in streamed:
                        self._prefetch(place, at, count)
            for store, total in totals.items():
                (address(store.place) + run).store(_of_all_lanes(total.get(), store.reduction or ""))
            for store in fused.stores:
                if store.scan:
                    self._scan(store.scan, address(store.place) + run * fused.width, fused.width)

    def _scan(self, kind: str, run: Pointer, width: int) -> None:
        """In place, in order and in doubles, as PyTorch does: a sum of positive terms never falls."""
        (neutral, combine), narrow = _COMBINE[kind], run.element != "double"
        total = Variable(self.f.constant(neutral, "double"))
        with self.f.loop(0, width) as column:
            term = (run + column).load()
            total.set(combine(total.get(), term.cast("fpext", "double") if narrow else term))
            (run + column).store(total.get().cast("fptrunc", run.element) if narrow else total.get())

    def _prefetch(self, place: Place, at: Value, count: int) -> None:
        """The processor does not foresee the jump to the next step, least of all backwards."""
        later = self.address(place) + self.ahead * place.buffer.width + at
        for column in range(0, count, _CACHE_LINE // later.size):
            (later + column).prefetch()

    def _lane_by_lane(self, x: Node, at: Value, count: int, lanes: int) -> Value:
        source, table = self.address(x.attr.place), self.address(Place(INDICES, x.attr.table)) + at
        value = self.f.constant(0, self.tiling.element, lanes)
        for i in range(count):
            value = value.with_lane(i, (source + (table + i).load()).load())
        return value


def position(index: Value, size: int, integer: str = "i64") -> Value:
    """Clamped to `0..size - 1`. NaN gives 0."""
    return (index > 0).select(index.at_most(size - 1), 0).cast("fptosi", integer)


def _is_gather(x: Node) -> bool:
    return x.op == "load" and x.attr.mode == "gather"


def _of_all_lanes(value: Value, reduction: str) -> Value:
    while (half := value.lanes // 2) > 0:
        value = _COMBINE[reduction][1](*(value.shuffle(value, range(at, at + half)) for at in (0, half)))
    return value.lane(0)
