"""A small cell's time loop as one launch, with a program to each sequence."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...codegen.triton.elementwise import is_wide
from ...codegen.triton.geometry import Chip, power_of_two
from ...codegen.triton.registers import Renderer
from ...ir import Weight
from ...passes.partition import Loop
from ...passes.plan import Plan
from ...passes.planner import lay_out
from ..arithmetic import Arithmetic
from ..layout import Layout
from . import launching

_MOST_WARPS = 8  # on a multiprocessor, if each thread has all the registers that it can
_WEIGHT_BYTES = 16 << 10  # that a warp holds. Twice as many spill to the L1 cache, and still beat a group
_OTHER_BYTES = 6 << 10
_MOST_BLOCKS = 64  # of weights; each costs code
_MOST_TURNS = 2  # that sequences take on the chip


class RegisterResident:
    def __init__(self, plan: Plan, arithmetic: Arithmetic, chunked: bool) -> None:
        self.plan, self.arithmetic = plan, arithmetic
        self.operand = arithmetic.operands or arithmetic.dtype
        working, operand = map(launching.type_name, (arithmetic.dtype, self.operand))
        self.rendered = Renderer(plan, working, operand, chunked)
        self.weights = self.rendered.matrices
        self.tables = launching.tables(plan, arithmetic)
        # Counted in warps.
        size = arithmetic.dtype.itemsize
        self._for_weights = -(-sum(self.rendered.weights) * size // _WEIGHT_BYTES)
        self._for_others = -(-sum(self.rendered.held) * size // _OTHER_BYTES)
        self.warps = min(power_of_two(max(self._for_weights, self._for_others, 1)), _MOST_WARPS)
        self.options = launching.options(plan) | {"num_warps": self.warps}

    @classmethod
    def of(cls, loop: Loop, arithmetic: Arithmetic, chunked: bool) -> "RegisterResident | None":
        """None for a loop that a multiprocessor's registers cannot hold, or with block-diagonal weights."""
        plan, room = lay_out(loop), 2 * _MOST_WARPS * _WEIGHT_BYTES // arithmetic.dtype.itemsize
        shapes = [fused.shape for fused in plan.fused_loops]
        shapes += [(1, n) for p in plan.matmuls for n in (p.inner, p.columns)]
        if (
            not loop.step.states
            or any(map(is_wide, shapes))
            or any(p.weight.groups > 1 for p in plan.matmuls)
        ):
            return None
        if sum(p.inner * p.columns for p in plan.matmuls) > room:
            return None
        in_registers = cls(plan, arithmetic, chunked)
        blocks = in_registers.rendered.weights
        fits = sum(blocks) <= room and len(blocks) <= _MOST_BLOCKS and in_registers._for_others <= _MOST_WARPS
        return in_registers if fits else None

    def suits(self, batch: int, chip: Chip) -> bool:
        """With many sequences, tensor cores make up for a thread group's trips through memory."""
        return not self.weights or batch * self.warps <= _MOST_TURNS * _MOST_WARPS * chip.multiprocessors

    @cached_property
    def _function(self) -> Any:
        return launching.define(self.rendered.text)

    def prepare(self, matrix: Tensor, weight: Weight) -> Tensor:
        return matrix.to(self.operand).contiguous()

    def launch(
        self,
        arguments: list[Tensor],
        weights: list[Tensor],
        layout: Layout,
        reverse: bool,
        flush_denormals: bool,
        chunks: launching.Chunks = launching.WHOLE,
    ) -> None:
        scratch = arguments[0].new_empty(
            chunks.number * layout.batch * self.rendered.source.scratch_width + 1
        )
        table = launching.step_table(layout, self.tables[1])
        sizes = (layout.steps, layout.pitch, layout.stride, int(reverse), int(layout.table is not None))
        with torch.cuda.device(scratch.get_device()):
            self._function[layout.batch, chunks.number](
                *arguments, scratch, *self.tables, *weights, table, *sizes, *chunks.arguments, **self.options
            )
