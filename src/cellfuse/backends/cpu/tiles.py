"""The machine code of matrix products.

Operands are copied, a block at a time, into the order in which the innermost loop reads them: A by rows,
B in *panels* a few vectors wide. A *tile* of six rows by one panel then sums in registers. Rounding to a
narrower type happens in that copy. With AVX-512's bfloat16 instruction a *word* holds two numbers.
"""

from collections.abc import Callable
from typing import NamedTuple

from .emit import Function, Module, Pointer, Value, Variable
from .target import Target

TILE_ROWS = 6
BLOCK_ROWS = 420
BLOCK_WORDS = 352
_PITCH = BLOCK_WORDS + 16  # of A's copy; not a power of two, so that its rows fall in different cache sets


class Tiling(NamedTuple):
    element: str
    rounding: str | None  # "bfloat16" or "float16"
    lanes: int
    vectors: int
    pairs: bool

    @classmethod
    def of(cls, target: Target, element: str, rounding: str | None) -> "Tiling":
        lanes = target.vector_bytes // (4 if element == "float" else 8)
        return cls(
            element, rounding, lanes, target.tile_vectors, rounding == "bfloat16" and target.has("avx512bf16")
        )

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def scratch(self) -> int:
        """Elements that each thread needs for its copies."""
        return BLOCK_ROWS * _PITCH + BLOCK_WORDS * self.panel

    def words(self, count):  # type: ignore[no-untyped-def]  # an int or a Value
        return (count + 1) // 2 if self.pairs else count

    def panel_size(self, inner: int) -> int:
        return -(-self.words(inner) // self.lanes) * self.lanes * self.panel


def library(target: Target, tiling: Tiling) -> Module:
    module = Module(target)
    for rows in range(1, TILE_ROWS + 1):
        for vectors in range(1, tiling.vectors + 1):
            _tile(module.function(f"tile_{rows}x{vectors}", 8, "noinline"), tiling, rows, vectors)
    _copy(module.function("copy_a", 6, "noinline"), tiling, as_panel=False)
    _copy(module.function("copy_b", 6, "noinline"), tiling, as_panel=True)
    _product(module.function("product", 15, "noinline"), tiling)
    _multiply(module.function("multiply", 3), tiling)
    _pack(module.function("pack", 3), tiling)
    return module


def _tile(f: Function, tiling: Tiling, rows: int, vectors: int) -> None:
    """C = addend + A · B for one tile, whose last vector may be partial. An addend at address 0 is none."""
    a, b, addend, c = (Pointer(p, tiling.element) for p in f.parameters[:4])
    addend_pitch, c_pitch, words, columns = f.parameters[4:]
    lanes = tiling.lanes
    places = [(i, j) for i in range(rows) for j in range(vectors)]
    for i, j in places:
        if j * lanes * 4 % 64 == 0:
            (c + c_pitch * i + j * lanes).prefetch()
    # A small tile alternates between two sets of sums, or each addition would wait for the one before.
    ways = 2 if len(places) <= 6 else 1
    sums = [{place: Variable(f.constant(0, tiling.element, lanes)) for place in places} for _ in range(ways)]

    def accumulate(k: Value, into: dict[tuple[int, int], Variable]) -> None:
        right = [(b + k * tiling.panel + j * lanes).load(lanes) for j in range(vectors)]
        for i in range(rows):
            left = (a + k + i * _PITCH).load().splat(lanes)
            for j in range(vectors):
                total = into[i, j].get()
                if tiling.pairs:
                    halves = (x.cast("bitcast", "bfloat", 2 * lanes) for x in (right[j], left))
                    into[i, j].set(f.call("llvm.x86.avx512bf16.dpbf16ps.512", total, *halves, like=total))
                else:
                    into[i, j].set(left.intrinsic("fmuladd", right[j], total))

    with f.loop(0, words - 1, 2) as k:
        accumulate(k, sums[0])
        accumulate(k + 1, sums[-1])
    with f.when((words & 1).equals(1)):
        accumulate(words - 1, sums[0])
    for place in places if ways == 2 else ():
        sums[0][place].set(sums[0][place].get() + sums[1][place].get())

    def finish(last: Value | None) -> None:
        masks = [None] * (vectors - 1) + [last]
        with f.when(addend.address.differs(0)):
            for i, j in places:
                sums[0][i, j].set(
                    sums[0][i, j].get() + (addend + addend_pitch * i + j * lanes).load(lanes, masks[j])
                )
        for i, j in places:
            (c + c_pitch * i + j * lanes).store(sums[0][i, j].get(), masks[j])

    with f.when(columns.equals(vectors * lanes)):
        finish(None)
    with f.when(columns < vectors * lanes):
        finish(f.first_lanes(columns - (vectors - 1) * lanes, lanes))


def _rounded(x: Value, rounding: str | None) -> Value:
    if rounding == "float16":
        return x.cast("fptrunc", "half").cast("fpext", "float")
    if rounding == "bfloat16":
        bits = x.cast("bitcast", "i32")
        nearest = x.equals(x).select(bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        return (nearest & -0x10000).cast("bitcast", "float")
    return x


def _transposed(vectors: list[Value]) -> list[Value]:
    lanes, half = len(vectors), len(vectors) // 2
    orders = [[n for i in range(at, at + half) for n in (i, i + lanes)] for at in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        vectors = [vectors[i].shuffle(vectors[i + half], order) for i in range(half) for order in orders]
    return vectors


def _copy(f: Function, tiling: Tiling, as_panel: bool) -> None:
    """Copy `count` rows of A, or columns of B, of `inner` numbers each. One of the two strides is 1.

    Whole vectors are written, so the copy may be longer than asked for in both directions.
    """
    source, copy = (Pointer(p, tiling.element) for p in f.parameters[:2])
    outer_stride, inner_stride, count, inner = f.parameters[2:]
    lanes, words = tiling.lanes, tiling.words(inner)
    pitch = tiling.panel if as_panel else _PITCH

    def read(place: Pointer, left: Value | None) -> Value:
        return _rounded(place.load(lanes, left and f.first_lanes(left, lanes)), tiling.rounding)

    def pair(low: Value, high: Value) -> Value:
        return (high.cast("bitcast", "i32") | (low.cast("bitcast", "i32") >> 16)).cast("bitcast", "float")

    def along_inner(i: Value, word: Value, whole: bool) -> Value:
        k = word * (1 + tiling.pairs)
        parts = [
            read(source + i * outer_stride + k + at, None if whole else inner - k - at)
            for at in (0, lanes)[: 1 + tiling.pairs]
        ]
        if not tiling.pairs:
            return parts[0]
        return pair(*(parts[0].shuffle(parts[1], range(odd, 2 * lanes, 2)) for odd in (0, 1)))

    def along_outer(word: Value, i: Value, whole: bool) -> Value:
        place, left = source + word * (1 + tiling.pairs) * inner_stride + i, None if whole else count - i
        if not tiling.pairs:
            return read(place, left)
        there = word * 2 + 1 < inner
        second = read(place + there.select(inner_stride, 0), left)
        return pair(read(place, left), there.select(second, 0))

    def move(
        fetch: Callable[[Value, Value, bool], Value], lines: Value, length: Value, full: Value, turn: bool
    ) -> None:
        with f.loop(0, lines, lanes if turn else 1) as line:
            for start, stop, whole in ((f.constant(0), full, True), (full, length, False)):
                with f.loop(start, stop, lanes) as at:
                    if turn:
                        square = [fetch((line + n).at_most(lines - 1), at, whole) for n in range(lanes)]
                        for n, vector in enumerate(_transposed(square)):
                            (copy + (at + n) * pitch + line).store(vector)
                    else:
                        (copy + line * pitch + at).store(fetch(line, at, whole))

    with f.when(inner_stride.equals(1)):
        move(along_inner, count, words, inner // (lanes * (1 + tiling.pairs)) * lanes, turn=as_panel)
    with f.when(inner_stride.differs(1)):
        move(along_outer, words, count, count // lanes * lanes, turn=not as_panel)


def _product(f: Function, tiling: Tiling) -> None:
    """C = addend + A · B on one thread. If `panel_size` is not 0, B already lies in panels of that size."""
    a, b, addend, c, scratch = (Pointer(p, tiling.element) for p in f.parameters[:5])
    rows, inner, columns, a_row, a_inner, b_inner, b_column, panel_size, addend_pitch, c_pitch = f.parameters[
        5:
    ]
    b_copy, a_copy = scratch, scratch + BLOCK_WORDS * tiling.panel
    # Blocks of one size, since a short last one would cost a whole pass over C.
    blocks = (tiling.words(inner) + BLOCK_WORDS - 1) // BLOCK_WORDS
    block = (((tiling.words(inner) + blocks - 1) // blocks + 15) & -16) * (1 + tiling.pairs)
    with f.loop(0, rows, BLOCK_ROWS) as top, f.loop(0, inner, block) as k:
        height, depth = (rows - top).at_most(BLOCK_ROWS), (inner - k).at_most(block)
        f.call("copy_a", a + top * a_row + k * a_inner, a_copy, a_row, a_inner, height, depth)
        start = Pointer(k.equals(0).select(addend.address, c.address), tiling.element)
        start_pitch = k.equals(0).select(addend_pitch, c_pitch)
        with f.loop(0, columns, tiling.panel) as left:
            width = (columns - left).at_most(tiling.panel)
            with f.when(panel_size.equals(0)):
                f.call("copy_b", b + k * b_inner + left * b_column, b_copy, b_column, b_inner, width, depth)
            ready = b + left // tiling.panel * panel_size + tiling.words(k) * tiling.panel
            panel = panel_size.equals(0).select(b_copy.address, ready.address)
            done = Variable(f.constant(0))
            with f.repeat(lambda: done.get() < height):
                i = done.get()
                # The last two tiles share what is left, since a tile of one or two rows is slow.
                rest = height - i
                size = (rest <= TILE_ROWS).select(rest, ((rest + 1) // 2).at_most(TILE_ROWS))
                first = start.address.equals(0).select(0, (start + (top + i) * start_pitch + left).address)
                arguments = (a_copy + i * _PITCH, panel, first, c + (top + i) * c_pitch + left)
                shape = size * 8 + (width + tiling.lanes - 1) // tiling.lanes
                for r in range(1, TILE_ROWS + 1):
                    for v in range(1, tiling.vectors + 1):
                        with f.when(shape.equals(r * 8 + v)):
                            f.call(
                                f"tile_{r}x{v}", *arguments, start_pitch, c_pitch, tiling.words(depth), width
                            )
                done.set(i + size)


def _multiply(f: Function, tiling: Tiling) -> None:
    """A worker: threads claim pieces of C, `height` by `width`, until none is left."""
    thread, _, address = f.parameters
    context = Pointer(address, "i64")
    _, height, width, *rest = ((context + i).load() for i in range(18))
    a, b, addend, c, scratch = (Pointer(p, tiling.element) for p in rest[:5])
    rows, inner, columns, *strides = rest[5:]
    a_row, _, _, b_column, panel_size, addend_pitch, c_pitch = strides
    across = (columns + width - 1) // width
    piece = Variable(f.constant(0))

    def claim() -> Value:
        piece.set(f.value("i64", 0, f"atomicrmw add {context.raw}, i64 1 monotonic"))
        return piece.get() // across * height < rows

    with f.flushing_denormals(), f.repeat(claim):
        top, left = piece.get() // across * height, piece.get() % across * width
        f.call(
            "product",
            a + top * a_row,
            b + panel_size.equals(0).select(left * b_column, left // tiling.panel * panel_size),
            addend.address.equals(0).select(0, (addend + top * addend_pitch + left).address),
            c + top * c_pitch + left,
            scratch + thread * tiling.scratch,
            *((rows - top).at_most(height), inner, (columns - left).at_most(width), *strides),
        )


def _pack(f: Function, tiling: Tiling) -> None:
    """A worker: put all of B, or of each of its blocks, in panels."""
    begin, end, address = f.parameters
    fields = [(Pointer(address, "i64") + i).load() for i in range(8)]
    b, packed = (Pointer(p, tiling.element) for p in fields[:2])
    inner, columns, b_block, b_inner, b_column, panel_size = fields[2:]
    panels = (columns + tiling.panel - 1) // tiling.panel
    with f.loop(begin, end) as n:
        left = n % panels * tiling.panel
        source = b + n // panels * b_block + left * b_column
        f.call(
            "copy_b",
            source,
            packed + n * panel_size,
            b_column,
            b_inner,
            (columns - left).at_most(tiling.panel),
            inner,
        )
