"""The machine code of whole matmuls.

A block of B's panels stays in a core's cache while the rows of A pass by, a tile's height at a time. A is
read where it lies, unless it has to be rounded or its strides would defeat that cache.
"""

from itertools import count
from typing import Any, NamedTuple

from .copies import emit_copy
from .emit import Function, Module, Pointer, Value, Variable
from .target import Target, core_cache_bytes
from .task import Task, define_task
from .tiles import A_PITCH, BLOCK_ROWS, BLOCK_WORDS, PREFETCHED_ROWS, TILE_ROWS, Tiling, emit_tile

_POINTERS = 5  # what `matmul` takes before its sizes: A, B, the addend, C, and scratch memory
_FEW_ROWS = 24  # for which B is copied a panel at a time, since it is hardly read again
_AHEAD = 24  # rows of a transposed A: its next cache line
# With a multiple of so many bytes between them, a block's cache lines would all compete for too few sets.
_CRITICAL_STRIDE = 1 << (core_cache_bytes() >> 8).bit_length() - 1


class Sizes(NamedTuple):
    """The sizes and strides of C = addend + A · B, in elements: integers, or values in generated code."""

    rows: Any
    inner: Any
    columns: Any
    a_row: Any
    a_inner: Any
    b_inner: Any
    b_column: Any
    panel_size: Any  # if not 0, B already lies in panels of this size, and its strides are not read
    addend_pitch: Any
    c_pitch: Any


class Pieces(NamedTuple):
    """How threads share a matmul. If `depth` cuts the inner axis, each layer has a C below the one before."""

    threads: Any
    depth: Any
    height: Any
    width: Any


def library(target: Target, tiling: Tiling) -> Module:
    module, element = Module(target), tiling.element
    for rows in range(1, TILE_ROWS + 1):
        for vectors in range(1, tiling.vectors + 1):
            emit_tile(module.function(f"tile_{rows}x{vectors}", element, 5, 8), tiling, rows, vectors)
    emit_copy(module.function("copy_a", element, 2, 4), tiling, as_panel=False)
    emit_copy(module.function("copy_b", element, 2, 4), tiling, as_panel=True)
    _matmul(module.function("matmul", element, _POINTERS, len(Sizes._fields)), tiling)
    with define_task(module, "multiply") as task:
        multiply_task(task, tiling)
    with define_task(module, "pack") as task:
        _pack(task, tiling)
    with define_task(module, "add_layers") as task:
        _add_layers(task, tiling)
    return module


