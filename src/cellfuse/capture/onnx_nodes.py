"""One layer and direction of `torch.nn`'s LSTM, GRU or RNN as ONNX's own operator.

PyTorch's exporter writes the example's number of steps into the shapes after these, and unrolls an RNN.
"""

from typing import Any

import torch
from torch import Tensor

GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}  # where ONNX's gates lie in PyTorch
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "GRU": {"linear_before_reset": 1},
    "RNN_TANH": {"activations": ["Tanh"]},
    "RNN_RELU": {"activations": ["Relu"]},
}


def ordered(gates: Tensor, order: list[int]) -> Tensor:
    width = len(gates) // len(order)
    return torch.cat([gates.narrow(0, i * width, width) for i in order])


def onnx_layer(mode: str, step: Any, x: Tensor, state: tuple, reverse: bool) -> tuple[Tensor, tuple]:
    """x: [T, B, I]; state: each [B, H]."""
    op, (batch, width) = mode.partition("_")[0], state[0].shape
    of_input, of_state, *biases = (ordered(t, GATE_ORDERS[op])[None] for t in step.weights)
    y, *ends = torch.onnx.ops.symbolic_multi_out(
        op,
        [x, of_input, of_state, torch.cat(biases, 1) if biases else None, None, *(t[None] for t in state)],
        {"hidden_size": width, "direction": "reverse" if reverse else "forward", **_ATTRIBUTES.get(mode, {})},
        dtypes=[x.dtype] * (1 + len(state)),
        shapes=[[x.shape[0], 1, batch, width]] + [[1, batch, width]] * len(state),
    )
    return y.squeeze(1), tuple(t.squeeze(0) for t in ends)
