"""The machine code of a plan's sweeps: vector loops along one row."""

import math
from collections.abc import Callable

from ...compiler import ir
from ...compiler.ir import Node
from ...compiler.plan import INDICES, Phase, Place, Plan, Store, Sweep, load
from .emit import Function, Pointer, Value, Variable
from .functions import POINTWISE

_CHEAP = {"load", "add", "sub", "mul", "neg", "abs", "where", "maximum", *ir.COMPARISONS}
_COMBINE = {"sum": (0.0, POINTWISE["add"]), "max": (-math.inf, POINTWISE["maximum"])}


def without_recomputation(plan: Plan) -> list[Phase]:
    """Where a sweep would repeat costly work of an earlier one, have the earlier one store it."""
    first: dict[Node, list[Store]] = {}  # an expression -> the stores of the sweep that computes it
    kept: dict[Node, Place] = {}
    rewritten: dict[Node, Node] = {}
    cost: dict[Node, int] = {}

    def rewrite(sweep: Sweep) -> list[Store]:
        values = [store.value for store in sweep.stores]
        for x in ir.walk(values):
            cost.setdefault(x, (1 if x.op in _CHEAP else 8) + sum(cost[arg] for arg in x.args))
        known = {x for x in first if cost[x] > 8 and x.args}
        stores: list[Store] = []
        new: dict[Node, Node] = {}
        for x in ir.walk(values, stop=known):
            if x in known:
                if x not in kept:
                    kept[x] = plan.new_scratch(x.width)
                    first[x].append(Store(kept[x], rewritten[x]))
                new[x] = load(x.width, kept[x])
            else:
                new[x] = ir.rebuild(x, [new[arg] for arg in x.args])
                rewritten.setdefault(x, new[x])
                first.setdefault(x, stores)
        stores[:0] = [store._replace(value=new[store.value]) for store in sweep.stores]
        kept.update({s.value: s.place for s in sweep.stores if not s.reduction and s.value not in kept})
        return stores

    stores = [[rewrite(sweep) for sweep in phase.sweeps] for phase in plan.phases]
    return [
        phase._replace(
            sweeps=tuple(s._replace(stores=tuple(new)) for s, new in zip(phase.sweeps, found, strict=True))
        )
        for phase, found in zip(plan.phases, stores, strict=True)
    ]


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
                    values[x], table = (
                        f.constant(0, element, lanes),
                        address(Place(INDICES, x.attr.table)) + at,
                    )
                    for i in range(count):
                        values[x] = values[x].with_lane(
                            i, (address(x.attr.place) + (table + i).load()).load()
                        )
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
