"""The backend of each device, and the kernels that it has made."""

from functools import cache, lru_cache
from threading import RLock

import torch

from ..passes.partition import Loop
from .arithmetic import Arithmetic
from .backend import Backend, Kernel
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend
from .portable import Portable

_BACKENDS = {"cpu": CpuBackend, "cuda": CudaBackend}
_compiling = RLock()


@cache
def backend_for(device: torch.device) -> Backend:
    return _BACKENDS.get(device.type, Portable)(device)


def why_unsupported(device: torch.device) -> str | None:
    """The reason why nothing can be compiled for `device`, or None."""
    return backend_for(device).unsupported


@lru_cache(maxsize=256)
def kernel_for(loop: Loop, arithmetic: Arithmetic) -> Kernel:
    """A kernel that drops out of this cache lives for as long as a schedule or a running call holds it."""
    with _compiling:
        return backend_for(arithmetic.device).kernel(loop, arithmetic)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
