"""The CPU as a backend. Types that the generated code lacks go to PyTorch's operations."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ...codegen.llvm import quantized, target
from ...passes.partition import Loop
from .. import memory
from ..arithmetic import Arithmetic
from ..backend import Prepared, Tensors
from ..layout import Layout
from ..portable import Portable
from . import chunks, gemm, native, tape, threads, uniform
from .loop import Kernel


class CpuBackend(Portable):
    fuses, convolves, cache_bytes = True, True, 1 << 24

    def _why_unsupported(self, device: torch.device) -> str | None:
        return native.why_unsupported() or threads.why_unsupported()

    def has_bfloat16(self) -> bool:
        return target.current().has("avx512bf16")

    def has_int8(self, inner: int) -> bool:
        return inner <= quantized.LONGEST

    def _handles(self, t: Tensor) -> bool:
        return t.dtype in native.ELEMENTS and self.unsupported is None

    def kernel(self, loop: Loop, arithmetic: Arithmetic) -> Kernel:
        return Kernel(loop, arithmetic)

    def prepare(self, b: Tensor, operands: torch.dtype | None) -> Prepared:
        return gemm.pack(b, operands) if self._handles(b) else super().prepare(b, operands)

    def matmul(
        self,
        a: Tensor,
        b: Prepared,
        addend: Tensor | None,
        out: Tensor | None,
        operands: torch.dtype | None,
        flush_denormals: bool,
    ) -> Tensor:
        if not self._handles(a):
            return super().matmul(a, b, addend, out, operands, flush_denormals)
        assert isinstance(b, (Tensor, gemm.Packed))
        if out is None:
            out = memory.empty(a.shape[0], b.shape[-1], a.dtype, self.device)
        gemm.multiply(a, b, addend, out, operands, flush_denormals)
        return out

    def column_sums(self, t: Tensor) -> Tensor:
        """As a matmul, which can be recorded."""
        return self.matmul(t.new_ones(1, len(t)), t, None, None, None, False)[0]

    def may_replay(self, layout: Layout, row_cost: int, frozen: bool) -> bool:
        """A frozen cell keeps tapes of its own, beside its packed weights."""
        return not frozen and chunks.is_brief(layout, row_cost)

    def replayed(
        self, name: Hashable, function: Callable[[Tensors], Tensors], tensors: Tensors, kept: dict
    ) -> Tensors:
        return tape.replayed(name, function, tensors, kept)

    def uniform(self, out: Tensor) -> Tensor:
        return uniform.fill(out) if self._handles(out) else super().uniform(out)
