"""The neural cache (Grave et al., 2017): a token is likelier if it lately followed a state like this one.

    log wᵢ = sharpness · cos(h, hᵢ) + fit · cos(h, eᵢ) − surprise · cos(hᵢ, eᵢ)
             + rise · log aᵢ − fade · aᵢ / size
    share = σ(bias + gain · log Σwᵢ)
    p(token) = (1 − share) · p_network(token) + share · Σ{wᵢ : token followed hᵢ} / Σwᵢ

eᵢ is the output embedding of the token that followed hᵢ, and aᵢ its age. So a token counts for more if it
fits here and was a surprise there. The share grows with the evidence, so an empty cache changes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ...ops import matmul
from ..config import CACHE_FIELDS, Config

_BLOCK = 128  # predictions at once
_LINE_BLOCK, _SHORT_LINE = 24, 200  # predictions in a block, for lines of up to so many tokens
_TINY = 1e-30


class History(NamedTuple):
    """What rows have read, the newest last. Shorter rows start with tokens of -1."""

    keys: Tensor  # [B, N, H + 1], from `Cache.keys`
    tokens: Tensor  # [B, N], each of which followed its key

    @classmethod
    def empty(cls, features: Tensor) -> "History":  # [B, H]
        keys = features.new_empty(len(features), 0, features.shape[1] + 1)
        return cls(keys, keys.new_empty(len(features), 0, dtype=torch.int64))

    @classmethod
    def concat(cls, parts: Sequence["History"]) -> "History":
        longest = max(part.tokens.shape[1] for part in parts)
        return cls(
            torch.cat([F.pad(keys, (0, 0, longest - keys.shape[1], 0)) for keys, _ in parts]),
            torch.cat([F.pad(tokens, (longest - tokens.shape[1], 0), value=-1) for _, tokens in parts]),
        )


@dataclass(frozen=True, eq=False)
class Cache:
    embedding: Tensor  # [V, H], of the output layer
    size: int
    sharpness: float = 0.0
    fit: float = 0.0
    surprise: float = 0.0
    rise: float = 0.0
    fade: float = 0.0
    gain: float = 1.0
    bias: float = 0.0

    @classmethod
    def of(cls, config: Config, embedding: Tensor) -> "Cache | None":
        values = {name.removeprefix("cache_"): getattr(config, name) for name in CACHE_FIELDS}
        return cls(embedding, **values) if config.cache_size else None

    def keys(self, features: Tensor, tokens: Tensor) -> Tensor:  # [..., H], [...] -> [..., H + 1]
        """Times a row of `queries`, a key gives all of log wᵢ but the terms of its age."""
        h, e = _unit(features), _unit(F.embedding(tokens, self.embedding))
        agreement = torch.linalg.vecdot(h, e).mul_(-self.surprise)
        return torch.cat([h.mul_(self.sharpness).add_(e, alpha=self.fit), agreement.unsqueeze(-1)], -1)

    @cached_property
    def age_terms(self) -> Tensor:  # [size], the oldest first
        ages = torch.arange(self.size, 0, -1).to(self.embedding)
        return self.rise * ages.log() - self.fade / self.size * ages

    @cached_property
    def _band(self) -> Tensor:  # [_BLOCK, size + _BLOCK]
        """The factors of age for a block of predictions, and 0 for tokens that are too old or yet to come."""
        factors = F.pad(self.age_terms.exp(), (_BLOCK - 1, _BLOCK))
        return factors.unfold(0, self.size + _BLOCK, 1).flip(0)

    def extended(self, history: History, features: Tensor, tokens: Tensor) -> History:  # [B, T, H], [B, T]
        drop = max(0, history.tokens.shape[1] + tokens.shape[1] - self.size)
        keys = torch.cat([history.keys, self.keys(features, tokens)], 1)
        return History(keys[:, drop:], torch.cat([history.tokens, tokens], 1)[:, drop:])

    def mixed(self, logits: Tensor, features: Tensor, history: History) -> Tensor:  # [B, V], [B, H]
        """The mixture's logits, in place of the network's."""
        weights = torch.bmm(history.keys, queries(features)[:, :, None])[:, :, 0]
        weights.add_(self.age_terms[self.size - weights.shape[1] :]).exp_().mul_(history.tokens >= 0)
        tokens, total = history.tokens.clamp(min=0), weights.sum(1, keepdim=True).clamp_(min=_TINY)
        added = torch.zeros_like(logits).scatter_add_(1, tokens, weights).gather(1, tokens).log_()
        added.add_(total.log_(), alpha=self.gain - 1).add_(self.bias)
        log_p = torch.log_softmax(logits, 1, out=logits)
        return log_p.scatter_(1, tokens, torch.logaddexp(log_p.gather(1, tokens), added))

    def _blocks(
        self, features: Tensor, keys: Tensor, seen: NDArray[np.int64]
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Some of the last `keys`, whose `features` are given, those before them, and the weights between.

        Each key has `seen` so many before it.
        """
        first, asking = len(keys) - len(features), queries(features)
        oldest = np.arange(len(keys)) - seen
        for start in range(first, len(keys), _BLOCK):
            now = slice(start, min(start + _BLOCK, len(keys)))
            past = slice(int(oldest[start]), now.stop)
            weights = matmul(asking[start - first : now.stop - first], keys[past].T).exp_()
            weights *= self._band[: len(weights), self.size + past.start - start :][:, : weights.shape[1]]
            if not seen[past][1:].all():  # some line starts among them
                unseen = torch.from_numpy(oldest[now] - past.start).to(keys.device)
                edge = int(oldest[now.stop - 1]) - past.start
                weights[:, :edge].mul_(torch.arange(edge, device=keys.device) >= unseen[:, None])
            yield now, past, weights

    def _sums_in_lines(
        self, features: Tensor, keys: Tensor, tokens: Tensor, seen: NDArray[np.int64]
    ) -> Tensor:
        """`[2, N]`: `_weight_sums` for all blocks at once, where no key has `seen` many before it."""
        count, rows, reach = len(keys), _LINE_BLOCK, int(seen.max())
        spare, width = -count % rows, reach + rows
        asking = F.pad(queries(features), (0, 0, 0, spare)).unflatten(0, (-1, rows))
        weights = torch.bmm(asking, F.pad(keys, (0, 0, reach, spare)).unfold(0, width, rows)).exp_()
        weights *= self._band[:rows, self.size - reach : self.size + rows].contiguous()
        unseen = np.pad(reach - seen, (0, spare)).reshape(-1, rows) + np.arange(rows)
        limits, places = torch.from_numpy(unseen).to(weights)[..., None], torch.arange(width).to(weights)
        weights *= torch.ge(places, limits, out=torch.empty_like(weights))
        padded = F.pad(tokens, (reach, spare))
        sums = _weight_sums(weights, padded.unfold(0, width, rows)[:, None], padded[reach:].view(-1, rows))
        return torch.stack(sums).flatten(1)[:, :count]

    def _mix_details(
        self, scores: Tensor, logits: Tensor, weights: Tensor, places: Tensor, starts: Tensor
    ) -> None:
        """Correct a block's entropies and word starts. All tokens that are not in the cache shrink alike.

        `logits` `[B, U]` and `starts` `[U]` are those of its distinct tokens. `places` `[N]` has each token's
        column, and ends with the targets'.
        """
        log_p = logits + (scores[0, :, None] - logits.gather(1, places[-len(logits) :, None]))
        votes = torch.zeros_like(logits).index_add_(1, places, weights)
        kept, added = shares(votes.sum(1, keepdim=True), votes, self.gain, self.bias)
        shrunk, added, kept = log_p.add_(kept).exp_(), added.exp_(), kept[:, 0]
        gained = (torch.special.entr(shrunk + added) - torch.special.entr(shrunk)).sum(1)
        scores[1] = kept.exp() * (scores[1] - kept) + gained
        scores[2] = torch.logaddexp(scores[2] + kept, (added * starts).sum(1).log())

    @torch.no_grad()
    def read(
        self,
        history: History | None,
        features: Tensor,  # [N, H]
        targets: Tensor,  # [N]
        scores: Tensor,  # the network's, as `Runner.predict` gives them
        restarts: NDArray[np.bool_] | None,
        logits: Callable[[Tensor, Tensor], Tensor],  # from features and some tokens
        word_starts: Tensor,  # [V], 1 or 0
    ) -> History:
        """Mix the cache into the `scores` of one row's next tokens, and return the history after them."""
        keys, tokens = self.keys(features, targets), targets
        if history:
            keys, tokens = torch.cat([history.keys[0], keys]), torch.cat([history.tokens[0], tokens])
        since, before = np.arange(len(keys)), len(keys) - len(targets)
        if restarts is not None:  # a key that is marked sees none before it
            since -= np.maximum.accumulate(since * np.pad(restarts, (before, 0)))
        seen = np.minimum(since, self.size)
        if len(scores) == 1 and not before and len(keys) > 4 * _BLOCK and seen.max() <= _SHORT_LINE:
            sums = self._sums_in_lines(features, keys, tokens, seen)
        else:
            sums = features.new_empty(2, len(targets))
            for now, past, weights in self._blocks(features, keys, seen):
                out = slice(now.start - before, now.stop - before)
                if len(scores) > 1:
                    ids, places = tokens[past].unique(return_inverse=True)
                    self._mix_details(
                        scores[:, out], logits(features[out], ids), weights, places, word_starts[ids]
                    )
                sums[0, out], sums[1, out] = _weight_sums(weights, tokens[past], tokens[now])
        kept, added = shares(sums[0], sums[1], self.gain, self.bias)
        scores[0] = torch.logaddexp(scores[0] + kept, added)
        start = len(tokens) - min(int(since[-1]) + 1, self.size)
        return History(keys[None, start:].clone(), tokens[None, start:])


def shares(total: Tensor, matching: Tensor, gain: float, bias: float) -> tuple[Tensor, Tensor]:
    """log(1 − share) and log(share · matching / total), from sums of weights."""
    odds = total.log().mul_(gain).add_(bias)
    return F.logsigmoid(-odds), F.logsigmoid(odds) + (matching / total.clamp(min=_TINY)).log()


def queries(features: Tensor) -> Tensor:  # [..., H] -> [..., H + 1]
    return F.pad(_unit(features), (0, 1), value=1.0)


def _unit(x: Tensor) -> Tensor:
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12)


def _weight_sums(weights: Tensor, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's sum of `weights` `[B, N]`: over all `tokens` `[N]`, and over those that are its target."""
    # Compared as floats, which are exact for any vocabulary and several times as fast.
    hits = torch.eq(
        tokens.to(weights.dtype), targets.to(weights.dtype)[..., None], out=torch.empty_like(weights)
    )
    return weights.sum(-1), hits.mul_(weights).sum(-1)
