"""The Triton source of a whole time loop."""

from ...compiler.plan import Plan, Product
from .geometry import Geometry, power_of_two
from .source import Source
from .sweeps import RowPhase

SIZES = ("steps", "batch", "team_rows", "pitch", "stride", "reverse", "packed")

_HELPERS = '''\
@triton.jit
def meet(counter, arrivals):
    """Wait for the team. Release and acquire make each member's stores visible to the others."""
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


class Renderer:
    """Types and precision go by Triton's names. `tile_rows` rows of the batch are multiplied at a time."""

    def __init__(
        self, plan: Plan, geometry: Geometry, working: str, operand: str, precision: str, tile_rows: int
    ) -> None:
        self.geometry, self.operand, self.precision, self.tile_rows = geometry, operand, precision, tile_rows
        self.source = source = Source(plan)
        self.weights = {weight: f"w{i}" for i, weight in enumerate(geometry.tiles)}
        members = geometry.members
        source.prologue += [
            f"team = tl.program_id(0) // {members}",
            f"member = tl.program_id(0) % {members}",
            "first = team.to(tl.int64) * team_rows",
            "arrivals = 0",
        ]
        with source.block("for n in range(steps):"):
            source.line("t = tl.where(reverse != 0, steps - 1 - n, n)")
            source.line("start = tl.load(table + 2 * t, packed != 0, t.to(tl.int64) * pitch)")
            source.line(
                "last = tl.minimum(first + team_rows, tl.load(table + 2 * t + 1, packed != 0, batch))"
            )
            self._prefetch(plan)
            shared_work = False  # whether the last phase wrote rows that belong to other members
            for products, sweeps in plan.phases:
                if products:
                    self._meet()
                    for product in products:
                        self._product(product)
                    shared_work = True
                if sweeps:
                    self._meet(shared_work)
                    with source.block(f"for row in range(first + member, last, {members}):"):
                        RowPhase(source, sweeps)
                    shared_work = False

        source.helpers["meet"] = _HELPERS
        self.text = source.module(working, [*self.weights.values(), "table", "counters"], SIZES)

    def _meet(self, whole_team: bool = True) -> None:
        if whole_team and self.geometry.members > 1:
            self.source.line(f"arrivals += {self.geometry.members}")
            self.source.line("meet(counters + team * 32, arrivals)")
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
                self.source.block(f"for row in range(first + member, last, {self.geometry.members}):"),
            ):
                for b in streams:
                    columns = (
                        f"tl.minimum(tl.arange(0, {power_of_two(-(-b.width // 32))}) * 32, {b.width - 1})"
                    )
                    self.source.line(
                        f"prefetch(a{b.number} + (ahead + row * stride) * {b.width} + {columns})"
                    )

    def _product(self, product: Product) -> None:
        """Weights are the left operand, whose tiles are the tall ones: result = (Wᵀ · rowsᵀ)ᵀ."""
        source, geometry, tile = self.source, self.geometry, self.geometry.tiles[product.weight]
        resident, across = geometry.resident, tile.total // product.weight.groups
        number = f"tl.minimum(member, {tile.total - 1})" if resident else "tile"
        mine = f"for tile in range(member, {tile.total}, {geometry.members}):"
        with source.block(f"if member < {tile.total}:" if resident else mine):
            depth, lines = geometry.padded_shape(product.weight)[2], f"tl.arange(0, {tile.width})"
            group = source.value(f"{number} // {across}", once=resident)
            columns = source.value(f"({number} % {across} * {tile.width} + {lines})[:, None]", once=resident)
            first_line = (
                f"{self.weights[product.weight]} + tl.cast({number}, tl.int64) * {tile.width * depth}"
            )
            weights = source.value(f"{first_line} + {lines}[:, None] * {depth}", once=resident)
            with source.block(f"for top in range(first, last, {self.tile_rows}):"):
                rows = source.value(f"(top + tl.arange(0, {self.tile_rows}))[None, :]")
                inside = source.value(f"({rows} < last) & ({columns} < {product.columns})")
                at = source.value(f"{group} * {product.columns} + {columns}")
                addend = product.addend and source.value(
                    f"tl.load({source.address(product.addend, rows)} + {at}, {inside}, 0)"
                )
                total = source.value(f"tl.zeros([{tile.width}, {self.tile_rows}], FLOAT)")

                def operands(start: str, size: int) -> str:
                    inner = f"({start} + tl.arange(0, {size}))"
                    address = (
                        f"{source.address(product.row, rows)} + {group} * {tile.inner} + {inner}[:, None]"
                    )
                    loaded = f"tl.load({address}, ({rows} < last) & ({inner}[:, None] < {tile.inner}), 0)"
                    left = source.value(f"tl.load({weights} + {inner}[None, :])", once=resident)
                    return f"{left}, {source.value(f'{loaded}.to(tl.{self.operand})')}"

                dot = f'{total} = tl.dot({{}}, {total}, "{self.precision}", out_dtype=FLOAT)'
                if resident:
                    for pair in [operands(str(sum(tile.chunks[:i])), n) for i, n in enumerate(tile.chunks)]:
                        source.line(dot.format(pair))
                else:
                    chunk = max(32, geometry.streamed_chunk * 32 // max(32, self.tile_rows))
                    with source.block(f"for k in range(0, {depth}, {chunk}):"):
                        source.line(dot.format(operands("k", chunk)))
                result = f"{total} + {addend}" if addend else total
                source.line(f"tl.store({source.address(product.result, rows)} + {at}, {result}, {inside})")
