"""Scaled dot-product attention, in terms of the IR."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from ... import ir
from ...ir import where
from .contractions import einsum, elementwise, plus
from .index_maps import IndexMap, Space, Value
from .pointwise import Rules
from .reductions import safe_softmax

aten = torch.ops.aten


def _widened(space: Space, value: Value) -> Value:
    return space.cast(value, torch.promote_types(value.dtype, torch.float32))


def _attention(
    space: Space,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> IndexMap:
    """With dropout it is not recorded whole, so its draws are seen."""
    assert not dropout_p
    query, key, value = (_widened(space, t) for t in (query, key, value))
    scores = _by_head(space, "qd,...kd->...qk", query, key)
    scores = plus(space, scores, None, query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        order, table = (
            space.order([scores]),
            ir.concat([ir.const(v, 1, scores.dtype) for v in (-math.inf, 0)]),
        )
        seen = order.distinct_rows(np.tri(*scores.shape[-2:], dtype=np.int64))[0]
        scores = order.wrap(order.node(scores) + ir.gather(table, seen.tolist()))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = elementwise(
            space,
            lambda x, keep: x + where(keep, 0, ir.const(-math.inf, x.width, x.dtype)),
            scores,
            attn_mask,
        )
    elif attn_mask is not None:
        scores = plus(space, scores, space.cast(attn_mask, scores.dtype))
    return _by_head(space, "qk,...kd->...qd", safe_softmax(space, scores, -1), value)


def _by_head(space: Space, equation: str, queries: Value, memory: Value) -> IndexMap:
    """Several heads of the queries may share one of the memory."""
    heads, shared = (t.shape[-3] if len(t.shape) > 2 else 1 for t in (queries, memory))
    if 1 in (heads, shared) or heads == shared:
        return einsum(space, f"...{equation}", queries, memory)
    grouped = queries.reshape(*queries.shape[:-3], shared, heads // shared, *queries.shape[-2:])
    result = einsum(
        space, f"...{equation}", grouped, memory.reshape(*memory.shape[:-2], 1, *memory.shape[-2:])
    )
    return result.reshape(*result.shape[:-4], heads, *result.shape[-2:])


def _flash(
    space: Space,
    query: Value,
    key: Value,
    value: Value,
    is_causal: bool,
    attn_mask: Value | None,
    scale: float | None,
) -> IndexMap:
    return _attention(space, query, key, value, attn_mask, is_causal=is_causal, scale=scale)


# Operands keep their types. The operators come from inside functions such as multi-head attention.
RULES: Rules = {
    F.scaled_dot_product_attention: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu: _flash,
    aten._safe_softmax: lambda space, input, dim: safe_softmax(space, _widened(space, input), dim),
}


def attends_with_dropout(func: object, args: tuple, kwargs: dict) -> bool:
    return func is F.scaled_dot_product_attention and bool(
        args[4] if len(args) > 4 else kwargs.get("dropout_p")
    )
