"""Small convolutions, as a contraction of the filters with the patch at each position."""

import math
from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ...ir import apply
from ...runtime.devices import backend_for
from ..errors import NotCompilable
from .contractions import einsum, elementwise, plus
from .index_maps import Capture, IndexMap, Space, Value
from .movement import move
from .reductions import per_channel

_MANY_CHANNELS = 8
_FEW_PATCHED = 1 << 12
_MOST_PATCHED = 5 << 15  # numbers in one row's patches; beyond that, PyTorch's own convolution is as fast


def convolution(
    space: Space,
    input: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> IndexMap:
    if transposed:
        raise NotCompilable("a transposed convolution")
    if not backend_for(space.device).convolves:
        raise NotCompilable("a convolution, which is compiled for the CPU only")
    (outputs, _, *kernel), (count, channels, *extent) = weight.shape, input.shape
    strides, margins, gaps = (np.broadcast_to(sizes, len(kernel)) for sizes in (stride, padding, dilation))
    spans = gaps * (np.array(kernel) - 1) + 1
    places = ((np.array(extent) + 2 * margins - spans) // strides + 1).tolist()
    patched = count * channels * math.prod(places) * math.prod(kernel) // space.batch
    if patched > _MOST_PATCHED or (isinstance(weight, Capture) and weight.number in space.left_out):
        raise NotCompilable("a large convolution, which the plain loop runs as fast")
    if patched > _FEW_PATCHED and isinstance(weight, Capture):
        space.filters.add(weight.number)

    def patches_of(image: Tensor) -> Tensor:
        image = F.pad(image, margins[::-1].repeat(2).tolist())
        for axis, (span, step, gap) in enumerate(zip(spans, strides, gaps, strict=True), 2):
            image = image.unfold(axis, span, step)[..., ::gap]
        image = image.reshape(count, groups, channels // groups, math.prod(places), math.prod(kernel))
        return image.permute(0, 1, 3, 4, 2) if channels_last else image

    # With channels side by side, patches are copied and their gradients summed by whole vectors.
    channels_last = channels // groups >= _MANY_CHANNELS and math.prod(kernel) > 1
    if channels_last:
        moved = space.by_rows(input).map(lambda a: np.moveaxis(a, 1, -1))
        stored = elementwise(
            space, lambda x: apply("straight_through", x, x), moved
        )  # or gathers would merge
        input = stored.map(lambda a: np.moveaxis(a, -1, 1))
    (patches,) = move(space, patches_of, [input])
    filters = weight.reshape(groups, outputs // groups, channels // groups, math.prod(kernel))
    result = einsum(space, f"bg{'pkc' if channels_last else 'cpk'},gnck->bgnp", patches, filters).reshape(
        count, outputs, *places
    )
    return plus(space, result, per_channel(bias, len(input.shape)))
