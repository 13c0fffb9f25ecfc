"""The innermost loop of a matmul, and the sizes that follow from it.

A *tile* of six rows by one *panel*, a few vectors wide, sums in registers. With AVX-512's bfloat16
instruction a *word* holds two numbers; otherwise it is one.
"""

from typing import NamedTuple

from .emit import Function, Value, Variable
from .target import Target, core_cache_bytes

TILE_ROWS, PREFETCHED_ROWS = 6, 8
BLOCK_WORDS = 352  # of the inner axis, that a tile sums at once
BLOCK_BYTES = min(max(core_cache_bytes(), 1 << 18), 1 << 21) * 2 // 5  # of B's panels in a core's cache
BLOCK_ROWS = min(max(core_cache_bytes() >> 18, 1), 8) * 105  # of A, if it is copied: over half of that cache
A_PITCH = BLOCK_WORDS + 16  # of A's copy; not a power of two, so that its rows fall in different cache sets


class Tiling(NamedTuple):
    element: str
    rounding: str | None  # "bfloat16" or "float16"
    lanes: int  # in a vector
    vectors: int  # in a panel
    pairs: bool  # whether a word holds two numbers

    @classmethod
    def of(cls, target: Target, element: str, rounding: str | None) -> "Tiling":
        lanes = target.vector_bytes // (4 if element == "float" else 8)
        pairs = rounding == "bfloat16" and target.has("avx512bf16")
        return cls(element, rounding, lanes, target.tile_vectors, pairs)

    @property
    def per_word(self) -> int:
        return 2 if self.pairs else 1

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def a_copy_size(self) -> int:
        return self.padded(BLOCK_ROWS) * A_PITCH  # a transposed A is copied in whole squares

    @property
    def b_copy_size(self) -> int:
        return max(BLOCK_BYTES // (4 if self.element == "float" else 8) & -16, BLOCK_WORDS * self.panel)

    @property
    def scratch(self) -> int:
        """Elements that each thread needs for its copies."""
        return self.a_copy_size + self.b_copy_size

    def words(self, count):  # type: ignore[no-untyped-def]  # an int or a Value
        return (count + 1) // 2 if self.pairs else count

    def padded(self, count: int) -> int:
        """To whole vectors."""
        return -(-count // self.lanes) * self.lanes

    def panel_size(self, inner: int) -> int:
        return self.padded(self.words(inner)) * self.panel


def emit_tile(f: Function, tiling: Tiling, rows: int, vectors: int) -> None:
    """C = addend + A · B for one tile, whose last vector may be partial. An addend at address 0 is none.

    A has any strides. `PREFETCHED_ROWS` of it are prefetched: `ahead` elements on, and `ahead_row` apart.
    Of a tile that is two vectors wide but could be wider, the `second` may lie in B's next panel.
    """
    a, b, second, addend, c = f.pointers
    a_row, a_inner, ahead, ahead_row, addend_pitch, c_pitch, words, columns = f.integers
    lanes = tiling.lanes
    places = [(i, j) for i in range(rows) for j in range(vectors)]
    for i, j in places:
        if j * lanes * 4 % 64 == 0:
            (c + c_pitch * i + j * lanes).prefetch()
    # A small tile alternates between two sets of sums, or each addition would wait for the one before.
    ways = 2 if len(places) <= 6 else 1
    sums = [{place: Variable(f.constant(0, tiling.element, lanes)) for place in places} for _ in range(ways)]

    # Left to itself, LLVM would work out each row's address from the one before, at every turn.
    later, *a_rows = (a.opaque(offset) for offset in (ahead, *(a_row * i for i in range(rows))))
    b_vectors = [b, second] if vectors == 2 < tiling.vectors else [b + j * lanes for j in range(vectors)]
    along = Variable(f.constant(0))

    def accumulate(k: Value, into: dict[tuple[int, int], Variable]) -> None:
        at = along.get()
        along.set((at + a_inner).opaque())
        right = [(start + k * tiling.panel).load(lanes) for start in b_vectors]
        for i in range(rows):
            left = (a_rows[i] + at).load().splat(lanes)
            for j in range(vectors):
                total = into[i, j].get()
                if tiling.pairs:
                    halves = (x.cast("bitcast", "bfloat", 2 * lanes) for x in (right[j], left))
                    into[i, j].set(f.call("llvm.x86.avx512bf16.dpbf16ps.512", total, *halves, like=total))
                else:
                    into[i, j].set(left.intrinsic("fmuladd", right[j], total))

    with f.loop(0, words - 1, 2) as k:
        if rows > TILE_ROWS // 2:  # the rows take turns, so that each cache line is asked for once
            (later + ((k & 2 * PREFETCHED_ROWS - 2) * (ahead_row // 2) + along.get())).prefetch()
        accumulate(k, sums[0])
        accumulate(k + 1, sums[-1])
    with f.when((words & 1).equals(1)):
        accumulate(words - 1, sums[0])
    totals = sums[0]
    for others in sums[1:]:
        for place in places:
            totals[place].set(totals[place].get() + others[place].get())

    def finish(last: Value | None) -> None:
        masks = [None] * (vectors - 1) + [last]
        with f.when(addend.address.differs(0)):
            for i, j in places:
                total = totals[i, j]
                total.set(total.get() + (addend + addend_pitch * i + j * lanes).load(lanes, masks[j]))
        for i, j in places:
            (c + c_pitch * i + j * lanes).store(totals[i, j].get(), masks[j])

    with f.when(columns.equals(vectors * lanes)):
        finish(None)
    with f.when(columns < vectors * lanes):
        finish(f.first_lanes(columns - (vectors - 1) * lanes, lanes))
