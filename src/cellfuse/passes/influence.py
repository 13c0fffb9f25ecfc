"""Which tensors are in a result's autograd history. They get a gradient, if only zeros; the rest get None."""

from collections.abc import Iterable

from ..ir import OPS, Node, Step
from ..ir.calls import matrices_of

Reach = frozenset[Node | int]  # leaves, look-ups, and the numbers of matrices


def differentiable_args(x: Node) -> list[Node]:
    """The arguments to which `x` passes a gradient, if only zeros."""
    if OPS[x.op].gradient is None and x.op != "call":
        return []
    args = x.args[1:2] if x.op in ("straight_through", "custom") else x.args
    return [arg for arg in args if arg.dtype.is_floating_point]


def reach(end: Node) -> Reach:
    """Within one step."""
    pending = [end] if end.dtype.is_floating_point else []
    seen = set(pending)
    while pending:
        fresh = set(differentiable_args(pending.pop())) - seen
        pending += fresh
        seen |= fresh
    sources = (x for x in seen if not x.args or x.op == "lookup")
    return frozenset([*sources, *(number for x in seen for number in matrices_of(x, differentiable=True))])


class Influence:
    def __init__(self, step: Step) -> None:
        self._outputs = [reach(x) for x in step.outputs]
        self._updates: dict[Node | int, Reach] = {x: reach(new) for x, new in step.update_of().items()}

    def after(self, steps: int, holds: bool) -> list[Reach]:
        """For each output, then each final state. A loop that `holds` may pass a state over a step."""
        outputs = [self._back(found, steps - 1, holds=True) for found in self._outputs]
        return outputs + [self._back([x], steps, holds) for x in self._updates]

    def ever(self) -> list[Reach]:
        """After any number of steps."""
        return self.after(len(self._updates) + 1, holds=True)

    def _back(self, start: Iterable[Node | int], steps: int, holds: bool) -> Reach:
        """Replace each state by what its update reaches, so many times. This soon runs in a cycle."""
        path = [frozenset(start)]
        while len(path) <= steps:
            earlier = frozenset(y for x in path[-1] for y in self._updates.get(x, [x]))
            earlier |= path[-1] if holds else frozenset()
            if earlier in path:
                cycle = path[path.index(earlier) :]
                return cycle[(steps - len(path)) % len(cycle)]
            path.append(earlier)
        return path[-1]
