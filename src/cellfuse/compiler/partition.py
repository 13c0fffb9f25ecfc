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
    work: list[Node | Loop] = []
    done: set[Node] = set()

    def compute(roots: list[Node] | tuple[Node, ...]) -> None:
        missing = [x for x in ir.walk(roots, stop=done) if x not in done]
        work.extend(missing)
        done.update(missing)

    for depth in sorted(set(flow.depth.values())):
        if mine := {x for x in flow.owned if flow.depth[x] == depth}:
            loop = _loop(step, flow, mine)
            compute(loop.inputs)
            work.append(loop)
            done.update(loop.step.outputs)
        # A weight's gradient is one deeper than its operands. Taking it now lets them go early.
        compute([x for x in step.outputs if flow.depth[x] - (x.op == "outer") == depth])

    stages, needed = [], set(step.outputs)
    for item in reversed(work):
        reads = item.inputs if isinstance(item, Loop) else item.args
        stages.append(Stage(item, tuple(set(reads) - needed)))
        needed.update(reads)
    return stages[::-1]


def _loop(step: Step, flow: Dependence, mine: set[Node]) -> Loop:
    """The loop that computes the nodes `mine`."""
    nodes, update = step.nodes(), step.update_of()
    states = tuple(x for x in step.states if x in mine)
    updates = tuple(update[x] for x in states)
    outputs = tuple(x for x in nodes if x in mine and (x in step.outputs or set(flow.users[x]) - mine))
    # Pointwise work on what is already there stays in the loop, where it costs no pass over memory.
    leaves = {x for x in nodes if not x.args and x.op != "const"}
    ready = (flow.hoisted | flow.owned | leaves) - mine
    inputs = tuple(x for x in ir.walk((*updates, *outputs), stop=ready) if x in ready)
    # A product may write over its addend, if nothing else reads that.
    spare = {x for x in inputs if x in flow.hoisted and len(flow.users[x]) == 1 and x not in step.outputs}
    reuses = tuple((x, x.args[1]) for x in outputs if x.op == "matmul" and x.args[-1] in spare - {x.args[0]})
    return Loop(Step(states, updates, outputs), inputs, reuses)
