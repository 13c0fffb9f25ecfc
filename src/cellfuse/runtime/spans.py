"""Inference on long sequences, a span of steps at a time.

What passes between stages, such as an LSTM's gates, is several times as wide as the outputs. For a span, it
stays in the cache, and memory grows with the outputs alone.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor

from ..ir import Node, Step
from . import memory
from .layout import Layout
from .stages import Run

_NUMBERS = 1 << 21  # in the widest value of a span
_LEAST_ROWS, _LEAST_STEPS = 1024, 4  # that repay reading the weights, and copying the states


def is_stream(source: Node | int) -> bool:
    return isinstance(source, Node) and source.op in ("input", "noise")


def span_rows(widest: int, layout: Layout) -> int | None:
    """None if nothing passes between stages, or the sequences are too short to cut."""
    if layout.rows * widest <= 2 * _NUMBERS:
        return None
    rows = max(_NUMBERS // widest, _LEAST_ROWS, _LEAST_STEPS * layout.batch)
    return rows if layout.rows > 2 * rows else None


def in_spans(
    forward: Callable[[Sequence[Tensor], Run], list[Tensor]],
    step: Step,
    given: dict[Node | int, Tensor],
    run: Run,
    rows: int,
) -> list[Tensor]:
    """What `forward` makes of the tensors `given`: the output streams, then the final states."""
    layout, like = run.layout, next(iter(given.values()))
    streams = {x: t for x, t in given.items() if is_stream(x)}
    outputs = [memory.empty(layout.rows, x.width, like.dtype, like.device) for x in step.outputs]
    prepared = {} if run.prepared is None else run.prepared
    for start, stop in list(pairwise(layout.cuts(rows)))[:: -1 if run.reverse else 1]:
        given |= {x: layout.during(t, start, stop).flatten(0, -2) for x, t in streams.items()}
        results = forward([*given.values()], run._replace(layout=layout.span(start, stop), prepared=prepared))
        for whole, part in zip(outputs, results, strict=False):
            place = layout.during(whole, start, stop)
            place.copy_(part.view(place.shape))
        given.update(zip(step.states, results[len(outputs) :], strict=True))
    return [*outputs, *(given[x] for x in step.states)]
