"""PyTorch's recurrent cells, and its recurrent layers on a few steps, in terms of the IR."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir import Node
from ..errors import NotCompilable
from .contractions import joined, linear
from .index_maps import IndexMap, RowOrder, Space, Value
from .pointwise import Rules, relu, sigmoid, tanh

_MOST_CELLS = 64  # steps times layers and directions. Each is written out, and so costs time to compile


class _Kind(NamedTuple):
    gates: int
    finish: Callable[..., tuple[Node, ...]]  # the next state from (chunks, from input, from state, *state)


def _lstm(chunks: Callable, from_input: Node, from_state: Node, h: Node, c: Node) -> tuple[Node, Node]:
    i, f, g, o = chunks(from_input + from_state)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def _gru(chunks: Callable, from_input: Node, from_state: Node, h: Node) -> tuple[Node]:
    (xr, xz, xn), (hr, hz, hn) = chunks(from_input), chunks(from_state)
    new = tanh(xn + sigmoid(xr + hr) * hn)
    return ((h - new) * sigmoid(xz + hz) + new,)


_LSTM, _GRU = _Kind(4, _lstm), _Kind(3, _gru)
_TANH, _RELU = _Kind(1, lambda _, x, s, h: (tanh(x + s),)), _Kind(1, lambda _, x, s, h: (relu(x + s),))


def _cell(
    kind: _Kind,
    space: Space,
    input: Value,
    hx: Any,
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> list[IndexMap]:
    state, size = [hx] if isinstance(hx, Value) else hx, w_hh.shape[0] // kind.gates
    # Slots or heads may be folded into the first axis.
    column = [t.map(lambda a: a[:, :1]) for t in (input, *state) if isinstance(t, IndexMap)]

    def order(width: int) -> RowOrder:
        return space.order(column, (input.shape[0], width))

    def chunks(x: Node) -> list[Node]:
        whole = gates.wrap(x)
        parts = zip(*(np.split(a, kind.gates, 1) for a in (whole.rows, whole.columns)), strict=True)
        return [units.node(IndexMap(rows, columns, x.dtype)) for rows, columns in parts]

    units, gates = order(size), order(w_hh.shape[0])
    x, *state = (order(t.shape[1]).wrap(order(t.shape[1]).node(t)) for t in (input, *state))
    from_input, from_state = linear(space, x, w_ih, b_ih), linear(space, state[0], w_hh, b_hh)
    nodes = [order(t.shape[1]).node(t) for t in state]
    return list(map(units.wrap, kind.finish(chunks, gates.node(from_input), gates.node(from_state), *nodes)))


def _layers(
    kind: _Kind,
    space: Space,
    input: Value,
    hx: Any,
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[IndexMap]:
    """The recorder has taken dropout out, through `layer_by_layer`."""
    axis, directions, state = int(batch_first), 1 + bidirectional, [hx] if isinstance(hx, Value) else hx
    steps, count = input.shape[axis], len(params) // (num_layers * directions)
    if steps * num_layers * directions > _MOST_CELLS:
        raise NotCompilable("a recurrent layer over many steps")
    given = [(input, axis), *((t, 0) for t in state)]
    rows = next(np.moveaxis(t.rows, time, 0)[0, :, :1] for t, time in given if isinstance(t, IndexMap))

    def unbind(t: Value, along: int) -> list[IndexMap]:
        order = RowOrder(space, np.broadcast_to(np.expand_dims(rows, along), t.shape))
        whole = order.wrap(order.node(t)).map(lambda a: np.moveaxis(a, along, 0))
        return [IndexMap(*part, t.dtype) for part in zip(whole.rows, whole.columns, strict=True)]

    xs, *firsts = (unbind(*pair) for pair in given)
    finals = []
    for layer in range(num_layers):
        outputs: list[list[IndexMap]] = [[] for _ in xs]
        for backward in range(directions):
            number = layer * directions + backward
            weights, state = params[number * count :][:count], [first[number] for first in firsts]
            for t in range(steps)[:: -1 if backward else 1]:
                state = _cell(kind, space, xs[t], state, *weights[: 4 if has_biases else 2])
                if count % 2:  # an LSTM's projection
                    state[0] = linear(space, state[0], weights[-1])
                outputs[t].append(state[0])
            finals.append(state)
        xs = [joined(np.concatenate, parts, 1) for parts in outputs]
    return [joined(np.stack, xs, axis), *(joined(np.stack, ts, 0) for ts in zip(*finals, strict=True))]


_LAYERS = {torch.lstm: _LSTM, torch.gru: _GRU, torch.rnn_tanh: _TANH, torch.rnn_relu: _RELU}
_CELLS = {
    torch.lstm_cell: _LSTM,
    torch.gru_cell: _GRU,
    torch.rnn_tanh_cell: _TANH,
    torch.rnn_relu_cell: _RELU,
}
# These are recorded whole, since their operators depend on the device.
RULES: Rules = {
    **{func: partial(_cell, kind) for func, kind in _CELLS.items()},
    **{func: partial(_layers, kind) for func, kind in _LAYERS.items()},
}


def drops_between_layers(func: Callable, args: tuple) -> bool:
    padded = func in _LAYERS and len(args) == 9 and isinstance(args[3], bool)  # the other form is packed
    return padded and bool(args[4] > 1 and args[5] and args[6])


def layer_by_layer(call: Callable[[Callable, tuple, dict], Any], func: Callable, args: tuple) -> tuple:
    """A stack with dropout as single layers with PyTorch's own draws between them, each through `call`."""
    x, hx, params, has_biases, layers, dropout, train, bidirectional, batch_first = args
    count, finals = len(params) // layers, []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x = F.dropout(x, dropout) if layer else x
        state = hx.chunk(layers)[layer] if isinstance(hx, Tensor) else [t.chunk(layers)[layer] for t in hx]
        weights = params[layer * count :][:count]
        x, *final = call(func, (x, state, weights, has_biases, 1, 0.0, train, bidirectional, False), {})
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))
