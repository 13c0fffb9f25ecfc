"""The Triton source of a phase's sweeps over one row.

A program holds a whole sweep in registers, so later sweeps take values from there rather than from memory.
Only a sweep too wide for that becomes a loop.
"""

from ...compiler import ir
from ...compiler.ir import Node
from ...compiler.plan import INDICES, Buffer, Load, Place, Store, Sweep
from .geometry import power_of_two
from .source import Source

_WIDEST = 4096
_LIBRARY = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "atan", "erf", "floor")
_POINTWISE = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "{} * -1",
    "lt": "({} < {}).to(FLOAT)",
    "le": "({} <= {}).to(FLOAT)",
    "eq": "({} == {}).to(FLOAT)",
    "where": "tl.where({} != 0, {}, {})",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "abs": "tl.abs({})",
    "round": "libdevice.rint({})",
    "pow": "libdevice.pow(*tl.broadcast({}, {}))",
    "sigmoid": "1 / (1 + libdevice.exp(-{}))",
    **{name: f"libdevice.{name}({{}})" for name in _LIBRARY},
}
_NEUTRAL = {"sum": "0", "max": 'float("-inf")'}
Shape = tuple[int, int]


class _Block:
    """The indices of the part of a sweep that is in registers at once. A single number is a scalar."""

    def __init__(self, source: Source, shape: Shape, looped: bool) -> None:
        runs, width = self.shape = shape
        columns, rows = _block_size(shape)
        self.size = [rows, columns] if runs > 1 else [columns]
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


def _is_wide(shape: Shape) -> bool:
    return power_of_two(shape[0]) * power_of_two(shape[1]) > _WIDEST


def _combined(store: Store, a: str, b: str) -> str:
    return _POINTWISE["add" if store.reduction == "sum" else "maximum"].format(a, b)


