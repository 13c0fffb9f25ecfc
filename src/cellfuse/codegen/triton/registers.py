"""The Triton source of a loop in which one program takes one sequence through all of its steps.

Weights and states stay in registers, and each step's inputs are fetched during the step before. Memory is
the fallback for a value that is read in other pieces than it was written in.
"""

import itertools
from collections import defaultdict

from ... import ir
from ...passes.plan import FusedLoop, Load, Matmul, Place, Plan, Store, load
from .elementwise import Block, ElementwiseWriter, Shape
from .geometry import power_of_two
from .source import KernelSource

SIZES = ("steps", "pitch", "stride", "reverse", "packed")

_HELPERS = '''\
@triton.jit
def length_of(row, steps, table, packed):
    """Packed sequences come longest first, so the steps that have this row are found by bisection."""
    low, high = tl.where(packed != 0, 0, steps), steps
    while low < high:
        middle = (low + high) // 2
        if row < tl.load(table + 2 * middle + 1):
            low = middle + 1
        else:
            high = middle
    return low


@triton.jit
def start_of(n, length, pitch, reverse, table, packed):
    t = tl.where(reverse != 0, length - 1 - n, n)
    return tl.load(table + 2 * t, packed != 0, t.to(tl.int64) * pitch)
'''


class Renderer(ElementwiseWriter):
    """`weights` lists the sizes of the matrices' blocks in registers, and `held` those of other values."""

    def __init__(self, plan: Plan, working: str, operand: str, chunked: bool) -> None:
        fused_loops = plan.fused_loops
        super().__init__(source := KernelSource(plan, lasting=(), chunked=chunked))
        self.operand, self.weights, self.held = operand, list[int](), list[int]()
        self.loads = [
            x for x in ir.walk(s.value for fused in fused_loops for s in fused.stores) if x.op == "load"
        ]
        self.written = {s.place.buffer for fused in fused_loops for s in fused.stores}
        self.written |= {matmul.result.buffer for matmul in plan.matmuls}
        source.helpers["steps"] = _HELPERS
        source.prologue += [
            "row = tl.program_id(0).to(tl.int64)",
            "length = length_of(row, steps, table, packed)",
            "if length == 0:",
            "    return",
            "ahead = start_of(0, length, pitch, reverse, table, packed)",
        ]
        states = [(s.place, fused.shape) for fused in fused_loops for s in fused.stores]
        carried = {key: self._initial(*key) for key in states if key[0].buffer.kind == "row"}
        self.stored.update(carried)
        self.matrices = list(dict.fromkeys(matmul.weight for matmul in plan.matmuls))
        names = {weight: f"w{i}" for i, weight in enumerate(self.matrices)}

        self.barrier()  # a result may overwrite an input, which all threads must have fetched by then
        with source.block("for n in range(length):"):
            source.line("start = ahead")
            source.line(
                "ahead = start_of(tl.minimum(n + 1, length - 1), length, pitch, reverse, table, packed)"
            )
            self.top = source.gap()
            for phase in plan.phases:
                for matmul in phase.matmuls:
                    self._matmul(matmul, names[matmul.weight])
                self.run(phase.fused_loops)
            news = [self._whole(self.stored[key], key[1]) for key in carried]
            source.line(f"{', '.join(carried.values())} = {', '.join(news)}")
            self.barrier()
        for (place, shape), name in carried.items():
            block = self.block(shape)
            source.line(
                f"tl.store({source.address(place, reading=False)} + {block.index}, {name}, {block.mask})"
            )
        self.text = source.module(working, [*names.values(), "table"], SIZES)

    def block(self, shape: Shape) -> Block:
        with self.source.before_loop():
            return super().block(shape)

    def fetch(self, load: Load, block: Block) -> str:
        source, buffer = self.source, load.place.buffer
        self.held.append(block.count if load.mode != "one" else 1)
        if buffer.kind != "stream" or buffer in self.written:
            return super().fetch(load, block)
        expression = self.reading(load, block, source.address(load.place, start="ahead"))
        coming = source.value(expression, once=True)
        self.top.append(f"{coming}_now, {coming} = {coming}, {expression}")
        return f"{coming}_now"

    def _initial(self, place: Place, shape: Shape) -> str:
        block = self.block(shape)
        self.held.append(block.count)
        address = self.source.address(place, reading=False)
        return self.source.value(self.reading(Load(place), block, address), once=True)

    def _whole(self, value: str, shape: Shape) -> str:
        """A value that is the same in all columns may be a scalar so far."""
        return value if shape == (1, 1) else f"tl.broadcast_to({value}, {self.block(shape).size})"

    def _matmul(self, matmul: Matmul, matrix: str) -> None:
        """Cut where its row was written and its result is read, so that neither leaves the registers."""
        source, rows = self.source, []
        written = [(place, width) for place, (runs, width) in self.stored if runs == 1]
        for start, width in _pieces(matmul.row, matmul.inner, written):
            block = self.block((1, width))
            value = self.value(load(width, matmul.row.shifted(start)), block, self.values)
            # The columns beyond a row's end may hold anything.
            rounded = f"tl.where(tl.arange(0, {block.count}) < {width}, {value}, 0).to(tl.{self.operand})"
            rows.append(((start, width), source.value(f"{rounded}.to(FLOAT)[None, :]")))

        read = [(x.attr.place, x.width) for x in self.loads if x.attr.mode == "each"]
        results = _pieces(matmul.result, matmul.columns, read)
        # Blocks of one shape are added up first, and then reduced together.
        terms: dict[Shape, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for (start, width), (row, value) in itertools.product(results, rows):
            weights = self._weights(matmul, matrix, row, (start, width))
            terms[power_of_two(row[1]), power_of_two(width)][start].append(f"{weights} * {value}")
        sums = defaultdict(list)
        for parts in terms.values():
            totals = self.reduced(["sum"] * len(parts), [" + ".join(part) for part in parts.values()], 1)
            for start, total in zip(parts, totals, strict=True):
                sums[start].append(total)

        for start, width in results:
            place, total = matmul.result.shifted(start), " + ".join(sums[start])
            x = ir.leaf("matmul", place, width)
            self.values[x, (1, width)] = source.value(total if width > 1 else f"tl.sum({total})")
            if matmul.addend:
                x += load(width, matmul.addend.shifted(start))
            self.run([FusedLoop(1, width, (Store(place, x),))])

    def _weights(self, matmul: Matmul, matrix: str, rows: tuple[int, int], columns: tuple[int, int]) -> str:
        """A block of the whole matrix, with zeros beyond its edges."""
        source = self.source
        with source.before_loop():
            k, n = (f"({start} + tl.arange(0, {power_of_two(width)}))" for start, width in (rows, columns))
            k, n = source.value(f"{k}[None, :]"), source.value(f"{n}[:, None]")
            inside = f"({k} < {sum(rows)}) & ({n} < {sum(columns)})"
            # A column to a thread, so that most of the summing needs no other thread.
            at = f"tl.multiple_of({k} * {matmul.columns} + {n}, [1, 1])"
            self.weights.append(power_of_two(rows[1]) * power_of_two(columns[1]))
            return source.value(f"tl.load({matrix} + {at}, {inside}, 0).to(FLOAT)")


def _pieces(whole: Place, width: int, parts: list[tuple[Place, int]]) -> list[tuple[int, int]]:
    """The (start, width) of the stretches of `whole` that lie between the ends of `parts`."""
    ends = {p.offset - whole.offset + n for p, size in parts if p.buffer == whole.buffer for n in (0, size)}
    return [
        (a, b - a)
        for a, b in itertools.pairwise(sorted({0, width, *(end for end in ends if 0 < end < width)}))
    ]
