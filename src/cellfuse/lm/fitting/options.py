"""From presets, a TOML file and keywords to the config of a new, fine-tuned or resumed run."""

import dataclasses
import tomllib
from collections.abc import Mapping
from typing import Any

from ..config import PLAIN_LSTM_CELLS, PRESETS, Config
from ..data.streams import Source, name_of, read_text
from .calibration import UNCALIBRATED, calibration_of

# What a saved model's weights and vocabulary have settled.
STRUCTURE = (
    *("tokens", "lowercase", "split_punctuation", "keep_whitespace", "tokenizer_version", "line_ends"),
    *("vocab_size", "min_count", "spoken"),
    *("cell", "cell_args", "forget_bias", "num_layers", "hidden_size", "embedding_size", "tie_embeddings"),
    "recency",
)
# What a checkpoint's place in the text, its random numbers and its optimizer depend on, besides.
_COURSE = ("batch_size", "num_steps", "context", "seed", "init_scale", "init", "optimizer", "softmax_samples")
_ALIASES = {"epochs": "max_max_epoch", "model": "preset"}
_RATES = {"sgd": Config.learning_rate, "muon": PRESETS["fast"]["learning_rate"]}


def gather(file: Source | Config | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user spelled out, `preset` among them. Keywords override the file."""
    settings: dict[str, Any] = {}
    from_file = {} if file is None else _read(file)
    for name, value in [*from_file.items(), *keywords.items()]:
        if value is not None:
            settings[_ALIASES.get(name, name.replace("-", "_"))] = value
    if settings.get("preset", "small") not in list(PRESETS):
        raise ValueError(f"There is no preset {settings['preset']!r}. Choose from {', '.join(PRESETS)}.")
    return settings


def _read(file: Source | Config) -> dict[str, Any]:
    if isinstance(file, Config):
        return dataclasses.asdict(file.replace(**UNCALIBRATED))
    try:
        return tomllib.loads(read_text(file, 1 << 20))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{name_of(file)} is not valid TOML: {error}.") from None


def default_preset(settings: Mapping[str, Any]) -> str:
    """Whoever sets the tutorial's schedule means the tutorial's recipe."""
    return "small" if {"max_epoch", "lr_decay"} & settings.keys() else "fast"


def for_new_run(preset: str, settings: Mapping[str, Any]) -> Config:
    if settings.get("tokens") == "verbatim":
        raise ValueError("tokens verbatim is for imported models. Use --tokens char.")
    spoken = {"lowercase": True, "context": "sentence", "split_punctuation": False}
    return _apply(Config(**PRESETS[preset]).replace(**spoken if settings.get("spoken") else {}), settings)


def stabilized(config: Config, settings: Mapping[str, Any]) -> Config:
    """The presets' steps of gradient descent are sized for an LSTM. Other cells diverge on them."""
    plain = config.cell in PLAIN_LSTM_CELLS and not config.recency
    if config.optimizer == "sgd" and not plain and "max_grad_norm" not in settings:
        return config.replace(max_grad_norm=min(config.max_grad_norm, 1.0))
    return config


def for_fine_tuning(base: Config, preset: str | None, settings: Mapping[str, Any]) -> Config:
    """The saved model, trained as a preset says, or else as it was before at a tenth of the learning rate."""
    base = base.replace(**UNCALIBRATED)
    if preset:
        structure = {name: getattr(base, name) for name in (*STRUCTURE, "context")}
        start = Config().replace(**{**PRESETS[preset], **structure})
    else:
        # Weight decay would pull towards zero, and so away from what the model knows.
        start = base.replace(
            learning_rate=base.learning_rate / 10, weight_decay=0.0, max_steps=None, minutes=None
        )
    config = _apply(start, _as_saved(base, settings))
    _refuse_changes(base, config, STRUCTURE, "Fine-tuning")
    return config


def for_resuming(saved: Config, step: int, vocab_limit: int | None, settings: Mapping[str, Any]) -> Config:
    """The run's own config, less a step limit that it has reached. The schedule may be changed."""
    if saved.max_steps is not None and saved.max_steps <= step:
        saved = saved.replace(max_steps=None)
    settings = _as_saved(saved, settings)
    if settings.get("vocab_size") == vocab_limit:
        settings["vocab_size"] = saved.vocab_size
    if "cell_args" in settings and settings["cell_args"].items() <= saved.cell_args.items():
        settings["cell_args"] = saved.cell_args  # the preset has added the others
    config = _apply(saved, settings)
    _refuse_changes(saved, config, (*STRUCTURE, *_COURSE), "Resuming")
    return config


def _as_saved(saved: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with the choices that the saved tokenizer has already made."""
    chosen = {"tokens": saved.tokens} if settings.get("tokens") == "auto" else {}
    return {**settings, **chosen, "tokenizer_version": saved.tokenizer_version}


def _apply(start: Config, settings: Mapping[str, Any]) -> Config:
    """`start` with the user's settings, none of which may be without effect."""
    config = start.replace(**settings)
    if fitted := list(calibration_of(config)):
        raise ValueError(f"{fitted[0]} is fitted after training, not set. Leave it out, and use --calibrate.")
    if not config.line_ends:
        raise ValueError(
            "A model that was imported without a line end can score and sample, but not be trained. "
            "Train a new one; --vocab keeps its words."
        )
    if config.optimizer != start.optimizer and "learning_rate" not in settings:
        config = config.replace(learning_rate=_RATES[config.optimizer])
    needs = {
        "lr_decay": ("schedule", "tutorial"),
        "max_epoch": ("schedule", "tutorial"),
        "weight_decay": ("optimizer", "muon"),
    }
    for name, (other, value) in needs.items():
        if getattr(config, name) != getattr(start, name) and getattr(config, other) != value:
            raise ValueError(
                f"{name} has no effect with the {other} {getattr(config, other)}. "
                f"Leave it out, or add --{other} {value}."
            )
    return config


def _refuse_changes(saved: Config, config: Config, names: tuple[str, ...], action: str) -> None:
    for name in names:
        if getattr(saved, name) != getattr(config, name):
            raise ValueError(
                f"{action} cannot change {name} from {getattr(saved, name)!r} to {getattr(config, name)!r}. "
                "Leave it out, or train a new model."
            )
