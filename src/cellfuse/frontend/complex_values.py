"""Complex inputs, states and outputs as real views of them, which is all that kernels take and give."""

from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor


class Interleaved(NamedTuple):
    """`[..., 2]`"""

    parts: Tensor


class Planar(NamedTuple):
    """`[..., 2, width]`, so that a loop finds the real parts side by side."""

    parts: Tensor


def as_reals(tree: Any, planar: bool = False) -> Any:
    def convert(t: Any) -> Any:
        if not isinstance(t, Tensor) or not t.is_complex():
            return t
        parts = torch.view_as_real(t.resolve_conj())
        return Planar(parts.transpose(-1, -2)) if planar and t.dim() > 1 else Interleaved(parts)

    return optree.tree_map(convert, tree)


def _is_pair(value: Any) -> bool:
    return isinstance(value, Interleaved | Planar)


def as_complex(tree: Any) -> Any:
    def convert(value: Any) -> Any:
        if not _is_pair(value):
            return value
        parts = value.parts.transpose(-1, -2) if isinstance(value, Planar) else value.parts
        return torch.view_as_complex(parts.contiguous())

    return optree.tree_map(convert, tree, is_leaf=_is_pair)


class OnReals:
    """The cell that takes and gives such views."""

    def __init__(self, cell: Any) -> None:
        self.inner = cell

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        output, state = self.inner(as_complex(x), as_complex(state))
        return as_reals(output), as_reals(state, planar=True)
