"""Cut a step into time loops, and operations on all steps at once that run between them."""

from typing import NamedTuple

from . import ir
from .dependence import Dependence
from .ir import Node, Step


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


def partition(step: Step, hoist: bool = True) -> list[Stage]:
    flow = Dependence(step, hoist)
    nodes = step.nodes()
    update = dict(zip(step.states, step.updates, strict=True))
    depths = sorted({flow.depth[x] for x in nodes})
    own = {depth: {x for x in flow.owned if flow.depth[x] == depth} for depth in depths}
    users: dict[Node, list[Node]] = {x: [] for x in nodes}
    for x in nodes:
        for source in (update[x],) if x in update else x.args:
            users[source].append(x)

    work: list[Node | Loop] = []
    done: set[Node] = set()

    def compute(roots: list[Node] | tuple[Node, ...]) -> None:
        missing = [x for x in ir.walk(roots, stop=done) if x not in done]
        work.extend(missing)
        done.update(missing)

    for depth in depths:
        if mine := own[depth]:
            states = tuple(x for x in step.states if x in mine)
            updates = tuple(update[x] for x in states)
            outputs = tuple(x for x in nodes if x in mine and (x in step.outputs or set(users[x]) - mine))
            # Pointwise work on what is already there stays in the loop, where it costs no pass over memory.
            ready = (flow.hoisted | flow.owned | {x for x in nodes if not x.args and x.op != "const"}) - mine
            inputs = tuple(x for x in ir.walk((*updates, *outputs), stop=ready) if x in ready)
            spare = {x for x in inputs if x in flow.hoisted and len(users[x]) == 1 and x not in step.outputs}
            reuses = tuple(
                (x, x.args[1]) for x in outputs if x.op == "matmul" and x.args[-1] in spare - {x.args[0]}
            )
            compute(inputs)
            work.append(Loop(Step(states, updates, outputs), inputs, reuses))
            done.update(outputs)
        # A weight's gradient is one deeper than its operands. Taking it now lets them go early.
        compute([x for x in step.outputs if flow.depth[x] - (x.op == "outer") == depth])

    stages, needed = [], set(step.outputs)
    for item in reversed(work):
        reads = item.inputs if isinstance(item, Loop) else item.args
        stages.append(Stage(item, tuple(set(reads) - needed)))
        needed.update(reads)
    return stages[::-1]
