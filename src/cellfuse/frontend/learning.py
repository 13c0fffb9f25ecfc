"""From a call to a compiled step: look it up, or else observe the plain loop until it is shown to be safe."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from ..ir.calls import CallFailed
from ..runtime.devices import backend_for
from ..runtime.layout import Layout
from ..runtime.program import has_saved_tensor_hooks
from ..runtime.stages import Run
from . import known
from .arranging import as_rows
from .comparison import Case, compare
from .compiled import Binding, CompiledStep
from .containers import Path, copy_of, key_order
from .draws import Draws
from .errors import NotCompilable, compiler_fault
from .known import Entry, Refusal
from .observation import Observation, flags_of, observe, settings, unhooked
from .plain_loop import PlainLoop
from .replay import overwrites_saved, replay
from .trace import digest

MOST_FAILURES = 3  # observed steps that change something, before the plain loop takes over
_MOST_STEPS = 8
_ULPS = 1024


def key_of(cell: Any, inputs: tuple, states: tuple, layout: Layout, operands: torch.dtype | None) -> tuple:
    """All that a step depends on beside its guard and the batch size.

    `inputs` and `states` are flattened trees. A single step cannot confirm itself, so it is known apart.
    """
    (xs, x_tree), (hs, state_tree), axes = inputs, states, layout.leading_axes
    first = (layout.batch,)
    return (
        id(cell.__code__ if type(cell) is FunctionType else type(cell)),  # only to spread the guards
        *[(x.shape[axes:], x.dtype, x.requires_grad) for x in xs],
        *[(h.shape[1:] if h.shape[:1] == first else (None, h.shape), h.dtype, h.requires_grad) for h in hs],
        x_tree,
        state_tree,
        key_order(x_tree),
        key_order(state_tree),
        layout.device,
        layout.steps == 1,
        operands,
        backend_for(layout.device).allows_tf32(),
        settings(),
    )


def next_flags(loop: PlainLoop) -> tuple:
    return flags_of([*optree.tree_leaves(loop.next_input()), *optree.tree_leaves(loop.state)])


class Outcome(NamedTuple):
    """What is to run the steps that remain: a binding, or else the plain loop, for some `reason` or none."""

    binding: Binding | None = None
    reason: str | None = None


@dataclass
class _Step:
    """An observed step, and how things stood before it."""

    key: tuple
    state: Any
    taken: int
    draws: int
    masks: int
    seen: Observation
    compiled: CompiledStep | None = None


class Learner:
    """`key(state)` is the call's key at that state. `earlier` is what is known against the step so far."""

    def __init__(
        self,
        loop: PlainLoop,
        key: Callable[[Any], tuple],
        operands: torch.dtype | None,
        earlier: Refusal | None,
        dry: bool,
    ) -> None:
        self.loop, self.key, self.operands, self.earlier = loop, key, operands, earlier
        self.draws, self.dry = Draws(dry), dry
        self.steps: list[_Step] = []
        self.refills: list[Path] = []  # of the state's containers, if the loop went on with copies
        if dry:
            loop.state = copy_of(loop.state)

    def learn(self) -> Outcome:
        """Afterwards the loop has taken the steps that stand, which a binding does not run again."""
        setup = self.earlier.setup if self.earlier else 0
        if 0 < setup < self.loop.layout.steps and not self.dry and not has_saved_tensor_hooks():
            for _ in range(setup):
                self.loop.advance()
            if binding := self._find():
                return Outcome(binding)
        try:
            return self._observe()
        finally:
            self.draws.commit()

    def _observe(self) -> Outcome:
        loop, failures, last = self.loop, 0, None
        while not loop.done and failures < MOST_FAILURES and len(self.steps) < _MOST_STEPS:
            before, last = last, self._advance()
            if last.seen.problem:
                failures += 1
                if binding := self._known_from_here():
                    return Outcome(binding)
                continue
            try:
                last.compiled = CompiledStep(last.seen, self.operands)
                if loop.layout.steps == 1 or (before and self._confirms(before, last)):
                    return Outcome(self._accept(last))
            except NotCompilable as error:
                return self._refuse(str(error), MOST_FAILURES)
        if last is None:
            return Outcome()
        if last.seen.problem:
            earlier = self.earlier.failures if self.earlier else 0
            outcome = self._refuse(last.seen.problem, failures + earlier)
            return outcome if failures > 1 or failures + earlier >= MOST_FAILURES else Outcome()
        if loop.done:  # too short to tell
            return Outcome()
        return self._refuse("no two steps in a row did the same", MOST_FAILURES)

    def _advance(self, aliased: bool = False) -> _Step:
        loop = self.loop
        before = (
            self.key(loop.state),
            copy_of(loop.state),
            len(loop.outputs),
            len(self.draws.pending),
            len(loop.masks),
        )

        def stepper(cell: Any, x: Any, state: Any, within: Any) -> Any:
            result, seen = observe(
                cell, x, state, self.draws, within, aliased, None if loop.batched else loop.layout.device
            )
            self.steps.append(_Step(*before, seen))
            return result

        loop.advance(stepper)
        seen = self.steps[-1].seen
        if seen.ambiguous and not seen.problem:  # it changed nothing, so it can be taken again
            self.refills = seen.refilled
            self._rewind(len(self.steps) - 1)
            self.steps.pop()
            return self._advance(aliased=True)
        return self.steps[-1]

    def _find(self) -> Binding | None:
        loop = self.loop
        if loop.done:
            return None
        found = known.find(
            self.key(loop.state), loop.layout.batch, loop.cell, lambda: next_flags(loop), loop.masks
        )
        return found if isinstance(found, Binding) else None

    def _known_from_here(self) -> Binding | None:
        if found := self._find():
            self._note_setup(len(self.steps))
            if not self.loop.masks:  # the binding holds those of the observed steps
                self._rewind(self._first_covered(found.step, found.captures))
        return found

    def _note_setup(self, count: int) -> None:
        """Steps that set something up at the start of each call are not observed again, only run."""
        if count and not (first := self.steps[0]).taken:
            entry = Entry(first.seen.guard, Refusal("the first steps differ from the rest", 0, count))
            known.add(first.key, self.loop.layout.batch, entry, self.earlier)

    def _confirms(self, before: _Step, last: _Step) -> bool:
        seen, count = last.seen, len(optree.tree_leaves(last.state))
        if key_order(optree.tree_structure(last.state)) != key_order(optree.tree_structure(self.loop.state)):
            return False
        if seen.recorder.reads_flags:  # those of the state must have come to rest
            now = optree.tree_leaves(self.loop.state)
            if flags_of(now) != flags_of(seen.given[len(seen.given) - count :]):
                return False
        assert last.compiled is not None
        return before.compiled is not None and _stands_for(last.compiled, seen.recorder.captures, before)

    def _refuse(self, reason: str, failures: int) -> Outcome:
        # Activation checkpointing must see the same at its second run, so that is observed again too.
        if not has_saved_tensor_hooks():
            entry = Entry(self.steps[-1].seen.guard, Refusal(reason, failures))
            known.add(self.steps[0].key, self.loop.layout.batch, entry, self.earlier)
        return Outcome(reason=reason)

    def _first_covered(self, compiled: CompiledStep, captures: list[Tensor]) -> int:
        """From which observed step on the kernel would have done the same."""
        first = len(self.steps)
        while first and _stands_for(compiled, captures, self.steps[first - 1]):
            first -= 1
        return first

    def _accept(self, last: _Step) -> Binding:
        compiled, seen, loop = last.compiled, last.seen, self.loop
        assert compiled is not None
        first = self._first_covered(compiled, seen.recorder.captures)
        covered = self.steps[first:]
        try:
            with unhooked():
                _compare(compiled, seen, covered[0].seen, loop.masks)
        except NotCompilable:
            raise
        except CallFailed as error:
            raise NotCompilable(f"an operation failed with {error.__cause__!r}") from error
        except Exception as error:  # the plain loop has just run this step, so the fault is ours
            raise NotCompilable(compiler_fault(f"its kernel failed with {error!r}")) from error
        compiled.guard = seen.guard
        steady = next(i for i in range(first, len(self.steps)) if self.steps[i].compiled)
        for step in (self.steps[i] for i in {first, steady}):
            flags = flags_of(step.seen.given) if seen.recorder.reads_flags else None
            known.add(step.key, loop.layout.batch, Entry(seen.guard, compiled, flags), self.earlier)
        self._note_setup(steady)
        self._rewind(first)
        scopes = [scope.mapping for scope, _, _ in seen.writes]
        binding = compiled.bind([*seen.recorder.captures, *scopes], loop.masks)
        assert binding is not None
        return binding

    def _rewind(self, first: int) -> None:
        """Forget the observed steps from `first` on, with their draws. The kernel will run them again."""
        if first < len(self.steps):
            step = self.steps[first]
            self.loop.state = step.state
            del self.loop.outputs[step.taken :], self.loop.masks[step.masks :]
            self.draws.commit(step.draws)


