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
_BRIEF_STEPS = 4
_BRIEF_TRAINING, _BRIEF_INFERENCE = 1 << 21, 1 << 24  # multiplications in a layer
State = tuple[Tensor, ...]


class _Step:
    """One layer in one direction, on borrowed weights. The state is (h,) or (h, c)."""

    def __init__(self, mode: str, weights: Sequence[Any]) -> None:
        self.step, self.weights = _STEPS[mode], weights

    def __call__(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        step, weights = self.step, self.weights
        state = step(x, state, *weights) if len(state) == 2 else (step(x, state[0], *weights),)
        return state[0], state


class _Stack:
    """Layers as one cell, which pays for one driver call. It is no module, as those are slow to make."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps = steps

    def __call__(self, x: Tensor, states: Sequence[State]) -> tuple[Tensor, list[State]]:
        ends = []
        for step, state in zip(self.steps, states, strict=True):
            x, end = step(x, state)
            ends.append(end)
        return x, ends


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


def _step_by_step(cell: Any, x: Tensor, state: Any, reverse: bool) -> tuple[Tensor, Any]:
    outputs, order = [], -1 if reverse else 1
    for step in x.unbind()[::order]:
        output, state = cell(step, state)
        outputs.append(output)
    return torch.stack(outputs[::order]), state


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

    def _suits(self, x: Tensor, state: State, axes: int) -> bool:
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

    def _layers(self, x: Any, state: State) -> tuple[Any, State]:
        """x: [T, B, I] or packed; state: each [layers × directions, B, H]."""
        packed, weights = isinstance(x, PackedSequence), self._flat_weights
        step = _ProjectedStep if self.proj_size else _Step
        count = (4 if self.bias else 2) + bool(self.proj_size)  # weights in each layer and direction
        steps = [step(self.mode, weights[at : at + count]) for at in range(0, len(weights), count)]
        starts = list(zip(*[part.unbind() for part in state], strict=True))
        run = _step_by_step if not packed and self._is_brief(x) else self._drive
        drops = self.training and self.dropout
        if self.num_layers > 1 and not (self.bidirectional or drops):
            x, ends = run(_Stack(steps), x, starts, False)
        else:
            ends = []
            for layer in range(self.num_layers):
                outputs = []
                for reverse in (False, True) if self.bidirectional else (False,):
                    y, end = run(steps[len(ends)], x, starts[len(ends)], reverse)
                    outputs.append(y.data if packed else y)
                    ends.append(end)
                y = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
                if drops and layer < self.num_layers - 1:
                    y = F.dropout(y, self.dropout)
                x = x._replace(data=y) if packed else y
        return x, tuple(map(torch.stack, zip(*ends, strict=True)))

    def _is_brief(self, x: Tensor) -> bool:
        """Whether the steps themselves take less time than a driver's set-up and packing the weights."""
        steps, batch, _ = x.shape
        weights: Any = self._flat_weights
        work = steps * batch * (weights[0].numel() + weights[1].numel())
        return (
            steps <= _BRIEF_STEPS
            and work <= (_BRIEF_TRAINING if torch.is_grad_enabled() else _BRIEF_INFERENCE)
            and self.backend == "auto"
            and not torch.is_autocast_enabled("cpu")
        )

    def _drive(self, cell: Any, x: Any, state: Any, reverse: bool) -> tuple[Any, Any]:
        return dynamic_rnn(cell, x, None, state, time_major=True, reverse=reverse, backend=self.backend)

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
