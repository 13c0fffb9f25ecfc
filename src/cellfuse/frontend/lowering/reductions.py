"""ATen's sums, norms and softmaxes over features, in terms of the IR."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ... import ir
from ...ir import Node, apply, where
from ...ir.calls import across
from ..errors import MixesRows, NotCompilable
from .index_maps import IndexMap, RowOrder, Space, Value, compact
from .pointwise import Rules, exp, log, mirrored, sigmoid, sqrt

aten = torch.ops.aten
Dims = int | Sequence[int] | None


class Runs:
    """A tensor with the axes `dim` moved last, so that what each result sums is one run of the row `x`."""

    def __init__(self, space: Space, value: Value, dim: Dims) -> None:
        value = space.by_rows(value if value.shape else value.reshape(1))
        rank = len(value.shape)
        self.axes = sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank)))
        self.last = list(range(rank - len(self.axes), rank))
        moved = value.map(lambda a: np.moveaxis(a, self.axes, self.last))
        self.size = math.prod(value.shape[axis] for axis in self.axes)
        if any(compact(moved.rows).shape[axis] > 1 for axis in self.last):
            raise NotCompilable("a reduction over the batch, which mixes rows")
        self.whole = space.order([moved])
        self.rows = moved.rows.reshape(*moved.shape[: self.last[0]], self.size)[..., 0]  # of the results
        self.reduced = RowOrder(space, self.rows)
        self.x = self.whole.node(moved)

    def sum(self, x: Node) -> Node:
        return ir.reduce("sum", x, self.reduced.width)

    def mean(self, x: Node) -> Node:
        return self.sum(x) / self.size

    def max(self, x: Node) -> Node:
        return ir.reduce("max", x, self.reduced.width)

    def scan(self, op: str, x: Node) -> Node:
        return ir.scan(op, x, self.reduced.width)

    def spread(self, result: Node) -> Node:
        return ir.repeat(result, self.size)

    def centred(self) -> Node:
        return self.x - self.spread(self.mean(self.x))

    def peak(self) -> Node:
        """What to subtract before `exp`, so that it cannot overflow."""
        top = self.max(self.x).detach()
        return where(apply("abs", top) < math.inf, top, 0)

    def in_place_of_input(self, x: Node) -> IndexMap:
        return self.whole.wrap(x).map(lambda a: np.moveaxis(a, self.last, self.axes))


class _AcrossRows(Runs):
    """Runs that each go through all batch rows. Every row gets a copy of the results."""

    def __init__(self, space: Space, moved: IndexMap, axes: list[int]) -> None:
        self.space, self.axes, self.last = space, axes, list(range(-len(axes), 0))
        kept, self.size = moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :])
        if math.prod(compact(moved.rows).shape[: -len(axes)]) > 1:
            raise MixesRows
        self.whole = space.order([moved])
        self.x = self.whole.node(moved)
        self.reduced = SimpleNamespace(width=math.prod(kept), wrap=lambda x: space.shared(x, kept))  # type: ignore[assignment]

    def sum(self, x: Node) -> Node:
        return across("sum", super().sum(x), self.space.batch)

    def max(self, x: Node) -> Node:
        return across("max", x, runs=self.reduced.width)

    def scan(self, op: str, x: Node) -> Node:
        raise MixesRows

    def spread(self, result: Node) -> Node:
        return ir.repeat(result, self.size // self.space.batch)


def _runs(space: Space, value: Value, dim: Dims) -> Runs:
    """Also over the batch."""
    if isinstance(value, IndexMap) and (rank := len(value.shape)):
        axes = sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank)))
        if any(compact(value.rows).shape[axis] > 1 for axis in axes):
            return _AcrossRows(space, value.map(lambda a: np.moveaxis(a, axes, range(-len(axes), 0))), axes)
    return Runs(space, value, dim)


def _root(squares: Node) -> Node:
    zero = squares.eq(0)  # where PyTorch's gradient is 0, not NaN
    return where(zero, 0, sqrt(where(zero, 1, squares)))


def _reduction(compute: Callable[[Runs], Node]) -> Callable[..., IndexMap]:
    def rule(
        space: Space, input: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None
    ) -> IndexMap:
        runs = _runs(space, input, dim)
        return runs.reduced.wrap(compute(runs))

    return rule


def _truth(of_all: bool) -> Callable[..., IndexMap]:
    def rule(space: Space, input: Value, dim: Dims = None, keepdim: bool = False) -> IndexMap:
        if dim == ():  # no axis, where to a sum it means all of them
            input, dim = input.reshape(*input.shape, 1), -1
        runs = _runs(space, input, dim)
        exceptions = (runs.x.eq(0) if of_all else runs.x.ne(0)).to(torch.float32)
        return runs.reduced.wrap(runs.max(exceptions).eq(0 if of_all else 1))

    return rule


def _spread_measure(finish: Callable[[Node], Node], with_mean: bool = False) -> Callable[..., Any]:
    def rule(space: Space, input: Value, dim: Dims, correction: float | None, keepdim: bool) -> Any:
        runs = _runs(space, input, dim)
        count = max(runs.size - (1 if correction is None else correction), 0)
        result = runs.reduced.wrap(finish(runs.sum(runs.centred() * runs.centred()) / count))
        return [result, runs.reduced.wrap(runs.mean(runs.x))] if with_mean else result

    return rule


def _norm(space: Space, input: Value, ord: float, dim: Dims, keepdim: bool, dtype: Any) -> IndexMap:
    runs = _runs(space, input, dim)
    if ord not in (1, 2, math.inf):
        raise NotCompilable(f"a norm of order {ord}")
    if ord == 2 and runs.size > 1:
        return runs.reduced.wrap(_root(runs.sum(runs.x * runs.x)))
    return runs.reduced.wrap((runs.sum if ord == 1 else runs.max)(apply("abs", runs.x)))


def _softmax(space: Space, input: Value, dim: int, half_to_float: bool = False) -> IndexMap:
    runs = _runs(space, input, dim)
    odds = exp(runs.x - runs.spread(runs.max(runs.x).detach()))
    return runs.in_place_of_input(odds * runs.spread(1 / runs.sum(odds)))


def safe_softmax(space: Space, input: Value, dim: int) -> IndexMap:
    """Attention's, which is 0 where all scores are -inf."""
    runs = _runs(space, input, dim)
    top = runs.max(runs.x).detach()
    empty = top.eq(-math.inf)
    odds = exp(runs.x - runs.spread(where(empty, 0, top)))
    return runs.in_place_of_input(odds * runs.spread(1 / where(empty, 1, runs.sum(odds))))


