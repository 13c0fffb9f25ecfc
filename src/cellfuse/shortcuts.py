"""A driver's recurring calls go round `Call`: a guard, and one native call each way."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence

from . import arguments, frozen_calls
from .calls import Backend, Call
from .cells.base import as_cell
from .frontend.binding import Binding
from .frontend.direct import Direct, direct_call
from .kept import Frozen
from .runtime.program import has_saved_tensor_hooks

_MOST_KEYS, _MOST_PER_KEY, _MOST_PER_PROGRAM = 1024, 8, 512
_CALLS_BEFORE_RETRYING = 256


@dataclass
class _Known:
    """Of one class of cell and one shape. Each direct call lives as long as its program."""

    calls: tuple[weakref.ref[Direct], ...] = ()
    wait: int = 1  # calls before the next attempt to add one


_known: dict[tuple, _Known] = {}


def has_shortcuts(backend: Backend, cell: Any, inputs: Any, lengths: Any, reset: Any) -> bool:
    """Whether a driver's call can go to `run_known`. Checkpointing must see the same tensors saved twice."""
    return (
        backend != "reference"
        and lengths is None
        and reset is None
        and callable(cell)
        and not isinstance(cell, type | nn.RNNBase)
        and not isinstance(inputs, PackedSequence)
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._len_torch_function_stack()
        and forward_ad._current_level < 0
        and not has_saved_tensor_hooks()
    )


def run_known(
    backend: Backend,
    cell: Any,
    inputs: Any,
    lengths: Any,
    state: Any,
    dtype: torch.dtype | None,
    time_major: bool,
    reverse: bool,
    reset: Any,
) -> tuple[Any, Any]:
    frozen = isinstance(cell, Frozen)
    step = cell.cell if frozen else as_cell(cell)
    if state is None:
        state = arguments.zero_state(step, arguments.layout_of(inputs, time_major).batch, dtype, inputs)
    form, given = (bool(time_major), bool(reverse)), (inputs, state)

    def new_call() -> Call:
        return Call(cell, inputs, None, state, dtype, time_major, reverse)

    if not frozen:
        return run_recurring(backend, step, form, given, new_call)
    if not (results := frozen_calls.known_call(cell, form, given)):
        results = (call := new_call()).run(backend)
        frozen_calls.remember(cell, form, given, call)
    return results


def run_recurring(
    backend: Backend, step: Any, form: tuple, given: tuple, new_call: Callable[[], Call]
) -> tuple[Any, Any]:
    """`given` are the inputs and the state, and `form` stands for the call's other arguments."""
    known = _known_for(step, form, given[0])
    for reference in known.calls:
        if (direct := reference()) and (results := direct(step, given)):
            return results
    results = (call := new_call()).run(backend)
    if call.known:
        _remember(known, call, call.known)
    return results


def _known_for(cell: Any, form: tuple, inputs: Any) -> _Known:
    first = inputs if type(inputs) is Tensor else next(iter(optree.tree_leaves(inputs)), None)
    shape = first.shape if type(first) is Tensor and not first.is_nested else None
    key = id(cell.__code__ if type(cell) is FunctionType else type(cell)), form, shape  # to spread the guards
    if (known := _known.get(key)) is None:
        if len(_known) >= _MOST_KEYS:
            _known.clear()
        known = _known[key] = _Known()
    return known


def _remember(known: _Known, call: Call, binding: Binding) -> None:
    """A shape has to recur first."""
    known.wait -= 1
    if known.wait >= 0:
        return
    program, direct = binding.program, direct_call(binding, call.begin())
    alive = [reference for reference in known.calls if reference()]
    known.wait = 1 if direct and len(alive) < _MOST_PER_KEY else _CALLS_BEFORE_RETRYING
    if direct:
        if len(program.recordings) >= _MOST_PER_PROGRAM:
            program.recordings.clear()
        program.recordings[direct] = None
        known.calls = (weakref.ref(direct), *alive)[:_MOST_PER_KEY]
