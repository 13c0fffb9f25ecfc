"""The plain loop, which defines what every other backend must compute."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compiler.randomness import one_step
from .layout import Layout


def run(
    cell: Any,
    inputs: Any,
    state: Any,
    layout: Layout,
    lengths: np.ndarray | None,
    reverse: bool,
    operands: torch.dtype | None,
    masks: list[Tensor],
) -> tuple[Any, Any]:
    axis = 0 if layout.time_major else 1
    leaves, tree = optree.tree_flatten(inputs)
    leaves = [x.movedim(axis, 0) for x in leaves]
    steps = layout.steps
    if not steps:  # one step on zeros shows what the outputs would look like
        leaves = [x.new_zeros(1, *x.shape[1:]) for x in leaves]
        lengths = np.zeros(layout.batch, np.int64)
    live = None
    if lengths is not None:
        live = torch.from_numpy(np.arange(len(leaves[0]))[:, None] < lengths).to(layout.device)
        # Finished rows compute on a real input, so that nothing in the padding can reach a gradient.
        leaves = [choose(live, x, x[0, lengths.argmax()].detach() if lengths.any() else 0) for x in leaves]

    outputs = []
    with _RoundedProducts(operands) if operands else nullcontext():
        for t, x in list(enumerate(zip(*(x.unbind() for x in leaves), strict=True)))[:: -1 if reverse else 1]:
            with one_step(masks):
                result = cell(tree.unflatten(x), state)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(
                    f"{type(cell).__name__}.forward must return the pair (output, state), "
                    f"but returned a {type(result).__name__}. If they are the same, return h, h."
                )
            output, new = result
            if live is not None:
                output = optree.tree_map(lambda y, now=live[t]: choose(now, y, 0), output)
                new = choose_state(live[t], new, state)
            outputs.append(output)
            state = new
    outputs = outputs[::-1] if reverse else outputs
    stacked = optree.tree_map(lambda *ys: torch.stack(ys, min(axis, ys[0].dim())), *outputs)
    return stacked if steps else optree.tree_map(lambda y: y.narrow(axis, 0, 0), stacked), state


def choose(mask: Tensor, marked: Tensor, others: Tensor | int) -> Tensor:
    others = marked.new_zeros(()) if isinstance(others, int) else others
    return torch.where(mask.view(*mask.shape, *[1] * (marked.dim() - mask.dim())), marked, others)


def choose_state(mask: Tensor, marked: Any, others: Any) -> Any:
    """Leaves are matched by position, so that a plain tuple may stand for a named one."""
    leaves, tree = optree.tree_flatten(marked)
    return tree.unflatten(
        [choose(mask, a, b) for a, b in zip(leaves, optree.tree_leaves(others), strict=True)]
    )


# For each product, the places of the arguments that are multiplied; None for all.
_OPERANDS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "einsum", "tensordot")),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
    **dict.fromkeys(("rnn_tanh_cell", "rnn_relu_cell", "lstm_cell"), (0, 1, 2, 3)),
    "linear": (0, 1),
}


class _RoundedProducts(TorchFunctionMode):
    """Autocast as cellfuse defines it: operands of products are rounded, and all else stays float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is torch.gru_cell:
            return self._gru(*args, **(kwargs or {}))
        if func is torch.lstm_cell:
            args = (args[0], (self._round(args[1][0]), args[1][1]), *args[2:])
        places = _OPERANDS.get(getattr(func, "__name__", ""), ())
        rounded = (self._round(a) if places is None or i in places else a for i, a in enumerate(args))
        return func(*rounded, **(kwargs or {}))

    def _gru(
        self, x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
    ) -> Tensor:
        """Written out, because the state is rounded where it is multiplied but not where it is kept."""
        (xr, xz, xn), (hr, hz, hn) = (
            torch.nn.functional.linear(self._round(t), self._round(w), b).chunk(3, 1)
            for t, w, b in ((x, w_ih, b_ih), (h, w_hh, b_hh))
        )
        return torch.lerp(torch.tanh(xn + torch.sigmoid(xr + hr) * hn), h, torch.sigmoid(xz + hz))

    def _round(self, t: Any) -> Any:
        if not isinstance(t, Tensor) or t.dtype != torch.float32:
            return t
        return t + (t.to(self.dtype) - t).detach()
