"""The random numbers of a whole sequence, by the fastest means that the device has."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..runtime import memory
from ..runtime.devices import backend_for


class Integers(NamedTuple):
    """Whole numbers from 0 up, all equally likely."""

    below: int

    def __str__(self) -> str:
        return "randint"


Noise = Literal["rand", "randn", "exponential"] | Integers


def draw(kind: Noise, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The numbers follow from the state of PyTorch's generator."""
    out = memory.empty(rows, width, dtype, device)
    if isinstance(kind, Integers):
        return out.random_(kind.below)
    if kind == "randn":
        return out.normal_()
    backend_for(device).uniform(out)
    if kind == "exponential":  # never 0, whose logarithm Gumbel noise would take
        out.clamp_min_(torch.finfo(dtype).eps / 4).neg_().log1p_().neg_()
    return out
