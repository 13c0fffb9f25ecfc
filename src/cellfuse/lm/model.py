"""The network: an embedding, stacked cells and an output layer."""

import importlib
import os
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import cellfuse as cf

from ..cells.base import as_cell
from ..drivers import Backend
from ..ops import draw
from .config import LSTM_CELLS, Config
from .recency import Recency
from .start_token import StackWithStart

_BACKENDS: dict[str, Backend] = {"auto": "auto", "basic": "reference", "block": "compiled"}
_RANDOM_FUNCTIONS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial"),
    *("normal", "normal_", "uniform_", "bernoulli", "bernoulli_", "random_", "exponential_", "log_normal_"),
}


class Network(nn.Module):
    """Maps tokens `[T, B]` to features `[T, B, H]`; logits are `features @ output_weight.T + output_bias`.

    The weights hold no values until `initialize` or `load_state_dict`.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.vocab_size is None:
            raise ValueError("A network needs config.vocab_size. Set it to the vocabulary's length.")
        self.config, self.vocab_size = config, config.vocab_size
        self.rnn_mode = "auto"  # how this process runs it, which is no property of the model
        width = config.embedding_width
        self.embedding = nn.Parameter(torch.empty(self.vocab_size, width)) if width else None  # [V, I]
        cells, size = [], width or self.vocab_size
        for _ in range(config.num_layers):
            cells.append(cell := _make_cell(config, size))
            size = _output_size(cell, size)
        if config.recency and not (config.tie_embeddings and config.num_layers == 1):
            raise ValueError("recency needs one layer and tied embeddings. Set those, or leave it out.")
        stack = cf.MultiRNNCell if config.line_ends else StackWithStart
        self.cell = stack([Recency(cells[0], size)] if config.recency else cells)
        if config.tie_embeddings and size != width:
            raise ValueError(
                f"Tied embeddings need an embedding as wide as the last cell's output, {size}; "
                f"it is {width}. Set embedding_size to {size}."
            )
        self.softmax_w = None if config.tie_embeddings else nn.Parameter(torch.empty(self.vocab_size, size))
        self.softmax_b = nn.Parameter(torch.empty(self.vocab_size))

    @property
    def output_weight(self) -> Tensor:  # [V, H]
        weight = self.embedding if self.softmax_w is None else self.softmax_w
        assert weight is not None
        return weight

    @property
    def output_bias(self) -> Tensor:  # [V]
        return self.softmax_b

    def initialize(self, counts: Tensor | None = None) -> "Network":
        """Draw the initial weights. Cells' biases and gains, and users' cells, keep theirs.

        `counts`, of each token in the training text, serve the `init` 'unigram'.
        """
        weights = list(self.parameters(recurse=False))
        if self.config.init == "tutorial" and not self.config.imports_code:
            weights += [
                p for name, p in self.cell.named_parameters() if p.dim() > 1 or name.endswith("_diag")
            ]
        for weight in weights:
            nn.init.uniform_(weight, -self.config.init_scale, self.config.init_scale)
        if self.config.init == "unigram" and counts is not None:
            self.softmax_b.detach().copy_(((counts + 1) / (counts + 1).sum()).log())
        return self

    def zero_state(self, batch_size: int) -> Any:
        return self.cell.zero_state(batch_size)

    def embed(self, ids: Tensor) -> Tensor:  # [...] -> [..., I]
        if self.embedding is None:
            return F.one_hot(ids, self.vocab_size).to(self.softmax_b.dtype)
        return F.embedding(ids, self.embedding)

    def forward(
        self, ids: Tensor, state: Any = None, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        return self.recur(self.embed(ids), state, lengths, reset)

    def recur(
        self, x: Tensor, state: Any = None, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """All that follows the look-up, which training does itself to keep the gradient per looked-up row."""
        keep = self.config.keep_prob if self.training else 1.0
        cell = self.cell
        if keep < 1:
            noise = draw("rand", x.shape[:-1].numel(), x.shape[-1], x.dtype, x.device)
            x = x * noise.lt_(keep).div_(keep).view_as(x)  # many times as fast as F.dropout on a CPU
        if self.rnn_mode == "cudnn" and lengths is None and reset is None:
            return self._recur_in_torch(x, self.zero_state(x.shape[1]) if state is None else state, keep)
        if self.training and min(keep, self.config.state_keep_prob) < 1:
            # Wrapped here and not for good, so that the weights' names do not depend on dropout.
            cell = cf.MultiRNNCell([self._with_dropout(layer) for layer in cell.cells])
        backend = _BACKENDS.get(self.rnn_mode, "auto")
        return cf.dynamic_rnn(cell, x, lengths, state, time_major=True, reset=reset, backend=backend)

    def _with_dropout(self, layer: nn.Module) -> nn.Module:
        if (keep := self.config.state_keep_prob) < 1:
            layer = cf.DropoutWrapper(
                layer,
                state_keep_prob=keep,
                variational_recurrent=True,
                dropout_state_filter_visitor=_fed_back,
            )
        return cf.DropoutWrapper(layer, output_keep_prob=self.config.keep_prob)

    def _recur_in_torch(self, x: Tensor, state: Any, keep: float) -> tuple[Tensor, Any]:
        """PyTorch's LSTM kernel on the same weights, with its second bias held at zero."""
        states = []
        for layer, (c, h) in zip(self.cell.cells, state, strict=True):
            kernel, bias = layer.parameters()
            i, j, f, o = kernel.T.chunk(4)
            weights = torch.cat([i, f, j, o]).split([x.shape[-1], h.shape[-1]], 1)
            i, j, f, o = bias.chunk(4)
            parts = [*weights, torch.cat([i, f + self.config.forget_bias, j, o]), torch.zeros_like(bias)]
            # cuDNN wants its weights side by side in one buffer.
            flat = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
            parts = [run.view(part.shape) for run, part in zip(flat, parts, strict=True)]
            with torch.autocast("cpu", enabled=False):  # the CPU's kernel has narrow types on few processors
                x, h, c = torch.lstm(x, (h[None], c[None]), parts, True, 1, 0.0, self.training, False, False)
            x = F.dropout(x.to(kernel.dtype), 1 - keep)
            states.append(cf.LSTMStateTuple(c[0].to(kernel.dtype), h[0].to(kernel.dtype)))
        return x, tuple(states)


