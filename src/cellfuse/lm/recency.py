"""A layer that expects the words that it has read lately."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..cells.base import RNNCell

# Scales that let all of the layer's weights start near 0 or 1, and learn at the rate of a bias.
_GAIN, _WRITE_SCALE, _READ_SCALE = 8.0, 0.1, 0.3
_FIRST_DECAY = 3.5  # σ of it halves the trace in 23 steps


class RecencyState(NamedTuple):
    cell: Any
    trace: Tensor


class Recency(RNNCell):
    """Adds a fading sum of a cell's inputs to its output.

    With tied embeddings, that raises the logits of recent words and of those that resemble them.

    y = h + σ(h·read)·gain·trace;  trace' = σ(decay)·trace + σ(x·write)·x
    """

    def __init__(self, cell: Any, size: int) -> None:
        super().__init__()
        self.cell, self.output_size = cell, size
        self.write, self.write_bias = nn.Parameter(torch.zeros(size)), nn.Parameter(torch.zeros(1))
        self.read, self.read_bias = nn.Parameter(torch.zeros(size)), nn.Parameter(torch.zeros(1))
        self.gain = nn.Parameter(torch.ones(size))
        self.decay = nn.Parameter(torch.full((size,), _FIRST_DECAY))

    def zero_state(self, batch_size: int, dtype: torch.dtype | None = None) -> RecencyState:
        inner = self.cell.zero_state(batch_size, dtype)
        return RecencyState(inner, self.gain.new_zeros(batch_size, self.output_size, dtype=dtype))

    def forward(self, x: Tensor, state: RecencyState) -> tuple[Tensor, RecencyState]:  # [B, H]
        h, inner = self.cell(x, state.cell)
        read = _gate(h, _READ_SCALE * self.read, self.read_bias)
        write = _gate(x, _WRITE_SCALE * self.write, self.write_bias)
        y = h + read * (_GAIN / self.output_size * self.gain) * state.trace
        return y, RecencyState(inner, self.decay.sigmoid() * state.trace + write * x)


def _gate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:  # [B, H] -> [B, 1]
    return ((x * weight).sum(-1, keepdim=True) + bias).sigmoid()
