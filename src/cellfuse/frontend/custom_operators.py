"""Operators of `torch.library` whose kernels are in Python, and are observed like the step itself."""

import gc
import re
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from .errors import TORCH
from .trace import each

_REGISTRATION = re.compile(r"^(?!debug).*: registered at (.*):\d+ ::", re.MULTILINE)


def is_custom(func: Any) -> bool:
    return isinstance(func, OpOverload | OpOverloadPacket) and not str(func).startswith(
        ("aten.", "profiler.")
    )


def _overloads(func: Any) -> list[Any]:
    return [func] if isinstance(func, OpOverload) else [getattr(func, name) for name in func.overloads()]


def registrations(func: Any) -> tuple[str, ...]:
    """Where each of its kernels was registered."""
    return tuple(torch._C._dispatch_dump(one.name()) for one in _overloads(func))


def written_in_python(func: Any) -> OpOverload | None:
    """The operator, if it has one overload and no kernel of it is native."""
    files = _REGISTRATION.findall("".join(registrations(func)))
    overloads = _overloads(func)
    in_python = files and all(file.endswith((".py", ">")) for file in files)
    return overloads[0] if in_python and len(overloads) == 1 else None


def through_dispatcher(func: OpOverload, args: tuple, kwargs: dict) -> Any:
    """Call it past the function modes."""
    return torch._C._dispatch_call_boxed(func._handle, *args, **kwargs)


def kernels_behind(frame: FrameType) -> list[FunctionType]:
    """The functions with that frame's code, if the dispatcher has called it. It does not show which."""
    caller = frame.f_back
    while caller and caller.f_code.co_filename.startswith(TORCH):
        caller = caller.f_back
    if caller is None or caller.f_code.co_filename != __file__:
        return []
    return [owner for owner in gc.get_referrers(frame.f_code) if type(owner) is FunctionType]


def on_device(func: OpOverload, args: tuple, kwargs: dict) -> Any:
    """Call the device's kernel, as the dispatcher would after the dispatch modes."""
    tensors = (t.device for t in each(torch.Tensor, (args, *kwargs.values())))
    device = next((other for other in tensors if other.type != "cpu"), torch.device("cpu"))
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
