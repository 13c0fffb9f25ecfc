"""The softmax temperature and the neural cache that suit the validation text. The weights stay fixed."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...ops.softmax_loss import token_log_probabilities
from ..config import Config
from ..data.holdout import StoredIds
from ..infer.cache import Cache, weight_sums
from ..infer.runner import Runner
from ..model import Network

UNCALIBRATED = {
    name: getattr(Config, name)
    for name in ("softmax_temperature", "cache_size", "cache_sharpness", "cache_gain", "cache_bias")
}
_CACHE_SIZE = 1024
_STRETCHES, _FEWEST_STRETCHES, _PREDICTIONS = 16, 4, 256  # each stretch fills the cache, and then predicts
_SCALES = (0.75, 0.9, 1.05)  # of the logits
_SHARPNESSES = (5.0, 8.0, 11.0, 14.0, 18.0, 24.0)
# With less gain, the few tokens of a single line would get the share of a full cache.
_GAINS, _LOG_ODDS = torch.tensor([0.4, 0.6, 0.8, 1.0]), torch.arange(-5, 0.1, 0.25)
_LEAST_GAIN = math.log(1.02)  # nats a token, for which a cache is worth its time
MOST_TOKENS = _STRETCHES * (_CACHE_SIZE + _PREDICTIONS)


@torch.no_grad()
def calibrate(network: Network, ids: StoredIds, eos_id: int) -> dict[str, Any]:
    """Fields for the config of `network`, fitted on stretches from all through `ids`; none if too few."""
    count, length = min(_STRETCHES, (len(ids) - _CACHE_SIZE - 1) // _PREDICTIONS), _CACHE_SIZE + _PREDICTIONS
    if count < _FEWEST_STRETCHES:
        return {}
    runner = Runner(network, eos_id if network.config.context == "sentence" else None)
    starts = np.linspace(0, len(ids) - length - 1, count, dtype=np.int64)
    rows = np.stack([ids[start : start + length + 1] for start in starts], dtype=np.int64)
    features = torch.stack([runner.run(row[:-1, None], runner.zero_state(1))[0][:, 0] for row in rows])
    targets = runner.tensor(rows[:, 1:])
    last, wanted = features[:, _CACHE_SIZE:].flatten(0, 1), targets[:, _CACHE_SIZE:].flatten()

    def log_probs(scale: float) -> Tensor:
        layer = last * scale, runner.weight, runner.bias * scale, wanted
        return token_log_probabilities(*layer, prepared=runner.prepared)[0]

    # The loss is convex in the scale, and close to a parabola.
    a, b, _ = np.polyfit(_SCALES, [-log_probs(scale).mean().item() for scale in _SCALES], 2)
    scale = float(np.clip(-b / (2 * a), _SCALES[0] - 0.1, _SCALES[-1] + 0.1)) if a > 0 else 1.0
    fields = {"softmax_temperature": round(1 / scale, 3)}
    if runner.reset_id is None:  # or there is only a sentence to remember
        fields |= _fit_cache(F.normalize(features, dim=-1), targets, log_probs(scale))
    return fields


def _fit_cache(keys: Tensor, targets: Tensor, log_p: Tensor) -> dict[str, Any]:  # [R, T, H], [R, T], [N]
    best, fields, p = log_p.mean().item() + _LEAST_GAIN, {}, log_p.exp().clamp(min=1e-30)
    gains, log_odds = _GAINS.to(p)[:, None, None], _LOG_ODDS.to(p)[:, None]
    for sharpness in _SHARPNESSES:
        sums = [
            weight_sums(weights, tokens[past], tokens[now])
            for row, tokens in zip(keys, targets, strict=True)
            for now, past, weights in Cache(_CACHE_SIZE, sharpness, 1, 0).blocks(row, _CACHE_SIZE)
        ]
        total, matching = map(torch.cat, zip(*sums, strict=True))
        biases = log_odds - gains * total.log().mean()  # [gains, odds, 1]
        means = torch.lerp(p, matching / total, (biases + gains * total.log()).sigmoid()).log().mean(-1)
        if (mean := means.max().item()) > best:
            row, column = divmod(int(means.argmax()), means.shape[1])
            best, gain, bias = mean, round(gains[row].item(), 3), round(biases[row, column].item(), 3)
            fields = {"cache_sharpness": sharpness, "cache_gain": gain, "cache_bias": bias}
    return fields and fields | {"cache_size": _CACHE_SIZE}
