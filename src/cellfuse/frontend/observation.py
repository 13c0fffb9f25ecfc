"""One real step, recorded and watched."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import optree
import torch
from torch import Tensor

from ..runtime.program import has_saved_tensor_hooks
from .backward_passes import record_backward_passes
from .carried import (
    NOTHING,
    Carry,
    Carrying,
    Change,
    Rebinding,
    account,
    are_private,
    loose_form,
    may_mutate,
    next_carry,
    rebindings,
)
from .containers import NOT_APART, Path, are_unshared, classes, contents, mutable_parts
from .draws import Draws
from .guards import Guard, make_guard
from .natives import same
from .recorder import Recorder
from .snapshot import Scope, Snapshot
from .trace import Ref, Trace, changes_first_argument
from .watch import Watch


def settings() -> tuple:
    """What PyTorch keeps for each thread, and a step may depend on."""
    modes = torch._C._len_torch_function_stack()
    device = torch.get_default_device() if modes else None
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), device


def flags_of(tensors: list[Tensor]) -> tuple:
    """What a step can learn about a row value beside its shape, type and device."""
    return tuple(
        [
            (t.requires_grad, t.is_leaf, t.is_contiguous(), _axes_in_memory(t))
            for t in tensors
            if isinstance(t, Tensor)
        ]
    )


def _axes_in_memory(t: Tensor) -> list[int]:
    """Results inherit this order, and it decides whether a reshape of them is a view or a copy."""
    return sorted((axis for axis, size in enumerate(t.shape) if size > 1), key=t.stride)


def unhooked() -> Any:
    """Hide what is saved from outer hooks: activation checkpointing expects the same at its second run."""
    if not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)


@dataclass
class Observation:
    """`problem` says why this step cannot stand for the others. The trace may be there all the same."""

    snapshot: Snapshot
    recorder: Recorder
    given: list[Tensor]  # the inputs, then the state
    batch: int | None  # the size of the inputs' first axis, if that is known to be the batch
    problem: str | None = None
    ambiguous: bool = (
        False  # a tensor was given twice, or given and captured, so its roles cannot be told apart
    )
    trace: Trace | None = None
    results: list[Tensor] = field(default_factory=list)  # the outputs, then the next state
    trees: tuple[optree.PyTreeSpec, ...] = ()  # of the outputs and the next state
    refilled: list[Path] = field(default_factory=list)  # the state's lists and dicts that it wrote to
    renews_containers: bool = False  # whether those of the next state are all its own
    inputs: list[Tensor] = field(default_factory=list)  # as it left them
    changes: list[Change] = field(default_factory=list)
    writes: list[tuple[Scope, str, Ref]] = field(default_factory=list)  # of tensors from the prologue
    carrying: Carrying = field(default_factory=Carrying)
    carried: list[Any] = field(default_factory=list)  # the tensors that it carries, then the slots' owners
    carry: Carry = NOTHING  # what the next step should expect
    is_settling: bool = False  # whether its only problem is that it expected to carry something else

    @property
    def wanted(self) -> list[Any]:
        """The captures, the dictionaries that are written to, and what is carried."""
        return [*self.recorder.captures, *(scope for scope, _, _ in self.writes), *self.carried]

    @property
    def found(self) -> list[Any]:
        """What the guard would have returned before the step."""
        return [thing.mapping if isinstance(thing, Scope) else thing for thing in self.wanted]

    @cached_property
    def guard(self) -> Guard:
        if self.problem:
            return make_guard(self.snapshot, skipped=self.changes)
        for t in () if self.recorder.reads_flags else self.carried[: self.carrying.own]:
            item = self.snapshot.items[id(t)]
            item.read, item.contents = loose_form, loose_form(t)
        return make_guard(self.snapshot, self.wanted)


def observe(
    cell: Any,
    x: Any,
    state: Any,
    draws: Draws,
    within: Any,
    aliased: bool = False,
    device: torch.device | None = None,
    carry: Carry = NOTHING,
) -> tuple[Any, Observation]:
    """What `cell(x, state)` returns, and what was learnt from it. `within` is the context that it runs in.

    With `aliased` the step is given aliases of the tensors, which only a pure step cannot tell from them.
    A loop that knows of no batch axis, and may have no inputs, names its `device`.
    """
    (xs, x_tree), (states, state_tree) = optree.tree_flatten(x), optree.tree_flatten(state)
    mutable = {len(xs) + i for i in carry.mutable} | carry.inputs
    numbers = not all(isinstance(t, Tensor) for t in states)
    states, aliased = [t for t in states if isinstance(t, Tensor)], aliased and not numbers
    explicit = [_alias(t) if aliased and i not in mutable else t for i, t in enumerate(xs + states)]
    given = [*explicit, *carry.tensors]
    recorder, before = Recorder(given, draws, device, mutable), settings()
    watch = Watch(cell, {Tensor, *classes(x_tree), *classes(state_tree)}, recorder)
    if any(map(vars, explicit)):
        recorder.refuse("a tensor with attributes of its own among the inputs or the state")
    if aliased:
        x, state = x_tree.unflatten(explicit[: len(xs)]), state_tree.unflatten(explicit[len(xs) :])
    containers = [(path, part, contents(part)) for path, part in mutable_parts(state)]
    originals = [t.clone() if i in mutable else t for i, t in enumerate(given)]
    versions = list(map(_version, given))
    with unhooked(), recorder.recording(), within, watch.watching():
        result = cell(x, state)
    if recorder.applied:
        record_backward_passes(recorder, watch)

    batch = None if device else len(xs[0])
    seen = Observation(watch.snapshot, recorder, originals, batch, changes=list(watch.snapshot.changes()))
    written = {path: part for path, part, held in containers if not same(tuple(contents(part)), tuple(held))}
    seen.refilled, seen.inputs = list(written), given[: len(xs)]
    overwritten = frozenset(i for i, t in enumerate(seen.inputs) if recorder.mutated.pop(id(t), None) is t)
    if isinstance(result, tuple | list) and len(result) == 2 and not recorder.refusal:
        (outputs, output_tree), (updates, next_tree) = map(optree.tree_flatten, result)
        seen.results, seen.trees = outputs + updates, (output_tree, next_tree)
        forms = [
            [(list(t.shape), t.dtype) for t in each if isinstance(t, Tensor)] for each in (states, updates)
        ]
        seen.renews_containers = _are_new(result, [part for _, part, _ in containers], watch.snapshot)
        drops = seen.renews_containers and not aliased and _only_drops(written, result[0], watch.snapshot)
        if numbers:
            seen.problem = "the state holds a Python number or object, which would have to be a tensor"
        elif not all(isinstance(t, Tensor) and not vars(t) for t in seen.results):
            seen.problem = "the step returns something other than plain tensors"
        elif next_tree != state_tree and next_tree.paths() != state_tree.paths():
            seen.problem = f"the step is given a state like {state_tree}, but returns {next_tree}"
        elif forms[0] != forms[1]:
            seen.problem = f"the step is given a state of {forms[0]}, but returns one of {forms[1]}"
        elif not drops and not _only_hands_on(written, result, watch.snapshot):
            seen.problem = NOT_APART
        elif settings() != before:
            seen.problem = "the step leaves gradients, or another of PyTorch's settings, switched"
        elif any(seen.inputs[i].requires_grad for i in overwritten):
            seen.problem = "the step changes in place an input that needs a gradient"
        else:
            seen.problem = _account(seen, watch, given, versions, len(xs), carry, result)
        if overwritten or drops:
            seen.refilled = [] if drops else seen.refilled
            _add_writes_to_arguments(seen, Carrying(inputs=overwritten, spoils_containers=drops), carry)
    seen.carry = seen.carry._replace(inputs=carry.inputs | overwritten)
    if recorder.refusal:
        seen.problem, seen.trace, seen.is_settling, seen.carry = recorder.refusal, None, False, NOTHING
    ids = set(map(id, explicit))
    if len(ids) < len(explicit) or not ids.isdisjoint(seen.snapshot.items):
        seen.ambiguous, seen.trace = True, None
        if seen.carrying:  # it cannot be taken again
            seen.problem, seen.is_settling = "the step is given a tensor that it also finds elsewhere", True
    return result, seen


def _version(t: Tensor) -> int:
    return 0 if t.is_inference() else t._version


def _alias(t: Tensor) -> Tensor:
    return torch.ops.aten.alias(t) if t.requires_grad else t.detach()


def _only_hands_on(written: dict[Path, Any], result: Any, snapshot: Snapshot) -> bool:
    """Whether each of these containers comes back where it was in the state, and is nowhere else."""
    ids = set(map(id, written.values()))
    back = {path: id(part) for path, part in mutable_parts(tuple(result)) if id(part) in ids}
    in_place = back == {(1, *path): id(part) for path, part in written.items()}
    return in_place and len(ids) == len(written) and ids.isdisjoint(snapshot.items)


def _only_drops(written: dict[Path, Any], output: Any, snapshot: Snapshot) -> bool:
    """Whether there are such containers, and only the step's caller can still hold them."""
    ids = set(map(id, written.values()))
    unseen = ids.isdisjoint(snapshot.items) and are_unshared(output, tuple(written.values()))
    return unseen and 0 < len(ids) == len(written)


