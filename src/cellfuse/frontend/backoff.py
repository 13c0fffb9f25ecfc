"""Stop observing a step whose numbers change before every call, where that costs more than the plain loop.

The decision follows from counts, never from a clock.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from .guards import Guard, make_guard
from .learning import Outcome
from .snapshot import Snapshot

_PATIENCE = 4  # calls in a row that observe it
_LONGEST_WAIT = 64  # calls, before it is observed again
_COST_IN_STEPS = 64  # of observing, beside the plain loop's steps
_MOST_KEYS = 512


@dataclass
class _Misses:
    """Calls in a row that found nothing known. The `guard` passes the same step with any numbers."""

    guard: Guard | None = None
    count: int = 1
    reason: str | None = None  # why the last observation did not compile
    draws: bool = False


_misses: dict[Hashable, _Misses] = {}


def note_hit(key: Hashable) -> None:
    _misses.pop(key, None)


def instead_of_observing(key: Hashable, cell: Any, steps: int, insist: bool) -> Outcome | None:
    """A step that draws stays compiled, since the plain loop would draw other numbers."""
    if (last := _misses.get(key)) is None:
        return None
    if last.guard is None or last.guard(cell) is None:
        last.guard, last.count = None, 1
        return None
    last.count += 1
    is_due = last.count <= _PATIENCE or last.count.bit_count() == 1 or not last.count % _LONGEST_WAIT
    repays = insist if last.reason else last.draws or steps > _COST_IN_STEPS
    return None if is_due or repays else Outcome(reason=last.reason)


def note_observed(key: Hashable, first: Snapshot, outcome: Outcome, masked: bool) -> None:
    """`first` is of the first observed step. A guard is worth making from the second miss on."""
    if (last := _misses.get(key)) is None:
        if len(_misses) >= _MOST_KEYS:
            _misses.clear()
        _misses[key] = _Misses()
        return
    last.guard = last.guard or make_guard(first, skipped=list(first.changes()), any_numbers=True)
    last.reason, last.draws = (
        outcome.reason,
        masked or bool(outcome.binding and outcome.binding.step.lowered.draws),
    )
