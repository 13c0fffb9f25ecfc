"""Matmuls, in terms of the IR."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ir
from ...ir import Node, Weight
from ..errors import NotCompilable
from .index_maps import Capture, IndexMap, RowOrder, Space, Value, View, compact, is_shared
from .pointwise import Rules
from .reductions import Runs

aten = torch.ops.aten
_MOST_TERMS, _MOST_REUSE = 1 << 14, 16  # in a row, and for each element; beyond both, BLAS is faster
_BROADCAST = "αβγδεζηθικλμ"  # labels for the axes that `...` stands for


def einsum(space: Space, equation: str, *operands: Value) -> IndexMap:
    """With an explicit result, and no label twice in one term."""
    values, (given, _, result) = list(operands), equation.partition("->")
    terms = [_written_out(term, len(v.shape)) for term, v in zip(given.split(","), values, strict=True)]
    result = result.replace("...", "".join(c for c in _BROADCAST if c in "".join(terms)))
    first = next((i for i, value in enumerate(values) if isinstance(value, IndexMap)), 0)
    value, labels = space.by_rows(values.pop(first)), terms.pop(first)
    while values:
        other, other_labels = values.pop(0), terms.pop(0)
        keep = "".join(c for c in dict.fromkeys(labels + other_labels) if c in result + "".join(terms))
        value, labels = _contract(space, value, labels, other, other_labels, keep), keep
    return _sum_out(space, value, labels, result)


def _written_out(term: str, rank: int) -> str:
    """`...` takes the last of its labels, since broadcasting lines axes up from the right."""
    hidden = rank - len(term.replace("...", ""))
    return term.replace("...", _BROADCAST[len(_BROADCAST) - hidden :])


def _sum_out(space: Space, value: IndexMap, labels: str, keep: str) -> IndexMap:
    kept = "".join(c for c in labels if c in keep)
    if kept != labels:
        runs = Runs(space, value, [i for i, c in enumerate(labels) if c not in keep])
        value = runs.reduced.wrap(runs.sum(runs.x))
    return _aligned(value, kept, keep)


def _aligned(value: IndexMap, labels: str, order: str) -> IndexMap:
    """`value` with its axes in `order`, and an axis of size 1 for each label that it lacks."""
    full = labels + "".join(c for c in order if c not in labels)
    value = value.reshape(*value.shape, *[1] * (len(full) - len(labels)))
    return value.map(lambda a: a.transpose([full.index(c) for c in order]))


def _contract(space: Space, a: IndexMap, mine: str, b: Value, theirs: str, keep: str) -> IndexMap:
    if (
        isinstance(b, Capture)
        and not is_shared(b)
        and (found := _with_weight(space, a, mine, b, theirs, keep))
    ):
        return found
    # Both sides vary by row, as in attention: multiply out, then sum.
    # The axes keep the order in which the larger side lies, so that only the smaller one is rearranged.
    sides = [(a, mine), (b, theirs)]
    larger = _in_memory_order(*max(sides, key=lambda side: math.prod(side[0].shape)))
    labels = "".join(dict.fromkeys((larger if set(keep) <= set(larger) else keep) + mine + theirs))
    if isinstance(b, Capture):  # it can only be broadcast
        absent = "".join(c for c in labels if c not in theirs)
        labels = absent + theirs if labels.endswith(theirs) else theirs + absent
        b = b.reshape(*(b.shape[theirs.index(c)] if c in theirs else 1 for c in labels))
    else:
        b = _aligned(b, theirs, labels)
    a = _aligned(a, mine, labels)
    order = space.order([a], np.broadcast_shapes(a.shape, b.shape))
    kept = [size for c, size in zip(labels, order.shape, strict=True) if c in keep]
    reuse = math.prod(order.shape) // max(map(math.prod, (a.shape, b.shape, kept)))
    if order.width > _MOST_TERMS and reuse >= _MOST_REUSE:
        raise NotCompilable("a large matmul of two activations, which the plain loop runs as fast")
    return _sum_out(space, order.wrap(order.node(a) * order.node(b)), labels, keep)


def _in_memory_order(value: Value, labels: str) -> str:
    if isinstance(value, Capture):
        return labels

    def pitch(axis: int) -> tuple[float, ...]:
        spans = (np.ptp(compact(a), axis).max() for a in (value.rows, value.columns))
        return tuple(-span / max(value.shape[axis] - 1, 1) for span in spans)

    return "".join(labels[axis] for axis in sorted(range(len(labels)), key=pitch))


def _with_weight(space: Space, a: IndexMap, mine: str, b: Capture, theirs: str, keep: str) -> IndexMap | None:
    """The contraction as one block-diagonal matmul, if it is one.

    Each axis is summed (`inner`), shared by both sides (`blocks`), the weight's alone (`columns`), or the
    row's alone (`others`). The last are the batch, and slots that share the weight.
    """
    order = "".join(dict.fromkeys(mine + theirs))
    left = dict.fromkeys(order, 1) | dict(zip(mine, a.shape, strict=True))  # sizes by label
    right = dict.fromkeys(order, 1) | dict(zip(theirs, b.shape, strict=True))
    if any(left[c] != right[c] for c in order if c not in keep):
        return None
    inner = "".join(c for c in order if c not in keep)
    blocks = "".join(c for c in keep if left[c] > 1 and right[c] > 1)
    columns = "".join(c for c in theirs if c in keep and left[c] == 1)
    others = "".join(c for c in keep if c not in blocks + columns)
    groups, size, width = (math.prod(right[c] for c in labels) for labels in (blocks, inner, columns))

    a = _aligned(a, mine, blocks + others + columns + inner).reshape(groups, -1, size)
    if compact(a.rows).shape[::2] != (1, 1):
        return None
    x = space.order([a]).node(a)
    copies = x.width // (groups * size)
    if groups * copies > 1 and 1 in (size, width):  # blocks of one row or column are quicker multiplied out
        return None
    axes = [theirs.index(c) for c in blocks + others + inner + columns if c in theirs]
    view = View(
        "weight",
        b.number,
        (size, width) if groups == 1 else (groups, size, width),
        b.dtype,
        order=None if axes == sorted(axes) else (tuple(b.shape), tuple(axes)),
        copies=1 if groups == 1 else copies,
    )
    weight = Weight(space.view(view), 0, size, groups * copies, shared=groups == 1 < copies)
    result = RowOrder(space, np.broadcast_to(a.rows[..., :1], (*a.shape[:2], width)))
    found = result.wrap(ir.node("matmul", [x], result.width, weight))
    labels = blocks + others + columns
    return _aligned(found.reshape(*[max(left[c], right[c]) for c in labels]), labels, keep)


def matmul(space: Space, input: Value, other: Value) -> IndexMap:
    m, n = "m" * (len(input.shape) > 1), "n" * (len(other.shape) > 1)
    return einsum(space, f"...{m}k,...k{n}->...{m}{n}", input, other)


def plus(space: Space, value: IndexMap, addend: Value | None, alpha: float = 1, beta: float = 1) -> IndexMap:
    order = space.order([value])
    if not alpha:
        raise NotCompilable("a factor of 0")  # whether NaN survives it depends on the BLAS
    return order.wrap(order.node(value) * alpha + (order.node(addend) * beta if addend and beta else 0))


def linear(space: Space, input: Value, weight: Value, bias: Value | None = None) -> IndexMap:
    n = "n" * (len(weight.shape) > 1)
    return plus(space, einsum(space, f"...k,{n}k->...{n}", input, weight), bias)


def _bilinear(
    space: Space, input1: Value, input2: Value, weight: Value, bias: Value | None = None
) -> IndexMap:
    return plus(space, einsum(space, "...i,nij,...j->...n", input1, weight, input2), bias)


def elementwise(space: Space, function: Callable[..., Node], *values: Value) -> IndexMap:
    """`function` of the values' nodes, after broadcasting."""
    order = space.order(values, np.broadcast_shapes(*(value.shape for value in values)))
    return order.wrap(function(*map(order.node, values)))


