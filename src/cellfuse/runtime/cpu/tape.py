"""A recorded pass as one native call: a flat table of launches over one workspace.

A tape never changes, and each thread has its own workspace, so any number of threads may play it at once.
"""

import ctypes
import operator
import struct
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.llvm import target
from ...codegen.llvm.tape import CONTEXT, GIVEN, REPORT, player
from .. import memory
from ..backend import Tensors
from ..generated import Source, joined
from . import native, threads
from .recording import Buffer, Recording, is_dense

_CALLS_BEFORE_RECORDING = 2  # which costs as much as ten small calls
_MOST_NAMES, _MOST_PER_NAME = 512, 4
_WORKSPACE, _FLUSH = GIVEN.index("workspace"), GIVEN.index("flush")
_Report = ctypes.c_int64 * len(REPORT)


def same_forms(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that its arguments have the classes, types, shapes and strides of these, and all their flags.

    It also fails if autocast, inference mode, a dispatch mode or a transform has come or gone.
    """
    if len(set(map(id, tensors))) < len(tensors):  # PyTorch's test fails on a tensor that it is given twice
        each = [same_forms([t]) for t in tensors]
        return lambda *given: all(map(operator.call, each, given))
    guards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def same_settings() -> Callable[[], bool]:
    """A test that PyTorch's global settings are as now: gradients, threads, the default type and the like."""
    return torch._C._dynamo.guards.GlobalStateGuard().check  # type: ignore[attr-defined]


class Tape(NamedTuple):
    play: Callable[[Sequence[Tensor]], list]  # new tensors like the recorded results, from such as were given
    source: Source  # the same, from `leaves` to `results`
    workspace: int  # in bytes


class _Table(int):
    """The address of a tape's words. It keeps them alive, and the tasks that they name."""

    alive: tuple

    def __new__(cls, words: array, tasks: list[int]) -> "_Table":
        table = super().__new__(cls, words.buffer_info()[0])
        table.alive = words, tasks
        return table


def _tape_of(recording: Recording, results: Tensors) -> Tape:
    kept, allocators, expressions = _arranged(recording, results)
    launches, given = recording.launches, [f"given{i}" for i in range(len(recording.inputs))]
    fixed = {buffer: f"fixed{i}" for i, buffer in enumerate(recording.constants.values())}
    names = [*given, *kept.values(), *fixed.values()]
    start = 8 * (CONTEXT + 1 + max((len(launch.words) for launch in launches), default=0))
    offsets, size = _place([b for b in recording.allocated.values() if b not in kept], start)
    places = {buffer: (offset, _WORKSPACE) for buffer, offset in offsets.items()}
    places |= {
        buffer: (0, i) for i, buffer in enumerate([*recording.inputs.values(), *kept, *fixed], len(GIVEN))
    }
    words = array("q", [*threads.entry_points(), len(launches)])
    for task, shares, parallel, flush, arguments in launches:
        words.extend([task, shares, parallel and shares > 1, 1 + len(arguments), flush, _FLUSH])
        for number, buffer in arguments:
            offset, base = places[buffer] if buffer else (0, 0)
            words.extend([number + offset, base])

    parallel = any(launch.parallel and launch.shares > 1 for launch in launches)
    addresses = "".join(f", {name}.data_ptr()" for name in names)
    constants = {
        **{f"new_{name}": allocate for name, allocate in zip(kept.values(), allocators, strict=True)},
        **{name: buffer.tensor for buffer, name in fixed.items()},
        "table": _Table(words, [launch.task for launch in launches]),
        "size": size,
        "player": _player(),
        "pack": struct.Struct(f"{len(GIVEN) + len(names)}q").pack,
        "workspace_at": native.workspace_at,
        "flushes": threads.thread_flushes_denormals,
        "available": threads.available,
        "report": threads.report,
        "report_at": _Report.from_address,
    }
    lines = [
        f"[{', '.join(given)}] = leaves",
        *(f"{name} = new_{name}()" for name in kept.values()),
        "start, workspace = workspace_at(size)",
        f"count = {'available()' if parallel else 1}",
        f"player(pack(0, table, start, flushes(), count{addresses}))",
        *["if count > 1: report(*report_at(start)[:])"] * parallel,
        *expressions,
    ]
    source = Source(lines, constants)
    return Tape(joined("leaves", source, Source(["return results"], {})), source, size)


def _arranged(recording: Recording, results: Tensors) -> tuple[dict[Buffer, str], list[Callable], list[str]]:
    """The name of each buffer that holds results, how to allocate it, and the lines that list the results.

    Those that were one object will be one again.
    """
    owned: dict[Buffer, dict[int, Tensor]] = defaultdict(dict)
    for t in results:
        if t is not None:
            owned[recording.buffer_of(t)][id(t)] = t  # type: ignore[index]
    kept = {buffer: f"made{i}" for i, buffer in enumerate(owned)}
    allocators, lines, names = [], list[str](), {id(None): "None"}
    for buffer, tensors in owned.items():
        first, *others = tensors.values()
        if is_dense(first) and first.nbytes == buffer.size and not others:
            allocators.append(memory.allocator(first))
            names[id(first)] = kept[buffer]
            continue
        allocators.append(memory.allocator(buffer.tensor))
        for t in tensors.values():
            names[id(t)] = f"view{len(lines)}"
            lines.append(
                f"{names[id(t)]} = {kept[buffer]}.as_strided{tuple(t.shape), t.stride(), t.storage_offset()}"
            )
    return kept, allocators, [*lines, f"results = [{', '.join(names[id(t)] for t in results)}]"]


def _place(buffers: list[Buffer], start: int) -> tuple[dict[Buffer, int], int]:
    """Offsets at which buffers that are in use together lie apart, each as low as can be; and the total."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted((b for b in buffers if b.first >= 0), key=lambda b: -b.size):
        offset = start + -start % 64
        live = [
            (at, b.size) for b, at in offsets.items() if b.first <= buffer.last and buffer.first <= b.last
        ]
        for at, size in sorted(live):
            if offset + buffer.size > at:
                offset = max(offset, at + size + -size % 64)
        offsets[buffer] = offset
    return offsets, max((at + b.size for b, at in offsets.items()), default=start)


def record(
    function: Callable[[list[Tensor]], Tensors], tensors: Sequence[Tensor]
) -> tuple[Tensors, Tape | None]:
    """`function(tensors)`, and its tape if it has one. Its launches must follow from the tensors' forms."""
    if target.CHECKED or not all(t.is_cpu and t.numel() and not t.is_neg() for t in tensors):
        return function([*tensors]), None
    with Recording(tensors) as recording:
        results = [t if t is None or recording.buffer_of(t) else t.clone() for t in function(recording.given)]
    if recording.spoilt:
        return results, None
    tape = _tape_of(recording, results)
    return results, tape if tape.workspace <= native.LARGEST_KEPT else None


@dataclass
class _Seen:
    calls: int = 0
    tapes: list[tuple[Callable[..., bool], Tape | None]] = field(default_factory=list)


def replayed(name: Hashable, function: Callable[[Tensors], Tensors], tensors: Tensors, kept: dict) -> Tensors:
    """See `Backend.replayed`. Calls whose shapes recur are recorded."""
    present = [t for t in tensors if t is not None]
    key = name, torch.get_num_threads(), len(present) == len(tensors) or tuple([t is None for t in tensors])
    if (seen := kept.get(key)) is None:
        if len(kept) >= _MOST_NAMES:
            kept.clear()
        seen = kept[key] = _Seen()
    for fits, tape in seen.tapes:
        if fits(*present):
            return tape.play(present) if tape else function(tensors)
    seen.calls += 1
    if seen.calls <= _CALLS_BEFORE_RECORDING or len(seen.tapes) >= _MOST_PER_NAME:
        return function(tensors)

    def with_gaps(given: list[Tensor]) -> Tensors:
        rest = iter(given)
        return function([None if t is None else next(rest) for t in tensors])

    results, tape = record(with_gaps, present)
    seen.calls, seen.tapes = 0, [*seen.tapes, (same_forms(present), tape)]
    return results


@cache
def _player() -> Any:
    (code,) = native.load(player(target.current(), getattr(time, "CLOCK_MONOTONIC", None)), "play")
    play: Any = ctypes.CFUNCTYPE(None)(code)
    play.code, play.argtypes = code, None  # bytes go as a pointer anyway, and sooner
    return play
