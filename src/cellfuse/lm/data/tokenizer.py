"""Text to token ids and back."""

import codecs
import re
import unicodedata
import warnings
from array import array
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..config import Config
from .reading import Reader
from .spelling import CHARACTER_LOG_PROB, SpellingModel
from .splitting import EOS, UNK, UNK_SPELLINGS, Memo, Splitter
from .streams import Source, name_of
from .subwords import WORD_START, Subwords

MISSING = -1  # stands for a token outside the vocabulary until it has been counted


class Encoded(NamedTuple):
    ids: NDArray[np.int64]
    unknown: NDArray[np.bool_]  # where <unk> replaced something; a literal <unk> is not marked


class Word(NamedTuple):
    """A word, or a character for character models."""

    text: str  # as it was written
    ids: tuple[int, ...]  # several only for subwords
    unknown: bool


class Tokenizer:
    """A vocabulary, and the config's rules for cutting text into its tokens."""

    def __init__(self, config: Config, tokens: Sequence[str], bpe_model: bytes | None = None) -> None:
        self.config, self.tokens, self.bpe_model = config, list(tokens), bpe_model
        self.splitter = Splitter.of(config)
        self.kind, self.verbatim = config.tokens, self.splitter.verbatim
        self.index = {token: i for i, token in enumerate(self.tokens)}
        boundary = "\n" if self.verbatim else EOS
        if boundary not in self.index:
            raise ValueError(f"The vocabulary has no {boundary!r}, which the model needs to mark line ends.")
        self.eos_id = self.index[boundary]
        # For a `Reader`: whether a line keeps the CR of a CRLF, and whether a cell keeps its outer spaces.
        self.reading = self.verbatim and "\r" in self.index, self.verbatim or self.splitter.keep_whitespace
        self.unk_ids = [self.index[unk] for unk in UNK_SPELLINGS if unk in self.index and not self.verbatim]
        self.unk_id = self.unk_ids[0] if self.unk_ids else None

        self.markers = {self.splitter.line_end: self.eos_id}  # the units that are not spelled out
        if self.unk_id is not None:
            spellings = UNK_SPELLINGS if self.splitter.version > 1 else (UNK,)
            self.markers |= {unk: self.index.get(unk, self.unk_id) for unk in spellings}
        self.index |= self.markers
        if not self.verbatim:
            for i, token in enumerate(self.tokens):
                self.index.setdefault(unicodedata.normalize("NFC", token), i)
        if self.kind in ("word", "char") and self.splitter.version > 1:
            for token, i in list(self.index.items()):
                for typed, other in ("'’", "’'"):
                    if typed in token:
                        self.index.setdefault(token.replace(typed, other), i)
        self.subwords = Subwords(bpe_model or b"") if self.kind == "bpe" else None
        if self.subwords and len(self.subwords.tokens) != len(self.tokens):
            raise RuntimeError("The subword model is not that of the vocabulary.")
        self._subword_ids, self._spellings = Memo(self._find_subwords), Memo(self._find_spelling)

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.config, self.tokens, self.bpe_model)

    def _find_subwords(self, word: str) -> tuple[int, ...]:
        assert self.subwords
        if word in self.markers:
            return (self.markers[word],)
        return tuple(MISSING if i == self.unk_id else i for i in self.subwords.encode(word)) or (MISSING,)

    def lookup(self, unit: str) -> tuple[int, ...]:
        """The ids of one normalised word or character, with `MISSING` for what the vocabulary lacks."""
        return self._subword_ids[unit] if self.subwords else (self.index.get(unit, MISSING),)

    def lookup_all(self, units: Sequence[str]) -> Iterable[Sequence[int]]:
        """`lookup` for many distinct units of a file."""
        if not (self.subwords and self.splitter.lossless):
            return map(self.lookup, units)
        pairs = zip(units, self.subwords.encode_all(units), strict=True)
        return (self.lookup(unit) if unit in self.markers else ids for unit, ids in pairs)

    def encode(self, text: str, source: str = "the text", line: int = 1) -> Encoded:
        """The tokens of `text`; each line end in it is one `eos_id`, and none is added.

        `source` and `line` place the text in the error for a token that a model without `<unk>` lacks.
        """
        return self.encode_lines([text], source, line)[0]

    def encode_lines(
        self, lines: Sequence[str], source: str = "the text", line: int = 1
    ) -> tuple[Encoded, NDArray[np.int64]]:
        """What `encode` gives for each of `lines`, end to end, and how many tokens each has."""
        flat, ends = array("q"), [0]
        for text in lines:
            for units in map(self.splitter.units, self.splitter.pieces(text)):
                if self.subwords:
                    flat.extend(chain.from_iterable(map(self._subword_ids.__getitem__, units)))
                else:
                    flat.extend(map(self.index.get, units, repeat(MISSING)))
            ends.append(len(flat))
        ids = np.frombuffer(flat, np.int64)
        unknown = ids == MISSING
        if unknown.any():
            first = bisect(ends, unknown.argmax()) - 1
            ids[unknown] = self._unk_id(lines[first], source, line + first)
        return Encoded(ids, unknown), np.diff(ends)

    def _unk_id(self, text: str, source: str, line: int) -> int:
        if self.unk_id is not None:
            return self.unk_id
        for spelling, unit in self.splitter.spelled_units(text):  # noqa: B007
            if unit not in self.index:
                break
            line += unit == self.splitter.line_end
        remedy = "Save the text with LF line ends." if spelling == "\r" else "Remove or replace it."
        raise ValueError(
            f"{source}, line {line}: {spelling!r} is not in the vocabulary, which has no <unk>. {remedy}"
        )

    def encode_file(self, source: Source, reader: Reader | None = None) -> Iterator[tuple[str, Encoded]]:
        """A file as one stream, in bounded pieces of text, each with its tokens. Its last line is closed."""
        blocks, line = (reader or Reader()).blocks(source, *self.reading, self.splitter.row_end), 1
        for piece in self.splitter.stream(blocks, trim=self.splitter.trims):
            if "\n" in piece or not self.verbatim:
                self.warn_of_unfamiliar_forms([piece])
            yield piece, self.encode(piece, name_of(source), line)
            line += piece.count("\n")

    def words(self, text: str, source: str = "the text", line: int = 1) -> Iterator[Word]:
        """The tokens of `encode`, grouped by the word or character that they spell."""
        for spelling, unit in self.splitter.spelled_units(text):
            ids = self.lookup(unit)
            if unknown := MISSING in ids:
                ids = tuple(self._unk_id(text, source, line) if i == MISSING else i for i in ids)
            if "\t" in spelling and self.subwords and self.splitter.keep_whitespace:
                yield from _cut_at_tabs(spelling, ids, self.subwords.byte_ids[ord("\t")])
            else:
                yield Word(spelling, ids, unknown)

    @cached_property
    def word_starts(self) -> list[bool] | None:
        """Which tokens cannot continue a word, if any can."""
        if not self.subwords:
            return None
        firsts = (EOS, UNK, "<0x09>") if self.splitter.keep_whitespace else (EOS, UNK)
        return [token.startswith(WORD_START) or token in firsts for token in self.tokens]

    def warn_of_unfamiliar_forms(self, texts: Sequence[str]) -> None:
        """Where every character is kept, a style of quotation mark or line end that is new costs dearly."""
        if self.verbatim and "\r" in self.index and not any("\r" in text for text in texts):
            message = "The model learnt CRLF line ends. This text has none, and may score far lower for it."
            warnings.warn(message, stacklevel=1)
        for mark, known in self._unlearnt_quotes:
            if any(mark in text for text in texts):
                message = f"The text has {mark} where the model learnt {known}, and scores lower for it."
                warnings.warn(message, stacklevel=1)

    @cached_property
    def _unlearnt_quotes(self) -> list[tuple[str, str]]:
        if self.splitter.spoken:
            return []
        pairs = [("’", "'"), ("'", "’"), ("“", '"'), ('"', "“")]
        return [(mark, known) for mark, known in pairs if mark not in self.index and known in self.index]

    def spelling_log_probs(self, lines: Iterable[str]) -> list[float]:
        """For each token of `lines` that became <unk>, the log-probability of its spelling."""
        pieces = chain.from_iterable(map(self.splitter.pieces, lines))
        units = chain.from_iterable(map(self.splitter.units, pieces))
        return [value for unit in units if unit not in self.index for value in self._spellings[unit]]

    def _find_spelling(self, unit: str) -> tuple[float, ...]:
        if self.kind == "word":
            return (self._spelling_model.log_prob(unit),)
        gaps, characters = self.lookup(unit).count(MISSING), sum(c not in self.index for c in unit)
        return tuple(CHARACTER_LOG_PROB * max(characters / gaps, 1) for _ in range(gaps))

    @cached_property
    def _spelling_model(self) -> SpellingModel:
        return SpellingModel([token for token in self.tokens if token not in self.markers])

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each token adds to a text, in UTF-8. A word's first token starts with a space."""
        if self.subwords:
            texts = [token.replace(WORD_START, " ") for token in self.tokens]
            texts[self.index[UNK]] = f" {UNK}"
        else:
            texts = self.tokens if self.splitter.by_character else [f" {token}" for token in self.tokens]
        encoded = [text.encode() for text in texts]
        encoded[self.eos_id] = b"\n"
        for byte, i in self.subwords.byte_ids.items() if self.subwords else ():
            encoded[i] = bytes([byte])
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, taken to start a line."""
        if len(ids) and not 0 <= min(ids) <= max(ids) < len(self):
            raise ValueError(f"Token ids lie in 0..{len(self) - 1}; got {min(ids)}..{max(ids)}.")
        return "".join(map(Detokenizer(self), ids))


def _cut_at_tabs(text: str, ids: tuple[int, ...], tab_id: int) -> Iterator[Word]:
    """Each word with the tabs before it. A tab is always a token of its own."""
    tabs = [place for place, token in enumerate(ids) if token == tab_id] + [len(ids)]
    start = seen = 0
    for part in re.split(r"(?<=[^\t ])(?=\t)", text):
        seen += part.count("\t")
        yield Word(part, ids[start : tabs[seen]], False)
        start = tabs[seen]


class Detokenizer:
    """Turns ids into text one by one. A character's bytes wait until it is whole; stray ones are dropped."""

    def __init__(self, tokenizer: Tokenizer, after_space: bool = True) -> None:
        """`after_space` says that the next word needs no space before it, as at the start of a line."""
        self.tokenizer, self.after_space = tokenizer, after_space
        self.utf8 = codecs.getincrementaldecoder("utf-8")("ignore")

    def __call__(self, token_id: int) -> str:
        data = self.tokenizer.token_bytes[token_id]
        if self.after_space and not self.tokenizer.splitter.by_character:
            data = data.removeprefix(b" ")
        self.after_space = token_id == self.tokenizer.eos_id
        return self.utf8.decode(data)
