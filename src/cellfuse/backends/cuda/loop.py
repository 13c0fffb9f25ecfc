"""A whole time loop as one kernel launch."""

import hashlib
import linecache
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.runtime import OutOfResources

from ...compiler.ir import Weight, walk
from ...compiler.partition import Loop
from ...compiler.plan import lay_out
from ..arithmetic import Arithmetic
from ..layout import Layout, PackedLayout
from .geometry import Chip, arrange, power_of_two
from .padding import padded
from .render import Numbers, Renderer

_MOST_HELD = 20_000  # values that four warps keep in registers through a phase


@cache
def chip_of(device: torch.device) -> Chip:
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin)


@cache
def define(text: str) -> Any:
    """Triton reads a kernel's source through `linecache`, and keeps what it compiles on disk itself."""
    name = f"<cellfuse kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "cellfuse_kernel"}
    exec(compile(text, name, "exec"), namespace)
    return namespace["loop"]


class Kernel:
    def __init__(self, loop: Loop, arithmetic: Arithmetic) -> None:
        self.device, self.dtype = arithmetic.device, arithmetic.dtype
        self.operand = arithmetic.operands or self.dtype
        # Three TF32 products, of leading and trailing bits, are about as exact as one in float32.
        precision = "ieee" if self.operand != torch.float32 else "tf32" if arithmetic.tf32 else "tf32x3"
        self.numbers = Numbers(
            *(str(t).removeprefix("torch.") for t in (self.dtype, self.operand)), precision
        )  # type: ignore[call-arg]
        weight_bytes = self.operand.itemsize * (2 if precision == "tf32x3" else 1)
        self.geometry = arrange(loop, chip_of(self.device), weight_bytes)
        self.reuses = self.geometry.loop.reuses
        self.plan = plan = lay_out(self.geometry.loop)
        self.weights = list(self.geometry.tiles)
        self.constants = torch.tensor(plan.constants or [0], dtype=torch.float64).to(self.device, self.dtype)
        self.indices = torch.tensor(plan.indices or [0], dtype=torch.int64, device=self.device)
        phases = (walk(store.value for sweep in p.sweeps for store in sweep.stores) for p in plan.phases)
        held = max(sum(power_of_two(x.width) for x in nodes if x.op == "load") for nodes in phases)
        self.options = {
            "num_warps": 4 if held <= _MOST_HELD else 8,
            "num_stages": 1 if self.geometry.resident else 3,
            "enable_fp_fusion": False,  # a value computed twice must come out the same, for max's gradient
            "launch_cooperative_grid": self.geometry.members > 1,
        }
        self._variants: dict[int, tuple[Any, int]] = {}

    def render(self, tile_rows: int) -> Renderer:
        return Renderer(self.plan, self.geometry, self.numbers, tile_rows)

    def prepare(self, matrix: Tensor, weight: Weight) -> Tensor:
        blocks = matrix if matrix.dim() == 3 else matrix.unflatten(0, (weight.groups, -1))
        return padded(blocks.mT, self.geometry.padded_shape(weight), self.operand)

    def launch(self, arguments: list[Tensor], weights: list[Tensor], layout: Layout, reverse: bool) -> None:
        try:
            self._launch(arguments, weights, layout, reverse)
        except OutOfResources:  # Triton needs more shared memory than was reckoned: hold less there
            self.geometry = self.geometry.streaming()
            self.options["num_stages"] = 1
            self._variants.clear()
            self._launch(arguments, weights, layout, reverse)

    def _launch(self, arguments: list[Tensor], weights: list[Tensor], layout: Layout, reverse: bool) -> None:
        members = self.geometry.members
        # Members wait for each other, so all of them must be on the chip at once.
        most_teams = chip_of(self.device).multiprocessors // members if weights else layout.batch
        team_rows = -(-layout.batch // most_teams)
        teams = -(-layout.batch // team_rows)
        tile_rows = min(max(8, power_of_two(team_rows)), self.geometry.most_rows)
        if tile_rows not in self._variants:
            rendered = self.render(tile_rows)
            self._variants[tile_rows] = define(rendered.text), rendered.source.scratch_width
        function, scratch_width = self._variants[tile_rows]
        packed = isinstance(layout, PackedLayout)
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            function[(teams * members,)](
                *arguments,
                *weights,
                torch.empty(layout.batch * scratch_width + 1, dtype=self.dtype, device=self.device),
                self.constants,
                self.indices,
                layout.device_table if isinstance(layout, PackedLayout) else self.indices,
                (torch.zeros if members > 1 else torch.empty)(
                    teams * 32, dtype=torch.int32, device=self.device
                ),
                *(
                    layout.steps,
                    layout.batch,
                    team_rows,
                    layout.pitch,
                    layout.stride,
                    int(reverse),
                    int(packed),
                ),
                **self.options,
            )
