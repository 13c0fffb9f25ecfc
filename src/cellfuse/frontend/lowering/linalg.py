"""Small linear systems, as in Kalman filters, written out in the IR.

The kernel requires every pivot to stand clear of rounding. Otherwise PyTorch itself decides whether the
matrix is singular. Gradients follow from the elimination, and so do second derivatives.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from ... import ir
from ...ir import Node, apply, where
from ..errors import NotCompilable
from .contractions import elementwise, joined
from .index_maps import Capture, IndexMap, RowOrder, Space, Value, compact
from .pointwise import Rules, log, sqrt
from .reductions import Runs

aten = torch.ops.aten
_LARGEST = 8  # rows of a matrix. A larger one is left to LAPACK
_ALL = slice(None)


def _block(a: IndexMap, rows: int | slice, columns: int | slice = _ALL) -> IndexMap:
    """A single row or column keeps its axis."""
    spans = [slice(i, i + 1) if isinstance(i, int) else i for i in (rows, columns)]
    return a.map(lambda t: t[..., spans[0], spans[1]])


def _transposed(a: IndexMap) -> IndexMap:
    return a.map(lambda t: t.swapaxes(-1, -2))


def _filled(space: Space, like: IndexMap, values: Any, dtype: torch.dtype | None = None) -> IndexMap:
    """Zeros and ones, broadcast to that shape."""
    order, dtype = space.order([like]), dtype or like.dtype
    zero, one = (space.columns(ir.const(value, 1, dtype))[0] for value in (0, 1))
    return order.place(order.distinct_rows(np.where(values, one, zero))[0], dtype)


def _matrices(space: Space, *values: Value) -> list[IndexMap]:
    """With their leading axes broadcast, each matrix within one batch row."""
    if values[0].shape[-1] > _LARGEST or values[0].dtype not in (torch.float32, torch.float64):
        raise NotCompilable("a large matrix")
    leading = np.broadcast_shapes(*(value.shape[:-2] for value in values))
    rows = next(value.rows[..., :1, :1] for value in values if isinstance(value, IndexMap))
    orders = (RowOrder(space, np.broadcast_to(rows, (*leading, *value.shape[-2:]))) for value in values)
    return [order.wrap(order.node(value)) for order, value in zip(orders, values, strict=True)]


def _require_clear(space: Space, pivots: IndexMap, scales: IndexMap, size: int) -> None:
    order, limits = space.order([pivots]), torch.finfo(pivots.dtype)
    pivot, scale = order.node(pivots), order.node(scales)
    space.require((pivot > scale * (4 * size * limits.eps) + limits.tiny) & (pivot < math.inf))


def _less_product(a: Node, b: Node, c: Node) -> Node:
    return a - b * c


def _eliminate(space: Space, a: IndexMap, b: IndexMap | None) -> tuple[IndexMap, IndexMap]:
    """The solution, and the pivots as a row, each negated if rows were swapped for it.

    Gauss-Jordan elimination with LAPACK's choice of pivots. Finished columns are dropped.
    """
    each, size, pivots = partial(elementwise, space), a.shape[-1], []
    rest = a if b is None else joined(np.concatenate, [a, b], -1)
    for k in range(size):
        row, below, sign = _block(rest, k), _block(rest, slice(k + 1, None)), None
        if k + 1 < size:
            candidates = _block(rest, slice(k, None))
            runs = Runs(space, _block(candidates, _ALL, 0), -2)
            sizes = apply("abs", runs.x.detach())
            # Scans are saved for the backward pass, which thus cannot break a tie the other way.
            hits = runs.scan(
                "cumsum", runs.scan("cumsum", sizes.eq(runs.spread(runs.max(sizes))).to(a.dtype))
            )
            chosen = runs.in_place_of_input(hits.eq(1))
            below, sign = each(where, _block(chosen, slice(1, None)), row, below), _block(chosen, 0)
            runs = Runs(space, each(lambda hit, x: where(hit, x, 0), chosen, candidates), -2)
            row = runs.reduced.wrap(runs.sum(runs.x)).reshape(*row.shape)
        pivot = _block(row, 0, 0)
        pivots.append(each(lambda stays, x: where(stays, x, -x), sign, pivot) if sign else pivot)
        if rest.shape[-1] > 1:
            row = each(Node.__truediv__, _block(row, 0, slice(1, None)), pivot)
            others = joined(np.concatenate, [_block(rest, slice(k)), below], -2)
            if size > 1:
                others = each(
                    _less_product, _block(others, _ALL, slice(1, None)), _block(others, _ALL, 0), row
                )
            parts = [_block(others, slice(k)), row, _block(others, slice(k, None))]
            rest = joined(np.concatenate, parts, -2) if size > 1 else row
    found, magnitude = joined(np.concatenate, pivots, -1), partial(apply, "abs")
    runs = Runs(space, a, -2)
    scales = runs.reduced.wrap(runs.max(magnitude(runs.x))).reshape(*found.shape)
    _require_clear(space, each(magnitude, found), scales, size)
    return rest, found


def _substitute(space: Space, a: IndexMap, b: IndexMap, upper: bool, unit: bool = False) -> IndexMap:
    """Solve a triangular system, a row at a time."""
    if upper:
        a, b = a.map(lambda t: t[..., ::-1, ::-1]), _block(b, slice(None, None, -1))
    rows = []
    for k in range(a.shape[-1]):
        row, later = _block(b, 0), slice(k + 1, None)
        rows.append(row if unit else elementwise(space, Node.__truediv__, row, _block(a, k, k)))
        if b.shape[-2] > 1:
            b = elementwise(space, _less_product, _block(b, slice(1, None)), _block(a, later, k), rows[-1])
    return joined(np.concatenate, rows[:: -1 if upper else 1], -2)


def _system(space: Space, a: Value, b: Value, left: bool, solve: Callable[..., IndexMap]) -> IndexMap:
    """`solve(a, b)` for `a @ x = b`, or else for the transpose of `x @ a = b`."""
    across = -1 if left else -2
    if isinstance(a, Capture) and isinstance(b, IndexMap) and compact(b.rows).shape[across] > 1:
        # Each batch row has its own right-hand sides.
        sides = b.map(lambda t: np.expand_dims(np.moveaxis(t, across, -2), across))
        found = _system(space, a.reshape(*a.shape[:-2], 1, *a.shape[-2:]), sides, left, solve)
        return found.map(lambda t: np.moveaxis(t.squeeze(across), -2, across))
    a, b = _matrices(space, a, b)
    return solve(a, b) if left else _transposed(solve(_transposed(a), _transposed(b)))


def _no_error(space: Space, a: IndexMap) -> IndexMap:
    return _filled(space, _block(a, 0, 0), 0, torch.int32)


def _solve(space: Space, A: Value, B: Value, left: bool, check_errors: bool) -> Sequence[IndexMap | None]:
    is_vector = len(B.shape) == 1 or tuple(B.shape) == tuple(A.shape[:-1])
    B = B.reshape(*B.shape, 1) if is_vector else B
    found = _system(space, A, B, left, lambda a, b: _eliminate(space, a, b)[0])
    return found, None, None, _no_error(space, _matrices(space, A)[0]) if isinstance(A, IndexMap) else None


def _inverse(space: Space, A: Value, check_errors: bool) -> Sequence[IndexMap]:
    (a,) = _matrices(space, A)
    return _eliminate(space, a, _filled(space, a, np.eye(a.shape[-1])))[0], _no_error(space, a)


def _pivots(space: Space, A: Value) -> list[IndexMap]:
    (a,) = _matrices(space, A)
    pivots = _eliminate(space, a, None)[1]
    return [_block(pivots, 0, k) for k in range(a.shape[-1])]


def _determinant(space: Space, A: Value) -> IndexMap:
    return elementwise(space, lambda *pivots: reduce(Node.__mul__, pivots), *_pivots(space, A))


def _log_determinant(space: Space, A: Value) -> Sequence[IndexMap]:
    pivots = _pivots(space, A)
    sign = elementwise(
        space, lambda *xs: reduce(Node.__mul__, (apply("sign", x) for x in xs)).detach(), *pivots
    )
    return sign, elementwise(
        space, lambda *xs: reduce(Node.__add__, (log(apply("abs", x)) for x in xs)), *pivots
    )


def _cholesky(space: Space, input: Value, upper: bool, check_errors: bool) -> Sequence[IndexMap]:
    """It reads one triangle, but PyTorch shares the gradient between both."""
    each, (a,), columns, pivots = partial(elementwise, space), _matrices(space, input), [], []
    a, size, later = _transposed(a) if upper else a, a.shape[-1], slice(1, None)
    rest = each(lambda x, y: apply("straight_through", x, (x + y) * 0.5), a, _transposed(a))
    zeros = _filled(space, a, 0)
    for k in range(size):
        pivots.append(_block(rest, 0, 0))
        parts = [_block(zeros, slice(k), 0), each(sqrt, pivots[-1])]
        if k + 1 < size:
            parts.append(column := each(Node.__truediv__, _block(rest, later, 0), parts[-1]))
            rest = each(_less_product, _block(rest, later, later), column, _transposed(column))
        columns.append(joined(np.concatenate, parts, -2))
    diagonal = a.map(lambda t: t.diagonal(0, -2, -1)[..., None, :])
    _require_clear(space, joined(np.concatenate, pivots, -1), diagonal, size)
    factor = joined(np.concatenate, columns, -1)
    return _transposed(factor) if upper else factor, _no_error(space, a)


def _through_factor(space: Space, factor: IndexMap, b: IndexMap, upper: bool) -> IndexMap:
    lower = _transposed(factor) if upper else factor
    if (size := lower.shape[-1]) > 1:  # PyTorch gives the triangle that it does not read a gradient too
        above = lower.map(lambda t: t[(..., *np.triu_indices(size, 1))])
        if any(x.op != "const" and not x.args for x in ir.walk([space.order([above]).node(above)])):
            raise NotCompilable("a factor that `cholesky` did not make in this step")
    return _substitute(space, _transposed(lower), _substitute(space, lower, b, upper=False), upper=True)


def _cholesky_solve(space: Space, input: Value, input2: Value, upper: bool) -> IndexMap:
    factor, b = _matrices(space, input2, input)
    return _through_factor(space, factor, b, upper)


def _cholesky_inverse(space: Space, input: Value, upper: bool) -> IndexMap:
    (factor,) = _matrices(space, input)
    return _through_factor(space, factor, _filled(space, factor, np.eye(factor.shape[-1])), upper)


def _solve_triangular(
    space: Space, input: Value, B: Value, upper: bool, left: bool, unitriangular: bool
) -> IndexMap:
    return _system(
        space, input, B, left, partial(_substitute, space, upper=upper == left, unit=unitriangular)
    )


# Operands keep their types.
RULES: Rules = {
    aten._linalg_solve_ex: _solve,
    aten.linalg_inv_ex: _inverse,
    aten._linalg_det: _determinant,
    aten._linalg_slogdet: _log_determinant,
    aten.linalg_cholesky_ex: _cholesky,
    aten.cholesky_solve: _cholesky_solve,
    aten.cholesky_inverse: _cholesky_inverse,
    aten.linalg_solve_triangular: _solve_triangular,
}
