"""The Triton source of a phase's fused loops over one row.

A program holds a whole fused loop in registers, so later ones take values from there, not from memory.
Only a fused loop too wide for that becomes a loop.
"""

from collections.abc import Sequence

from ... import ir
from ...ir import Node
from ...passes.plan import ACCUMULATIONS, INDICES, Buffer, FusedLoop, Load, Place, Store
from .functions import HELPERS, POINTWISE
from .geometry import power_of_two
from .source import KernelSource

_WIDEST = 4096
_COMBINE = {"sum": "{} + {}", "max": POINTWISE["maximum"]}
Shape = tuple[int, int]


class Block:
    """The indices of the part of a fused loop that is in registers at once. A single number is a scalar."""

    def __init__(self, source: KernelSource, shape: Shape, looped: bool) -> None:
        runs, width = self.shape = shape
        columns, rows = _block_size(shape)
        self.size = [rows, columns] if runs > 1 else [columns]
        self.count = rows * columns
        column = f"column + tl.arange(0, {columns})" if looped else f"tl.arange(0, {columns})"
        self.run = source.value(f"{'run + ' * looped}tl.arange(0, {rows})") if runs > 1 else "0"
        if runs > 1:
            self.index = source.value(f"{self.run}[:, None] * {width} + ({column})[None, :]")
            self.mask = source.value(f"({self.run}[:, None] < {runs}) & (({column})[None, :] < {width})")
        elif width > 1:
            self.index = source.value(_columns(column, width))
            self.mask = source.value(f"{self.index} < {width}")
        else:
            self.index, self.mask = "0", "None"


def _columns(indices: str, width: int) -> str:
    """Loads of differing alignment would get differing layouts, and converting between those is slow."""
    return f"tl.max_contiguous({indices}, 1)" if width % 4 else indices


