"""Which of PyTorch's tools is running the code. Dynamo can trace these."""

import torch


def is_exporting() -> bool:
    """In PyTorch 2.11, Dynamo takes `torch.compiler.is_exporting()` to be always true."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation has to see each operator."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
