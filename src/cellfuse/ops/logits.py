"""Single logits of an output layer."""

import torch
from torch import Tensor

from ..runtime.backend import Prepared
from ..runtime.cpu import log_softmax
from ..runtime.cpu.gemm import Packed


def picked_logits(features: Tensor, prepared: Prepared, bias: Tensor, picks: Tensor) -> Tensor:
    """`matmul(features, prepared, bias)` at the columns `picks` `[N, K]` of each row, rounded alike."""
    if isinstance(prepared, Packed):
        return log_softmax.picked_logits(features, prepared, bias, picks)
    assert isinstance(prepared, Tensor)
    rows, columns = (t.to(bias.dtype) for t in (features.to(prepared.dtype), prepared.T[picks]))
    return torch.linalg.vecdot(rows[:, None], columns) + bias[picks]
