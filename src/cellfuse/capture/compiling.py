"""A loop inside one graph of `torch.compile`, still run by our kernels.

The step's graph is the cell of an ordinary call, which `opaque` hides from the compiler.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator

from ..frontend import masks
from .graphs import LoopGraph, is_within_step
from .modes import is_exporting
from .opaque import opaque
from .tracing import Step, traced_loop

_draw_mask = masks.sequence_mask.__wrapped__  # type: ignore[attr-defined]


def is_skipped() -> bool:
    """Whether `torch.compile` is to leave a call alone. A graph break costs little, and suits every step."""
    compiles = torch.compiler.is_compiling() and not is_exporting()
    return compiles and (not torch.compiler.is_dynamo_compiling() or _may_break())


@torch.compiler.assume_constant_result
def _may_break() -> bool:
    """False under `fullgraph=True`."""
    translator = InstructionTranslator.current_tx()
    return not (translator.one_graph or getattr(translator, "error_on_graph_break", False))


def compiled(
    run: Callable, step: Step, inputs: Any, state: Any, time: int, lengths: Tensor | None, stops: bool = False
) -> tuple[Any, Any]:
    """`run(step, inputs, state, lengths)`, which returns `(outputs, state)` with time on the axis `time`.

    `run` must be a global function, or a `partial` of one with constants. If it `stops`, it may take any
    number of the steps.
    """
    return traced_loop(partial(_route, run, stops), step, inputs, state, time, lengths)


def _route(run: Callable, stops: bool, graph: LoopGraph, operands: Sequence, forms: Any) -> Sequence[Tensor]:
    def call(*operands: Any) -> list[Tensor]:
        captured, xs, start, lengths = graph.split(operands)
        return graph.results(*run(graph.cell(captured), xs, start, *lengths))

    return call(*operands) if forms is None else opaque(call, operands, forms, graph.sources(operands, stops))


@torch.compiler.allow_in_graph
def _mask_of_call(like: Tensor, p: float) -> Tensor:
    return masks.sequence_mask(like, p)


@torch.compiler.substitute_in_graph(masks.sequence_mask)
def _sequence_mask(like: Tensor, p: float) -> Tensor:
    """The draw stays a call in the step's graph. Any other graph would make it anew at each step."""
    return _mask_of_call(like, p) if is_within_step() and not is_exporting() else _draw_mask(like, p)
