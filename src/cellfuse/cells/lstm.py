"""TensorFlow's LSTM cells. A kernel's gate order is i (input), j (candidate), f (forget), o (output)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import saveable
from .checks import Activation, check_activation, check_numbers, check_probabilities, check_sizes
from .layer import Layer
from .linear import Initializer, Linear, affine, weight


@saveable
class LSTMStateTuple(NamedTuple):
    """Memory first, output second: the reverse of `torch.nn.LSTM`'s order."""

    c: Any
    h: Any


class LSTMCell(Layer):
    """The LSTM with optional peepholes, clipping and projection. The other LSTM cells specialise it.

    i, j, f, o = [x, h] · kernel + bias
    c' = clip(σ(f + forget_bias + w_f·c)·c + σ(i + w_i·c)·activation(j))
    h' = clip(σ(o + w_o·c')·activation(c') · projection)
    """

    def __init__(
        self,
        input_size: int,
        num_units: int,
        *,
        use_peepholes: bool = False,
        cell_clip: float | None = None,
        initializer: Initializer | None = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Activation | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, num_units)
        check_numbers(forget_bias=forget_bias)
        for name, limit in {"cell_clip": cell_clip, "proj_clip": proj_clip}.items():
            if limit is not None and not limit >= 0:
                raise ValueError(f"{name} must be at least 0, or None for no clipping; got {limit}.")
        self.use_peepholes, self.cell_clip = use_peepholes, cell_clip
        self.num_proj, self.proj_clip = num_proj, proj_clip
        self.forget_bias, self.state_is_tuple = forget_bias, state_is_tuple
        self.activation = check_activation(activation)
        if num_proj is not None:
            check_sizes(num_proj=num_proj)
            self.output_size = num_proj
        sizes = LSTMStateTuple(num_units, self.output_size)
        self.state_size = sizes if state_is_tuple else sum(sizes)

        self.kernel = weight(input_size + self.output_size, 4 * num_units, initializer=initializer)
        self.bias: nn.Parameter | None = weight(4 * num_units, initializer=nn.init.zeros_)
        if use_peepholes:
            self.w_i_diag = weight(num_units, initializer=initializer)
            self.w_f_diag = weight(num_units, initializer=initializer)
            self.w_o_diag = weight(num_units, initializer=initializer)
        if num_proj is not None:
            self.projection = Linear(num_units, num_proj, bias=False, kernel_initializer=initializer)
        self.recurrent_rows = {"kernel": input_size}
        self.to(dtype=dtype)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:  # [B, I], ([B, H], [B, P])
        c, h = state if self.state_is_tuple else state.split([self.num_units, self.output_size], -1)
        i, j, f, o = self._gates(x, h)
        if self.forget_bias:
            f = f + self.forget_bias
        if self.use_peepholes:
            i, f = i + self.w_i_diag * c, f + self.w_f_diag * c
        c = self._memory(f.sigmoid() * c + i.sigmoid() * self._candidate(j))
        if self.use_peepholes:
            o = o + self.w_o_diag * c
        h = o.sigmoid() * self.activation(c)
        if self.num_proj is not None:
            h = _clip(self.projection(h), self.proj_clip)
        return h, LSTMStateTuple(c, h) if self.state_is_tuple else torch.cat([c, h], -1)

    def _gates(self, x: Tensor, h: Tensor) -> Sequence[Tensor]:
        return affine([x, h], self.kernel, self.bias).chunk(4, -1)

    def _candidate(self, j: Tensor) -> Tensor:
        return self.activation(j)

    def _memory(self, c: Tensor) -> Tensor:
        return _clip(c, self.cell_clip)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, forget_bias={self.forget_bias}"


def _clip(t: Tensor, limit: float | None) -> Tensor:
    return t if limit is None else t.clamp(-limit, limit)


class BasicLSTMCell(LSTMCell):
    """c' = σ(f + forget_bias)·c + σ(i)·activation(j);  h' = σ(o)·activation(c')"""

    def __init__(
        self,
        input_size: int,
        num_units: int,
        *,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Activation | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size,
            num_units,
            forget_bias=forget_bias,
            state_is_tuple=state_is_tuple,
            activation=activation,
            dtype=dtype,
        )


class LSTMBlockCell(LSTMCell):
    """An `LSTMCell` whose gradient passes straight through `cell_clip`; a limit of 0 or less is none."""

    def __init__(
        self,
        input_size: int,
        num_units: int,
        *,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size,
            num_units,
            forget_bias=forget_bias,
            cell_clip=cell_clip if cell_clip is not None and cell_clip > 0 else None,
            use_peepholes=use_peephole,
            dtype=dtype,
        )

    def _memory(self, c: Tensor) -> Tensor:
        return c if self.cell_clip is None else c + (_clip(c, self.cell_clip) - c).detach()


class LayerNormBasicLSTMCell(LSTMCell):
    """An LSTM without bias that normalises i, j, f, o and c', and can drop the candidate while training.

    The normalised c' is the one carried on. With `layer_norm=False` it has a bias instead.
    """

    def __init__(
        self,
        input_size: int,
        num_units: int,
        *,
        forget_bias: float = 1.0,
        activation: Activation | None = None,
        layer_norm: bool = True,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
        dropout_keep_prob: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, num_units, forget_bias=forget_bias, activation=activation)
        check_probabilities(dropout_keep_prob=dropout_keep_prob)
        self.layer_norm, self.dropout_keep_prob = layer_norm, dropout_keep_prob
        self.bias = None if layer_norm else weight(4 * num_units)
        if layer_norm:
            self.norms = nn.ModuleDict()
            for name in ("input", "transform", "forget", "output", "state"):
                self.norms[name] = norm = nn.LayerNorm(num_units, eps=1e-12)
                nn.init.constant_(norm.weight, norm_gain)
                nn.init.constant_(norm.bias, norm_shift)
        self.to(dtype=dtype)

    def _gates(self, x: Tensor, h: Tensor) -> Sequence[Tensor]:
        gates = super()._gates(x, h)
        if not self.layer_norm:
            return gates
        return [norm(gate) for norm, gate in zip(self.norms.values(), gates, strict=False)]

    def _candidate(self, j: Tensor) -> Tensor:
        j = self.activation(j)
        return F.dropout(j, 1 - self.dropout_keep_prob) if self.training and self.dropout_keep_prob < 1 else j

    def _memory(self, c: Tensor) -> Tensor:
        return self.norms["state"](c) if self.layer_norm else c
