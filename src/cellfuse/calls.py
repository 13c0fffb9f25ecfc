"""One driver call: its lengths, resets and packing, and the choice between a kernel and the plain loop."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from types import FunctionType
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._device import DeviceContext

from . import arguments
from .cells.base import as_cell
from .frontend import backoff, known
from .frontend.batch_axis import Moved, find_batch_axes, may_mislead
from .frontend.binding import Binding
from .frontend.complex_values import Converted, OnReals, as_complex, as_reals
from .frontend.containers import NOT_APART, Path, are_apart, refill
from .frontend.detours import run_in_kernels
from .frontend.errors import NotCompilable, users_level
from .frontend.known import Refusal
from .frontend.learning import MOST_FAILURES, Learner, Outcome, key_of, next_flags
from .frontend.masks import Masks
from .frontend.plain_loop import Holding, PlainLoop, Restarting
from .frontend.recorder import active_recorder
from .ir.calls import CallFailed
from .kept import Entry, Frozen, Kept
from .runtime.devices import is_capturing, why_unsupported
from .runtime.layout import Layout, PackedLayout, RaggedLayout
from .runtime.program import has_saved_tensor_hooks, is_transformed
from .runtime.stages import Run

Backend = Literal["auto", "compiled", "reference"]
_LEAF = optree.treespec_leaf()
_warned: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id, since a cell need not be hashable


class Call:
    """A driver call with its arguments checked."""

    batched, stops = True, False  # as in `PlainLoop`
    kept: Kept | None = None
    packed: PackedSequence | None = None
    lengths: np.ndarray | None = None
    _has_axes = False  # whether a real step has shown where the states have their batch axis
    known: Binding | None = None  # if the step did not have to be learnt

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
        self.kept = cell.kept[reset is not None] if isinstance(cell, Frozen) else None
        self.cell = cell = cell.cell if isinstance(cell, Frozen) else as_cell(cell)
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

        batch = self.layout.batch
        if initial_state is None or (reset is not None and hasattr(cell, "zero_state")):
            fresh = arguments.zero_state(cell, batch, dtype, inputs, widen=initial_state is None)
        inputs, state = self._under_autocast(inputs, fresh if initial_state is None else initial_state)
        step = self.given.plain_step() if self.kept else cell
        if reset is None:
            self._take(step, inputs, state)
        else:
            fresh = fresh if hasattr(cell, "zero_state") else optree.tree_map(torch.zeros_like, state)
            self._take(Restarting(step, fresh), (inputs, arguments.reset_of(reset, self.layout)), state)
        by_row = sequence_length is not None or self.packed is not None or reset is not None
        if state is None and by_row:
            raise arguments.no_zero_state(cell)
        arguments.check_state(self.flat_state[0], batch, by_row)

    def _under_autocast(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        kind = self.layout.device.type
        autocast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        self.operands = torch.get_autocast_dtype(kind) if autocast else None
        if autocast:
            weight = arguments.parameter_of(self.cell)
            wide = torch.float32 if weight is None else weight.dtype
            inputs, state = (
                optree.tree_map(
                    lambda t: t.to(wide) if getattr(t, "dtype", None) == self.operands else t, tree
                )
                for tree in (inputs, state)
            )
        self.inputs, self.masks = inputs, Masks()  # of `sequence_dropout`
        return inputs, state

    def _take(self, step: Any, inputs: Any, state: Any) -> None:
        """What the loops run."""
        self.step, self.step_inputs, self.state = step, inputs, state
        self.flat_inputs, self.flat_state = _flatten(inputs), _flatten(state)
        self.loop: PlainLoop | None = None  # once it has begun
        self._refills: Sequence[Path] = ()  # a step that is taken again works on a copy of the state
        self.entry: Entry | None = None  # what a frozen cell keeps for this call

    def _with(self, step: Any, inputs: Any, state: Any) -> "Call":
        other = copy(self)
        other.kept = None
        other._take(step, inputs, state)
        return other

    def run_as_asked(self, backend: Backend) -> tuple[Any, Any]:
        if self.operands is None:
            return self.run(backend)
        with torch.autocast(
            self.layout.device.type, enabled=False
        ):  # the backends do the rounding themselves
            return self.run(backend)

    def run(self, backend: Backend) -> tuple[Any, Any]:
        if backend != "reference" and (real := self.on_reals()) is not self:
            given = Converted(self.state, real.state)
            outputs, state = real.run(backend)
            return as_complex(outputs), given.back(as_complex, state)
        if (
            self._may_mislead
            and not is_transformed()
            and (backend == "reference" or not self._is_known_by_row())
        ):
            return self._with_axes_found(backend)
        binding, reason = Outcome() if backend == "reference" else self.decide(backend == "compiled")
        refills = binding and binding.step.refilled and not self.taken
        if binding and refills and not are_apart(self.state, binding.captures):
            binding, reason = None, NOT_APART
        if binding:
            return self._refilled(self._compiled(binding, backend), binding.step.refilled)
        if reason and backend == "compiled":
            raise self.refusal(reason)
        result = self._refilled(self.plain(), self._refills)
        if reason and id(self.given) not in _warned:
            with suppress(TypeError):  # it has slots; Python's own filter then drops the repeats
                _warned[id(self.given)] = self.given
            warnings.warn(
                f"{self._title(reason)}. It runs in the plain loop, which is slower.",
                stacklevel=users_level(),
            )
        return result

    def _is_known_by_row(self) -> bool:
        found = known.find(self._key_at(self.state), self.layout.batch, self.step, self._flags, self.masks)
        return isinstance(found, Binding) and found.step.by_row

    def _with_axes_found(self, backend: Backend) -> tuple[Any, Any]:
        self._check_state()
        masks, self._has_axes = len(self.masks), True
        with self._blaming():
            axes, is_pure = find_batch_axes(self.begin())
        if not is_pure:
            return self.plain()
        del self.masks[masks:]
        self.loop, step = None, self.step
        if axes is None:
            return self.run(backend)
        moved = Moved(step.inner if isinstance(step, Restarting) else step, axes)
        step = Restarting(moved, moved.forth(step.fresh)) if isinstance(step, Restarting) else moved
        other = self._with(step, self.step_inputs, moved.forth(self.state))
        other.cell = moved
        outputs, state = other.run(backend)
        return outputs, moved.back(state)

    def single_step(self, binding: Binding | None) -> tuple[Any, Any] | None:
        """What the cell returns, if deciding has begun the loop, and so may have written to the state."""
        if self.loop is None:
            return None
        if not self.taken:
            self.loop.advance()
        paths = binding.step.refilled if binding else self._refills
        return self._refilled((self.loop.outputs[0], self.loop.state), paths)

    def on_reals(self) -> "Call":
        """The same call on real views of any complex inputs and states."""
        if not any(
            isinstance(t, Tensor) and t.is_complex() for t in self.flat_inputs[0] + self.flat_state[0]
        ):
            return self
        real = self._with(OnReals(self.step), as_reals(self.step_inputs), as_reals(self.state, planar=True))
        real.cell = real.step
        return real

    def decide(self, insist: bool, dry: bool = False) -> Outcome:
        """Find the compiled step, or learn it from the first real steps. `dry` leaves the generator alone."""
        xs, states, layout = self.flat_inputs[0], self.flat_state[0], self.layout
        if is_transformed():
            return Outcome(
                reason=None
                if active_recorder()
                else "a torch.func transform, a tracer or a dispatch mode is active"
            )
        if reason := _why_foreign(xs + states, layout.device):
            return Outcome(reason=reason)
        if dry:
            self.masks.generator = torch.Generator(layout.device)
        key = key_of(self.step, self.flat_inputs, self.flat_state, layout, self.operands)
        if self.kept and (entry := self.kept.find((key, layout.batch), self.step, self._flags)):
            if entry.binding.step.would_spoil_capture():
                return Outcome()
            self.entry = entry
            return Outcome(entry.binding)
        found = known.find(key, layout.batch, self.step, self._flags, self.masks)
        if isinstance(found, Binding):
            backoff.note_hit(key)
            outcome = Outcome(found)
        elif found and found.failures >= MOST_FAILURES and not insist and not has_saved_tensor_hooks():
            return Outcome(reason=found.reason)
        elif not layout.rows or not all(t.numel() for t in xs) or is_capturing(layout.device):
            return Outcome()  # there is nothing to observe, or no way to look at it
        else:
            outcome = self._learn(key, None if insist and found and found.failures else found, insist, dry)
        if outcome.binding and outcome.binding.step.dead_ends > MOST_FAILURES and not dry:
            return Outcome(reason=None if insist else "its values keep failing a kernel's run-time checks")
        if isinstance(found, Binding):
            self.known = found
        # A mask differs from call to call, so nothing that is made from one can be kept.
        if self.kept and outcome.binding and not (self.masks or self.taken or outcome.binding.step.carrying):
            trains = torch.is_grad_enabled() and any(t.requires_grad for t in xs + states)
            self.entry = self.kept.add((key, layout.batch), outcome.binding, self._flags, trains)
        return Outcome(self.entry.binding) if self.entry else outcome

    def _learn(self, key: tuple, earlier: Refusal | None, insist: bool, dry: bool) -> Outcome:
        may_skip = not (dry or earlier or has_saved_tensor_hooks())
        if may_skip and (outcome := backoff.instead_of_observing(key, self.step, self.layout.steps, insist)):
            return outcome
        with self._blaming():
            learner = Learner(self.begin(), self._key_at, self.operands, earlier, dry)
            outcome = learner.learn()
        if not learner.steps:
            backoff.note_hit(key)
        elif may_skip and any(outcome):
            backoff.note_observed(key, learner.steps[0].seen.snapshot, outcome, bool(self.masks))
        if not outcome.binding:
            self._refills = learner.refills
        return outcome

    @property
    def taken(self) -> int:
        """The steps that the plain loop has taken for good."""
        return self.loop.taken if self.loop else 0

    def refusal(self, reason: str) -> NotCompilable:
        """What to tell a caller who insists on compiling. Raises at once if the state is to blame."""
        self._check_state()
        return NotCompilable(f'{self._title(reason)}. Use backend="auto" to run it in the plain loop.')

    def kernel_run(self) -> Run:
        layout = self.layout if self.lengths is None else RaggedLayout(self.layout, self.lengths)
        return Run(layout, self.reverse, self.entry.binding.prepared if self.entry else None)

    def plain(self) -> tuple[Any, Any]:
        self._check_state()
        loop = self.loop or self.begin()
        with self._blaming():
            outputs, state = loop.finish()
        return self.from_padded(outputs), state

    def padded(self, inputs: Any) -> tuple[Any, np.ndarray | None]:
        """`inputs` as a padded batch, and its lengths."""
        if self.packed is None:
            return inputs, self.lengths
        padded, lengths = pad_packed_sequence(self.packed._replace(data=inputs))
        return padded, lengths.numpy()

    def _compiled(self, binding: Binding, backend: Backend) -> tuple[Any, Any]:
        if binding.step.is_plain and not self.taken:
            with suppress(CallFailed):
                ys, finals = binding.run(self.flat_inputs[0], self.flat_state[0], self.kernel_run())
                output_tree, state_tree = binding.step.trees
                outputs = ys[0] if output_tree.is_leaf() else output_tree.unflatten(ys)
                return self._repacked(outputs), state_tree.unflatten(finals)
            return self.plain()
        loop = self.loop or self.begin()
        if loop.lengths is not None and not binding.step.by_row:
            if not loop.done:
                loop.extend(*self.with_masks(loop).run(backend), loop.left)
        else:
            with self._blaming():
                run_in_kernels(Learner(loop, self._key_at, self.operands, None, False), binding)
        with self._blaming():
            outputs, state = loop.finish()
        return self.from_padded(outputs), state

    def with_masks(self, loop: PlainLoop) -> "Call":
        """The loop's remaining steps with their lengths as masks, for rows that depend on each other."""
        (leaves, tree), window = loop.filled, loop.window(loop.left)
        assert loop.live is not None
        *xs, live = (t[window].movedim(0, loop.time_axis) for t in (*leaves, loop.live))
        dense = self._with(Holding(self.step), (tree.unflatten(xs), live), loop.state)
        dense.packed = dense.lengths = None
        dense.layout = Layout(loop.left, loop.layout.batch, loop.layout.time_major, loop.layout.device)
        return dense

    def _refilled(self, result: tuple[Any, Any], paths: Sequence[Path]) -> tuple[Any, Any]:
        if paths and self.lengths is None and self.packed is None:  # lengths make new ones at each step
            holder = self.loop.holder if self.loop else self.state
            if optree.tree_paths(holder) == optree.tree_paths(result[1]):
                return result[0], refill(holder, result[1], paths)
        return result

    def _title(self, reason: str) -> str:
        name = self.given.__name__ if isinstance(self.given, FunctionType) else type(self.given).__name__
        return f"{name} cannot be compiled: {reason}"

    def _key_at(self, state: Any) -> tuple:
        return key_of(self.step, self.flat_inputs, optree.tree_flatten(state), self.layout, self.operands)

    def _flags(self) -> tuple:
        return next_flags(PlainLoop(*self._loop_arguments()))

    def _loop_arguments(self) -> tuple:
        inputs, lengths = self.padded(self.step_inputs)
        return (
            self.step,
            inputs,
            self.state,
            self.layout,
            lengths,
            self.reverse,
            self.operands,
            self.masks,
            self.batched,
            self.stops,
        )

    def begin(self) -> PlainLoop:
        self.loop = PlainLoop(*self._loop_arguments())
        return self.loop

    @property
    def _may_mislead(self) -> bool:
        by_row = self.lengths is not None or self.packed is not None or isinstance(self.step, Restarting)
        return by_row and not self._has_axes and may_mislead(self.flat_state[0])

    def _check_state(self) -> None:
        arguments.check_state_fits(self.cell, self.state, self.layout.batch)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        """If a step fails, raise a clearer error where the arguments are the cause."""
        try:
            yield
        except Exception as error:
            self._check_state()
            if self.batched and self.state is None and not self.taken:
                raise arguments.no_zero_state(self.cell) from error
            if self.batched and isinstance(error, RuntimeError | ValueError):
                arguments.blame(self.cell, self.padded(self.inputs)[0], self.state, error)
            raise

    def from_padded(self, outputs: Any) -> Any:
        """The plain loop's outputs, in the form of the inputs."""
        if self.packed is not None and self.loop and (lengths := self.loop.lengths) is not None:
            sort, longest_first = self.layout.sort, sorted(lengths.tolist(), reverse=True)
            outputs = optree.tree_map(
                lambda y: pack_padded_sequence(sort(y.transpose(0, 1)), longest_first, batch_first=True).data,
                outputs,
            )
        return self._repacked(outputs)

    def _repacked(self, outputs: Any) -> Any:
        packed = self.packed
        return outputs if packed is None else optree.tree_map(lambda y: packed._replace(data=y), outputs)


def _flatten(tree: Any) -> tuple[list[Tensor], optree.PyTreeSpec]:
    return ([tree], _LEAF) if type(tree) is Tensor else optree.tree_flatten(tree)


def _why_foreign(tensors: list[Tensor], device: torch.device) -> str | None:
    if torch._C._len_torch_function_stack() and not all(
        isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack()
    ):
        return "a function mode is active"
    for t in filter(torch.is_tensor, tensors):
        plain = type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided
        if not plain or t.device != device or t.dtype.is_complex:
            return f"a {t.dtype} {type(t).__name__} on {t.device} among the inputs or the state"
    return why_unsupported(device)
