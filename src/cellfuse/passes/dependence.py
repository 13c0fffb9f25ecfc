"""Which values of a step have to wait for the step before."""

from collections.abc import Mapping, Sequence

from ..ir import Node, Step
from ..ir.calls import is_call

Edges = Mapping[Node, Sequence[Node]]


class Dependence:
    """A step's data flow, across time too.

    A matmul or a call that lies on no cycle is `hoisted`: it can be done outside the loops. `depth` counts
    those behind a node. The states of one depth make a loop, which owns what follows from them.
    """

    def __init__(self, step: Step, hoist: bool = True) -> None:
        nodes, update = step.nodes(), step.update_of()
        sources = {x: (update[x],) if x in update else x.args for x in nodes}
        self.users: dict[Node, list[Node]] = {x: [] for x in nodes}  # a state uses its update
        for x in nodes:
            for source in sources[x]:
                self.users[source].append(x)
        components = _strong_components(sources, self.users)
        self._upstream = _reach(step.states, components, sources)
        self._downstream = _reach(step.states, components[::-1], self.users)
        movable = (x for x in nodes if is_call(x) or (hoist and x.op in ("matmul", "outer")))
        self.hoisted = {x for x in movable if not self.tied(x, x)}
        self.waits_for_calls = any(is_call(x) and x not in self.hoisted for x in nodes)  # at each step

        self.depth = dict.fromkeys(nodes, 0)
        for component in components:  # a hoisted matmul is a component by itself
            behind = max((self.depth[source] for x in component for source in sources[x]), default=0)
            for x in component:
                self.depth[x] = behind + (x in self.hoisted)

        self.owned = set(step.states)
        for x in nodes:
            if any(arg in self.owned and self.depth[arg] == self.depth[x] for arg in x.args):
                self.owned.add(x)

    def tied(self, value: Node, user: Node) -> bool:
        """Whether `value` depends on what `user` gave at an earlier step."""
        return bool(self._upstream[value] & self._downstream[user])


def _strong_components(sources: Edges, users: Edges) -> list[list[Node]]:
    """The strongly connected components, each after those that it reads, by Kosaraju's algorithm."""
    seen: set[Node] = set()
    finished = [x for root in users for x in _postorder(root, users, seen)]
    seen = set()
    return [_postorder(root, sources, seen) for root in reversed(finished) if root not in seen]


def _postorder(root: Node, edges: Edges, seen: set[Node]) -> list[Node]:
    """A depth-first search of what has not been `seen`."""
    order, stack = [], [(root, False)]
    while stack:
        x, expanded = stack.pop()
        if expanded:
            order.append(x)
        elif x not in seen:
            seen.add(x)
            stack.append((x, True))
            stack.extend([(other, False) for other in edges[x]])
    return order


def _reach(states: tuple[Node, ...], components: list[list[Node]], edges: Edges) -> dict[Node, int]:
    """For each node, the states to which `edges` lead from it, as bits. Edges lead to earlier components."""
    reached = dict.fromkeys(edges, 0) | {state: 1 << i for i, state in enumerate(states)}
    for component in components:
        bits = 0
        for x in component:
            bits |= reached[x]
            for other in edges[x]:
                bits |= reached[other]
        for x in component:
            reached[x] = bits
    return reached
