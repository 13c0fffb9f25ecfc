"""Have a real step draw what a kernel drew for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .compiled import CompiledStep
from .draws import Draws
from .lowering import DISTRIBUTIONS
from .trace import each, named_arguments


class GivenDraws(Draws):
    """`noise` has a row for each of the batch's. Draws that the kernel did not make are fresh."""

    def __init__(self, step: CompiledStep, noise: Sequence[Tensor | None]) -> None:
        super().__init__()
        ops = (
            op
            for op in step.trace.ops
            if op.on_rows and getattr(op.func, "overloadpacket", 0) in DISTRIBUTIONS
        )
        self.any_batch, self.drawn = step.any_batch, list(zip(ops, step.lowered.draws, noise, strict=False))
        self.given = iter(self.drawn)

    def commit(self, count: int | None = None) -> None:
        """The step may be taken again."""
        super().commit(count)
        self.given = iter(self.drawn)

    def from_copy(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        result = super().from_copy(func, args, kwargs)
        op, order, noise = next(self.given, (None, None, None))
        if op is None or order is None or noise is None or op.func is not func:
            return result
        if self.any_batch:
            noise = noise.reshape(-1, *order.shape[1:])
        else:
            places = order.by_row(torch.arange(noise.numel(), device="cpu").view(order.shape))
            noise = noise.flatten()[places.flatten().argsort()].view(order.shape)
        samples = DISTRIBUTIONS[func.overloadpacket].sample(noise, named_arguments(func, args, kwargs))
        for t, sample in zip(each(Tensor, result), each(Tensor, samples), strict=True):
            if t.shape == sample.shape:
                t.copy_(sample)
        return result
