"""A driver call that a tracer is recording."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import arguments
from ..cells.base import as_cell
from . import rows
from .compiling import compiled, is_skipped
from .exporting import exported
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
        return torch.compiler.disable(run)(backend, *given)
    if isinstance(inputs, PackedSequence):
        return run("reference", *given)

    owner = None if torch.compiler.is_dynamo_compiling() else getattr(cell, "__self__", cell)
    for part in owner.modules() if isinstance(owner, nn.Module) else ():
        if isinstance(part, nn.RNNBase):  # or it would note the tracer's weights during the step
            part._update_flat_weights()
    step = cell = as_cell(cell)
    if not callable(cell) or isinstance(cell, (type, nn.RNNBase)):
        raise arguments.not_a_cell(cell)
    layout, time = arguments.layout_of(inputs, time_major), 0 if time_major else 1
    if state is None or (reset is not None and hasattr(cell, "zero_state")):
        fresh = arguments.zero_state(cell, layout.batch, dtype, inputs, widen=state is None)
        state = fresh if state is None else state
    elif reset is not None:
        fresh = optree.tree_map(torch.zeros_like, state)
    if state is None:
        raise arguments.no_zero_state(cell)
    if reset is not None:
        step = rows.restarting(step, fresh, rows.batch_axes(cell, state, layout.batch))
        inputs = inputs, arguments.reset_of(reset, layout)
    if lengths is not None and not isinstance(lengths, Tensor):
        lengths = torch.as_tensor(lengths)
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        call = partial(_run_traced, run, backend, time_major, reverse)
        return compiled(call, step, inputs, state, time, [] if lengths is None else [lengths])
    if lengths is not None:
        if lengths.shape != (layout.batch,) or lengths.is_floating_point():
            raise ValueError("sequence_length needs one integer for each row. Check it, and time_major.")
        step = rows.holding(step, rows.batch_axes(cell, state, layout.batch))
        inputs = rows.with_live(inputs, lengths.to(layout.device), time)
    unrolled = partial(_run_traced, run, "reference", time_major, reverse, step, inputs, state)
    return unrolled() if torch.jit.is_tracing() else exported(step, inputs, state, time, reverse, unrolled)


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
