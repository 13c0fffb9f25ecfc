"""A custom `autograd.Function` in a trace. Its forward pass stands among the step's other operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .trace import Op, Ref, substitute

Runner = Callable[[Sequence[Op], dict[int, Tensor]], Any]


@dataclass(frozen=True)
class CustomGradient:
    """The `func` of an op that takes `(values, inputs, read)` and returns the values with this gradient.

    `ops` make the `gradients` of the inputs from the values' `incoming` ones, and from what they `read`.
    """

    name: str
    values: tuple[Ref, ...]
    read: tuple[Ref, ...]
    incoming: tuple[Ref, ...]
    ops: tuple[Op, ...]
    gradients: tuple[Ref, ...]
    run: Runner = field(repr=False, compare=False)
    is_linear: bool = False

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, values: Sequence[Tensor], inputs: Sequence[Tensor], read: Sequence[Tensor]) -> Any:
        return _Replayed.apply(self, *values, *inputs, *read)

    def pull_back(self, incoming: Sequence[Tensor], read: Sequence[Tensor]) -> list[Tensor]:
        known = {ref.number: t for ref, t in zip(self.incoming + self.read, (*incoming, *read), strict=True)}
        self.run(self.ops, known)
        return [known[ref.number] for ref in self.gradients]

    def renumbered(self, new: Callable[[Ref], Ref]) -> "CustomGradient":
        refs = {name: tuple(map(new, getattr(self, name))) for name in ("values", "read", "gradients")}
        return replace(self, ops=tuple(renumbered(op, new) for op in self.ops), **refs)  # type: ignore[arg-type]


def renumbered(op: Op, new: Callable[[Ref], Ref]) -> Op:
    func = op.func.renumbered(new) if isinstance(op.func, CustomGradient) else op.func
    kwargs = {name: substitute(x, new, True) for name, x in op.kwargs.items()}
    return op._replace(
        func=func, args=substitute(op.args, new, True), kwargs=kwargs, results=tuple(map(new, op.results))
    )


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, custom: CustomGradient, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = {ref: t.clone() for ref, t in zip(custom.values, tensors, strict=False)}
        read = tensors[len(tensors) - len(custom.read) :]
        ctx.custom = custom
        ctx.save_for_backward(*(results.get(ref, t) for ref, t in zip(custom.read, read, strict=True)))
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.custom.pull_back(incoming, ctx.saved_tensors)
        return None, *[None] * len(incoming), *gradients, *[None] * len(ctx.custom.read)
