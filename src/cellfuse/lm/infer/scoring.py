"""Scores of lines and of their words."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.splitting import EOS
from ..data.tokenizer import Tokenizer, Word
from .adaptation import AdaptingStream
from .prefixes import score_lines
from .runner import Floats, Ids, Runner, Stream

BITS = 1 / math.log(2)
_BATCH_WINDOWS = 64  # characters in a batch for each token of the window; fewer if a cache keeps features


class LineScore(NamedTuple):
    line: int  # from 1
    logprob: float  # nats
    tokens: int  # scored, so with the closing <eos> unless it was left out
    oov: int
    text: str


class TokenScore(NamedTuple):
    line: int  # from 1
    position: int  # from 1; the subwords of a word share it
    logprob: float  # nats
    surprisal_bits: float
    entropy_bits: float  # of the prediction, before the word or its first subword is seen
    unknown: bool
    token: str  # as it was written


class Scored(NamedTuple):
    """A batch of lines, their tokens laid end to end."""

    first: int  # the number of the first line
    lines: list[str]
    lengths: Ids
    ids: Ids
    unknown: NDArray[np.bool_]
    spelling: list[float]  # what each unknown token paid for it, which `scores` includes
    # [1, N] log-probabilities. With details [3, N]: also entropies, and the first row with words' endings.
    scores: Floats

    def per_line(self, values: NDArray[np.generic]) -> NDArray[np.float64]:
        """Each line's sum of `values`, in float64: a long line would lose digits."""
        sums, filled = np.zeros(len(self.lines)), self.lengths > 0
        starts = self.lengths.cumsum() - self.lengths
        sums[filled] = np.add.reduceat(values, starts[filled], dtype=np.float64)
        return sums


