"""The machine code that copies a matmul's operands into the order in which tiles read them.

A lies by rows, and B in panels. Rounding to a narrower type happens on the way.
"""

from collections.abc import Callable

from .emit import Function, Pointer, Value
from .rounding import rounded
from .tiles import A_PITCH, Tiling
from .transposes import transposed


def emit_copy(f: Function, tiling: Tiling, as_panel: bool) -> None:
    """Copy `count` rows of A, or columns of B, of `inner` numbers each. One of the two strides is 1.

    Whole vectors are written, so the copy may be longer than asked for in both directions.
    """
    source, copy = f.pointers
    outer_stride, inner_stride, count, inner = f.integers
    lanes, words = tiling.lanes, tiling.words(inner)
    pitch = tiling.panel if as_panel else A_PITCH
    ahead = 16  # lines that are prefetched, since they are too short for the processor to do it

    def read(place: Pointer, left: Value | None) -> Value:
        return rounded(place.load(lanes, left and f.first_lanes(left, lanes)), tiling.rounding)

    def pair(low: Value, high: Value) -> Value:
        return (high.cast("bitcast", "i32") | (low.cast("bitcast", "i32") >> 16)).cast("bitcast", "float")

    def along_inner(i: Value, word: Value, whole: bool) -> Value:
        k = word * tiling.per_word
        (source + (i + ahead).at_most(count - 1) * outer_stride + k).prefetch()
        parts = [
            read(source + i * outer_stride + k + at, None if whole else inner - k - at)
            for at in (0, lanes)[: tiling.per_word]
        ]
        if not tiling.pairs:
            return parts[0]
        return pair(*(parts[0].shuffle(parts[1], range(odd, 2 * lanes, 2)) for odd in (0, 1)))

    def along_outer(word: Value, i: Value, whole: bool) -> Value:
        place, left = source + word * tiling.per_word * inner_stride + i, None if whole else count - i
        (place + ahead * inner_stride).prefetch()
        if not tiling.pairs:
            return read(place, left)
        there = word * 2 + 1 < inner
        second = read(place + there.select(inner_stride, 0), left)
        return pair(read(place, left), there.select(second, 0))

    def move(
        fetch: Callable[[Value, Value, bool], Value], lines: Value, length: Value, full: Value, turn: bool
    ) -> None:
        """`lines` of `length` words, the first `full` in whole vectors. `turn` transposes them in squares."""
        with f.loop(0, lines, lanes if turn else 1) as line:
            for start, stop, whole in ((f.constant(0), full, True), (full, length, False)):
                with f.loop(start, stop, lanes) as at:
                    if turn:
                        square = [fetch((line + n).at_most(lines - 1), at, whole) for n in range(lanes)]
                        for n, vector in enumerate(transposed(square, lanes)):
                            (copy + (at + n) * pitch + line).store(vector)
                    else:
                        (copy + line * pitch + at).store(fetch(line, at, whole))

    with f.when(inner_stride.equals(1)):
        move(along_inner, count, words, inner // (lanes * tiling.per_word) * lanes, turn=as_panel)
    with f.when(inner_stride.differs(1)):
        move(along_outer, words, count, count // lanes * lanes, turn=not as_panel)
