"""The machine code that replays a tape of launches, and the task that stands in for PyTorch's copies."""

import operator
from typing import Any

from . import timing
from .emit import Module, Pointer, Value, Variable
from .target import Target
from .task import define_task

# What `play` is given: these words, then the address of each tensor. A word of a tape is a number, and the
# place here of what is added to it.
GIVEN = ("zero", "tape", "workspace", "flush", "threads")
REPORT = ("failed", "saved")  # the workspace's first words, for `threads.report`
TIMER, CONTEXT = 4, 16  # the places of the words that follow them
OPERATIONS: dict[str, Any] = {
    "copy": lambda a, b: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}


def player(target: Target, clock: int | None) -> Module:
    """A tape holds the addresses of PyTorch's `parallel_for` and of `timed`, and the number of launches.

    Each launch is a task, its number of shares, whether threads may do them, and its context's length
    and words.
    """
    module = Module(target)
    f = module.function("play", "i64", 1, 0)
    (given,) = f.pointers
    tape, space = (Pointer((given + GIVEN.index(name)).load(), "i64") for name in ("tape", "workspace"))
    threads = (given + GIVEN.index("threads")).load()
    parallel_for, timed, launches = ((tape + i).load() for i in range(3))
    failed, saved = (space + i for i in range(len(REPORT)))
    timer, context, position = space + TIMER, space + CONTEXT, Variable(f.constant(3))
    for word in (failed, saved):
        word.store(f.constant(0))

    def share_out(*arguments: Any) -> None:
        error = f.call(parallel_for, *arguments, like=f.constant(0, "i32"))
        failed.store(failed.load() | error.cast("zext", "i64"))

    def duration(start: Pointer) -> Value:
        seconds, nanoseconds = ((start + 2 + i).load() - (start + i).load() for i in (0, 1))
        return seconds * 10**9 + nanoseconds

    def note_time(place: Pointer) -> None:
        f.call("clock_gettime", f.constant(clock or 0, "i32"), place.address, like=f.constant(0, "i32"))

    with f.loop(0, launches):
        launch = tape + position.get()
        task, shares, parallel, length = ((launch + i).load() for i in range(4))
        with f.loop(0, length) as i:
            word = launch + 4 + i * 2
            (context + i).store(word.load() + (given + (word + 1).load()).load())
        position.set(position.get() + 4 + length * 2)
        with f.when(parallel * threads < 2):
            f.call(task, 0, shares, context.address)
        with f.when(parallel * threads > 1):
            if clock is None:
                share_out(0, shares, 1, task, context.address)
            else:
                timer.store(task)
                (timer + 1).store(context.address)
                note_time(timer + timing.WORDS)
                share_out(0, shares, 1, timed, timer.address)
                note_time(timer + timing.WORDS + 2)
                saved.store(
                    saved.load()
                    + duration(timer + timing.BEFORE) * threads.at_most(shares)
                    - duration(timer + timing.WORDS)
                )
    return module


def strided(target: Target, name: str, element: str, result: str) -> Module:
    """The task `strided`: one of `OPERATIONS` on three axes, and a cast. Its shares are the last axis's rows.

    It takes the two last sizes, then the address and three strides of the result and of each operand.
    """
    module, lanes = Module(target), target.vector_bytes // 4

    def operation(a: Value, b: Value) -> Value:
        return _converted(OPERATIONS[name](a, b), result)

    with define_task(module, "strided") as task:
        f, height, width = task.f, task.integer(0), task.integer(1)
        starts = [task.pointer(2 + 4 * i, kind) for i, kind in enumerate((result, element, element))]
        strides = [[task.integer(3 + 4 * i + axis) for axis in range(3)] for i in range(3)]
        steps = [last for *_, last in strides]
        dense = steps[0].equals(1) & steps[1].equals(1) & steps[2].equals(1)
        whole = dense.select(width & -lanes, 0)
        with f.loop(task.begin, task.end) as row:
            out, a, b = (
                start + row // height * first + row % height * second
                for start, (first, second, _) in zip(starts, strides, strict=True)
            )
            with f.loop(0, whole, lanes) as j:
                (out + j).store(operation((a + j).load(lanes), (b + j).load(lanes)))
            with f.loop(whole, width) as j:
                (out + j * steps[0]).store(operation((a + j * steps[1]).load(), (b + j * steps[2]).load()))
    return module


def _converted(x: Value, element: str) -> Value:
    if x.element == element:
        return x
    if x.element == "i64":
        return x.cast("sitofp", element)
    if element == "i64":  # which holds integers that a kernel has computed
        return x.cast("fptosi", element)
    return x.cast("fpext" if element == "double" else "fptrunc", element)


def clearing(target: Target) -> Module:
    """The task `clear` takes an address and a number of bytes."""
    module = Module(target)
    with define_task(module, "clear") as task:
        task.f.call("memset", task.integer(0), task.f.constant(0, "i32"), task.integer(1))
    return module
