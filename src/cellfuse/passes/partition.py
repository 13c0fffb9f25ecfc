"""Cut a step into time loops, and operations on all steps at once that run between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .. import ir
from ..ir import Node, Step
from ..ir.calls import is_call
from .dependence import Dependence

_THIN, _NARROW = 32, 16  # columns of a matmul's operand, and of its result


class Loop(NamedTuple):
    """A step that reads the values in `inputs`, computed beforehand, rather than computing them.

    `reuses` pairs an output with an input that nothing else needs, whose memory it takes over.
    """

    step: Step
    inputs: tuple[Node, ...]
    reuses: tuple[tuple[Node, Node], ...]


class Stage(NamedTuple):
    work: Node | Loop
    spent: tuple[Node, ...]  # values that no later stage reads


def partition(step: Step, hoist: bool = True, fuse: bool = False) -> list[Stage]:
    """With `fuse`, the operations between matmuls make loops without states, and thin matmuls stay put."""
    stages, needed = [], set(step.outputs)
    for item in reversed(_Order(step, Dependence(step, hoist), fuse).work):
        reads = item.inputs if isinstance(item, Loop) else item.args
        stages.append(Stage(item, tuple(set(reads) - needed)))
        needed.update(reads)
    return stages[::-1]


def _widens(x: Node) -> bool:
    """A broadcast is cheaper to make again than to pass from one loop to another."""
    return x.op in ("repeat", "gather") and x.width > x.args[0].width


def read_outside(nodes: Sequence[Node], users: Mapping[Node, Sequence[Node]]) -> set[Node]:
    """Those of a loop's nodes that it has to store for others."""
    mine, found = set(nodes), set[Node]()
    for x in reversed(nodes):
        if any(user not in mine or (_widens(user) and user in found) for user in users[x]):
            found.add(x)
    return {x for x in found if not _widens(x)}


def _stands_alone(x: Node) -> bool:
    """Whether, outside a time loop, it is a stage of its own."""
    return x.op in ("matmul", "outer") or is_call(x)


def _grouped(nodes: Iterable[Node], key: Callable[[Node], int]) -> dict[int, list[Node]]:
    groups = defaultdict(list)
    for x in nodes:
        groups[key(x)].append(x)
    return groups


class _Order:
    def __init__(self, step: Step, flow: Dependence, fuse: bool) -> None:
        self.flow, self.fuse = flow, fuse
        self.outputs, self.updates = set(step.outputs), step.update_of()
        self.work: list[Node | Loop] = []
        self.done: set[Node] = set()
        nodes = step.nodes()
        # What loops read from memory. Pointwise work on these stays in the loop, and costs no extra pass.
        self.stored = flow.hoisted | {x for x in nodes if not x.args and x.op not in ("const", "state")}
        if fuse:
            self.stored -= {x for x in flow.hoisted if not is_call(x) and self._is_thin(x)}
        owned = _grouped((x for x in nodes if x in flow.owned), flow.depth.__getitem__)
        states = _grouped(step.states, flow.depth.__getitem__)
        # A weight's gradient is one deeper than its operands. Taking it now lets them go early.
        outputs = _grouped(step.outputs, lambda x: flow.depth[x] - (x.op == "outer"))
        for depth in sorted({*owned, *outputs}):
            if depth in owned:
                self._recurrence(tuple(states[depth]), owned[depth])
            self._compute(outputs.get(depth, ()))

    def _is_thin(self, x: Node) -> bool:
        """Whether a matmul costs the loop that reads it less than the trip through memory would."""
        for_loops = x not in self.outputs and self.flow.owned.issuperset(self.flow.users[x])
        # A loop without a matmul of its own may be vectorised across the batch, if its values are narrow.
        spoils = x.width <= _NARROW and all(y.op != "matmul" for y in self.flow.owned)
        return for_loops and x.args[0].width <= _THIN and not spoils

    def _recurrence(self, states: tuple[Node, ...], nodes: list[Node]) -> None:
        flow, needed = self.flow, read_outside(nodes, self.flow.users)
        updates = tuple(self.updates[x] for x in states)
        outputs = tuple(x for x in nodes if x in self.outputs or x in needed)
        inputs = self._inputs((*updates, *outputs))
        # A matmul may write over its addend, if nothing else reads that.
        spare = {x for x in inputs if x in flow.hoisted and len(flow.users[x]) == 1 and x not in self.outputs}
        matmuls = [x for x in outputs if x.op == "matmul"]
        reuses = tuple((x, x.args[1]) for x in matmuls if x.args[-1] in spare and x.args[-1] is not x.args[0])
        self._add(Loop(Step(states, updates, outputs), inputs, reuses))

    def _inputs(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(x for x in ir.walk(roots, stop=self.stored) if x in self.stored)

    def _add(self, loop: Loop) -> None:
        self._compute(loop.inputs)
        self.work.append(loop)
        self.done.update(loop.step.outputs)
        self.stored.update(loop.step.outputs)

    def _missing(self, roots: Sequence[Node]) -> list[Node]:
        return [x for x in ir.walk(roots, stop=self.done) if x not in self.done]

    def _one_by_one(self, roots: Sequence[Node]) -> None:
        missing = self._missing(roots)
        self.work.extend(missing)
        self.done.update(missing)
        self.stored.update(x for x in missing if x.op == "matmul" or is_call(x))

    def _compute(self, roots: Sequence[Node]) -> None:
        """In rounds: all matmuls whose operands need no other, after those operands."""
        if self.fuse:
            missing, rounds = self._missing(roots), dict[Node, int]()
            for x in missing:
                rounds[x] = max((rounds.get(arg, 0) for arg in x.args), default=0) + _stands_alone(x)
            by_round = _grouped((x for x in missing if _stands_alone(x)), rounds.__getitem__)
            for _, matmuls in sorted(by_round.items()):
                self._fused([arg for x in matmuls for arg in x.args])
                self._one_by_one(matmuls)
            self._fused(roots)
        self._one_by_one(roots)

    def _fused(self, roots: Sequence[Node]) -> None:
        """Leaves out views, single operations, and what is the same for all rows."""
        passes: dict[Node, int] = {}  # over memory, on the longest way to each value that differs by row
        for x in ir.walk(roots, stop=self.stored):
            if x in self.stored:
                if x.op != "vector":
                    passes[x] = 0
            elif before := [passes[arg] for arg in x.args if arg in passes]:
                passes[x] = max(before) + (x.op not in ("slice", "detach", "cast"))
                passes[x] += x.op == "gather" and x.width > _THIN  # which PyTorch is slow at
        outputs = tuple(x for x in dict.fromkeys(roots) if passes.get(x, 0) > 1 and x not in self.done)
        if outputs:
            self._add(Loop(Step((), (), outputs), self._inputs(outputs), ()))
