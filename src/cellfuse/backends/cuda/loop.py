"""A whole time loop as one kernel launch."""

import hashlib
import linecache
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...compiler.ir import Weight
from ...compiler.partition import Loop
from ...compiler.plan import lay_out
from ..arithmetic import Arithmetic
from ..layout import Layout, PackedLayout
from .geometry import WARPS, arrange
from .render import Numbers, Renderer, padded_shape


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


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
        # Three TF32 products, of the operands' leading and trailing bits, are about as exact as float32's one.
        precision = "ieee" if self.operand != torch.float32 else "tf32" if arithmetic.tf32 else "tf32x3"
        self.numbers = Numbers(
            *(str(t).removeprefix("torch.") for t in (self.dtype, self.operand)), precision
        )  # type: ignore[call-arg]
        weight_bytes = self.operand.itemsize * (2 if precision == "tf32x3" else 1)
        self.geometry = arrange(loop, multiprocessors(self.device), weight_bytes)
        self.plan = plan = lay_out(self.geometry.loop)
        self.weights = list(self.geometry.tiles)
        self.constants = torch.tensor(plan.constants or [0], dtype=torch.float64).to(self.device, self.dtype)
        self.indices = torch.tensor(plan.indices or [0], dtype=torch.int64, device=self.device)
        self.options = {
            "num_warps": WARPS,
            "num_stages": 1 if self.geometry.resident else 3,
            "enable_fp_fusion": False,  # a value computed twice must come out the same, for max's gradient
            "launch_cooperative_grid": self.geometry.members > 1,
        }
        self._variants: dict[int, tuple[Any, int]] = {}

    def render(self, tile_rows: int) -> Renderer:
        return Renderer(self.plan, self.geometry, self.numbers, tile_rows)

    def prepare(self, matrix: Tensor, weight: Weight) -> Tensor:
        tile = self.geometry.tiles[weight]
        blocks = matrix if matrix.dim() == 3 else matrix.unflatten(0, (tile.splits, tile.inner))
        if self.geometry.resident:
            return blocks
        product = next(p for p in self.plan.products if p.weight == weight)
        padded = matrix.new_zeros(weight.groups, *padded_shape(product, tile), dtype=self.operand)
        padded[:, : product.columns, : tile.inner] = blocks.mT
        return padded

    def launch(self, arguments: list[Tensor], weights: list[Tensor], layout: Layout, reverse: bool) -> None:
        members = self.geometry.members
        # Members wait for each other, so all of them must be on the chip at once.
        most_teams = multiprocessors(self.device) // members if weights else layout.batch
        team_rows = -(-layout.batch // most_teams)
        teams = -(-layout.batch // team_rows)
        tile_rows = 8 if team_rows <= 8 else 16 if team_rows <= 16 else 32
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
                *[stride for matrix in weights for stride in matrix.stride()],
                **self.options,
            )
