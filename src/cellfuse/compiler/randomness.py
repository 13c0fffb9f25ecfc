"""Dropout whose mask lasts for a whole sequence."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

_step: ContextVar[tuple[list[Tensor], Iterator[Tensor]] | None] = ContextVar("step", default=None)


@contextmanager
def one_step(masks: list[Tensor]) -> Iterator[None]:
    """Hand out `masks` again, in order, to the calls of one step, and add any that are missing."""
    token = _step.set((masks, iter(tuple(masks))))
    try:
        yield
    finally:
        _step.reset(token)


@wrap_torch_function(lambda like, p: (like,))
def draw_mask(like: Tensor, p: float) -> Tensor:
    """One opaque call to the recorder, which would take the draw inside for a draw at every step."""
    return torch.nn.functional.dropout(like.new_ones(like.shape), p)


def sequence_dropout(t: Tensor, p: float, training: bool = True) -> Tensor:
    """Dropout with one mask for all steps of a driver call, on an activation or a weight.

    Calls are told apart by their order within the step. Outside a driver every call draws a new mask.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"p is the probability of dropping a value, so it lies in 0..1; got {p}.")
    if not training or p == 0:
        return t
    masks, drawn = _step.get() or ([], iter(()))
    mask = next(drawn, None)
    if mask is None:
        masks.append(mask := draw_mask(t, p))
    return t * mask
