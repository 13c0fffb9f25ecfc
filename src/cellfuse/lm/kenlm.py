"""KenLM's Python interface: replace `import kenlm` with `from cellfuse.lm import kenlm`.

Scores are base-10 logarithms, and words lie between ASCII white space, whatever the model's tokens.
"""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from .data.splitting import UNK_SPELLINGS
from .data.streams import Source
from .infer.evaluation import perplexity_of
from .infer.language_model import load
from .infer.scoring import Scorer
from .infer.states import States

_LN_10 = math.log(10)
_BOUNDARIES = ("<s>", "</s>")


@dataclass(unsafe_hash=True)
class _Context:
    """Tokens that were read. A search drops most contexts, so the last step waits until it is needed."""

    tokens: tuple[int, ...]
    before: States | None = field(compare=False, repr=False)
    starts_line: bool = False

    @cached_property
    def states(self) -> States:
        assert self.before is not None
        return self.before.advance(self.tokens[-1:])


@dataclass(unsafe_hash=True)
class State:
    """A sentence so far, which the model's calls write. Two are equal if they have read the same tokens."""

    context: _Context | None = None
    paid: float = field(default=0.0, compare=False)  # nats, by the last word, for its ending
    length: int = field(default=0, compare=False)  # in words, with <s>


LoadMethod = IntEnum("LoadMethod", "LAZY POPULATE_OR_LAZY POPULATE_OR_READ READ PARALLEL_READ", start=0)
ARPALoadComplain = IntEnum("ARPALoadComplain", "ALL EXPENSIVE NONE", start=0)


@dataclass
class Config:
    """How KenLM loads its files. None of it changes a score, and a model folder has no use for it."""

    load_method: int = LoadMethod.POPULATE_OR_READ
    show_progress: bool = True
    arpa_complain: int = ARPALoadComplain.ALL


class FullScoreReturn(NamedTuple):
    log_prob: float
    ngram_length: int
    oov: bool


