"""The machine code of int8 matmuls, behind the same entry points as those of floats.

Each column of B and each row of A has a scale of its own, and the sums are exact integers. So a row's result
depends neither on the other rows nor on the instructions that the processor has.

A *word* holds four numbers along the inner axis. A panel starts with a row of its columns' scales and a row
of their sums; a row of words follows for every four rows of B.
"""

from .emit import Function, Module, Pointer, Value, Variable
from .library import Sizes, multiply_task
from .target import Target
from .task import define_task
from .tiles import Tiling

LIMIT = 127  # of a quantised number's magnitude; -128 could not be negated
LONGEST = 1 << 16  # inner axis, whose sums fit in 32 bits and whose rows fit in the scratch memory
HEADER_ROWS = 2
SMALLEST_RANGE = 1e-30  # whose reciprocal is finite
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_BLOCK_WORDS = 1 << 16  # of A's quantised copy, which stays in a core's cache


class QuantizedTiling(Tiling):
    __slots__ = ()

    @classmethod
    def for_target(cls, target: Target) -> "QuantizedTiling":
        return cls(*Tiling.of(target, "float", "int8"))

    @property
    def per_word(self) -> int:
        return 4

    @property
    def scratch(self) -> int:
        return 2 * _BLOCK_WORDS

    def words(self, count):  # type: ignore[no-untyped-def]  # an int or a Value
        return (count + 3) // 4

    def panel_size(self, inner: int) -> int:
        return (HEADER_ROWS + self.words(inner)) * self.panel


def _instruction(target: Target) -> str:
    if target.has("avx512vnni") or (target.has("avxvnni") and target.vector_bytes == 32):
        return "vnni"
    if target.has("avx512bw") or (target.has("avx2") and target.vector_bytes == 32):
        return "pairs"
    return "sdot" if target.is_arm and target.has("dotprod") else "portable"


def _dot(total: Value, a: Value, b: Value) -> Value:
    """Add to each lane the four products of its bytes. With VNNI those of `a` are unsigned."""
    f, lanes = total.code, total.lanes
    kind = _instruction(f.module.target)
    if kind == "vnni":
        return f.call(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", total, a, b, like=total)
    a, b = (x.cast("bitcast", "i8", 4 * lanes) for x in (a, b))
    if kind == "sdot":
        return f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, a, b, like=total)
    if kind == "portable":
        products = (a.cast("sext", "i16") * b.cast("sext", "i16")).cast("sext", "i32")
        for first in range(4):
            total += products.shuffle(products, range(first, 4 * lanes, 4))
        return total
    # This instruction wants one side unsigned. With the signs moved across, its pairs cannot saturate.
    if lanes == 8:
        signed, names = f.call("llvm.x86.avx2.psign.b", a, b, like=a), ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    else:
        signed, names = (b < 0).select(0 - a, a), ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    ones = f.constant(1, "i16", 2 * lanes)
    pairs = f.call(f"llvm.x86.{names[0]}", (b < 0).select(0 - b, b), signed, like=ones)
    return total + f.call(f"llvm.x86.{names[1]}", pairs, ones, like=total)


def _tile_rows(target: Target) -> int:
    """Without a dot product in one instruction, its parts take registers too."""
    return 6 if _instruction(target) in ("vnni", "sdot") else 4


def _offset(target: Target) -> int:
    """What is added to A's numbers."""
    return 128 if _instruction(target) == "vnni" else 0


def _as(pointer: Pointer, element: str) -> Pointer:
    return Pointer(pointer.address, element, pointer.bounds)


def quantized_library(target: Target, tiling: QuantizedTiling) -> Module:
    module = Module(target)
    for rows in range(1, _tile_rows(target) + 1):
        _tile(module.function(f"tile_{rows}", "float", 4, 5), tiling, rows)
    _quantize(module.function("quantize", "float", 2, 1), tiling.lanes)
    _matmul(module.function("matmul", "float", 5, len(Sizes._fields)), tiling)
    with define_task(module, "multiply") as task:
        multiply_task(task, tiling)
    return module