def _block_size(shape: Shape) -> tuple[int, int]:
    columns = min(power_of_two(shape[1]), _WIDEST)
    return columns, min(power_of_two(shape[0]), _WIDEST // columns)


def is_wide(shape: Shape) -> bool:
    return power_of_two(shape[0]) * power_of_two(shape[1]) > _WIDEST


def _combined(kind: str | None, a: str, b: str) -> str:
    return _COMBINE[kind or ""].format(a, b)


def _neutral(kind: str | None) -> str:
    return f'float("{ACCUMULATIONS[kind or ""][0]}")'


class ElementwiseWriter:
    """Writes fused loops, and remembers which of their values are in registers."""

    def __init__(self, source: KernelSource) -> None:
        self.source = source
        # The variables that hold what has been computed, and what has been stored.
        self.values: dict[tuple[Node, Shape], str] = {}
        self.stored: dict[tuple[Place, Shape], str] = {}
        self.pending: set[Buffer] = set()  # written since the last barrier
        self._blocks: dict[Shape, Block] = {}

    def block(self, shape: Shape) -> Block:
        if shape not in self._blocks:
            self._blocks[shape] = Block(self.source, shape, looped=False)
        return self._blocks[shape]

    def phase(self, fused_loops: Sequence[FusedLoop]) -> None:
        """All that is already in memory is asked for first, so that its latency is paid once."""
        written = {store.place.buffer for fused in fused_loops for store in fused.stores}
        for fused in (fused for fused in fused_loops if not is_wide(fused.shape)):
            for x in ir.walk(store.value for store in fused.stores):
                buffer = x.attr.place.buffer if x.op == "load" else None
                if buffer and (buffer not in written or buffer.kind == "row"):  # states change at the end
                    self.value(x, self.block(fused.shape), self.values)
        self.run(fused_loops)

    def run(self, fused_loops: Sequence[FusedLoop]) -> None:
        committing = False
        for fused in fused_loops:
            if not committing and any(store.place.buffer.kind == "row" for store in fused.stores):
                committing = True
                self.barrier()  # every thread has read the old states
            (self._wide_loop if is_wide(fused.shape) else self._fused_loop)(fused)

    def barrier(self) -> None:
        self.source.line("tl.debug_barrier()")
        self.pending.clear()

    def _fused_loop(self, fused: FusedLoop) -> None:
        block = self.block(fused.shape)
        values = self._stores(fused, block, self.values, {})
        self.stored.update({(s.place, block.shape): v for s, v in values.items() if not s.reduction})
        self._reduce({s: v for s, v in values.items() if s.reduction}, block)
        self.pending.update(store.place.buffer for store in fused.stores)

    def _wide_loop(self, fused: FusedLoop) -> None:
        source, (columns, rows) = self.source, _block_size(fused.shape)
        self.barrier()
        with source.block(f"for run in range(0, {fused.runs}, {rows}):"):
            size = [rows, columns] if fused.runs > 1 else [columns]
            totals = {
                store: source.value(f"tl.full({size}, {_neutral(store.reduction)}, FLOAT)")
                for store in fused.stores
                if store.reduction
            }
            carries = {
                store: source.value(f"tl.full({[*size[:-1], 1]}, {_neutral(store.scan)}, tl.float64)")
                for store in fused.stores
                if store.scan
            }
            with source.block(f"for column in range(0, {fused.width}, {columns}):"):
                block = Block(source, fused.shape, looped=True)
                values = self._stores(fused, block, {}, carries)
                for store, total in totals.items():
                    source.line(f"{total} = {_combined(store.reduction, total, values[store])}")
            block.run = f"(run + tl.arange(0, {rows}))"
            self._reduce(totals, block, keep=False)
        self.pending.update(store.place.buffer for store in fused.stores)

    def _stores(
        self, fused: FusedLoop, block: Block, known: dict, carries: dict[Store, str]
    ) -> dict[Store, str]:
        """Write the plain stores. For reductions, return what is to be reduced."""
        values = {store: self.value(store.value, block, known) for store in fused.stores}
        for store, value in values.items():
            if store.reduction:
                values[store] = self.source.value(
                    f"tl.where({block.mask}, {value}, {_neutral(store.reduction)})"
                )
                continue
            if store.scan:
                values[store] = self._scan(store.scan, value, block, carries.get(store))
            self._write(store.place, block.index, values[store], block.mask)
        return values

    def _scan(self, kind: str, value: str, block: Block, carry: str | None) -> str:
        """In double precision, as on the CPU. `carry` holds the totals of a wide row's earlier blocks."""
        source, axis = self.source, len(block.size) - 1
        terms = f"tl.where({block.mask}, {value}, {_neutral(kind)}).to(tl.float64)"
        totals = source.value(f"tl.{kind}({terms}, {axis})")
        if carry:
            totals = source.value(POINTWISE[ACCUMULATIONS[kind][1]].format(carry, totals))
            last = f"tl.arange(0, {block.size[-1]}) == {block.size[-1] - 1}"
            source.line(f"{carry} = tl.sum(tl.where({last}, {totals}, 0), {axis}, keep_dims=True)")
        return source.value(f"{totals}.to(FLOAT)")

    def _write(self, place: Place, index: str, value: str, mask: str) -> None:
        address = self.source.address(place, reading=False)
        self.source.line(f"tl.store({address} + {index}, {value}, {mask})", writes=place.buffer)

    def _reduce(self, values: dict[Store, str], block: Block, keep: bool = True) -> None:
        if not values:
            return
        runs, kinds = block.shape[0], [store.reduction or "" for store in values]
        results = self.reduced(kinds, list(values.values()), len(block.size) - 1)
        for store, result in zip(values, results, strict=True):
            if runs > 1:
                self._write(store.place, block.run, result, f"{block.run} < {runs}")
            else:
                self._write(store.place, "0", result, "None")
                if keep:
                    self.stored[store.place, (1, 1)] = result

    def reduced(self, kinds: list[str], operands: list[str], axis: int) -> list[str]:
        """Several reductions go together, since each costs a barrier."""
        source, count = self.source, range(len(kinds))
        name = "_".join(["combine", *kinds])
        parts = (_combined(kind, f"a{i}", f"b{i}") for i, kind in enumerate(kinds))
        parameters = ", ".join(f"{side}{i}" for side in "ab" for i in count)
        source.helpers[name] = f"@triton.jit\ndef {name}({parameters}):\n    return {', '.join(parts)}"
        results = source.value(f"tl.reduce(({', '.join(operands)}), {axis}, {name})")
        return [source.value(f"{results}[{i}]") for i in count] if len(kinds) > 1 else [results]

    def value(self, root: Node, block: Block, known: dict) -> str:
        for x in ir.walk([root]):
            if (x, block.shape) in known:
                continue
            if x.op == "load":
                known[x, block.shape] = self._load(x.attr, block)
            elif x.op == "take":
                known[x, block.shape] = self._take(x, known[x.args[1], block.shape], block)
            else:
                if x.op in HELPERS:
                    self.source.helpers[x.op] = HELPERS[x.op]
                known[x, block.shape] = self.source.value(
                    POINTWISE[x.op].format(*(known[a, block.shape] for a in x.args))
                )
        return known[root, block.shape]

    def _take(self, x: Node, index: str, block: Block) -> str:
        place, (size, width, lines), runs = x.args[0].attr.place, x.attr, block.shape[0]
        if place.buffer in self.pending:
            self.barrier()
        position = f"tl.where({index} > 0, tl.minimum({index}, {size - 1}), 0).to(tl.int64)"  # NaN gives 0
        line = f"{block.index} // {runs // lines * width}"
        at = f"({line} * {size} + {position}) * {width} + {block.index} % {width}"
        return self.source.value(f"tl.load({self.source.address(place)} + {at}, {block.mask})")

    def _load(self, load: Load, block: Block) -> str:
        key = load.place, block.shape if load.mode == "each" else (1, 1)
        if load.mode in ("each", "one") and key in self.stored:
            return self.stored[key]
        if load.place.buffer in self.pending:
            self.barrier()
        return self.fetch(load, block)

    def fetch(self, load: Load, block: Block) -> str:
        """From memory. What is the same at all steps and rows is read once, if it is small."""
        source, (runs, width) = self.source, block.shape
        address = source.address(load.place)
        small = load.mode == "one" or (load.mode == "each" and runs == 1 and width <= 1024)
        if not small or load.place.buffer.kind not in ("shared", "constants"):
            return source.value(self.reading(load, block, address))
        with source.before_loop():
            whole = Block(source, block.shape if load.mode == "each" else (1, 1), looped=False)
            return source.value(self.reading(load, whole, address))

    def reading(self, load: Load, block: Block, address: str) -> str:
        runs = block.shape[0]
        if (
            load.mode == "one"
            or (load.mode == "each" and block.shape == (1, 1))
            or (load.mode, runs) == ("run", 1)
        ):
            return f"tl.load({address})"
        if load.mode == "run":
            return f"tl.load({address} + {block.run}[:, None], {block.run}[:, None] < {runs}, 0)"
        if load.mode == "gather":
            table = self.source.address(Place(INDICES, load.table))
            return f"tl.load({address} + tl.load({table} + {block.index}, {block.mask}), {block.mask})"
        return f"tl.load({address} + {block.index}, {block.mask}, 0)"
