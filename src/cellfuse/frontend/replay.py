"""Run a trace's operators again, without the Python that issued them."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .lowering import DISTRIBUTIONS
from .masks import one_step, sequence_mask
from .trace import Op, Ref, Trace, changes_first_argument, each, named_arguments, substitute


def prologue_of(trace: Trace, wanted: Iterable[int]) -> tuple[Op, ...]:
    """The operations of the prologue that make the tensors `wanted`, or whose answers Python has seen."""
    needed, storages, kept = set(wanted), set[int](), []
    for op in trace.ops:
        storages.update(ref.place.storage for ref in op.results if ref.place and ref.number in needed)
    for op in reversed(trace.ops):
        checks = op.answer is not None or _shape_follows_values(op) or op.func is sequence_mask
        if not op.on_rows and (
            checks or any(r.number in needed or _lies_in(r, storages) for r in op.results)
        ):
            needed.update(ref.number for ref in op.refs())
            storages.update(ref.place.storage for ref in op.refs() if ref.place and ref.number >= 0)
            kept.append(op._replace(args=substitute(op.args, _anonymous, keep_constants=True)))
    return tuple(reversed(kept))


def _lies_in(ref: Ref, storages: set[int]) -> bool:
    return ref.place is not None and ref.place.storage in storages


def _anonymous(ref: Ref) -> Ref:
    """The prologue takes nothing from a row value but its form."""
    return ref if ref.number >= 0 else ref._replace(number=-1, place=None)


def _shape_follows_values(op: Op) -> bool:
    return torch.Tag.dynamic_output_shape in getattr(op.func, "tags", ())


def run_ops(
    ops: Sequence[Op], values: dict[int, Tensor], masks: list[Tensor], noise: Sequence[Tensor] = ()
) -> bool:
    """Add the results to `values`. False if Python would have seen other values or shapes than it did."""

    def value(ref: Ref) -> Tensor:
        t = values.get(ref.number)
        return _stand_in(ref, op) if t is None else t

    draws = iter(noise)
    with one_step(masks):
        for op in ops:
            with nullcontext() if op.tracks_gradient else torch.no_grad():
                random = op.on_rows and getattr(op.func, "overloadpacket", None) in DISTRIBUTIONS
                result = _drawn(op, value, next(draws)) if random else op.call(value)
            if op.answer is not None and repr(result) != op.answer:
                return False
            for ref, t in zip(op.results, each(Tensor, result), strict=True):
                if t.shape != ref.shape:
                    return False
                values[ref.number] = t
    return True


def _stand_in(ref: Ref, op: Op) -> Tensor:
    """For a row value that lends its form. `zeros_like` takes its strides too, on which later views rely."""
    result = op.results[0] if op.results else ref
    if result.place and result.shape == ref.shape:
        return torch.empty_strided(ref.shape, result.place.stride, dtype=ref.dtype, device=ref.device)
    return torch.empty(ref.shape, dtype=ref.dtype, device=ref.device)


def _drawn(op: Op, value: Any, noise: Tensor) -> Any:
    func: Any = op.func
    named = op.call(value, lambda *args, **kwargs: named_arguments(func, args, kwargs))
    samples = each(Tensor, DISTRIBUTIONS[func.overloadpacket].sample(noise, named))
    results = [t.to(ref.dtype, copy=True) for t, ref in zip(samples, op.results, strict=True)]
    if changes_first_argument(func):
        return named["input"].copy_(results[0])
    return [
        torch.empty_strided(ref.shape, ref.place.stride, dtype=ref.dtype, device=ref.device).copy_(t)  # type: ignore[union-attr]
        for t, ref in zip(results, op.results, strict=True)
    ]


def replay(
    trace: Trace,
    given: Sequence[Tensor],
    captures: Sequence[Tensor],
    masks: list[Tensor],
    noise: Sequence[Tensor],
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The outputs and the next state, and all tensors by number. `noise` is that of each draw."""
    refs = (*trace.inputs, *trace.states, *trace.captures)
    values = {  # a state with a place is changed in place
        ref.number: t.clone() if ref.place else t for ref, t in zip(refs, (*given, *captures), strict=True)
    }
    if not run_ops(trace.ops, values, masks, noise):
        raise LookupError("the step's operations gave another answer the second time")
    return [values[ref.number] for ref in (*trace.outputs, *trace.updates)], values


def overwrites_saved(
    trace: Trace,
    given: Sequence[Tensor],
    captures: Sequence[Tensor],
    masks: list[Tensor],
    noise: Sequence[Tensor],
) -> bool:
    """Whether the step changes in place what autograd has saved. The loop's backward pass would object."""
    if not torch.is_grad_enabled() or not any(changes_first_argument(op.func) for op in trace.ops):
        return False
    saved = []

    def note(t: Tensor) -> Tensor:
        saved.append((weakref.ref(kept := t.detach()), t._version))
        return kept

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        _results = replay(trace, given, captures, masks, noise)[0]  # the graph that they do not need is freed
    return any((t := kept()) is not None and t._version != version for kept, version in saved)
