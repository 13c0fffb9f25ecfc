"""The stages of a schedule: a loop, or one operation on all steps at once.

Each is a record of what was decided in advance, because small calls are mostly Python.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import Node, Weight
from ..ir.interpreter import Values, block, evaluate
from ..passes.partition import Loop
from . import memory
from .arithmetic import Arithmetic
from .backend import Backend, Kernel, Launcher, Prepared
from .devices import kernel_for
from .layout import Layout


class Run(NamedTuple):
    """What one driver call adds to a program. A frozen cell lends `prepared`, to keep packed weights in."""

    layout: Layout
    reverse: bool
    prepared: dict | None = None
    replays: bool = False  # whether it may be captured as a CUDA graph
    flush_denormals: bool = False  # for the backward pass, whose fading gradients would slow a CPU down
    recomputes: bool = False  # whether the backward pass runs the forward pass again, in place of saving


class Results(NamedTuple):
    finals: dict[Node, Tensor]  # by state
    gradients: Values  # by matrix


@dataclass(eq=False)
class Stage:
    spent: tuple[Node, ...]  # values that no later stage reads
    arithmetic: Arithmetic
    backend: Backend
    weight_rounding: torch.dtype | None  # for a stage whose matmuls round their weights and nothing else

    def run(self, values: Values, run: Run, results: Results) -> None:
        raise NotImplementedError

    def _multiply(
        self, a: Tensor, b: Prepared, addend: Tensor | None, run: Run, out: Tensor | None = None
    ) -> Tensor:
        return self.backend.matmul(a, b, addend, out, self.arithmetic.operands, run.flush_denormals)

    def _matrix(self, weight: Weight, values: Values) -> Tensor:
        matrix = block(values, weight)
        return matrix if self.weight_rounding is None else matrix.to(self.weight_rounding).to(matrix.dtype)

    def _prepared(self, weight: Weight, reader: Launcher | None, values: Values, run: Run) -> Any:
        """A weight as a loop's launcher takes it, or else the backend's matmul."""
        key = weight, reader or self.arithmetic.operands
        if run.prepared is not None and (kept := run.prepared.get(key)) is not None:
            return kept
        matrix, operands = self._matrix(weight, values), self.arithmetic.operands
        found = reader.prepare(matrix, weight) if reader else self.backend.prepare(matrix, operands)
        if run.prepared is not None:
            run.prepared[key] = found
        return found


@dataclass(eq=False)
class LoopStage(Stage):
    """A time loop or, if it has no states, a fused loop over all rows."""

    loop: Loop

    @cached_property
    def kernel(self) -> Kernel:
        """Compiled when it is first needed, so that listing a schedule compiles nothing."""
        return kernel_for(self.loop, self.arithmetic)

    @cached_property
    def _reuses(self) -> dict[Node, Node]:
        return dict(self.kernel.reuses)

    def run(self, values: Values, run: Run, results: Results) -> None:
        (step, inputs, _), layout, reuses = self.loop, run.layout, self._reuses
        device, dtype = self.arithmetic.device, self.arithmetic.dtype
        tensors = []
        for x in step.states:
            if (t := values.get(x)) is None:
                t = torch.zeros(layout.batch, x.width, dtype=dtype, device=device)
            else:
                t = t.clone(memory_format=torch.contiguous_format)
            tensors.append(t)
            results.finals[x] = t
        tensors += [memory.contiguous(values[x]) for x in inputs]
        for x in step.outputs:
            t = values[reuses[x]] if x in reuses else memory.empty(layout.rows, x.width, dtype, device)
            tensors.append(t)
            values[x] = t
        if layout.rows:
            launcher = self.kernel.suited_to(layout)
            weights = [self._prepared(weight, launcher, values, run) for weight in launcher.weights]
            launcher.launch(tensors, weights, layout, run.reverse, run.flush_denormals)


@dataclass(eq=False)
class NodeStage(Stage):
    """One operation, by PyTorch unless a subclass knows better."""

    node: Node

    def run(self, values: Values, run: Run, results: Results) -> None:
        x, arithmetic = self.node, self.arithmetic
        t = evaluate(x, _arguments(values, x, run.layout), arithmetic.device)
        values[x] = t if t.dtype == arithmetic.dtype else t.to(arithmetic.dtype)  # truth values


@dataclass(eq=False)
class GatherStage(NodeStage):
    index: Tensor  # made in advance, since a CUDA graph cannot hold a copy from the host

    def run(self, values: Values, run: Run, results: Results) -> None:
        (source,) = _arguments(values, self.node, run.layout)
        values[self.node] = source[:, self.index]


@dataclass(eq=False)
class MatmulStage(NodeStage):
    def run(self, values: Values, run: Run, results: Results) -> None:
        x, layout = self.node, run.layout
        row, weight, groups = stream(values, x.args[0], layout), x.attr.alone(), x.attr.groups
        addend = _broadcastable(values, x.args[1], layout) if len(x.args) > 1 else None
        if weight.groups == 1:
            kept = run.prepared is not None
            matrix = self._prepared(weight, None, values, run) if kept else self._matrix(weight, values)
            if groups == 1:
                values[x] = self._multiply(row, matrix, addend, run)
            else:
                start = None if addend is None else _by_group(addend.expand(len(row), -1), groups)
                values[x] = self._multiply(_by_group(row, groups), matrix, start, run).view(len(row), x.width)
            return
        out = values[x] = memory.empty(layout.rows, x.width, self.arithmetic.dtype, self.arithmetic.device)
        addends = [None] * groups if addend is None else addend.chunk(groups, -1)
        blocks = self._blocks(weight, values, run)
        for a, b, c, part in zip(row.chunk(groups, 1), blocks, addends, out.chunk(groups, 1), strict=True):
            self._multiply(a, b, c, run, part)

    def _blocks(self, weight: Weight, values: Values, run: Run) -> Any:
        if run.prepared is None:
            return self._matrix(weight, values)
        if (key := (weight, self.arithmetic.operands)) not in run.prepared:
            run.prepared[key] = [self.backend.prepare(b, key[1]) for b in self._matrix(weight, values)]
        return run.prepared[key]


@dataclass(eq=False)
class WeightGradientStage(NodeStage):
    """Where the parts of a matrix's gradient fill it exactly, they need no zeros to be added to."""

    rows_covered: int | None  # by all parts side by side; None if they overlap or leave gaps

    def run(self, values: Values, run: Run, results: Results) -> None:
        x = self.node
        weight, matrix = x.attr.alone(), values[x.attr.matrix]
        adds = self.rows_covered != matrix.shape[-2]
        if weight.matrix not in results.gradients:
            gradient = memory.empty_like(matrix)
            results.gradients[weight.matrix] = gradient.zero_() if adds else gradient
        row, g = (stream(values, arg, run.layout) for arg in x.args)
        if x.attr.shared:
            row, g = _by_group(row, x.attr.groups), _by_group(g, x.attr.groups)
        out, groups = block(results.gradients, weight), weight.groups
        parts = (
            zip(row.chunk(groups, 1), g.chunk(groups, 1), out, strict=True) if groups > 1 else [(row, g, out)]
        )
        for a, b, c in parts:
            self._multiply(a.t(), b, c if adds else None, run, c)


def stream(values: Values, x: Node, layout: Layout) -> Tensor:
    """`x` with a row for each step of each sequence."""
    t = _broadcastable(values, x, layout)
    return t if x.op != "vector" and t.shape[0] == layout.rows else t.expand(layout.rows, -1)


def _by_group(t: Tensor, groups: int) -> Tensor:
    return t.reshape(len(t) * groups, t.shape[1] // groups)


def _arguments(values: Values, x: Node, layout: Layout) -> list[Tensor]:
    return [values[a][None] if a.op == "vector" else _broadcastable(values, a, layout) for a in x.args]


def _broadcastable(values: Values, x: Node, layout: Layout) -> Tensor:
    return layout.spread(values[x]) if x.op == "fixed" else values[x]