def _are_new(result: Any, given: list[Any], snapshot: Snapshot) -> bool:
    """Whether the next state's containers have just been made, and are nowhere else."""
    output, state = result
    ids = {id(part) for _, part in mutable_parts(state)}
    return ids.isdisjoint(snapshot.items) and are_unshared(state, (output, given))


def _add_writes_to_arguments(seen: Observation, writes: Carrying, expected: Carry) -> None:
    """The trace follows a change to an input only if it was `expected`."""
    if not seen.problem and not writes.inputs <= expected.inputs:
        seen.problem, seen.is_settling = seen.recorder.mutation, True
    seen.carrying, seen.trace = seen.carrying.joined(writes), None if seen.problem else seen.trace


def _account(
    seen: Observation,
    watch: Watch,
    given: list[Tensor],
    versions: list[int],
    inputs: int,
    carry: Carry,
    result: Any,
) -> str | None:
    """Make the trace. Returns the first change that it cannot account for, or what else cannot be guarded."""
    recorder, states = seen.recorder, given[inputs:]
    count = len(states) - len(carry.tensors)
    outputs, updates = seen.results[: len(seen.results) - count], seen.results[len(seen.results) - count :]
    rebound: list[Rebinding] = []
    problem, first = None, recorder.mutation
    if not carry.tensors and not recorder.mutated:
        seen.trace = recorder.trace(inputs, outputs, updates)
    for change in seen.changes:
        if write := _write_of_prologue(change, seen):
            seen.writes.append(write)
            continue
        item, _, name = change
        text = f"the step changes `{name}`, at {watch.places.get(name) or watch.places.get(item.name, '?')}"
        found = rebindings(change)
        rebound += found or ()
        first, problem = first or text, problem or (None if found else text)
    if rebound or recorder.mutated or carry.tensors or carry.mutable:
        places = {key: i for i, key in enumerate(seen.snapshot.items)}
        rebound.sort(
            key=lambda each: (places.get(id(getattr(each.owner, "owner", each.owner)), -1), str(each.key))
        )
        if not all(map(may_mutate, recorder.mutated.values())):
            return first or "the step changes its state in place"
        seen.carry = next_carry(states, count, rebound, recorder.mutated)
        if problem:
            return problem
        seen.trace, accounted = None, account(states, updates, rebound, recorder.mutated, carry.mutable)
        if accounted is None or not all(id(t) in seen.snapshot.items for t in carry.tensors):
            seen.is_settling = True
            return first or "the step changes other tensors from step to step"
        carrying, updates = accounted
        if not are_private(rebound, result, seen.snapshot):
            return f"the same object is held elsewhere, yet {first}"
        memory = [t.untyped_storage()._cdata for t in (*updates, *outputs)]
        trace = recorder.trace(inputs, outputs, updates)
        old = [t.untyped_storage()._cdata for t in states]
        moved = {
            k for i, a in enumerate(old) for j in range(len(old)) if i != j and a == memory[j] for k in (i, j)
        }
        if any(memory.count(memory[i]) > 1 or i in moved for i in carry.mutable):
            lines = (
                line
                for op, line in zip(trace.ops, trace.lines, strict=True)
                if changes_first_argument(op.func)
            )
            return f"the step changes in place a state that it also returns or moves, at {next(lines, '?')}"
        quiet = frozenset(i for i in carrying.kept if _version(states[i]) == versions[inputs + i])
        seen.carrying, seen.carried = (
            carrying._replace(quiet=quiet),
            [*carry.tensors, *(each.owner for each in rebound)],
        )
        seen.results, seen.trace = outputs + updates, trace
    return problem or _unguarded(seen, watch)


def _write_of_prologue(change: Change, seen: Observation) -> tuple[Scope, str, Ref] | None:
    """As by weight norm: a value of the prologue replaces one that was not used."""
    _, scope, name = change
    if scope is None or type(scope.mapping) is not dict:
        return None
    old, new = scope.found.get(name), scope.mapping.get(name)
    if not isinstance(old, Tensor) or not isinstance(new, Tensor) or new is old:
        return None
    ref, known = seen.recorder.made_by_prologue(new), seen.snapshot.items[id(old)]
    unused = not any(t is old for t in seen.recorder.tensors.values())
    return (scope, name, ref) if ref and unused and known.read and known.read(new) == known.contents else None


def _unguarded(seen: Observation, watch: Watch) -> str | None:
    captured = set(map(id, seen.recorder.captures))
    if not captured <= watch.snapshot.items.keys():
        return "the step uses a tensor that neither an operator nor an attribute gave it"
    return None
