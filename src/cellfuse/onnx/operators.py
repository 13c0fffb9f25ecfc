"""The cells that ONNX's own LSTM, GRU and RNN operators compute, and their weights in ONNX's order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..capture.onnx_nodes import GATE_ORDERS, ordered
from ..cells.gru import CudnnCompatibleGRUCell, GRUCell
from ..cells.lstm import BasicLSTMCell, LSTMBlockCell, LSTMCell
from ..cells.rnn import BasicRNNCell

_ACTIVATIONS = {torch.tanh: "Tanh", F.tanh: "Tanh", torch.relu: "Relu", F.relu: "Relu"}


class Operator(NamedTuple):
    """ONNX's gate orders are i, o, f, candidate for the LSTM, and update, reset, candidate for the GRU."""

    op: str
    input_weight: Tensor  # [gates · H, I]
    state_weight: Tensor  # [gates · H, H]
    input_bias: Tensor  # [gates · H]
    state_bias: Tensor
    attributes: dict[str, Any]
    peepholes: Tensor | None = None  # [3 · H]: i, o, f

    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """The operands W, R and B, whose first axis is the direction."""
        bias = torch.cat([self.input_bias, self.state_bias])
        return self.input_weight[None], self.state_weight[None], bias[None]


def operator_for(cell: nn.Module) -> Operator | None:
    """By exact class, since a subclass may have other equations."""
    convert = _CONVERTERS.get(type(cell))
    return convert(cell) if convert else None


def _from_kernel(
    op: str, cell: Any, kernel: Tensor, bias: Tensor, order: list[int], **attributes: Any
) -> Operator:
    of_input, of_state = ordered(kernel.T, order).tensor_split([cell.input_size], 1)
    return Operator(op, of_input, of_state, ordered(bias, order), torch.zeros_like(bias), attributes)


def _lstm(cell: Any) -> Operator | None:
    # ONNX's `clip` bounds the gates, not the memory.
    if cell.cell_clip is not None or cell.num_proj or _ACTIVATIONS.get(cell.activation) != "Tanh":
        return None
    i, j, f, o = cell.bias.chunk(4)
    plain = _from_kernel("LSTM", cell, cell.kernel, torch.cat([i, j, f + cell.forget_bias, o]), [0, 3, 2, 1])
    if cell.use_peepholes:
        return plain._replace(peepholes=torch.cat([cell.w_i_diag, cell.w_o_diag, cell.w_f_diag]))
    return plain


def _gru(cell: Any) -> Operator | None:
    if _ACTIVATIONS.get(cell.activation) != "Tanh":
        return None
    kernel = torch.cat([cell.gates.kernel, cell.candidate.kernel], 1)
    return _from_kernel("GRU", cell, kernel, torch.cat([cell.gates.bias, cell.candidate.bias]), [1, 0, 2])


def _cudnn_gru(cell: Any) -> Operator:
    of_input, of_state = cell.candidate["input_projection"], cell.candidate["hidden_projection"]
    kernel = torch.cat([cell.gates.kernel, torch.cat([of_input.kernel, of_state.kernel])], 1)
    bias = torch.cat([cell.gates.bias, of_input.bias])
    operator = _from_kernel("GRU", cell, kernel, bias, [1, 0, 2], linear_before_reset=1)
    return operator._replace(state_bias=F.pad(of_state.bias, (2 * cell.num_units, 0)))


def _rnn(cell: Any) -> Operator | None:
    activation = _ACTIVATIONS.get(cell.activation)
    if activation is None:
        return None
    return _from_kernel("RNN", cell, cell.kernel, cell.bias, [0], activations=[activation])


def _from_torch(op: str, cell: Any, **attributes: Any) -> Operator:
    biases = [cell.bias_ih, cell.bias_hh] if cell.bias else [torch.zeros(len(cell.weight_ih))] * 2
    w, r, b_w, b_r = (ordered(t, GATE_ORDERS[op]) for t in (cell.weight_ih, cell.weight_hh, *biases))
    return Operator(op, w, r, b_w, b_r, attributes)


_CONVERTERS: dict[type, Callable[[Any], Operator | None]] = {
    LSTMCell: _lstm,
    BasicLSTMCell: _lstm,
    LSTMBlockCell: _lstm,
    GRUCell: _gru,
    CudnnCompatibleGRUCell: _cudnn_gru,
    BasicRNNCell: _rnn,
    nn.LSTMCell: lambda cell: _from_torch("LSTM", cell),
    nn.GRUCell: lambda cell: _from_torch("GRU", cell, linear_before_reset=1),
    nn.RNNCell: lambda cell: _from_torch("RNN", cell, activations=[cell.nonlinearity.title()]),
}
