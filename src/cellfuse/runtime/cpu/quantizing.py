"""A float32 matrix, or a stack of them, as the panels that int8 matmuls read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...codegen.llvm.quantized import LIMIT, SMALLEST_RANGE, QuantizedTiling

_NUMBERS_AT_ONCE = 1 << 22


def quantized_panels(b: Tensor, tiling: QuantizedTiling) -> Tensor:
    """`[panels, panel_size]`, with the bits of the words in float32. NaN or infinity makes its column NaN."""
    inner, columns = b.shape[-2:]
    width = -(-_NUMBERS_AT_ONCE // (inner * tiling.panel)) * tiling.panel
    parts = (part for block in b.detach().reshape(-1, inner, columns) for part in block.split(width, 1))
    return torch.cat([_panels(part, tiling.panel) for part in parts]).view(torch.float32)


def _panels(b: Tensor, panel: int) -> Tensor:
    columns = F.pad(b.T, (0, -b.shape[0] % 4, 0, -b.shape[1] % panel)).contiguous()
    top = columns.abs().amax(1, keepdim=True).clamp_min(SMALLEST_RANGE)
    scales = top / LIMIT + (top - top)
    numbers = (columns / scales).nan_to_num_(0).round_().to(torch.int8)
    sums = numbers.sum(1, keepdim=True, dtype=torch.int32)
    words = torch.cat([scales.view(torch.int32), sums, numbers.view(torch.int32)], 1)
    return words.unflatten(0, (-1, panel)).mT.flatten(1)
