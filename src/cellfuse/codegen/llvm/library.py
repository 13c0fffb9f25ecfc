"""The machine code of whole matmuls: a block at a time is copied, and multiplied in tiles."""

from typing import Any, NamedTuple

from .copies import emit_copy
from .emit import Function, Module, Pointer, Value, Variable
from .target import Target
from .task import Task, define_task
from .tiles import A_PITCH, BLOCK_ROWS, BLOCK_WORDS, TILE_ROWS, Tiling, emit_tile

_POINTERS = 5  # what `matmul` takes before its sizes: A, B, the addend, C, and scratch memory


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


def library(target: Target, tiling: Tiling) -> Module:
    module, element = Module(target), tiling.element
    for rows in range(1, TILE_ROWS + 1):
        for vectors in range(1, tiling.vectors + 1):
            emit_tile(module.function(f"tile_{rows}x{vectors}", element, 4, 4), tiling, rows, vectors)
    emit_copy(module.function("copy_a", element, 2, 4), tiling, as_panel=False)
    emit_copy(module.function("copy_b", element, 2, 4), tiling, as_panel=True)
    _matmul(module.function("matmul", element, _POINTERS, len(Sizes._fields)), tiling)
    with define_task(module, "multiply") as task:
        multiply_task(task, tiling)
    with define_task(module, "pack") as task:
        _pack(task, tiling)
    return module


def _matmul(f: Function, tiling: Tiling) -> None:
    """C = addend + A · B on one thread."""
    a, b, addend, c, scratch = f.pointers
    rows, inner, columns, a_row, a_inner, b_inner, b_column, panel_size, addend_pitch, c_pitch = f.integers
    b_copy = scratch.within(tiling.b_copy_size)
    a_copy = (scratch + tiling.b_copy_size).within(tiling.a_copy_size)
    # Blocks of one size, since a short last one would cost a whole pass over C.
    blocks = (tiling.words(inner) + BLOCK_WORDS - 1) // BLOCK_WORDS
    block = (((tiling.words(inner) + blocks - 1) // blocks + 15) & -16) * tiling.per_word
    with f.loop(0, rows, BLOCK_ROWS) as top, f.loop(0, inner, block) as k:
        height, depth = (rows - top).at_most(BLOCK_ROWS), (inner - k).at_most(block)
        f.invoke("copy_a", (a + top * a_row + k * a_inner, a_copy), a_row, a_inner, height, depth)
        # The first block starts from the addend, and the later ones from the sums so far.
        start, start_pitch = addend.unless(k > 0, c), (k > 0).select(c_pitch, addend_pitch)
        with f.loop(0, columns, tiling.panel) as left:
            width = (columns - left).at_most(tiling.panel)
            with f.when(panel_size.equals(0)):
                f.invoke(
                    "copy_b", (b + k * b_inner + left * b_column, b_copy), b_column, b_inner, width, depth
                )
            ready = b + left // tiling.panel * panel_size + tiling.words(k) * tiling.panel
            panel = ready.unless(panel_size.equals(0), b_copy)
            done = Variable(f.constant(0))
            with f.repeat(lambda: done.get() < height):
                i = done.get()
                # The last two tiles share what is left, since a tile of one or two rows is slow.
                rest = height - i
                size = (rest <= TILE_ROWS).select(rest, ((rest + 1) // 2).at_most(TILE_ROWS))
                first = _shifted(start, (top + i) * start_pitch + left)
                pointers = (a_copy + i * A_PITCH, panel, first, c + (top + i) * c_pitch + left)
                shape = size * 8 + (width + tiling.lanes - 1) // tiling.lanes
                for r in range(1, TILE_ROWS + 1):
                    for v in range(1, tiling.vectors + 1):
                        with f.when(shape.equals(r * 8 + v)):
                            f.invoke(
                                f"tile_{r}x{v}", pointers, start_pitch, c_pitch, tiling.words(depth), width
                            )
                done.set(i + size)


def _shifted(addend: Pointer, elements: Value) -> Pointer:
    """An addend at address 0 is none, and stays there."""
    return addend + addend.address.equals(0).select(0, elements)


def multiply_task(task: Task, tiling: Tiling) -> None:
    """Threads claim pieces of C, `height` by `width`, until none is left. The first argument counts them."""
    f, height, width = task.f, task.integer(1), task.integer(2)
    a, b, addend, c, scratch = (task.pointer(3 + i, tiling.element) for i in range(_POINTERS))
    sizes = Sizes(*(task.integer(3 + _POINTERS + i) for i in range(len(Sizes._fields))))
    rows, columns, panel_size = sizes.rows, sizes.columns, sizes.panel_size
    across = (columns + width - 1) // width
    piece = Variable(f.constant(0))

    def claim() -> Value:
        piece.set(f.value("i64", 0, f"atomicrmw add {task.slot(0).access()}, i64 1 monotonic"))
        return piece.get() // across * height < rows

    with f.repeat(claim):
        top, left = piece.get() // across * height, piece.get() % across * width
        pointers = (
            a + top * sizes.a_row,
            b + panel_size.equals(0).select(left * sizes.b_column, left // tiling.panel * panel_size),
            _shifted(addend, top * sizes.addend_pitch + left),
            c + top * sizes.c_pitch + left,
            (scratch + task.begin * tiling.scratch).within(tiling.scratch),
        )
        own = sizes._replace(rows=(rows - top).at_most(height), columns=(columns - left).at_most(width))
        f.invoke("matmul", pointers, *own)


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
