"""Reranking a recogniser's hypotheses with a language model."""

import dataclasses
import math
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.nbest import Hypothesis
from ..data.splitting import Splitter, has_unspaced_script
from .language_model import LanguageModel
from .scoring import Scorer

_WORSE_IN_CAPITALS = 1.25
_LITERAL_UNK = 16.0  # nats: the probability of <unk>, shared among ten million words


@dataclasses.dataclass(frozen=True)
class Weights:
    """total = first-pass score + weight · model score + word_bonus · words

    model score = logprob − unigram_discount · logprob without context − unk_penalty · unknown words

    The first pass already knows which words are common. The discount keeps that from counting twice, as in
    the density ratio of McDermott et al. (2019). Without context, the model's logits are its output bias.
    `logprob` already holds the spelling of unknown words. A literal <unk> has none, and yet stands for every
    missing word at once, so it loses 16 nats more.
    """

    weight: float = 0.3
    word_bonus: float = 0.0
    unk_penalty: float = 0.0
    unigram_discount: float = 0.0

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, dataclasses.astuple(self))):
            raise ValueError(f"The weights must be finite; got {self}.")


class Ranked(NamedTuple):
    utterance: str
    rank: int  # in the first pass
    score: float  # of the first pass
    logprob: float  # of the model, in nats
    unknown: int
    total: float
    text: str


class ErrorRates(NamedTuple):
    """Word error rates, as fractions of the references' words. Case is ignored."""

    before: float
    after: float
    oracle: float  # the best that any choice from the lists can do
    utterances: int
    words: int


class CharacterErrorRates(ErrorRates):
    """The same for a script without spaces. `words` counts characters, and spaces are ignored."""


