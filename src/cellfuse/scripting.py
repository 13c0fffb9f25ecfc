"""What TorchScript compiles in place of a drop-in's `forward`: a call of PyTorch's own kernel.

TorchScript cannot call `super().forward`, and a module that offers a substitute through
`__prepare_scriptable__` is replaced by it in the user's own model. Only scripted modules run this code.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Pair = tuple[Tensor, Tensor]


class Scriptable(nn.RNNBase):
    """A state is `[h]` or `[h, c]`, or empty for zeros."""

    __overloads__ = {"forward": ["_on_padded", "_on_packed"]}  # noqa: RUF012
    _flat_weights: list[Tensor]  # type: ignore[assignment]

    def _script_padded(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        unbatched, batch_axis = x.dim() == 2, 0 if self.batch_first else 1
        if unbatched:
            x, state = x.unsqueeze(batch_axis), [part.unsqueeze(1) for part in state]
        state = self._checked_state(x, None, state)
        weights, bias, layers = self._flat_weights, self.bias, self.num_layers
        options = (weights, bias, layers, self.dropout, self.training, self.bidirectional, self.batch_first)
        if self.mode == "LSTM":
            y, h, c = torch.lstm(x, state, *options)
            state = [h, c]
        else:
            if self.mode == "GRU":
                y, h = torch.gru(x, state[0], *options)
            elif self.mode == "RNN_TANH":
                y, h = torch.rnn_tanh(x, state[0], *options)
            else:
                y, h = torch.rnn_relu(x, state[0], *options)
            state = [h]
        return (y.squeeze(batch_axis), [part.squeeze(1) for part in state]) if unbatched else (y, state)

    def _script_packed(self, x: PackedSequence, state: list[Tensor]) -> tuple[PackedSequence, list[Tensor]]:
        data, sizes, order, ranks = x
        state = self._checked_state(data, sizes, state)
        if order is not None:
            state = [part.index_select(1, order) for part in state]
        weights, bias, layers = self._flat_weights, self.bias, self.num_layers
        options = (weights, bias, layers, self.dropout, self.training, self.bidirectional)
        if self.mode == "LSTM":
            y, h, c = torch.lstm(data, sizes, state, *options)
            state = [h, c]
        else:
            if self.mode == "GRU":
                y, h = torch.gru(data, sizes, state[0], *options)
            elif self.mode == "RNN_TANH":
                y, h = torch.rnn_tanh(data, sizes, state[0], *options)
            else:
                y, h = torch.rnn_relu(data, sizes, state[0], *options)
            state = [h]
        if ranks is not None:
            state = [part.index_select(1, ranks) for part in state]
        return PackedSequence(y, sizes, order, ranks), state

    def _checked_state(self, x: Tensor, sizes: Tensor | None, state: list[Tensor]) -> list[Tensor]:
        self.check_input(x, sizes)
        layers, batch, width = self.get_expected_hidden_size(x, sizes)
        widths = [width, self.hidden_size] if self.mode == "LSTM" else [width]
        for i, part in enumerate(state):
            self.check_hidden_size(part, (layers, batch, widths[i]))
        return state if len(state) else [x.new_zeros(layers, batch, n) for n in widths]


class OneState(Scriptable):
    @torch.jit.export
    def _on_padded(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y, end = self._script_padded(input, [] if hx is None else [hx])
        return y, end[0]

    @torch.jit.export
    def _on_packed(self, input: PackedSequence, hx: Tensor | None = None) -> tuple[PackedSequence, Tensor]:
        y, end = self._script_packed(input, [] if hx is None else [hx])
        return y, end[0]


class TwoStates(Scriptable):
    @torch.jit.export
    def _on_padded(self, input: Tensor, hx: Pair | None = None) -> tuple[Tensor, Pair]:
        y, end = self._script_padded(input, [] if hx is None else [hx[0], hx[1]])
        return y, (end[0], end[1])

    @torch.jit.export
    def _on_packed(self, input: PackedSequence, hx: Pair | None = None) -> tuple[PackedSequence, Pair]:
        y, end = self._script_packed(input, [] if hx is None else [hx[0], hx[1]])
        return y, (end[0], end[1])
