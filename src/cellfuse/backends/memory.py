"""Large CPU tensors from recycled memory.

The C allocator hands large blocks back to the system, so each training step would fault all of its pages
in again, which can take as long as the arithmetic. Blocks that come back here wait for the next step.
"""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 17
_MOST_IDLE = 1 << 28
_ALIGNMENT = 64
_idle: deque[np.ndarray] = deque()  # its operations are atomic, and finalizers run on any thread


def empty(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = rows * width * dtype.itemsize
    if not _SMALLEST <= size <= _MOST_IDLE or device.type != "cpu":
        return torch.empty((rows, width), dtype=dtype, device=device)
    block = _take(size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    lent = block[start : start + size]
    weakref.finalize(lent, _give_back, block).atexit = False
    storage = torch.from_numpy(lent).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (rows, width))


def empty_like(t: Tensor) -> Tensor:
    """A matrix keeps its order, by rows or by columns, so that autograd need not copy it as a gradient."""
    if t.dim() != 2:
        return torch.empty_like(t, memory_format=torch.contiguous_format)
    if t.stride(0) == 1:
        return empty(t.shape[1], t.shape[0], t.dtype, t.device).t()
    return empty(t.shape[0], t.shape[1], t.dtype, t.device)


def contiguous(t: Tensor) -> Tensor:
    return t if t.is_contiguous() else empty(t.shape[0], t.shape[1], t.dtype, t.device).copy_(t)


def _take(size: int) -> np.ndarray:
    """The most recently used block of about this size. Sizes come in eighths of a power of two."""
    grain = 1 << (size.bit_length() - 4)
    size = -(-size // grain) * grain
    others, found = [], None
    try:
        while (found := _idle.pop()).size != size:
            others.append(found)
    except IndexError:
        found = np.empty(size, np.uint8)
    _idle.extend(reversed(others))
    return found


def _give_back(block: np.ndarray) -> None:
    _idle.append(block)
    try:
        while len(_idle) > 64 or sum([b.size for b in _idle.copy()]) > _MOST_IDLE:
            _idle.popleft()
    except IndexError:  # another thread took the last one
        pass
