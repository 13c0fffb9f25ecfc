"""From a cell to its lowered step: record at every call, lower only what has not been seen."""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from operator import ne
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from .effects import Snapshot
from .errors import NotCompilable
from .follow import Follower
from .lower import Lowered, UnsupportedCall, lower
from .randomness import forked_rng
from .record import Call, Example, Record, Recording, Ref, record, traits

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


_followers: dict[tuple, tuple[Follower, Trace]] = {}  # of the last step of each kind; taken out while in use


def trace(cell: Any, inputs: Example, state: Example, device: torch.device, masks: list[Tensor]) -> Trace:
    """`inputs` and `state` give the shapes and dtypes of one step. New sequence masks join `masks`.

    On `NotCompilable` the cell is as it was, so that the plain loop can start afresh.
    """
    before = Snapshot(cell)
    if before.uses_torch_compile:
        with _lock, torch.compiler.set_stance("force_eager"):  # or it would compile the recorder
            return _record(cell, inputs, state, device, masks, before)[0]
    modes = torch.is_grad_enabled(), torch.get_default_dtype(), getattr(cell, "training", None)
    key = (type(cell), *inputs[0], inputs[1], *state[0], state[1], device, modes)
    if last := _followers.pop(key, None):
        follower, traced = last
        captures = follower.follow(cell, inputs, state, masks)
        if captures is not None and before.changed() is None:
            _followers[key] = last
            return Trace(traced.lowered, captures, *traced[2:])
        before.restore()
    traced, recording = _record(cell, inputs, state, device, masks, before)
    if len(_followers) > 256:
        _followers.clear()
    if before.changed() is None:
        with suppress(LookupError):
            _followers[key] = Follower(recording, device), traced._replace(captures=[])
    return traced


def _record(
    cell: Any, inputs: Example, state: Example, device: torch.device, masks: list[Tensor], before: Snapshot
) -> tuple[Trace, Recording]:
    def again(batch: int | None = None) -> tuple[Recording, str | None]:
        """An extra run that leaves no mark, and what it would have changed."""
        x, h = (_resized(example, batch) if batch else example for example in (inputs, state))
        settled = Snapshot(cell)
        try:
            # Activation checkpointing counts saved tensors, and must not see those of an extra run.
            with forked_rng(device), torch.autograd.graph.saved_tensors_hooks(_forget, _forget):
                recording = record(cell, x, h, device, [] if batch else masks, locate=True)
            return recording, settled.changed(recording.read)
        finally:
            settled.restore()

    drawn, seed = len(masks), torch.default_generator.get_state()
    try:
        real = record(cell, inputs, state, device, masks)
        name = before.changed()
        if name is None and _leaks(real):  # perhaps only in a cycle of the step's own variables
            gc.collect(1)
            if _leaks(real):
                gc.collect()
        if _leaks(real):
            where = f" in `{name}`{before.place(name)}" if name else ""
            raise NotCompilable(f"the cell, or a hook on it, keeps a value from inside the step{where}")
        if name is not None:  # harmless if the next step would do the same, and change nothing more
            second, still = again()
            if still is not None or not _repeats(real, second):
                name = still or name
                raise NotCompilable(f"the step changes `{name}`{before.place(name)}")
        if real.state_tree != state[1] and real.state_tree.paths() != state[1].paths():
            raise NotCompilable(f"the step is given a state like {state[1]}, but returns {real.state_tree}")
        lowered = _lowered.get(real.record)
        if lowered is None:
            with _lock:
                lowered = _lower_new(real.record, again)
    except BaseException:
        before.restore()
        if masks[drawn:]:
            del masks[drawn:]
            torch.default_generator.set_state(seed)
        raise
    return Trace(lowered, real.captures, real.record.outputs, real.output_tree, real.state_tree), real


def _leaks(recording: Recording) -> bool:
    return any(row() is not None for row in recording.rows)


def _forget(saved: Any) -> Any:
    return None


def _repeats(first: Recording, second: Recording) -> bool:
    return first.record == second.record and all(
        a is b or (not (a.is_leaf and a.requires_grad) and torch.equal(a, b))
        for a, b in zip(first.captures, second.captures, strict=True)
    )


def _lower_new(real: Record, again: Callable[..., tuple[Recording, Any]]) -> Lowered:
    given, returned = ([(list(r.shape), r.dtype) for r in refs] for refs in (real.states, real.updates))
    if given != returned:
        raise NotCompilable(f"the step is given a state of {given}, but returns one of {returned}")
    if len(_lowered) > 4096:
        _lowered.clear()
    try:
        probe = again(_PROBE_BATCH)[0].record
        if _alike(real, probe, real.inputs[0].shape[0]):
            lowered = _lowered.get(probe) or lower(probe)
            general = all(view.pick is None for _, view in lowered.views)
            if general and _fixed_rows_follow(lowered, real, probe):
                _lowered[real] = _lowered[probe] = lowered
                return lowered
    except Exception:  # the cell is tied to the real batch size, or not compilable: the next lines tell
        pass
    located = again()[0]
    if located.record != real:
        calls = zip(located.record.calls, real.calls, located.lines, strict=False)
        place = next((f", at {line}" for second, first, line in calls if first != second), "")
        raise NotCompilable(f"two runs of the step did different things{place}")
    try:
        _lowered[real] = lower(real)
    except UnsupportedCall as error:
        raise NotCompilable(f"{error}, at {located.lines[error.number]}") from None
    return _lowered[real]


def _resized(example: Example, batch: int) -> Example:
    return [(torch.Size((batch, *shape[1:])), dtype) for shape, dtype in example[0]], example[1]


def _alike(real: Any, probe: Any, batch: int, sizes: bool = False) -> bool:
    """Whether two records differ only in sizes that are proportional to the batch."""
    if isinstance(real, torch.Size) and sum(map(ne, real, probe)) > 1:  # a row's width follows the batch
        return False
    if isinstance(real, Call) and traits(real.func).name == "roll" and _comes_full_circle(real[1:3]):
        return False
    if isinstance(real, tuple) and isinstance(probe, tuple):
        takes_sizes = isinstance(real, Call) and traits(real.func).name in _TAKES_SIZES
        sizes = sizes or takes_sizes or isinstance(real, torch.Size)
        return len(real) == len(probe) and all(
            _alike(a, b, batch, sizes) for a, b in zip(real, probe, strict=True)
        )
    return real == probe or (sizes and type(real) is int and real * _PROBE_BATCH == probe * batch)


def _comes_full_circle(shifts: Any) -> bool:
    """Whether a roll might leave the probe's rows in place, but not those of another batch."""
    if type(shifts) is tuple:
        return any(map(_comes_full_circle, shifts))
    return type(shifts) is int and shifts != 0 and shifts % _PROBE_BATCH == 0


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
