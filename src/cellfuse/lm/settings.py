"""From presets, a TOML file and keywords to the config of a new, fine-tuned or resumed run."""

import dataclasses
import tomllib
from collections.abc import Mapping
from typing import Any

from .config import PLAIN_LSTM_CELLS, PRESETS, Config
from .text import Source, name_of, read_blocks

# What a saved model's weights and vocabulary have settled.
_STRUCTURE = (
    *("tokens", "lowercase", "split_punctuation", "vocab_size", "min_count"),
    *("cell", "cell_args", "forget_bias", "num_layers", "hidden_size", "embedding_size", "tie_embeddings"),
)
# What a checkpoint's place in the text and its random numbers depend on, besides.
_COURSE = ("batch_size", "num_steps", "context", "seed", "init_scale")


def gather(file: Source | Config | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user spelled out, `preset` among them. Keywords override the file."""
    settings: dict[str, Any] = {}
    from_file = dataclasses.asdict(file) if isinstance(file, Config) else {} if file is None else _read(file)
    for name, value in [*from_file.items(), *keywords.items()]:
        if value is not None:
            settings["max_max_epoch" if name == "epochs" else name.replace("-", "_")] = value
    if settings.get("preset", "small") not in list(PRESETS):
        raise ValueError(f"There is no preset {settings['preset']!r}. Choose from {', '.join(PRESETS)}.")
    return settings


def _read(file: Source) -> dict[str, Any]:
    try:
        return tomllib.loads("".join(read_blocks(file)))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{name_of(file)} is not valid TOML: {error}.") from None


def for_new_run(preset: str | None, settings: Mapping[str, Any], demo: bool) -> Config:
    if settings.get("tokens") == "verbatim":
        raise ValueError("tokens verbatim is for imported models. Use --tokens char.")
    preset = preset or ("char" if settings.get("tokens") == "char" else "demo" if demo else "small")
    config = Config().replace(**{**PRESETS[preset], **settings})
    if config.cell not in PLAIN_LSTM_CELLS and "max_grad_norm" not in settings:
        # The presets' steps are sized for an LSTM. Cells with fewer gates diverge on them.
        return config.replace(max_grad_norm=1.0)
    return config


def for_fine_tuning(base: Config, preset: str | None, settings: Mapping[str, Any]) -> Config:
    """The saved model, trained as a preset says, or else as it was before at a tenth of the learning rate."""
    if preset:
        structure = {name: getattr(base, name) for name in (*_STRUCTURE, "context")}
        start = Config().replace(**{**PRESETS[preset], **structure})
    else:
        start = base.replace(learning_rate=base.learning_rate / 10, max_steps=None)
    config = start.replace(**settings)
    _refuse_changes(base, config, _STRUCTURE, "Fine-tuning")
    return config


def for_resuming(saved: Config, step: int, settings: Mapping[str, Any]) -> Config:
    """The run's own config, less a step limit that it has reached. The schedule may be changed."""
    if saved.max_steps is not None and saved.max_steps <= step:
        saved = saved.replace(max_steps=None)
    config = saved.replace(**settings)
    _refuse_changes(saved, config, (*_STRUCTURE, *_COURSE), "Resuming")
    return config


def _refuse_changes(saved: Config, config: Config, names: tuple[str, ...], action: str) -> None:
    for name in names:
        if getattr(saved, name) != getattr(config, name):
            raise ValueError(
                f"{action} cannot change {name} from {getattr(saved, name)!r} to {getattr(config, name)!r}. "
                "Leave it out, or train a new model."
            )
