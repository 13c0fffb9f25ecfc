"""The Triton source of a whole time loop, or of one of its phases."""

from ...passes.plan import FusedLoop, Matmul, Plan
from .elementwise import ElementwiseWriter
from .geometry import Geometry, power_of_two
from .source import KernelSource

SIZES = ("steps", "batch", "group_rows", "pitch", "stride", "reverse", "packed")
COUNTER_PITCH = 32  # integers, so that each thread group's counter has a cache line to itself

_HELPERS = '''\
@triton.jit
def group_barrier(counter, arrivals):
    """Wait for the thread group. Release and acquire make each worker's stores visible to the others."""
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")
    while tl.atomic_add(counter, 0, sem="acquire") < arrivals:
        pass


@triton.jit
def prefetch(pointers):
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
    )
'''


def phase_kernel(plan: Plan, fused_loops: tuple[FusedLoop, ...], working: str) -> str:
    """One phase's fused loops at step `t`, with a program to each row."""
    source = KernelSource(plan)
    source.prologue += ["row = tl.program_id(0).to(tl.int64)", "start = t.to(tl.int64) * pitch"]
    ElementwiseWriter(source).phase(fused_loops)
    return source.module(working, [], ["t", "pitch", "stride"])


class Renderer:
    """Types and precision go by Triton's names. `tile_rows` rows of the batch are multiplied at a time."""

    def __init__(
        self,
        plan: Plan,
        geometry: Geometry,
        working: str,
        operand: str,
        precision: str,
        tile_rows: int,
        chunked: bool,
    ) -> None:
        self.geometry, self.operand, self.precision, self.tile_rows = geometry, operand, precision, tile_rows
        self.source = source = KernelSource(plan, chunked=chunked)
        self.weights = {weight: f"w{i}" for i, weight in enumerate(geometry.tiles)}
        group_size = geometry.group_size
        source.prologue += [
            f"thread_group = tl.program_id(0) // {group_size}",
            f"worker = tl.program_id(0) % {group_size}",
            "first = thread_group.to(tl.int64) * group_rows",
            "arrivals = 0",
        ]
        with source.block("for n in range(steps):"):
            source.line("t = tl.where(reverse != 0, steps - 1 - n, n)")
            source.line("start = tl.load(table + 2 * t, packed != 0, t.to(tl.int64) * pitch)")
            source.line(
                "last = tl.minimum(first + group_rows, tl.load(table + 2 * t + 1, packed != 0, batch))"
            )
            self._prefetch(plan)
            shared_work = False  # whether the last phase wrote rows that belong to other workers
            for matmuls, fused_loops in plan.phases:
                if matmuls:
                    self._barrier()
                    for matmul in matmuls:
                        self._matmul(matmul)
                    shared_work = True
                if fused_loops:
                    self._barrier(shared_work)
                    with source.block(f"for row in range(first + worker, last, {group_size}):"):
                        ElementwiseWriter(source).phase(fused_loops)
                    shared_work = False

        source.helpers["group_barrier"] = _HELPERS
        self.text = source.module(working, [*self.weights.values(), "table", "counters"], SIZES)

    def _barrier(self, whole_group: bool = True) -> None:
        if whole_group and self.geometry.group_size > 1:
            self.source.line(f"arrivals += {self.geometry.group_size}")
            self.source.line(f"group_barrier(counters + thread_group * {COUNTER_PITCH}, arrivals)")
        else:
            self.source.line("tl.debug_barrier()")

    def _prefetch(self, plan: Plan) -> None:
        """Fetch the next step's inputs from device memory while this one runs."""
        first_output = len(plan.arguments) - len(self.geometry.loop.step.outputs)
        streams = [b for b in plan.arguments[:first_output] if b.kind == "stream" and b.width <= 8192]
        if streams:
            self.source.line("ahead = start + tl.where(reverse != 0, -pitch, pitch)")
            with (
                self.source.block("if (packed == 0) & (n + 1 < steps):"),
                self.source.block(f"for row in range(first + worker, last, {self.geometry.group_size}):"),
            ):
                for b in streams:
                    lines = power_of_two(-(-b.width // 32))  # one address in each cache line is enough
                    columns = f"tl.minimum(tl.arange(0, {lines}) * 32, {b.width - 1})"
                    row = f"a{b.number} + (ahead + row * stride) * {b.width}"
                    self.source.line(f"prefetch({row} + {columns})")

    def _matmul(self, matmul: Matmul) -> None:
        """Weights are the left operand, whose tiles are the tall ones: result = (Wᵀ · rowsᵀ)ᵀ."""
        source, geometry, tile = self.source, self.geometry, self.geometry.tiles[matmul.weight]
        # What belongs to a resident tile is computed once, before the time loop.
        resident = geometry.resident
        if resident:
            number, header = f"tl.minimum(worker, {tile.total - 1})", f"if worker < {tile.total}:"
        else:
            number, header = "tile", f"for tile in range(worker, {tile.total}, {geometry.group_size}):"
        _, _, depth = geometry.padded_shape(matmul.weight)
        across, lines = tile.total // matmul.weight.groups, f"tl.arange(0, {tile.width})"
        with source.block(header):
            group = source.value(f"{number} // {across}", once=resident)
            columns = source.value(f"({number} % {across} * {tile.width} + {lines})[:, None]", once=resident)
            start = f"{self.weights[matmul.weight]} + tl.cast({number}, tl.int64) * {tile.width * depth}"
            weights = source.value(f"{start} + {lines}[:, None] * {depth}", once=resident)
            with source.block(f"for top in range(first, last, {self.tile_rows}):"):
                rows = source.value(f"(top + tl.arange(0, {self.tile_rows}))[None, :]")
                inside = source.value(f"({rows} < last) & ({columns} < {matmul.columns})")
                at = source.value(f"{group} * {matmul.columns} + {columns}")
                addend = matmul.addend and source.value(
                    f"tl.load({source.address(matmul.addend, rows)} + {at}, {inside}, 0)"
                )
                total = self._dot(matmul, weights, group, rows)
                result = f"{total} + {addend}" if addend else total
                source.line(f"tl.store({source.address(matmul.result, rows)} + {at}, {result}, {inside})")

    def _dot(self, matmul: Matmul, weights: str, group: str, rows: str) -> str:
        """One tile times some rows, a chunk of the inner axis at a time."""
        source, geometry, tile = self.source, self.geometry, self.geometry.tiles[matmul.weight]
        total = source.value(f"tl.zeros([{tile.width}, {self.tile_rows}], FLOAT)")

        def operands(start: int | str, size: int) -> str:
            inner = f"({start} + tl.arange(0, {size}))"
            address = f"{source.address(matmul.row, rows)} + {group} * {tile.inner} + {inner}[:, None]"
            inside = f"({rows} < last) & ({inner}[:, None] < {tile.inner})"
            left = source.value(f"tl.load({weights} + {inner}[None, :])", once=geometry.resident)
            right = source.value(f"tl.load({address}, {inside}, 0).to(tl.{self.operand})")
            return f"{left}, {right}"

        def accumulate(pair: str) -> None:
            source.line(f'{total} = tl.dot({pair}, {total}, "{self.precision}", out_dtype=FLOAT)')

        if geometry.resident:
            # All loads come first, so that their latency is paid once.
            pairs = [operands(sum(tile.chunks[:i]), size) for i, size in enumerate(tile.chunks)]
            for pair in pairs:
                accumulate(pair)
        else:
            _, _, depth = geometry.padded_shape(matmul.weight)
            chunk = max(32, geometry.streamed_chunk * 32 // max(32, self.tile_rows))  # shorter for more rows
            with source.block(f"for k in range(0, {depth}, {chunk}):"):
                accumulate(operands("k", chunk))
        return total
