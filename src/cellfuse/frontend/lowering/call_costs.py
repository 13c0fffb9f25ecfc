"""Whether a step that calls PyTorch is faster than its plain loop.

The answer follows from the trace alone, never from a clock, so that a call always gives the same bits. Costs
are in elements of one pointwise operator, forward and backward. What PyTorch runs either way is left out.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch.nn.functional as F
from torch._ops import OpOverload

from ...ir import Step
from ...ir.calls import Routine
from ...passes.dependence import Dependence
from ..trace import Op
from . import layers
from .real_arithmetic import PartOp

_OPERATOR = 10_000  # to dispatch one and to record it for autograd
_CALL = 3  # operators, for its launches and a backward pass of its own. Each argument costs one more
_COPY = 1.5  # for each element that goes to a call or comes from it
_WHOLE = {F.linear: 2, F.scaled_dot_product_attention: 4, **dict.fromkeys(layers.RULES, 8)}  # operators


def _cost(op: Op) -> float:
    if isinstance(op, PartOp):
        return _cost(Op(*op)) / 6
    if isinstance(op.func, OpOverload) and op.func.is_view:
        return _OPERATOR / 2 * (op.name != "detach")  # autograd detaches what it saves
    return _WHOLE.get(op.func, 1) * (_OPERATOR + max((ref.shape.numel() for ref in op.results), default=0))


def repays(step: Step, batch: int, fused: Iterable[Op], contents: Mapping[Routine, Iterable[object]]) -> bool:
    """`contents` are the operators in each call. One that lies in several calls is run by each."""
    calls, flow = [x for x in step.nodes() if x.op == "call"], Dependence(step)
    if not calls:
        return True
    extra, runs = 0.0, Counter[object]()
    for x in calls:
        elements = batch * sum(y.width for y in (x, *x.args))
        at_once = x in flow.hoisted and x.attr.by_row
        extra += _COPY * elements + (_CALL + len(x.args)) * _OPERATOR * (not at_once)
        runs.update(mine := list(contents[x.attr]))
        extra += sum(runs[work] > 1 for work in mine) * (_OPERATOR + elements)
    return sum(map(_cost, fused)) > extra
