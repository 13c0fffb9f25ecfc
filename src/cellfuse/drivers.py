"""Run a cell over sequences, in one direction or both, under TensorFlow's names."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .arguments import check_backend
from .calls import Backend, Call
from .shortcuts import has_shortcuts, run_known

# For `explain` and `check`: it gets the backend and a `partial` that makes the `Call`, and runs that itself.
listener: ContextVar[Callable | None] = ContextVar("listener", default=None)
_NAMES = ("inputs", "sequence_length", "initial_state", "dtype", "time_major", "reverse", "reset")


def dynamic_rnn(
    cell: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state: Any = None,
    dtype: torch.dtype | None = None,
    *,
    time_major: bool = False,
    reverse: bool = False,
    reset: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Any, Any]:
    """Run `cell` over `inputs` and return `(outputs, final state)`.

    inputs: `[B, T, ...]`, or `[T, B, ...]` if `time_major`; a nested tuple of such; or a `PackedSequence`.
    sequence_length: `[B]`. Past its length a row's outputs are zero and its state stays as it is.
    initial_state: by default `cell.zero_state(B, dtype)`.
    reverse: start at each row's last real step. Outputs stay in the order of the inputs.
    reset: boolean, shaped like the inputs' first two axes. A marked row restarts from `zero_state`
        before that step.
    backend: "reference" is the plain loop. "compiled" raises `NotCompilable` if it cannot run the cell,
        where "auto" warns once and takes the plain loop.
    """
    check_backend(backend)
    arguments: Any = inputs, sequence_length, initial_state, dtype, time_major, reverse, reset
    if torch.compiler.is_compiling() or (isinstance(sequence_length, Tensor) and _hides_values()):
        from .capture.driving import drive

        return drive(_run, backend, cell, *arguments)
    if isinstance(cell, nn.Module) and (twins := vars(cell).get("_frozen_twins")):
        cell = twins.of(cell)
    if listen := listener.get():
        return listen(backend, partial(Call, cell, **dict(zip(_NAMES, arguments, strict=True))))
    return _run(backend, cell, *arguments)


def _hides_values() -> bool:
    """Whether Python must not, or cannot, read a tensor of lengths."""
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def _run(backend: Backend, cell: Any, *arguments: Any) -> tuple[Any, Any]:
    """A function of its own, which `torch.compile` can be told to leave alone."""
    inputs, lengths, *_, reset = arguments
    if has_shortcuts(backend, cell, inputs, lengths, reset):
        return run_known(backend, cell, *arguments)
    return Call(cell, *arguments).run_as_asked(backend)


def static_rnn(
    cell: Any,
    inputs: Sequence[Any],
    initial_state: Any = None,
    dtype: torch.dtype | None = None,
    sequence_length: Any = None,
    *,
    backend: Backend = "auto",
) -> tuple[list[Any], Any]:
    """`dynamic_rnn` from a list of `[B, ...]` steps to a list of outputs."""
    if isinstance(inputs, Tensor) or not len(inputs):
        raise TypeError(
            "inputs must be a list with a [batch, ...] tensor for each step. For one tensor use dynamic_rnn."
        )
    shapes = [[list(getattr(x, "shape", ())) for x in optree.tree_leaves(step)] for step in inputs]
    types = [[getattr(x, "dtype", None) for x in optree.tree_leaves(step)] for step in inputs]
    for t, found in enumerate(shapes):
        if found != shapes[0]:
            raise ValueError(
                f"step {t} has shapes {found}, but step 0 has {shapes[0]}. Pad, and pass sequence_length."
            )
        if types[t] != types[0]:
            raise TypeError(f"step {t} has types {types[t]}, but step 0 has {types[0]}. Convert them to one.")
    stacked = optree.tree_map(lambda *steps: torch.stack(steps), *inputs)
    outputs, state = dynamic_rnn(
        cell, stacked, sequence_length, initial_state, dtype, time_major=True, backend=backend
    )
    leaves, tree = optree.tree_flatten(outputs)
    return [tree.unflatten(step) for step in zip(*(y.unbind() for y in leaves), strict=True)], state


def bidirectional_dynamic_rnn(
    cell_fw: Any,
    cell_bw: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: torch.dtype | None = None,
    *,
    time_major: bool = False,
    backend: Backend = "auto",
) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Returns `((outputs_fw, outputs_bw), (state_fw, state_bw))`."""
    options: dict[str, Any] = {"dtype": dtype, "time_major": time_major, "backend": backend}
    outputs_fw, state_fw = dynamic_rnn(cell_fw, inputs, sequence_length, initial_state_fw, **options)
    options["reverse"] = True
    outputs_bw, state_bw = dynamic_rnn(cell_bw, inputs, sequence_length, initial_state_bw, **options)
    return (outputs_fw, outputs_bw), (state_fw, state_bw)


def stack_bidirectional_dynamic_rnn(
    cells_fw: Sequence[Any],
    cells_bw: Sequence[Any],
    inputs: Any,
    initial_states_fw: Sequence[Any] | None = None,
    initial_states_bw: Sequence[Any] | None = None,
    dtype: torch.dtype | None = None,
    sequence_length: Any = None,
    *,
    time_major: bool = False,
    backend: Backend = "auto",
) -> tuple[Any, tuple, tuple]:
    """Each layer reads both directions of the one below. Returns `(outputs, states_fw, states_bw)`."""
    starts = [
        [None] * len(cells_fw) if given is None else given for given in (initial_states_fw, initial_states_bw)
    ]
    counts = [len(layers) for layers in (cells_fw, cells_bw, *starts)]
    if len(set(counts)) > 1 or not counts[0]:
        raise ValueError(
            f"cells_fw, cells_bw and any initial states need one entry per layer, but have {counts}."
        )
    states = []
    for fw, bw, start_fw, start_bw in zip(cells_fw, cells_bw, *starts, strict=True):
        outputs, state = bidirectional_dynamic_rnn(
            fw, bw, inputs, sequence_length, start_fw, start_bw, dtype, time_major=time_major, backend=backend
        )
        if isinstance(inputs, PackedSequence):
            inputs = inputs._replace(data=torch.cat([y.data for y in outputs], -1))
        else:
            inputs = torch.cat(outputs, -1)
        states.append(state)
    states_fw, states_bw = zip(*states, strict=True)
    return inputs, states_fw, states_bw
