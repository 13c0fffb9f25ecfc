"""Fill a cell from TensorFlow's variables."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..cells.base import TorchCell
from ..cells.gru import CudnnCompatibleGRUCell, GRUCell
from ..cells.lstm import LSTMCell
from ..cells.rnn import BasicRNNCell
from ..cells.wrappers import MultiRNNCell, Wrapper
from .names import Layer, Stack, find_cells, model_variables, read_stack

_Layers = dict[tuple[int, ...], nn.Module]


def load_cell(cell: nn.Module, variables: Mapping[str, Any], scope: str = "") -> None:
    """Copy `{TensorFlow name: array}` into `cell`: all of its parameters or, with a ValueError, none.

    `scope` is the prefix before the cell's own name, such as "rnn" or "bidirectional_rnn/fw". It may be
    shorter, or left out, where only one cell fits. Optimiser slots and variables outside the cell are
    ignored. `forget_bias`, activations and clipping are not in the variables: build the cell with them.
    """
    with torch.no_grad():
        for parameter, array in list(match_parameters(cell, variables, scope)):
            parameter.copy_(torch.tensor(array))


def match_parameters(
    cell: nn.Module, variables: Mapping[str, Any], scope: str
) -> Iterator[tuple[nn.Parameter, np.ndarray]]:
    """Each parameter with its value, once everything is known to fit."""
    layers = dict(_layers(cell))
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
    for position, layer in stacks[fitting[0]].items():
        for name, parameter in _parameters(layers[position]).items():
            yield parameter, _value(layer.variables[name], variables)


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


def _parameters(cell: nn.Module) -> dict[str, nn.Parameter]:
    def renamed(name: str) -> str:
        norm = re.fullmatch(r"norms\.(\w+)\.(weight|bias)", name)
        return f"{norm[1]}/{'gamma' if norm[2] == 'weight' else 'beta'}" if norm else name.replace(".", "/")

    return {renamed(name): parameter for name, parameter in cell.named_parameters()}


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
        layer = stack.get(position, Layer(""))
        parameters = _parameters(layers[position]) if position in layers else {}
        own = [layer.name] if position and layer.name else []
        where = "/".join([root, *(f"cell_{index}" for index in position), *own])
        for name, parameter in parameters.items():
            if name not in layer.variables:
                yield f"missing: {where}/{name} {list(parameter.shape)}"
                continue
            value = _value(layer.variables[name], variables)
            if value.shape != parameter.shape or value.dtype.kind not in "fiu":
                yield (
                    f"wrong shape or type: {' + '.join(layer.variables[name])} is {value.dtype} "
                    f"{list(value.shape)}, and the cell needs {list(parameter.shape)}"
                )
        for name in sorted(layer.variables.keys() - parameters.keys()):
            yield f"left over: {', '.join(layer.variables[name])}"
        if position in layers:
            yield from _other_equations(layers[position], layer, where)


def _other_equations(cell: nn.Module, layer: Layer, where: str) -> Iterator[str]:
    saved = layer.cell_class
    for family in (LSTMCell, GRUCell, CudnnCompatibleGRUCell, BasicRNNCell):
        if saved and isinstance(cell, family) and not saved.endswith(family.__name__):
            yield f"wrong cell: {where} is a {saved}, not a {type(cell).__name__}"
    if layer.from_cudnn and getattr(cell, "forget_bias", 0):
        yield f"wrong cell: {where} comes from cuDNN, which adds no forget bias; pass forget_bias=0.0"


def _value(names: list[str], variables: Mapping[str, Any]) -> np.ndarray:
    blocks = [variables[name] for name in names]
    arrays = [block.numpy(force=True) if torch.is_tensor(block) else np.asarray(block) for block in blocks]
    return np.ascontiguousarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)
