"""The machine code of a whole time loop, vectorised across the batch: each lane takes one sequence.

A *block* of sequences, one vector's worth, goes through all steps before the next. Its streams are
transposed a few steps at a time, so that the steps themselves read and write whole vectors in the cache.
"""

from itertools import accumulate

from ...passes.plan import Buffer, Phase, Place, Plan
from ...passes.plan_bounds import check_bounds
from ...passes.unrolling import unroll
from .columnwise import ColumnwiseWriter
from .emit import Pointer, Value, Variable
from .recomputation import without_recomputation
from .render import LoopTask
from .target import Target
from .task import Task
from .transposes import Transposer

_STREAM_COLUMNS = 384  # that are transposed at a time; they should stay in the first-level cache
_MOST_STEPS = 64
_MOST_REGISTERS = 24  # columns of states that are not kept in memory


class AcrossRenderer(LoopTask):
    """For a plan without matmuls. Each thread group is one worker."""

    def __init__(self, plan: Plan, target: Target, element: str, lanes: int) -> None:
        self.element, self.lanes, self.indices = element, lanes, plan.indices
        self.fused_loops = unroll(
            plan, [x for phase in without_recomputation(plan) for x in phase.fused_loops]
        )
        check_bounds(plan, [Phase((), tuple(self.fused_loops))])
        self.written = {store.place.buffer for fused in self.fused_loops for store in fused.stores}
        self.streams, self.rows = ([b for b in plan.arguments if b.kind == k] for k in ("stream", "row"))
        fitting = _STREAM_COLUMNS // max(sum(buffer.width for buffer in self.streams), 1)
        self.span = min(1 << max(fitting.bit_length() - 1, 1), _MOST_STEPS)

        self.sizes = {b: b.width * lanes for b in plan.scratch if b in self.written}
        self.sizes |= {b: (b.width + lanes) * lanes for b in self.rows}  # with room for a whole last square
        self.sizes |= {b: (b.width * self.span + lanes) * lanes for b in self.streams}
        *offsets, self.private_size = accumulate(self.sizes.values(), initial=2 * _MOST_STEPS)
        self.offsets, self.scratch_width = dict(zip(self.sizes, offsets, strict=True)), 0
        super().__init__(plan, target, element)

    def _work(self, task: Task, chunks: int) -> None:
        f, self.transposer = self.f, Transposer(self.module, self.element, self.lanes)
        with f.loop(task.begin, task.end) as worker:
            self.private = (self.pointers["private"] + worker * self.private_size).within(self.private_size)
            first, bound, begin, end = (task.integer(worker * 4 + chunks + i) for i in range(4))
            with f.loop(first, bound, self.lanes) as top:
                done = Variable(begin)
                with f.repeat(lambda: done.get() < end):
                    # The steps over which the same sequences of this block are running.
                    start, rows = done.get(), self._running(done.get(), top, bound)
                    done.set(self.pointers["table"].address.equals(0).select(end, start + 1))
                    with f.repeat(
                        lambda: (
                            (done.get() < end)
                            & self._running(done.get().at_most(end - 1), top, bound).equals(rows)
                        )
                    ):
                        done.set(done.get() + 1)
                    with f.when(rows > 0):
                        self._steps(top, rows, start, done.get())

    def _running(self, n: Value, top: Value, bound: Value) -> Value:
        _, last = self._rows_at(self._time(n), bound)
        return (last - top).at_least(0).at_most(self.lanes)

    def _steps(self, top: Value, rows: Value, begin: Value, end: Value) -> None:
        f, forward = self.f, self.fields["reverse"].equals(0)
        self._move_rows(self.rows, True, top, rows)
        registers = {place: Variable(self._address(place).load(self.lanes)) for place in self._held()}
        with f.loop(begin, end, self.span) as n:
            count = (end - n).at_most(self.span)
            earliest = self._time(forward.select(n, n + count - 1))
            self._move_streams(True, top, rows, earliest, count)
            with f.loop(0, count) as i:
                self.step = forward.select(i, count - 1 - i)
                writer = ColumnwiseWriter(f, self.element, self.lanes, self._address, registers, self.indices)
                for fused in self.fused_loops:
                    writer.write(fused)
            self._move_streams(False, top, rows, earliest, count)
        for place, register in registers.items():
            self._address(place).store(register.get())
        self._move_rows([buffer for buffer in self.rows if buffer in self.written], False, top, rows)

    def _held(self) -> list[Place]:
        """The columns of states that stay in registers from step to step."""
        rolled = {buffer for fused in self.fused_loops if not fused.is_straight for buffer in fused.buffers()}
        states = [buffer for buffer in self.rows if buffer in self.written and buffer not in rolled]
        return [Place(buffer, i) for buffer in states for i in range(buffer.width)][:_MOST_REGISTERS]

    def _columns(self, buffer: Buffer) -> Pointer:
        return (self.private + self.offsets[buffer]).within(self.sizes[buffer])

    def _address(self, place: Place) -> Pointer:
        buffer, offset = place
        if buffer.kind in ("constants", "indices"):
            return self.pointers[buffer.kind] + offset
        if buffer.kind == "shared":
            return self.arguments[buffer.number] + offset
        column = self.step * buffer.width + offset if buffer.kind == "stream" else offset
        return self._columns(buffer) + column * self.lanes

    def _move_rows(self, buffers: list[Buffer], inward: bool, top: Value, rows: Value) -> None:
        for buffer in buffers:
            pointers = (self.arguments[buffer.number] + top * buffer.width, self._columns(buffer))
            self.f.invoke(self.transposer.squares(inward), pointers, rows, buffer.width, buffer.width, 0)

    def _move_streams(self, inward: bool, top: Value, rows: Value, earliest: Value, count: Value) -> None:
        f, pitch, stride = self.f, self.fields["pitch"], self.fields["stride"]
        buffers = [buffer for buffer in self.streams if (buffer in self.written) != inward]
        ahead = self.fields["reverse"].equals(0).select(pitch, 0 - pitch) * self.span
        steps_adjoin = pitch.equals(1) & self.pointers["table"].address.equals(0)
        with f.when(steps_adjoin):
            for b in buffers:
                pointers = (self.arguments[b.number] + (earliest + top * stride) * b.width, self._columns(b))
                sizes = (rows, stride * b.width, count * b.width, ahead * b.width)
                f.invoke(self.transposer.squares(inward), pointers, *sizes)
        with f.when(steps_adjoin.equals(0)):
            firsts = self.private.to("i64").within(_MOST_STEPS)
            with f.loop(0, count) as i:
                (firsts + i).store(self._rows_at(earliest + i, top)[0] + top)
            for b in buffers:
                places = (self.arguments[b.number], self._columns(b), firsts)
                f.invoke(self.transposer.steps(inward, b.width), places, rows, count, ahead * b.width)
