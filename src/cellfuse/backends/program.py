"""Run a lowered step over whole sequences, forward and backward, as one autograd function."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.autodiff import Backward, differentiate
from ..compiler.ir import Node, Step, Weight
from ..compiler.partition import Loop, Stage, partition
from . import memory, products
from .arithmetic import Arithmetic
from .interpreter import Values, block, evaluate, unroll
from .kernels import kernel_for
from .layout import Layout


class Run(NamedTuple):
    """What one driver call adds to a program. A frozen cell lends `prepared`, to keep packed weights in."""

    layout: Layout
    reverse: bool
    prepared: dict | None = None


class Schedule:
    """A step's stages, with a kernel for each of its loops."""

    def __init__(self, step: Step, arithmetic: Arithmetic) -> None:
        self.step, self.arithmetic = step, arithmetic
        self.stages: list[Stage] = partition(step)
        self.kernels = [
            kernel_for(s.work, arithmetic) if isinstance(s.work, Loop) else None for s in self.stages
        ]
        self.outers = [x.attr for x in step.outputs if x.op == "outer"]

    def run(self, values: Values, run: Run, gradients: Values | None = None) -> dict[Node, Tensor]:
        """Add the outputs to `values`, and weights' gradients to `gradients`. Returns the final states."""
        finals: dict[Node, Tensor] = {}
        device, dtype, *_ = self.arithmetic
        for (work, spent), kernel in zip(self.stages, self.kernels, strict=True):
            if isinstance(work, Loop):
                self._loop(work, kernel, values, finals, run)
            elif work.args or work.op == "const":
                args = [run.layout.spread(values[a]) if a.op == "fixed" else values[a] for a in work.args]
                if work.op == "matmul":
                    values[work] = self._product(work, args, values, run)
                elif work.op == "outer":
                    assert gradients is not None
                    self._outer(work.attr, args, values, gradients, run.layout.rows)
                else:
                    values[work] = evaluate(work, args, dtype, device)
                del args
            for x in spent:
                del values[x]
        return finals

    def _loop(self, loop: Loop, kernel: Any, values: Values, finals: dict[Node, Tensor], run: Run) -> None:
        device, dtype, *_ = self.arithmetic
        states = [values[x].clone(memory_format=torch.contiguous_format) for x in loop.step.states]
        finals.update(zip(loop.step.states, states, strict=True))
        inputs = [memory.contiguous(values[x]) for x in loop.inputs]
        reused = dict(loop.reuses)
        outputs = [
            values[reused[x]] if x in reused else memory.empty(run.layout.rows, x.width, dtype, device)
            for x in loop.step.outputs
        ]
        if run.layout.rows:
            weights = [self._prepared(weight, kernel.prepare, values, run) for weight in kernel.weights]
            kernel.launch(states + inputs + outputs, weights, run.layout, run.reverse)
        values.update(zip(loop.step.outputs, outputs, strict=True))

    def _prepared(self, weight: Weight, prepare: Any, values: Values, run: Run) -> Any:
        if run.prepared is None:
            return prepare(block(values, weight), weight)
        if (key := (weight, prepare)) not in run.prepared:
            run.prepared[key] = prepare(block(values, weight), weight)
        return run.prepared[key]

    def _prepare(self, matrix: Tensor, weight: Weight) -> products.Prepared:
        return products.prepare(matrix, self.arithmetic.operands)

    def _product(self, x: Node, args: list[Tensor], values: Values, run: Run) -> Tensor:
        rows, operands, groups = run.layout.rows, self.arithmetic.operands, x.attr.groups
        row, addend = _all_rows(args[0], rows), args[1] if len(args) > 1 else None
        if groups == 1:
            frozen = run.prepared is not None
            matrix = self._prepared(x.attr, self._prepare, values, run) if frozen else block(values, x.attr)
            return products.matmul(row, matrix, addend, operands=operands)
        out = memory.empty(rows, x.width, row.dtype, row.device)
        addends = [None] * groups if addend is None else addend.chunk(groups, 1)
        for a, b, c, result in zip(
            row.chunk(groups, 1), block(values, x.attr), addends, out.chunk(groups, 1), strict=True
        ):
            products.matmul(a, b, c, out=result, operands=operands)
        return out

    def _outer(
        self, weight: Weight, args: list[Tensor], values: Values, gradients: Values, rows: int
    ) -> None:
        matrix = values[weight.matrix]
        covered = sorted((w.start, w.stop) for w in self.outers if w.matrix == weight.matrix)
        once = [0, *(stop for _, stop in covered)] == [*(start for start, _ in covered), matrix.shape[-2]]
        if weight.matrix not in gradients:
            gradients[weight.matrix] = (
                memory.empty_like(matrix) if once else memory.empty_like(matrix).zero_()
            )
        target = block(gradients, weight)
        parts: Iterable = [(_all_rows(args[0], rows), _all_rows(args[1], rows), target)]
        if weight.groups > 1:
            parts = zip(*(_all_rows(t, rows).chunk(weight.groups, 1) for t in args), target, strict=True)
        for row, gradient, out in parts:
            products.matmul(
                row.t(), gradient, None if once else out, out=out, operands=self.arithmetic.operands
            )