class Scorer:
    """Scores one batch of lines after another, and counts them for messages.

    Each line starts from a zero state fed `start`, by default <eos>. With `context`, it starts instead
    from the state that the lines before left. With `adapt`, the weights learn from all that was scored.
    A token that becomes <unk> pays for its spelling too.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        *,
        eos: bool = True,
        context: bool = False,
        adapt: bool = False,
        source: str = "the text",
        start: int | None = None,
    ) -> None:
        if context and runner.reset_id is not None:
            raise ValueError(
                "This model was trained with context 'sentence', so it never learned to use earlier lines. "
                "Score without context, or put the context on the same line."
            )
        self.runner, self.tokenizer, self.source = runner, tokenizer, source
        self.eos = eos and tokenizer.splitter.line_ends
        self.start = tokenizer.eos_id if start is None else start
        self.context = context
        self.learner = AdaptingStream(runner, self.start) if adapt else None
        self.stream = Stream(runner, self.start) if context else None
        self.line = 1

    def score(self, lines: list[str], details: bool = False) -> Scored:
        (ids, unknown), lengths = self.tokenizer.encode_lines(lines, self.source, self.line)
        self.tokenizer.warn_of_unfamiliar_forms(lines)
        ends = lengths.cumsum()
        looks_past_text = self.eos or self.context or self.learner is not None or details
        closed = looks_past_text and self.tokenizer.splitter.line_ends
        if closed:
            ids, unknown = np.insert(ids, ends, self.tokenizer.eos_id), np.insert(unknown, ends, False)
            lengths = lengths + 1
        scores = self._read(ids, lengths, details)
        spelling = []
        if unknown.any():
            affected = np.unique(lengths.cumsum().searchsorted(np.flatnonzero(unknown), "right"))
            spelling = self.tokenizer.spelling_log_probs(lines[i] for i in affected)
            scores[0, unknown] += spelling
        if details:
            scores[2] = scores[0] + self._word_endings(ids, scores[2])
        if closed and not self.eos:
            ends = lengths.cumsum() - 1
            ids, unknown, scores = np.delete(ids, ends), np.delete(unknown, ends), np.delete(scores, ends, 1)
            lengths = lengths - 1
        self.line += len(lines)
        return Scored(self.line - len(lines), lines, lengths, ids, unknown, spelling, scores)

    def _word_endings(self, ids: Ids, starts_word: Floats) -> Floats:
        """What to add to tokens' log-probabilities so that each word pays for its own end.

        A subword carries the space before it, so the probability that a word has ended is part of the next
        word's first token. It is moved back by one token (Pimentel and Meister, 2024).
        """
        in_line = np.roll(ids, 1) != self.tokenizer.eos_id  # every line is closed, the last one too
        moved = np.where(self.runner.word_starts[ids] & in_line, starts_word, 0)
        return np.roll(moved, -1) - moved

    def _read(self, ids: Ids, lengths: Ids, details: bool) -> Floats:
        if self.learner:
            restarts = np.zeros(len(ids), np.bool_)
            restarts[(lengths.cumsum() - lengths)[lengths > 0]] = not self.context
            return self.learner.read(ids, details, restarts)
        if self.stream:
            return self.stream.read(ids, details)
        if len(lengths) == 1:  # nothing to share
            return Stream(self.runner, self.start).read(ids, details)
        inputs, starts = np.roll(ids, 1), (lengths.cumsum() - lengths)[lengths > 0]
        inputs[starts] = self.start
        if self.runner.reset_id is not None:  # a line end inside a text
            starts = np.union1d(starts, np.flatnonzero(inputs == self.runner.reset_id))
        return score_lines(self.runner, inputs, ids, np.diff(starts, append=len(ids)), details)

    def line_scores(self, lines: list[str], shown: Sequence[str] = ()) -> Iterator[LineScore]:
        """`shown` are the texts to put in the rows, if not `lines` themselves."""
        batch = self.score(lines)
        logprobs, oov = batch.per_line(batch.scores[0]), batch.per_line(batch.unknown).astype(int)
        numbers = range(batch.first, self.line)
        texts = shown or lines
        if self.tokenizer.verbatim:  # it was scored, but as part of the line's end
            texts = [text.removesuffix("\r") for text in texts]
        return map(LineScore, numbers, logprobs.tolist(), batch.lengths.tolist(), oov.tolist(), texts)

    def token_scores(self, lines: list[str], subwords: bool = False) -> Iterator[TokenScore]:
        """A row for each word with its ending, or for each character, or for each subword as it stands."""
        batch, tokenizer = self.score(lines, details=True), self.tokenizer
        # In slices, so that a very long line never becomes a list.
        slices = range(0, len(batch.ids), self.runner.window)
        subwords = subwords and tokenizer.kind == "bpe"
        columns = batch.scores[[0 if subwords else 2, 1]].T
        scores = chain.from_iterable(columns[at : at + self.runner.window].tolist() for at in slices)
        closing = [Word(EOS, (tokenizer.eos_id,), False)] if self.eos else []
        for number, text in enumerate(lines, batch.first):
            for position, (spelling, ids, unknown) in enumerate(chain(tokenizer.words(text), closing), 1):
                if subwords:
                    parts = [(tokenizer.tokens[i], 1, unknown and i == tokenizer.unk_id) for i in ids]
                else:
                    parts = [(spelling, len(ids), unknown)]
                for token, count, missing in parts:
                    logprob, entropy = next(scores)
                    for _ in range(count - 1):
                        logprob += next(scores)[0]
                    yield TokenScore(
                        number, position, logprob, -logprob * BITS, entropy * BITS, missing, token
                    )

    def batches(self, lines: Iterable[str], more: Callable[[], bool] | None = None) -> Iterator[list[str]]:
        """Lines in batches of bounded size. A batch also ends when `more` says that no input is waiting."""
        batch: list[str] = []
        size, most = 0, self.runner.window * _BATCH_WINDOWS // (4 if self.runner.cache else 1)
        try:
            for line in lines:
                if batch and size + len(line) > most:
                    yield batch
                    batch, size = [], 0
                batch.append(line)
                size += len(line) + 16  # or a file of empty lines would be one batch
                if more and not more():
                    yield batch
                    batch, size = [], 0
        except ValueError:
            if batch:  # the lines before a bad one still get their scores
                yield batch
            raise
        if batch:
            yield batch
