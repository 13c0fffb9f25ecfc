"""From a cell to its lowered step: record at every call, lower only what has not been seen."""

import threading
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from .errors import NotCompilable
from .lower import Lowered, UnsupportedCall, lower
from .randomness import forked_rng
from .record import Example, Record, Recording, Ref, record, traits

# Lowering at this batch size is quick, and tells the batch axis from a width that equals the real batch.
_PROBE_BATCH = 11
_TAKES_SIZES = {"view", "reshape", "expand", "broadcast_to", "unflatten", "repeat", "rand", "randn", "normal"}
_lowered: dict[Record, Lowered] = {}
_lock = threading.RLock()


class Trace(NamedTuple):
    lowered: Lowered
    captures: list[Tensor]
    outputs: tuple[Ref, ...]
    output_tree: optree.PyTreeSpec
    state_tree: optree.PyTreeSpec


def trace(cell: Any, inputs: Example, state: Example, device: torch.device, masks: list[Tensor]) -> Trace:
    """`inputs` and `state` give the shapes and dtypes of one step. New sequence masks join `masks`."""

    def again(batch: int | None = None, locate: bool = False) -> Recording:
        examples = (_resized(example, batch) if batch else example for example in (inputs, state))
        # Activation checkpointing counts saved tensors, and must not see those of an extra run.
        with forked_rng(device), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
            return record(cell, *examples, device, [] if batch else masks, locate)  # type: ignore[call-arg]

    try:
        real = record(cell, inputs, state, device, masks)
        lowered = _lowered.get(real.record)
    except NotCompilable:
        raise
    except Exception as error:  # the plain loop will tell whether the cell or the recorder is at fault
        raise NotCompilable(f"recording the step raised {type(error).__name__}: {error}") from error
    if lowered is None:
        with _lock:
            lowered = _lower_new(real.record, again)
    return Trace(lowered, real.captures, real.record.outputs, real.output_tree, real.state_tree)


def _lower_new(real: Record, again: Any) -> Lowered:
    if [(r.shape, r.dtype) for r in real.updates] != [(r.shape, r.dtype) for r in real.states]:
        raise NotCompilable(
            "the state that the step returns differs in shape or dtype from the one it was given"
        )
    if len(_lowered) > 4096:
        _lowered.clear()
    try:
        probe = again(_PROBE_BATCH).record
        if _alike(real, probe, real.inputs[0].shape[0]):
            lowered = _lowered.get(probe) or lower(probe)
            if all(view.pick is None for _, view in lowered.views) and _fixed_rows_follow(
                lowered, real, probe
            ):
                _lowered[real] = _lowered[probe] = lowered
                return lowered
    except Exception:  # the cell is tied to the real batch size, or not compilable: the next lines tell
        pass
    located = again(locate=True)
    if located.record != real:
        raise NotCompilable("two runs of the step did different things")
    try:
        _lowered[real] = lower(real)
    except UnsupportedCall as error:
        raise NotCompilable(f"{error}, at {located.lines[error.number]}") from error.__cause__
    return _lowered[real]


def _resized(example: Example, batch: int) -> Example:
    return [(torch.Size((batch, *shape[1:])), dtype) for shape, dtype in example[0]], example[1]


def _alike(real: Any, probe: Any, batch: int, sizes: bool = False) -> bool:
    """Whether two records differ only in sizes that are proportional to the batch."""
    if isinstance(real, tuple) and isinstance(probe, tuple):
        sizes = (
            sizes
            or isinstance(real, torch.Size)
            or (hasattr(real, "func") and traits(real.func).name in _TAKES_SIZES)
        )
        return len(real) == len(probe) and all(
            _alike(a, b, batch, sizes) for a, b in zip(real, probe, strict=True)
        )
    return real == probe or (sizes and type(real) is int and real * _PROBE_BATCH == probe * batch)


def _fixed_rows_follow(lowered: Lowered, real: Record, probe: Record) -> bool:
    """Captures must grow with the batch if they were taken for one row per sequence, and only then."""
    fixed = {view.capture for kind, view in lowered.views if kind == "fixed"}
    used = {view.capture for _, view in lowered.views}
    shapes = [{ref.number: ref.shape for ref in _captures(r)} for r in (real, probe)]
    batch = real.inputs[0].shape[0]
    return all(shapes[0][n] == ((batch, *shapes[1][n][1:]) if n in fixed else shapes[1][n]) for n in used)


def _captures(part: Any) -> list[Ref]:
    if isinstance(part, Ref):
        return [] if part.is_row else [part]
    return [ref for item in part for ref in _captures(item)] if isinstance(part, tuple) else []
