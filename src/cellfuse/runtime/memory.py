"""Large CPU tensors from recycled memory.

The C allocator hands large blocks back to the system, so each training step would fault all of its pages
in again, which can take as long as the arithmetic. The blocks listed here are used again once the last
tensor on them has gone.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 17
_MOST_LISTED = 1 << 28
_TYPES: dict[torch.dtype, np.dtype] = {torch.float32: np.dtype("float32"), torch.float64: np.dtype("float64")}
_blocks: dict[int, list[tuple[np.ndarray, int]]] = {}  # by size: each with the offset that aligns it


def empty(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = rows * width * dtype.itemsize
    # A dispatch mode, such as a recording, has to see the allocation.
    if (
        size < _SMALLEST
        or device.type != "cpu"
        or dtype not in _TYPES
        or torch._C._len_torch_dispatch_stack()
    ):
        return torch.empty(rows, width, dtype=dtype, device=device)
    return _recycled(size, (rows, width), _TYPES[dtype])


def allocator(t: Tensor) -> Callable[[], Tensor]:
    """The quickest way to more CPU tensors like `t`, which has no gaps."""
    if t.nbytes < _SMALLEST or t.dtype not in _TYPES:
        return partial(torch._C._dynamo.guards._empty_strided_cpu, tuple(t.shape), t.stride(), t.dtype)  # type: ignore[attr-defined]
    return partial(_recycled, t.nbytes, t.shape, _TYPES[t.dtype], [n * t.itemsize for n in t.stride()])


def _recycled(size: int, shape: tuple[int, ...], dtype: np.dtype, strides: list[int] | None = None) -> Tensor:
    if size > _MOST_LISTED:  # NumPy asks for huge pages, which fault in several times faster
        block, offset = _aligned(size)
    else:
        grain = 1 << (size.bit_length() - 4)  # sizes come in eighths of a power of two
        size = -(-size // grain) * grain
        block, offset = _idle(_blocks.get(size, [])) or _new(size)
    return torch.from_numpy(np.ndarray(shape, dtype, block, offset, strides))


def empty_like(t: Tensor) -> Tensor:
    """A matrix keeps its order, by rows or by columns, so that autograd need not copy it as a gradient."""
    if t.dim() != 2:
        return torch.empty_like(t, memory_format=torch.contiguous_format)
    rows, columns = t.shape
    return (
        empty(columns, rows, t.dtype, t.device).t()
        if t.stride(0) == 1
        else empty(rows, columns, t.dtype, t.device)
    )


def contiguous(t: Tensor) -> Tensor:
    return (
        t
        if t.is_contiguous()
        else empty(t.shape[0], t.shape[1:].numel(), t.dtype, t.device).view(t.shape).copy_(t)
    )


def keep_freed() -> None:
    """Have glibc keep freed memory too, for the temporaries of PyTorch's own operations.

    Once it has taken back a block of some size, up to 32 MB, it keeps twice as much. This one is never
    touched, so it costs nothing.
    """
    np.empty(31 << 20, np.uint8)


def trim() -> None:
    """Have glibc return the free pages in the middle of its heap, which it otherwise keeps for good."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def release() -> None:
    """Give idle blocks back to the system, and the others when their tensors go."""
    _blocks.clear()


def _idle(blocks: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, int] | None:
    for block, offset in blocks:
        # Only the list, `block` and this call refer to it. Another thread that got this far would count too.
        if sys.getrefcount(block) == _UNUSED:
            return block, offset
    return None


def _aligned(size: int) -> tuple[np.ndarray, int]:
    block = np.empty(size + 64, np.uint8)
    return block, -block.ctypes.data % 64


def _new(size: int) -> tuple[np.ndarray, int]:
    """Sizes that came up first make room. A block that is struck off lives as long as its tensors."""
    listed = list(_blocks.copy().items())
    excess = size + sum(other * len(blocks) for other, blocks in listed) - _MOST_LISTED
    for other, blocks in listed:
        if excess > 0:
            excess -= other * len(blocks)
            _blocks.pop(other, None)
    block, offset = _aligned(size)
    if len(_blocks.setdefault(size, [])) < 64:
        _blocks.setdefault(size, []).append((block, offset))
    return block, offset


_UNUSED = next(
    sys.getrefcount(block) for block, _ in [(np.empty(0), 0)] * 2
)  # it varies with Python's version
