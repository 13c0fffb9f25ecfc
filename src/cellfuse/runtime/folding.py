"""A program that takes tensors as its caller has them, and gives results in their final shapes.

Autograd spends longer on a transpose or a reshape than a small kernel takes. Inside the program's autograd
function, and so inside its tapes, they cost nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ir import Node
from . import checkpoints
from .program import Flags, Program
from .schedule import Schedule
from .spans import span_rows
from .stages import Run


class Fold(NamedTuple):
    """From the shape `given`, by way of `axes` in another `order`, to the shape of a source."""

    given: tuple[int, ...]
    source: tuple[int, ...]
    axes: tuple[int, ...] = ()
    order: tuple[int, ...] = ()

    def of(self, t: Tensor) -> Tensor:
        return _shaped(t.reshape(self.axes).permute(self.order) if self.order else t, self.source)

    def back(self, g: Tensor) -> Tensor:
        if self.order:
            g = g.reshape([self.axes[i] for i in self.order]).permute(np.argsort(self.order).tolist())
        return _shaped(g, self.given)


def _shaped(t: Tensor, shape: tuple[int, ...]) -> Tensor:
    return t if t.shape == shape else t.reshape(shape)


def is_brief(program: Program, run: Run) -> bool:
    """Whether the call is neither cut into spans, nor so long that its Python does not count."""
    layout, widths = run.layout, [x.width for x in program.step.nodes() if x.args]
    width = sum(widths) + sum(x.width for x in program.step.states)
    most_saved = layout.rows * width * program.arithmetic.dtype.itemsize
    whole = most_saved <= checkpoints.BUDGET and span_rows(max(widths, default=0), layout) is None
    return whole and layout.rows > 0 and layout.device.type == "cpu" and program.may_replay(run)


class Folded(Program):
    """For brief calls on one layout. `sources` has a fold for each source, and `results` for each result."""

    def __init__(self, program: Program, sources: list[Fold], results: list[Fold]) -> None:
        vars(self).update(vars(program), recordings={})
        self.program, self.folds, self.results = program, sources, results

    def _checkpoint_rows(self, needs: Flags, run: Run) -> None:
        return None

    def forward(
        self, schedule: Schedule, saved: tuple[Node, ...], tensors: Sequence, run: Run
    ) -> list[Tensor]:
        found = self.program.forward(schedule, saved, self._sources(tensors), run)
        # Autograd would forbid changing a view in place.
        shaped = map(torch.ops.aten._unsafe_view, found, [fold.given for fold in self.results])
        return [*shaped, *found[len(self.results) :]]

    def backward(self, needs: Flags, tensors: Sequence, run: Run) -> list[Tensor | None]:
        count = len(tensors) - len(self.results)
        given = [*self._sources(tensors), *tensors[len(self.folds) : count], *self._incoming(tensors[count:])]
        return self._outgoing(self.program.backward(needs, given, run))

    def unrolled_backward(self, needs: Flags, tensors: Sequence[Tensor], grads: tuple, run: Run) -> Any:
        with torch.enable_grad():
            sources = self._sources(tensors)
        return self._outgoing(self.program.unrolled_backward(needs, sources, self._incoming(grads), run))

    def _sources(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [t if t is None else fold.of(t) for fold, t in zip(self.folds, tensors, strict=False)]

    def _incoming(self, grads: Sequence[Tensor | None]) -> tuple:
        return tuple(None if g is None else fold.of(g) for fold, g in zip(self.results, grads, strict=True))

    def _outgoing(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [None if g is None else fold.back(g) for fold, g in zip(self.folds, grads, strict=True)]
