"""Check what a driver was given, before any native code sees it."""

from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from .cells.base import first_weight
from .frontend.plain_loop import batch_axis_of
from .runtime.layout import Layout


def check_backend(backend: str) -> None:
    if backend not in ("auto", "compiled", "reference"):
        raise ValueError(f'backend must be "auto", "compiled" or "reference", not {backend!r}.')


def not_a_cell(cell: Any) -> TypeError:
    given = f"the class {cell.__name__}" if isinstance(cell, type) else f"a {type(cell).__name__}"
    return TypeError(
        f"cell must be an object that computes one step, such as cf.GRUCell(32, 64), but is {given}. "
        "Stack cells with cf.MultiRNNCell; for torch.nn.LSTM, GRU and RNN use cellfuse.nn."
    )


def no_zero_state(cell: Any) -> TypeError:
    return TypeError(
        f"{type(cell).__name__} has no zero_state to start from. "
        "Derive it from cf.RNNCell and set state_size, or pass initial_state."
    )


def zero_state(cell: Any, batch: int, dtype: torch.dtype | None, inputs: Any, widen: bool = True) -> Any:
    """Without one, the first step gets None, which many cells take for a fresh start."""
    if not hasattr(cell, "zero_state"):
        return None
    state = cell.zero_state(batch) if dtype is None else cell.zero_state(batch, dtype)
    if (weight := parameter_of(cell)) is not None and not weight.is_meta:
        return state
    x = optree.tree_leaves(inputs)[0]

    def like_inputs(s: Any) -> Any:
        """A cell whose weights are absent or offloaded cannot know where it will run, or how exactly."""
        if not isinstance(s, Tensor):
            return s
        widens = widen and weight is None and dtype is None and s.is_floating_point()
        return s.to(x.device, torch.promote_types(s.dtype, x.dtype) if widens else s.dtype)

    return optree.tree_map(like_inputs, state)


def layout_of(inputs: Any, time_major: bool) -> Layout:
    axes = "[time, batch, ...]" if time_major else "[batch, time, ...]"
    leaves = [inputs] if isinstance(inputs, Tensor) else optree.tree_leaves(inputs)
    for x in leaves or [inputs]:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"inputs must be tensors shaped {axes}, but hold a {type(x).__name__}. Use torch.as_tensor."
            )
        if x.dim() < 2:
            raise ValueError(
                f"inputs must be shaped {axes}, but have shape {list(x.shape)}. Add the missing axes."
            )
        if x is not leaves[0] and x.shape[:2] != leaves[0].shape[:2]:
            raise ValueError(
                f"all inputs must be shaped {axes} with the same first two sizes, "
                f"but have shapes {list(leaves[0].shape)} and {list(x.shape)}."
            )
    first, second = leaves[0].shape[:2]
    steps, batch = (first, second) if time_major else (second, first)
    return Layout(steps, batch, time_major, leaves[0].device)


def lengths_of(sequence_length: Any, layout: Layout) -> np.ndarray | None:
    """None if every sequence has the full length."""
    lengths = np.asarray(
        sequence_length.detach().cpu() if isinstance(sequence_length, Tensor) else sequence_length
    )
    if lengths.shape != (layout.batch,):
        raise ValueError(
            f"sequence_length needs one length for each of the batch's {layout.batch} rows, but has shape "
            f"{list(lengths.shape)}. If the inputs' axes are the other way round, change time_major."
        )
    if lengths.size and lengths.dtype.kind not in "iu":
        raise TypeError(f"sequence_length must hold integers, not {lengths.dtype}. Convert it with .long().")
    if (wrong := np.flatnonzero((lengths < 0) | (lengths > layout.steps))).size:
        raise ValueError(
            f"sequence_length must lie in 0..{layout.steps}, the number of steps in the inputs, but row "
            f"{wrong[0]} has length {lengths[wrong[0]]}. Clamp the lengths or pad the inputs."
        )
    return None if (lengths == layout.steps).all() else lengths.astype(np.int64)


def reset_of(reset: Any, layout: Layout) -> Tensor:
    mask = torch.as_tensor(reset, device=layout.device)
    if mask.dtype != torch.bool:
        raise TypeError(f"reset must be a boolean mask, not {mask.dtype}. Convert it with .bool().")
    if mask.shape != layout.axes:
        raise ValueError(
            f"reset must have the shape of the inputs' first two axes, {list(layout.axes)}, "
            f"not {list(mask.shape)}. Reshape it, or check time_major."
        )
    return mask


def check_state(leaves: list[Any], batch: int, by_row: bool) -> None:
    """Parts of a state may be shared by all rows, unless lengths or resets treat it `by_row`."""
    lacking = []
    for s in leaves:
        if not isinstance(s, Tensor):
            raise TypeError(
                f"the state must hold tensors, not a {type(s).__name__}. Start from cell.zero_state({batch})."
            )
        if batch_axis_of(s.shape, batch) is None:
            lacking.append(s)
    if lacking and len(lacking) == len(leaves):
        raise ValueError(
            f"the state has shape {list(lacking[0].shape)}, but the inputs have batch {batch}. "
            f"Start a new batch with cell.zero_state({batch}), or check time_major."
        )
    if lacking and by_row:
        raise ValueError(
            f"a part of the state has shape {list(lacking[0].shape)}, but lengths and resets need a row "
            f"for each of the batch's {batch} sequences in every part. Expand it."
        )


def check_state_fits(cell: Any, state: Any, batch: int) -> None:
    if hasattr(cell, "state_size") and hasattr(cell, "zero_state"):
        given, wanted = (
            [list(s.shape) for s in optree.tree_leaves(tree)] for tree in (state, cell.zero_state(batch))
        )
        if given != wanted:
            raise ValueError(
                f"the state holds tensors of shapes {given}, but {type(cell).__name__} needs {wanted}. "
                f"Start from cell.zero_state({batch})."
            )


def parameter_of(cell: Any) -> Tensor | None:
    return first_weight(cell) if isinstance(cell, nn.Module) else None


def blame(cell: Any, inputs: Any, state: Any, error: Exception) -> None:
    """After a step has failed: raise a clearer error if the arguments are the cause."""
    weight = parameter_of(cell)
    for name, tree in (("inputs", inputs), ("state", state)):
        for t in optree.tree_leaves(tree):
            alone = t is inputs and t.dim() > 2
            if weight is not None and t.device != weight.device:
                raise ValueError(
                    f"the cell is on {weight.device}, its {name} on {t.device}. Move one with .to()."
                ) from error
            suspect = "type" in str(error) and (t.is_floating_point() or alone)
            if weight is not None and t.dtype != weight.dtype and suspect:
                raise TypeError(
                    f"the cell's weights are {weight.dtype}, its {name} {t.dtype}. "
                    f"Convert the {name} with .to({weight.dtype}), or the cell likewise."
                ) from error
    first = cell
    while not hasattr(first, "input_size") and (hasattr(first, "cell") or hasattr(first, "cells")):
        first = first.cell if hasattr(first, "cell") else first.cells[0]
    width = getattr(first, "input_size", None)
    if isinstance(inputs, Tensor) and isinstance(width, int) and inputs.shape[2:] != (width,):
        raise ValueError(
            f"the inputs have shape {list(inputs.shape)}, but {type(first).__name__} has input_size {width} "
            f"and needs a batch axis, a time axis and a last axis of {width}. "
            "Reshape them, or change input_size."
        ) from error
