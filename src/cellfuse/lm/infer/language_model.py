"""A trained model, ready to use."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch

from ...ops import Precision, check_precision
from .. import storage
from ..config import Config
from ..data.reading import Reader, strings_of
from ..data.sources import Sources
from ..data.streams import Source
from ..data.tokenizer import Tokenizer
from ..devices import pick_device
from ..limits import check_memory
from ..model import Network
from .evaluation import Evaluation, evaluate, perplexity_of
from .runner import Runner
from .sampling import Sampler
from .scoring import LineScore, Scorer, TokenScore
from .states import States


def load(
    folder: Source,
    device: str | torch.device = "auto",
    *,
    precision: Precision = "float32",
    lowercase: bool = False,
    cache: bool = True,
    trust_code: bool = False,
) -> "LanguageModel":
    """Open a model folder.

    `precision` is that of `cellfuse.freeze`, for the cells and the output layer.
    `lowercase` lower-cases all input, which a model trained with that option does anyway. A model on a
    user's own cell imports that cell's module, and so needs `trust_code`. Without `cache`, the model's
    neural cache is left out, as in its ONNX graph.
    """
    device, precision = pick_device(device), check_precision(precision)
    network, tokenizer = storage.read(folder, trust_code=trust_code)
    if device.type != "cpu":
        check_memory(network.config, device)
    if not cache:
        network.config = network.config.replace(cache_size=0)
    if lowercase:
        tokenizer = Tokenizer(network.config.replace(lowercase=True), tokenizer.tokens, tokenizer.bpe_model)
    return LanguageModel(network.to(device), tokenizer, precision)


class LanguageModel:
    """A network and its tokenizer. Text goes in raw; log-probabilities come out in nats.

    A line starts from a zero state fed <eos> and, unless `eos=False`, its closing <eos> is scored too.
    A word or character that the vocabulary lacks pays for <unk> and for its spelling.
    With `context=True` each line continues from the one before. With `adapt=True` a copy of the weights
    learns from the text as it is scored, for that call alone. The weights are frozen here: after changing
    those of `network`, make a new `LanguageModel`.
    """

    def __init__(self, network: Network, tokenizer: Tokenizer, precision: Precision = "float32") -> None:
        reset_id = tokenizer.eos_id if network.config.context == "sentence" else None
        self.runner, self.tokenizer = (
            Runner(network.eval(), reset_id, tokenizer.word_starts, precision),
            tokenizer,
        )

    @property
    def network(self) -> Network:
        return self.runner.network

    @property
    def config(self) -> Config:
        return self.network.config

    @overload
    def score(self, text: str, *, eos: bool = True, context: bool = False, adapt: bool = False) -> float: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self, text: Iterable[str], *, eos: bool = True, context: bool = False, adapt: bool = False
    ) -> list[float]: ...
    def score(
        self, text: str | Iterable[str], *, eos: bool = True, context: bool = False, adapt: bool = False
    ) -> Any:
        """The log-probability of a line, or a list of them for several lines, which is much faster."""
        scores = [line.logprob for line in self.line_scores(text, eos=eos, context=context, adapt=adapt)]
        return scores[0] if isinstance(text, str) else scores

    def perplexity(
        self, text: str | Iterable[str], *, eos: bool = True, context: bool = False, adapt: bool = False
    ) -> float:
        """Per token, of what `score` gives, spelling included. `evaluate` has the conventional figure."""
        nats, tokens = 0.0, 0
        for line in self.line_scores(text, eos=eos, context=context, adapt=adapt):
            nats, tokens = nats - line.logprob, tokens + line.tokens
        if not tokens:
            raise ValueError("There is no token to score, so there is no perplexity. Pass some text.")
        return perplexity_of(nats / tokens)

    def line_scores(
        self, text: str | Iterable[str], *, eos: bool = True, context: bool = False, adapt: bool = False
    ) -> Iterator[LineScore]:
        """A record for each line, lazily, so `text` may be an open file of any size."""
        scorer = Scorer(self.runner, self.tokenizer, eos=eos, context=context, adapt=adapt)
        for batch in scorer.batches(self._lines(text)):
            yield from scorer.line_scores(batch)

    def token_scores(
        self,
        text: str | Iterable[str],
        *,
        eos: bool = True,
        context: bool = False,
        adapt: bool = False,
        subwords: bool = False,
    ) -> list[TokenScore]:
        """A record for each word, or each character of a character model. `subwords` lists BPE's pieces."""
        scorer = Scorer(self.runner, self.tokenizer, eos=eos, context=context, adapt=adapt)
        return [
            row for batch in scorer.batches(self._lines(text)) for row in scorer.token_scores(batch, subwords)
        ]

    def evaluate(
        self,
        file: Sources,
        *,
        adapt: bool = False,
        column: str | None = None,
        encoding: str | None = None,
        allow_unknown: bool = False,
    ) -> Evaluation:
        """Read files or folders as one stream from a zero state, its first token as context only.

        The perplexity is the conventional one, in which an unknown word costs only <unk>. Text that is mostly
        unknown is therefore refused, unless `allow_unknown`.
        """
        return evaluate(self.runner, self.tokenizer, file, Reader(column, encoding), adapt, allow_unknown)

    @overload
    def sample(self, prompt: str = "", *, count: None = None, **options: Any) -> str: ...
    @overload
    def sample(self, prompt: str = "", *, count: int, **options: Any) -> list[str]: ...
    def sample(self, prompt: str = "", *, count: int | None = None, **options: Any) -> Any:
        """The prompt and a continuation, or a list of `count` such texts.

        The options are `length`, `lines`, `temperature`, `top_k`, `top_p`, `unk` and `seed`: see `Sampler`.
        """
        steps = list(self.stream(prompt, count=1 if count is None else count, **options))
        texts = [prompt + "".join(step[row] for step in steps) for row in range(count or 1)]
        return texts[0] if count is None else texts

    def stream(self, prompt: str = "", *, count: int | None = None, **options: Any) -> Iterator[Any]:
        """The continuation of `sample` as it is drawn: a string for each step, or a list of `count`."""
        steps = Sampler(**options).generate(
            self.runner, self.tokenizer, prompt, 1 if count is None else count
        )
        return (step[0] for step in steps) if count is None else steps

    def start(self, prompts: str | Sequence[str] = "") -> States:
        """The incremental states at the start of a line, a row after each prompt."""
        (ids, _), lengths = self.tokenizer.encode_lines(list(strings_of(prompts)), "the prompt")
        pieces = np.split(ids, lengths.cumsum())[:-1]
        return States.after(self.runner, [np.append(self.tokenizer.eos_id, piece) for piece in pieces])

    def encode(self, text: str) -> list[int]:
        """The ids that `States.advance` takes. No <eos> is added; its id is `tokenizer.eos_id`."""
        return self.tokenizer.encode(text).ids.tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([int(i) for i in ids])

    def export(self, path: Source, **options: Any) -> float:
        """Write the model as ONNX, once ONNX Runtime agrees with it, and return the difference.

        The graph scores whole sentences, or with `stateful=True` steps through them. The other options are
        `int8`, `overwrite` and `tolerance`, as in `cellfuse.export_onnx`.
        """
        from ..convert.export import export  # the ONNX packages are optional

        if self.config.cache_size:
            warnings.warn(
                "An ONNX graph has no cache, so it scores as `score --no-cache` does.", stacklevel=2
            )
        return export(self.network, self.tokenizer, path, **options)

    def _lines(self, text: str | Iterable[str]) -> Iterator[str]:
        """Without the line ends that iterating over a file leaves on."""
        for line in strings_of(text):
            line = line.removesuffix("\n")
            yield line if self.tokenizer.verbatim else line.removesuffix("\r")
