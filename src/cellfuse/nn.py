"""`torch.nn.LSTM`, `GRU` and `RNN` on the compiled path. Only `forward` differs from theirs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .cells.base import RNNCell
from .cells.lstm import LSTMCell
from .drivers import Backend, dynamic_rnn

__all__ = ["GRU", "LSTM", "RNN"]

_STEPS: dict[str, Any] = {
    "LSTM": torch.lstm_cell,
    "GRU": torch.gru_cell,
    "RNN_TANH": torch.rnn_tanh_cell,
    "RNN_RELU": torch.rnn_relu_cell,
}


class _Step(RNNCell):
    """One layer in one direction, on borrowed weights. The state is (h,) or (h, c)."""

    def __init__(self, mode: str, weights: Sequence[Any]) -> None:
        super().__init__()
        self.step, self.weights = _STEPS[mode], weights

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        step, weights = self.step, self.weights
        state = step(x, state, *weights) if len(state) == 2 else (step(x, state[0], *weights),)
        return state[0], state


class _ProjectedStep(LSTMCell):
    """torch.lstm_cell has no projection, so this runs LSTMCell's equations on torch's layout."""

    use_peepholes, state_is_tuple, forget_bias = False, True, 0.0
    cell_clip = num_proj = None
    activation = staticmethod(torch.tanh)

    def __init__(self, mode: str, weights: Sequence[Any]) -> None:
        RNNCell.__init__(self)
        self.weights = weights

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        h, (c, _) = super().forward(x, state[::-1])
        h = F.linear(h, self.weights[-1])
        return h, (h, c)

    def _gates(self, x: Tensor, h: Tensor) -> Sequence[Tensor]:
        w_ih, w_hh, *biases, _ = self.weights
        i, f, j, o = (F.linear(x, w_ih, *biases[:1]) + F.linear(h, w_hh, *biases[1:])).chunk(4, -1)
        return i, j, f, o


class _Compiled(nn.RNNBase):
    backend: Backend = "auto"  # as in dynamic_rnn; set it on an instance or a class

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        self._update_flat_weights()
        lstm, packed = self.mode == "LSTM", isinstance(input, PackedSequence)
        x, batch_sizes = (input.data, input.batch_sizes) if packed else (input, None)
        state = () if hx is None else tuple(hx) if lstm else (hx,)
        if not self._suits(x, state, 3 if packed else x.dim()):
            return super().forward(input, hx)

        unbatched, batch_axis = x.dim() == 2 and not packed, 0 if self.batch_first else 1
        if unbatched:
            x, state = x.unsqueeze(batch_axis), tuple(part.unsqueeze(1) for part in state)
        if hx is None:
            self.check_input(x, batch_sizes)
            layers, batch, width = self.get_expected_hidden_size(x, batch_sizes)
            like: Any = self._flat_weights[0]
            widths = (width, self.hidden_size) if lstm else (width,)
            state = tuple(like.new_zeros(layers, batch, n) for n in widths)
        else:
            self.check_forward_args(x, state if lstm else state[0], batch_sizes)  # type: ignore[arg-type]

        if self.batch_first and not packed:
            x = x.transpose(0, 1)
        y, state = self._layers(input if packed else x, state)
        if unbatched:
            y, state = y.squeeze(1), tuple(part.squeeze(1) for part in state)
        elif self.batch_first and not packed:
            y = y.transpose(0, 1)
        return y, state if lstm else state[0]

    def _suits(self, x: Tensor, state: tuple[Tensor, ...], axes: int) -> bool:
        """Otherwise torch.nn's own forward runs: for its errors, cuDNN, half-precision weights and export."""
        weight: Any = self._flat_weights[0]
        return (
            weight.dtype in (torch.float32, torch.float64)
            and (x.is_cpu or (x.is_cuda and self.backend != "auto"))
            and x.device == weight.device
            and axes in (2, 3)
            and x.numel() > 0
            and len(state) in (0, 2 if self.mode == "LSTM" else 1)
            and all(part.dim() == axes and part.dtype == weight.dtype for part in state)
            and not (torch.jit.is_tracing() or torch.compiler.is_exporting())
        )

    def _layers(self, x: Any, state: tuple[Tensor, ...]) -> tuple[Any, tuple[Tensor, ...]]:
        """x: [T, B, I] or packed; state: each [layers × directions, B, H]."""
        packed = isinstance(x, PackedSequence)
        step = _ProjectedStep if self.proj_size else _Step
        weights = iter(self._flat_weights)
        count = (4 if self.bias else 2) + bool(self.proj_size)  # weights in each layer and direction
        starts = zip(*(part.unbind() for part in state), strict=True)
        ends = []
        for layer in range(self.num_layers):
            outputs = []
            for reverse in (False, True) if self.bidirectional else (False,):
                cell = step(self.mode, [next(weights) for _ in range(count)])
                y, end = dynamic_rnn(
                    cell, x, None, next(starts), time_major=True, reverse=reverse, backend=self.backend
                )
                outputs.append(y.data if packed else y)
                ends.append(end)
            y = torch.cat(outputs, -1) if self.bidirectional else outputs[0].contiguous()
            if self.training and self.dropout and layer < self.num_layers - 1:
                y = F.dropout(y, self.dropout)
            x = x._replace(data=y) if packed else y
        return x, tuple(map(torch.stack, zip(*ends, strict=True)))

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot hold the compiler, so it gets torch.nn's class on the same weights."""
        twin = object.__new__(getattr(nn, self.mode.partition("_")[0]))
        vars(twin).update(vars(self))
        return twin


class LSTM(_Compiled, nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM`, with the same arguments, parameters and results."""


class GRU(_Compiled, nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU`, with the same arguments, parameters and results."""


class RNN(_Compiled, nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN`, with the same arguments, parameters and results."""