class Model:
    """`path` is a model folder; keywords go to `lm.load`."""

    # The context has no limit, but decoders may merge hypotheses that end in the same order - 1 words.
    order = 6

    def __init__(self, path: Source | bytes, config: Config | None = None, **options: Any) -> None:
        self.path = os.fsencode(os.path.abspath(path))
        self.model = load(os.fsdecode(path), **options)

    def score(self, sentence: str | bytes, bos: bool = True, eos: bool = True) -> float:
        """The log10 probability of a sentence. Without `bos`, it starts as in the middle of one."""
        starts, words = _opened(sentence)
        # Without <eos>, the last word still has to pay for its ending.
        batch = self._scorer(bos or starts > 0, eos).score(["".join(_spaced(words))], details=not eos)
        return float(batch.scores[-1].sum(dtype=np.float64)) / _LN_10

    def full_scores(
        self, sentence: str | bytes, bos: bool = True, eos: bool = True
    ) -> Iterator[tuple[float, int, bool]]:
        """(log10 probability, n-gram length, is unknown) for each word and then the sentence's end.

        The n-gram is the whole sentence so far, since the model has no shorter one to back off to.
        """
        starts, words = _opened(sentence)
        yield from ((0.0, 1 + bos + place, False) for place in range(starts))
        scorer = self._scorer(bos or starts > 0, eos)
        scores = scorer.score(["".join(texts := _spaced(words))], details=True).scores[-1]
        ends = self.model.tokenizer.encode_lines([*map(self._alone, texts), *["\n"] * eos])[1].cumsum()
        parts = zip(words + ["</s>"] * eos, np.split(scores, ends), strict=False)
        for length, (word, part) in enumerate(parts, 1 + bos + starts):
            yield float(part.sum(dtype=np.float64)) / _LN_10, length, not self._knows(word)

    def perplexity(self, sentence: str | bytes) -> float:
        """Per word, the sentence's end counting as one."""
        return perplexity_of(-self.score(sentence) * _LN_10 / (len(_words(sentence)) + 1))

    def BeginSentenceWrite(self, state: State) -> None:
        state.context, state.paid, state.length = self._first_contexts[True], 0.0, 1

    def NullContextWrite(self, state: State) -> None:
        state.context, state.paid, state.length = self._first_contexts[False], 0.0, 0

    def BaseScore(self, in_state: State, word: str | bytes, out_state: State) -> float:
        """What `full_scores` gives for `word` after `in_state`. An empty word costs and changes nothing."""
        if (context := in_state.context) is None:
            raise ValueError("The state is empty. Start it with BeginSentenceWrite or NullContextWrite.")
        tokenizer, runner, paid, nats = self.model.tokenizer, self.model.runner, in_state.paid, 0.0
        for each in (words := _words(word)):
            if each == "<s>" and len(context.tokens) == 1:
                context = self._first_contexts[True]
                continue
            text = self._alone("\n" if each in _BOUNDARIES else " " * (not context.starts_line) + each)
            ids, unknown = tokenizer.encode(text)
            nats += sum(tokenizer.spelling_log_probs([text])) if unknown.any() else 0.0
            for token in ids.tolist():
                nats += context.states.log_probs[0, token].item()
                context = _Context((*context.tokens, token), context.states, token == tokenizer.eos_id)
            paid = 0.0
            if tokenizer.subwords and not context.starts_line:
                paid = (context.states.log_probs[0] + runner.word_start_mask.log()).logsumexp(0).item()
        nats += paid - in_state.paid
        out_state.context, out_state.paid, out_state.length = context, paid, in_state.length + len(words)
        return nats / _LN_10

    def BaseFullScore(self, in_state: State, word: str | bytes, out_state: State) -> FullScoreReturn:
        return FullScoreReturn(self.BaseScore(in_state, word, out_state), out_state.length, word not in self)

    @cached_property
    def _first_contexts(self) -> dict[bool, _Context]:
        """With and without `bos`."""
        contexts = {}
        for bos in (True, False):
            start = self._scorer(bos, eos=True).start
            contexts[bos] = _Context((start,), None, starts_line=True)
            contexts[bos].states = States.after(self.model.runner, [np.array([start])])
        return contexts

    def _alone(self, text: str) -> str:
        """A word of `_spaced`, to be encoded by itself. Only characters count the space before it."""
        return text if self.model.tokenizer.splitter.by_character else text.removeprefix(" ")

    def __contains__(self, word: str | bytes) -> bool:
        words = _words(word)
        return len(words) == 1 and len(_bytes(word)) == len(_bytes(words[0])) and self._knows(words[0])

    def _knows(self, word: str) -> bool:
        if word in (*_BOUNDARIES, *UNK_SPELLINGS):
            return word in _BOUNDARIES
        tokenizer = self.model.tokenizer
        if tokenizer.kind == "word" and word.split() != [word]:  # with a no-break space, say
            return False
        ids = [i for unit in tokenizer.splitter.units(word) for i in tokenizer.lookup(unit)]
        return bool(ids) and min(ids) >= 0 and tokenizer.unk_id not in ids

    def _scorer(self, bos: bool, eos: bool) -> Scorer:
        """A recurrent model has no empty context, so the most neutral token stands in for it."""
        tokenizer = self.model.tokenizer
        neutral = " " if tokenizer.splitter.by_character else "," if tokenizer.splitter.lossless else "<unk>"
        start = None if bos else tokenizer.index.get(neutral, tokenizer.unk_id)
        return Scorer(self.model.runner, tokenizer, eos=eos, start=start)


def _bytes(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def _words(sentence: str | bytes) -> list[str]:
    """KenLM splits bytes, and takes any."""
    return [word.decode(errors="surrogateescape") for word in _bytes(sentence).split()]


def _opened(sentence: str | bytes) -> tuple[int, list[str]]:
    """The number of `<s>` that lead the sentence, which cost nothing, and the words after them."""
    rest = list(dropwhile("<s>".__eq__, words := _words(sentence)))
    return len(words) - len(rest), rest


def _spaced(words: list[str]) -> list[str]:
    """Each word with the space before it, and a line end for a sentence boundary."""
    return [
        "\n" if word in _BOUNDARIES else word if before in _BOUNDARIES else " " + word
        for before, word in zip(["<s>", *words], words, strict=False)
    ]


def build_ctcdecoder(
    labels: Sequence[str],
    kenlm_model_path: Source | None = None,
    unigrams: Collection[str] | None = None,
    alpha: float = 0.5,
    beta: float = 1.5,
    unk_score_offset: float = -10.0,
    lm_score_boundary: bool = True,
) -> Any:
    """pyctcdecode's function, with a model folder for its path. A model of words supplies its `unigrams`."""
    from .ctc import build  # pyctcdecode is optional

    weights = {"alpha": alpha, "beta": beta, "unk_score_offset": unk_score_offset}
    return build(labels, kenlm_model_path, unigrams, score_boundary=lm_score_boundary, **weights)


LanguageModel = Model  # KenLM has both names
