"""Fill a cell from TensorFlow's variables."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..cells.base import TorchCell
from ..cells.gru import CudnnCompatibleGRUCell, GRUCell
from ..cells.lstm import LSTMCell
from ..cells.rnn import BasicRNNCell
from ..cells.wrappers import MultiRNNCell, Wrapper
from .names import Layer, Stack, find_cells, model_variables, read_stack
from .shapes import NORMS, Shapes, misfits, parameter_name, value_in

_Layers = dict[tuple[int, ...], nn.Module]


def load_cell(cell: nn.Module, variables: Mapping[str, Any], scope: str = "") -> None:
    """Copy `{TensorFlow name: array}` into `cell`: all of its parameters or, with a ValueError, none.

    `scope` is the prefix before the cell's own name, such as "rnn" or "bidirectional_rnn/fw". It may be
    shorter, or left out, where only one cell fits. Optimiser slots and variables outside the cell are
    ignored. `forget_bias`, activations and clipping are not in the variables: build the cell with them.
    """
    if not isinstance(variables, Mapping):
        raise TypeError(f"variables must map names to arrays; got {variables!r:.80}. Use read_checkpoint.")
    variables = {name: v.numpy(force=True) if isinstance(v, Tensor) else v for name, v in variables.items()}
    layers: _Layers = {}
    for position, layer in _layers(cell):
        if layer not in layers.values():  # a cell that stands in a stack twice is saved once
            layers[position] = layer
    names = model_variables(variables)
    stacks = {root: _aligned(read_stack(names, root), layers) for root in _roots(names, scope.strip("/"))}
    problems = {root: list(_problems(layers, stack, variables, root)) for root, stack in stacks.items()}
    fitting = [root for root in stacks if not problems[root]]
    if len(fitting) > 1:
        raise ValueError(f"Several cells fit: {', '.join(fitting)}. Pass one of these as scope.")
    if not fitting:
        root = min(problems, key=lambda root: len(problems[root]))
        raise ValueError(
            f"The variables under '{root}' do not fit this {type(cell).__name__}, so nothing was loaded:\n  "
            + "\n  ".join(problems[root])
        )
    values = [
        (layers[position].get_parameter(parameter_name(name)), value_in(saved, name, variables))
        for position, saved in stacks[fitting[0]].items()
        for name in saved.variables
    ]
    if odd := {str(value.dtype) for _, value in values if value.dtype.kind not in "fiu"}:
        raise ValueError(f"Weights must be real numbers, so nothing was loaded; got {', '.join(odd)}.")
    with torch.no_grad():
        for parameter, value in values:
            parameter.copy_(torch.tensor(value))


def _layers(cell: Any, position: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], nn.Module]]:
    if isinstance(cell, Wrapper):
        yield from _layers(cell.cell, position)
    elif isinstance(cell, MultiRNNCell):
        for index, inner in enumerate(cell.cells):
            yield from _layers(inner, (*position, index))
    elif isinstance(cell, TorchCell | nn.RNNCellBase | nn.RNNBase):
        raise TypeError(
            "torch.nn's cells order their gates differently from TensorFlow's. Load into the cellfuse cell "
            "that has the TensorFlow cell's name."
        )
    else:
        yield position, cell


def _shapes(cell: nn.Module) -> Shapes:
    norms = [f"{norm}/{kind}" for norm in NORMS for kind in ("gamma", "beta")]
    renamed = {parameter_name(name): name for name in norms}
    return {renamed.get(name, name.replace(".", "/")): tuple(p.shape) for name, p in cell.named_parameters()}


def _roots(names: list[str], scope: str) -> list[str]:
    """Where the cell may be: right below `scope`, else deeper, else under a name of the user's choice."""
    prefix = scope + "/" if scope else ""
    known = find_cells(names)
    below = [root for root in known if (root + "/").startswith(prefix)]
    if below:
        return [root for root in below if "/" not in root[len(prefix) :]] or below
    inside = [name[len(prefix) :] for name in names if name.startswith(prefix)]
    if not inside:
        raise ValueError(
            f"No variable's name starts with '{prefix}', so nothing was loaded. "
            f"Cells found: {', '.join(known) or 'none'}."
        )
    return [*sorted({prefix + name.partition("/")[0] for name in inside if "/" in name}), scope]


def _aligned(stack: Stack, layers: _Layers) -> Stack:
    """A stack of one equals its cell; cuDNN saves even a single layer as a stack."""
    return dict(zip(layers, stack.values(), strict=True)) if len(stack) == len(layers) == 1 else stack


def _problems(layers: _Layers, stack: Stack, variables: Mapping[str, Any], root: str) -> Iterator[str]:
    for position in sorted(layers.keys() | stack.keys()):
        layer = stack.get(position) or Layer("/".join([root, *(f"cell_{index}" for index in position)]))
        cell, saved = layers.get(position), layer.cell_class
        yield from misfits(layer, {} if cell is None else _shapes(cell), variables)
        for family in (LSTMCell, GRUCell, CudnnCompatibleGRUCell, BasicRNNCell):
            if saved and isinstance(cell, family) and not saved.endswith(family.__name__):
                yield f"wrong cell: {layer.scope} is a {saved}, not a {type(cell).__name__}"
        if layer.from_cudnn and isinstance(cell, LSTMCell) and cell.forget_bias:
            yield f"wrong cell: {layer.scope} is cuDNN's, which adds no forget bias; pass forget_bias=0.0"
