"""Record the native launches of a function of tensors, as CUDA's graphs do on a GPU.

A dispatch mode sees each allocation, and each PyTorch operator between the launches. Copies and plain
arithmetic become launches too, with the same bits. Any other operator spoils the recording.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.llvm import target
from ...codegen.llvm.tape import OPERATIONS, clearing, strided
from . import native
from .bounds import Address, address
from .threads import Listener

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero_)
_FILLS = (aten.full, aten.ones, aten.new_ones, aten.new_full)
_ARITHMETIC = {getattr(aten, name).Tensor: name for name in OPERATIONS if name != "copy"}
_ELEMENTS = {**native.ELEMENTS, torch.int64: "i64"}
_WORTH_THREADS = 1 << 15  # elements


@dataclass(eq=False)
class Buffer:
    """The memory of a tensor that was given or allocated, and the launches that use it first and last."""

    tensor: Tensor
    first: int = -1
    last: int = -1

    @property
    def size(self) -> int:
        return self.tensor.untyped_storage().nbytes()


class Launch(NamedTuple):
    task: int
    shares: int
    parallel: bool
    flush_denormals: bool
    words: list[tuple[int, Buffer | None]]  # a number, or an offset in a buffer


class Recording(Listener):
    """`given` stand for the tensors, each with a storage of its own even where their memory is shared."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.given = [torch.from_dlpack(t.detach()).as_strided(t.shape, t.stride()).detach() for t in tensors]
        self.inputs = {_storage(t): Buffer(t) for t in self.given}
        self.allocated: dict[int, Buffer] = {}
        self.launches: list[Launch] = []
        # All other tensors that launches read, by their id. Their memory may move, as when it is shared.
        self.constants: dict[int, Buffer] = {}
        self.spoilt = False

    def buffer_of(self, t: Tensor) -> Buffer | None:
        """None unless the function allocated it."""
        return self.allocated.get(_storage(t))

    def launched(self, task: int, shares: int, words: list[int], parallel: bool, flush: bool) -> None:
        if shares:
            self.launches.append(Launch(task, shares, parallel, flush, list(map(self._located, words))))

    def _located(self, word: int) -> tuple[int, Buffer | None]:
        if not isinstance(word, Address):
            return word, None
        if word.tensor is None:
            spans = ((b, word - b.tensor.data_ptr()) for b in self.allocated.values())
            buffer = next((b for b, offset in spans if 0 <= offset <= b.size - (word.end - word)), None)
            self.spoilt |= buffer is None
        elif not (buffer := self.buffer_of(word.tensor) or self.inputs.get(_storage(word.tensor))):
            buffer = self.constants.setdefault(id(word.tensor), Buffer(word.tensor)) if word else None
        if buffer is None:
            return int(word), None
        buffer.last = len(self.launches)
        buffer.first = buffer.last if buffer.first < 0 else buffer.first
        return word - buffer.tensor.data_ptr(), buffer

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # such an operator arrives whole in inference mode
                return func.decompose(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if (func.is_view and func is not aten.lift_fresh.default) or func is aten._unsafe_view.default:
            return result
        if isinstance(result, Tensor) and result.is_cpu and not self.spoilt:
            if not func._schema.is_mutable:
                self.allocated[_storage(result)] = Buffer(result)
            if self._stand_in(func, args, kwargs, result):
                return result
        self.spoilt = True
        return result

    def _stand_in(self, func: Any, args: tuple, kwargs: Any, result: Tensor) -> bool:
        """Add the launches that do what the operator did. False if there are none such."""
        kind = func.overloadpacket
        if kind in _ALLOCATIONS:
            return True
        if kind in _ZEROS and is_dense(result):
            self.launched(_clearing_task(), 1, [address(result), result.nbytes], False, False)
            return True
        if kind in _FILLS and result.numel():
            return self._strided("copy", result, result.flatten()[0].clone())
        if kind in (aten.clone, aten._to_copy, aten.copy_):
            return self._strided("copy", result, args[kind is aten.copy_])
        if kind is aten.cat and all(t.dim() == result.dim() for t in args[0]):
            axis = args[1] if len(args) > 1 else 0
            parts = result.split([t.shape[axis] for t in args[0]], axis)
            return all(self._strided("copy", part, t) for part, t in zip(parts, args[0], strict=True))
        return func in _ARITHMETIC and not kwargs and self._strided(_ARITHMETIC[func], result, *args)

    def _strided(self, name: str, out: Tensor, *operands: Any) -> bool:
        if not all(
            isinstance(t, Tensor) and t.dtype in _ELEMENTS and not t.is_neg() for t in (out, *operands)
        ):
            return False
        if name != "copy" and not (out.is_floating_point() and all(t.dtype == out.dtype for t in operands)):
            return False
        tensors = [out, *(operands[i].expand(out.shape) for i in (0, -1))]
        axes = _merged(out.shape, [t.stride() for t in tensors])
        if len(axes) > 3:
            return False
        sizes, *strides = zip(*[(1, 0, 0, 0)] * (3 - len(axes)), *axes, strict=True)
        words = [
            *sizes[1:],
            *(n for t, own in zip(tensors, strides, strict=True) for n in (address(t), *own)),
        ]
        task = _strided_task(name, operands[0].dtype, out.dtype)
        self.launched(task, prod(sizes[:2]), words, out.numel() > _WORTH_THREADS, False)
        return True


def is_dense(t: Tensor) -> bool:
    return t.is_contiguous() or (t.dim() > 1 and t.mT.is_contiguous())


def _storage(t: Tensor) -> int:
    return t.untyped_storage()._cdata


def _merged(shape: torch.Size, strides: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Each axis's size and strides, in the result's order in memory. Short rows are merged."""
    found = sorted((axis for axis in zip(shape, *strides, strict=True) if axis[0] != 1), key=lambda a: -a[1])
    axes = found[:1]
    for size, *steps in found[1:]:
        outer, *before = axes[-1]
        if before == [size * step for step in steps] and min(size, outer * size // _WORTH_THREADS * 64) < 64:
            axes[-1] = (outer * size, *steps)
        else:
            axes.append((size, *steps))
    return axes


@cache
def _strided_task(name: str, operands: torch.dtype, result: torch.dtype) -> int:
    return native.load(strided(target.current(), name, _ELEMENTS[operands], _ELEMENTS[result]), "strided")[0]


@cache
def _clearing_task() -> int:
    return native.load(clearing(target.current()), "clear")[0]
