"""The contract between cells and drivers."""

from typing import Any, TypeVar

import optree
import torch
from torch import Tensor, nn

Named = TypeVar("Named")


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
        like = first_weight(self, buffers=True)
        device, dtype = (None, dtype) if like is None else (like.device, dtype or like.dtype)
        if like is not None and like.is_meta:  # offloaded weights, which arrive only during a step
            device = None

        def zeros(size: Any) -> Tensor | None:
            shape = size if type(size) is torch.Size else (size,)
            return None if size is None else torch.zeros((batch_size, *shape), dtype=dtype, device=device)

        # Dynamo fails on optree where a dict holds only constants.
        trees: Any = torch.utils._pytree if torch.compiler.is_dynamo_compiling() else optree
        return trees.tree_map(zeros, self.state_size, is_leaf=lambda size: type(size) is torch.Size)


def first_weight(module: nn.Module, buffers: bool = False) -> Tensor | None:
    """The first floating parameter, or else buffer. `parameters()` takes ten times as long to find it."""
    for table in ("_parameters", "_buffers") if buffers else ("_parameters",):
        pending: list[nn.Module | None] = [module]
        for inner in pending:
            if inner is not None:
                for t in vars(inner)[table].values():
                    if t is not None and t.is_floating_point():
                        return t
                pending += [child for child in inner._modules.values() if child not in pending]
    return None


class TorchCell(RNNCell):
    """`torch.nn.LSTMCell`, `GRUCell` or `RNNCell` as a cell. An LSTM's state stays `(h, c)`."""

    def __init__(self, cell: nn.RNNCellBase) -> None:
        super().__init__()
        self.cell = cell
        self.output_size = units = cell.hidden_size
        self.state_size = (units, units) if isinstance(cell, nn.LSTMCell) else units

    def __call__(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Global hooks see only the user's own cell, unless this adapter has hooks too."""
        hooks = self._forward_pre_hooks, self._forward_hooks, self._backward_pre_hooks, self._backward_hooks
        return super().__call__(x, state) if any(hooks) else self.forward(x, state)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = self.cell(x, state)
        return (state if isinstance(state, Tensor) else state[0]), state


def as_cell(cell: Any) -> Any:
    """Adapt `torch.nn`'s cells, which return the state alone; any other cell is returned as it is."""
    return TorchCell(cell) if isinstance(cell, nn.RNNCellBase) else cell


def saveable(state: type[Named]) -> type[Named]:
    """Lets `torch.export` save and load a program that takes or returns this named tuple."""
    torch.utils._pytree._register_namedtuple(state, serialized_type_name=f"cellfuse.{state.__name__}")
    torch.serialization.add_safe_globals([state])
    return state
