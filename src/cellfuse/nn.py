"""`torch.nn.LSTM`, `GRU` and `RNN` on the compiled path. Only `forward` differs from theirs."""

from abc import ABCMeta
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils._expanded_weights import ExpandedWeight
from torch.nn.utils.rnn import PackedSequence

from .capture.modes import is_exporting, is_narrowed, outside_graphs
from .capture.onnx_nodes import onnx_layer
from .cells.wrappers import step_stack
from .drivers import Backend, dynamic_rnn
from .frontend.errors import NotCompilable
from .scripting import OneState, Scriptable, TwoStates

__all__ = ["GRU", "LSTM", "RNN"]

_STEPS: dict[str, Any] = {
    "LSTM": torch.lstm_cell,
    "GRU": torch.gru_cell,
    "RNN_TANH": torch.rnn_tanh_cell,
    "RNN_RELU": torch.rnn_relu_cell,
}
_BRIEF_ROWS = 3  # of a single step, which do not repay packing the weights
_HALVES = (torch.float16, torch.bfloat16)
State = tuple[Tensor, ...]


class _Step:
    """One layer in one direction, on borrowed weights. The state is (h,) or (h, c)."""

    def __init__(self, mode: str, weights: Sequence[Any]) -> None:
        self.step, self.weights = _STEPS[mode], weights

    def __call__(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        step, weights = self.step, self.weights
        state = step(x, state, *weights) if len(state) == 2 else (step(x, state[0], *weights),)
        return state[0], state


class _ProjectedStep(_Step):
    """torch.lstm_cell has no projection."""

    def __call__(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        (h, c), (w_ih, w_hh, *biases, w_hr) = state, self.weights
        i, f, g, o = (F.linear(x, w_ih, *biases[:1]) + F.linear(h, w_hh, *biases[1:])).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = F.linear(o.sigmoid() * c.tanh(), w_hr)
        return h, (h, c)


class _ExpandedStep(_Step):
    """Expanded weights, for per-sample gradients, take PyTorch's kernels for sequences but not for cells."""

    def __init__(self, mode: str, weights: Sequence[Any]) -> None:
        self.step, self.weights = getattr(torch, mode.lower()), weights

    def __call__(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        start, bias = [part[None] for part in state], len(self.weights) > 3
        options = (list(self.weights), bias, 1, 0.0, True, False, False)  # one layer, in one direction
        y, *ends = self.step(x[None], start if len(start) == 2 else start[0], *options)
        return y[0], tuple(part[0] for part in ends)


class _Stack:
    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps = steps

    def __call__(self, x: Tensor, states: tuple) -> tuple[Tensor, tuple]:
        return step_stack(self.steps, x, states)


def _single_step(cell: Any, x: Tensor, state: Any, reverse: bool) -> tuple[Tensor, Any]:
    """PyTorch's kernel for one step takes half the time of that for a sequence of one."""
    y, state = cell(x[0], state)
    return y[None], state


@torch.fx.wrap
def _forward(layer: "DropIn", input: Any, hx: Any, reset: Any = None) -> tuple[Any, Any]:
    """No method, so that `torch.fx` records it as one node and no name in a subclass can hide it."""
    if torch.compiler.is_compiling() and is_narrowed(layer):
        return outside_graphs(_forward)(layer, input, hx, reset)
    layer._update_flat_weights()
    lstm, packed = layer.mode == "LSTM", isinstance(input, PackedSequence)
    x, batch_sizes = (input.data, input.batch_sizes) if packed else (input, None)
    state = () if hx is None else tuple(hx) if lstm else (hx,)
    if torch._C._are_functorch_transforms_active() and not packed and x.dim() in (2, 3):
        state = _mapped_like(x, state, layer)
        hx = state if lstm else state[0]
    brief, exports = False, is_exporting() and not packed and _has_free_steps(layer, x)
    if reset is None and not exports:
        if not _suits(layer, x, state, 3 if packed else x.dim()):
            return super(DropIn, layer).forward(input, hx)
        brief = not packed and _is_brief(layer, x)
    elif packed:
        raise ValueError("a PackedSequence takes no reset. Pass a padded batch.")
    elif reset is not None and (reset := torch.as_tensor(reset, device=x.device)).shape != x.shape[:-1]:
        raise ValueError(
            f"reset must have the input's shape without its last axis, {list(x.shape[:-1])}, "
            f"not {list(reset.shape)}. Reshape it, or check batch_first."
        )

    unbatched, batch_axis = x.dim() == 2 and not packed, 0 if layer.batch_first else 1
    if unbatched:
        x, state = x.unsqueeze(batch_axis), tuple(part.unsqueeze(1) for part in state)
    if x.dtype in _HALVES and torch.is_autocast_enabled(x.device.type):
        x = x.to(layer._flat_weights[0].dtype)
    if hx is None:
        state = tuple(layer._checked_state(x, batch_sizes, []))
    else:
        layer.check_forward_args(x, state if lstm else state[0], batch_sizes)  # type: ignore[arg-type]

    if layer.batch_first and not packed:
        x = x.transpose(0, 1)
    if reset is not None:
        reset = reset[:, None] if unbatched else reset.T if layer.batch_first else reset
    backend = "reference" if _is_expanded(layer) else layer.backend
    run: Callable = _single_step if brief else partial(_drive, backend, reset)
    if as_nodes := exports and reset is None and not layer.proj_size and torch.onnx.is_in_onnx_export():
        run = partial(onnx_layer, layer.mode)
    try:
        y, state = _layers(layer, run, input._replace(data=x) if packed else x, state, apart=as_nodes)
    except NotCompilable:
        if layer.backend != "auto":
            raise
        return super(DropIn, layer).forward(input, hx)
    if unbatched:
        y, state = y.squeeze(1), tuple(part.squeeze(1) for part in state)
    elif layer.batch_first and not packed:
        y = y.transpose(0, 1)
    return y, state if lstm else state[0]


def _mapped_like(x: Tensor, state: State, layer: "DropIn") -> State:
    """PyTorch's cells add the input's gates to the state's in place, so `vmap` has to map both."""
    if state:
        return tuple(part + x.new_zeros((), dtype=part.dtype) for part in state)
    zeros = layer._checked_state(x if x.dim() == 3 else x.unsqueeze(0 if layer.batch_first else 1), None, [])
    return tuple(part if x.dim() == 3 else part.squeeze(1) for part in zeros)


def _suits(layer: "DropIn", x: Tensor, state: State, axes: int) -> bool:
    """Otherwise torch.nn's own forward runs: for its errors, cuDNN, half-precision weights and export."""
    weight = layer._flat_weights[0]
    return (
        not (torch.jit.is_tracing() or is_exporting())
        and type(weight) in (nn.Parameter, Tensor)
        and not _is_expanded(layer)
        and weight.dtype in (torch.float32, torch.float64)
        and (x.is_cpu or (x.is_cuda and layer.backend != "auto"))
        and x.device == weight.device
        and (x.dtype == weight.dtype or (x.dtype in _HALVES and torch.is_autocast_enabled(x.device.type)))
        and axes in (2, 3)
        and x.numel() > 0
        and len(state) in (0, 2 if layer.mode == "LSTM" else 1)
        and all(part.dim() == axes and part.dtype == weight.dtype for part in state)
    )


def _is_expanded(layer: "DropIn") -> bool:
    return ExpandedWeight in map(type, layer._flat_weights)


def _steps(layer: "DropIn", x: Tensor) -> int:
    return x.shape[1 if layer.batch_first and x.dim() == 3 else 0]


def _has_free_steps(layer: "DropIn", x: Tensor) -> bool:
    """PyTorch's own operator would fix their number."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return x.dim() in (2, 3) and not has_static_value(_steps(layer, x))


def _is_brief(layer: "DropIn", x: Tensor) -> bool:
    """Whether the call is one step, for which PyTorch's own cell is sooner done."""
    return (
        _steps(layer, x) == 1
        and x.numel() <= _BRIEF_ROWS * layer.input_size
        and layer.backend == "auto"
        and "_frozen_twins" not in vars(layer)
        and not torch.is_autocast_enabled("cpu")
    )


def _layers(layer: "DropIn", run: Callable, x: Any, state: State, apart: bool) -> tuple[Any, State]:
    """x: [T, B, I] or packed; state: each [layers × directions, B, H]."""
    packed, weights = isinstance(x, PackedSequence), layer._flat_weights
    step = _ExpandedStep if _is_expanded(layer) else _ProjectedStep if layer.proj_size else _Step
    count = (4 if layer.bias else 2) + bool(layer.proj_size)  # weights in each layer and direction
    steps = [step(layer.mode, weights[at : at + count]) for at in range(0, len(weights), count)]
    twins = None if torch.compiler.is_compiling() else vars(layer).get("_frozen_twins")
    starts = list(zip(*[part.unbind() for part in state], strict=True))
    drops = layer.training and layer.dropout
    if layer.num_layers > 1 and not (layer.bidirectional or drops or apart):
        stack = _Stack(steps)
        x, ends = run(twins.of(stack, -1) if twins else stack, x, tuple(starts), False)
    else:
        ends = []
        for depth in range(layer.num_layers):
            outputs = []
            for reverse in (False, True) if layer.bidirectional else (False,):
                at = len(ends)
                y, end = run(twins.of(steps[at], at) if twins else steps[at], x, starts[at], reverse)
                outputs.append(y.data if packed else y)
                ends.append(end)
            y = torch.cat(outputs, -1) if layer.bidirectional else outputs[0]
            if drops and depth < layer.num_layers - 1:
                y = F.dropout(y, layer.dropout)
            x = x._replace(data=y) if packed else y
    return x, tuple(map(torch.stack, zip(*ends, strict=True)))


def _drive(backend: Backend, reset: Any, cell: Any, x: Any, state: Any, reverse: bool) -> tuple[Any, Any]:
    if reset is None:  # PyTorch's own kernel is a better fallback than the plain loop
        backend = "compiled" if backend == "auto" else backend
    elif reverse:  # this direction enters an episode at its last step
        reset = F.pad(reset, (0, 0, 0, 1))[1:]
    return dynamic_rnn(cell, x, None, state, time_major=True, reverse=reverse, reset=reset, backend=backend)


class _SameKey(ABCMeta):
    """A drop-in's class equals the one that it replaces, and its subclasses equal only themselves.

    `quantize_dynamic`, Opacus and others look a layer's exact class up in a table, and skip what they miss.
    It derives from `ABCMeta` only so that subclasses can be abstract, and must not use that one's caches.
    """

    __instancecheck__ = type.__instancecheck__  # type: ignore[assignment]
    __subclasscheck__ = type.__subclasscheck__  # type: ignore[assignment]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is vars(cls).get("replaces", cls)

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("replaces", cls))


class DropIn(Scriptable, metaclass=_SameKey):
    backend: Backend = "auto"  # as in dynamic_rnn; set it on an instance or a class
    __jit_ignored_attributes__ = ("backend", "replaces", "_original")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.forward is not DropIn.forward:  # or TorchScript would compile the overloads in its place
            cls.__overloads__ = {}  # type: ignore[attr-defined]

    def forward(self, input: Any, hx: Any = None, *, reset: Tensor | None = None) -> tuple[Any, Any]:
        """`reset` is boolean and shaped like `input` without its last axis. It marks where episodes begin.

        A marked row restarts from zeros before that step. No episode sees another, in either direction.
        """
        return _forward(self, input, hx, reset)


class LSTM(DropIn, TwoStates, nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM`, with the same arguments, parameters and results."""

    replaces = nn.LSTM


class GRU(DropIn, OneState, nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU`, with the same arguments, parameters and results."""

    replaces = nn.GRU


class RNN(DropIn, OneState, nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN`, with the same arguments, parameters and results."""

    replaces = nn.RNN
