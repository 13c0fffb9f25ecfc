"""From a call to a compiled step: look it up, or else observe the plain loop until it is shown to be safe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from ..runtime.devices import backend_for
from ..runtime.layout import Layout
from ..runtime.program import has_saved_tensor_hooks
from . import known
from .binding import Binding, bind
from .carried import NOTHING
from .compiled import CompiledStep
from .containers import Path, copy_of, key_order
from .draws import Draws
from .errors import NotCompilable
from .known import Entry, Refusal
from .observation import Observation, flags_of, observe, settings, unhooked
from .paths import decisions
from .plain_loop import PlainLoop
from .trace import digest
from .verification import verify

MOST_FAILURES = 3  # observed steps that change something, before the plain loop takes over
_MOST_STEPS = 8


def key_of(cell: Any, inputs: tuple, states: tuple, layout: Layout, operands: torch.dtype | None) -> tuple:
    """All that a step depends on beside its guard and the batch size.

    `inputs` and `states` are flattened trees. A single step cannot confirm itself, so it is known apart.
    """
    (xs, x_tree), (hs, state_tree), axes = inputs, states, layout.leading_axes
    return (
        id(cell.__code__ if type(cell) is FunctionType else type(cell)),  # only to spread the guards
        *[(x.shape[axes:], x.dtype, x.requires_grad) for x in xs],
        *[_form(h, layout.batch) for h in hs],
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


def _form(h: Any, batch: int) -> Any:
    if not isinstance(h, Tensor):
        return type(h)
    return h.shape[1:] if h.shape[:1] == (batch,) else (None, h.shape), h.dtype, h.requires_grad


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
    holder: Any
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
        self.carry = NOTHING
        self.refills: list[Path] = []  # of the state's containers, if the loop went on with copies
        if dry:
            loop.state = copy_of(loop.state)

    def learn(self) -> Outcome:
        """Afterwards the loop has taken the steps that stand, which a binding does not run again."""
        setup = self.earlier.setup if self.earlier and not (self.dry or has_saved_tensor_hooks()) else 0
        for _ in range(setup):
            self.loop.advance()
            if self.loop.done or (binding := self.find()):
                return Outcome(None if self.loop.done else binding)
        try:
            return self._observe()
        finally:
            self.draws.commit()

    def _observe(self) -> Outcome:
        loop, failures, last = self.loop, 0, None
        while not loop.done and failures < MOST_FAILURES and len(self.steps) < _MOST_STEPS:
            before, last = last, self.advance()
            if last.seen.problem:
                failures += not last.seen.is_settling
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
        if loop.done and (last.seen.is_settling or not last.seen.problem):  # too short to tell
            if any(step.seen.is_settling for step in self.steps):
                self._note_setup(len(self.steps))
                if self.earlier and self.earlier.setup:
                    self.earlier.setup = loop.taken
            return Outcome()
        if last.seen.problem:
            earlier = self.earlier.failures if self.earlier else 0
            failures = MOST_FAILURES if last.seen.is_settling else failures
            outcome = self._refuse(last.seen.problem, failures + earlier)
            return outcome if failures > 1 or failures + earlier >= MOST_FAILURES else Outcome()
        return self._refuse("no two steps in a row did the same", MOST_FAILURES)

    def advance(self, aliased: bool = False) -> _Step:
        loop, aliased = self.loop, aliased or bool(self.carry.tensors)  # `self.h` may be the state too
        device = None if loop.batched else loop.layout.device
        before = (
            self.key(loop.state),
            copy_of(loop.state),
            loop.holder,
            len(loop.outputs),
            len(self.draws.pending),
            len(loop.masks),
        )

        def stepper(cell: Any, x: Any, state: Any, within: Any) -> Any:
            result, seen = observe(cell, x, state, self.draws, within, aliased, device, self.carry)
            self.steps.append(_Step(*before, seen))
            return result

        with unhooked():
            loop.advance(stepper, on_copies=aliased)
        seen = self.steps[-1].seen
        self.carry = seen.carry
        if aliased:
            self.refills = seen.refilled
        elif seen.ambiguous and not seen.problem:  # it changed nothing, so it can be taken again
            self._rewind(len(self.steps) - 1)
            self.steps.pop()
            return self.advance(aliased=True)
        return self.steps[-1]

    def find(self) -> Binding | None:
        loop = self.loop
        if loop.done:
            return None
        found = known.find(
            self.key(loop.state), loop.layout.batch, loop.cell, lambda: next_flags(loop), loop.masks
        )
        return found if isinstance(found, Binding) else None

    def _known_from_here(self) -> Binding | None:
        if found := self.find():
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
            count += seen.carrying.own
            now = [*optree.tree_leaves(self.loop.state), *seen.carry.tensors]
            if flags_of(now) != flags_of(seen.given[len(seen.given) - count :]):
                return False
        assert last.compiled is not None
        if before.compiled is None:
            return False
        # Another path is learnt when the kernel comes to it.
        branches = decisions(before.compiled.trace) != decisions(last.compiled.trace)
        return branches or _stands_for(last.compiled, seen.recorder.captures, before)

    def _refuse(self, reason: str, failures: int) -> Outcome:
        # Activation checkpointing must see the same at its second run, so that is observed again too.
        if not has_saved_tensor_hooks():
            entry = Entry(self.steps[-1].seen.guard, Refusal(reason, failures))
            known.add(self.steps[0].key, self.loop.layout.batch, entry, self.earlier)
        return Outcome(reason=reason)

    def _first_covered(self, compiled: CompiledStep, captures: list[Tensor]) -> int:
        """From which observed step on the kernel would have done the same."""
        first = len(self.steps)
        while first and not compiled.carrying and _stands_for(compiled, captures, self.steps[first - 1]):
            first -= 1
        return first

    def _accept(self, last: _Step) -> Binding:
        compiled, seen, loop = last.compiled, last.seen, self.loop
        assert compiled is not None
        first = self._first_covered(compiled, seen.recorder.captures)
        covered = self.steps[first:] or [last]
        # Observed steps that kept state, or took another path, stand. Later calls need not take them.
        stand = bool(compiled.carrying or (first and decisions(compiled.trace)))
        if stand and has_saved_tensor_hooks():  # activation checkpointing must see the same at its second run
            raise NotCompilable("state on `self`, or a branch that goes both ways, under saved-tensor hooks")
        verify(compiled, seen, covered[0].seen, seen.recorder.captures, loop.masks)
        compiled.guard = seen.guard
        steady = next(i for i, step in enumerate(self.steps) if step.compiled and (stand or i >= first))
        starts = [covered[0], next(step for step in covered if step.compiled), last]
        if stand and not compiled.reads_flags:
            starts += [step for step in self.steps if self._plain_key(step) == self._plain_key(last)]
        self.add(compiled, starts)
        self._note_setup(steady)
        self._rewind(first)
        found = compiled.guard(loop.cell) if compiled.carrying else seen.found
        if found is None or (binding := bind(compiled, found, loop.masks)) is None:
            raise NotCompilable("what the step keeps does not stay the same in form")
        return binding

    def _plain_key(self, step: _Step) -> tuple:
        """But for which states need gradients."""
        return self.key(optree.tree_map(lambda t: t.detach() if isinstance(t, Tensor) else t, step.state))

    def add(self, compiled: CompiledStep, starts: Sequence[_Step | tuple]) -> None:
        """Make it known for calls that begin as those steps did, or under those keys."""
        entries: dict[tuple, tuple | None] = {}
        for start in starts:
            if isinstance(start, tuple):
                entries[repr(None), start] = None
            else:
                explicit = start.seen.given[: len(start.seen.given) - start.seen.carrying.own]
                flags = flags_of(explicit) if compiled.reads_flags else None
                entries[repr(flags), start.key] = flags
        for (_, key), flags in entries.items():
            known.add(key, self.loop.layout.batch, Entry(compiled.guard, compiled, flags), self.earlier)
        compiled.keys = [key for _, key in entries]

    def _rewind(self, first: int) -> None:
        """Forget the observed steps from `first` on, with their draws. The kernel will run them again."""
        if first < len(self.steps):
            step = self.steps[first]
            self.loop.state, self.loop.holder = step.state, step.holder
            del self.loop.outputs[step.taken :], self.loop.masks[step.masks :]
            self.draws.commit(step.draws)


def _stands_for(compiled: CompiledStep, captures: list[Tensor], step: _Step) -> bool:
    """Whether the compiled step, on these captures, computes what that one did."""
    seen = step.seen
    if step.compiled:
        return compiled.equals(step.compiled) and list(map(id, captures)) == list(
            map(id, seen.recorder.captures)
        )
    if (
        seen.trace is None
        or seen.trees[0] != compiled.trees[0]
        or decisions(seen.trace) != decisions(compiled.trace)
    ):
        return False
    made = {n: t for n, t in seen.recorder.tensors.items() if n >= 0 and any(t is c for c in captures)}
    known_step = dict(zip((ref.number for ref in compiled.trace.captures), captures, strict=True))
    return digest(seen.trace, made) == digest(compiled.trace, known_step)
