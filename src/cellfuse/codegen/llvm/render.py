"""The machine code of a whole time loop."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, count

from ...passes.plan import Buffer, FusedLoop, Matmul, Place, Plan, lasting_buffers
from ...passes.plan_bounds import check_bounds
from .barrier import FLAG_WORDS, ThreadGroup
from .chains import Chain, chained
from .elementwise import ElementwiseWriter
from .emit import Module, Pointer, Value, Variable
from .library import Sizes
from .recomputation import without_recomputation
from .target import Target, core_cache_bytes
from .task import Task, define_task
from .tiles import Tiling

# The task's first arguments. The plan's arguments and its weights follow, and then each thread group's
# chunk: the bounds of its rows, and those of its steps in the order in which they run.
INTEGERS = ("steps", "reverse", "pitch", "stride", "group_size", "matmul")
POINTERS = ("table", "flags", "private", "scratch", "constants", "indices")
# Elements before each thread group's scratch. The processor's prefetchers run many rows past the last one.
GROUP_GAP = (1 << 15) + 1040
_TO_INTEGERS = ("table", "flags", "indices")
_ROWS_TOGETHER = 4  # enough to overlap one row's latencies with the next row's work
_TURNING_ROWS = 12  # so few wait for the weights, which are then read to and fro
_TURNING_WORDS = core_cache_bytes() // 8  # of those weights, that are taken together: half of that cache
_TURN = 16  # elements at the end of a worker's memory, where it notes the direction for its next launch
_GROUPS_AS_ROWS = 12  # from here on, the groups that share a weight fill tiles without the batch's other rows


class LoopTask:
    """Each row of the batch needs `scratch_width` elements, and each worker `private_size` of its own."""

    scratch_width: int
    private_size: int

    def __init__(self, plan: Plan, target: Target, element: str) -> None:
        self.module = Module(target)
        with define_task(self.module, "loop") as task:
            self.f, position = task.f, count()
            self.fields = {name: task.integer(next(position)) for name in INTEGERS}
            self.pointers = {
                name: task.pointer(next(position), "i64" if name in _TO_INTEGERS else element)
                for name in POINTERS
            }
            self.arguments = [task.pointer(next(position), element) for _ in plan.arguments]
            self.weights = {matmul: task.pointer(next(position), element) for matmul in plan.matmuls}
            self._work(task, chunks=next(position))

    def _work(self, task: Task, chunks: int) -> None:
        raise NotImplementedError

    def _time(self, n: Value) -> Value:
        """Of the step that runs after `n` others."""
        return self.fields["reverse"].equals(0).select(n, self.fields["steps"] - 1 - n)

    def _rows_at(self, t: Value, bound: Value) -> tuple[Value, Value]:
        """A step's first row in the streams, and how many of the first `bound` sequences take that step."""
        table = self.pointers["table"]
        start, last = Variable(t * self.fields["pitch"]), Variable(bound)
        with self.f.when(table.address.differs(0)):
            start.set((table + t * 2).load())
            last.set((table + t * 2 + 1).load().at_most(bound))
        return start.get(), last.get()


