"""Lower a custom Function's backward pass where it is applied, with placeholders for its arguments."""

from collections.abc import Sequence
from itertools import accumulate

from ... import ir
from ...ir import Node
from ...ir.custom import Formula, placeholder
from ..custom_functions import CustomGradient
from ..errors import MixesRows, NotCompilable
from ..trace import Op, Ref, Trace
from .aliasing import Tensors
from .index_maps import RowOrder, Value, is_shared
from .rewriting import Rewriter


def with_backward_passes(trace: Trace) -> Trace:
    """Their operators stand in the trace, between `begin_backward` and `end_backward`."""
    return _Inliner(trace).rewritten() if any(map(_is_function, trace.ops)) else trace


def _is_function(op: Op) -> bool:
    return op.on_rows and isinstance(op.func, CustomGradient)


def begin_backward(values: tuple) -> None:
    """Stands in a trace. Its results are the incoming gradients."""


def end_backward(values: tuple, inputs: tuple, gradients: tuple) -> None:
    """Stands in a trace. Its results are the values, with that gradient."""


class _Inliner(Rewriter):
    def result(self, ref: Ref) -> Ref:
        return ref

    def add(self, op: Op) -> None:
        if not _is_function(op) or not isinstance(custom := op.func, CustomGradient):
            return self.ops.append(op)
        self.emit(op, begin_backward, (custom.values,), *custom.incoming)
        self.ops += [inner for inner in custom.ops if inner.on_rows]
        self.emit(op, end_backward, (custom.values, op.args[1], custom.gradients), *op.results)


class Backward:
    """The `number`th Function of a step, from its `begin_backward` on."""

    def __init__(self, tensors: Tensors, op: Op, number: int) -> None:
        self.tensors, self.space, self.number = tensors, tensors.space, number
        values = [self.space.by_rows(tensors.read(ref)) for ref in op.args[0]]
        self.orders = [self.space.order([value]) for value in values]
        pairs = zip(self.orders, values, strict=True)
        self.whole = ir.concat(order.node(value).to(values[0].dtype) for order, value in pairs)
        self.checks = len(self.space.checks)
        self._define(op.args[0], placeholder("value", number, self.whole))
        self._define(op.results, placeholder("gradient", number, self.whole))

    def end(self, op: Op) -> None:
        whole, (values, sources, results) = self.whole, op.args
        if len(self.space.checks) > self.checks:
            raise NotCompilable("a backward pass that needs run-time checks")
        inputs, gradients = [], []
        for source, result in zip(sources, results, strict=True):
            order, gradient = self._gradient(self.tensors.read(result))
            inputs.append(order.node(self.tensors.read(source)).to(whole.dtype))
            gradients.append(gradient.to(whole.dtype))
        self._define(values, whole)
        if inputs:
            args = (whole, ir.concat(inputs), ir.concat(gradients))
            whole = ir.node("custom", args, whole.width, Formula(self.number))
        self._define(op.results, whole)

    def _define(self, refs: Sequence[Ref], x: Node) -> None:
        starts = accumulate((order.width for order in self.orders), initial=0)
        for ref, order, start in zip(refs, self.orders, starts, strict=False):
            self.tensors.define(ref, order.wrap(ir.part(x, start, order.width).to(ref.dtype)))

    def _gradient(self, value: Value) -> tuple[RowOrder, Node]:
        """That of a parameter may be summed over the batch, which autograd will do again."""
        if not is_shared(value):
            return (order := self.space.order([value], value.shape)), order.node(value)
        order = self.space.leading((self.space.batch, *value.shape))
        if (x := order.node(value)).op != "batch_sum":
            raise MixesRows
        return order, x.args[0]
