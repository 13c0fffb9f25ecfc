"""What PyTorch's own operations can do on any device: all but the kernels. Both backends build on it."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..passes.partition import Loop
from .arithmetic import Arithmetic
from .backend import Kernel, Prepared, Tensors
from .layout import Layout


class Portable:
    fuses, convolves, cache_bytes = False, False, 0

    def __init__(self, device: torch.device) -> None:
        self.device, self.unsupported = device, self._why_unsupported(device)

    def _why_unsupported(self, device: torch.device) -> str | None:
        return f"there are kernels for the CPU and for CUDA, but the inputs are on {device}"

    def kernel(self, loop: Loop, arithmetic: Arithmetic) -> Kernel:
        raise NotImplementedError(self.unsupported)

    def prepare(self, b: Tensor, operands: torch.dtype | None) -> Prepared:
        return b.detach() if operands in (None, torch.int8) else b.detach().to(operands)

    def matmul(
        self,
        a: Tensor,
        b: Prepared,
        addend: Tensor | None,
        out: Tensor | None,
        operands: torch.dtype | None,
        flush_denormals: bool,
    ) -> Tensor:
        assert isinstance(b, Tensor)
        kind, operands = self.device.type, None if operands == torch.int8 else operands
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.matmul(a, b, addend, out, operands, flush_denormals)
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self.matmul(a, b, addend, out, operands, flush_denormals)
        result = self._through_copies(a, b, operands, out if addend is None else None)
        if result is None:
            return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)
        if addend is not None:
            return torch.add(result, addend, out=out)
        return result.contiguous() if out is None else out.copy_(result)

    def _through_copies(
        self, a: Tensor, b: Tensor, operands: torch.dtype | None, out: Tensor | None
    ) -> Tensor | None:
        """`a @ b`, perhaps in `out`. None if the operands are best multiplied as they are."""
        return None if operands is None else torch.mm(a.to(operands).float(), b.to(operands).float())

    def column_sums(self, t: Tensor) -> Tensor:
        return t.sum(0)

    def uniform(self, out: Tensor) -> Tensor:
        return out.uniform_()

    def has_bfloat16(self) -> bool:
        return False

    def has_int8(self, inner: int) -> bool:
        return False

    def allows_tf32(self) -> bool:
        return False

    def may_replay(self, layout: Layout, row_cost: int, frozen: bool) -> bool:
        return False

    def replayed(
        self, name: Hashable, function: Callable[[Tensors], Tensors], tensors: Tensors, kept: dict
    ) -> Tensors:
        return function(tensors)
