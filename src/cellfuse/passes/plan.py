"""One loop laid out in memory, as phases that any backend can turn into code.

A step alternates between two kinds of phase. In one, each batch row runs a few `FusedLoop`s along its columns
and touches no other row. In the other, `Matmul`s multiply all rows by a weight.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from .. import ir
from ..ir import Node, Weight

Kind = Literal["stream", "row", "shared", "scratch", "constants", "indices"]
Mode = Literal["each", "one", "run", "gather"]

# The reductions and scans: what each starts from, and the primitive by which it takes in a term.
ACCUMULATIONS = {
    "sum": (0.0, "add"),
    "max": (-math.inf, "maximum"),
    "cumsum": (0.0, "add"),
    "cumprod": (1.0, "mul"),
}
CHEAP = {"add", "sub", "mul", "neg", "abs", "where", "maximum", "lt", "le", "eq", "ne"}  # of the primitives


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
    """The `attr` of a fused loop's leaves. At column `j` of run `r` it reads the element at `place` plus:

    `each`: r · width + j;  `one`: 0;  `run`: r;  `gather`: the index at `table + r · width + j`.
    """

    place: Place
    mode: Mode = "each"
    table: int = 0


class Taken(NamedTuple):
    """The `attr` of a `take`, which is a store's whole value. Its loads only locate a source and the indices.

    The runs are shared evenly among the source's lines. Run `r` is a copy of the block of its line to which
    index `r` points, once that has been clamped to `0..size - 1`.
    """

    size: int
    block: int
    lines: int


class Store(NamedTuple):
    place: Place
    value: Node
    reduction: str | None = None  # if set, one number is stored for each run
    scan: str | None = None  # if set, each column gets the total of its run so far


class FusedLoop(NamedTuple):
    """One pass over `runs` × `width` columns. No store in it feeds a load in it, but one may add in place."""

    runs: int
    width: int
    stores: tuple[Store, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.runs, self.width

    @property
    def columns(self) -> int:
        return self.runs * self.width

    @property
    def is_straight(self) -> bool:
        """Whether it is only arithmetic on one column."""
        return self.columns == 1 and all(store.value.op != "take" for store in self.stores)

    def nodes(self) -> list[Node]:
        return ir.walk(store.value for store in self.stores)

    def buffers(self) -> set[Buffer]:
        loads = [x.attr for x in self.nodes() if x.op == "load"]
        return {access.place.buffer for access in (*self.stores, *loads)}

    def offsets(self, load: Load, indices: list[int]) -> list[int]:
        """From a load's place to what it reads at each column of each run."""
        if load.mode == "gather":
            return indices[load.table : load.table + self.columns]
        length = {"each": 1, "run": self.width, "one": self.columns}[load.mode]
        return [column // length for column in range(self.columns)]


class Matmul(NamedTuple):
    result: Place
    row: Place
    addend: Place | None
    weight: Weight
    inner: int  # per group, like `columns`
    columns: int


class Phase(NamedTuple):
    """The matmuls run first, then the fused loops."""

    matmuls: tuple[Matmul, ...]
    fused_loops: tuple[FusedLoop, ...]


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
    def matmuls(self) -> list[Matmul]:
        return [matmul for phase in self.phases for matmul in phase.matmuls]

    @property
    def fused_loops(self) -> list[FusedLoop]:
        return [fused for phase in self.phases for fused in phase.fused_loops]

    def new_scratch(self, width: int) -> Place:
        self.scratch.append(Buffer("scratch", len(self.scratch), width))
        return Place(self.scratch[-1])


CONSTANTS = Buffer("constants", 0, 0)
INDICES = Buffer("indices", 0, 0)


def load(width: int, place: Place, mode: Mode = "each", table: int = 0) -> Node:
    return ir.leaf("load", Load(place, mode, table), width)


def instructions(fused: FusedLoop) -> int:
    """Roughly, for the arithmetic of one column."""
    work = sum(1 if x.op in CHEAP else 4 if x.op in ("div", "sqrt") else 20 for x in fused.nodes() if x.args)
    return work + sum(bool(store.reduction or store.scan) for store in fused.stores)


def stretch(index: np.ndarray) -> tuple[int, int]:
    """`(length, stride)`: in each piece of that length along its last axis, `index` grows by 0 or 1."""
    steps = np.diff(index.reshape(-1, index.shape[-1]))
    breaks = (np.flatnonzero((steps != stride).any(0)) + 1 for stride in (0, 1))
    return max((math.gcd(index.shape[-1], *places.tolist()), stride) for stride, places in enumerate(breaks))


def lasting_buffers(phases: list[Phase]) -> set[Buffer]:
    """The buffers that outlive one phase's fused loops over a row. The others can stay close to the core."""
    uses: Counter[Buffer] = Counter()
    for matmuls, fused_loops in phases:
        uses.update(set().union(*(fused.buffers() for fused in fused_loops)))
        # What a matmul touches always lasts, since other threads may run the matmul.
        uses.update({place.buffer: 2 for p in matmuls for place in (p.result, p.row, p.addend) if place})
    return {buffer for buffer, count in uses.items() if count > 1}
