"""From a loop to its plan: a place in memory for each value, and the earliest time for each store."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from .. import ir
from ..ir import Node, Step
from .partition import Loop
from .plan import CONSTANTS, Buffer, FusedLoop, Kind, Matmul, Phase, Place, Plan, Store, Taken, load, stretch
from .plan_bounds import check_bounds

_INPUT_KINDS: dict[str, Kind] = {"fixed": "row", "vector": "shared"}
_COLUMNWISE = {*ir.POINTWISE, "concat"}
_MOST_PIECES = 32  # of a concatenation, for its readers to be cut alike
_SHORTEST_STRETCH = 8  # of an index that a fused loop reads through; a shorter one would narrow its vectors
_DEEPEST = 128  # operations in a row in one expression. Longer chains go through memory, so code stays linear
Time = tuple[int, int]  # a phase, and a round of fused loops within it; round 0 is the phase's matmuls
T = TypeVar("T")
Work = Generator[Any, Any, T]  # a function that calls another such by yielding it; see `_run`


def lay_out(loop: Loop, through_indices: bool = False, across: bool = False) -> Plan:
    """With `through_indices`, fused loops read broadcasts from their sources, not from a wide copy.

    `across` says that vectors will run across the batch, so that no index is too irregular for that.
    """
    plan = _Planner(loop, through_indices, 1 if across else _SHORTEST_STRETCH).plan
    check_bounds(plan, plan.phases)
    return plan


def _run(work: Work[T]) -> T:
    """Follow calls on a stack of our own, since a step may be far longer than Python's stack is deep."""
    stack, result = [work], None
    while True:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as returned:
            stack.pop()
            result = returned.value
            if not stack:
                return returned.value


def _each(calls: Iterable[Work[T]]) -> Work[list[T]]:
    results = []
    for call in calls:
        results.append((yield call))
    return results


def _stretches(x: Node) -> list[tuple[int, int]]:
    """Cuts of `x`, as (start, width), that let it share the fused loops of a concatenation that it reads."""
    if x.op == "concat":
        sources = [x]
    elif x.op in ir.POINTWISE:
        sources = [arg for arg in x.args if arg.op == "concat" and len(arg.args) <= _MOST_PIECES]
    else:
        sources = []
    cuts = {at for source in sources for at, _ in ir.pieces(source)}
    return [(start, stop - start) for start, stop in pairwise(sorted({0, *cuts, x.width}))]


