"""Dynamic evaluation (Krause et al., 2018): a copy of the network learns from the text that it has scored.

Krause et al. scale each step by gradients of the training text, which a model folder lacks. Here they are
scaled by those of the text so far, and by the sizes of the layers, so that one rate suits unlike models.
"""

from functools import partial

import numpy as np
import optree
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ...freezing import inference_copy
from ...ops import matmul, mean_squares
from ...ops.softmax_loss import backpropagate, token_log_probabilities
from ..model import Network
from .cache import History
from .runner import Floats, Ids, Runner, empty_scores

SEGMENT = 32  # tokens between updates
_CELL_RATE = 0.12  # over a matrix's side, so that a step moves the gates of a wide cell no further
_OUTPUT_RATE = 0.22  # in units of what moves a logit by 1
_VECTOR_RATE = 0.01
_SQUARES_DECAY = 0.999
_RETURN, _UPDATES_PER_RETURN = 0.08, 8  # the share of the way back to the stored weights
_matmul = partial(matmul, flush_denormals=True)  # as the odds of unlikely words often are


class AdaptingStream:
    """A `Stream` that learns. No token's score depends on later text, or on how the text is cut up."""

    def __init__(self, runner: Runner, first: int) -> None:
        if runner.precision != "float32":
            raise ValueError(
                f"Adapting needs float32 weights. Drop --adapt or --precision {runner.precision}."
            )
        with torch.inference_mode(False):
            self.network = inference_copy(runner.network)
            self.network.cell.requires_grad_()
            self.state = self.network.zero_state(1)  # before the segment under way
            self.optimizer = _RMSprop(self.network)
        self.reset_id, self.device, self.word_start_mask = (
            runner.reset_id,
            runner.device,
            runner.word_start_mask,
        )
        self.temperature, self.cache, self.nats_without_cache = runner.temperature, runner.cache, 0.0
        self.history: History | None = None  # before that segment too
        self.tokens = np.array([first], np.int64)  # that segment so far, after the token before it
        self.restarts = np.zeros(0, np.bool_)

    def read(self, ids: Ids, details: bool = False, restarts: NDArray[np.bool_] | None = None) -> Floats:
        """As `Stream.read`. A token marked in `restarts` follows a zero state fed the one before."""
        restarts = np.zeros(len(ids), np.bool_) if restarts is None else restarts
        scores, at = empty_scores(len(ids), details), 0
        with torch.inference_mode(False), torch.enable_grad():
            while at < len(ids):
                scored = len(self.restarts)
                new = slice(at, at + SEGMENT - scored)
                self.tokens = np.append(self.tokens, ids[new])
                self.restarts = np.append(self.restarts, restarts[new])
                scores[:, new] = self._score_segment(details, scored)[:, scored:].cpu().numpy()
                at = new.stop
        return scores

    def _score_segment(self, details: bool, scored: int) -> Tensor:
        """Score the segment from its start, and learn from it if it is complete."""
        network, tokens = self.network, torch.from_numpy(self.tokens).to(self.device)
        reset = torch.from_numpy(self.restarts | (self.tokens[:-1] == self.reset_id))[:, None]
        inputs = network.embed(tokens[:-1, None]).detach()
        features, state = network.recur(inputs, self.state, reset=reset if reset.any() else None)
        features, weight = features / self.temperature, network.output_weight
        bias = network.output_bias / self.temperature
        output_layer = features[:, 0], weight, bias, tokens[1:]
        complete, scores = len(inputs) == SEGMENT, inputs.new_empty(1, len(inputs))
        if details or not complete:
            scores = token_log_probabilities(*output_layer, self.word_start_mask if details else None)
        if complete:
            scores[0], d_logits = _cross_entropy(*output_layer)
        self.nats_without_cache -= scores[0, scored:].sum(dtype=torch.float64).item()
        if self.cache:
            logits, starts = lambda x, ids: F.linear(x, weight[ids], bias[ids]), self.word_start_mask
            history = self.cache.read(
                self.history, features[:, 0], tokens[1:], scores, self.restarts, logits, starts
            )
            self.history = history if complete else self.history
        if complete:
            if features.requires_grad:
                backpropagate(features, _matmul(d_logits, weight)[:, None])
            network.output_bias.grad = d_logits.sum(0)
            self.optimizer.update(features.detach()[:, 0], d_logits)
            self.state = optree.tree_map(Tensor.detach, state)
            self.tokens, self.restarts = self.tokens[-1:], self.restarts[:0]
        return scores


@torch.no_grad()
def _cross_entropy(features: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities `[T]`, and the loss's gradient in the logits `[T, V]`."""
    logits, targets = matmul(features, weight.T, bias), targets[:, None]
    found = torch.log_softmax(logits, 1, out=logits).gather(1, targets)
    return found[:, 0], logits.exp_().scatter_(1, targets, found.expm1())


class _RMSprop:
    """RMSprop with one mean square for each row of a weight, and a pull towards the stored weights."""

    def __init__(self, network: Network) -> None:
        self.stored = {weight: weight.detach().clone() for weight in network.parameters()}
        self.squares: dict[Tensor, Tensor] = {w: w.new_zeros(w.shape[:1] or 1) for w in self.stored}
        self.output_weight, self.updates = network.output_weight, 0

    @torch.no_grad()
    def update(self, features: Tensor, d_logits: Tensor) -> None:  # [T, H], [T, V]
        """Take a step along the weights' gradients, and clear them. `d_logits` is overwritten."""
        self.updates += 1
        for weight, stored in self.stored.items():
            if weight is self.output_weight:
                self._update_output(weight, features, d_logits)
            elif weight.grad is not None:
                gradient, weight.grad = weight.grad.reshape(len(self.squares[weight]), -1), None
                rate = _CELL_RATE / weight.numel() ** 0.5 if weight.dim() > 1 else _VECTOR_RATE
                sizes = self._sizes(weight, mean_squares(gradient))
                weight.view_as(gradient).addcmul_(gradient, sizes.reciprocal_()[:, None], value=-rate)
            else:
                continue
            if self.updates % _UPDATES_PER_RETURN == 0:
                weight.lerp_(stored, _RETURN)

    def _update_output(self, weight: Tensor, features: Tensor, d_logits: Tensor) -> None:
        """Its gradient `d_logits.T @ features` is never formed: `T` is far smaller than `H` or `V`."""
        gram = matmul(features, features.T).div_(features.shape[1])
        reach = features.shape[1] * gram.diagonal().mean().sqrt()
        sizes = self._sizes(weight, _matmul(gram, d_logits).mul_(d_logits).sum(0).clamp_(min=0))
        _matmul(d_logits.div_(sizes).T, features * (-_OUTPUT_RATE / (reach + 1e-6)), weight, out=weight)

    def _sizes(self, weight: Tensor, new: Tensor) -> Tensor:
        """What to divide each row of the gradient by, given their `new` mean squares."""
        squares = self.squares[weight].lerp_(new, max(1 - _SQUARES_DECAY, 1 / self.updates))
        # The floor keeps a row that has had no gradient to speak of from moving as far as the others.
        # It rises at once with a surprise, which after repetitive text would make a huge step.
        return squares.sqrt().add_(squares.mean().maximum(new.mean()).sqrt_().add_(1e-12))
