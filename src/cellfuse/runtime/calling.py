"""The stages in which PyTorch runs the IR's calls: between a loop's kernels, or before and after loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..ir import Node
from ..ir.calls import CallFailed
from ..ir.interpreter import Values
from ..passes.partition import Loop
from ..passes.segments import Segment, cut, in_memory
from . import memory
from .devices import kernel_for
from .stages import NodeStage, Results, Run, Stage, stream

_NUMBERS = 1 << 17  # in the widest value of a call on the rows of several steps
Records = dict[Node, Node]  # by call
Action = Callable[[int], Any]  # does its work on the part, such as the step, of that number
Parts = Sequence[Tensor]


class _Record:
    """A call under autograd, a part of the rows at a time. The whole tensors collect their gradients."""

    def __init__(self, record: Node, values: Values) -> None:
        (call,), needs = record.args, record.attr
        self.function, self.needs = call.attr.function, needs[: len(call.args)]
        flags = dict(zip(call.attr.whole, needs[len(call.args) :], strict=True))
        self.whole = {n: values[n].detach().requires_grad_(need) for n, need in flags.items()}
        self.wanted = [number for number, need in flags.items() if need]
        for t in map(self.whole.__getitem__, self.wanted):  # or autograd might add into a view of a buffer
            t.grad = torch.zeros_like(t) if t.layout == torch.strided else None
        self.graphs: dict[tuple[int, int], tuple[GradientEdge | None, list[Tensor]]] = {}

    def forward(self, key: tuple[int, int], args: list[Tensor]) -> Tensor:
        """Gradients must be on. Only what autograd saves outlives this."""
        args = [t.detach().requires_grad_() if need else t for t, need in zip(args, self.needs, strict=True)]
        y = self.function(*args, *self.whole.values())
        y = y.clone() if y.requires_grad and y.is_leaf else y
        leaves = [t for t, need in zip(args, self.needs, strict=True) if need]
        self.graphs[key] = y.grad_fn and GradientEdge(y.grad_fn, y.output_nr), leaves
        return y.detach()

    def backward(
        self, key: tuple[int, int], g: Tensor, args: Callable[[], list[Tensor]]
    ) -> list[Tensor | None]:
        if key not in self.graphs:
            self.forward(key, args())
        edge, leaves = self.graphs.pop(key)
        if edge:  # `torch.autograd.backward` would spend longer on its checks than many calls take
            torch.autograd.Variable._execution_engine.run_backward(
                (edge,), (g,), False, False, (), True, True
            )
        return [t.grad for t in leaves]


@contextmanager
def _calling() -> Iterator[None]:
    with torch._C._DisableAutocast(), torch.enable_grad():
        yield


def _action(
    x: Node, records: Records, args: list[Parts], out: Parts, values: Values, used: list[_Record]
) -> Action:
    """Have `x` computed into `out`. A backward pass adds the records that it uses to `used`."""
    count = len(out)

    def given(i: int, first: int = 0) -> list[Tensor]:
        return [parts[i] for parts in args[first:]]

    if x.op == "batch_sum":
        return lambda i: out[i].copy_(args[0][i].sum(-2, True))
    if x.op == "batch_max":
        return lambda i: out[i].copy_(args[0][i].amax(-2, True).unflatten(-1, (x.width, -1)).amax(-1))
    if x.op == "call_gradient":
        # A record serves once. After that, or if it was lost to a hook, the call is made again.
        record = vars(values[x.args[1]]).pop("record", None) or _Record(x.attr, values)
        used.append(record)
        widths = [arg.width for arg, need in zip(x.args[2:], record.needs, strict=True) if need]

        def differentiate(i: int) -> None:
            gradients = record.backward((i, count), args[0][i], partial(given, i, 2))
            places = out[i].split_with_sizes(widths, 1) if len(widths) > 1 else (out[i],)
            for place, g in zip(places, gradients, strict=False):
                place.zero_() if g is None else place.copy_(g)

        return differentiate
    if x in records and torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        record = values[records[x]].record = _Record(records[x], values)  # type: ignore[attr-defined]
        return partial(_attempt, out, lambda i: record.forward((i, count), given(i)))
    function, whole = x.attr.function, [values[number].detach() for number in x.attr.whole]
    return partial(_attempt, out, lambda i: function(*given(i), *whole))


def _attempt(out: Parts, compute: Action, i: int) -> None:
    try:
        out[i].copy_(compute(i))
    except (RuntimeError, IndexError, ValueError) as error:
        raise CallFailed from error


def _start_record(x: Node, records: Records, values: Values, run: Run) -> None:
    """A record rides on a tensor, to be saved and freed with the other values of the forward pass."""
    if x in records:
        values[records[x]] = values[x].new_empty(run.layout.rows, 1)


def _collect(used: list[_Record], results: Results) -> None:
    for record in used:
        for number in record.wanted:
            t, earlier = record.whole[number], results.gradients.get(number)
            g = torch.zeros_like(t) if t.grad is None else t.grad
            results.gradients[number] = g if earlier is None else earlier + g


def _by_step(t: Tensor, run: Run) -> Tensor:
    """A stream as `[steps, batch, width]`, whose changes autograd does not count against its views."""
    layout = run.layout
    assert layout.table is None, "calls see whole batches"
    steps = t.data.unflatten(0, layout.axes)
    return steps if layout.time_major else steps.transpose(0, 1)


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
        _start_record(x, self.records, values, run)
        call, streams = x.attr.args[0] if x.op == "call_gradient" else x, [*streams, values[x].data]
        parts: list[Parts]
        if call.op != "call":
            parts = [[_by_step(t, run)] for t in streams]
        elif call.attr.by_row:
            rows = max(_NUMBERS // max(y.width for y in (call, *call.args)), layout.batch)
            parts = [t.split(rows) for t in streams]
        else:
            parts = [_by_step(t, run).unbind() for t in streams]
        used: list[_Record] = []
        with _calling():
            action = _action(x, self.records, parts[:-1], parts[-1], values, used)
            for i in range(len(parts[-1]) if layout.rows else 0):
                action(i)
        _collect(used, results)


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
        actions, used = [], list[_Record]()
        for piece in self.pieces:
            if isinstance(piece, Node):
                rows = layout.rows if piece in step.outputs else layout.batch
                buffers[piece] = memory.empty(rows, piece.width, dtype, device)
                values.update({piece: buffers[piece]} if piece in step.outputs else {})
                _start_record(piece, self.records, values, run)
                args = [self._steps(arg, buffers, run, piece in self.records) for arg in piece.args]
                out = self._steps(piece, buffers, run)
                actions.append(_action(piece, self.records, args, out, values, used))
                continue
            written = {x: memory.empty(layout.rows, x.width, dtype, device) for x in piece.writes}
            tensors = [*(buffers[x] for x in (*piece.loop.step.states, *piece.reads)), *written.values()]
            kernel = kernel_for(piece.loop, self.arithmetic).suited_to(layout)
            weights = [self._prepared(weight, kernel, values, run) for weight in kernel.weights]
            actions.append(kernel.by_step(tensors, weights, layout, run.flush_denormals))  # type: ignore[attr-defined]
            values.update({x: t for x, t in written.items() if x in step.outputs})
            buffers = written | buffers
        with _calling():
            for t in range(layout.steps if layout.rows else 0)[:: -1 if run.reverse else 1]:
                for action in actions:
                    action(t)
        _collect(used, results)

    def _steps(self, x: Node, buffers: dict[Node, Tensor], run: Run, lasting: bool = False) -> Parts:
        """The rows of `x` at each step. `lasting` ones are not overwritten by a later step."""
        whole, layout = in_memory(x, buffers), run.layout
        t = buffers[whole] if whole is x else buffers[whole][..., x.attr : x.attr + x.width]
        if whole.op in ("vector", "fixed"):
            return [t.data.expand(layout.batch, -1)] * layout.steps
        if whole.op != "state" and len(t) == layout.rows:
            return _by_step(t, run).unbind()
        return _Copies(t.data) if lasting else [t.data] * layout.steps  # type: ignore[return-value]


class _Copies:
    def __init__(self, t: Tensor) -> None:
        self.t = t

    def __getitem__(self, step: int) -> Tensor:
        return self.t.clone()
