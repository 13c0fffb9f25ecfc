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

from .probing import Mutates, storages
from .tracing import Step, StepGraph, traced_loop

_HALF = 1 << 32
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


def _route(reverse: bool, graph: StepGraph, operands: Sequence, forms: Sequence[Tensor]) -> Sequence[Tensor]:
    trains = torch.is_grad_enabled() and not torch.onnx.is_in_onnx_export()
    if not trains:  # which keeps the operator's autograd out of it, also when the graph is traced again
        operands = [t.detach() if isinstance(t, Tensor) else t for t in operands]
    captured, inputs, start, _ = graph.split(operands)
    encode, decode = (_as_floats, _from_floats) if trains else (lambda t: t, lambda t, _: t)
    xs = [x.movedim(graph.time, 0) for x in inputs]
    xs = [_own(x.flip(0) if reverse else x) for x in xs]
    carried = [_own(encode(t)) for t in start] or [
        xs[0].new_zeros(1, dtype=torch.float32)
    ]  # it needs a state
    tensors = {id(t): t for t in captured if isinstance(t, Tensor)}
    shapes = [n for t in (*xs, *carried, *tensors.values()) for n in t.shape]
    # The operator's autograd fails if it has to save a free size that is not among its operands.
    sizes = {str(n): n for n in (*shapes, *captured) if isinstance(n, torch.SymInt)}
    dtypes: list[torch.dtype] = []  # of the outputs

    def body(*given: Any) -> list[Tensor]:
        old, x = given[: len(carried)], given[len(carried) : len(carried) + len(xs)]
        inner = dict(zip([*tensors, *sizes], given[len(old) + len(x) :], strict=True))
        own = [inner.get(str(t) if isinstance(t, torch.SymInt) else id(t), t) for t in captured]
        ys, new = graph.module.forward(*x, *map(decode, old, [t.dtype for t in start]), *own)
        dtypes[:] = [y.dtype for y in ys]
        ends = [encode(a.to(b.dtype)) for a, b in zip(new, start, strict=True)] or old
        return [_own(t) for t in (*ends, *map(encode, ys))]

    results = scan_op(body, carried, xs, (*_apart(list(tensors.values())), *sizes.values()))
    ys = [
        decode(y.flip(0) if reverse else y, dtype)
        for y, dtype in zip(results[len(carried) :], dtypes, strict=True)
    ]
    ends = [decode(t, old.dtype) for t, old in zip(results, start, strict=False)]
    found = graph.results([y.movedim(0, min(graph.time, y.dim() - 1)) for y in ys], ends)
    return [t if t.dtype == form.dtype else t.to(form.dtype) for t, form in zip(found, forms, strict=True)]


def _as_floats(t: Tensor) -> Tensor:
    """The operator's autograd fails on results that are integers. Their halves are exact in float64."""
    if t.is_floating_point() or t.is_complex():
        return t
    return torch.stack([t.long() // _HALF, t.long() % _HALF], -1).double()


def _from_floats(t: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return t
    return (t.select(-1, 0).long() * _HALF + t.select(-1, 1).long()).to(dtype)


def _own(t: Tensor) -> Tensor:
    """The operator takes no two tensors that share memory, and wants each step's strides to be the same."""
    return t.clone(memory_format=torch.contiguous_format)


def _apart(tensors: list[Tensor]) -> list[Tensor]:
    return [
        _own(t) if t._is_view() or storages(t) & storages(tensors[:i]) else t for i, t in enumerate(tensors)
    ]
