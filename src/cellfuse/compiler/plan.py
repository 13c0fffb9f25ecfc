"""Lay one loop out in memory, as phases that any backend can turn into code.

A step alternates between two kinds of phase. In one, each batch row runs a few `Sweep`s along its columns
and touches no other row. In the other, `Product`s multiply all rows by a weight.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from . import ir
from .ir import Node, Weight
from .partition import Loop

Kind = Literal["stream", "row", "shared", "scratch", "constants", "indices"]
_INPUT_KINDS: dict[str, Kind] = {"fixed": "row", "vector": "shared"}


class Buffer(NamedTuple):
    """A stream has a row for each step of each sequence; `row` and `scratch` have one per sequence."""

    kind: Kind
    number: int
    width: int


class Place(NamedTuple):
    buffer: Buffer
    offset: int = 0

    def shifted(self, columns: int) -> "Place":
        return Place(self.buffer, self.offset + columns)


class Load(NamedTuple):
    """The `attr` of a sweep's leaves. At column `j` of run `r` it reads the element at `place` plus:

    `each`: r · width + j;  `one`: 0;  `run`: r;  `gather`: the index at `table + j`.
    """

    place: Place
    mode: Literal["each", "one", "run", "gather"] = "each"
    table: int = 0


class Store(NamedTuple):
    place: Place
    value: Node
    reduction: str | None = None  # if set, one number is stored for each run


class Sweep(NamedTuple):
    """One pass over `runs` × `width` columns. No store in it feeds a load in it."""

    runs: int
    width: int
    stores: tuple[Store, ...]


class Product(NamedTuple):
    result: Place
    row: Place
    addend: Place | None
    weight: Weight
    inner: int  # per group, like `columns`
    columns: int


class Phase(NamedTuple):
    """The products run first, then the sweeps."""

    products: tuple[Product, ...]
    sweeps: tuple[Sweep, ...]


@dataclass
class Plan:
    """`arguments` are the caller's buffers: the loop's states, then its inputs, then its outputs.

    Constants are read from a table, so a cell whose numbers change keeps its machine code.
    """

    phases: list[Phase] = field(default_factory=list)
    arguments: list[Buffer] = field(default_factory=list)
    scratch: list[Buffer] = field(default_factory=list)
    constants: list[float] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)

    @property
    def products(self) -> list[Product]:
        return [product for phase in self.phases for product in phase.products]

    def new_scratch(self, width: int) -> Place:
        self.scratch.append(Buffer("scratch", len(self.scratch), width))
        return Place(self.scratch[-1])


CONSTANTS = Buffer("constants", 0, 0)
INDICES = Buffer("indices", 0, 0)
Time = tuple[int, int]  # a phase, and a round of sweeps within it; round 0 is the phase's products


def load(width: int, *fields: object) -> Node:
    return ir.leaf("load", Load(*fields), width)  # type: ignore[arg-type]


def lasting_buffers(phases: list[Phase]) -> set[Buffer]:
    """The buffers that outlive one phase's sweeps over a row. The others can stay close to the core."""
    uses: Counter[Buffer] = Counter()
    for products, sweeps in phases:
        stores = [store for sweep in sweeps for store in sweep.stores]
        loads = [x.attr for x in ir.walk(store.value for store in stores) if x.op == "load"]
        uses.update({access.place.buffer for access in (*stores, *loads)})
        uses.update({place.buffer: 2 for p in products for place in (p.result, p.row, p.addend) if place})
    return {buffer for buffer, count in uses.items() if count > 1}


def lay_out(loop: Loop) -> Plan:
    return _Planner(loop).plan


def _stretches(x: Node) -> list[tuple[int, int]]:
    """Cuts of `x`, as (start, width), that let it share the sweeps of a concatenation that it reads."""
    sources = (
        [x] if x.op == "concat" else [arg for arg in x.args if arg.op == "concat" and len(arg.args) <= 32]
    )
    cuts = (
        {at for source in sources for at, _ in ir.pieces(source)} if x.op in (*ir.POINTWISE, "concat") else ()
    )
    return [(start, stop - start) for start, stop in pairwise(sorted({0, *cuts, x.width}))]


