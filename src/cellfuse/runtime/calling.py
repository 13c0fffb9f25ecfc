"""The stages in which PyTorch runs the IR's calls: between a loop's kernels, or before and after loops.

They reach memory through `.data`, so that autograd does not count one step's writes against another's views.
"""

from collections import UserList
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..ir import Node
from ..ir.calls import CallFailed, is_call
from ..ir.interpreter import Values
from ..passes.partition import Loop
from ..passes.segments import Segment, cut, in_memory
from . import memory
from .devices import kernel_for
from .layout import Layout
from .stages import NodeStage, Results, Run, Stage, stream

_NUMBERS = 1 << 17  # in the widest value of a call on the rows of several steps
_ENGINE = torch.autograd.Variable._execution_engine
Records = dict[Node, Node]  # by call
Action = Callable[[int], Any]  # does its work on the part, such as the step, of that number
Parts = Sequence[Tensor]


class _Record:
    """A call under autograd, a part of the rows at a time. The whole tensors collect their gradients.

    The parts are steps, or else stretches of the streams.
    """

    def __init__(self, record: Node, values: Values, by_step: bool) -> None:
        (call,), needs = record.args, record.attr
        self.function, self.needs, self.by_step = call.attr.function, needs[: len(call.args)], by_step
        flags = zip(call.attr.whole, needs[len(call.args) :], strict=True)
        self.whole = {number: values[number].detach().requires_grad_(need) for number, need in flags}
        for t in self.whole.values():
            if t.requires_grad and t.layout == torch.strided:  # or autograd might add into a view of a buffer
                t.grad = torch.zeros_like(t)
        self.graphs: dict[int, tuple[GradientEdge | None, list[Tensor]]] = {}

    def forward(self, part: int, args: list[Tensor]) -> Tensor:
        """Gradients must be on. Only what autograd saves outlives this."""
        args = [t.detach().requires_grad_() if need else t for t, need in zip(args, self.needs, strict=True)]
        y = self.function(*args, *self.whole.values())
        y = y.clone() if y.requires_grad and y.is_leaf else y
        self.graphs[part] = y.grad_fn and GradientEdge(y.grad_fn, y.output_nr), [*compress(args, self.needs)]
        return y.detach()

    def backward(self, part: int, g: Tensor) -> list[Tensor | None]:
        edge, leaves = self.graphs.pop(part)
        if edge:  # `torch.autograd.backward` would spend longer on its checks than many calls take
            _ENGINE.run_backward((edge,), (g,), False, False, (), True, True)
        return [t.grad for t in leaves]


class _Calls:
    """One run of a stage's calls."""

    def __init__(self, records: Records, values: Values, layout: Layout) -> None:
        self.records, self.values, self.layout = records, values, layout
        self._used: list[_Record] = []

    def action(self, x: Node, args: list[Parts], out: Parts, by_step: bool = True) -> Action:
        """Has `x` computed into `out`."""
        if x.op == "batch_sum":
            return lambda i: out[i].copy_(args[0][i].sum(-2, True))
        if x.op == "batch_max":
            return lambda i: out[i].copy_(args[0][i].amax(-2, True).unflatten(-1, (x.width, -1)).amax(-1))
        if x.op == "call_gradient":
            return self._gradient(x, args, out, by_step)
        whole, record = [self.values[number].detach() for number in x.attr.whole], None
        if x in self.records:
            # A record rides on a tensor, to be saved and freed with the other values of the forward pass.
            carrier = self.values[self.records[x]] = torch.empty(self.layout.rows, 1, device="cpu")
            if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
                record = vars(carrier)["record"] = _Record(self.records[x], self.values, by_step)

        def call(i: int) -> None:
            given = [parts[i] for parts in args]
            try:
                out[i].copy_(record.forward(i, given) if record else x.attr.function(*given, *whole))
            except (RuntimeError, IndexError, ValueError) as error:
                raise CallFailed from error

        return call

    def _gradient(self, x: Node, args: list[Parts], out: Parts, by_step: bool) -> Action:
        """A record serves once. After that, or without one, the call is made again."""
        record = vars(self.values[x.args[1]]).pop("record", None)
        if record is None or record.by_step != by_step:
            record = _Record(x.attr, self.values, by_step)
        self._used.append(record)
        widths = [arg.width for arg in compress(x.args[2:], record.needs)]

        def differentiate(i: int) -> None:
            if i not in record.graphs:
                record.forward(i, [parts[i] for parts in args[2:]])
            places = out[i].split_with_sizes(widths, 1) if len(widths) > 1 else (out[i],)
            for place, g in zip(places, record.backward(i, args[0][i]), strict=False):
                place.zero_() if g is None else place.copy_(g)

        return differentiate

    def run(self, actions: list[Action], parts: Iterable[int], results: Results) -> None:
        with torch._C._DisableAutocast(), torch.enable_grad():
            for i in parts if self.layout.rows else ():
                for action in actions:
                    action(i)
        for number, t in (pair for record in self._used for pair in record.whole.items()):
            if t.grad is not None:
                earlier = results.gradients.get(number)
                results.gradients[number] = t.grad if earlier is None else earlier + t.grad


