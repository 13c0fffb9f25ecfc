"""The machine code of a plan's sweeps: vector loops along one row."""

import math
from collections.abc import Callable

from ...compiler import ir
from ...compiler.ir import Node
from ...compiler.plan import INDICES, Place, Sweep
from .emit import Function, Pointer, Value, Variable
from .functions import POINTWISE

_COMBINE = {"sum": (0.0, POINTWISE["add"]), "max": (-math.inf, POINTWISE["maximum"])}


def emit_sweep(
    f: Function, sweep: Sweep, address: Callable[[Place], Pointer], element: str, lanes: int
) -> None:
    nodes = ir.walk(store.value for store in sweep.stores)
    if sweep.width > lanes:  # gates are long chains of dependent instructions, so two go side by side
        lanes *= 2
    with f.loop(0, sweep.runs) as run:
        totals = {
            store: Variable(f.constant(_COMBINE[store.reduction][0], element, lanes))
            for store in sweep.stores
            if store.reduction
        }
        values: dict[Node, Value] = {}
        for x in nodes:
            if x.op == "load" and x.attr.mode in ("one", "run"):
                values[x] = (address(x.attr.place) + (run if x.attr.mode == "run" else 0)).load().splat(lanes)
        varying = [x for x in nodes if x not in values]

        def body(column: Value, count: int) -> None:
            at, mask = run * sweep.width + column, None if count == lanes else f.first_lanes(count, lanes)
            for x in varying:
                if x.op != "load":
                    values[x] = POINTWISE[x.op](*(values[arg] for arg in x.args))
                elif x.attr.mode == "each":
                    values[x] = (address(x.attr.place) + at).load(lanes, mask)
                else:
                    table = address(Place(INDICES, x.attr.table)) + at
                    values[x] = f.constant(0, element, lanes)
                    for i in range(count):
                        picked = (address(x.attr.place) + (table + i).load()).load()
                        values[x] = values[x].with_lane(i, picked)
            for store in sweep.stores:
                value = values[store.value]
                if store.reduction:
                    neutral, combine = _COMBINE[store.reduction]
                    totals[store].set(
                        combine(totals[store].get(), mask.select(value, neutral) if mask else value)
                    )
                else:
                    (address(store.place) + at).store(value, mask)

        whole = sweep.width // lanes * lanes
        if whole:
            with f.loop(0, whole, lanes) as column:
                body(column, lanes)
        if whole < sweep.width:
            body(f.constant(whole), sweep.width - whole)
        for store, total in totals.items():
            value = total.get()
            while (half := value.lanes // 2) > 0:
                halves = (value.shuffle(value, range(at, at + half)) for at in (0, half))
                value = _COMBINE[store.reduction or ""][1](*halves)
            (address(store.place) + run).store(value.lane(0))
