"""The random numbers of observed steps, which come from a copy of PyTorch's generator.

If the steps are then run again compiled, the generator has not moved, so a seeded call gives the same bits
whether or not its step was known. If they stand, their draws are made again from the generator itself, which
thereby moves as in the plain loop. It is never set back, since other threads draw from it too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .trace import defaults, each

aten = torch.ops.aten


def _dropout(t: Tensor, p: float, train: bool | None, *, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    keep = torch.empty_like(t, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return t * keep / (1 - p), keep


def _like(
    fill: Callable[..., Tensor], t: Tensor, *bounds: int, generator: torch.Generator, **form: Any
) -> Tensor:
    return fill(aten.empty_like(t, **form), *bounds, generator=generator)


_WITH_GENERATOR: dict[OpOverload, Callable] = {  # for the operators that take none
    aten.rand.default: aten.rand.generator,
    aten.randn.default: aten.randn.generator,
    aten.rand_like.default: partial(_like, Tensor.uniform_),
    aten.randn_like.default: partial(_like, Tensor.normal_),
    aten.randint.default: aten.randint.generator,
    aten.randint.low: aten.randint.low_generator,
    **dict.fromkeys((aten.randint_like.default, aten.randint_like.low_dtype), partial(_like, Tensor.random_)),
    aten.native_dropout.default: _dropout,
}


class Draws:
    """With `dry`, as for `explain`, the generator never moves."""

    def __init__(self, dry: bool = False) -> None:
        self.dry = dry
        self.pending: list[Callable] = []
        self._copies: dict[torch.device, torch.Generator] = {}

    def can_copy(self, func: OpOverload, kwargs: dict) -> bool:
        return kwargs.get("generator") is None and (func in _WITH_GENERATOR or "generator" in defaults(func))

    def from_copy(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        device = next(each(Tensor, args), None)
        device = torch.empty(0, device=kwargs.get("device") or getattr(device, "device", "cpu")).device
        if device not in self._copies:
            on_gpu = device.type == "cuda"
            original = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
            self._copies[device] = torch.Generator(device).set_state(original.get_state())
        copies = [x.detach().clone() if isinstance(x, Tensor) else x for x in args]
        self.pending.append(partial(func, *copies, **kwargs))
        return _WITH_GENERATOR.get(func, func)(*args, **kwargs | {"generator": self._copies[device]})

    def commit(self, count: int | None = None) -> None:
        """Move the generator by the first `count` pending draws, or by all, and forget the rest."""
        if not self.dry:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                for draw in self.pending[:count]:
                    draw()
            self.pending, self._copies = [], {}
