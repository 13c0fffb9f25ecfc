"""One real step, recorded and watched."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import optree
import torch
from torch import Tensor

from ..runtime.program import has_saved_tensor_hooks
from .containers import NOT_APART, Path, classes, contents, mutable_parts
from .draws import Draws
from .guards import Guard, make_guard
from .natives import same
from .recorder import Recorder
from .snapshot import Item, Scope, Snapshot
from .trace import Op, Ref, Trace
from .watch import Watch


def settings() -> tuple:
    """What PyTorch keeps for each thread, and a step may depend on."""
    modes = torch._C._len_torch_function_stack()
    device = torch.get_default_device() if modes else None
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), device


def flags_of(tensors: list[Tensor]) -> tuple:
    """What a step can learn about a row value beside its shape, type and device."""
    return tuple([(t.requires_grad, t.is_leaf, t.is_contiguous(), _axes_in_memory(t)) for t in tensors])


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
    changes: list[tuple[Item, Scope | None, str]] = field(default_factory=list)
    writes: list[tuple[Scope, str, Ref]] = field(default_factory=list)  # of tensors from the prologue

    @cached_property
    def guard(self) -> Guard:
        """It returns the captures, then the dictionaries that are written to."""
        if self.problem:
            return make_guard(self.snapshot, skipped=self.changes)
        return make_guard(self.snapshot, [*self.recorder.captures, *(scope for scope, _, _ in self.writes)])


def observe(
    cell: Any,
    x: Any,
    state: Any,
    draws: Draws,
    within: Any,
    aliased: bool = False,
    device: torch.device | None = None,
) -> tuple[Any, Observation]:
    """What `cell(x, state)` returns, and what was learnt from it. `within` is the context that it runs in.

    With `aliased` the step is given aliases of the tensors, which only a pure step cannot tell from them.
    A loop that knows of no batch axis, and may have no inputs, names its `device`.
    """
    (xs, x_tree), (states, state_tree) = optree.tree_flatten(x), optree.tree_flatten(state)
    given = list(map(_alias, xs + states)) if aliased else xs + states
    recorder, before = Recorder(given, draws, device), settings()
    watch = Watch(cell, {Tensor, *classes(x_tree), *classes(state_tree)}, recorder)
    if any(map(vars, given)):
        recorder.refuse("a tensor with attributes of its own among the inputs or the state")
    if aliased:
        x, state = x_tree.unflatten(given[: len(xs)]), state_tree.unflatten(given[len(xs) :])
    containers = [(path, part, contents(part)) for path, part in mutable_parts(state)]
    with unhooked(), recorder.recording(), within, watch.watching():
        result = cell(x, state)

    seen = Observation(
        watch.snapshot,
        recorder,
        given,
        None if device else len(xs[0]),
        changes=list(watch.snapshot.changes()),
    )
    written = {path: part for path, part, held in containers if not same(tuple(contents(part)), tuple(held))}
    seen.refilled = list(written)
    if isinstance(result, tuple | list) and len(result) == 2 and not recorder.refusal:
        (outputs, output_tree), (updates, next_tree) = map(optree.tree_flatten, result)
        seen.results, seen.trees = outputs + updates, (output_tree, next_tree)
        forms = [
            [(list(t.shape), t.dtype) for t in each if isinstance(t, Tensor)] for each in (states, updates)
        ]
        if not all(isinstance(t, Tensor) and not vars(t) for t in seen.results):
            seen.problem = "the step returns something other than plain tensors"
        elif next_tree != state_tree and next_tree.paths() != state_tree.paths():
            seen.problem = f"the step is given a state like {state_tree}, but returns {next_tree}"
        elif forms[0] != forms[1]:
            seen.problem = f"the step is given a state of {forms[0]}, but returns one of {forms[1]}"
        elif not _only_hands_on(written, result, watch.snapshot):
            seen.problem = NOT_APART
        elif settings() != before:
            seen.problem = "the step leaves gradients, or another of PyTorch's settings, switched"
        else:
            seen.trace = recorder.trace(len(xs), outputs, updates)
            seen.problem = _unaccounted(seen, watch)
    if recorder.refusal:
        seen.problem, seen.trace = recorder.refusal, None
    ids = set(map(id, given))
    if len(ids) < len(given) or not ids.isdisjoint(seen.snapshot.items):
        seen.ambiguous, seen.trace = True, None
    return result, seen


def _alias(t: Tensor) -> Tensor:
    return torch.ops.aten.alias(t) if t.requires_grad else t.detach()


def _only_hands_on(written: dict[Path, Any], result: Any, snapshot: Snapshot) -> bool:
    """Whether each of these containers comes back where it was in the state, and is nowhere else."""
    ids = set(map(id, written.values()))
    back = {path: id(part) for path, part in mutable_parts(tuple(result)) if id(part) in ids}
    in_place = back == {(1, *path): id(part) for path, part in written.items()}
    return in_place and len(ids) == len(written) and ids.isdisjoint(snapshot.items)


def _unaccounted(seen: Observation, watch: Watch) -> str | None:
    """The first change that the trace does not account for, or a tensor whose origin cannot be guarded."""
    recorder = seen.recorder
    captured = set(map(id, recorder.captures))
    for item, scope, name in seen.changes:
        old, new = (scope.found.get(name), scope.mapping.get(name)) if scope else (None, None)
        if (
            scope
            and type(scope.mapping) is dict
            and isinstance(old, Tensor)
            and isinstance(new, Tensor)
            and new is not old
        ):
            # As by weight norm: a value of the prologue replaces one that was not used.
            ref, known = recorder.made_by_prologue(new), watch.snapshot.items[id(old)]
            if ref and id(old) not in captured and known.read and known.read(new) == known.contents:
                seen.writes.append((scope, name, ref))
                continue
        return f"the step changes `{name}`, at {watch.places.get(name) or watch.places.get(item.name, '?')}"
    if watch.catches_errors and seen.trace and any(map(_checks_an_index, seen.trace.ops)):
        return "the step may catch the error of an index that is out of range"
    if not captured <= watch.snapshot.items.keys():
        return "the step uses a tensor that neither an operator nor an attribute gave it"
    return None


def _checks_an_index(op: Op) -> bool:
    looks_up = op.on_rows and op.name in ("embedding", "one_hot", "index", "index_select")
    return looks_up and any(ref.number < 0 and not ref.dtype.is_floating_point for ref in op.refs())