class _Planner:
    def __init__(self, loop: Loop, through_indices: bool, shortest_stretch: int) -> None:
        self.plan, self.through_indices, self.shortest_stretch = Plan(), through_indices, shortest_stretch
        step = loop.step
        self.home = {x: self._argument("row", x) for x in step.states}
        self.home |= {x: self._argument(_INPUT_KINDS.get(x.op, "stream"), x) for x in loop.inputs}
        self.streams = {x: self._argument("stream", x) for x in step.outputs}
        self.ready: dict[Buffer, Time] = defaultdict(lambda: (0, 0))  # when a buffer has been written
        self.expressions: dict[tuple[Node, int, int], Node] = {}
        self.inlined: dict[Node, list[tuple[int, int]]] = defaultdict(list)
        self.constants: dict[str, int] = {}
        self.stores: dict[Time, dict[tuple[int, int], list[Store]]] = defaultdict(lambda: defaultdict(list))
        self.matmuls: dict[int, list[Matmul]] = defaultdict(list)
        self.measures: dict[Node, tuple[Time, int]] = {}
        self.pieces = cache(ir.pieces)

        # A state that only its own update reads, such as a running total, can change in place.
        uses = Counter([*step.updates, *step.outputs, *(arg for x in step.nodes() for arg in x.args)])
        pairs = step.update_of().items() if through_indices else ()
        self.totals = {
            new: x for x, new in pairs if new.op == "add" and x in new.args and uses[x] == uses[new] == 1
        }

        for x in step.outputs:
            _run(self._place(x))
        self._advance_states(step)
        fused_loops: dict[int, list[FusedLoop]] = defaultdict(list)
        for (phase, _), shapes in sorted(self.stores.items()):
            fused_loops[phase] += [FusedLoop(*shape, tuple(stores)) for shape, stores in shapes.items()]
        for phase in sorted({*self.matmuls, *fused_loops}):
            self.plan.phases.append(Phase(tuple(self.matmuls[phase]), tuple(fused_loops[phase])))

    def _advance_states(self, step: Step) -> None:
        """States change last, from copies, because any fused loop may still want their old values."""
        sources = [_run(self._place(x)) for x in step.updates]
        phase, round_ = max(self.ready.values(), default=(0, 0))
        round_ = max(round_, 1)
        copying, changing = (phase, round_), (phase, round_ + 1)
        for state in step.states:
            if state in self.streams:
                self._store(self.streams[state], [load(state.width, self.home[state])], at=copying)
        homes = {self.home[state].buffer for state in step.states}
        for state, update, source in zip(step.states, step.updates, sources, strict=True):
            if update in self.totals:
                continue
            if source.buffer in homes:
                old, source = source, self.plan.new_scratch(state.width)
                self._store(source, [load(state.width, old)], at=copying)
            values = [load(width, source.shifted(start)) for start, width in _stretches(update)]
            self._store(self.home[state], values, at=changing)

    def _argument(self, kind: Kind, x: Node) -> Place:
        self.plan.arguments.append(Buffer(kind, len(self.plan.arguments), x.width))
        return Place(self.plan.arguments[-1])

    def _place(self, x: Node) -> Work[Place]:
        """Where `x` lies in memory, after arranging for it to be put there."""
        if x in self.home:
            return self.home[x]
        if x.op == "slice" and x not in self.streams and (x.args[0] in self.home or x.args[0].op == "matmul"):
            return (yield self._place(x.args[0])).shifted(x.attr)
        place = (
            self.home[self.totals[x]]
            if x in self.totals
            else self.streams.get(x) or self.plan.new_scratch(x.width)
        )
        if x.op == "matmul":
            yield self._multiply(x, place)
        elif x.op in ir.REDUCTIONS and self._is_unmade_gather(x.args[0]):
            self._store(place, [(yield self._indexed(x.args[0].args[0], x.args[0].attr))], x.width, x.op)
        elif x.op in ir.REDUCTIONS:
            self._store(place, [(yield self._expression(x.args[0], 0, x.args[0].width))], x.width, x.op)
        elif x.op in ir.SCANS:
            scan = x.op if x.width > x.attr else None  # a run of one column is its own total
            self._store(place, [(yield self._expression(x.args[0], 0, x.width))], x.attr, scan=scan)
        elif x.op == "repeat":
            self._store(place, [load(x.width, (yield self._place(x.args[0])), "run")], x.args[0].width)
        elif x.op == "gather":
            self._store(place, [(yield self._indexed(x.args[0], x.attr))])
        elif x.op == "take":
            source, index = yield _each(map(self._place, x.args))
            loads = load(x.width, source, "one"), load(x.width, index, "run")
            taken = Taken(x.attr.size, x.attr.block, x.args[0].width // (x.attr.size * x.attr.block))
            self._store(place, [ir.node("take", loads, x.width, taken)], x.args[1].width)
        else:
            self._store(place, (yield _each(self._inline(x, start, width) for start, width in _stretches(x))))
        self.home[x] = place
        return place

    def _is_unmade_gather(self, x: Node) -> bool:
        """If an earlier stage made the gather, this loop need not have its source."""
        return self.through_indices and x.op == "gather" and x not in self.home

    def _multiply(self, x: Node, result: Place) -> Work[None]:
        """In the first phase after the matmul's operands are there."""
        row = yield self._place(x.args[0])
        addend = (yield self._place(x.args[1])) if len(x.args) > 1 else None
        phase = 1 + max(self.ready[place.buffer][0] for place in (row, addend or row))
        inner, columns = x.args[0].width // x.attr.groups, x.width // x.attr.groups
        self.matmuls[phase].append(Matmul(result, row, addend, x.attr, inner, columns))
        self.ready[result.buffer] = (phase, 0)

    def _store(
        self,
        place: Place,
        values: list[Node],
        runs: int = 1,
        reduction: str | None = None,
        scan: str | None = None,
        at: Time | None = None,
    ) -> None:
        """Write `values` side by side, as early as their loads allow."""
        for value, ((phase, round_), _) in [(value, self._measure(value)) for value in values]:
            time = at or (phase, round_ + 1)
            self.stores[time][runs, value.width // runs].append(Store(place, value, reduction, scan))
            if at is None:
                self.ready[place.buffer] = max(self.ready[place.buffer], time)
            place = place.shifted(value.width)

    def _measure(self, expression: Node) -> tuple[Time, int]:
        """When all that it loads has been written, and its longest chain of operations."""
        for x in ir.walk([expression], stop=self.measures):
            if x.op == "load":
                self.measures[x] = self.ready[x.attr.place.buffer], 0
            elif x not in self.measures:
                times, depths = zip(*(self.measures[arg] for arg in x.args), strict=True)
                self.measures[x] = max(times), max(depths) + 1
        return self.measures[expression]

    def _expression(self, x: Node, start: int, width: int) -> Work[Node]:
        """Columns `start:start + width` of `x`, as pointwise operations on loads."""
        key = (x, start, width)
        if key not in self.expressions:
            stored = self.home.get(x)
            # What a fused loop stores is still inlined into its neighbours, so that they can share the loop.
            inline = stored is None or (x.op in _COLUMNWISE and self.ready[stored.buffer][1] > 0)
            # Other columns of a value may be computed where they are needed, but no column twice.
            if inline and x.op in ir.POINTWISE and any(arg.op in _COLUMNWISE for arg in x.args):
                inline = all(stop <= start or start + width <= first for first, stop in self.inlined[x])
                self.inlined[x].append((start, start + width))
            found = yield (self._inline if inline else self._fetch)(x, start, width)
            if self._measure(found)[1] >= _DEEPEST:
                found = yield self._fetch(x, start, width)
            self.expressions[key] = found
        return self.expressions[key]

    def _constant(self, value: float) -> Place:
        if repr(value) not in self.constants:  # repr tells 0.0 from -0.0, and finds NaN again
            self.constants[repr(value)] = len(self.plan.constants)
            self.plan.constants.append(value)
        return Place(CONSTANTS, self.constants[repr(value)])

    def _fetch(self, x: Node, start: int, width: int) -> Work[Node]:
        return load(width, (yield self._place(x)).shifted(start))

    def _indexed(self, x: Node, index: Sequence[int]) -> Work[Node]:
        place, table = (yield self._place(x)), len(self.plan.indices)
        self.plan.indices.extend(index)
        return load(len(index), place, "gather", table)

    def _inline(self, x: Node, start: int, width: int) -> Work[Node]:
        if x.op == "const":
            return load(width, self._constant(x.attr), "one")
        if x.op == "iota":
            self.plan.constants += x.attr.positions(x.width)[start : start + width].tolist()
            return load(width, Place(CONSTANTS, len(self.plan.constants) - width))
        if x.op in ir.POINTWISE:
            if expansion := ir.OPS[x.op].expansion:
                return (yield self._expression(expansion(x, *x.args), start, width))
            args = yield _each(self._expression(arg, start, width) for arg in x.args)
            return ir.node(x.op, args, width)
        if x.op == "slice":
            return (yield self._expression(x.args[0], x.attr + start, width))
        if x.op == "concat":
            pieces = self.pieces(x)
            at, piece = pieces[bisect_right(pieces, start, key=lambda piece: piece[0]) - 1]
            if start + width <= at + piece.width:
                return (yield self._expression(piece, start - at, width))
        if x.op == "repeat":
            times = x.width // x.args[0].width
            if start // times == (start + width - 1) // times:
                return load(width, (yield self._place(x.args[0])).shifted(start // times), "one")
        if x.op in ("repeat", "gather") and self.through_indices:
            index = ir.index_of(x)[start : start + width]
            if stretch(np.array(index))[0] >= self.shortest_stretch:
                return (yield self._indexed(x.args[0], index))
        return (yield self._fetch(x, start, width))
