"""Which of PyTorch's tools is running the code. Dynamo can trace these."""

from collections.abc import Callable
from typing import Any

import torch

_NARROWED = (
    "What is frozen to int8 or bfloat16 cannot be part of a graph, which would compute in float32. "
    "Export or compile the float32 model, or compile without fullgraph=True."
)


def is_exporting() -> bool:
    """In PyTorch 2.11, Dynamo takes `torch.compiler.is_exporting()` to be always true."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_narrowed(module: Any) -> bool:
    """Whether it is a frozen cell, or part of a frozen model, with a precision of its own."""
    frozen = getattr(module, "_frozen_twins", module if hasattr(module, "plain_step") else None)
    return frozen is not None and frozen.precision != "float32"


def outside_graphs(function: Callable) -> Callable:
    """For a call of a module that `is_narrowed`."""
    if is_exporting():
        raise ValueError(_NARROWED)
    torch._dynamo.graph_break(msg=_NARROWED)
    return torch.compiler.disable(function)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation has to see each operator."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
