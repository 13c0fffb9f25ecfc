"""The folder that a run saves in: who may write there, and what each save writes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from ...files import committed
from .. import file_names, storage
from ..config import Config
from ..data.streams import Source
from .checkpoint import Checkpoint
from .distributed import is_main_process
from .report import write_metrics


class RunFolder(ExitStack):
    """As a context, it holds the folder's lock once it has taken it."""

    def __init__(self, path: Source, resume: bool, overwrite: bool) -> None:
        super().__init__()
        if resume and overwrite:
            raise ValueError("--resume keeps the run in the folder and --overwrite replaces it. Choose one.")
        self.path, self.resume, self.overwrite = Path(path), resume, overwrite
        self.holds_old_model = False  # which stays until this run has a whole one

    @property
    def nearest_existing(self) -> Path:
        """A folder on the same disk, for temporary files."""
        return next(place for place in (self.path, *self.path.absolute().parents) if place.is_dir())

    def open(self) -> Checkpoint | None:
        """The checkpoint to resume from, if any. Otherwise raises unless a new run may start here."""
        if not (self.resume and committed(self.path / file_names.CHECKPOINT).exists()):
            self._check_vacant()
            return None
        if is_main_process():  # before reading, or a run that ends meanwhile would lose its last steps
            self.enter_context(storage.locked(self.path))
        return Checkpoint.read(self.path)

    def claim(self, checkpoint: Checkpoint) -> None:
        """Take the folder for a new run, which starts at `checkpoint`."""
        self.enter_context(storage.locked(self.path))
        self._check_vacant()  # again, as reading the text took a while
        self.holds_old_model = self.overwrite and bool(file_names.model_files(self.path))
        if not self.holds_old_model:
            with storage.replacing(self.path) as folder:
                checkpoint.write(folder)

    def save(self, checkpoint: Checkpoint, metrics: Sequence[Mapping[str, Any]], improved: bool) -> None:
        """The checkpoint goes last: after a kill in between, the resumed run writes the others again."""
        config, tokenizer, best = checkpoint.model_config, checkpoint.tokenizer, checkpoint.best_weights
        with storage.replacing(self.path) if self.holds_old_model else nullcontext(self.path) as folder:
            if improved or (best and not (folder / file_names.BEST / file_names.CONFIG).exists()):
                storage.update(folder / file_names.BEST, config, best or checkpoint.weights, tokenizer)
            storage.update(folder, config, best or checkpoint.weights, tokenizer)
            write_metrics(folder, metrics)
            checkpoint.write(folder)
        self.holds_old_model = False

    def save_config(self, config: Config) -> None:
        """For the models that were saved last. The checkpoint keeps its own."""
        for folder in self.path / file_names.BEST, self.path:
            if (folder / file_names.CONFIG).exists():
                storage.write_config(folder, config)

    def _check_vacant(self) -> None:
        folder, resumable = self.path, (self.path / file_names.CHECKPOINT).exists()
        if folder.is_dir():
            # A run that failed before it saved a step has left nothing worth keeping.
            alone = resumable and len(file_names.model_files(folder)) == 1
            if self.overwrite or (alone and Checkpoint.read(folder).progress.step == 0):
                return
        if resumable:
            remedy = (
                "Choose another --out, or pass --resume to go on with its run, or --overwrite to replace it."
            )
        elif self.resume:
            remedy = (
                f"It has no {file_names.CHECKPOINT} to resume. "
                "Fine-tune it into a new --out with --init-from."
            )
        else:
            remedy = "Choose another --out, or pass --overwrite to replace it."
        storage.check_vacant(folder, remedy)