class _Planner:
    def __init__(self, loop: Loop) -> None:
        self.plan = Plan()
        step = loop.step
        self.home = {x: self._argument("row", x) for x in step.states}
        self.home |= {x: self._argument(_INPUT_KINDS.get(x.op, "stream"), x) for x in loop.inputs}
        self.streams = {x: self._argument("stream", x) for x in step.outputs}
        self.ready: dict[Buffer, Time] = defaultdict(lambda: (0, 0))
        self.expressions: dict[tuple[Node, int, int], Node] = {}
        self.inlined: dict[Node, list[tuple[int, int]]] = defaultdict(list)
        self.constants: dict[str, int] = {}
        self.stores: dict[Time, dict[tuple[int, int], list[Store]]] = defaultdict(lambda: defaultdict(list))
        self.products: dict[int, list[Product]] = defaultdict(list)

        for x in step.outputs:
            self._place(x)
        sources = [self._place(x) for x in step.updates]
        # States change last, from copies, because any sweep may still want their old values.
        last = max([*self.ready.values(), (0, 1)])
        last = (last[0], max(last[1], 1))
        for state in step.states:
            if state in self.streams:
                self._store(self.streams[state], [load(state.width, self.home[state])], at=last)
        homes = {self.home[state].buffer for state in step.states}
        for state, update, source in zip(step.states, step.updates, sources, strict=True):
            if source.buffer in homes:
                old, source = source, self.plan.new_scratch(state.width)
                self._store(source, [load(state.width, old)], at=last)
            values = [load(width, source.shifted(start)) for start, width in _stretches(update)]
            self._store(self.home[state], values, at=(last[0], last[1] + 1))

        for phase in range(last[0] + 1):
            rounds = [self.stores[time] for time in sorted(self.stores) if time[0] == phase]
            sweeps = [Sweep(*shape, tuple(stores)) for round_ in rounds for shape, stores in round_.items()]
            if sweeps or self.products[phase]:
                self.plan.phases.append(Phase(tuple(self.products[phase]), tuple(sweeps)))

    def _argument(self, kind: Kind, x: Node) -> Place:
        self.plan.arguments.append(Buffer(kind, len(self.plan.arguments), x.width))
        return Place(self.plan.arguments[-1])

    def _place(self, x: Node) -> Place:
        """Where `x` lies in memory, after arranging for it to be put there."""
        if x in self.home:
            return self.home[x]
        if x.op == "slice" and x not in self.streams and (x.args[0] in self.home or x.args[0].op == "matmul"):
            return self._place(x.args[0]).shifted(x.attr)
        place = self.streams.get(x) or self.plan.new_scratch(x.width)
        if x.op == "matmul":
            row, addend, *_ = [*map(self._place, x.args), None]
            assert row is not None
            phase = 1 + max(self.ready[p.buffer][0] for p in (row, addend or row))
            sizes = (width // x.attr.groups for width in (x.args[0].width, x.width))
            self.products[phase].append(Product(place, row, addend, x.attr, *sizes))
            self.ready[place.buffer] = (phase, 0)
        elif x.op in ir.REDUCTIONS:
            self._store(place, [self._expression(x.args[0], 0, x.args[0].width)], x.width, x.op)
        elif x.op == "repeat":
            self._store(place, [load(x.width, self._place(x.args[0]), "run")], x.args[0].width)
        elif x.op == "gather":
            self._store(place, [load(x.width, self._place(x.args[0]), "gather", len(self.plan.indices))])
            self.plan.indices.extend(x.attr)
        else:
            self._store(place, [self._inline(x, start, width) for start, width in _stretches(x)])
        self.home[x] = place
        return place

    def _store(
        self,
        place: Place,
        values: list[Node],
        runs: int = 1,
        reduction: str | None = None,
        at: Time | None = None,
    ) -> None:
        """Write `values` side by side, as early as their loads allow."""
        for value in values:
            phase, round_ = max(self.ready[x.attr.place.buffer] for x in ir.walk([value]) if x.op == "load")
            time = at or (phase, round_ + 1)
            self.stores[time][runs, value.width // runs].append(Store(place, value, reduction))
            if at is None:
                self.ready[place.buffer] = max(self.ready[place.buffer], time)
            place = place.shifted(value.width)

    def _expression(self, x: Node, start: int, width: int) -> Node:
        """Columns `start:start + width` of `x`, as pointwise operations on loads."""
        key = (x, start, width)
        if key not in self.expressions:
            stored = self.home.get(x)
            # What a sweep stores is still inlined into its neighbours, so that they can share the sweep.
            inline = stored is None or (x.op in (*ir.POINTWISE, "concat") and self.ready[stored.buffer][1])
            # Other columns of a value may be computed where they are needed, but no column twice.
            if inline and x.op in ir.POINTWISE and any(arg.op in (*ir.POINTWISE, "concat") for arg in x.args):
                inline = all(stop <= start or start + width <= first for first, stop in self.inlined[x])
                self.inlined[x].append((start, start + width))
            self.expressions[key] = (self._inline if inline else self._fetch)(x, start, width)
        return self.expressions[key]

    def _fetch(self, x: Node, start: int, width: int) -> Node:
        return load(width, self._place(x).shifted(start))

    def _inline(self, x: Node, start: int, width: int) -> Node:
        if x.op == "const":
            if self.constants.setdefault(repr(x.attr), len(self.constants)) == len(self.plan.constants):
                self.plan.constants.append(x.attr)
            return load(width, Place(CONSTANTS, self.constants[repr(x.attr)]), "one")
        if x.op == "detach":
            return self._expression(x.args[0], start, width)
        if x.op in ir.POINTWISE:
            return ir.node(x.op, [self._expression(arg, start, width) for arg in x.args], width)
        if x.op == "slice":
            return self._expression(x.args[0], x.attr + start, width)
        if x.op == "concat":
            for at, piece in ir.pieces(x):
                if at <= start and start + width <= at + piece.width:
                    return self._expression(piece, start - at, width)
        if x.op == "repeat":
            times = x.width // x.args[0].width
            if start // times == (start + width - 1) // times:
                return load(width, self._place(x.args[0]).shifted(start // times), "one")
        return self._fetch(x, start, width)
