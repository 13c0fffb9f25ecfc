"""The output layer fused with the cross-entropy, a chunk of rows at a time.

Logits never exist for more than one chunk, so memory does not grow with tokens × vocabulary.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.products import matmul

_CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}


class OutputGradients(NamedTuple):
    loss: Tensor  # [], nats summed over the rows, not scaled
    features: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor  # [V]


def _log_probabilities(
    features: Tensor, weight: Tensor, bias: Tensor, operands: torch.dtype | None
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows and their `[n, V]` log-probabilities, in one buffer that the caller may overwrite."""
    count, vocab = len(features), len(weight)
    chunks = -(-count * vocab // _CHUNK_LOGITS[features.device.type])
    size = max(1, -(-count // max(chunks, 1)))
    buffer = features.new_empty(size, vocab)
    for start in range(0, count, size):
        rows = slice(start, start + size)
        logits = matmul(features[rows], weight.T, bias, out=buffer[: count - start], operands=operands)
        yield rows, torch.log_softmax(logits, 1, out=logits)


@torch.no_grad()
def token_log_probabilities(
    features: Tensor,  # [N, H]
    weight: Tensor,  # [V, H]
    bias: Tensor,  # [V]
    targets: Tensor,  # [N]
    entropy: Tensor | None = None,  # [N]
) -> Tensor:
    """The log-probability of each target. `entropy`, if given, is filled with each row's, in nats too."""
    result = features.new_empty(len(features))
    for rows, log_p in _log_probabilities(features, weight, bias, None):
        result[rows] = log_p.gather(1, targets[rows, None])[:, 0]
        if entropy is not None:
            entropy[rows] = -torch.linalg.vecdot(log_p.exp(), log_p)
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
) -> OutputGradients:
    """The summed cross-entropy, and the gradients of `scale` times it, in one pass over the logits.

    `weight_gradient` is a `[V, H]` buffer to reuse.
    """
    loss, d_bias = features.new_zeros(()), torch.zeros_like(bias)
    d_features = torch.empty_like(features)
    d_weight = torch.empty_like(weight) if weight_gradient is None else weight_gradient
    for rows, log_p in _log_probabilities(features, weight, bias, operands):
        picked = log_p.gather(1, targets[rows, None])
        loss -= picked.sum()
        d_logits = log_p.exp_().scatter_(1, targets[rows, None], picked.expm1_()).mul_(scale)
        matmul(d_logits, weight, out=d_features[rows], operands=operands)
        matmul(d_logits.T, features[rows], d_weight if rows.start else None, out=d_weight, operands=operands)
        d_bias += d_logits.sum(0)
    return OutputGradients(loss, d_features, d_weight, d_bias)