def _stands_for(compiled: CompiledStep, captures: list[Tensor], step: _Step) -> bool:
    """Whether the compiled step, on these captures, computes what that one did."""
    seen = step.seen
    if step.compiled:
        return compiled.equals(step.compiled) and list(map(id, captures)) == list(
            map(id, seen.recorder.captures)
        )
    if seen.trace is None or seen.trees[0] != compiled.trees[0]:
        return False
    made = {n: t for n, t in seen.recorder.tensors.items() if n >= 0 and any(t is c for c in captures)}
    known_step = dict(zip((ref.number for ref in compiled.trace.captures), captures, strict=True))
    return digest(seen.trace, made) == digest(compiled.trace, known_step)


def _compare(compiled: CompiledStep, seen: Observation, first: Observation, masks: list[Tensor]) -> None:
    """Run the kernel on a real step's tensors, with the gradients that the `first` step needs.

    The real step's own graph is left alone, since hooks hang on it. Its operators are run again instead.
    """
    trace, recorder, masks = compiled.trace, seen.recorder, list(masks)
    if overwrites_saved(trace, seen.given, recorder.captures, masks, recorder.noise):
        raise NotCompilable("the step changes in place a tensor that its backward pass needs")
    needs = [t.requires_grad for t in (*first.given, *recorder.captures)]
    copies = [_strided_copy(t.detach()) for t in seen.given] + [t.detach() for t in recorder.captures]
    leaves = [t.requires_grad_(need) if need else t for t, need in zip(copies, needs, strict=True)]
    given, captures = leaves[: len(seen.given)], leaves[len(seen.given) :]
    saved = set()

    def note(t: Tensor) -> Tensor:
        saved.add(_memory(t))
        return t.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        replayed, _ = replay(trace, given, captures, masks, recorder.noise)
    # The real step's values, with the gradients of the replay.
    want = [_WithValue.apply(t, real.detach()) for t, real in zip(replayed, seen.results, strict=True)]

    binding = compiled.bind(captures, masks, write=False)
    assert binding is not None
    count, axes = len(trace.inputs), compiled.lowered.axes
    layout = Layout(1, axes.size, True, trace.device)
    given, want = (
        as_rows(given, axes.inputs + axes.states, axes.size),
        as_rows(want, axes.outputs + axes.states, axes.size),
    )
    noise = [order.by_row(t) for order, t in zip(compiled.lowered.draws, recorder.noise, strict=True)]
    sources = [t for t in leaves if t.requires_grad and torch.is_grad_enabled()]
    case = Case(binding, [x[None] for x in given[:count]], given[count:], Run(layout, False), noise, sources)
    outputs = len(trace.outputs)
    verdicts = compare(case, [*(y[None] for y in want[:outputs]), *want[outputs:]], _ULPS)
    if wrong := [error for error, is_wrong in verdicts if is_wrong]:
        raise NotCompilable(
            compiler_fault(f"its kernel differs from a real step by {max(wrong):.1e} (relative)")
        )

    exposed = set(map(_memory, leaves)) - saved
    tensors = binding.sources(case.xs, case.states, case.run, noise)
    by_leaf = {"input": given[:count], "state": given[count:]}
    compiled.borrowed = frozenset(
        x
        for x, t in zip(binding.program.sources, tensors, strict=True)
        if not isinstance(x, int)
        and _memory(by_leaf[x.op][x.attr] if x.op in by_leaf and isinstance(x.attr, int) else t) in exposed
    )


def _strided_copy(t: Tensor) -> Tensor:
    """The trace's views may rely on the strides."""
    copy = t.new_empty_strided(t.shape, t.stride())
    overlaps = torch._debug_has_internal_overlap(copy) == 1
    return t.clone() if overlaps else copy.copy_(t)


def _memory(t: Tensor) -> int:
    return t.untyped_storage()._cdata if t.layout == torch.strided else 0


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        return g, None
