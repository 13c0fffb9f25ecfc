"""Where a fused loop would repeat costly work of an earlier one, have the earlier one store it."""

from ... import ir
from ...ir import Node
from ...passes.plan import CHEAP, FusedLoop, Phase, Place, Plan, Store, load

_COSTLY = 8  # what any other operation costs, counted in cheap ones


def without_recomputation(plan: Plan) -> list[Phase]:
    """The plan's phases, rewritten. The plan gains the scratch buffers that they need."""
    first: dict[Node, list[Store]] = {}  # a costly expression -> the stores of the loop that computes it
    kept: dict[Node, Place] = {}
    rewritten: dict[Node, Node] = {}
    cost: dict[Node, int] = {}  # counted only until it is too much to repeat

    def rewrite(fused: FusedLoop) -> list[Store]:
        stores: list[Store] = []
        new: dict[Node, Node] = {}
        for x in ir.walk((store.value for store in fused.stores), stop=first):
            if x in first:
                if x not in kept:
                    kept[x] = plan.new_scratch(x.width)
                    first[x].append(Store(kept[x], rewritten[x]))
                new[x] = load(x.width, kept[x])
            else:
                new[x] = ir.rebuild(x, [new[arg] for arg in x.args])
                own = 1 if x.op in CHEAP or not x.args else _COSTLY
                cost[x] = min(own + sum(cost[arg] for arg in x.args), _COSTLY + 1)
                if cost[x] > _COSTLY:
                    first[x], rewritten[x] = stores, new[x]
        stores[:0] = [store._replace(value=new[store.value]) for store in fused.stores]
        plain = [store for store in fused.stores if not store.reduction and not store.scan]
        kept.update({store.value: store.place for store in plain if store.value not in kept})
        return stores

    # A later fused loop adds to the lists of earlier ones, so none is final before all are rewritten.
    stores = [[rewrite(fused) for fused in phase.fused_loops] for phase in plan.phases]
    phases = []
    for phase, found in zip(plan.phases, stores, strict=True):
        pairs = zip(phase.fused_loops, found, strict=True)
        phases.append(
            phase._replace(fused_loops=tuple(old._replace(stores=tuple(new)) for old, new in pairs))
        )
    return phases
