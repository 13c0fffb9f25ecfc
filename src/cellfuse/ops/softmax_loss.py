"""The output layer fused with the cross-entropy, a chunk of rows at a time.

Logits never exist for more than one chunk, so memory does not grow with tokens × vocabulary. The softmax
is written in the compiler's IR, which makes it one pass over each row on any device.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ir
from ..ir import Node
from ..runtime import memory
from ..runtime.backend import Prepared
from ..runtime.cpu.gemm import Packed
from ..runtime.cpu.log_softmax import picked_log_softmax
from ..runtime.devices import backend_for
from .matmuls import matmul
from .rows import map_rows

_CACHED_LOGITS, _MOST_LOGITS = 1 << 23, 1 << 27  # in a chunk, where a cache is worth staying in and where not
_ENOUGH_ROWS, _PACKED_LOGITS = 120, 1 << 18
# The odds of unlikely words are often denormal, and count for nothing in any sum here.
_matmul = partial(matmul, flush_denormals=True)
_map_rows = partial(map_rows, flush_denormals=True)


class OutputGradients(NamedTuple):
    loss: Tensor  # [], nats summed over the rows, not scaled
    features: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor  # [V]
    log_probabilities: Tensor  # [N]


class _Softmax:
    """One row's softmax. Token ids are floats here, which are exact up to 2²⁴."""

    def __init__(self, vocab: int, dtype: torch.dtype, masked: bool = False) -> None:
        leaf = partial(ir.leaf, dtype=dtype)
        self.logits, self.target = leaf("input", 0, vocab), leaf("input", 1, 1)
        self.ids, self.scale = leaf("vector", 0, vocab), leaf("vector", 1, 1)
        hit = self.ids.eq(ir.repeat(self.target, vocab))
        self.subset = ir.leaf("vector", 2, vocab, torch.bool)
        logits = ir.where(hit | self.subset, self.logits, -math.inf) if masked else self.logits
        shifted = logits - ir.repeat(ir.reduce("max", logits), vocab)
        odds = ir.apply("exp", shifted)
        total = ir.reduce("sum", odds)
        self.log_probability = ir.reduce("sum", ir.where(hit, shifted, 0)) - ir.apply("log", total)
        self.entropy = ir.apply("log", total) - ir.reduce("sum", odds * shifted) / total
        inside = ir.where(self.subset, shifted, -math.inf)
        top = ir.reduce("max", inside)  # of its own, or an unlikely subset would underflow
        share = ir.reduce("sum", ir.apply("exp", inside - ir.repeat(top, vocab))) / total
        self.subset_log_probability = top + ir.apply("log", share)
        self.gradient = (odds * ir.repeat(1 / total, vocab) - hit.to(dtype)) * ir.repeat(self.scale, vocab)


_softmax = lru_cache(maxsize=64)(_Softmax)


def _chunks(
    features: Tensor, weight_t: Prepared, bias: Tensor, targets: Tensor, operands: torch.dtype | None
) -> Iterator[tuple[slice, dict[Node, Tensor]]]:
    """Each chunk's rows and the inputs of its softmax. The logits share a buffer, free to overwrite."""
    (count, width), vocab, dtype, device = features.shape, len(bias), bias.dtype, bias.device
    # Every chunk reads all the weights, so it needs enough rows to be worth it, if it stays below their size.
    logits_in_chunk = _CACHED_LOGITS if backend_for(device).cache_bytes else _MOST_LOGITS
    most = max(logits_in_chunk // vocab, min(_ENOUGH_ROWS, width))
    if isinstance(weight_t, Tensor):
        size = math.ceil(count / math.ceil(count / most)) if count else 1
    else:  # Packed weights need no long chunks. One size for all counts keeps the recycled memory small.
        size = min(max(_ENOUGH_ROWS, _PACKED_LOGITS // vocab), most)
    softmax, buffer = _softmax(vocab, dtype), memory.empty(size, vocab, dtype, device)
    ids, targets = torch.arange(vocab, dtype=dtype, device=device), targets.to(dtype).contiguous()
    for start in range(0, count, size):
        rows = slice(start, start + size)
        logits = _matmul(features[rows], weight_t, bias, out=buffer[: count - start], operands=operands)
        yield rows, {softmax.logits: logits, softmax.target: targets[rows], softmax.ids: ids}


@torch.no_grad()
def token_log_probabilities(
    features: Tensor,  # [N, H]
    weight: Tensor,  # [V, H]
    bias: Tensor,  # [V]
    targets: Tensor,  # [N]
    subset: Tensor | None = None,  # [V], 1 or 0
    prepared: Prepared | None = None,  # prepare(weight.T)
) -> Tensor:
    """`[1, N]`: the log-probability of each target, in nats.

    Given a `subset` of the tokens, `[3, N]`: also each row's entropy, and the subset's log-probability.
    """
    if subset is None and isinstance(prepared, Packed):
        return picked_log_softmax(features, prepared, bias, targets.long())[None]
    softmax = _softmax(len(bias), bias.dtype)
    outputs, shared = [softmax.log_probability], {}
    if subset is not None:
        outputs, shared = (
            [*outputs, softmax.entropy, softmax.subset_log_probability],
            {softmax.subset: subset},
        )
    result = features.new_empty(len(outputs), len(features))
    for rows, inputs in _chunks(features, weight.T if prepared is None else prepared, bias, targets, None):
        _map_rows(inputs | shared, dict(zip(outputs, result[:, rows], strict=True)))
    return result


@torch.no_grad()
def loss_and_gradients(
    features: Tensor,  # [N, H]
    weight: Tensor,  # [V, H]
    bias: Tensor,  # [V]
    targets: Tensor,  # [N]
    scale: Tensor | float = 1.0,
    operands: torch.dtype | None = None,
    weight_gradient: Tensor | None = None,
    negatives: Tensor | None = None,  # [V]
) -> OutputGradients:
    """The summed cross-entropy, and the gradients of `scale` times it, in one pass over the logits.

    `weight_gradient` is a `[V, H]` buffer to reuse. A word that is false in `negatives` takes part only in
    the rows whose target it is.
    """
    softmax, log_p = _softmax(len(bias), bias.dtype, negatives is not None), features.new_empty(len(features))
    shared = {softmax.scale: torch.as_tensor(scale, dtype=bias.dtype, device=bias.device)}
    if negatives is not None:
        shared[softmax.subset] = negatives.to(bias.dtype)
    d_features, d_bias = torch.empty_like(features), torch.zeros_like(bias)
    d_weight = torch.empty_like(weight) if weight_gradient is None else weight_gradient
    for rows, inputs in _chunks(features, weight.T, bias, targets, operands):
        d_logits = inputs[softmax.logits]
        _map_rows(inputs | shared, {softmax.log_probability: log_p[rows], softmax.gradient: d_logits})
        d_bias += d_logits.sum(0)
        _matmul(d_logits, weight, out=d_features[rows], operands=operands)
        _matmul(d_logits.T, features[rows], d_weight if rows.start else None, out=d_weight, operands=operands)
    return OutputGradients(-log_p.sum(), d_features, d_weight, d_bias, log_p)


def backpropagate(features: Tensor, gradient: Tensor) -> None:
    """`features.backward(gradient)`, which would spend a third of a second importing SymPy."""
    (features * gradient).sum().backward()
