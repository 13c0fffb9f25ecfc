"""A step's stages in the order in which they run over whole sequences, outside autograd."""

from typing import Any

import torch

from ..ir import Node, Step, walk
from ..ir.calls import is_call
from ..ir.interpreter import Values
from ..passes.partition import Loop, partition
from ..passes.segments import calls_in
from .arithmetic import Arithmetic
from .calling import CallingLoopStage, CallStage
from .devices import backend_for
from .stages import GatherStage, LoopStage, MatmulStage, NodeStage, Results, Run, Stage, WeightGradientStage

_NARROW = 16  # columns of a matmul's result


class Schedule:
    """`run` goes through `stages`, and `listing.Listing` prints them."""

    def __init__(self, step: Step, arithmetic: Arithmetic, hoist: bool = True) -> None:
        self.step, self.arithmetic, self.backend = step, arithmetic, backend_for(arithmetic.device)
        self._records = {x.args[0]: x for x in step.outputs if x.op == "record"}
        self.stages = [
            self._stage(work, spent)
            for work, spent in partition(step, hoist, fuse=self.backend.fuses)
            if isinstance(work, Loop) or work.args or work.op == "const"  # the other leaves are given
        ]
        # Of the values that pass from one stage to another.
        self.widest = max((x.width for stage in self.stages for x in stage.spent if x.args), default=0)

    @property
    def kernels(self) -> list[Any]:
        """Asking for them compiles them."""
        return [stage.kernel for stage in self.stages if isinstance(stage, LoopStage)]

    def run(self, values: Values, run: Run) -> Results:
        """Add the step's outputs to `values`. A state that has no value starts at zero."""
        results = Results({}, {})
        for stage in self.stages:
            stage.run(values, run, results)
            for x in stage.spent:
                del values[x]
        return results

    def _stage(self, work: Node | Loop, spent: tuple[Node, ...]) -> Stage:
        arithmetic, weight_rounding = self.arithmetic, None
        if arithmetic.operands and _has_only_narrow_gradients(work):
            arithmetic, weight_rounding = arithmetic._replace(operands=None), arithmetic.operands
        common = (spent, arithmetic, self.backend, weight_rounding)
        if isinstance(work, Loop):
            return (
                CallingLoopStage(*common, work, self._records) if calls_in(work) else LoopStage(*common, work)
            )
        if is_call(work):
            return CallStage(*common, work, self._records)
        if work.op == "matmul":
            return MatmulStage(*common, work)
        if work.op == "outer":
            return WeightGradientStage(*common, work, self._rows_covered(work.attr.matrix))
        if work.op == "gather":
            return GatherStage(*common, work, torch.tensor(work.attr, device=self.arithmetic.device))
        return NodeStage(*common, work)

    def _rows_covered(self, matrix: int) -> int | None:
        parts = [x.attr for x in self.step.outputs if x.op == "outer" and x.attr.matrix == matrix]
        starts, stops = sorted(part.start for part in parts), sorted(part.stop for part in parts)
        return stops[-1] if starts == [0, *stops[:-1]] else None


def _has_only_narrow_gradients(work: Node | Loop) -> bool:
    """Whether its matmuls all pass a gradient back to a few columns. That gradient is then not rounded.

    Behind a normalisation most of such a sum cancels, but the rounding errors of its terms would not. And
    a matmul so narrow is no faster for being rounded.
    """
    if isinstance(work, Node):
        nodes = [work]
    else:
        inputs = set(work.inputs)
        nodes = [x for x in walk((*work.step.updates, *work.step.outputs), stop=inputs) if x not in inputs]
    matmuls = [x for x in nodes if x.op == "matmul"]
    return bool(matmuls) and all(x.attr.transposed and x.width <= _NARROW * x.attr.groups for x in matmuls)
