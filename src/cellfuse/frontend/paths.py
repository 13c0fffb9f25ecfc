"""A step that branches on tensors has a trace for each path that it has been seen to take."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from .custom_functions import CustomGradient, renumbered
from .errors import NotCompilable
from .guards import Guard
from .masks import sequence_mask
from .trace import Op, Ref, Trace, changes_first_argument

MOST_PATHS = 8


def decisions(trace: Trace) -> list[str]:
    return [op.answer for op in trace.ops if op.on_rows and op.answer is not None]


def with_path(paths: Sequence[Trace], new: Trace, known: Sequence[int | None]) -> tuple[Trace, ...]:
    """All traces with one numbering of their prologues, and one list of captures.

    `known` says which of the earlier captures each of the new ones is.
    """
    if len(paths) >= MOST_PATHS or decisions(new) in map(decisions, paths):
        raise NotCompilable("the step has no further path that can be compiled")
    for op in (op for trace in (*paths, new) for op in trace.ops):
        if op.func is sequence_mask or (isinstance(op.func, CustomGradient) and not op.func.is_linear):
            raise NotCompilable(f"`{op.name}` in a step that takes several paths")
    captures = list(paths[0].captures)
    used = [*captures, *(ref for trace in paths for op in _all_ops(trace) for ref in op.results)]
    fresh = count(max([0, *(ref.number for ref in used)]) + 1)
    numbers: dict[int, int] = {}

    def number(old: int) -> int:
        if old >= 0 and old not in numbers:
            numbers[old] = next(fresh)
        return numbers.get(old, old)

    def ref(old: Ref) -> Ref:
        place = old.place and old.place._replace(storage=number(old.place.storage))
        return old._replace(number=number(old.number), place=place)

    for old, i in zip(new.captures, known, strict=True):
        if i is None:
            captures.append(ref(old))
        else:
            numbers[old.number] = captures[i].number
    # Equal work on weights must give the same tensors, or the paths could share no matmul.
    earlier = {_work(op): op.results for trace in paths for op in _unchanging(trace)}
    for op in _unchanging(new):
        if same := earlier.get(_work(renumbered(op._replace(results=()), ref))):
            numbers |= {mine.number: theirs.number for mine, theirs in zip(op.results, same, strict=True)}
    new = replace(
        new,
        ops=tuple(renumbered(op, ref) for op in new.ops),
        outputs=tuple(map(ref, new.outputs)),
        updates=tuple(map(ref, new.updates)),
        differentiable=tuple(map(number, new.differentiable)),
        measured=tuple(map(number, new.measured)),
    )
    return tuple(replace(trace, captures=tuple(captures)) for trace in (*paths, new))


def _all_ops(trace: Trace) -> list[Op]:
    inner = (op.func.ops for op in trace.ops if isinstance(op.func, CustomGradient))
    return [*trace.ops, *(op for ops in inner for op in ops)]


def _unchanging(trace: Trace) -> list[Op]:
    """The prologue's ops that touch no memory which is written in place."""
    writes = (op for op in _all_ops(trace) if changes_first_argument(op.func) or "out" in op.kwargs)
    written = {ref.place.storage for op in writes for ref in op.results if ref.place}
    return [
        op
        for op in trace.ops
        if not op.on_rows
        and not any(ref.place and ref.place.storage in written for ref in (*op.refs(), *op.results))
    ]


def _work(op: Op) -> str:
    return repr(op._replace(results=()))


def joint_guard(
    first: Guard, second: Guard, found: Sequence[Any], also: Sequence[Any], at: int, count: int
) -> Guard:
    """Both must pass. They returned `found` and `also`, which begin with `at` and `count` captures."""
    places = {id(thing): i for i, thing in enumerate(found)}
    if list(map(id, found[at:])) != list(map(id, also[count:])):
        raise NotCompilable("the step's paths keep different state")
    same = [(places[id(thing)], j) for j, thing in enumerate(also) if id(thing) in places]
    new = [j for j, thing in enumerate(also[:count]) if id(thing) not in places]

    def guard(cell: Any) -> list | None:
        if (
            (a := first(cell)) is None
            or (b := second(cell)) is None
            or any(a[i] is not b[j] for i, j in same)
        ):
            return None
        return [*a[:at], *[b[j] for j in new], *a[at:]]

    return guard
