"""Perplexity of a file read as one stream: zero state, batch 1, the first token as context only."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from ..data.reading import Reader
from ..data.sources import Sources, describe, find_files
from ..data.streams import Source
from ..data.tokenizer import Encoded, Tokenizer
from ..model import Network
from .adaptation import AdaptingStream
from .runner import Ids, Runner, Stream

_EMPTY_LINE = re.compile(r"^[^\S\n]*\n", re.MULTILINE)


class Evaluation(NamedTuple):
    perplexity: float
    loss: float  # nats per predicted token
    tokens: int  # predicted, so one fewer than the file has
    oov: int  # tokens replaced by <unk>; a literal <unk> is not one
    bits_per_character: float  # with the spelling of unknown words
    characters: int  # of the predicted text, spaces and line ends included
    perplexity_without_cache: float


def perplexity_of(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def stream_loss(network: Network, ids: Any, *, eos_id: int | None = None) -> tuple[float, int]:
    """The summed nats of a 1-D array of tokens, and the number of predictions."""
    return stream_losses(network, ids, eos_id)[:2]


def stream_losses(network: Network, ids: Any, eos_id: int | None) -> tuple[float, int, float]:
    """`stream_loss`, and then the nats without the cache.

    Given `eos_id`, a network trained with context 'sentence' restarts at each line, as it did then.
    """
    if len(ids) < 2:
        raise ValueError(
            f"Evaluation needs at least two tokens, since the first is only context; got {len(ids)}."
        )
    runner = Runner(network, eos_id if network.config.context == "sentence" else None)
    return _read(runner, [np.asarray(ids)])


def evaluate(
    runner: Runner,
    tokenizer: Tokenizer,
    files: Sources,
    reader: Reader,
    adapt: bool = False,
    allow_unknown: bool = False,
) -> Evaluation:
    """Read files, or standard input for `-`, as one stream in bounded memory."""
    sources, tally = find_files(files), _Tally(tokenizer)
    pieces = _joined(tokenizer, sources, reader)
    nats, tokens, uncached = _read(runner, starmap(tally.add, pieces), adapt)
    if tally.blank or not tokens:
        raise ValueError(
            f"{describe(files)} has no text to predict. It needs at least two tokens: the first is only "
            "context."
        )
    if 2 * tally.oov > tally.words and not allow_unknown:
        raise ValueError(
            f"{tally.oov / tally.words:.0%} of the tokens of {describe(files)} are unknown to the model, "
            "line ends aside, so the perplexity would be that of <unk>. If the model knows only lower case, "
            "pass --lowercase. Or go on with --allow-unknown."
        )
    loss, bits = nats / tokens, (nats - tally.spelling) / math.log(2)
    per_character = bits / max(tally.characters, 1)
    without_cache = perplexity_of(uncached / tokens)
    return Evaluation(
        perplexity_of(loss), loss, tokens, tally.oov, per_character, tally.characters, without_cache
    )


def _joined(tokenizer: Tokenizer, sources: list[Source], reader: Reader) -> Iterator[tuple[str, Encoded]]:
    """Verbatim text leaves a last line open, which must not run on into the next file."""
    last, end = "\n", "\n"
    for source in sources:
        for at, (text, encoded) in enumerate(tokenizer.encode_file(source, reader.for_file(source, sources))):
            end = "\r\n" if "\r\n" in text else end
            if tokenizer.verbatim and at == 0 and last != "\n":
                yield end, tokenizer.encode(end)
            yield text, encoded
            last = text[-1]


class _Tally:
    """Counts over the pieces of a text. The first token, which is not predicted, costs nothing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.blank, self.begun = tokenizer, True, False
        self.oov = self.words = self.characters = 0
        self.spelling, self.open_line = 0.0, ""

    def add(self, text: str, encoded: Encoded) -> Ids:
        (ids, unknown), tokenizer = encoded, self.tokenizer
        self.blank &= text.isspace()
        self.oov += int(unknown.sum())
        self.words += int((ids != tokenizer.eos_id).sum())
        self.characters += self._count_characters(text)
        first = len(ids) > 0 and not self.begun
        if unknown.any():
            self.spelling += sum(tokenizer.spelling_log_probs([text])[int(first and unknown[0]) :])
        if first:
            self.characters -= 1 if tokenizer.splitter.by_character else len(tokenizer.decode([ids[0]]))
            self.begun = True
        return ids

    def _count_characters(self, text: str) -> int:
        splitter = self.tokenizer.splitter
        text = splitter.normalize(text)
        if splitter.by_character or splitter.keep_whitespace:
            return len(text)
        # A word and one space or line end: the model does not predict any further white space.
        words, empty = text.split(), _EMPTY_LINE.findall(self.open_line + text)
        self.open_line = (self.open_line + text).rpartition("\n")[2].strip()[:1]
        return len("".join(words)) + len(words) + len(empty)


def _read(runner: Runner, pieces: Iterable[Ids], adapt: bool = False) -> tuple[float, int, float]:
    stream, nats, count = None, 0.0, 0
    for ids in _windows(pieces, runner.window):
        if stream is None:
            stream, ids = (AdaptingStream if adapt else Stream)(runner, ids[0]), ids[1:]
        nats, count = nats - float(stream.read(ids).sum(dtype=np.float64)), count + len(ids)
    return nats, count, stream.nats_without_cache if stream and runner.cache else nats


def _windows(pieces: Iterable[Ids], size: int) -> Iterator[Ids]:
    """The same windows however the text arrives, so that even the rounding is the same."""
    rest = np.empty(0, np.int64)
    for piece in pieces:
        rest = np.concatenate([rest, piece]) if len(rest) else piece
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if len(rest):
        yield rest
