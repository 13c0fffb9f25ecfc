"""Which values of a step have to wait for the step before."""

from collections import defaultdict

from .ir import Node, Step


class Dependence:
    """A step's data flow, across time too.

    A product that lies on no cycle is `hoisted`: it can be done for all steps at once. `depth` counts the
    hoisted products behind a node. The states of one depth make a loop, which `owns` what follows from them.
    """

    def __init__(self, step: Step, hoist: bool = True) -> None:
        nodes, update = step.nodes(), step.update_of()
        sources = {x: (update[x],) if x in update else x.args for x in nodes}
        self.users: dict[Node, list[Node]] = {x: [] for x in nodes}  # a state uses its update
        for x in nodes:
            for source in sources[x]:
                self.users[source].append(x)
        self._upstream = _reach(step.states, self.users)
        self._downstream = _reach(step.states, sources)
        self.hoisted = {x for x in nodes if hoist and x.op in ("matmul", "outer") and not self.tied(x, x)}

        self.depth = dict.fromkeys(nodes, 0)
        before = None
        while before != self.depth:
            before = dict(self.depth)
            for x in nodes:
                self.depth[x] = max((self.depth[s] for s in sources[x]), default=0) + (x in self.hoisted)

        self.owned = set(step.states)
        for x in nodes:
            if any(arg in self.owned and self.depth[arg] == self.depth[x] for arg in x.args):
                self.owned.add(x)

    def tied(self, value: Node, user: Node) -> bool:
        """Whether `value` depends on what `user` gave at an earlier step."""
        return not self._upstream[value].isdisjoint(self._downstream[user])


def _reach(states: tuple[Node, ...], edges: dict) -> dict[Node, set[Node]]:
    """For each node, the states from which `edges` lead to it."""
    reached: dict[Node, set[Node]] = defaultdict(set)
    for state in states:
        stack = [state]
        while stack:
            x = stack.pop()
            if state not in reached[x]:
                reached[x].add(state)
                stack.extend(edges[x])
    return reached