def joined(join: Callable, parts: Sequence[IndexMap], axis: int) -> IndexMap:
    """`join` is NumPy's `stack` or `concatenate`."""
    rows, columns = join([t.rows for t in parts], axis), join([t.columns for t in parts], axis)
    return IndexMap(rows, columns, parts[0].dtype)


def _add_matmul(space: Space, input: Value, left: Value, right: Value, beta: float, alpha: float) -> IndexMap:
    return plus(space, matmul(space, left, right), input, alpha, beta)


# Operands are converted to the result's type, or to float32 where that is a half type.
RULES: Rules = {
    **dict.fromkeys((aten.mm, aten.bmm), lambda space, input, mat2: matmul(space, input, mat2)),
    aten.mv: lambda space, input, vec: matmul(space, input, vec),
    aten.dot: lambda space, input, tensor: matmul(space, input, tensor),
    aten.vdot: matmul,
    aten.addmm: lambda space, input, mat1, mat2, beta, alpha: _add_matmul(
        space, input, mat1, mat2, beta, alpha
    ),
    aten.baddbmm: lambda space, input, batch1, batch2, beta, alpha: _add_matmul(
        space, input, batch1, batch2, beta, alpha
    ),
    # These are recorded whole, since their operators depend on the device or on strides.
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), matmul),
    Tensor.__rmatmul__: lambda space, input, other: matmul(space, other, input),
    F.linear: linear,
    F.bilinear: _bilinear,
}
