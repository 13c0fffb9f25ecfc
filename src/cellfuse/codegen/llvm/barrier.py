"""A thread group's barrier: workers share a phase and wait for its end, without counting on each other.

A phase has one part for each worker, and each part two counters: of the phases for which it was claimed,
and done. A worker takes over any part that nobody starts, so a loop ends however many threads
PyTorch really gives it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from .emit import Function, Pointer, Value, Variable

FLAG_WORDS = 32  # for each worker; a counter has two cache lines to itself
_PATIENCE = 1000  # spins before taking over another worker's part
_SPINS_TO_PAUSE, _SPINS_TO_YIELD = 200, 5000


class ThreadGroup:
    def __init__(self, f: Function, flags: Pointer, group_size: Value, worker: Value, alone: Value) -> None:
        """A thread that is `alone` has been given the other workers' shares too, and waits for nobody."""
        self.f, self.flags, self.group_size, self.worker = f, flags, group_size, worker
        self.phase, self.patience = Variable(f.constant(0)), Variable(alone.select(0, _PATIENCE))

    def share(self, total: Value | int, part: Value) -> tuple[Value, Value]:
        """The range of `0..total` that falls to a part."""
        begin, end = (((part + i) * total + self.group_size - 1) // self.group_size for i in (0, 1))
        return begin, end

    @contextmanager
    def parts(self) -> Iterator[Value]:
        """Run the block for each part that this worker gets, and leave when all parts are done."""
        f, group_size = self.f, self.group_size
        before = self.phase.get()
        self.phase.set(before + 1)
        with f.loop(0, group_size) as turn:
            part = self.worker + turn
            part = (part < group_size).select(part, part - group_size)
            flags = self.flags + part * FLAG_WORDS
            claimed, done = flags.access(), (flags + FLAG_WORDS // 2).access()
            mine = Variable(group_size.equals(1))
            with f.when(group_size > 1):
                self._await_or_claim(
                    claimed, done, before, turn.equals(0).select(0, self.patience.get()), mine
                )
                with f.when(turn > 0):  # having once taken over from a worker, do not wait long for it again
                    self.patience.set(mine.get().select(2, _PATIENCE))
            with f.when(mine.get()):
                yield part
                with f.when(group_size > 1):
                    f.write(f"store atomic {before + 1}, {done} release, align 8")

    def _await_or_claim(
        self, claimed: Value, done: Value, before: Value, patience: Value, mine: Variable
    ) -> None:
        f = self.f
        spins = Variable(f.constant(0))

        def unfinished() -> Value:
            phases_done = f.value("i64", 0, f"load atomic i64, {done} acquire, align 8")
            return (phases_done <= before) & mine.get().equals(0)

        with f.repeat(unfinished):
            with f.when(spins.get().equals(patience)):
                swap = f.value("{i64, i1}", 0, f"cmpxchg {claimed}, {before}, {before + 1} acquire monotonic")
                mine.set(f.value("i1", 0, f"extractvalue {swap}, 1"))
            spins.set(spins.get() + 1)
            if f.module.target.is_x86:
                with f.when(spins.get() > _SPINS_TO_PAUSE):
                    f.call("llvm.x86.sse2.pause")
            if "windows" not in f.module.target.triple:
                # The worker at work may have lost its core to this one.
                with f.when(spins.get() > _SPINS_TO_YIELD):
                    f.call("sched_yield", like=f.constant(0, "i32"))
