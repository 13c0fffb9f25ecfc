"""A driver call that a tracer is recording, or whose lengths `torch.func` hides."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import arguments
from ..cells.base import as_cell
from ..frontend.containers import copy_of
from . import rows
from .compiling import compiled, is_skipped
from .exporting import exported
from .modes import is_exporting, is_narrowed, is_transformed, outside_graphs
from .tracing import Step


def drive(
    run: Callable,
    backend: str,
    cell: Any,
    inputs: Any,
    lengths: Any,
    state: Any,
    dtype: torch.dtype | None,
    time_major: bool,
    reverse: bool,
    reset: Any,
) -> tuple[Any, Any]:
    """`run` takes the other arguments, and makes the call as if there were no tracer."""
    given = cell, inputs, lengths, state, dtype, time_major, reverse, reset
    if is_skipped():
        return torch.compiler.disable(_run_frozen)(run, backend, *given)
    if torch.compiler.is_compiling() and is_narrowed(cell):
        return outside_graphs(_run_frozen)(run, backend, *given)
    if isinstance(inputs, PackedSequence):
        return run("reference", *given)

    step = cell = as_cell(cell)
    if not callable(cell) or isinstance(cell, (type, nn.RNNBase)):
        raise arguments.not_a_cell(cell)
    layout, time = arguments.layout_of(inputs, time_major), 0 if time_major else 1
    if state is None or (reset is not None and hasattr(cell, "zero_state")):
        fresh = arguments.zero_state(cell, layout.batch, dtype, inputs, widen=state is None)
        state = fresh if state is None else state
    elif reset is not None:
        fresh = optree.tree_map(torch.zeros_like, state)
    if state is None and (lengths is not None or reset is not None):
        raise arguments.no_zero_state(cell)
    if reset is not None:
        step = rows.restarting(step, fresh, rows.batch_axes(cell, state, layout.batch))
        inputs = inputs, arguments.reset_of(reset, layout)
    compiles = torch.compiler.is_compiling() and not is_exporting()
    if lengths is not None:
        lengths, state = torch.as_tensor(lengths), copy_of(state)
    if lengths is not None and (not compiles or is_transformed()):
        if lengths.shape != (layout.batch,) or lengths.is_floating_point():
            raise ValueError("sequence_length needs one integer for each row. Check it, and time_major.")
        step = rows.holding(step, rows.batch_axes(cell, state, layout.batch))
        inputs, lengths = rows.with_live(inputs, lengths.to(layout.device), time), None
    whole = partial(_run_traced, run, backend if compiles else "reference", time_major, reverse)
    if compiles:
        return compiled(whole, step, inputs, state, time, lengths)
    if is_exporting():
        return exported(whole, step, inputs, state, time, reverse)
    return whole(step, inputs, state)


def _run_frozen(run: Callable, backend: str, cell: Any, *arguments: Any) -> tuple[Any, Any]:
    twins = getattr(cell, "_frozen_twins", None)
    return run(backend, twins.of(cell) if twins else cell, *arguments)


def _run_traced(
    run: Callable,
    backend: str,
    time_major: bool,
    reverse: bool,
    step: Step,
    inputs: Any,
    state: Any,
    lengths: Tensor | None = None,
) -> tuple[Any, Any]:
    return run(backend, step, inputs, lengths, state, None, time_major, reverse, None)