class Renderer(LoopTask):
    """Vectors run along a row."""

    def __init__(self, plan: Plan, target: Target, tiling: Tiling) -> None:
        self.tiling, self.indices = tiling, plan.indices
        self.phases = phases = without_recomputation(plan)
        check_bounds(plan, phases)
        lasting = lasting_buffers(phases)
        # States move in beside the scratch, where rows are aligned and no two threads share a cache line.
        written = {store.place.buffer for phase in phases for x in phase.fused_loops for store in x.stores}
        self.states = [buffer for buffer in plan.arguments if buffer.kind == "row" and buffer in written]
        self.offsets, self.scratch_width = _side_by_side(
            self.states + [b for b in plan.scratch if b in lasting]
        )
        self.private_offsets, self.private_width = _side_by_side(
            [b for b in plan.scratch if b not in lasting]
        )
        self.private_size = tiling.scratch + _ROWS_TOGETHER * self.private_width + _TURN
        super().__init__(plan, target, tiling.element)

    def _work(self, task: Task, chunks: int) -> None:
        f, fields = self.f, self.fields
        group_size, pitch = fields["group_size"], fields["steps"].equals(1).select(0, fields["pitch"])
        self.ahead = fields["reverse"].equals(0).select(pitch, 0 - pitch)
        with f.loop(task.begin, task.end) as worker:
            number, flag_words = worker // group_size, group_size * FLAG_WORDS
            flags = (self.pointers["flags"] + number * flag_words).within(flag_words)
            alone = (task.begin <= number * group_size) & ((number + 1) * group_size <= task.end)
            self.thread_group = ThreadGroup(f, flags, group_size, worker % group_size, alone)
            self.private = (self.pointers["private"] + worker * self.private_size).within(self.private_size)
            first, bound, begin, end = (task.integer(number * 4 + chunks + i) for i in range(4))
            self.scratch = self.pointers["scratch"] + (number + 1) * GROUP_GAP
            self._move_states(first, bound, inward=True)
            turn = (self.private + (self.private_size - _TURN)).to("i32")  # whatever it holds is safe
            with f.loop(begin, end) as n:
                self.start, last = self._rows_at(self._time(n), bound)
                turn.store(steps := turn.load() + 1)
                self.odd = (steps & 1).equals(1)
                with f.when(last > first):
                    self._step(first, last - first)
            self._move_states(first, bound, inward=False)

    def _move_states(self, first: Value, bound: Value, inward: bool) -> None:
        f, lanes = self.f, self.tiling.lanes
        if not self.states:
            return
        with self.thread_group.parts() as part:
            begin, end = self.thread_group.share(bound - first, part)
            with f.loop(first + begin, first + end) as row:
                for buffer in self.states:
                    places = self.arguments[buffer.number] + row * buffer.width, self._row(buffer, row)
                    source, target = places if inward else places[::-1]
                    whole, rest = buffer.width // lanes * lanes, buffer.width % lanes
                    with f.loop(0, whole, lanes) as column:
                        (target + column).store((source + column).load(lanes))
                    if rest:
                        (target + whole).store_first(
                            (source + whole).load(lanes, f.first_lanes(rest, lanes)), rest
                        )

    def _step(self, first: Value, rows: Value) -> None:
        for chains, fused_loops in chained(self.phases):
            if chains:
                with self.thread_group.parts() as part:
                    for chain in chains:
                        self._matmuls(chain, first, rows, part)
            if fused_loops:
                with self.thread_group.parts() as part:
                    begin, end = self.thread_group.share(rows, part)
                    self._fused_loops(fused_loops, first + begin, first + end)

    def _row(self, buffer: Buffer, row: Value) -> Pointer:
        """A pointer to the start of a buffer's row, from which a matmul goes on to other rows."""
        if buffer in self.private_offsets:
            start = self.private + self.tiling.scratch + self.private_offsets[buffer]
            start += row % _ROWS_TOGETHER * self.private_width
        elif buffer in self.offsets:
            start = self.scratch + self.offsets[buffer]
        else:
            start = self.arguments[buffer.number]
        if buffer.kind == "stream":
            start += self.start * buffer.width
        return start + row * self._pitch(buffer)

    def _address(self, place: Place, row: Value) -> Pointer:
        """For a fused loop, which stays within one row."""
        buffer = place.buffer
        if buffer.kind in ("constants", "indices"):
            return self.pointers[buffer.kind] + place.offset
        return self._row(buffer, row).within(buffer.width) + place.offset

    def _pitch(self, buffer: Buffer) -> Value | int:
        if buffer.kind == "stream":
            return self.fields["stride"] * buffer.width
        if buffer in self.offsets:
            return self.scratch_width
        return buffer.width if buffer.kind == "row" else 0

    def _fused_loops(self, fused_loops: tuple[FusedLoop, ...], first: Value, last: Value) -> None:
        f = self.f
        with f.loop(first, last, _ROWS_TOGETHER) as top:
            for fused in fused_loops:
                with f.loop(top, (top + _ROWS_TOGETHER).at_most(last)) as row:
                    address = partial(self._address, row=row)
                    ElementwiseWriter(f, address, self.ahead, self.indices, self.tiling).write(fused)

    def _matmuls(self, chain: Chain, first: Value, rows: Value, part: Value) -> None:
        f, panel, matmul, weight = self.f, self.tiling.panel, chain[0], chain[0].weight
        if weight.shared and weight.groups >= _GROUPS_AS_ROWS:
            begin, end = self.thread_group.share(weight.groups, part)
            pitches = (matmul.inner, matmul.columns, matmul.columns)
            with f.loop(first, first + rows) as row:
                self._multiply(matmul, row, begin, end - begin, pitches, f.constant(0), matmul.columns)
            return
        panels = -(-matmul.columns // panel)
        # Equal shares of the columns, rounded to whole panels.
        bounds = self.thread_group.share(matmul.columns * weight.groups, part)
        start, stop = (
            n // matmul.columns * panels + (n % matmul.columns + panel // 2) // panel for n in bounds
        )
        with f.loop(start // panels, (stop + panels - 1) // panels) as group:
            begin, end = (start - group * panels).at_least(0), stop - group * panels
            count = end.at_most(panels) - begin
            # Every other step takes the columns backwards, and so starts with those that are still cached.
            size = max(_TURNING_WORDS // sum(self.tiling.panel_size(m.inner) for m in chain), 1)
            piece = (rows <= _TURNING_ROWS).select(size, panels)
            pieces = (count.at_least(0) + piece - 1) // piece
            with f.loop(0, pieces) as i:
                at = begin + self.odd.select(pieces - 1 - i, i) * piece
                columns = ((at + piece).at_most(end) * panel).at_most(matmul.columns) - at * panel
                for m in chain:
                    row_pitches = [self._pitch(p.buffer) for p in (m.row, m.addend or m.result, m.result)]
                    self._multiply(m, first, group, rows, row_pitches, at, columns)

    def _multiply(
        self,
        matmul: Matmul,
        row: Value,
        group: Value,
        rows: Value,
        pitches: Sequence[Value | int],
        panel: Value,
        columns: Value | int,
    ) -> None:
        """From that row, group and panel on. `pitches` are those of the operand, addend and result."""
        tiling, (a_row, addend_pitch, c_pitch) = self.tiling, pitches
        size, column = tiling.panel_size(matmul.inner), group * matmul.columns + panel * tiling.panel
        before = panel if matmul.weight.shared else group * -(-matmul.columns // tiling.panel) + panel

        def at(place: Place) -> Pointer:
            return self._row(place.buffer, row) + place.offset

        pointers = (
            at(matmul.row) + group * matmul.inner,
            self.weights[matmul] + before * size,
            at(matmul.addend) + column if matmul.addend else self.f.null(tiling.element),
            at(matmul.result) + column,
            self.private,
        )
        sizes = Sizes(rows, matmul.inner, columns, a_row, 1, 0, 0, size, addend_pitch, c_pitch)
        self.f.invoke(self.fields["matmul"], pointers, *sizes)


def _side_by_side(buffers: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Offsets, and a total of an odd number of cache lines, so that rows fall in different cache sets."""
    *offsets, total = accumulate((-(-buffer.width // 16) * 16 for buffer in buffers), initial=0)
    return dict(zip(buffers, offsets, strict=True)), total | 16
