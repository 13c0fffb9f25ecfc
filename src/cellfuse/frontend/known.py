"""The steps that have been observed, each behind its guard."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .binding import Binding, bind
from .compiled import CompiledStep
from .guards import Guard

_MOST_KEYS, _MOST_PER_KEY = 512, 16


@dataclass(eq=False)
class Refusal:
    reason: str
    failures: int  # observed steps that could not stand for the others
    setup: int = 0  # if only the first steps of each call differ: how many


@dataclass(eq=False)
class Entry:
    guard: Guard
    outcome: CompiledStep | Refusal
    flags: tuple | None = None  # of the inputs and the state, if the step has looked at them


_entries: OrderedDict[Hashable, tuple[Entry, ...]] = OrderedDict()  # the last used come last; newest first
_lock = threading.Lock()


def find(key: Hashable, batch: int, cell: Any, flags: Any, masks: list[Tensor]) -> Binding | Refusal | None:
    """`flags()` gives those of the inputs and the state. A compiled step goes before any refusal."""
    refusal = None
    for full in ((key, None), (key, batch)) if batch > 1 else ((key, batch),):
        for entry in _entries.get(full, ()):
            if (found := entry.guard(cell)) is None or (entry.flags is not None and entry.flags != flags()):
                continue
            if isinstance(entry.outcome, Refusal):
                refusal = refusal or entry.outcome
            elif binding := bind(entry.outcome, found, masks):
                with _lock:
                    if full in _entries:
                        _entries.move_to_end(full)
                return binding
    return refusal


def add(key: Hashable, batch: int, entry: Entry, replacing: Refusal | None) -> None:
    any_batch = isinstance(entry.outcome, CompiledStep) and entry.outcome.any_batch
    with _lock:
        if replacing and (key, batch) in _entries:
            _entries[key, batch] = tuple(e for e in _entries[key, batch] if e.outcome is not replacing)
        full = key, None if any_batch else batch
        _entries[full] = (entry, *_entries.pop(full, ()))[:_MOST_PER_KEY]
        if len(_entries) > _MOST_KEYS:
            _entries.popitem(last=False)
