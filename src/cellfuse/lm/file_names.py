"""The names of the files in a model's or a run's folder."""

from pathlib import Path

CONFIG, VOCABULARY, BPE, WEIGHTS = "config.json", "vocab.json", "bpe.model", "model.safetensors"
CHECKPOINT, METRICS, CURVE = "checkpoint.safetensors", "metrics.jsonl", "curve.png"
BEST, EVENTS, LOCK = "best", "tensorboard", ".lock"
_EVENT_FILES = "events.out.tfevents.*"
_FILES = (CHECKPOINT, WEIGHTS, METRICS, CURVE, BPE, VOCABULARY, CONFIG)


def model_files(folder: Path) -> list[Path]:
    """The files in `folder` that have the names of a model's or a run's."""
    return [place / name for place in (folder, folder / BEST) for name in _FILES if (place / name).exists()]


def event_files(folder: Path) -> list[Path]:
    return sorted((folder / EVENTS).glob(_EVENT_FILES))


def is_reserved(path: Path) -> bool:
    """Whether `path` is where a model's folder keeps one of its files, or will."""
    named = path.name.lower() in (*_FILES, BEST, EVENTS, LOCK)
    return named and holds_model(path.parent)


def holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in (WEIGHTS, CHECKPOINT))


def is_model_file(path: Path) -> bool:
    """Whether a model or a run wrote `path`. Its folder may hold the user's files too."""
    return path.match(f"{EVENTS}/{_EVENT_FILES}") or (path.name in _FILES and holds_model(path.parent))
