"""Where a step's tensors may have their batch axis. Lowering keeps the first way that works."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..trace import Ref, Trace

Axis = int | None  # None for a tensor that all rows share, such as a step counter
_LARGEST_ROW = 1 << 13  # numbers in the widest value, if a whole batch is taken for one row


class BatchAxes(NamedTuple):
    """With a `size` of 1, each whole tensor is one row."""

    size: int
    inputs: tuple[Axis, ...]
    states: tuple[Axis, ...]
    outputs: tuple[Axis, ...] = ()

    @property
    def are_first(self) -> bool:
        return all(axis == 0 for axis in (*self.inputs, *self.states, *self.outputs))


def candidates(trace: Trace, batch: int | None) -> list[BatchAxes]:
    """`batch` is the size of the inputs' first axis, if the caller has said that this is the batch."""
    given = (*trace.states, *trace.inputs)
    sizes = [batch] if batch else [n for ref in given for n in ref.shape[:-1] if n > 1]
    found = [axes for size in dict.fromkeys(sizes) for axes in _of_size(trace, size, batch is not None)]
    widest = max((ref.shape.numel() for op in trace.ops if op.on_rows for ref in op.results), default=0)
    if not found or (widest <= _LARGEST_ROW and batch != 1):
        found.append(BatchAxes(1, (None,) * len(trace.inputs), (None,) * len(trace.states)))
    return list(dict.fromkeys(found))


def _of_size(trace: Trace, size: int, inputs_lead: bool) -> Iterator[BatchAxes]:
    """Another axis may happen to have that size: most often the last, or the layers of a stack."""

    def pick(refs: Sequence[Ref], stop: int | None, which: int) -> tuple[Axis, ...]:
        matches = ([axis for axis, n in enumerate(ref.shape[:stop]) if n == size] for ref in refs)
        return tuple(axes[which] if axes else None for axes in matches)

    for stop, which in ((None, 0), (-1, 0), (-1, -1)):
        inputs = (0,) * len(trace.inputs) if inputs_lead else pick(trace.inputs, stop, which)
        yield BatchAxes(size, inputs, pick(trace.states, stop, which))