def _all_rows(t: Tensor, rows: int) -> Tensor:
    return t if t.shape[0] == rows else t.expand(rows, -1)


class Program:
    """`sources` name the tensors that it is called with: leaves of the step, and numbers of matrices."""

    def __init__(self, step: Step, arithmetic: Arithmetic) -> None:
        self.step, self.arithmetic = step, arithmetic
        nodes = step.nodes()
        leaves = [x for x in nodes if not x.args and x.op != "const"]
        self.sources: list[Node | int] = [
            *leaves,
            *sorted({x.attr.matrix for x in nodes if x.op == "matmul"}),
        ]
        self._inference: Schedule | None = None
        self._training: dict[tuple[bool, ...], tuple[Schedule, Backward, Schedule]] = {}

    def __call__(self, tensors: list[Tensor], run: Run) -> tuple[Tensor, ...]:
        """The output streams, then the final states."""
        if torch.is_grad_enabled() and any([t.requires_grad for t in tensors]):
            return _Recurrence.apply(self, run, *tensors)
        if self._inference is None:
            self._inference = Schedule(self.step, self.arithmetic)
        return self.forward(self._inference, dict(zip(self.sources, tensors, strict=True)), run)

    def training(self, needs: tuple[bool, ...]) -> tuple[Schedule, Backward, Schedule]:
        if needs not in self._training:
            wanted = frozenset(x for x, needed in zip(self.sources, needs, strict=True) if needed)
            backward = differentiate(self.step, wanted)
            saving = self.step._replace(outputs=(*self.step.outputs, *backward.saved))
            schedules = [Schedule(step, self.arithmetic) for step in (saving, backward.step)]
            self._training[needs] = schedules[0], backward, schedules[1]
        return self._training[needs]

    def forward(self, schedule: Schedule, values: Values, run: Run) -> tuple[Tensor, ...]:
        finals = schedule.run(values, run)
        outputs = []
        for i, x in enumerate(self.step.outputs):
            t = run.layout.spread(values[x]) if x.op == "fixed" else values[x]
            shared = not x.args or t._is_view() or x in self.step.outputs[:i] or x.op == "detach"
            if shared or t.shape[0] != run.layout.rows:
                t = _all_rows(t, run.layout.rows).clone(memory_format=torch.contiguous_format)
            outputs.append(t)
        return (*outputs, *[finals[x] for x in self.step.states])

    def backward(
        self, needs: tuple[bool, ...], tensors: tuple[Tensor, ...], grads: tuple, run: Run
    ) -> Values:
        _, backward, schedule = self.training(needs)
        device, dtype, *_ = self.arithmetic
        values: Values = dict(zip([*self.sources, *backward.saved_leaves], tensors, strict=True))
        states = backward.step.states
        values.update(zip([*backward.incoming, *states], grads, strict=False))
        for total in backward.totals:
            values[total] = torch.zeros(run.layout.batch, total.width, dtype=dtype, device=device)
        found: Values = {}
        finals = schedule.run(values, run._replace(reverse=not run.reverse), found)
        found.update({x: finals[carry] for x, carry in zip(self.step.states, states, strict=False)})
        for x, g in backward.gradients.items():
            if g in backward.totals:
                t = finals[g]
            else:
                t = _all_rows(run.layout.spread(values[g]) if g.op == "fixed" else values[g], run.layout.rows)
                t = run.layout.total(t) if x.op == "fixed" else t
            found[x] = t.sum(0, keepdim=True) if x.op == "vector" else t
        return found


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, run: Run, *tensors: Tensor) -> tuple[Tensor, ...]:
        schedule, backward, _ = program.training(ctx.needs_input_grad[2:])
        values = dict(zip(program.sources, tensors, strict=True))
        results = program.forward(schedule, values, run)
        ctx.program, ctx.run = program, run
        ctx.save_for_backward(*tensors, *[values[x] for x in backward.saved])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        program, needs, tensors = ctx.program, ctx.needs_input_grad[2:], ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the gradients must have a graph of their own
            # A view of each, or one tensor given twice would collect both of its gradients twice.
            given = {x: t.view_as(t) for x, t in zip(program.sources, tensors, strict=False)}
            wanted = [x for x, needed in zip(program.sources, needs, strict=True) if needed]
            results = unroll(program.step, given, ctx.run.layout, ctx.run.reverse)
            pairs = [(result, g) for result, g in zip(results, grads, strict=True) if result.requires_grad]
            results, weights = map(list, zip(*pairs, strict=True))
            inputs = [given[x] for x in wanted]
            found: Any = torch.autograd.grad(results, inputs, weights, create_graph=True, allow_unused=True)
            found = dict(zip(wanted, found, strict=True))
        else:
            found = program.backward(needs, tensors, grads, ctx.run)
        return (
            None,
            None,
            *[found.get(x) if needed else None for x, needed in zip(program.sources, needs, strict=True)],
        )


program_for = lru_cache(maxsize=256)(Program)
