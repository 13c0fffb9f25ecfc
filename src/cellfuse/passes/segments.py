"""Cut a loop that calls PyTorch into the pieces that run in turn at each step."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from .. import ir
from ..ir import Node, Step
from ..ir.calls import is_call
from .partition import Loop, read_outside


class Segment(NamedTuple):
    """A loop without calls. It has leaves of its own, for the values that it `reads` from memory."""

    loop: Loop
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]


def calls_in(loop: Loop) -> list[Node]:
    return [x for x in _own_nodes(loop) if is_call(x)]


def in_memory(x: Node, stored: Container[Node]) -> Node:
    """What has to be stored for a call to read `x`."""
    return x.args[0] if x.op == "slice" and x not in stored else x


def cut(loop: Loop) -> list[Segment | Node]:
    """Segments and calls. A value is computed as late as possible, and only the last segment changes states.

    A state has one row for each sequence, and so has the result of a call unless it is among the outputs.
    """
    step, nodes = loop.step, _own_nodes(loop)
    rounds = dict.fromkeys(loop.inputs, 0)
    users: dict[Node, list[Node]] = {x: [] for x in (*loop.inputs, *nodes)}
    for x in nodes:
        rounds[x] = max((rounds[arg] for arg in x.args), default=0) + is_call(x)
        for arg in x.args:
            users[arg].append(x)
    for state, update in step.update_of().items():
        users[update].append(state)
    calls = calls_in(loop)
    stored, pieces = {*loop.inputs, *step.states, *calls}, list[Segment | Node]()
    by_sequence = {*step.states, *calls} - {x for x in step.outputs if x.op != "state"}
    for number in sorted({rounds[x] for x in calls}):
        now = [x for x in calls if rounds[x] == number]
        roots = [in_memory(arg, stored) for x in now for arg in x.args]
        mine = [x for x in ir.walk(roots, stop=stored) if x not in stored]
        kept = {*roots, *step.outputs, *(in_memory(x, stored) for x in read_outside(mine, users) if x.args)}
        if writes := tuple(x for x in mine if x in kept):
            pieces.append(_segment(Step((), (), writes), stored, by_sequence))
        stored.update(writes)
        pieces += now
    writes = tuple(x for x in step.outputs if x not in stored or x.op == "state")
    return [*pieces, _segment(step._replace(outputs=writes), stored - {*step.states}, by_sequence)]


def _own_nodes(loop: Loop) -> list[Node]:
    inputs, step = set(loop.inputs), loop.step
    return [x for x in ir.walk((*step.states, *step.updates, *step.outputs), stop=inputs) if x not in inputs]


def _segment(step: Step, stored: set[Node], by_sequence: set[Node]) -> Segment:
    new: dict[Node, Node] = {}
    reads: list[Node] = []
    for x in ir.walk((*step.states, *step.updates, *step.outputs), stop=stored):
        if x in stored:
            kind = "fixed" if x in by_sequence else x.op if x.op in ("vector", "fixed") else "input"
            new[x] = ir.leaf(kind, len(reads), x.width, x.dtype)
            reads.append(x)
        else:
            new[x] = ir.rebuild(x, [new[arg] for arg in x.args])

    def renamed(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(new[x] for x in nodes)

    return Segment(Loop(Step(*map(renamed, step)), renamed(reads), ()), tuple(reads), step.outputs)
