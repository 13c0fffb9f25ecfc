"""Turn a step's traces into the IR."""

import threading
from collections import ChainMap, OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ... import ir
from ...ir import Step
from ...ir.calls import needs_its_batch
from ...ir.custom import close_formulas
from ...passes.branches import join
from ...passes.dependence import Dependence
from ...passes.integers import InexactInteger
from ...passes.simplify import optimise
from ..errors import NotCompilable, compiler_fault
from ..trace import Trace
from .batch_axes import BatchAxes, candidates
from .call_costs import repays
from .index_maps import RowOrder, Space, View
from .path_lowering import PathLowering
from .selections import with_fixed_shapes
from .subscripts import with_fixed_places

_MOST_KEPT = 256
_MOST_COPIED, _MOST_COPIES = 1 << 11, 1 << 18  # in a row, and in all; beyond both, the plain loop is faster


class Lowered(NamedTuple):
    """`views[i]` makes the operand of the `vector` or `fixed` leaf, or the matrix, numbered `i`."""

    step: Step
    views: tuple[View, ...]
    draws: tuple[RowOrder, ...]  # how each draw's tensor lies in its noise leaf
    any_batch: bool  # whether the trace means the same at any other batch size above 1
    axes: BatchAxes
    checked: bool  # whether a further output gives the path taken, or -1 where a run-time check has failed
    # By path, then by output and next state: the numbers of the tensors to which it passes a gradient.
    reached: tuple[tuple[frozenset[int], ...], ...]


_kept: OrderedDict[tuple, Lowered] = OrderedDict()
_lock = threading.Lock()


def lower(paths: Sequence[Trace], batch: int | None) -> Lowered:
    """`batch` is the size of the inputs' first axis, if that is known to be the batch."""
    if (lowered := _kept.get(key := (batch, *(trace.key for trace in paths)))) is None:
        lowered = _first_that_works([with_fixed_shapes(with_fixed_places(trace)) for trace in paths], batch)
        with _lock:
            _kept[key] = lowered
            if len(_kept) > _MOST_KEPT:
                _kept.popitem(last=False)
    return lowered


def _first_that_works(paths: Sequence[Trace], batch: int | None) -> Lowered:
    """All in kernels if possible, and else with calls to PyTorch between them."""

    def attempt(axes: BatchAxes, delegates: bool, left_out: Iterable[int] = ()) -> Lowered:
        space = Space(axes.size, paths[0].device)
        space.left_out.update(left_out)
        parts = [PathLowering(trace, axes, space, delegates).finish(i) for i, trace in enumerate(paths)]
        found = _join(parts)
        # A convolution that waits for no step is faster as one call, which stores no patches.
        hoisted = Dependence(found.step).hoisted if space.filters and not left_out else ()
        if free := space.filters & {found.views[x.attr.matrix].number for x in hoisted if x.op == "matmul"}:
            with suppress(NotCompilable):
                return attempt(axes, True, free)
        return found

    errors, found, ways = [], [], candidates(paths[0], batch)
    for axes in ways:
        try:
            found.append(attempt(axes, False))
        except NotCompilable as error:
            errors.append(error)
        else:
            if not Dependence(found[-1].step).waits_for_calls:
                return found[-1]
    if found:
        return found[0]
    for axes in ways:
        with suppress(NotCompilable):
            return attempt(axes, True)
    raise errors[0 if batch else -1]


def _join(parts: list[PathLowering]) -> Lowered:
    first, space = parts[0], parts[0].space
    if space.copied > max(_MOST_COPIED, _MOST_COPIES // space.batch):
        raise NotCompilable("much work on a state without a batch axis, which each row would repeat")
    if any(part.axes != first.axes or part.noise != first.noise for part in parts):
        raise NotCompilable("the step's paths differ in their draws, or in the axes of their outputs")
    try:
        *results, status = join([part.path for part in parts])
    except ValueError as error:
        raise NotCompilable(str(error)) from None
    count, checked = len(first.states), status.op != "const"
    step = Step(first.states, tuple(results[:count]), (*results[count:], *[status] * checked))
    try:
        step = ir.verify(close_formulas(optimise(ir.verify(step, "lowering"))), "close_formulas")
    except InexactInteger as error:
        raise NotCompilable(f"{error}{first.place_of(error.node)}") from None
    except NotImplementedError as error:
        raise NotCompilable(f"`{error}` in the backward pass of a custom function") from None
    except ir.InvalidIR as error:
        raise NotCompilable(compiler_fault(str(error))) from error
    if delegations := [part.delegation for part in parts if part.delegation]:
        contents = ChainMap(*(each.contents for each in delegations))
        if not all(repays(step, space.batch, each.fused, contents) for each in delegations):
            raise NotCompilable("too little is left to fuse")
    views = tuple(space.views)
    any_batch = all(part.any_batch for part in parts) and all(view.kind != "fixed" for view in views)
    any_batch &= not any(map(needs_its_batch, step.nodes()))
    reached = tuple(part.reached for part in parts)
    return Lowered(step, views, tuple(first.draws), any_batch, first.axes, checked, reached)
