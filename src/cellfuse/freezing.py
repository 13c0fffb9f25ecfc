"""Snapshots of cells for inference."""

from copy import deepcopy
from typing import Any

import torch

from .backends.compiled import Snapshots
from .cells.base import RNNCell, as_cell


class FrozenCell(RNNCell):
    """See `freeze`. It has no parameters, so nothing can change the weights behind their packed copies."""

    def __init__(self, cell: Any) -> None:
        super().__init__()
        with torch.inference_mode(False):
            vars(self)["cell"] = deepcopy(as_cell(cell)).eval().requires_grad_(False)
        self.cell.zero_grad()
        self.kept = Snapshots({}, {})
        for name in ("input_size", "output_size", "state_size"):
            if hasattr(self.cell, name):
                setattr(self, name, getattr(self.cell, name))

    cell: Any

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        return self.cell(x, state)

    def zero_state(self, batch_size: int, dtype: torch.dtype | None = None) -> Any:
        return self.cell.zero_state(batch_size) if dtype is None else self.cell.zero_state(batch_size, dtype)

    def __getstate__(self) -> dict:
        return {**vars(self), "kept": Snapshots({}, {})}


def freeze(cell: Any) -> FrozenCell:
    """A copy of `cell` in eval mode that drivers run with no set-up: it is traced and packed only once.

    Later changes to `cell` do not reach the copy. Move or cast the cell before freezing it.
    """
    return cell if isinstance(cell, FrozenCell) else FrozenCell(cell)
