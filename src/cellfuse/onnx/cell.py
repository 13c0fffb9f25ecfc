"""Any cell as the ONNX counterpart of `dynamic_rnn`."""

import os
import re
from typing import Any

import optree
import torch
from torch import Tensor, nn

from ..cells.base import as_cell
from ..drivers import dynamic_rnn
from .graph import Graph
from .recurrence import Recurrence
from .writing import TOLERANCE, Case, as_exported, check_target, write


@torch.no_grad()
def export_onnx(
    cell: nn.Module,
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    time_major: bool = False,
    reverse: bool = False,
    int8: bool = False,
    overwrite: bool = False,
    tolerance: float = TOLERANCE,
) -> float:
    """Write `dynamic_rnn(cell, ...)` in eval mode and float32, for any batch size and length.

    `inputs` is an example, as `dynamic_rnn` takes it. The graph maps `inputs`, `sequence_length` and `state`
    to `outputs` and `next_state`; parts of a tuple carry their place, as in `state_0_c`. It is first compared
    with the cell in ONNX Runtime, and the difference is returned.
    """
    path = check_target(path, overwrite)
    if not isinstance(cell, nn.Module) or not hasattr(as_cell(cell), "zero_state"):
        raise TypeError(
            f"Expected a cell, such as cellfuse.GRUCell or torch.nn.LSTMCell; got {type(cell).__name__}."
        )
    if not all(
        isinstance(t, Tensor) and t.dim() >= 2 and t.numel() for t in optree.tree_leaves(inputs) or [None]
    ):
        raise ValueError("inputs must be an example of shape [batch, time, ...], or a tuple of such tensors.")
    exported: Any = as_cell(as_exported(cell))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        cases = [_case(exported, inputs, lengths, time_major, reverse) for lengths in ([6, 0, 1, 7, 4], [1])]
        step = optree.tree_map(lambda t: _varied(t, 3), inputs)
        model = _graph(exported, step, time_major, reverse).finish({})
    return write(model, path, cases, int8, tolerance)


def _graph(cell: Any, step: Any, time_major: bool, reverse: bool) -> Graph:
    g, zero = Graph(), cell.zero_state(3)
    axes = ["time", "batch"] if time_major else ["batch", "time"]

    def swapped(value: str, like: Tensor) -> str:
        return value if time_major else g("Transpose", value, perm=[1, 0, *range(2, like.dim() + 1)])

    def sequence_in(place: Any, t: Tensor) -> str:
        return swapped(g.input(_named("inputs", place), t.dtype, [*axes, *t.shape[1:]]), t)

    def sequence_out(place: Any, t: Tensor, value: str) -> None:
        g.output(_named("outputs", place), swapped(value, t), t.dtype, [*axes, *t.shape[1:]])

    def state_in(place: Any, t: Tensor) -> str:
        return g.input(_named("state", place), t.dtype, ["batch", *t.shape[1:]])

    def state_out(place: Any, t: Tensor, value: str) -> None:
        g.output(_named("next_state", place), value, t.dtype, ["batch", *t.shape[1:]])

    x = optree.tree_map_with_accessor(sequence_in, step)
    lengths = g.input("sequence_length", torch.int64, ["batch"])
    state = optree.tree_map_with_accessor(state_in, zero)
    steps = g("Gather", g("Shape", optree.tree_leaves(x)[0]), 0)
    y, state = Recurrence(g, lengths, steps, reverse).run(cell, x, state, step)
    optree.tree_map_with_accessor_(sequence_out, cell(step, zero)[0], y)
    optree.tree_map_with_accessor_(state_out, zero, state)
    return g


def _named(stem: str, place: optree.PyTreeAccessor) -> str:
    return "_".join(re.findall(r"\w+", place.codify(stem)))


def _varied(example: Tensor, *shape: int) -> Tensor:
    """New steps in the example's domain: its own, drawn at random and scaled. Zeros tell nothing."""
    steps = example.detach().cpu().flatten(0, 1)
    drawn = steps[torch.randint(len(steps), shape)]
    if not drawn.is_floating_point():
        return drawn
    return drawn.float() * torch.rand(drawn.shape) if steps.any() else torch.randn(drawn.shape)


def _case(cell: Any, example: Any, lengths: list[int], time_major: bool, reverse: bool) -> Case:
    shape = (max(lengths), len(lengths)) if time_major else (len(lengths), max(lengths))
    before, x = (optree.tree_map(lambda t: _varied(t, *shape), example) for _ in range(2))
    options: dict[str, Any] = {"time_major": time_major, "reverse": reverse, "backend": "reference"}
    state = dynamic_rnn(cell, before, **options)[1]  # not zeros, which would hide the recurrent weights
    given: Any = (x, torch.tensor(lengths), state)
    results: Any = dynamic_rnn(cell, *given, **options)
    return Case(optree.tree_leaves(given), optree.tree_leaves(results))
