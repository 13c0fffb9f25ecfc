"""A whole time loop as one launch of a persistent kernel."""

from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from triton.runtime import OutOfResources

from ...codegen.triton.geometry import Chip, arrange, power_of_two
from ...codegen.triton.render import COUNTER_PITCH, Renderer
from ...ir import Weight
from ...passes.partition import Loop
from ...passes.planner import lay_out
from ..arithmetic import Arithmetic
from ..layout import Layout
from . import launching
from .padding import padded
from .register_resident import RegisterResident
from .stepped import Stepped


@cache
def chip_of(device: torch.device) -> Chip:
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin)


class Kernel:
    def __init__(self, loop: Loop, arithmetic: Arithmetic, chunked: bool = False) -> None:
        self.chunked = chunked
        self.loop, self.arithmetic, self.chip = loop, arithmetic, chip_of(arithmetic.device)
        self.operand = arithmetic.operands or arithmetic.dtype
        # Three TF32 matmuls, of leading and trailing bits, are about as exact as one in float32.
        self.precision = "ieee" if self.operand != torch.float32 else "tf32" if arithmetic.tf32 else "tf32x3"
        weight_bytes = self.operand.itemsize * (2 if self.precision == "tf32x3" else 1)
        self.geometry = geometry = arrange(loop, self.chip, weight_bytes)
        self.plan = lay_out(geometry.loop)
        self.reuses, self.weights = geometry.loop.reuses, list(geometry.tiles)
        self.tables = launching.tables(self.plan, arithmetic)
        self.options = launching.options(self.plan) | {
            "num_stages": 1 if geometry.resident else 3,
            "launch_cooperative_grid": geometry.group_size > 1,
        }
        self._compiled: dict[int, tuple[Any, int]] = {}

    def suited_to(self, layout: Layout) -> "Kernel | RegisterResident | Stepped":
        if self._in_registers and self._in_registers.suits(layout.batch, self.chip):
            return self._in_registers
        # A weight whose only groups are the geometry's splits is not block-diagonal.
        dense = layout.table is None and all(w.groups == t.splits for w, t in self.geometry.tiles.items())
        large_batch = self._group_rows(layout) > (128 if self.geometry.resident else 64)
        return self._stepped if dense and large_batch else self

    @cached_property
    def _in_registers(self) -> RegisterResident | None:
        return RegisterResident.of(self.loop, self.arithmetic, self.chunked)

    @cached_property
    def _stepped(self) -> Stepped:
        return Stepped(self.loop, self.arithmetic)

    def _group_rows(self, layout: Layout) -> int:
        """Workers wait for each other, so all of them must be on the chip at once."""
        return (
            -(-layout.batch // (self.chip.multiprocessors // self.geometry.group_size)) if self.weights else 1
        )

    def render(self, tile_rows: int) -> Renderer:
        working, operand = map(launching.type_name, (self.arithmetic.dtype, self.operand))
        return Renderer(self.plan, self.geometry, working, operand, self.precision, tile_rows, self.chunked)

    def prepare(self, matrix: Tensor, weight: Weight) -> Tensor:
        blocks = matrix if matrix.dim() == 3 else matrix.unflatten(0, (weight.groups, -1))
        return padded(blocks.mT, self.geometry.padded_shape(weight), self.operand)

    def launch(
        self,
        arguments: list[Tensor],
        weights: list[Tensor],
        layout: Layout,
        reverse: bool,
        flush_denormals: bool,
        chunks: launching.Chunks = launching.WHOLE,
    ) -> None:
        """Denormals cost a GPU nothing, so they are always kept."""
        try:
            self._launch(arguments, weights, layout, reverse, chunks)
        except OutOfResources:  # Triton needs more shared memory than was reckoned: hold less there
            self.geometry = self.geometry.streaming()
            self.options["num_stages"] = 1
            self._compiled.clear()
            self._launch(arguments, weights, layout, reverse, chunks)

    def _launch(
        self,
        arguments: list[Tensor],
        weights: list[Tensor],
        layout: Layout,
        reverse: bool,
        chunks: launching.Chunks,
    ) -> None:
        device, dtype = self.arithmetic.device, self.arithmetic.dtype
        group_size, group_rows = self.geometry.group_size, self._group_rows(layout)
        groups = -(-layout.batch // group_rows)
        tile_rows = min(max(8, power_of_two(group_rows)), self.geometry.most_rows)
        if tile_rows not in self._compiled:
            rendered = self.render(tile_rows)
            self._compiled[tile_rows] = launching.define(rendered.text), rendered.source.scratch_width
        function, scratch_width = self._compiled[tile_rows]
        scratch = torch.empty(chunks.number * layout.batch * scratch_width + 1, dtype=dtype, device=device)
        allocate = torch.zeros if group_size > 1 else torch.empty  # a lone worker never counts
        counters = allocate(groups * COUNTER_PITCH, dtype=torch.int32, device=device)
        table = launching.step_table(layout, self.tables[1])
        sizes = (layout.steps, layout.batch, group_rows, layout.pitch, layout.stride)
        flags = (int(reverse), int(layout.table is not None), *chunks.arguments)
        with torch.cuda.device(scratch.get_device()):
            function[groups * group_size, chunks.number](
                *arguments, scratch, *self.tables, *weights, table, counters, *sizes, *flags, **self.options
            )
