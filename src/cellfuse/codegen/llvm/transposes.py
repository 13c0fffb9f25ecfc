"""The machine code that turns rows in memory into *columns*, vectors with a row in each lane, and back."""

from collections.abc import Callable, Sequence
from functools import cache

from .emit import Function, Module, Pointer, Value, Variable


def transposed(vectors: Sequence[Value], rows: int) -> list[Value]:
    """A matrix of so many rows lies in `vectors`. Its rows or its columns number a power of two.

    Of n numbers, a perfect shuffle moves the one at i to 2i mod (n - 1), and a transposition to rows · i.
    """
    count, lanes, vectors = len(vectors), vectors[0].lanes, list(vectors)
    columns, half = count * lanes // rows, lanes // 2
    if rows.bit_count() == 1 and (rows <= columns or columns.bit_count() > 1):
        for _ in range(rows.bit_length() - 1):
            pairs = [(divmod(i, 2), divmod(i + count, 2)) for i in range(count)]  # of half vectors
            vectors = [
                vectors[a].shuffle(
                    vectors[b], [n + k for k in range(half) for n in (i * half, lanes + j * half)]
                )
                for (a, i), (b, j) in pairs
            ]
        return vectors
    for _ in range(columns.bit_length() - 1):  # the inverse shuffle
        pairs = [(divmod(2 * i, count), divmod(2 * i + 1, count)) for i in range(count)]
        vectors = [
            vectors[a].shuffle(vectors[b], [*range(i, lanes, 2), *range(lanes + j, 2 * lanes, 2)])
            for (i, a), (j, b) in pairs
        ]
    return vectors


class Transposer:
    """It adds a function to the module for each width and direction. `inward` is from rows to columns.

    Lanes without a row get zeros or another row's numbers. Each access prefetches `ahead` elements on.
    """

    def __init__(self, module: Module, element: str, lanes: int) -> None:
        self.module, self.element, self.lanes = module, element, lanes
        self.squares, self.steps = cache(self._squares), cache(self._steps)

    def _squares(self, inward: bool) -> str:
        """Moves `count` columns of `rows` rows. Inward, it fills up to the next multiple of the lanes."""
        f, lanes = self.module.function(f"squares_{inward}", self.element, 2, 4), self.lanes
        (memory, columns), (rows, pitch, count, ahead) = f.pointers, f.integers
        starts = [memory + (rows - 1).at_most(row) * pitch for row in range(lanes)]
        with f.loop(0, count, lanes) as at:
            places = [(start + at, count - at) for start in starts]
            self._move(f, inward, places, count - at >= lanes, columns + at * lanes, ahead)
        return f.name

    def _steps(self, inward: bool, width: int) -> str:
        """Moves `rows` neighbouring rows at each of some steps, whose first rows are listed in `firsts`."""
        f, lanes = self.module.function(f"steps_{inward}_{width}", self.element, 3, 3), self.lanes
        (memory, columns, firsts), (rows, steps, ahead) = f.pointers, f.integers
        with f.loop(0, steps) as step:
            start, own = memory + (firsts.to("i64") + step).load() * width, columns + step * (width * lanes)
            if width < lanes:
                places = [(start + i * lanes, rows * width - i * lanes) for i in range(width)]
                self._move(f, inward, places, rows.equals(lanes), own, ahead)
            else:
                f.invoke(self.squares(inward), (start, own), rows, width, width, ahead)
        return f.name

    def _move(
        self,
        f: Function,
        inward: bool,
        places: list[tuple[Pointer, Value]],
        whole: Value,
        columns: Pointer,
        ahead: Value,
    ) -> None:
        """Between as many columns as there are `places`: each the start of a vector, and the room there."""
        lanes, count = self.lanes, len(places)

        def for_each(access: Callable[[int, Pointer, Value | None], None]) -> None:
            def run(masked: bool) -> None:
                for i, (place, room) in reversed(list(enumerate(places))):  # a true row is stored last
                    access(i, place, f.first_lanes(room, lanes) if masked else None)

            if self.module.target.has("avx512f"):  # where masks cost nothing
                return run(masked=True)
            for masked in (False, True):
                with f.when(whole.equals(int(not masked))):
                    run(masked)

        for place, _ in places:
            (place + ahead).prefetch(locality=2)
        if inward:
            loaded = [Variable(f.constant(0, self.element, lanes)) for _ in places]
            for_each(lambda i, place, mask: loaded[i].set(place.load(lanes, mask)))
            for i, column in enumerate(transposed([vector.get() for vector in loaded], lanes)):
                (columns + i * lanes).store(column)
        else:
            vectors = transposed([(columns + i * lanes).load(lanes) for i in range(count)], count)
            for_each(lambda i, place, mask: place.store(vectors[i], mask))
