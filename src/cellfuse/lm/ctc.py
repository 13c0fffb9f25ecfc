"""pyctcdecode's beam search on a model folder. Its own classes make their states by importing kenlm."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel

from .data.splitting import Splitter
from .data.streams import Source
from .kenlm import Model, State

_NATS_PER_CHARACTER = 2.0
_lower = Splitter(lowercase=True).normalize


def _only_case(tokens: Iterable[str]) -> Callable[[str], str] | None:
    """What puts a word in the tokens' letter case, unless they have both. A few strays do not count."""
    letters = set("".join(token for token in tokens if token[:1] not in "<["))
    small, capital = sum(map(str.islower, letters)), sum(map(str.isupper, letters))
    return _lower if 3 * capital <= small else str.upper if 3 * small <= capital else None


class _DecodedWords(Model):
    """Takes words as `labels` spell them. Unless both sides have letter case, a word gets its likeliest."""

    def __init__(self, path: Source, labels: Sequence[str]) -> None:
        super().__init__(path)
        case = _only_case(self.model.tokenizer.tokens)
        self.cases = [case] if case else [_lower, str.capitalize, str.upper] if _only_case(labels) else []

    def key(self, word: str) -> str:
        """The same for all spellings of a word that the model reads alike."""
        return "".join(self.model.tokenizer.splitter.units(_lower(word) if self.cases else word))

    def spellings(self, word: str) -> list[str]:
        """Those that the model knows, or else the first."""
        every = list(dict.fromkeys(case(word) for case in self.cases)) or [word]
        return list(filter(super().__contains__, every)) or every[:1]

    def __contains__(self, word: Any) -> bool:
        return super().__contains__(self.spellings(word)[0])

    def read(self, before: State, word: str) -> tuple[float, State]:
        scored = ((self.BaseScore(before, each, after := State()), after) for each in self.spellings(word))
        return max(scored, key=lambda pair: pair[0])


class _WordScorer(LanguageModel):  # type: ignore[misc]
    def __init__(self, model: _DecodedWords, unigrams: Collection[str] | None, **weights: Any) -> None:
        self.model, self.words = model, None if unigrams is None else set(map(model.key, unigrams))
        super().__init__(model, self.words, **weights)

    def get_start_state(self) -> State:
        write = self.model.BeginSentenceWrite if self.score_boundary else self.model.NullContextWrite
        write(state := State())
        return state

    def score(self, prev_state: State, word: str, is_last_word: bool = False) -> tuple[float, State]:
        """As pyctcdecode weighs an n-gram model's."""
        log10, state = self.model.read(prev_state, word)
        if word and (word not in self.model or (self.words and self.model.key(word) not in self.words)):
            log10 += self.unk_score_offset
        if is_last_word and self.score_boundary:
            log10 += self.model.BaseScore(state, "</s>", State())
        return self.alpha * log10 * math.log(10) + self.beta * bool(word), state

    def score_partial_token(self, partial_token: str) -> float:
        """Without a list of words, a word under way pays in advance, or the search would never end one."""
        if self.words is None:
            return float(-self.alpha * _NATS_PER_CHARACTER * len(partial_token))
        return float(super().score_partial_token(self.model.key(partial_token)))


def build(
    labels: Sequence[str], path: Source | None, unigrams: Collection[str] | None, **weights: Any
) -> BeamSearchDecoderCTC:
    alphabet = Alphabet.build_alphabet(list(labels))
    if path is None:
        return BeamSearchDecoderCTC(alphabet)
    model = _DecodedWords(path, labels)
    if unigrams is None and (tokenizer := model.model.tokenizer).kind == "word":
        unigrams = [token for token in tokenizer.tokens if token not in tokenizer.markers]
    return BeamSearchDecoderCTC(alphabet, _WordScorer(model, unigrams, **weights))
