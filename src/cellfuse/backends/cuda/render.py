"""The Triton source of a whole time loop."""

from typing import NamedTuple

from ...compiler.plan import Plan, Product
from .geometry import WARPS, Geometry, Tile, power_of_two
from .source import Source
from .sweeps import RowPhase

SIZES = ("steps", "batch", "team_rows", "pitch", "stride", "reverse", "packed")
STREAMED_CHUNK = 128

_HEADER = '''\
import triton
import triton.language as tl
from triton.language.extra import libdevice

FLOAT = tl.constexpr(tl.{float})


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


class Numbers(NamedTuple):
    """Triton's names for the working type, the operands' type and the products' precision."""

    float: str
    operand: str
    precision: str


class Renderer:
    """`tile_rows` rows of the batch are multiplied at a time."""

    def __init__(self, plan: Plan, geometry: Geometry, numbers: Numbers, tile_rows: int) -> None:
        self.geometry, self.numbers, self.tile_rows = geometry, numbers, tile_rows
        self.source = source = Source(plan)
        self.weights = {weight: f"w{i}" for i, weight in enumerate(geometry.tiles)}
        self.held: dict[tuple[str, int], str] = {}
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

        strides = [
            f"{name}_{axis}" for name in self.weights.values() for axis in ("group", "inner", "column")
        ]
        self.integers = [*SIZES, *strides]
        self.pointers = [*(f"a{b.number}" for b in plan.arguments), *self.weights.values()]
        self.pointers += ["scratch", "constants", "indices", "table", "counters"]
        self.text = "\n".join(
            [
                _HEADER.format(float=numbers.float),
                *(f"\n{helper}\n" for helper in source.helpers.values()),
                f"\n@triton.jit(do_not_specialize={self.integers})",
                f"def loop({', '.join(self.pointers + self.integers)}):",
                *source.body(),
                "",
            ]
        )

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
        source, tile, resident = self.source, self.geometry.tiles[product.weight], self.geometry.resident
        across = tile.count // product.weight.groups
        number = "member" if resident else "tile"
        members = self.geometry.members
        with source.block(
            f"if member < {tile.count}:"
            if resident
            else f"for tile in range(member, {tile.count}, {members}):"
        ):
            group = source.value(f"{number} // {across}", once=resident)
            columns = source.value(
                f"{number} % {across} * {tile.width} + tl.arange(0, {tile.width})", once=resident
            )
            with source.block(f"for top in range(first, last, {self.tile_rows}):"):
                rows = source.value(f"top + tl.arange(0, {self.tile_rows})")
                inside = source.value(f"({rows} < last)[None, :] & ({columns} < {product.columns})[:, None]")
                at = source.value(f"({group} * {product.columns} + {columns})[:, None]")
                addend = "0"
                if product.addend:
                    address = source.address(product.addend, f"{rows}[None, :]")
                    addend = source.value(f"tl.load({address} + {at} + 0 * {rows}[None, :], {inside}, 0)")
                total = (self._held_product if resident else self._streamed_product)(
                    product, tile, group, columns, rows
                )
                result = source.address(product.result, f"{rows}[None, :]")
                source.line(f"tl.store({result} + {at}, {total} + {addend}, {inside})")

    def _rows(self, product: Product, group: str, rows: str, inner: str, inner_size: int) -> str:
        """`inner` and `rows` are index tensors that broadcast against each other."""
        address = f"{self.source.address(product.row, rows)} + {group} * {inner_size} + {inner}"
        loaded = f"tl.load({address}, ({rows} < last) & ({inner} < {inner_size}), 0)"
        return self.source.value(f"{loaded}.to(tl.{self.numbers.operand})")

    def _dot(self, weights: str, rows: str, total: str | None) -> str:
        return (
            f'tl.dot({weights}, {rows}, {total}, input_precision="{self.numbers.precision}", out_dtype=FLOAT)'
        )

    def _held_product(self, product: Product, tile: Tile, group: str, columns: str, rows: str) -> str:
        """Where the tile is narrow, each warp takes a stretch of the inner axis, and their sums are added."""
        source, name = self.source, self.weights[product.weight]
        by_warps = (
            tile.chunks[-1] >= 16 * WARPS and tile.width < 16 * WARPS and self.numbers.float == "float32"
        )
        operands, start = [], 0
        for chunk in tile.chunks:
            if by_warps:
                each = chunk // WARPS
                inner = f"({start} + tl.arange(0, {WARPS})[:, None] * {each} + tl.arange(0, {each})[None, :])"
                k, column, k_of_rows, row = (
                    f"{inner}[:, None, :]",
                    f"{columns}[None, :, None]",
                    f"{inner}[:, :, None]",
                    f"{rows}[None, None, :]",
                )
            else:
                inner = f"({start} + tl.arange(0, {chunk}))"
                k, column, k_of_rows, row = (
                    f"{inner}[None, :]",
                    f"{columns}[:, None]",
                    f"{inner}[:, None]",
                    f"{rows}[None, :]",
                )
            if (name, start) not in self.held:
                address = f"{name} + {group} * {name}_group + {k} * {name}_inner + {column} * {name}_column"
                mask = f"({k} < {tile.inner}) & ({column} < {product.columns}) & (member < {tile.count})"
                self.held[name, start] = source.value(
                    f"tl.load({address}, {mask}, 0).to(tl.{self.numbers.operand})", once=True
                )
            operands.append((self.held[name, start], self._rows(product, group, row, k_of_rows, tile.inner)))
            start += chunk
        total = None
        for weights, loaded in operands:
            total = source.value(self._dot(weights, loaded, total))
        return f"tl.sum({total}, 0)" if by_warps else str(total)

    def _streamed_product(self, product: Product, tile: Tile, group: str, columns: str, rows: str) -> str:
        """The weights come padded with zeros, as `[group, column, inner]`."""
        source, name = self.source, self.weights[product.weight]
        height, depth = padded_shape(product, tile)
        total = source.value(f"tl.zeros([{tile.width}, {self.tile_rows}], FLOAT)")
        with source.block(f"for k in range(0, {depth}, {STREAMED_CHUNK}):"):
            inner = source.value(f"k + tl.arange(0, {STREAMED_CHUNK})")
            line = f"({group} * {height} + {columns}).to(tl.int64)[:, None] * {depth}"
            weights = source.value(f"tl.load({name} + {line} + {inner}[None, :])")
            loaded = self._rows(product, group, f"{rows}[None, :]", f"{inner}[:, None]", tile.inner)
            source.line(f"{total} = {self._dot(weights, loaded, total)}")
        return total


def padded_shape(product: Product, tile: Tile) -> tuple[int, int]:
    return -(-product.columns // tile.width) * tile.width, -(-tile.inner // STREAMED_CHUNK) * STREAMED_CHUNK
