"""The sampled softmax's choice of words: those in the step's text, and a draw from all the others.

The draw is priority sampling (Duffield et al., 2007), which has a fixed size and tells how likely each word
was to be in it. Subtracting the log of that from its logit makes the word stand for those left out.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_FLATTENING = 0.75  # words are drawn by this power of their frequency
_TURN, _GOLDEN_STRIDE = 1 << 24, 10_368_889


class Candidates(NamedTuple):
    ids: Tensor  # [C], distinct
    chances: Tensor  # [C], of being a candidate
    places: Tensor  # [V], of each candidate in `ids`


class Sampler:
    """Picks `size` candidates for steps of `words` targets, given each word's count in the text."""

    def __init__(self, counts: Tensor, size: int, words: int, seed: int) -> None:
        frequency = (counts + 1) / (counts + 1).sum()
        self.weights, self.absence = frequency**_FLATTENING, (words * (-frequency).log1p()).exp()
        # Each word's random number turns by the golden ratio at every step. That spreads its draws evenly,
        # and gives all processes and devices the same ones.
        start = torch.randint(_TURN, counts.shape, generator=torch.Generator().manual_seed(seed))
        self.phases = start.to(counts.device)
        self.order = torch.arange(size, device=counts.device)
        self.places = torch.zeros_like(self.phases)

    def __call__(self, tokens: Tensor) -> Candidates:
        """`tokens` are always among the candidates, so there must be fewer than `size` distinct ones."""
        self.phases.add_(_GOLDEN_STRIDE).bitwise_and_(_TURN - 1)
        priorities = (self.weights / (self.phases + 1)).index_fill_(0, tokens, torch.inf)
        highest, ids = priorities.topk(len(self.order), sorted=False)
        drawn = (self.weights.index_select(0, ids) / (highest.min() * _TURN)).clamp_(max=1)
        absence = self.absence.index_select(0, ids)
        return Candidates(ids, 1 - absence + absence * drawn, self.places.index_copy_(0, ids, self.order))


def estimate_full(log_p: Tensor, chances: Tensor) -> Tensor:
    """From targets' log-probabilities among the candidates to an estimate of those among all words.

    A target was certain to be a candidate, so it stands for no other word.
    """
    return log_p + chances.log() - torch.log1p(log_p.exp() * (chances - 1))