def _fed_back(state: Any) -> Any:
    """An LSTM's h, also inside a `RecencyState`, and neither its memory nor the trace."""
    return isinstance(state, Tensor) or [name in ("h", "cell") for name in state._fields]


def empty_network(config: Config) -> Network:
    """A network to load weights into, built without a draw from the generator that other threads share.

    With built-in cells it is on the meta device, and takes no memory. A user's cell is built for real, since
    it may keep tensors outside its `state_dict`.
    """
    try:
        with _PrivateGenerator() if config.imports_code else torch.device("meta"):
            return Network(config)
    except (RuntimeError, OverflowError) as error:
        raise ValueError(f"The config describes a model that cannot be built: {error}") from error


class _PrivateGenerator(TorchFunctionMode):
    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        draws = "generator" in kwargs or getattr(func, "__name__", None) in _RANDOM_FUNCTIONS
        if draws and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


def can_tie(config: Config) -> bool:
    """Whether the cells' output is as wide as the embedding."""
    width = config.embedding_width
    return width > 0 and _output_size(_make_cell(config, width), width) == width


def _make_cell(config: Config, input_size: int) -> Any:
    arguments = dict(config.cell_args)
    if config.cell in LSTM_CELLS:
        arguments.setdefault("forget_bias", config.forget_bias)
    try:
        if config.imports_code:
            return as_cell(import_cell(config.cell)(input_size, config.hidden_size, **arguments))
        if arguments.get("activation") is not None:
            arguments["activation"] = _activation(arguments["activation"])
        return getattr(cf, config.cell)(input_size, config.hidden_size, **arguments)
    except TypeError as error:
        raise ValueError(
            f"Cannot build {config.cell}(input_size, num_units, **{config.cell_args}): {error}"
        ) from error


def _activation(name: Any) -> Any:
    known = {"tanh": torch.tanh, "relu": torch.relu, "sigmoid": torch.sigmoid}
    if name not in known:
        raise ValueError(f"The cell's activation must be one of {', '.join(known)}; got {name!r}.")
    return known[name]


def import_cell(path: str) -> Any:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    sys.path.append(os.getcwd())  # an installed command, unlike `python`, does not look here
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"Cannot import the cell {path}: {error}. Name it as module:Class, with the module in the "
            "current folder or on PYTHONPATH."
        ) from error
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(os.getcwd()))


def _output_size(cell: Any, input_size: int) -> int:
    if hasattr(cell, "output_size"):
        return int(cell.output_size)
    try:
        with torch.no_grad():
            output, _ = cell.eval()(torch.zeros(3, input_size), cell.zero_state(3))
        return int(output.shape[-1])
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{type(cell).__name__} does not run as a cell ({error}). A cell derives from cellfuse.RNNCell, "
            "sets state_size, and has a forward(x, state) that takes one step and returns (output, state)."
        ) from error
    finally:
        cell.train()