class RowPhase:
    def __init__(self, source: Source, sweeps: tuple[Sweep, ...]) -> None:
        self.source = source
        self.written = {store.place.buffer for sweep in sweeps for store in sweep.stores}
        # The variables that hold what has been computed, and what has been stored.
        self.values: dict[tuple[Node, Shape], str] = {}
        self.stored: dict[tuple[Place, Shape], str] = {}
        self.unsettled: set[Buffer] = set()  # written since the threads last met
        shapes = dict.fromkeys(sweep.shape for sweep in sweeps)
        self.blocks = {shape: _Block(source, shape, looped=False) for shape in shapes if not _is_wide(shape)}
        for sweep in sweeps:
            if sweep.shape in self.blocks:
                self._load_early(sweep)
        committing = False
        for sweep in sweeps:
            if not committing and any(store.place.buffer.kind == "row" for store in sweep.stores):
                committing = True
                self._settle()  # every thread has read the old states
            if sweep.shape in self.blocks:
                self._sweep(sweep)
            else:
                self._wide_sweep(sweep)

    def _load_early(self, sweep: Sweep) -> None:
        """All that is already in memory is asked for at once, so that its latency is paid once."""
        for x in ir.walk(store.value for store in sweep.stores):
            if x.op == "load":
                buffer = x.attr.place.buffer
                if buffer not in self.written or buffer.kind == "row":  # states change only at the end
                    self._value(x, self.blocks[sweep.shape], self.values)

    def _settle(self) -> None:
        self.source.line("tl.debug_barrier()")
        self.unsettled.clear()

    def _sweep(self, sweep: Sweep) -> None:
        block = self.blocks[sweep.shape]
        values = self._stores(sweep, block, self.values)
        self.stored.update({(s.place, block.shape): v for s, v in values.items() if not s.reduction})
        self._reduce({s: v for s, v in values.items() if s.reduction}, block)
        self.unsettled.update(store.place.buffer for store in sweep.stores)

    def _wide_sweep(self, sweep: Sweep) -> None:
        source, (columns, rows) = self.source, _block_size(sweep.shape)
        self._settle()
        with source.block(f"for run in range(0, {sweep.runs}, {rows}):"):
            size = [rows, columns] if sweep.runs > 1 else [columns]
            totals = {
                store: source.value(f"tl.full({size}, {_NEUTRAL[store.reduction]}, FLOAT)")
                for store in sweep.stores
                if store.reduction
            }
            with source.block(f"for column in range(0, {sweep.width}, {columns}):"):
                block = _Block(source, sweep.shape, looped=True)
                values = self._stores(sweep, block, {})
                for store, total in totals.items():
                    source.line(f"{total} = {_combined(store, total, values[store])}")
            block.run = f"(run + tl.arange(0, {rows}))"
            self._reduce(totals, block, keep=False)
        self.unsettled.update(store.place.buffer for store in sweep.stores)

    def _stores(self, sweep: Sweep, block: _Block, known: dict) -> dict[Store, str]:
        """Write the plain stores. For reductions, return what is to be reduced."""
        values = {store: self._value(store.value, block, known) for store in sweep.stores}
        for store, value in values.items():
            if store.reduction:
                values[store] = self.source.value(
                    f"tl.where({block.mask}, {value}, {_NEUTRAL[store.reduction]})"
                )
            else:
                self._write(store.place, block.index, value, block.mask)
        return values

    def _write(self, place: Place, index: str, value: str, mask: str) -> None:
        address = self.source.address(place, reading=False)
        self.source.line(f"tl.store({address} + {index}, {value}, {mask})", writes=place.buffer)

    def _reduce(self, values: dict[Store, str], block: _Block, keep: bool = True) -> None:
        """All of a sweep's reductions go together, since each makes the threads meet."""
        if not values:
            return
        source, count = self.source, range(len(values))
        name = "_".join(["combine", *(store.reduction or "" for store in values)])
        parts = (_combined(store, f"a{i}", f"b{i}") for i, store in enumerate(values))
        parameters = ", ".join(f"{side}{i}" for side in "ab" for i in count)
        source.helpers[name] = f"@triton.jit\ndef {name}({parameters}):\n    return {', '.join(parts)}"
        operands = f"({', '.join(values.values())})"
        results = source.value(f"tl.reduce({operands}, {len(block.size) - 1}, {name})")
        runs = block.shape[0]
        for i, store in enumerate(values):
            result = source.value(f"{results}[{i}]") if len(values) > 1 else results
            if runs > 1:
                self._write(store.place, block.run, result, f"{block.run} < {runs}")
            else:
                self._write(store.place, "0", result, "None")
                if keep:
                    self.stored[store.place, (1, 1)] = result

    def _value(self, root: Node, block: _Block, known: dict) -> str:
        for x in ir.walk([root]):
            if (x, block.shape) in known:
                continue
            if x.op == "load":
                known[x, block.shape] = self._load(x.attr, block)
            else:
                known[x, block.shape] = self.source.value(
                    _POINTWISE[x.op].format(*(known[a, block.shape] for a in x.args))
                )
        return known[root, block.shape]

    def _load(self, load: Load, block: _Block) -> str:
        source, (place, mode, table) = self.source, load
        shape = block.shape if mode == "each" else (1, 1)
        if mode in ("each", "one") and (place, shape) in self.stored:
            return self.stored[place, shape]
        if place.buffer in self.unsettled:
            self._settle()
        address, (runs, width) = source.address(place), block.shape
        invariant = place.buffer.kind in ("shared", "constants")
        if mode == "one" or (mode == "each" and block.shape == (1, 1)):
            return source.value(f"tl.load({address})", once=invariant)
        if mode == "run":
            return source.value(
                f"tl.load({address} + {block.run}[:, None], {block.run}[:, None] < {runs}, 0)"
                if runs > 1
                else f"tl.load({address})"
            )
        if mode == "gather":
            index = f"tl.load({source.address(Place(INDICES, table))} + {block.index}, {block.mask})"
            return source.value(f"tl.load({address} + {index}, {block.mask})")
        if invariant and runs == 1 and width <= 1024:
            columns = source.value(_columns(f"tl.arange(0, {block.size[0]})", width), once=True)
            return source.value(f"tl.load({address} + {columns}, {columns} < {width}, 0)", once=True)
        return source.value(f"tl.load({address} + {block.index}, {block.mask}, 0)")
