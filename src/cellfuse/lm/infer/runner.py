"""A network frozen for inference, and one stream of text read through it."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...drivers import dynamic_rnn
from ...freezing import freeze
from ...ops import PRECISIONS, Precision, keep_freed, matmul, prepare
from ...ops.logits import picked_logits
from ...ops.softmax_loss import token_log_probabilities
from ..config import Config
from ..model import Network
from ..storage import build_network
from .cache import Cache, History

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

_WINDOW = {"cpu": 1 << 11, "cuda": 1 << 15}

if hasattr(os, "register_at_fork"):
    # In a forked child, PyTorch would wait for ever for its parent's threads. DataLoader does the same.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Runner:
    """Runs a network in eval mode, on token ids that it takes from the host to its device.

    With a `reset_id`, that token is always fed to a zero state, as in training with context 'sentence'.
    `word_starts` marks the tokens that cannot continue a word, by default all. The features and the bias
    are divided by the softmax temperature.
    """

    def __init__(
        self,
        network: Network,
        reset_id: int | None = None,
        word_starts: list[bool] | None = None,
        precision: Precision = "float32",
    ) -> None:
        self.network, self.embed, self.zero_state = network, network.embed, network.zero_state
        self.cell, self.precision = freeze(network.cell, precision), precision
        self.temperature = network.config.softmax_temperature
        self.cache = Cache.of(network.config, network.output_weight.detach())
        if self.cache:  # whose temporaries would spend as long in page faults as in arithmetic
            keep_freed()
        self.weight, self.bias = (
            network.output_weight.detach(),
            network.output_bias.detach() / self.temperature,
        )
        self.prepared, self.device = prepare(self.weight.T, PRECISIONS[precision]), self.bias.device
        self.reset_id = reset_id
        self.window = _WINDOW[self.device.type]  # tokens in one call, which bounds the memory of activations
        self.word_starts = np.array(word_starts or [True] * len(self.bias))
        self.word_start_mask = self.tensor(self.word_starts).to(self.bias.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the weights travel: packed copies point at this process's machine code."""
        # As arrays, because multiprocessing would move tensors into shared memory, which containers limit.
        weights = {name: tensor.numpy(force=True) for name, tensor in self.network.state_dict().items()}
        options = self.reset_id, self.word_starts.tolist(), self.precision
        return _rebuild, (self.network.config, weights, self.device, *options)

    def tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    @torch.no_grad()
    def run(self, ids: Ids, state: Any, lengths: Ids | None = None) -> tuple[Tensor, Any]:
        """Tokens `[T, B]` to features `[T, B, H]` and the next state."""
        reset = None
        if self.reset_id is not None and (marks := ids == self.reset_id).any():
            reset = self.tensor(marks)
        steps = None if lengths is None else torch.from_numpy(lengths)
        features, state = dynamic_rnn(
            self.cell, self.embed(self.tensor(ids)), steps, state, time_major=True, reset=reset
        )
        return self._tempered(features), state

    @torch.no_grad()
    def run_packed(self, ids: Ids, counts: Ids, state: Any) -> tuple[Tensor, Any]:
        """Tokens `[N]`, so many at each step as in a `PackedSequence`, to features. No row is reset."""
        inputs = PackedSequence(self.embed(self.tensor(ids)), torch.from_numpy(counts))
        features, state = dynamic_rnn(self.cell, inputs, None, state)
        return self._tempered(features.data), state

    def _tempered(self, features: Tensor) -> Tensor:
        return features if self.temperature == 1 else features / self.temperature

    def logits(self, features: Tensor) -> Tensor:  # [B, H] -> [B, V]
        return matmul(features, self.prepared, self.bias)

    def picked_logits(self, features: Tensor, ids: Ids) -> Floats:  # [B, H], [B, K] -> [B, K]
        return picked_logits(features, self.prepared, self.bias, self.tensor(ids)).cpu().numpy()

    def _some_logits(self, features: Tensor, ids: Tensor) -> Tensor:  # [B, H], [U] -> [B, U]
        return matmul(features, self.weight[ids].T, self.bias[ids], operands=PRECISIONS[self.precision])

    def predict(self, features: Tensor, targets: Ids, details: bool) -> Floats:
        """`[1, N]`: each target's log-probability, in nats.

        With `details`, `[3, N]`: also its prediction's entropy, and the log-probability that a word starts.
        """
        subset = self.word_start_mask if details else None
        output_layer = features, self.weight, self.bias, self.tensor(targets)
        return token_log_probabilities(*output_layer, subset, self.prepared).cpu().numpy()

    def mix_cache(
        self,
        scores: Floats,
        features: Tensor,
        targets: Ids,
        history: History | None = None,
        restarts: NDArray[np.bool_] | None = None,
    ) -> History | None:
        """Mix the cache, if there is one, into what `predict` gave. Returns the history to go on from."""
        if self.cache is None or not len(targets):
            return history
        mixed, ids = self.tensor(scores), self.tensor(targets)
        history = self.cache.read(
            history, features, ids, mixed, restarts, self._some_logits, self.word_start_mask
        )
        scores[:] = mixed.cpu().numpy()
        return history


def _rebuild(config: Config, arrays: dict[str, Floats], device: torch.device, *options: Any) -> Runner:
    weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Runner(build_network(config, weights, Path("the pickled model")).eval().to(device), *options)


def empty_scores(count: int, details: bool) -> Floats:
    """Room for the result of `Runner.predict`."""
    return np.empty((3 if details else 1, count), np.float32)


class Stream:
    """Text read from a zero state at batch 1, a piece at a time. `first` is context only."""

    def __init__(self, runner: Runner, first: int) -> None:
        self.runner, self.last, self.state = runner, first, runner.zero_state(1)
        self.history: History | None = None
        self.nats_without_cache = 0.0

    def read(self, ids: NDArray[np.integer[Any]], details: bool = False) -> Floats:
        """`Runner.predict` for the next tokens."""
        scores, window = empty_scores(len(ids), details), self.runner.window
        for at in range(0, len(ids), window):
            tokens = np.concatenate([[self.last], ids[at : at + window]], dtype=np.int64)
            features, self.state = self.runner.run(tokens[:-1, None], self.state)
            found = self.runner.predict(features[:, 0], tokens[1:], details)
            self.nats_without_cache -= float(found[0].sum(dtype=np.float64))
            self.history = self.runner.mix_cache(found, features[:, 0], tokens[1:], self.history)
            scores[:, at : at + window], self.last = found, tokens[-1]
        return scores
