"""Losses inside a step, such as a distribution's `log_prob`."""

from collections.abc import Callable
from typing import Any

import torch

from ...ir import Node, apply, where
from ..errors import NotCompilable
from .index_maps import IndexMap, Space, Value
from .indexing import gather
from .pointwise import Rules, computing_type
from .reductions import Runs

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's codes of a reduction. The third is a sum


def _reduced(space: Space, losses: IndexMap, reduction: int) -> IndexMap:
    if reduction == _NONE:
        return losses
    runs = Runs(space, losses, None)
    return runs.reduced.wrap((runs.mean if reduction == _MEAN else runs.sum)(runs.x))


def _elementwise(space: Space, formula: Callable[..., Node], reduction: int, *operands: Any) -> IndexMap:
    """An operand that is None stays so."""
    order = space.order(operands)
    dtype = computing_type(torch.promote_types(operands[0].dtype, operands[1].dtype))
    losses = formula(*(value and order.node(space.cast(value, dtype)) for value in operands))
    return _reduced(space, order.wrap(losses), reduction)


def _squared(space: Space, input: Value, target: Value, reduction: int) -> IndexMap:
    return _elementwise(space, lambda x, y: (x - y) * (x - y), reduction, input, target)


def _logistic(space: Space, input: Value, target: Value, weight: Value | None, reduction: int) -> IndexMap:
    def formula(x: Node, y: Node, scale: Node | None) -> Node:
        return apply("logistic_loss", x, y) * (scale.detach() if scale else 1)

    return _elementwise(space, formula, reduction, input, target, weight)


def _nll(
    space: Space, input: Value, target: Value, weight: Any, reduction: int, ignore_index: int
) -> IndexMap:
    if weight is not None:
        raise NotCompilable("the argument `weight`")
    order, dtype = space.order([target, input], target.shape), computing_type(input.dtype)
    ids = order.node(space.cast(target, torch.int64))
    counts = ids.ne(ignore_index)
    index = order.wrap(where(counts, ids, 0)).reshape(*input.shape[:-1], 1)
    picked = gather(space, space.cast(input, dtype), -1, index).reshape(*target.shape)
    losses = order.wrap(where(counts, -order.node(picked), 0))
    if reduction != _MEAN:
        return _reduced(space, losses, reduction)
    runs = Runs(space, losses, None)
    return runs.reduced.wrap(runs.sum(runs.x) / runs.sum(counts.to(dtype)))


# Operands keep their types.
RULES: Rules = {
    aten.mse_loss: _squared,
    aten.binary_cross_entropy_with_logits: _logistic,
    aten.nll_loss_forward: _nll,
}
