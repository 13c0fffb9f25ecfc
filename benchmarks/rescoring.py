"""Word error rate and scoring speed of a `--spoken` model, beside KenLM's 4-gram of the same text.

    python benchmarks/rescoring.py runs/spoken data/novels dev_other_all.nbest.tsv.gz dev_other_all.ref.tsv.gz

Needs the package kenlm, and its `lmplz` and `build_binary` on the PATH. The 4-gram is unpruned, and also
learns from the sentences that the model held out. Both are tuned on the references, over the same grid.
"""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import kenlm
import numpy as np
import torch

from cellfuse import lm
from cellfuse.bench.timing import interleave
from cellfuse.lm.data.reading import Reader
from cellfuse.lm.data.sources import find_files


def estimate(splitter, text, binary):
    pieces = (piece for source in find_files(text) for piece in splitter.stream(Reader().blocks(source)))
    arpa = binary.with_suffix(".arpa")
    run = partial(subprocess.run, check=True, capture_output=True)
    run(["lmplz", "--order", "4", "--memory", "2G", "--arpa", arpa], input="".join(pieces).encode())
    run(["build_binary", arpa, binary])
    return kenlm.Model(str(binary))


class NGramRescorer(lm.Rescorer):
    """The same lists and search, with an n-gram's scores in place of the model's."""

    def __init__(self, ngram, model, hypotheses):
        super().__init__(model, hypotheses)
        lines = [model.tokenizer.splitter.units(one.text) for one in self.hypotheses]
        alone = partial(ngram.score, bos=False, eos=False)
        self._logprobs = np.log(10) * np.array([ngram.score(" ".join(words)) for words in lines])
        self._alone = np.log(10) * np.array([sum(map(alone, [*words, "</s>"])) for words in lines])
        self._unknown = np.array([sum(word not in ngram for word in words) for words in lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in "model", "text", "nbest", "references":
        parser.add_argument(name)
    args = parser.parse_args()
    hypotheses, references = lm.read_nbest(args.nbest), lm.read_references(args.references)
    models = {precision: lm.load(args.model, "cpu", precision=precision) for precision in ("float32", "int8")}
    splitter = models["float32"].tokenizer.splitter
    lines = [" ".join(splitter.units(one.text)) for one in hypotheses]
    words = sum(len(line.split()) for line in lines)

    with tempfile.TemporaryDirectory() as folder:
        ngram = estimate(splitter, args.text, binary := Path(folder, "4-gram.bin"))
        sizes = [Path(args.model, "model.safetensors").stat().st_size] * 2 + [binary.stat().st_size]
    rescorers = {name: lm.Rescorer(model, hypotheses) for name, model in models.items()}
    rescorers["KenLM"] = NGramRescorer(ngram, models["int8"], hypotheses)
    calls = [partial(model.score, lines) for model in models.values()]
    timings = interleave([*calls, lambda: list(map(ngram.score, lines))], 10, torch.device("cpu"))

    print(f"{len(lines):,} hypotheses of {words:,} words; {torch.get_num_threads()} threads, KenLM one")
    print("| Model | WER | Without the discount | Seconds | Words a second | MB |\n|---|---|---|---|---|---|")
    for (name, rescorer), timing, size in zip(rescorers.items(), timings, sizes, strict=True):
        tuned = (rescorer.tune(references, unigram_discount=discount) for discount in (None, 0.0))
        rates = " | ".join(f"{rescorer.error_rates(references, weights).after:.2%}" for weights in tuned)
        print(f"| {name} | {rates} | {timing.median:.3g} | {words / timing.median:,.0f} | {size / 1e6:.0f} |")


if __name__ == "__main__":
    main()