def _log_softmax(space: Space, input: Value, dim: int, half_to_float: bool) -> IndexMap:
    runs = _runs(space, input, dim)
    shifted = runs.x - runs.spread(runs.max(runs.x).detach())
    return runs.in_place_of_input(shifted - runs.spread(log(runs.sum(exp(shifted)))))


def _standardise(runs: Runs, x: Node, eps: float) -> IndexMap:
    return runs.in_place_of_input(x * runs.spread(apply("rsqrt", runs.mean(x * x) + eps)))


def _affine(space: Space, value: IndexMap, weight: Value | None, bias: Value | None) -> IndexMap:
    order = space.order([value])
    scale, shift = (neutral if t is None else order.node(t) for t, neutral in ((weight, 1), (bias, 0)))
    return order.wrap(order.node(value) * scale + shift)


def _layer_norm(
    space: Space, input: Value, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> IndexMap:
    runs = _runs(space, input, range(-len(normalized_shape), 0))
    return _affine(space, _standardise(runs, runs.centred(), eps), weight, bias)


def _rms_norm(space: Space, input: Value, normalized_shape: Sequence[int], weight: Any, eps: Any) -> IndexMap:
    runs = _runs(space, input, range(-len(normalized_shape), 0))
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _affine(space, _standardise(runs, runs.x, eps), weight, None)


def per_channel(value: Any, rank: int) -> Any:
    """A vector, shaped to broadcast along axis 1."""
    return value and value.reshape(*value.shape, *[1] * (rank - 2))


def _group_norm(
    space: Space, input: Value, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float
) -> IndexMap:
    runs = _runs(space, input.reshape(N, group, C // group * HxW), -1)
    normal = _standardise(runs, runs.centred(), eps).reshape(*input.shape)
    return _affine(space, normal, *(per_channel(t, len(input.shape)) for t in (weight, bias)))


def _batch_norm(
    space: Space,
    input: Value,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float = 0.0,
    eps: float = 0.0,
    exponential_average_factor: float = 0.0,  # cuDNN's names for those two
    epsilon: float = 0.0,
) -> IndexMap:
    rank, eps = len(input.shape), eps or epsilon
    if training:  # as instance norm has it, each channel belongs to one row
        runs = _runs(space, input, [0, *range(2, rank)])
        normal = _standardise(runs, runs.centred(), eps)
    else:
        order = space.order([input])
        mean, variance = (order.node(per_channel(t, rank)).detach() for t in (running_mean, running_var))
        normal = order.wrap((order.node(input) - mean) / sqrt(variance + eps))
    return _affine(space, normal, per_channel(weight, rank), per_channel(bias, rank))


def _glu(space: Space, input: IndexMap, dim: int) -> IndexMap:
    value, gate = (input.map(lambda a, i=i: np.split(a, 2, dim)[i]) for i in (0, 1))  # type: ignore[misc]
    order = space.order([value])
    return order.wrap(order.node(value) * sigmoid(order.node(gate)))


def _scan(op: str) -> Callable[..., IndexMap]:
    def rule(space: Space, input: Value, dim: int, dtype: Any) -> IndexMap:
        runs = _runs(space, input, dim)
        return runs.in_place_of_input(runs.scan(op, runs.x))

    return rule


def _product(runs: Runs) -> Node:
    ends = range(runs.size - 1, runs.x.width, runs.size)
    return ir.gather(runs.scan("cumprod", runs.x), ends)


# Operands are converted to the result's type, or to float32 where that is a half type.
RULES: Rules = {
    aten.sum: _reduction(lambda r: r.sum(r.x)),
    aten.mean: _reduction(lambda r: r.mean(r.x)),
    aten.prod: _reduction(_product),
    **dict.fromkeys((aten.amax, aten.max.default), _reduction(lambda r: r.max(r.x))),
    **dict.fromkeys((aten.amin, aten.min.default), _reduction(lambda r: mirrored(r.max(mirrored(r.x))))),
    aten.logsumexp: _reduction(lambda r: log(r.sum(exp(r.x - r.spread(r.peak())))) + r.peak()),
    aten.var: _spread_measure(lambda variance: variance),
    aten.std: _spread_measure(_root),
    aten.var_mean: _spread_measure(lambda variance: variance, with_mean=True),
    aten.std_mean: _spread_measure(_root, with_mean=True),
    aten.linalg_vector_norm: _norm,
    aten._softmax: _softmax,
    aten._log_softmax: _log_softmax,
    aten.native_layer_norm: _layer_norm,
    aten._fused_rms_norm: _rms_norm,
    aten.native_group_norm: _group_norm,
    **dict.fromkeys((aten.native_batch_norm, aten.cudnn_batch_norm), _batch_norm),
    aten.glu: _glu,
    aten.cumsum: _scan("cumsum"),
    aten.cumprod: _scan("cumprod"),
}
# Operands keep their types.
TRUTHS: Rules = {
    **dict.fromkeys((aten.any, aten._is_any_true), _truth(of_all=False)),
    **dict.fromkeys((aten.all, aten._is_all_true), _truth(of_all=True)),
}
