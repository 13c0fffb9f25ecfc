"""Training on long sequences without keeping every step for the backward pass.

A call that would save more than its budget runs span by span, and keeps only the state between spans. The
backward pass runs each span again. Random draws are streams like the inputs, so they are the same both times.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import isqrt

from torch import Tensor

from ..ir import Node, Step
from .layout import Layout
from .spans import is_stream
from .stages import Run

BUDGET = 256 << 20  # bytes that one call may save, where running it again costs about as much as saving
COSTLY_BUDGET = 4 << 30  # where it is mostly matmuls, or on a GPU
_CHEAP = 32  # multiplications for each number saved
_SPANS_PER_BUDGET = 16


def checkpoint_rows(
    layout: Layout, saved_bytes: int, stream_bytes: int, multiplications: float
) -> int | None:
    """The rows of a span, or None if all is saved. The sizes are those of one row.

    `multiplications` counts the matmuls' for each number saved.
    """
    budget = BUDGET if multiplications <= _CHEAP and layout.device.type == "cpu" else COSTLY_BUDGET
    if layout.rows * saved_bytes <= budget or saved_bytes <= stream_bytes:
        return None
    # With shorter spans than the root of the steps, the states between them would take more than they save.
    rows = max(budget // _SPANS_PER_BUDGET // saved_bytes, isqrt(layout.steps) * layout.batch)
    return rows if layout.rows > rows else None


def from_checkpoints(
    apply: Callable[[Run, list[Tensor]], Sequence[Tensor]],
    step: Step,
    given: dict[Node | int, Tensor],
    run: Run,
    rows: int,
) -> list[Tensor]:
    """The output streams and final states, under autograd. `apply` gives those of a span."""
    layout, cuts, count = run.layout, run.layout.cuts(rows), len(step.outputs)
    streams = {x: layout.split(t, cuts) for x, t in given.items() if is_stream(x)}
    outputs: dict[int, Sequence[Tensor]] = {}
    for i, (start, stop) in list(enumerate(pairwise(cuts)))[:: -1 if run.reverse else 1]:
        given |= {x: parts[i] for x, parts in streams.items()}
        results = apply(run._replace(layout=layout.span(start, stop), recomputes=True), [*given.values()])
        outputs[i] = results[:count]
        given.update(zip(step.states, results[count:], strict=True))
    joined = map(layout.joined, zip(*(outputs[i] for i in sorted(outputs)), strict=True))
    return [*joined, *(given[x] for x in step.states)]