def _quantize(f: Function, lanes: int) -> None:
    """One row of A: its scale, then its words from the next vector on. NaN or infinity makes all NaN."""
    (row, copy), (inner,) = f.pointers, f.integers
    whole = inner & -lanes
    largest = Variable(f.constant(SMALLEST_RANGE, "float", lanes).cast("bitcast", "i32"))

    def each(visit) -> None:  # type: ignore[no-untyped-def]
        with f.loop(0, whole, lanes) as k:
            visit(k, (row + k).load(lanes))
        with f.when(whole < inner):
            visit(whole, (row + whole).load(lanes, f.first_lanes(inner - whole, lanes)))

    # As integers, magnitudes keep their order, and NaN is the largest.
    each(lambda k, x: largest.set(largest.get().at_least(x.cast("bitcast", "i32") & 0x7FFFFFFF)))
    top = f.call(f"llvm.vector.reduce.smax.v{lanes}i32", largest.get(), like=f.constant(0, "i32"))
    top = top.cast("bitcast", "float")
    copy.store(top / LIMIT + (top - top))
    factor, rounder = (LIMIT / top).splat(lanes), _ROUNDER + _offset(f.module.target)

    def write(k: Value, x: Value) -> None:
        numbers = (x * factor + rounder).cast("bitcast", "i32").cast("trunc", "i8")
        (_as(copy, "i32") + lanes + k // 4).store(numbers.cast("bitcast", "i32", lanes // 4))

    each(write)


def _tile(f: Function, tiling: Tiling, rows: int) -> None:
    """C = addend + A · B for some rows and one panel. An addend at address 0 is none."""
    a, b, addend, c = f.pointers
    a_pitch, addend_pitch, c_pitch, words, columns = f.integers
    lanes, panel, vectors = tiling.lanes, tiling.panel, range(tiling.vectors)
    places = [(i, j) for i in range(rows) for j in vectors]
    left_words, right_words = _as(a, "i32") + lanes, _as(b, "i32") + HEADER_ROWS * panel
    # A small tile alternates between two sets of sums, or each addition would wait for the one before.
    ways = 2 if rows == 1 else 1
    sums = [{place: Variable(f.constant(0, "i32", lanes)) for place in places} for _ in range(ways)]

    def accumulate(k: Value, into: dict[tuple[int, int], Variable]) -> None:
        right = [(right_words + k * panel + j * lanes).load(lanes) for j in vectors]
        for i in range(rows):
            left = (left_words + a_pitch * i + k).load().splat(lanes)
            for j in vectors:
                into[i, j].set(_dot(into[i, j].get(), left, right[j]))

    with f.loop(0, words - (ways - 1), ways) as k:
        for way in range(ways):
            accumulate(k + way, sums[way])
    if ways > 1:
        with f.when((words & 1).equals(1)):
            accumulate(words - 1, sums[0])

    def finish(masks: list[Value | None]) -> None:
        for j, mask in enumerate(masks):
            scales = (b + j * lanes).load(lanes)
            excess = (_as(b, "i32") + panel + j * lanes).load(lanes) * _offset(f.module.target)
            for i in range(rows):
                total = sum((way[i, j].get() for way in sums), 0 - excess)
                result = Variable(
                    total.cast("sitofp", "float") * scales * (a + a_pitch * i).load().splat(lanes)
                )
                with f.when(addend.address.differs(0)):
                    result.set(result.get() + (addend + addend_pitch * i + j * lanes).load(lanes, mask))
                (c + c_pitch * i + j * lanes).store(result.get(), mask)

    with f.when(columns >= panel):
        finish([None for _ in vectors])
    with f.when(columns < panel):
        finish([f.first_lanes(columns - j * lanes, lanes) for j in vectors])


def _matmul(f: Function, tiling: Tiling) -> None:
    """C = addend + A · B on one thread. The rows of A are contiguous, and B lies in panels."""
    a, b, addend, c, scratch = f.pointers
    sizes, tile_rows = Sizes(*f.integers), _tile_rows(f.module.target)
    words, scratch = tiling.words(sizes.inner), scratch.within(tiling.scratch)
    pitch = ((words + tiling.lanes + 15) & -16) | 16  # an odd number of cache lines
    block = (f.constant(_BLOCK_WORDS) // (pitch * tile_rows)).at_least(1) * tile_rows
    with f.loop(0, sizes.rows, block) as top:
        height = (sizes.rows - top).at_most(block)
        with f.loop(0, height) as i:
            f.invoke("quantize", (a + (top + i) * sizes.a_row, scratch + i * pitch), sizes.inner)
        with f.loop(0, sizes.columns, tiling.panel) as left, f.loop(0, height, tile_rows) as i:
            start = addend + addend.address.equals(0).select(0, (top + i) * sizes.addend_pitch + left)
            pointers = (
                scratch + i * pitch,
                b + left // tiling.panel * sizes.panel_size,
                start,
                c + (top + i) * sizes.c_pitch + left,
            )
            integers = pitch, sizes.addend_pitch, sizes.c_pitch, words, sizes.columns - left
            for rows in range(1, tile_rows + 1):
                with f.when((height - i).at_most(tile_rows).equals(rows)):
                    f.invoke(f"tile_{rows}", pointers, *integers)
