"""Schedules as text, stage by stage."""

from collections.abc import Callable, Iterable

from .. import ir
from ..ir import Node
from ..ir.printer import describe, describe_weight
from ..passes.partition import Loop
from .calling import CallingLoopStage
from .schedule import Schedule
from .stages import LoopStage, NodeStage

_LOOPS = (LoopStage, CallingLoopStage)
Namer = Callable[[Node | int], str | None]  # of a leaf, or of a matrix by its number; None if it has no name


class Listing:
    """Values keep their names from one schedule to the next, so a backward pass names what was saved."""

    def __init__(self, namer: Namer = lambda source: None) -> None:
        self._namer = namer
        self._names: dict[Node, str] = {}
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def add(self, schedule: Schedule, loop_word: str = "loop") -> None:
        loops = [s for s in schedule.stages if isinstance(s, _LOOPS) and s.loop.step.states]
        passed, heading = 0, None
        for stage in schedule.stages:
            if not loops:
                when = "with no time loop"
            elif passed == len(loops):
                when = f"after the {loop_word}{'s' * (passed > 1)}"
            else:
                title = f"the {loop_word}" if len(loops) == 1 else f"{loop_word} {passed + 1}"
                when = f"before {title}"
            if isinstance(stage, _LOOPS):
                timed = bool(stage.loop.step.states)
                self._loop(stage.loop, f"in {title}, at each step:" if timed else f"{when}, in a fused loop:")
                passed, heading = passed + timed, None
            elif isinstance(stage, NodeStage) and not _is_named_in_place(stage.node):
                if heading != when:
                    self._lines.append(f"{(heading := when)}, for all steps at once:")
                self._define(stage.node)

    def mention(self, title: str, values: Iterable[Node]) -> None:
        if names := ", ".join(map(self._name, values)):
            self._lines.append(f"{title}: {names}")

    def _loop(self, loop: Loop, heading: str) -> None:
        self._lines.append(heading)
        step, inputs = loop.step, set(loop.inputs)
        for x in ir.walk((*step.updates, *step.outputs), stop=inputs):
            if x not in inputs and not _is_named_in_place(x):
                self._define(x)
        for state, update in step.update_of().items():
            self._lines.append(f"    {self._name(state)} <- {self._name(update)}")

    def _define(self, x: Node) -> None:
        operation = describe(x, self._name)
        if x.op == "call":
            operation = f"call[{x.attr.name}]({', '.join(map(self._name, (*x.args, *x.attr.whole)))})"
        if x.op == "outer":
            self._lines.append(f"    grad({describe_weight(x.attr, self._name)}) += {operation}")
            return
        name = self._names.setdefault(x, f"v{len(self._names)}")
        self._lines.append(f"    {name} = {operation}".ljust(56) + f" # width {x.width}")

    def _name(self, x: Node | int) -> str:
        if isinstance(x, int):
            return self._namer(x) or f"matrix{x}"
        if x.op == "const":
            return f"{x.attr:g}"
        if x.op == "slice":
            return f"{self._name(x.args[0])}[{x.attr}:{x.attr + x.width}]"
        if x.op == "saved":
            return self._name(x.attr)
        if x.args:
            return self._names.get(x) or describe(x, self._name)
        if isinstance(x.attr, Node):  # precomputed
            return self._name(x.attr)
        if type(x.attr) is not tuple:
            return self._namer(x) or f"{x.op}{x.attr}"
        kind, number = x.attr[:2]  # noise, and the leaves of a backward pass
        if kind == "grad":
            return f"grad_{'output' if x.op == 'input' else x.op}{number}"
        return f"{kind}{number}"


def _is_named_in_place(x: Node) -> bool:
    return not x.args or x.op == "slice"
