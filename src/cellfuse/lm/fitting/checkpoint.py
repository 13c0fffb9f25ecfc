"""A run's checkpoint: one file that holds all it needs to go on, so that it changes in one rename."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from torch import Tensor

from ...files import committed
from .. import file_names, storage
from ..config import Config
from ..data.reading import Reader
from ..data.tokenizer import Tokenizer
from .calibration import calibrated
from .step import TrainStep

_PLOTTED = {"epoch", "train", "valid"}


@dataclass
class Progress:
    """How far a run has come. Random numbers follow from the seed and the step, so they are not kept."""

    preset: str | None
    vocab_limit: int | None  # vocab_size as it was asked for
    reader: Reader
    keep_best: bool  # whether the run's model is its best by validation, or its latest
    checksums: dict[str, int] = field(default_factory=dict)  # of the training and validation ids
    step: Annotated[int, msgspec.Meta(ge=0)] = 0
    rate: float | None = None  # of the last step; a resumed run may have another schedule
    epoch_loss: float = 0.0  # nats, in the epoch under way
    epoch_seconds: float = 0.0
    elapsed_s: float = 0.0
    affordable: int | None = None  # the steps that `minutes` has time for, as decided from the clock
    device: str | None = None  # the kind that took the last steps
    first_valid: float | None = None  # of the model that is being fine-tuned
    best_valid: float | None = None
    calibration: dict[str, Any] = field(default_factory=dict)  # what the model keeps until it is fitted again
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the metrics of those that are complete

    def __post_init__(self) -> None:
        if not all(line.keys() >= _PLOTTED for line in self.epochs):
            raise ValueError("an epoch lacks its metrics")


@dataclass
class Checkpoint:
    config: Config
    tokenizer: Tokenizer
    progress: Progress
    weights: Mapping[str, Tensor]  # the latest
    best_weights: Mapping[str, Tensor]  # with `keep_best`, from the first validation on
    step_state: Mapping[str, Tensor]

    @property
    def model_config(self) -> Config:
        return calibrated(self.config, self.progress.calibration)

    def write(self, folder: Path) -> None:
        parts = {"weights": self.weights, "best": self.best_weights, "step": self.step_state}
        tensors: dict[str, Any] = {f"{part}/{name}": t for part in parts for name, t in parts[part].items()}
        files = {"vocabulary": json.dumps(self.tokenizer.tokens).encode(), "bpe": self.tokenizer.bpe_model}
        tensors |= {name: np.frombuffer(data, np.uint8) for name, data in files.items() if data}
        metadata = {
            "config": json.dumps(storage.config_fields(self.config)),
            "position": json.dumps(dataclasses.asdict(self.progress)),
        }
        storage.write_tensors(folder / file_names.CHECKPOINT, tensors, metadata)

    @staticmethod
    def read(folder: Path) -> "Checkpoint":
        path = committed(folder / file_names.CHECKPOINT)
        tensors, metadata = storage.read_tensors(path)

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}

        try:
            config = storage.parse_config(json.loads(metadata["config"]), path)
            tokens = json.loads(tensors["vocabulary"].numpy().tobytes())
            bpe_model = tensors["bpe"].numpy().tobytes() if config.tokens == "bpe" else None
            progress = msgspec.convert(_migrated(json.loads(metadata["position"])), Progress)
        except (KeyError, TypeError, json.JSONDecodeError, UnicodeError, msgspec.ValidationError) as error:
            raise _damaged(path, error) from None
        tokenizer = storage.parse_tokenizer(config, tokens, path, bpe_model, path)
        return Checkpoint(config, tokenizer, progress, part("weights/"), part("best/"), part("step/"))

    def restore_state(self, step: TrainStep, folder: Path) -> None:
        try:
            step.load_state_dict(self.step_state)
        except (KeyError, IndexError, RuntimeError) as error:
            raise _damaged(folder / file_names.CHECKPOINT, error) from None


def _migrated(progress: dict[str, Any]) -> dict[str, Any]:
    """A run of format version 1 goes on as it began."""
    if "reader" in progress:
        return progress
    return progress | {
        "reader": {"version": 1},
        "keep_best": False,
        "checksums": {"train": progress["checksum"]},
    }


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is not a whole checkpoint ({error}). Copy it again.")
