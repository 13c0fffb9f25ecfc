"""The contract between cells and drivers."""

from itertools import chain
from typing import Any

import optree
import torch
from torch import Tensor, nn


class RNNCell(nn.Module):
    """One step of a recurrence: `forward(x, state)` returns `(output, next_state)`.

    Set `state_size` to a width, a `torch.Size`, or a nested (named) tuple of them.
    """

    state_size: Any

    def zero_state(self, batch_size: int, dtype: torch.dtype | None = None) -> Any:
        """Zeros shaped like `state_size`, on the parameters' device and, by default, of their dtype."""
        if not hasattr(self, "state_size"):
            raise AttributeError(
                f"{type(self).__name__} has no state_size. Set self.state_size in __init__, "
                "override zero_state, or pass initial_state."
            )
        tensors = chain(self.parameters(), self.buffers())
        like = next((t for t in tensors if t.is_floating_point()), torch.empty(0))

        def zeros(size: Any) -> Tensor:
            shape = size if isinstance(size, torch.Size) else (size,)
            return like.new_zeros(batch_size, *shape, dtype=dtype)

        return optree.tree_map(zeros, self.state_size, is_leaf=lambda size: isinstance(size, torch.Size))


class TorchCell(RNNCell):
    """`torch.nn.LSTMCell`, `GRUCell` or `RNNCell` as a cell. An LSTM's state stays `(h, c)`."""

    def __init__(self, cell: nn.RNNCellBase) -> None:
        super().__init__()
        self.cell = cell
        self.output_size = units = cell.hidden_size
        self.state_size = (units, units) if isinstance(cell, nn.LSTMCell) else units

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = self.cell(x, state)
        return (state if isinstance(state, Tensor) else state[0]), state


def as_cell(cell: Any) -> Any:
    """Adapt `torch.nn`'s cells, which return the state alone; any other cell is returned as it is."""
    return TorchCell(cell) if isinstance(cell, nn.RNNCellBase) else cell
