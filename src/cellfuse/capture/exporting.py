"""A loop as PyTorch's `scan` operator, which its exporters keep whole and so leave the time axis free."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.utils import _maybe_compile_and_run_fn

from .tracing import Mutates, Step, StepGraph, traced_loop

_UNROLLED = (
    "The loop is unrolled, so the export is for this number of steps only. To stay a loop, a step must have "
    "no side effects and no branches on tensors.\n"
)


def exported(
    step: Step, inputs: Any, state: Any, time: int, reverse: bool, unrolled: Callable[[], tuple[Any, Any]]
) -> tuple[Any, Any]:
    """`(outputs, state)`, with time on the axis `time`. `unrolled` runs the plain loop instead."""

    def loop() -> tuple[Any, Any]:
        return traced_loop(partial(_route, reverse), step, inputs, state, time)

    if torch.compiler.is_dynamo_compiling():  # strict export, which cannot recover from a refusal
        return loop()
    try:
        with torch._dynamo.config.patch(specialize_float=True):
            return _maybe_compile_and_run_fn(loop)
    except (TorchDynamoException, Mutates) as error:
        warnings.warn(_UNROLLED + "\n".join(str(error).strip().splitlines()[:4]), stacklevel=4)
    return unrolled()


def _route(reverse: bool, graph: StepGraph, operands: Sequence, forms: Any) -> Sequence[Tensor]:
    captured, inputs, start, _ = graph.split(operands)
    xs = [_own(x.movedim(graph.time, 0).flip(0) if reverse else x.movedim(graph.time, 0)) for x in inputs]
    carried = [_own(t) for t in start] or [xs[0].new_zeros(1)]  # the operator insists on a state
    tensors = {id(t): t for t in captured if isinstance(t, Tensor)}
    shapes = [n for t in (*xs, *carried, *tensors.values()) for n in t.shape]
    # The operator's autograd fails if it has to save a free size that is not among its operands.
    sizes = {str(n): n for n in (*shapes, *captured) if isinstance(n, torch.SymInt)}

    def body(*given: Any) -> list[Tensor]:
        old, x = given[: len(carried)], given[len(carried) : len(carried) + len(xs)]
        inner = dict(zip([*tensors, *sizes], given[len(old) + len(x) :], strict=True))
        own = [inner.get(str(t) if isinstance(t, torch.SymInt) else id(t), t) for t in captured]
        ys, new = graph.module.forward(*x, *old[: len(start)], *own)
        return [*(_own(a.to(b.dtype)) for a, b in zip(new or old, old, strict=True)), *map(_own, ys)]

    results = scan_op(body, carried, xs, (*map(_own_if_view, tensors.values()), *sizes.values()))
    ys = [
        (y.flip(0) if reverse else y).movedim(0, min(graph.time, y.dim() - 1))
        for y in results[len(carried) :]
    ]
    return graph.results(ys, results[: len(start)])


def _own(t: Tensor) -> Tensor:
    """The operator takes no two tensors that share memory, and wants each step's strides to be the same."""
    return t.clone(memory_format=torch.contiguous_format)


def _own_if_view(t: Tensor) -> Tensor:
    return _own(t) if t._is_view() else t
