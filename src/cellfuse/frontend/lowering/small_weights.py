"""Read a narrow step's small matrices as flat vectors, so that their matmuls and gradients join its loop."""

import math
from functools import lru_cache

import numpy as np
import torch

from ... import ir
from ...ir import Node
from ...passes.legalize import working_type
from ...passes.narrow import multiply_out, small_matrices
from .index_maps import View, select
from .lower import Lowered


@lru_cache(maxsize=256)
def with_small_weights_flat(lowered: Lowered) -> Lowered:
    views, dtype = list(lowered.views), working_type(lowered.step)
    elements = {}  # for each entry of a matrix, where it lies in the tensor that it is a view of
    for number in small_matrices(lowered.step, batched=lowered.any_batch):
        view, size = views[number], math.prod(views[number].shape)
        places = view._replace(dtype=torch.int64).of(torch.arange(size, device="cpu"))
        elements[number] = np.array(places.tolist())
        views[number] = View("vector", view.number, (size,), view.dtype)
    if not elements:
        return lowered

    def entries(number: int, places: np.ndarray) -> Node:
        vector = ir.leaf("vector", views.index(views[number]), views[number].shape[0], dtype)
        return select(vector, places)

    return lowered._replace(step=multiply_out(lowered.step, elements, entries), views=tuple(views))
