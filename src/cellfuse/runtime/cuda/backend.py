"""NVIDIA's GPUs as a backend. This module must import without Triton."""

from collections.abc import Callable, Hashable
from threading import current_thread, main_thread

import torch
from torch import Tensor

from ...passes.partition import Loop
from ..arithmetic import Arithmetic
from ..backend import Kernel, Tensors
from ..layout import Layout
from ..portable import Portable
from . import graphs

_OLDEST = (8, 0)  # the compute capability that brought bfloat16 and TF32
_WORTH_PADDING = 1 << 29  # multiplications


class CudaBackend(Portable):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._tensor_cores = _hardware_obstacle(device) is None

    def _why_unsupported(self, device: torch.device) -> str | None:
        return _hardware_obstacle(device) or _triton_obstacle()

    def kernel(self, loop: Loop, arithmetic: Arithmetic) -> Kernel:
        from .parallel import ParallelKernel

        return ParallelKernel(loop, arithmetic)

    def _through_copies(
        self, a: Tensor, b: Tensor, operands: torch.dtype | None, out: Tensor | None
    ) -> Tensor | None:
        if not self._tensor_cores:
            return super()._through_copies(a, b, operands, out)
        (rows, inner), columns = a.shape, b.shape[1]
        uneven = rows * inner * columns > _WORTH_PADDING and (rows % 8 or inner % 8 or columns % 8)
        if uneven and self.unsupported is None and (operands or self.allows_tf32()):
            a, b = _padded(a, operands), _padded(b, operands)
            return (torch.mm(a, b) if operands is None else torch.mm(a, b, torch.float32))[:rows, :columns]
        return None if operands is None else torch.mm(a.to(operands), b.to(operands), torch.float32, out=out)

    def has_bfloat16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def allows_tf32(self) -> bool:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"

    def may_replay(self, layout: Layout, row_cost: int, frozen: bool) -> bool:
        # A server's workers would only queue for the graphs' lock.
        return layout.table is None and layout.rows > 0 and current_thread() is main_thread()

    def replayed(
        self, name: Hashable, function: Callable[[Tensors], Tensors], tensors: Tensors, kept: dict
    ) -> Tensors:
        return graphs.replayed(name, function, tensors, self.device)


def _hardware_obstacle(device: torch.device) -> str | None:
    if torch.version.hip:
        return "the GPU kernels are for NVIDIA's GPUs, and this PyTorch is built for ROCm"
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device"
    if (found := torch.cuda.get_device_capability(device)) < _OLDEST:
        needed, has = (".".join(map(str, capability)) for capability in (_OLDEST, found))
        return f"the GPU kernels need compute capability {needed} or later, and {device} has {has}"
    return None


def _triton_obstacle() -> str | None:
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's helpers, which takes a C compiler
    except Exception as error:  # a broken installation fails in many ways
        return f"the GPU kernels need Triton, which failed to load ({type(error).__name__}: {error})"
    return None


def _padded(t: Tensor, operands: torch.dtype | None) -> Tensor:
    """Tensor cores run at full speed only on sizes that are multiples of 8."""
    if t.stride(0) == 1 and t.stride(1) != 1:
        return _padded(t.T, operands).T
    rows, width = t.shape
    if not (rows % 8 or width % 8):
        return t.to(operands or t.dtype)
    from .padding import padded

    return padded(t, (rows + -rows % 8, width + -width % 8), operands or t.dtype)
