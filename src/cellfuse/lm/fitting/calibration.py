"""The softmax temperature and the neural cache that suit the validation text. The weights stay fixed."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.softmax_loss import token_log_probabilities
from ..config import CACHE_FIELDS, Config
from ..data.holdout import StoredIds
from ..infer.cache import Cache, queries, shares
from ..infer.runner import Runner
from ..model import Network

UNCALIBRATED = {name: getattr(Config, name) for name in ("softmax_temperature", *CACHE_FIELDS)}
_CACHE_SIZE = 1024
_STRETCHES, _LENGTH = 8, 2560  # each is read from a zero state
_STRIDE = 5  # between the predictions that are fitted; neighbours would tell less
_SCALES = (0.75, 0.9, 1.05)  # of the logits
_TERMS = ("sharpness", "fit", "surprise", "rise", "fade")  # in which the cache's log-weights are linear
_START = {"sharpness": 9.0, "fit": 7.0, "surprise": 5.0, "rise": 0.2, "fade": 2.5, "gain": 0.5, "bias": -5.0}
_ITERATIONS, _DAMPING, _TOLERANCE = 12, 1e-5, 2e-4
_LEAST_GAIN = math.log(1.02)  # nats a token, for which a cache is worth its time
MOST_TOKENS = _STRETCHES * _LENGTH


def calibration_of(config: Config) -> dict[str, Any]:
    return {name: value for name, plain in UNCALIBRATED.items() if (value := getattr(config, name)) != plain}


def calibrated(config: Config, fitted: dict[str, Any]) -> Config:
    """`config` with as much of an earlier fit as it has use for."""
    if config.context == "sentence":
        fitted = {name: value for name, value in fitted.items() if name not in CACHE_FIELDS}
    return config.replace(**fitted)


@torch.no_grad()
def calibrate(network: Network, ids: StoredIds, eos_id: int) -> dict[str, Any]:
    """Fields for the config of `network`, fitted on stretches from all through `ids`; none if too few."""
    if len(ids) <= 2 * _CACHE_SIZE:
        return {}
    count = min(_STRETCHES, math.ceil(len(ids) / _LENGTH))
    length = min(_LENGTH, (len(ids) - 1) // count)
    runner = Runner(network, eos_id if network.config.context == "sentence" else None)
    starts = np.linspace(0, len(ids) - length - 1, count, dtype=np.int64)
    rows = np.stack([ids[start : start + length + 1] for start in starts], dtype=np.int64)
    features = torch.stack([runner.run(row[:-1, None], runner.zero_state(1))[0][:, 0] for row in rows])
    targets = runner.tensor(rows[:, 1:])
    places = runner.tensor(np.arange(1, length, math.ceil(_STRIDE * count / _STRETCHES)))
    last, wanted = features[:, places].flatten(0, 1), targets[:, places].flatten()

    def log_probs(scale: float) -> Tensor:
        layer = last * scale, runner.weight, runner.bias * scale, wanted
        return token_log_probabilities(*layer, prepared=runner.prepared)[0]

    # The loss is convex in the scale, and close to a parabola.
    a, b, _ = np.polyfit(_SCALES, [-log_probs(scale).mean().item() for scale in _SCALES], 2)
    scale = float(np.clip(-b / (2 * a), _SCALES[0] - 0.1, _SCALES[-1] + 0.1)) if a > 0 else 1.0
    fields = {"softmax_temperature": round(1 / scale, 3)}
    if runner.reset_id is None:  # or there is only a sentence to remember
        terms, used, hits = _cache_terms(runner.weight, features, targets, places)
        fields |= _fit_cache(terms, used, hits, log_probs(scale))
    return fields


def _cache_terms(embedding: Tensor, features: Tensor, targets: Tensor, places: Tensor) -> tuple[Tensor, ...]:
    """What the predictions at `places` of each row find in the cache, the oldest entry first.

    `[N, terms, size]`: each term of the log-weights. `[N, size]`: the entries in use, and those that hit.
    """
    entries = places[:, None] + torch.arange(-_CACHE_SIZE, 0, device=places.device)
    used, entries = entries >= 0, entries.clamp(min=0)
    terms = features.new_empty(len(features), len(places), len(_TERMS), _CACHE_SIZE)
    for column, name in enumerate(_TERMS):
        cache = Cache(embedding, _CACHE_SIZE, **{name: 1.0})
        terms[:, :, column] = cache.age_terms
        for row in () if cache.age_terms.any() else range(len(features)):
            scores = queries(features[row, places]) @ cache.keys(features[row], targets[row]).T
            terms[row, :, column] = scores.gather(1, entries)
    hits = targets[:, entries] == targets[:, places, None]
    return terms.flatten(0, 1), used.repeat(len(features), 1).to(terms), hits.flatten(0, 1).to(terms)


def _fit_cache(terms: Tensor, used: Tensor, hits: Tensor, log_p: Tensor) -> dict[str, Any]:
    """Maximum likelihood by Fisher scoring, which needs far fewer passes than gradient descent."""

    def evaluate(values: Tensor) -> tuple[float, Tensor]:
        """The mean log-probability, and each prediction's gradient."""
        weights = (values[:-2] @ terms).exp_().mul_(used)
        matching, (gain, bias) = weights * hits, values[-2:].tolist()
        total, votes = weights.sum(1, True).clamp_(min=1e-30), matching.sum(1, True)
        kept, added = shares(total, votes, gain, bias)
        mixed = torch.logaddexp(log_p[:, None] + kept, added)
        credit = (added - mixed).exp()  # the cache's part of the target's probability
        d_odds = credit + kept.expm1()
        d_weights = matching.mul_(credit / votes.clamp(min=1e-30))
        d_weights.addcmul_(weights, (gain * d_odds - credit) / total)
        d_terms = torch.bmm(d_weights[:, None], terms.mT)[:, 0]
        return mixed.mean().item(), torch.cat([d_terms, d_odds * total.log(), d_odds], 1)

    values, step = log_p.new_tensor(list(_START.values())), 1.0
    least, most = (
        log_p.new_tensor([CACHE_FIELDS[f"cache_{n}"][end] for n in _START]) for end in ("ge", "le")
    )
    best, gradients = evaluate(values)
    for _ in range(_ITERATIONS):
        slope = gradients.mean(0)
        free = gradients * torch.where(slope > 0, values < most, values > least)
        fisher = free.T @ free / len(free) + _DAMPING * torch.eye(len(values)).to(free)
        trial = (values + step * torch.linalg.solve(fisher, free.mean(0))).clamp(least, most)
        mean, found = evaluate(trial)
        if not mean > best:
            step /= 3
            continue
        gained, best, values, gradients, step = mean - best, mean, trial, found, min(2 * step, 1.0)
        if gained < _TOLERANCE:
            break
    if not best > log_p.mean().item() + _LEAST_GAIN:
        return {}
    fitted = {f"cache_{name}": round(value, 3) for name, value in zip(_START, values.tolist(), strict=True)}
    return fitted | {"cache_size": _CACHE_SIZE}