class _Lists:
    """Lists of the given sizes, laid end to end. Padded to a table, one long list would slow all."""

    def __init__(self, sizes: NDArray[np.int64]) -> None:
        self.sizes, self.starts = sizes, sizes.cumsum() - sizes
        self.owners = np.repeat(np.arange(len(sizes)), sizes)

    def argmax(self, values: NDArray[Any]) -> NDArray[np.int64]:
        """The place of each list's first largest value."""
        tops = np.flatnonzero(~(values < np.maximum.reduceat(values, self.starts).repeat(self.sizes)))
        return tops if len(tops) == len(self.starts) else tops[tops.searchsorted(self.starts)]

    def mean(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.add.reduceat(values, self.starts) / self.sizes


class _Judged(NamedTuple):
    """The lists that have a reference."""

    lists: _Lists
    places: NDArray[np.int64]  # of their hypotheses among all
    errors: NDArray[np.int64]  # of each hypothesis, in words
    words: int  # of the references
    by_character: bool


class Rescorer:
    """Scores the hypotheses once; ranking, tuning and error rates then cost no further model time."""

    def __init__(
        self, model: LanguageModel, hypotheses: Iterable[Hypothesis], *, allow_unknown: bool = False
    ) -> None:
        lists: dict[str, list[Hypothesis]] = {}
        for hypothesis in map(Hypothesis._make, hypotheses):
            lists.setdefault(hypothesis.utterance, []).append(hypothesis)
        if not lists:
            raise ValueError("There are no hypotheses to rescore.")
        self.hypotheses = [one for some in lists.values() for one in sorted(some, key=lambda one: one.rank)]
        self._utterances, self._lists = list(lists), _Lists(np.array([len(some) for some in lists.values()]))
        self._scores = np.array([one.score for one in self.hypotheses], np.float64)
        self._errors: dict[tuple[int, str, bool], list[int]] = {}
        firsts = self._lists.starts
        slopes = np.sign(self._scores[firsts + self._lists.sizes - 1] - self._scores[firsts])
        if slopes.sum() > 0:
            raise ValueError(
                "In most lists the first rank scores below the last, so the scores look like costs. "
                "Negate them: higher must mean better."
            )

        texts = [one.text for one in self.hypotheses]
        sample = [texts[i] for i in firsts[:: -(-len(lists) // 1000)]]
        if not allow_unknown:
            _check_known(model, sample)
        scorer = Scorer(model.runner, model.tokenizer, source="the hypotheses")
        columns, unigrams = [], model.runner.bias.log_softmax(0).cpu().numpy()
        for batch in map(scorer.score, scorer.batches(texts)):
            unks = np.isin(batch.ids, model.tokenizer.unk_ids)
            alone = unigrams[batch.ids]
            alone[batch.unknown] += batch.spelling
            columns.append(list(map(batch.per_line, (batch.scores[0], alone, unks, unks & ~batch.unknown))))
        self._logprobs, self._alone, self._unknown, self._literal = np.concatenate(columns, axis=1)
        if model.tokenizer.splitter.spoken:  # punctuation is not read, so it earns no bonus
            texts = [" ".join(model.tokenizer.splitter.units(text)) for text in texts]
        unspaced = [has_unspaced_script(" ".join(one.text for one in some)) for some in lists.values()]
        by_character = np.repeat(unspaced, self._lists.sizes).tolist()
        self._words = np.array([len(plain.split()) for plain in map(_plain, texts, by_character)])

    def _totals(self, weights: Weights) -> NDArray[np.float64]:
        penalties = _LITERAL_UNK * self._literal + weights.unk_penalty * self._unknown
        model_scores = self._logprobs - weights.unigram_discount * self._alone - penalties
        return self._scores + weights.weight * model_scores + weights.word_bonus * self._words

    def ranked(self, weights: Weights | None = None, keep: int | None = None) -> list[Ranked]:
        """Each utterance's hypotheses, or the `keep` best of them, best first. Ties keep their order."""
        totals = self._totals(weights or Weights())
        order = np.lexsort((-totals, self._lists.owners))
        rows = []
        for i in (i for some in np.split(order, self._lists.starts[1:]) for i in some[:keep].tolist()):
            utterance, rank, score, text = self.hypotheses[i]
            logprob, unknown = self._logprobs.item(i), int(self._unknown[i])
            rows.append(Ranked(utterance, rank, score, logprob, unknown, totals.item(i), text))
        return rows

    def best(self, weights: Weights | None = None) -> dict[str, str]:
        """The winning text of each utterance."""
        return {row.utterance: row.text for row in self.ranked(weights, 1)}

    def error_rates(self, references: Mapping[str, str], weights: Weights | None = None) -> ErrorRates:
        """Over the utterances that have both a list and a reference."""
        lists, places, errors, words, by_character = self._judge(references)
        totals = self._totals(weights or Weights())[places]
        choices = lists.starts, lists.argmax(totals), lists.argmax(-errors)
        before, after, oracle = (int(errors[chosen].sum()) / words for chosen in choices)
        return (CharacterErrorRates if by_character else ErrorRates)(
            before, after, oracle, len(lists.sizes), words
        )

    def tune(
        self,
        references: Mapping[str, str],
        *,
        weight: float | None = None,
        word_bonus: float | None = None,
        unk_penalty: float | None = None,
        unigram_discount: float | None = None,
    ) -> Weights:
        """The mildest weights on a grid that make the fewest errors. Those given are held fixed."""
        lists, places, errors, *_ = self._judge(references)
        # Recognisers score on very different scales.
        gaps = self._scores[places] - lists.mean(self._scores[places])[lists.owners]
        scale = float(f"{np.sqrt(lists.mean(gaps**2)).mean() or 1.0:.1g}")
        ladder = [
            round(scale * step * 10.0**power, 9) for power in (-2, -1, 0) for step in (1, 1.5, 2, 3, 4, 5, 7)
        ]
        weights = [0.0, *ladder] if weight is None else [weight]
        bonuses = (
            [0.0, *(sign * step for step in ladder[7:] for sign in (1, -1))]
            if word_bonus is None
            else [word_bonus]
        )
        penalties = [0.0, 2.0, 4.0, 8.0, 16.0] if unk_penalty is None else [unk_penalty]
        penalties = penalties if self._unknown.any() else penalties[:1]
        discounts = [0.0, 0.3, 0.5, 0.7, 0.9] if unigram_discount is None else [unigram_discount]
        words, results = self._words[places].astype(np.float64), {}
        for discount, penalty, w in product(discounts, penalties, weights):
            totals = self._totals(Weights(w, 0.0, penalty, discount))[places]
            for bonus in bonuses:
                results[w, bonus, penalty, discount] = errors[lists.argmax(totals + bonus * words)].sum()
        return Weights(*min(results, key=results.__getitem__))

    def _judge(self, references: Mapping[str, str]) -> _Judged:
        import jiwer

        known = {_composed(name): text for name, text in references.items()}  # macOS decomposes file names
        names = map(_composed, self._utterances)
        truths = {row: known[name] for row, name in enumerate(names) if name in known}
        by_character = has_unspaced_script(" ".join(islice(truths.values(), 1000)))
        truths = {row: _plain(truth, by_character) for row, truth in truths.items()}
        if not truths:
            raise ValueError(
                f"No reference belongs to an utterance of the lists. Those have names like "
                f"{self._utterances[0]!r}, the references like {next(iter(references), '')[:60]!r}. "
                "A reference is a name, a tab and the text."
            )
        if not (words := sum(len(truth.split()) for truth in truths.values())):
            raise ValueError("The references hold no words. A reference is a name, a tab and the text.")
        starts, sizes = self._lists.starts, self._lists.sizes
        firsts = [self.hypotheses[starts[row]].text for row in truths]
        for mark in "▁", "Ġ", "|":  # between words, as SentencePiece, GPT-2 and wav2vec write it
            if 2 * sum(mark in text for text in firsts) > len(firsts) and mark not in "".join(
                truths.values()
            ):
                raise ValueError(
                    f"The hypotheses are pieces with {mark!r} between words, and the references are not. "
                    "Decode them to words first."
                )
        keys = [(row, truth, by_character) for row, truth in truths.items()]
        for row, truth, _ in keys - self._errors.keys():
            listed = self.hypotheses[starts[row] : starts[row] + sizes[row]]
            results = (
                jiwer.process_words(*_caseless(truth, _plain(one.text, by_character))) for one in listed
            )
            self._errors[row, truth, by_character] = [
                r.substitutions + r.deletions + r.insertions for r in results
            ]
        errors = np.concatenate([self._errors[key] for key in keys])
        places = np.flatnonzero(np.isin(self._lists.owners, list(truths)))
        return _Judged(_Lists(sizes[list(truths)]), places, errors, words, by_character)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _plain(text: str, by_character: bool) -> str:
    """The words or characters that errors are counted in, between spaces."""
    words = Splitter().normalize(text).replace("’", "'").split()
    return " ".join("".join(words) if by_character else words)


def _caseless(truth: str, text: str) -> tuple[str, str]:
    """In lower case. A word with `I` also matches one with Turkish `ı`, and one with `SS` one with `ß`."""
    lower, merged = Splitter(lowercase=True).normalize, str.maketrans({"ı": "i", "ß": "ss"})
    capitals = (word for word in f"{truth} {text}".split() if "I" in word or "SS" in word)
    either = {lower(word).translate(merged) for word in capitals}

    def folded(line: str) -> str:
        words = lower(line).split()
        return " ".join(plain if (plain := word.translate(merged)) in either else word for word in words)

    return folded(truth), folded(text)


def _check_known(model: LanguageModel, texts: list[str]) -> None:
    splitter, lookup = model.tokenizer.splitter, model.tokenizer.lookup

    def unknown_share(text: str) -> float:
        units = [unit for unit in splitter.units(text) if not unit.isspace()]
        return sum(min(lookup(unit)) < 0 for unit in units) / max(len(units), 1)

    if (share := unknown_share(" ".join(texts))) > 0.5:
        lowered = unknown_share(" ".join(texts).lower())
        remedy = (
            f"Pass --lowercase (in Python, load(..., lowercase=True)), which leaves {lowered:.0%} unknown."
            if lowered <= 0.5
            else "--lowercase does not cure that. Use a model trained on such text, or pass --allow-unknown."
        )
        units = "characters" if splitter.by_character else "words"
        raise ValueError(f"{share:.0%} of the hypotheses' {units} are unknown to the model. {remedy}")

    # A model of characters or subwords can spell capitals, and yet know no word that is written in them.
    # Markers such as <unk> and [noise] stay in lower case.
    letters = "".join(sample := texts[:50])
    if sum(map(str.isupper, letters)) > sum(map(str.islower, letters)):
        written, lowered = (-sum(model.score(some)) for some in (sample, map(str.lower, sample)))
        if written > _WORSE_IN_CAPITALS * lowered:
            raise ValueError(
                f"The hypotheses are in capitals, where the model's loss is {written / lowered:.1f} times "
                "that in lower case. Pass --lowercase (in Python, load(..., lowercase=True)), or go on with "
                "--allow-unknown."
            )
