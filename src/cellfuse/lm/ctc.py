"""pyctcdecode's beam search on a model folder. Its own classes make their states by importing kenlm."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel

from .data.streams import Source
from .kenlm import Model, State
from .storage import read_config, read_tokenizer

_NATS_PER_CHARACTER = 2.0


class _WordScorer(LanguageModel):  # type: ignore[misc]
    def __init__(self, model: Model, unigrams: Collection[str] | None, **weights: Any) -> None:
        super().__init__(model, unigrams, **weights)
        self.model, self.words = model, None if unigrams is None else set(unigrams)

    def get_start_state(self) -> State:
        write = self.model.BeginSentenceWrite if self.score_boundary else self.model.NullContextWrite
        write(state := State())
        return state

    def score(self, prev_state: State, word: str, is_last_word: bool = False) -> tuple[float, State]:
        """As pyctcdecode weighs an n-gram model's."""
        log10 = self.model.BaseScore(prev_state, word, state := State())
        if word and (word not in self.model or (self.words and word not in self.words)):
            log10 += self.unk_score_offset
        if is_last_word and self.score_boundary:
            log10 += self.model.BaseScore(state, "</s>", State())
        return self.alpha * log10 * math.log(10) + self.beta * bool(word), state

    def score_partial_token(self, partial_token: str) -> float:
        """Without a list of words, a word under way pays in advance, or the search would never end one."""
        if self.words is None:
            return float(-self.alpha * _NATS_PER_CHARACTER * len(partial_token))
        return float(super().score_partial_token(partial_token))


def build(
    labels: Sequence[str], path: Source | None, unigrams: Collection[str] | None, **weights: Any
) -> BeamSearchDecoderCTC:
    alphabet = Alphabet.build_alphabet(list(labels))
    if path is None:
        return BeamSearchDecoderCTC(alphabet)
    tokenizer = read_tokenizer(path, read_config(path))
    letters = "".join(label for label in labels if label[:1] not in "<[")
    lower = sum(map(str.islower, tokenizer.tokens)) > len(tokenizer) // 4
    model = Model(path, lowercase=letters.isupper() and lower)
    if unigrams is None and tokenizer.kind == "word":
        unigrams = [token for token in tokenizer.tokens if token not in tokenizer.markers]
    if unigrams is not None and (letters.isupper() or letters.islower()):
        unigrams = list(map(str.upper if letters.isupper() else str.lower, unigrams))
    return BeamSearchDecoderCTC(alphabet, _WordScorer(model, unigrams, **weights))
