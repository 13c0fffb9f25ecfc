"""A linear recurrence on few sequences, with a program to each chunk of time (`passes/linear`)."""

from collections.abc import Iterable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...ir import Node, Weight
from ...passes import linear
from ...passes.partition import Loop
from ..arithmetic import Arithmetic
from ..backend import Launcher
from ..layout import Layout
from .launching import Chunks
from .loop import Kernel

_LEAST_STEPS = 1024  # that repay the further launches, if a program holds the state at once
_SHORTEST_CHUNK = 32
_CHUNKS_PER_PASS = 4  # with fewer, one pass on an idle chip is hardly slower
_COLUMNS = 1024  # that a program takes at once
_IDLE = 256  # columns for each multiprocessor, up to which one pass leaves most of the bandwidth unused
_FEWEST_PROGRAMS, _MOST_PROGRAMS = 4, 16  # on a multiprocessor
Tensors = dict[Node, Tensor]


class ParallelKernel:
    """Any loop's kernel. Where it cannot run parallel over time, or need not, the sequential one does."""

    def __init__(self, loop: Loop, arithmetic: Arithmetic) -> None:
        self.loop, self.arithmetic, self.sequential = loop, arithmetic, Kernel(loop, arithmetic)
        self.reuses, self.weights = self.sequential.reuses, list[Weight]()
        self._kernel = cache(partial(ParallelKernel, arithmetic=arithmetic))
        self._chunk_kernel = cache(partial(Kernel, arithmetic=arithmetic, chunked=True))
        self._width = max((x.width for x in loop.step.states), default=1)
        self._blocks = -(-self._width // _COLUMNS)

    @cached_property
    def chunked(self) -> linear.Chunked | None:
        return linear.in_chunks(self.loop, self.arithmetic.dtype)

    def suited_to(self, layout: Layout) -> Launcher:
        few = layout.batch * min(self._width, 4 * _COLUMNS) <= _IDLE * self.sequential.chip.multiprocessors
        worth_it = few and layout.steps * self._blocks >= _LEAST_STEPS and self.chunked
        if worth_it and self._most_chunks(layout) >= _CHUNKS_PER_PASS * (len(worth_it.levels) + 1):
            return self
        return self.sequential.suited_to(layout)

    def _most_chunks(self, layout: Layout) -> int:
        programs = max(_MOST_PROGRAMS // self._blocks, _FEWEST_PROGRAMS)
        room = programs * self.sequential.chip.multiprocessors // layout.batch
        return min(room, layout.steps // _SHORTEST_CHUNK)

    def prepare(self, matrix: Tensor, weight: Weight) -> Tensor:
        raise NotImplementedError("a loop with weights is sequential")

    def launch(
        self, arguments: list[Tensor], weights: list, layout: Layout, reverse: bool, flush_denormals: bool
    ) -> None:
        assert self.chunked is not None
        (levels, last, bounds, totals), (step, inputs, _) = self.chunked, self.loop
        batch, (device, dtype, *_), new = layout.batch, self.arithmetic, arguments[0]
        size = -(-layout.steps // self._most_chunks(layout))
        count = -(-layout.steps // size)
        given = dict(zip((*step.states, *inputs), arguments, strict=False))
        read = {x: given[x].repeat(count, 1) if x.op == "fixed" else given[x] for x in inputs}
        outputs = arguments[len(given) :]

        def filled(states: Iterable[Node], value: float) -> Tensors:
            return {x: new.new_full((count * batch, x.width), value) for x in states}

        def run(loop: Loop, states: Tensors, chunks: Chunks) -> None:
            tensors = [*map(states.__getitem__, loop.step.states), *map(read.__getitem__, loop.inputs)]
            launcher: Any = self._chunk_kernel(loop).suited_to(layout)
            launcher.launch([*tensors, *outputs * (loop is last)], [], layout, reverse, False, chunks)

        starts: Tensors = {}
        every = Chunks(count, (new.new_ones(batch), size))
        for loop, factors in levels:
            ends = _copies(starts) | filled(factors, 0) | filled(factors.values(), linear.UNIT)
            run(loop, ends, every)
            for x, factor in factors.items():
                starts[x] = torch.empty_like(ends[x])
                tensors = [given[x].clone(), ends[factor], ends[x], starts[x]]
                self._launch(
                    linear.carry(x.width, dtype), tensors, Layout(count, batch, True, device), reverse
                )
        ends = _copies(starts) | filled([*totals, *bounds.values()], 0)
        run(last, ends, every)

        # The device itself decides which sequences are run again as one chunk, so the host never waits.
        before, after = (slice(-batch), slice(batch, None))[:: -1 if reverse else 1]
        wrong = new.new_empty(len(bounds), (count - 1) * batch, 1)
        for (x, bound), flags in zip(bounds.items(), wrong, strict=True):
            tensors = [ends[x][before], ends[bound][before], starts[x][after], flags]
            self._launch(linear.mismatch(x.width, dtype), tensors, Layout(1, len(flags), True, device))
        again = wrong.view(-1, batch, 1).sum(0)
        for x in step.states:
            by_chunk = ends[x].view(count, batch, -1)
            final = given[x] + by_chunk.sum(0) if x in totals else by_chunk[0 if reverse else -1]
            torch.where(again > 0, given[x], final, out=given[x])
        run(last, ends | given, Chunks(1, (again, layout.steps)))

    def _launch(self, loop: Loop, tensors: list[Tensor], layout: Layout, reverse: bool = False) -> None:
        self._kernel(loop).suited_to(layout).launch(tensors, [], layout, reverse, False)


def _copies(tensors: Tensors) -> Tensors:
    return {x: t.clone() for x, t in tensors.items()}
