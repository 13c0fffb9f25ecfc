"""A time loop as a few launches per step, replayed as one CUDA graph.

With very many rows, a step's matmuls are large enough for cuBLAS to beat the persistent kernel's tiles.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...codegen.triton.render import phase_kernel
from ...codegen.triton.source import KernelSource
from ...ir import Weight
from ...passes.partition import Loop
from ...passes.plan import Matmul, Place
from ...passes.planner import lay_out
from ..arithmetic import Arithmetic
from ..backend import Tensors
from ..devices import backend_for
from ..layout import Layout
from . import launching


class Stepped:
    """For sequences of one length, and weights that are not block-diagonal."""

    def __init__(self, loop: Loop, arithmetic: Arithmetic) -> None:
        self.plan = plan = lay_out(loop)
        self.device, self.dtype, self.operands, _ = arithmetic
        self.weights = [matmul.weight for matmul in plan.matmuls]
        self.tables, self.options = launching.tables(plan, arithmetic), launching.options(plan)
        self.scratch = KernelSource(plan)
        working = launching.type_name(self.dtype)
        self.sources = [
            phase_kernel(plan, phase.fused_loops, working) if phase.fused_loops else None
            for phase in plan.phases
        ]

    @cached_property
    def _functions(self) -> list[Any]:
        return [launching.define(source) if source else None for source in self.sources]

    def prepare(self, matrix: Tensor, weight: Weight) -> Tensor:
        return matrix.to(self.operands or self.dtype)

    def launch(
        self,
        arguments: list[Tensor],
        weights: list[Tensor],
        layout: Layout,
        reverse: bool,
        flush_denormals: bool,
    ) -> None:
        scratch = torch.empty(
            layout.batch * self.scratch.scratch_width + 1, dtype=self.dtype, device=self.device
        )

        def run(_: Tensors) -> Tensors:
            self._run(arguments, weights, scratch, layout, reverse)
            return ()

        # Too large to copy into a graph. But in a training loop the allocator soon repeats its addresses.
        addresses = [(t.data_ptr(), t.stride()) for t in (*arguments, *weights, scratch)]
        name = (self, *addresses, layout.axes, layout.time_major, reverse)
        with torch.cuda.device(scratch.get_device()), torch.no_grad():
            backend_for(self.device).replayed(name, run, (), {})

    def _run(
        self, arguments: list[Tensor], weights: list[Tensor], scratch: Tensor, layout: Layout, reverse: bool
    ) -> None:
        matrices = dict(zip(self.plan.matmuls, weights, strict=True))

        def rows(place: Place, width: int, t: int) -> Tensor:
            buffer, offset = place
            if buffer.kind == "scratch":
                offset, pitch = offset + self.scratch.offsets[buffer.number], self.scratch.scratch_width
            elif buffer.kind == "stream":
                offset, pitch = offset + t * layout.pitch * buffer.width, layout.stride * buffer.width
            else:
                pitch = buffer.width if buffer.kind == "row" else 0
            whole = scratch if buffer.kind == "scratch" else arguments[buffer.number]
            return whole.as_strided((layout.batch, width), (pitch, 1), whole.storage_offset() + offset)

        for t in range(layout.steps)[:: -1 if reverse else 1]:
            for phase, function in zip(self.plan.phases, self._functions, strict=True):
                for matmul in phase.matmuls:
                    self._multiply(matmul, matrices[matmul], partial(rows, t=t))
                if function is not None:
                    function[(layout.batch,)](
                        *arguments, scratch, *self.tables, t, layout.pitch, layout.stride, **self.options
                    )

    def _multiply(self, matmul: Matmul, matrix: Tensor, rows: Callable[[Place, int], Tensor]) -> None:
        row, result = rows(matmul.row, matmul.inner).to(matrix.dtype), rows(matmul.result, matmul.columns)
        widen: dict[str, Any] = {"out_dtype": self.dtype} if matrix.dtype != self.dtype else {}
        if matmul.addend is None:
            torch.mm(row, matrix, out=result, **widen)
            return
        addend = rows(matmul.addend, matmul.columns)
        if addend.data_ptr() != result.data_ptr():
            result.copy_(addend)
        torch.addmm(result, row, matrix, out=result, **widen)