def _matmul(f: Function, tiling: Tiling) -> None:
    """C = addend + A · B on one thread."""
    (a, b, addend, c, scratch), sizes = f.pointers, Sizes(*f.integers)
    rows, inner, columns, a_row, a_inner, b_inner, b_column, panel_size, addend_pitch, c_pitch = sizes
    b_copy = scratch.within(tiling.b_copy_size)
    a_copy = (scratch + tiling.b_copy_size).within(tiling.a_copy_size)
    block = _evenly(tiling.words(inner), BLOCK_WORDS) + 15 & -16
    copies_a = (a_inner * a.size % _CRITICAL_STRIDE).equals(0) | int(tiling.rounding is not None)
    copies_b, copy_size = panel_size.equals(0), block * tiling.panel
    most = (copies_a | (rows <= _FEW_ROWS)).select(1, f.constant(tiling.b_copy_size) // copy_size)
    across = _evenly((columns + tiling.panel - 1) // tiling.panel, most) * tiling.panel
    down, deep = copies_a.select(BLOCK_ROWS, rows), block * tiling.per_word
    with f.loop(0, rows, down) as top, f.loop(0, inner, deep) as k:
        height, depth = (rows - top).at_most(down), (inner - k).at_most(deep)
        source = a + top * a_row + k * a_inner
        with f.when(copies_a):
            f.invoke("copy_a", (source, a_copy), a_row, a_inner, height, depth)
        # The first block starts from the addend, and the later ones from the sums so far.
        start, start_pitch = addend.unless(k > 0, c), (k > 0).select(c_pitch, addend_pitch)
        with f.loop(0, columns, across) as left:
            width = (columns - left).at_most(across)
            with f.when(copies_b), f.loop(0, width, tiling.panel) as j:
                pointers = b + k * b_inner + (left + j) * b_column, b_copy + j * block
                f.invoke("copy_b", pointers, b_column, b_inner, (width - j).at_most(tiling.panel), depth)
            packed = b + left // tiling.panel * panel_size + tiling.words(k) * tiling.panel
            operands = source.unless(copies_a, a_copy), packed.unless(copies_b, b_copy)
            places = _shifted(start, top * start_pitch + left), c + top * c_pitch + left
            strides = copies_a.select(A_PITCH, a_row), copies_a.select(1, a_inner), 0, 0
            pitches = copies_b.select(copy_size, panel_size), start_pitch, c_pitch
            own = Sizes(height, depth, width, *strides, *pitches)
            _in_tiles(f, tiling, (*operands, *places), own)


def _evenly(total: Value, most: Value | int) -> Value:
    """The size of blocks that are all alike, since a short last one would cost a whole pass."""
    blocks = (total + most - 1) // most
    return (total + blocks - 1) // blocks


def _in_tiles(f: Function, tiling: Tiling, pointers: tuple[Pointer, ...], sizes: Sizes) -> None:
    """One block, whose B lies in panels."""
    (a, b, addend, c), done, odd = pointers, Variable(f.constant(0)), Variable(f.constant(0))
    with f.repeat(lambda: done.get() < sizes.rows):
        i = done.get()
        # The last two tiles share what is left, since a tile of one or two rows is slow.
        rest = sizes.rows - i
        height = (rest <= TILE_ROWS).select(rest, ((rest + 1) // 2).at_most(TILE_ROWS))
        # Rows past the last may be another thread's, whose next write would have to take them back.
        later = (i + height).at_most(sizes.rows - PREFETCHED_ROWS).at_least(0) - i
        apart = (sizes.rows < PREFETCHED_ROWS).select(0, sizes.a_row)
        column = Variable(f.constant(0))
        with f.repeat(lambda: column.get() < sizes.columns):
            j = column.get()
            width = (sizes.columns - j).at_most(tiling.panel)
            if tiling.vectors > 2:  # a tile of one vector is slow too, so it gets one from the tile before
                beyond = sizes.columns - j - tiling.panel
                width = ((beyond > 0) & (beyond <= tiling.lanes)).select(tiling.panel - tiling.lanes, width)
            column.set(j + width)
            # A tile prefetches at every other place of the inner axis. In a transposed A, they take turns.
            odd.set(odd.get() ^ 1)
            ahead = sizes.a_inner.equals(1).select(later * sizes.a_row, odd.get() * sizes.a_inner + _AHEAD)
            vectors = (
                b + n // tiling.panel * sizes.panel_size + n % tiling.panel for n in (j, j + tiling.lanes)
            )
            operands = a + i * sizes.a_row, *vectors
            places = _shifted(addend, i * sizes.addend_pitch + j), c + i * sizes.c_pitch + j
            strides = sizes.a_row, sizes.a_inner, ahead, apart, sizes.addend_pitch, sizes.c_pitch
            shape = height * 8 + (width + tiling.lanes - 1) // tiling.lanes
            for r in range(1, TILE_ROWS + 1):
                for v in range(1, tiling.vectors + 1):
                    with f.when(shape.equals(r * 8 + v)):
                        f.invoke(
                            f"tile_{r}x{v}", (*operands, *places), *strides, tiling.words(sizes.inner), width
                        )
        done.set(i + height)


def _shifted(addend: Pointer, elements: Value) -> Pointer:
    """An addend at address 0 is none, and stays there."""
    return addend + addend.address.equals(0).select(0, elements)


def multiply_task(task: Task, tiling: Tiling) -> None:
    """Threads claim `Pieces`: first a range of their own, the same in every call, then what others have left.

    The last arguments count the pieces that have been claimed of each thread's range.
    """
    f, numbers = task.f, count()
    pieces = Pieces(*(task.integer(next(numbers)) for _ in Pieces._fields))
    a, b, addend, c, scratch = (task.pointer(next(numbers), tiling.element) for _ in range(_POINTERS))
    sizes, counters = Sizes(*(task.integer(next(numbers)) for _ in Sizes._fields)), next(numbers)
    lengths, steps = (sizes.inner, sizes.rows, sizes.columns), (pieces.depth, pieces.height, pieces.width)
    layers, down, across = ((length + step - 1) // step for length, step in zip(lengths, steps, strict=True))
    scratch, piece = (scratch + task.begin * tiling.scratch).within(tiling.scratch), Variable(f.constant(0))
    with f.loop(task.begin, task.begin + pieces.threads) as turn:
        owner = turn % pieces.threads
        first, bound = (layers * down * across * (owner + i) // pieces.threads for i in (0, 1))

        def claim() -> Value:
            counter = task.slot(owner + counters).access()
            piece.set(first + f.value("i64", 0, f"atomicrmw add {counter}, i64 1 monotonic"))
            return piece.get() < bound

        with f.repeat(claim):
            layer, n = piece.get() // (down * across), piece.get() % (down * across)
            k, top, left = layer * pieces.depth, n // across * pieces.height, n % across * pieces.width
            in_b = left * sizes.b_column + k * sizes.b_inner + left // tiling.panel * sizes.panel_size
            pointers = (
                a + top * sizes.a_row + k * sizes.a_inner,
                b + in_b,
                _shifted(addend, top * sizes.addend_pitch + left),
                c + (layer * sizes.rows + top) * sizes.c_pitch + left,
                scratch,
            )
            inner, rows, columns = (
                (length - start).at_most(step)
                for length, start, step in zip(lengths, (k, top, left), steps, strict=True)
            )
            f.invoke("matmul", pointers, *sizes._replace(rows=rows, inner=inner, columns=columns))


def _add_layers(task: Task, tiling: Tiling) -> None:
    """C = addend + the layers, whose rows are whole vectors. The shares are rows."""
    f, lanes = task.f, tiling.lanes
    source, addend, c = (task.pointer(i, tiling.element) for i in range(3))
    layers, rows, columns, pitch, addend_pitch, c_pitch = map(task.integer, range(3, 9))
    with f.loop(task.begin, task.end) as i, f.loop(0, columns, lanes) as j:
        total = Variable((source + i * pitch + j).load(lanes))
        with f.loop(1, layers) as layer:
            total.set(total.get() + (source + (layer * rows + i) * pitch + j).load(lanes))
        for whole in (True, False):
            with f.when((columns - j >= lanes).equals(int(whole))):
                mask = None if whole else f.first_lanes(columns - j, lanes)
                with f.when(addend.address.differs(0)):
                    total.set(total.get() + (addend + i * addend_pitch + j).load(lanes, mask))
                (c + i * c_pitch + j).store(total.get(), mask)


def _pack(task: Task, tiling: Tiling) -> None:
    """Put all of B, or of each of its blocks, in panels."""
    f, b, packed = task.f, task.pointer(0, tiling.element), task.pointer(1, tiling.element)
    inner, columns, b_block, b_inner, b_column, panel_size = map(task.integer, range(2, 8))
    panels = (columns + tiling.panel - 1) // tiling.panel
    with f.loop(task.begin, task.end) as n:
        left = n % panels * tiling.panel
        source = b + n // panels * b_block + left * b_column
        copy = (packed + n * panel_size).within(panel_size)
        f.invoke("copy_b", (source, copy), b_column, b_inner, (columns - left).at_most(tiling.panel), inner)
