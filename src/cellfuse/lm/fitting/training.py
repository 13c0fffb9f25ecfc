"""`train`: from a user's text and options to a model folder."""

import dataclasses
import time
from typing import Any

import torch

from ..config import Config
from ..data.corpus import read_corpus
from ..data.reading import Reader
from ..data.sources import Sources, describe, describe_splits, find_splits
from ..data.streams import Source
from . import options
from .distributed import join_ranks
from .loop import Trainer
from .run_folder import RunFolder
from .start import Start


def train(
    data: Sources,
    out: Source,
    preset: str | None = None,
    *,
    config: Source | Config | None = None,
    default_preset: str | None = None,
    column: str | None = None,
    encoding: str | None = None,
    vocab: Source | None = None,
    init_from: Source | None = None,
    resume: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
    device: str = "auto",
    checkpoint_seconds: float = 60,
    quiet: bool = False,
    **fields: Any,
) -> list[dict[str, Any]]:
    """Train a language model on `data`, save it in the folder `out`, and return its lines of metrics.

    `data` is a file, a folder, a list of those, or one of `demo`, `ptb` and `wikitext-2`. `column` names
    the text in tables, and `encoding` that of files without a byte-order mark.
    `fields` are those of `Config`, or `epochs`; they override `config`, a TOML file or a `Config`, which
    overrides `preset`. A new model for which none is named gets `default_preset`, or else `fast`.
    `vocab` is a vocabulary file whose ids are kept, and `init_from` a model to fine-tune. `resume` goes on
    from the checkpoint in `out`, if there is one yet.
    """
    began, reader = time.perf_counter(), Reader(column, encoding)
    asked = options.gather(config, {"preset": preset, **fields})
    preset, trust = asked.pop("preset", None), trust_code or "cell" in asked
    if init_from is not None and vocab is not None:
        raise ValueError("A fine-tuned model keeps its vocabulary. Drop --vocab or --init-from.")

    with RunFolder(out, resume, overwrite) as folder:
        if checkpoint := folder.open():
            start = Start.from_checkpoint(checkpoint, folder.path, preset, asked, reader, vocab, trust)
        elif init_from is not None:
            start = Start.from_model(init_from, folder.path, preset, asked, reader, trust)
        else:
            start = Start.from_scratch(preset or default_preset, asked, reader, vocab)

        # Training seeds PyTorch's generators, and gives the caller's states back at the end.
        with join_ranks(start.device(device)) as ranks, torch.random.fork_rng(ranks.gpus):
            start.check_feasible(ranks)
            files = find_splits(data, start.progress.reader.version)
            corpus = read_corpus(
                files, start.config, start.tokenizer, start.progress.reader, folder.nearest_existing
            )
            corpus = dataclasses.replace(corpus, origin=describe_splits(data, files))
            start.accept(corpus, describe(data), ranks)
            step = start.build_step(corpus, describe(data), ranks, folder.path)

            trainer = Trainer(step, corpus, start.progress, folder, checkpoint_seconds, quiet, began)
            if checkpoint:
                trainer.best_weights = checkpoint.best_weights
            else:
                trainer.claim_folder(trained=init_from is not None)
            return trainer.run()
