"""Compare a new kernel with a real step before it is trusted."""

from typing import Any

import torch
from torch import Tensor

from ..ir.calls import CallFailed
from ..runtime.layout import Layout
from ..runtime.stages import Run
from .arranging import as_rows
from .binding import bind
from .comparison import Case, compare
from .compiled import CompiledStep
from .errors import NotCompilable, compiler_fault
from .observation import Observation, unhooked
from .replay import overwrites_saved, replay

_ULPS = 1024
_OVERWRITES = "the step changes in place a tensor that its backward pass needs"


def verify(
    compiled: CompiledStep, seen: Observation, first: Observation, captures: list[Tensor], masks: list[Tensor]
) -> None:
    """Raise `NotCompilable` unless the kernel agrees with the step that was `seen`."""
    try:
        with unhooked():
            _compare(compiled, seen, first, captures, list(masks))
    except NotCompilable:
        raise
    except CallFailed as error:
        raise NotCompilable(f"an operation failed with {error.__cause__!r}") from error
    except Exception as error:  # the plain loop has just run this step, so the fault is ours
        raise NotCompilable(compiler_fault(f"its kernel failed with {error!r}")) from error


def _compare(
    compiled: CompiledStep, seen: Observation, first: Observation, captures: list[Tensor], masks: list[Tensor]
) -> None:
    """Run the kernel on a real step's tensors, with the gradients that the `first` step needs.

    The real step's own graph is left alone, since hooks hang on it. Its operators are run again instead.
    """
    trace, recorder = compiled.trace, seen.recorder
    if overwrites_saved(trace, seen.given, captures, masks, recorder.noise):
        raise NotCompilable(_OVERWRITES)
    needs = [t.requires_grad for t in (*first.given, *captures)]
    copies = [_strided_copy(t.detach()) for t in seen.given] + [t.detach() for t in captures]
    leaves = [t.requires_grad_(need) if need else t for t, need in zip(copies, needs, strict=True)]
    given, pairs = leaves[: len(seen.given)], zip(leaves[len(seen.given) :], captures, strict=True)
    captures = [
        t if real.is_leaf else torch.ops.aten.alias(t) for t, real in pairs
    ]  # the step may have asked
    saved = set()

    def note(t: Tensor) -> Tensor:
        saved.add(_memory(t))
        return t.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        replayed, _ = replay(trace, given, captures, masks, recorder.noise)
    carrying, outputs = compiled.carrying, len(trace.outputs)
    overwritten = [seen.inputs[i] for i in sorted(carrying.inputs)]
    mutable = [*range(-len(overwritten), 0), *carrying.kept, *carrying.spoilt]
    if any(_memory(replayed[outputs + i]) in saved for i in mutable):
        raise NotCompilable(_OVERWRITES)
    # The real step's values, with the gradients of the replay.
    own = outputs - len(overwritten)
    results = (*seen.results[:own], *overwritten, *seen.results[own:])
    want = [_WithValue.apply(t, real.detach()) for t, real in zip(replayed, results, strict=True)]

    binding = bind(compiled, captures, masks, write=False)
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
