"""The machine code of a log-softmax over a matmul's result, at one column of each row.

The logits exist only a piece at a time, in the cache of the core that computed them.
"""

import math
from collections.abc import Iterator

from .emit import Function, Module, Pointer, Value, Variable
from .exponentials import exp_below_zero, fma, log, polynomial
from .library import Sizes
from .target import Target
from .task import Task, define_task
from .tiles import Tiling

_LOWEST = -3e38  # stands in for a maximum of -∞, which could not be subtracted
_EXP2 = [1, 0.693124193, 0.240240986, 0.0559064285, 0.00958285343]  # 2^f for |f| ≤ ½, within 3e-6
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer in the lowest bits, as a biased exponent


def log_softmax(target: Target, tiling: Tiling) -> Module:
    """The task `pieces` fills `parts`, from which `combine` makes the results. `pick` gives single logits.

    `parts` has a row of the picked logits. Then each piece has one of its maxima and one of its sums.
    """
    module = Module(target)
    with define_task(module, "pieces") as task:
        _pieces(task, tiling)
    with define_task(module, "combine") as task:
        _combine(task, tiling)
    with define_task(module, "pick") as task:
        _pick(task, tiling)
    return module


def _pieces(task: Task, tiling: Tiling) -> None:
    """Threads claim pieces, `height` by `width`, down the columns. The first argument counts them."""
    f, element, lanes = task.f, tiling.element, 2 * tiling.lanes
    height, width, rows, inner, columns, a_row, panel_size, matmul = map(task.integer, range(1, 9))
    a, b, bias, parts, space = (task.pointer(i, element) for i in range(9, 14))
    picks, own_size = task.pointer(14, "i64"), tiling.scratch + height * width
    scratch = (space + task.begin * own_size).within(own_size)
    logits, down, piece = scratch + tiling.scratch, (rows + height - 1) // height, Variable(f.constant(0))

    def claim() -> Value:
        piece.set(f.value("i64", 0, f"atomicrmw add {task.slot(0).access()}, i64 1 monotonic"))
        return piece.get() // down * width < columns

    with f.repeat(claim):
        number, top = piece.get() // down, piece.get() % down * height
        left = number * width
        sizes = Sizes(
            (rows - top).at_most(height),
            inner,
            (columns - left).at_most(width),
            a_row,
            1,
            0,
            0,
            panel_size,
            0,
            width,
        )
        pointers = a + top * a_row, b + left // tiling.panel * panel_size, bias + left, logits, scratch
        f.invoke(matmul, pointers, *sizes)
        with f.loop(0, sizes.rows) as i:
            row, place = logits + i * width, (picks + top + i).load() - left
            with f.when((place >= 0) & (place < sizes.columns)):
                (parts + top + i).store((row + place).load())
            tops = Variable(f.constant(_LOWEST, element, 2 * lanes))
            for x in _vectors(f, row, sizes.columns, 2 * lanes):
                tops.set(tops.get().at_least(x))  # a NaN is passed over here, but not in the sum
            largest, totals = _folded(tops.get(), Value.at_least), Variable(f.constant(0, element, lanes))
            for x in _vectors(f, row, sizes.columns, lanes):
                totals.set(
                    _plus_exp(totals.get(), x - largest.splat(lanes), roughly=tiling.rounding is not None)
                )
            for at, value in enumerate((largest, _folded(totals.get(), Value.__add__)), 1):
                (parts + (2 * number + at) * rows + top + i).store(value)


def _plus_exp(total: Value, x: Value, roughly: bool) -> Value:
    """For x ≤ 0. Rounded operands leave errors in the logits that are a thousand times those of `roughly`."""
    if not roughly:
        return total + exp_below_zero(x)
    x = x.at_least(-88)
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    scale = (rounded.cast("bitcast", "i32") << 23).cast("bitcast", "float")
    return fma(polynomial(fma(x, 1 / math.log(2), _ROUNDER - rounded), _EXP2), scale, total)


def _vectors(f: Function, row: Pointer, count: Value, lanes: int) -> Iterator[Value]:
    """The last is filled up with -∞."""
    whole = count & -lanes
    with f.loop(0, whole, lanes) as j:
        yield (row + j).load(lanes)
    with f.when(whole < count):
        mask = f.first_lanes(count - whole, lanes)
        yield mask.select((row + whole).load(lanes, mask), -math.inf)


def _folded(value: Value, combine) -> Value:  # type: ignore[no-untyped-def]
    while (half := value.lanes // 2) > 0:
        value = combine(*(value.shuffle(value, range(at, at + half)) for at in (0, half)))
    return value.lane(0)


def _combine(task: Task, tiling: Tiling) -> None:
    f, lanes, rows, count = task.f, tiling.lanes, task.integer(0), task.integer(1)
    parts, out = (task.pointer(i, tiling.element) for i in (2, 3))
    with f.loop(0, rows, lanes) as top:
        mask = f.first_lanes(rows - top, lanes)
        largest, total = (Variable(f.constant(start, tiling.element, lanes)) for start in (_LOWEST, 0))

        def part(number: Value | int) -> Value:
            return (parts + rows * number + top).load(lanes, mask)

        with f.loop(0, count) as n:
            largest.set(largest.get().at_least(part(2 * n + 1)))
        with f.loop(0, count) as n:
            total.set(total.get() + exp_below_zero(part(2 * n + 1) - largest.get()) * part(2 * n + 2))
        (out + top).store(part(0) - largest.get() - log(total.get()), mask)


def _pick(task: Task, tiling: Tiling) -> None:
    """So many logits `each` of a row. One comes from the whole panel that holds it."""
    f, (count, each, inner, columns, panel_size, matmul) = task.f, map(task.integer, range(6))
    a, b, bias, out, scratch = (task.pointer(i, tiling.element) for i in range(6, 11))
    picks, logits = task.pointer(11, "i64"), scratch + tiling.scratch
    with f.loop(0, count) as i:
        pick = (picks + i).load().at_least(0).at_most(columns - 1)
        left = pick - pick % tiling.panel
        pointers = a + i // each * inner, b + pick // tiling.panel * panel_size, bias + left, logits, scratch
        width = (columns - left).at_most(tiling.panel)
        f.invoke(matmul, pointers, *Sizes(1, inner, width, inner, 1, 0, 0, panel_size, 0, tiling.panel))
        (out + i).store((logits + (pick - left)).load())
