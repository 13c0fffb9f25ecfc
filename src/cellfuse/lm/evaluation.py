"""Perplexity of a file read as one stream: zero state, batch 1, the first token as context only."""

import math
from typing import Any, NamedTuple

import numpy as np

from .model import Network
from .runner import Runner, Stream
from .text import Source, name_of, read_blocks
from .tokenizer import Tokenizer


class Evaluation(NamedTuple):
    perplexity: float
    loss: float  # nats per predicted token
    tokens: int  # predicted, so one fewer than the file has
    oov: int  # tokens replaced by <unk>; a literal <unk> is not one
    bits_per_character: float
    characters: int  # of the predicted text, spaces and line ends included


def perplexity_of(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


def stream_loss(network: Network, ids: Any, *, eos_id: int | None = None) -> tuple[float, int]:
    """The summed nats of a 1-D array of tokens, and the number of predictions.

    Given `eos_id`, a network trained with context 'sentence' restarts at each line, as it did then.
    """
    if len(ids) < 2:
        raise ValueError(
            f"Evaluation needs at least two tokens, since the first is only context; got {len(ids)}."
        )
    ids, training = np.asarray(ids), network.training
    try:
        runner = Runner(network.eval(), eos_id if network.config.context == "sentence" else None)
        stream = Stream(runner, ids[0])
        nats = sum(_nats(stream, ids[at : at + runner.window]) for at in range(1, len(ids), runner.window))
    finally:
        network.train(training)
    return nats, len(ids) - 1


def evaluate(runner: Runner, tokenizer: Tokenizer, source: Source) -> Evaluation:
    """Read a file, or standard input for `-`, in bounded memory."""
    stream, name, line = None, name_of(source), 1
    nats, tokens, oov, characters, blank = 0.0, 0, 0, 0, True
    for piece in tokenizer.splitter.stream(read_blocks(source, tokenizer.verbatim)):
        ids, unknown = tokenizer.encode(piece, name, line)
        line += piece.count("\n")
        oov += int(unknown.sum())
        characters += len(tokenizer.splitter.normalize(piece))
        blank = blank and piece.isspace()
        if stream is None and len(ids):
            characters -= 1 if tokenizer.splitter.by_character else len(tokenizer.decode([ids[0]]))
            stream, ids = Stream(runner, ids[0]), ids[1:]
        if stream is not None:
            nats += _nats(stream, ids)
            tokens += len(ids)
    if blank or not tokens:
        raise ValueError(
            f"{name} has no text to predict. It needs at least two tokens: the first is only context."
        )
    characters = max(characters, 1)
    return Evaluation(
        perplexity_of(nats / tokens), nats / tokens, tokens, oov, nats / math.log(2) / characters, characters
    )


def _nats(stream: Stream, ids: Any) -> float:
    return -float(stream.read(ids).sum(dtype=np.float64))
