"""Have a narrow step read its small parameters whole, as flat vectors.

Their matmuls and gradients then join its loop. So does what picks from them, such as `gains[2]` or `A.T`,
which as PyTorch's views would take longer than a short sequence.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ... import ir
from ...ir import Node
from ...passes.legalize import working_type
from ...passes.narrow import is_narrow, multiply_out, small_matrices
from ..trace import Op, Ref, Trace, changes_first_argument, each
from .index_maps import View, select
from .lower import Lowered
from .movement import VIEWS

_MOST_ELEMENTS = 256  # of a tensor that is read whole for the sake of a part


@lru_cache(maxsize=256)
def with_small_weights_flat(lowered: Lowered, trains: bool) -> Lowered:
    """Unless it `trains`, the batch has no say: the same weights are then left to round at every size."""
    views, dtype = list(lowered.views), working_type(lowered.step)
    elements = {}  # for each entry of a matrix, where it lies in the tensor that it is a view of
    for number in small_matrices(lowered.step, trains_one_row=trains and not lowered.any_batch):
        view, size = views[number], math.prod(views[number].shape)
        places = view._replace(dtype=torch.int64).of(torch.arange(size, device="cpu"))
        elements[number] = np.array(places.tolist())
        views[number] = View("vector", view.number, (size,), view.dtype)
    if not elements:
        return lowered

    def entries(number: int, places: np.ndarray) -> Node:
        return select(ir.leaf("vector", views.index(views[number]), views[number].shape[0], dtype), places)

    return lowered._replace(step=multiply_out(lowered.step, elements, entries), views=tuple(views))


def with_views_folded(lowered: Lowered, trace: Trace) -> Lowered:
    """A vector that the prologue makes as a view of a small tensor becomes columns of that tensor."""
    nodes, prologue = lowered.step.nodes(), [op for op in trace.ops if not op.on_rows]
    # Tables, calls and what PyTorch precomputes use views in ways of their own.
    if not is_narrow(lowered.step) or any(
        x.op in ("take", "call") or isinstance(x.attr, Node) for x in nodes
    ):
        return lowered
    if any(changes_first_argument(op.func) or "out" in op.kwargs for op in prologue):
        return lowered
    views, parts, new = list(lowered.views), _parts(prologue), dict[Node, Node]()
    numbers = {lowered.views[x.attr]: x.attr for x in nodes if x.op == "vector"}
    for x in nodes:
        if x.op != "vector" or (view := lowered.views[x.attr]).number not in parts:
            continue
        whole, places = parts[view.number]
        if view == View("vector", view.number, (places.numel(),), whole.dtype):
            flat = View("vector", whole.number, (whole.shape.numel(),), whole.dtype)
            number = numbers.setdefault(flat, x.attr)
            views[x.attr] = flat if number == x.attr else flat._replace(shape=tuple(whole.shape))  # or unread
            vector = ir.leaf("vector", number, flat.shape[0], x.dtype)
            new[x] = select(vector, np.array(places.flatten().tolist()))
    if not new:
        return lowered
    step = lowered.step.rewrite(lambda x, done: new.get(x) or _rebuilt(x, [done[arg] for arg in x.args]))
    return lowered._replace(step=ir.verify(step, "with_views_folded"), views=tuple(views))


def _rebuilt(x: Node, args: list[Node]) -> Node:
    return ir.gather(args[0], x.attr) if x.op == "gather" else ir.rebuild(x, args)


def _parts(prologue: list[Op]) -> dict[int, tuple[Ref, Tensor]]:
    """By its number, each view of a small tensor: that tensor, and the indices of the view's elements."""
    parts: dict[int, tuple[Ref, Tensor]] = {}
    for op in prologue:
        packet = getattr(op.func, "overloadpacket", None)
        if packet not in VIEWS or packet is torch.ops.aten._reshape_alias or not op.tracks_gradient:
            continue
        source = op.refs()[0]
        small = 0 < source.shape.numel() <= _MOST_ELEMENTS and source.dtype.is_floating_point
        if small and source.number >= 0 and not source.sparse:
            own = torch.arange(source.shape.numel(), device="cpu").view(source.shape)
            whole, places = parts.get(source.number, (source, own))
            found = op.call(lambda ref, places=places: places.contiguous())  # type: ignore[misc]
            for ref, part in zip(op.results, each(Tensor, found), strict=True):
                parts[ref.number] = whole, part
    return parts
