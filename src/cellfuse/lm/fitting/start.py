"""Where a run starts: from nothing, from a saved model, or from its own checkpoint."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .. import file_names, storage
from ..config import TUTORIAL_PRESETS, Config
from ..data.corpus import Corpus
from ..data.reading import Reader
from ..data.streams import Source
from ..data.tokenizer import Tokenizer
from ..data.vocabulary import adopt_vocabulary
from ..limits import check_memory
from ..model import Network
from . import options, presets
from .calibration import calibration_of
from .checkpoint import Checkpoint, Progress
from .distributed import Ranks
from .step import TrainStep

_FEWEST_TO_JUDGE = 50  # held-out tokens; a few may be unknown by chance


@dataclasses.dataclass
class Start:
    """All that is known before the text is read. `asked` holds the fields that the user set."""

    config: Config
    asked: dict[str, Any]
    progress: Progress
    tokenizer: Tokenizer | None = None
    network: Network | None = None
    checkpoint: Checkpoint | None = None

    @classmethod
    def from_scratch(
        cls, preset: str | None, asked: dict[str, Any], reader: Reader, vocab: Source | None
    ) -> "Start":
        preset = preset or options.default_preset(asked)
        config = options.for_new_run(preset, asked)
        tokenizer = None if vocab is None else adopt_vocabulary(vocab, config, reader.encoding)
        return cls(config, asked, _first_progress(preset, config, reader), tokenizer)

    @classmethod
    def from_model(
        cls, model: Source, out: Path, preset: str | None, asked: dict[str, Any], reader: Reader, trust: bool
    ) -> "Start":
        if Path(model).resolve() in (out.resolve(), out.resolve() / file_names.BEST):
            raise ValueError(
                f"Fine-tuning into {out} would destroy the model it starts from. Choose another --out."
            )
        config = options.for_fine_tuning(storage.read_config(model), preset, asked)
        network, tokenizer = storage.read(model, trust_code=trust)
        progress = _first_progress(preset, config, reader)
        progress.calibration = calibration_of(network.config)
        return cls(config, asked, progress, tokenizer, network)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        out: Path,
        preset: str | None,
        asked: dict[str, Any],
        reader: Reader,
        vocab: Source | None,
        trust: bool,
    ) -> "Start":
        saved, progress, tokenizer = checkpoint.config, checkpoint.progress, checkpoint.tokenizer
        storage.check_trusted(out, saved, trust)
        if preset not in (None, progress.preset):
            was = f"the preset {progress.preset}" if progress.preset else "no --preset"
            raise ValueError(
                f"The run was started with {was}, so it cannot resume as {preset}. Leave it out."
            )
        config = options.for_resuming(saved, progress.step, progress.vocab_limit, asked)
        if config.minutes != saved.minutes:
            progress.affordable = None
        elif config.max_max_epoch != saved.max_max_epoch and 0 < (progress.affordable or 0) <= progress.step:
            raise ValueError(f"The run has used its {saved.minutes:g} minutes. Raise --minutes too.")
        with suppress(OSError, ValueError):  # the checkpoint alone is enough to resume
            progress.calibration = calibration_of(storage.read_config(out))  # fitted after the last one
        column, encoding = (
            progress.reader.column if reader.column is None else reader.column,
            reader.encoding or progress.reader.encoding,
        )
        progress.reader = dataclasses.replace(progress.reader, column=column, encoding=encoding)
        if vocab is not None and adopt_vocabulary(vocab, config, encoding).tokens != tokenizer.tokens:
            raise ValueError(f"{vocab} is not the vocabulary of the run in {out}. Leave --vocab out.")
        path = out / file_names.CHECKPOINT
        network = storage.build_network(config, checkpoint.weights, path)
        if checkpoint.best_weights:
            storage.check_weights(network, checkpoint.best_weights, path)
        checkpoint.weights = {}  # the network has its own copy
        return cls(config, asked, progress, tokenizer, network, checkpoint)

    def device(self, asked: str) -> str:
        """A run on the CPU stays there: a GPU would round and draw its masks differently."""
        return "cpu" if asked == "auto" and self.progress.device == "cpu" else asked

    def check_feasible(self, ranks: Ranks) -> None:
        """Refuse what cannot work, before a long text is read."""
        ranks.share(self.config.batch_size)
        check_memory(self.config.replace(vocab_size=None), ranks.device, training=True)

    def accept(self, corpus: Corpus, name: str, ranks: Ranks) -> None:
        """Check that `corpus`, called `name`, suits this run, and record it."""
        for split, noun in {"train": "trained", "valid": "validated"}.items():
            if self.progress.checksums.setdefault(split, corpus.checksums[split]) != corpus.checksums[split]:
                raise ValueError(
                    f"{name} is not the text that the run was {noun} on. Resume with that text, "
                    "or fine-tune on this one with --init-from."
                )
        ranks.check_agreement(
            [corpus.checksums["train"], self.progress.step],
            f"The processes see different texts or checkpoints. Give each the same {name} and --out.",
        )
        for split, ids in corpus.ids.items():
            if len(ids) < 2:
                raise ValueError(f"The {split} split of {name} has no token to predict. Use more text.")
            given = self.tokenizer is not None and self.checkpoint is None
            judged = split == "train" or len(ids) >= _FEWEST_TO_JUDGE
            if given and judged and (share := corpus.unknown_share(split)) > 0.5:
                raise ValueError(
                    f"{share:.0%} of the {split} tokens of {name} are unknown to the given vocabulary, so "
                    "the model would learn little but <unk>. Check the text's language and letter case, or "
                    "train a new model without --vocab and --init-from."
                )

    def build_step(self, corpus: Corpus, name: str, ranks: Ranks, out: Path) -> TrainStep:
        """The network and its optimiser, in the state that the run starts from."""
        if not self.asked.get("calibrate", True):
            self.progress.calibration = {}
        config = self._sized(corpus, ranks.device)
        ranks.share(config.batch_size)
        have, need = len(corpus.ids["train"]), config.batch_size * (config.num_steps + 1)
        if have < need:
            raise ValueError(
                f"{name} has {have:,} training tokens, but one batch of {config.batch_size} rows and "
                f"{config.num_steps} steps needs {need:,}. Use more text, or lower --batch-size or "
                "--num-steps."
            )
        check_memory(config, ranks.device, training=True)
        torch.default_generator.manual_seed(config.seed)
        counts = torch.from_numpy(corpus.token_counts())
        network = self.network or Network(config).initialize(counts)
        network.config, network.rnn_mode, self.progress.device = config, config.rnn_mode, ranks.device.type
        step = TrainStep(network.to(ranks.device).train(), corpus.tokenizer.eos_id, ranks, counts)
        if self.checkpoint:
            self.checkpoint.restore_state(step, out)
        return step

    def _sized(self, corpus: Corpus, device: torch.device) -> Config:
        """The config with what follows from the text."""
        config = self.config.replace(tokens=corpus.tokenizer.kind, vocab_size=len(corpus.tokenizer))
        if self.checkpoint:
            return config
        preset = self.progress.preset
        inherits_fast = preset is None and config.optimizer == "muon"  # from the model being fine-tuned
        if preset in presets.SCALING or inherits_fast:
            inherited = (*options.STRUCTURE, "learning_rate", "weight_decay") if self.network else ()
            settled = [*self.asked, *inherited]
            kept = self.network.config.keep_prob if self.network else 0.0
            config = presets.fit(preset or "fast", config, settled, len(corpus.ids["train"]), device, kept)
        return options.stabilized(config, self.asked) if preset else config


def _first_progress(preset: str | None, config: Config, reader: Reader) -> Progress:
    return Progress(preset, config.vocab_size, reader, keep_best=preset not in TUTORIAL_PRESETS)
