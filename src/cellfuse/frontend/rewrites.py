"""Functions that an observed step runs in another spelling, whose operators say all that it does."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BATCH_NORM = inspect.signature(F.batch_norm)


def respelt(func: Callable, args: tuple, kwargs: dict, call: Callable[[Callable, tuple, dict], Any]) -> Any:
    """The result, or `NotImplemented` if the function is best run as it is. `call` records a function."""
    if (
        func in (Tensor.__bool__, torch.is_nonzero, Tensor.is_nonzero)
        and args
        and args[0].dtype != torch.bool
    ):
        return bool(args[0] != 0)
    if func in (torch.equal, Tensor.equal) and len(args) == 2 and args[0].shape == args[1].shape:
        return bool((args[0] == args[1]).all())
    if func in (torch.allclose, Tensor.allclose):
        return bool(torch.isclose(*args, **kwargs).all())
    if isinstance(out := kwargs.get("out"), Tensor) and not torch.is_grad_enabled() and out.numel():
        plain = {name: value for name, value in kwargs.items() if name != "out"}
        if func in (F.normalize, torch.div, torch.mv, torch.mul, torch.add, torch.sub):
            result = call(func, args, plain)
            if (result.shape, result.dtype) == (out.shape, out.dtype):
                return out.copy_(result)
    if func is F.batch_norm:
        named = _BATCH_NORM.bind(*args, **kwargs)
        named.apply_defaults()
        if named.arguments["training"] and None not in map(
            named.arguments.get, ("running_mean", "running_var")
        ):
            return _batch_norm(**named.arguments)
    return NotImplemented


def _batch_norm(
    input: Tensor, running_mean: Tensor, running_var: Tensor, momentum: float, **rest: Any
) -> Tensor:
    """PyTorch's operator updates the statistics without declaring it."""
    result = F.batch_norm(input, None, None, momentum=momentum, **rest)
    statistics = tuple(t for t in (running_mean, running_var) if not t.is_inference())
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(statistics):
        variance, mean = torch.var_mean(input.to(running_mean.dtype), [0, *range(2, input.dim())])
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance, momentum)
    return result