def _dense(stream: Tensor, layout: Layout) -> Tensor:
    """As `[steps, batch, width]`."""
    assert layout.table is None, "only a call that works row by row takes lengths"
    steps = stream.unflatten(0, layout.axes)
    return steps if layout.time_major else steps.transpose(0, 1)


def _each_step(stream: Tensor, layout: Layout) -> Parts:
    return (
        _dense(stream, layout).unbind() if layout.table is None else stream.split(layout.table[:, 1].tolist())
    )


@dataclass(eq=False)
class CallStage(NodeStage):
    """A call that lies on no cycle. It runs on several steps at once where that means the same."""

    records: Records

    def run(self, values: Values, run: Run, results: Results) -> None:
        x, layout, (device, dtype, *_) = self.node, run.layout, self.arithmetic
        if x.op == "record":  # its call has made it
            return
        streams = [stream(values, arg, layout).data for arg in x.args]
        values[x] = memory.empty(layout.rows, x.width, dtype, device)
        call, streams = x.attr.args[0] if x.op == "call_gradient" else x, [*streams, values[x].data]
        record = vars(values[x.args[1]]).get("record") if x.op == "call_gradient" else None
        by_step = call.op != "call" or not call.attr.by_row or bool(record and record.by_step)
        parts: list[Parts]
        if call.op != "call":
            parts = [[_dense(t, layout)] for t in streams]
        elif by_step:
            parts = [_each_step(t, layout) for t in streams]
        else:
            rows = max(_NUMBERS // max(y.width for y in (call, *call.args)), layout.batch)
            parts = [t.split(rows) for t in streams]
        calls = _Calls(self.records, values, layout)
        calls.run([calls.action(x, parts[:-1], parts[-1], by_step)], range(len(parts[-1])), results)


@dataclass(eq=False)
class CallingLoopStage(Stage):
    """A time loop in Python, over kernels that each do their part of one step, and the calls between them."""

    loop: Loop
    records: Records

    @cached_property
    def pieces(self) -> list[Segment | Node]:
        return cut(self.loop)

    def run(self, values: Values, run: Run, results: Results) -> None:
        (step, inputs, _), layout, (device, dtype, *_) = self.loop, run.layout, self.arithmetic
        buffers = {x: memory.contiguous(values[x]).data for x in inputs}
        for x in step.states:
            buffers[x] = results.finals[x] = torch.zeros(layout.batch, x.width, dtype=dtype, device=device)
            if values.get(x) is not None:
                buffers[x].copy_(values[x])
        actions, calls = [], _Calls(self.records, values, layout)
        for piece in self.pieces:
            if isinstance(piece, Node):
                rows = layout.rows if piece in step.outputs else layout.batch
                buffers[piece] = memory.empty(rows, piece.width, dtype, device)
                values.update({piece: buffers[piece]} if piece in step.outputs else {})
                args = [self._steps(arg, buffers, layout, piece in self.records) for arg in piece.args]
                actions.append(calls.action(piece, args, self._steps(piece, buffers, layout)))
                continue
            written = {x: memory.empty(layout.rows, x.width, dtype, device) for x in piece.writes}
            tensors = [*(buffers[x] for x in (*piece.loop.step.states, *piece.reads)), *written.values()]
            kernel = kernel_for(piece.loop, self.arithmetic).suited_to(layout)
            weights = [self._prepared(weight, kernel, values, run) for weight in kernel.weights]
            actions.append(kernel.by_step(tensors, weights, layout, run.flush_denormals))  # type: ignore[attr-defined]
            values.update({x: t for x, t in written.items() if x in step.outputs})
            buffers = written | buffers
        calls.run(actions, range(layout.steps)[:: -1 if run.reverse else 1], results)

    def _steps(self, x: Node, buffers: dict[Node, Tensor], layout: Layout, lasting: bool = False) -> Parts:
        """The rows of `x` at each step. `lasting` ones are not overwritten by a later step."""
        whole, (step, inputs, _) = in_memory(x, buffers), self.loop
        t = (buffers[whole] if whole is x else buffers[whole][..., x.attr : x.attr + x.width]).data
        changes = whole.op == "state" or (is_call(whole) and whole not in (*inputs, *step.outputs))
        if not changes and whole.op not in ("vector", "fixed"):
            return _each_step(t, layout)
        t = t.expand(layout.batch, -1)
        parts = [t] * layout.steps if layout.table is None else [t[:count] for count in layout.table[:, 1]]
        return _Copies(parts) if lasting and changes else parts


class _Copies(UserList):
    def __getitem__(self, step: Any) -> Any:
        return self.data[step].clone()
