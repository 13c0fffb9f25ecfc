"""Complex inputs, states and outputs as real views of them, which is all that kernels take and give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .containers import contents, mutable_parts, refill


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
        if isinstance(packed := value.parts, PackedSequence):
            return packed._replace(data=convert(value._replace(parts=packed.data)))
        parts = value.parts.transpose(-1, -2) if isinstance(value, Planar) else value.parts
        return torch.view_as_complex(parts.contiguous())

    return optree.tree_map(convert, tree, is_leaf=_is_pair)


class Converted:
    """A converted `state`, in lists and dicts of its own. What is written to them can be passed back."""

    def __init__(self, original: Any, state: Any) -> None:
        self.state = state
        pairs = zip(mutable_parts(original), mutable_parts(state), strict=True)
        self._parts = [(theirs, mine, contents(mine)) for (_, theirs), (_, mine) in pairs]

    def back(self, convert: Callable[[Any], Any], new: Any) -> Any:
        """The next state converted, with the original containers in the place of those written to."""
        written = {
            id(mine): (theirs, mine)
            for theirs, mine, held in self._parts
            if list(map(id, held)) != list(map(id, contents(mine)))
        }

        def converted(tree: Any) -> Any:
            def leaf(t: Any) -> Any:
                return written[id(t)][0] if id(t) in written else convert(t)

            return optree.tree_map(leaf, tree, is_leaf=lambda t: id(t) in written or _is_pair(t))

        for theirs, mine in written.values():
            refill(theirs, converted(mine.copy()), [()])
        return converted(new)


class OnReals:
    """The cell that takes and gives such views."""

    def __init__(self, cell: Any) -> None:
        self.inner = cell

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        given = Converted(state, as_complex(state))
        output, new = self.inner(as_complex(x), given.state)
        return as_reals(output), given.back(lambda t: as_reals(t, planar=True), new)
