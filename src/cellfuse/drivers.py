"""Run a cell over sequences: lengths, direction, resets, stacking, and the choice of backend."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal
from weakref import WeakSet

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from . import arguments
from .backends import compiled, reference
from .backends.layout import Layout, PackedLayout, RaggedLayout
from .backends.schedule import Run
from .cells.base import as_cell
from .compiler.errors import NotCompilable
from .freezing import FrozenCell, drop_if_weights_differ

Backend = Literal["auto", "compiled", "reference"]
_warned: WeakSet = WeakSet()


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
    if backend not in ("auto", "compiled", "reference"):
        raise ValueError(f'backend must be "auto", "compiled" or "reference", not {backend!r}.')
    run = _run
    if torch.compiler.is_compiling():
        if torch.compiler.is_exporting():
            backend = "reference"
        else:
            run = torch.compiler.disable(_run)
    return run(cell, inputs, sequence_length, initial_state, dtype, time_major, reverse, reset, backend)


def _run(
    given: Any,
    inputs: Any,
    sequence_length: Any,
    state: Any,
    dtype: torch.dtype | None,
    time_major: bool,
    reverse: bool,
    reset: Tensor | None,
    backend: Backend,
) -> tuple[Any, Any]:
    call = Call(given, inputs, sequence_length, state, dtype, time_major, reverse, reset)
    if call.operands is None:
        return call.run(backend)
    with torch.autocast(call.layout.device.type, enabled=False):
        return call.run(backend)


class _Restarting(nn.Module):
    """The cell that a `reset` mask makes of another. Its inputs are `(x, reset)`."""

    def __init__(self, cell: Any, fresh: Any) -> None:
        super().__init__()
        self.cell, self.fresh = cell, (fresh,)

    def forward(self, inputs: tuple[Any, Tensor], state: Any) -> tuple[Any, Any]:
        return self.cell(inputs[0], reference.choose_state(inputs[1], self.fresh[0], state))


class Call:
    """A driver call with its arguments checked, which either backend can run."""

    def __init__(
        self,
        cell: Any,
        inputs: Any,
        sequence_length: Any = None,
        initial_state: Any = None,
        dtype: torch.dtype | None = None,
        time_major: bool = False,
        reverse: bool = False,
        reset: Tensor | None = None,
    ) -> None:
        self.given, self.reverse = cell, reverse
        self.kept = cell.kept[reset is not None] if isinstance(cell, FrozenCell) else None
        cell = cell.cell if isinstance(cell, FrozenCell) else as_cell(cell)
        if not callable(cell) or isinstance(cell, type | nn.RNNBase):
            raise arguments.not_a_cell(cell)
        self.packed = inputs if isinstance(inputs, PackedSequence) else None
        if self.packed is None:
            self.layout = arguments.layout_of(inputs, time_major)
        elif sequence_length is None and reset is None:
            self.layout, inputs = PackedLayout.of(self.packed), self.packed.data
        else:
            raise ValueError("a PackedSequence takes neither sequence_length nor reset. Pass a padded batch.")
        self.lengths = None if sequence_length is None else arguments.lengths_of(sequence_length, self.layout)

        batch, kind = self.layout.batch, self.layout.device.type
        if initial_state is None or reset is not None:
            fresh = arguments.zero_state(cell, batch, dtype, inputs)
        state = fresh if initial_state is None else initial_state
        arguments.check_state(state, batch)
        autocast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        self.operands = torch.get_autocast_dtype(kind) if autocast else None
        if autocast:
            weight = arguments.parameter_of(cell)
            wide = torch.float32 if weight is None else weight.dtype
            inputs, state = (
                optree.tree_map(lambda t: t.to(wide) if t.dtype == self.operands else t, tree)
                for tree in (inputs, state)
            )
        self.cell, self.inputs, self.state = cell, inputs, state
        self.step, self.step_inputs = cell, inputs
        if reset is not None:
            self.step, self.step_inputs = (
                _Restarting(cell, fresh),
                (inputs, arguments.reset_of(reset, self.layout)),
            )
        self.masks: list[Tensor] = []

    def run(self, backend: Backend) -> tuple[Any, Any]:
        if backend == "reference":
            return self.plain()
        try:
            return self.compiled()
        except NotCompilable as error:
            if backend == "compiled":
                raise self.refusal(error) from error.__cause__
            reason = f"{type(self.given).__name__} cannot be compiled: {error}"
        result = self.plain()
        if self.given not in _warned:
            _warned.add(self.given)
            warnings.warn(f"{reason}. It runs in the plain loop, which is slower.", stacklevel=4)
        return result

    def refusal(self, error: NotCompilable) -> NotCompilable:
        """What to tell a caller who insists on compiling. Raises at once if the arguments are to blame."""
        arguments.check_state_fits(self.cell, self.state, self.layout.batch)
        if isinstance(error.__cause__, RuntimeError | ValueError):
            arguments.blame(self.cell, self.padded(self.inputs)[0], self.state, error)
        remedy = 'Use backend="auto" to run it in the plain loop.'
        return NotCompilable(f"{type(self.given).__name__} cannot be compiled: {error}. {remedy}")

    def bind(self) -> tuple[compiled.Binding, list[Tensor], list[Tensor]]:
        kept = self.kept
        known = len(kept.bindings) if kept else 0
        bound = compiled.bind(
            self.step, self.step_inputs, self.state, self.layout, self.operands, self.masks, kept
        )
        if kept and len(kept.bindings) != known:
            drop_if_weights_differ(kept, bound[0])
        return bound

    def compiled_layout(self) -> Layout:
        return self.layout if self.lengths is None else RaggedLayout(self.layout, self.lengths)

    def compiled(self, noise: dict | None = None) -> tuple[Any, Any]:
        binding, xs, states = self.bind()
        prepared = self.kept.prepared if self.kept and not self.masks else None
        outputs, state = compiled.run(
            binding, xs, states, Run(self.compiled_layout(), self.reverse, prepared), noise
        )
        return self._repacked(outputs), state

    def plain(self) -> tuple[Any, Any]:
        arguments.check_state_fits(self.cell, self.state, self.layout.batch)
        inputs, lengths = self.padded(self.step_inputs)
        try:
            outputs, state = reference.run(
                self.step, inputs, self.state, self.layout, lengths, self.reverse, self.operands, self.masks
            )
        except (RuntimeError, ValueError) as error:
            arguments.blame(self.cell, self.padded(self.inputs)[0], self.state, error)
            raise
        if self.packed is not None and lengths is not None:
            sort, longest_first = self.layout.sort, sorted(lengths.tolist(), reverse=True)
            outputs = optree.tree_map(
                lambda y: pack_padded_sequence(sort(y.transpose(0, 1)), longest_first, batch_first=True).data,
                outputs,
            )
        return self._repacked(outputs), state

    def padded(self, inputs: Any) -> tuple[Any, np.ndarray | None]:
        if self.packed is None:
            return inputs, self.lengths
        padded, lengths = pad_packed_sequence(self.packed._replace(data=inputs))
        return padded, lengths.numpy()

    def _repacked(self, outputs: Any) -> Any:
        packed = self.packed
        return outputs if packed is None else optree.tree_map(lambda y: packed._replace(data=y), outputs)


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
    for t, found in enumerate(shapes):
        if found != shapes[0]:
            raise ValueError(
                f"step {t} has shapes {found}, but step 0 has {shapes[0]}. Pad, and pass sequence_length."
            )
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
    forward, backward = (
        dynamic_rnn(
            cell,
            inputs,
            sequence_length,
            state,
            dtype,
            time_major=time_major,
            reverse=reverse,
            backend=backend,
        )
        for cell, state, reverse in ((cell_fw, initial_state_fw, False), (cell_bw, initial_state_bw, True))
    )
    return (forward[0], backward[0]), (forward[1], backward[1])


def stack_bidirectional_dynamic_rnn(
    cells_fw: Sequence[Any],
    cells_bw: Sequence[Any],
    inputs: Tensor,
    initial_states_fw: Sequence[Any] | None = None,
    initial_states_bw: Sequence[Any] | None = None,
    dtype: torch.dtype | None = None,
    sequence_length: Any = None,
    *,
    time_major: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, tuple, tuple]:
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
        inputs = torch.cat(outputs, -1)
        states.append(state)
    states_fw, states_bw = zip(*states, strict=True)
    return inputs, states_fw, states_bw
