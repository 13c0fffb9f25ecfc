"""The part of `fast`, `good` and `best` that follows from the text, the time allowed and the hardware."""

import math
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from ...ops import has_bfloat16
from ..config import Config
from ..model import can_tie


class _Scaling(NamedTuple):
    epochs: float  # for a million tokens of text
    falloff: float  # the power of the text's length by which epochs get fewer
    most_epochs: int
    units: int  # for one layer and a million tokens of training
    mogrifier: dict[str, int] | None = None  # the arguments of that cell, in place of the plain LSTM
    recency: bool = False  # for models that can have it
    state_dropout: float = 0.0  # times that of inputs and outputs
    brisk_epochs: int = 6  # runs of more get a lower learning rate and less weight decay
    step_words: int = 1024  # at most. Muon's work in a step grows with the cube of the units


SCALING = {
    "fast": _Scaling(1, 0.75, 12, 128, brisk_epochs=12),
    "good": _Scaling(6, 0.5, 24, 200, {"rounds": 4, "rank": 48}, recency=True, state_dropout=0.48),
    "best": _Scaling(
        40, 0.5, 60, 200, {"rounds": 5, "rank": 80}, recency=True, state_dropout=0.7, step_words=2048
    ),
}

_MILLION = 1e6
_MOST_TIMED_EPOCHS = 40
_CHARACTER_EPOCHS = 3  # times as many as for words
_ALPHABET = 256  # the most characters that count as one
_UNITS_RANGE = (128, 1024)
_FEWEST_STEPS, _FEWEST_STEP_WORDS = 400, 16
# Nominal, so that a command gives the same model on every machine. The clock settles only the steps.
_FLOPS = {"cpu": 2.4e11, "cuda": 1e13}
_OTHER_SECONDS = 5  # of a budget, for all but training


def fit(
    preset: str, config: Config, asked: Container[str], tokens: int, device: torch.device, kept: float = 0.0
) -> Config:
    """Fill in the fields that are not among those `asked` for, for a text of `tokens` training tokens.

    `kept` is the `keep_prob` of a model that is being fine-tuned. Much more dropout would undo its training.
    """

    def choose(**fields: Any) -> Config:
        return config.replace(**{name: value for name, value in fields.items() if name not in asked})

    scaling, vocab = SCALING[preset], config.vocab_size or 0
    alphabetic = config.tokens == "char" and vocab <= _ALPHABET
    if alphabetic:  # letters say little one by one, so depth and context count for more
        config = choose(num_layers=2, init_scale=0.5)

    epochs: float = config.max_max_epoch
    if config.minutes is not None:
        most = epochs if "max_max_epoch" in asked else max(_MOST_TIMED_EPOCHS, scaling.most_epochs)
        flops = max(60 * config.minutes - _OTHER_SECONDS, 1) * _FLOPS[device.type]
        epochs = min(_affordable_tokens(scaling, config, asked, flops) / tokens, most)
        config = choose(max_max_epoch=most)
    elif "max_max_epoch" not in asked:
        epochs = scaling.epochs * (_MILLION / tokens) ** scaling.falloff
        epochs *= _CHARACTER_EPOCHS if config.tokens == "char" else 1
        config = choose(max_max_epoch=(epochs := _clamp(round(epochs), 1, scaling.most_epochs)))

    seen = epochs * tokens
    doublings = round(math.log2(_clamp(seen / _FEWEST_STEPS, _FEWEST_STEP_WORDS, scaling.step_words)))
    rows = 2 ** ((doublings - alphabetic) // 2)
    config = choose(
        hidden_size=_units_for(scaling, seen, config.num_layers),
        batch_size=rows,
        num_steps=2**doublings // rows,
        precision="bfloat16" if has_bfloat16(device) else "float32",
    )
    units = config.hidden_size
    if scaling.mogrifier and "cell" not in asked:
        config = config.replace(cell="MogrifierLSTMCell", cell_args=scaling.mogrifier | config.cell_args)
    if alphabetic and "tie_embeddings" not in asked:  # a narrow embedding saves work
        config = choose(embedding_size=min(units, 64), tie_embeddings=False)
    else:
        config = choose(tie_embeddings=can_tie(config))
    if scaling.recency:
        config = choose(recency=config.tie_embeddings and config.num_layers == 1 and not alphabetic)

    # Dropout and decay grow with the chance to learn the text by heart.
    exposure = (epochs - 1) * units * (vocab + 8 * units * config.num_layers) / tokens
    dropout = min(0.1 * exposure ** (1 / 3), 0.6) if exposure > 1 else 0.0
    decay = min(30 * config.batch_size * config.num_steps / tokens, 0.5)
    if alphabetic:
        dropout, decay = dropout / 2, min(decay / 2, 0.05)
    config = choose(keep_prob=round(max(1 - dropout, 0.75 * kept), 2), weight_decay=0.0)
    if config.optimizer == "muon":
        # The weights remember 1 / (rate · decay) steps, and grow to a size of √(rate / decay). So a long text
        # trades rate for decay, or its gates would saturate, and many epochs lower both.
        long = min(_MILLION / min(tokens, seen), 1) ** 0.6
        many = min(scaling.brisk_epochs / epochs, 1) ** 0.4
        rate, decay = config.learning_rate * long * many, decay / long * many
        config = choose(learning_rate=round(rate, 5), weight_decay=round(decay, 3))
    state_dropout = scaling.state_dropout * (1 - config.keep_prob) * config.can_drop_state
    return choose(state_keep_prob=round(1 - state_dropout, 2))


def _units_for(scaling: _Scaling, seen: float, layers: int) -> int:
    units = scaling.units * (seen / _MILLION / layers**2) ** (1 / 3)
    return int(_clamp(32 * round(units / 32), *_UNITS_RANGE))


def _affordable_tokens(scaling: _Scaling, config: Config, asked: Container[str], flops: float) -> float:
    """How many tokens `flops` can train, on a model of the size that suits that many."""
    seen, outputs = _MILLION, min(config.vocab_size or 0, scaling.step_words + config.softmax_samples)
    for _ in range(20):  # a fixed point
        units = config.hidden_size if "hidden_size" in asked else _units_for(scaling, seen, config.num_layers)
        seen = flops / (6 * units * (8 * units * config.num_layers + outputs))
    return seen


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
