"""Calls that stay whole in Dynamo's graph, and show where each traced step begins and ends."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor
from torch._dynamo.exc import UserError, UserErrorType
from torch.fx.node import has_side_effect


@torch.compiler.allow_in_graph
@has_side_effect
def begin(xs: list[Tensor], state: list[Tensor], time: int, lengths: Tensor | None) -> list[Tensor]:
    """Returns the step's inputs."""
    return [x.select(time, 0).clone() for x in xs]


@torch.compiler.allow_in_graph
@has_side_effect
def finish(ys: list[Tensor], state: list[Tensor]) -> list[Tensor]:
    return []


@torch.compiler.allow_in_graph
def end(steps: list[list[Tensor]], outputs: int, x: Tensor, time: int, peeled: int) -> list[Tensor]:
    """Tensors like the loop's results, from each step's `outputs` outputs and its state.

    Each needs a gradient if it does at any step.
    """
    parts = [torch.stack([t.to(widest(t)) for t in part])[0] for part in zip(*steps, strict=True)]
    ys = [y.expand(x.shape[time], *y.shape).movedim(0, min(time, y.dim())) for y in parts[:outputs]]
    return [t.clone(memory_format=torch.contiguous_format) for t in (*ys, *parts[outputs:])]


def widest(t: Tensor) -> torch.dtype:
    """Under autocast a loop's outputs and states are not rounded."""
    kind = t.device.type
    rounded = torch.is_autocast_enabled(kind) and t.dtype == torch.get_autocast_dtype(kind)
    return torch.float32 if rounded else t.dtype


def fit(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    """Ranks come first, since comparing a free size with another adds a guard."""
    kinds = [[(t.dim(), widest(t)) for t in part] for part in (these, those)]
    return kinds[0] == kinds[1] and all(a.shape == b.shape for a, b in zip(these, those, strict=True))


@torch.compiler.assume_constant_result
def refuse(reason: str) -> NoReturn:
    """Dynamo would bury an ordinary exception in a message of its own."""
    raise UserError(UserErrorType.INVALID_INPUT, f"This loop cannot be one node of a graph: {reason}")
