"""From text to words or characters, before any vocabulary is involved."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any

from ..config import Config

EOS, UNK = "<eos>", "<unk>"
UNK_SPELLINGS = (UNK, "<UNK>")  # Kaldi writes it in capitals
CONTINUED = "\ufeff"  # starts a unit that goes on from the one before; normalised text never has it
PIECE = 1 << 16  # characters handled at once, so that a long line never becomes one huge list

_INDENTED_WORD = re.compile(" ( *[^ ]*)")
_JOIN = "[^\\P{Cf}\u200b]*"  # no invisible character ends a word, except the zero-width space
_SPOKEN_PART = r"(?:~[\p{L}\p{M}\p{N}]|(?<=\d)[.,:]\d)"
SPOKEN_WORD = rf"<unk>|<UNK>|[\p{{L}}\p{{N}}]{_SPOKEN_PART}*(?:'(?:~[\p{{L}}\p{{M}}])+)*".replace("~", _JOIN)
SPOKEN_TITLES = {"mr": "mister", "mrs": "missus", "dr": "doctor"}
_IDEOGRAPHIC = r"\p{Han}\p{Hiragana}\p{Katakana}"
_SOUTHEAST_ASIAN = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"


class Memo(dict[str, tuple[Any, ...]]):
    """The results of a function of words, kept for the short words that tend to recur."""

    def __init__(self, function: Callable[[str], tuple[Any, ...]]) -> None:
        self.function = function

    def __missing__(self, word: str) -> tuple[Any, ...]:
        result = self.function(word)
        if len(word) <= 24:
            if len(self) >= 1 << 16:
                self.clear()
            self[word] = result
        return result


@cache
def _parts(pattern: str) -> Memo:
    import regex  # `re` has no Unicode categories

    parts = regex.compile(pattern)
    return Memo(lambda word: (word,) if word.isalnum() else tuple(parts.findall(word)))


def is_unspaced(counts: Mapping[str, int]) -> bool:
    """Whether most of a text with these word counts lies in runs too long to be words, as Chinese does."""
    import regex

    clause = regex.compile(rf"[{_IDEOGRAPHIC}]{{5}}|[{_SOUTHEAST_ASIAN}]{{16}}|\S{{30}}")
    sizes = {word: count * len(word) for word, count in islice(counts.items(), 5000)}
    return 2 * sum(size for word, size in sizes.items() if clause.search(word)) > sum(sizes.values())


def has_unspaced_script(text: str) -> bool:
    """Whether most of `text` is in a script that puts no spaces between words, even if this text has some."""
    import regex

    characters = len(regex.findall(rf"[{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}]", text))
    return characters > len(regex.findall(rf"[^\W{_IDEOGRAPHIC}{_SOUTHEAST_ASIAN}]+", text))


@dataclass(frozen=True)
class Splitter:
    """Cuts text into units: words for the kinds `word` and `bpe`, characters for `char` and `verbatim`."""

    kind: str = "word"
    lowercase: bool = False
    split_punctuation: bool = False
    keep_whitespace: bool = False
    version: int = 2
    line_ends: bool = True  # or they count as spaces
    spoken: bool = False  # only words count, and a file is cut into sentences

    @classmethod
    def of(cls, config: Config) -> "Splitter":
        return cls(
            config.tokens,
            config.lowercase,
            config.split_punctuation,
            config.keep_whitespace,
            config.tokenizer_version,
            config.line_ends,
            config.spoken,
        )

    @property
    def verbatim(self) -> bool:
        return self.kind == "verbatim"

    @property
    def by_character(self) -> bool:
        return self.kind in ("char", "verbatim")

    @property
    def lossless(self) -> bool:
        """Whether only the space separates words, and <eos> is text like any other."""
        return self.kind == "bpe" and self.version > 1

    @property
    def trims(self) -> bool:
        """Whether blank lines at the end of a file are dropped. Published word counts include them."""
        return self.lossless and not self.keep_whitespace

    @property
    def line_end(self) -> str:
        """The unit that a line end becomes."""
        return "\n" if self.by_character or self.lossless else EOS

    @property
    def row_end(self) -> str:
        """What follows a table's row in a stream. No sentence runs on over a blank line."""
        return "\n\n" if self.spoken else "\n"

    @cached_property
    def punctuation_pattern(self) -> str:
        """Splits marks and symbols off words, but not those inside don't, 3.14 and snake_case."""
        markers = "|".join((EOS, *UNK_SPELLINGS) if self.version > 1 else (EOS, UNK))
        letters = r"(?:[^\p{P}\p{S}]|_)+"
        return rf"{markers}|{letters}(?:(?:['’]|(?<=\d)[.,](?=\d)){letters})*|.\p{{M}}*"

    def normalize(self, text: str) -> str:
        """Undo the differences that come from how a file was saved."""
        if self.lowercase:
            text = text.lower()
            if self.version > 1:  # `lower` turns İ into an i with a second dot
                text = text.replace("i\u0307", "i")
        if self.verbatim:
            return text
        if self.spoken:  # soft hyphens and word joiners only steer line breaks
            text = text.replace("’", "'").replace("\xad", "").replace("\u2060", "")
        text = _plain_line_ends(unicodedata.normalize("NFC", text))
        return text if self.keep_whitespace else text.replace("\t", " ").replace("\xa0", " ")

    def units(self, text: str) -> str | list[str]:
        """The normalised words or characters of `text`, line ends included."""
        text = self.normalize(text)
        if self.by_character:
            return text
        if self.keep_whitespace:
            return _indented_words(text)
        if self.lossless:
            words = list(filter(None, text.replace("\n", " \n ").split(" ")))
        else:
            words = text.replace("\n", f" {EOS} " if self.line_ends else " ").split()
        if self.spoken:
            parts = _parts(f"\n|{EOS}|{SPOKEN_WORD}" if self.kind == "word" else f"\n|{SPOKEN_WORD}")
            return [SPOKEN_TITLES.get(part, part) for word in words for part in parts[word]]
        return self._split_punctuation(words)

    def subdivide(self, word: str) -> Sequence[str]:
        """The units of a normalised word that lies between spaces."""
        if word.isalnum() or self.by_character:
            return (word,)
        if word == "\n":
            return (self.line_end,)
        return self._split_punctuation([word] if self.lossless else word.lstrip(CONTINUED).split())

    def _split_punctuation(self, words: list[str]) -> list[str]:
        if not self.split_punctuation:
            return words
        parts = _parts(self.punctuation_pattern)
        return list(chain.from_iterable(map(parts.__getitem__, words)))

    def spelled_units(self, text: str) -> Iterator[tuple[str, str]]:
        """What `units` gives, each after its spelling in `text`."""
        for piece in self.pieces(text):
            if self.keep_whitespace and self.lossless:
                yield from zip(_indented_words(_plain_line_ends(piece)), self.units(piece), strict=True)
                continue
            for chunk in re.findall(r"[^ \t\xa0\r\n]+|\r\n|\s" if self.lossless else r"\S+|\r\n|\s", piece):
                units = self.units(chunk)
                if len(units) == 1:
                    yield chunk, units[0]
                    continue
                if self.spoken:  # its marks are gone
                    yield from zip(units, units, strict=True)
                    continue
                # Normalising can change lengths, so each unit takes as much as normalises to its own.
                start = owed = 0
                for unit in units:
                    owed += len(unit)
                    end = start
                    while end < len(chunk) and len(self.normalize(chunk[start : end + 1])) <= owed:
                        end += 1
                    yield chunk[start:end], unit
                    owed -= len(self.normalize(chunk[start:end]))
                    start = end

    def stream(self, blocks: Iterable[str], trim: bool = False) -> Iterator[str]:
        """A file's text in pieces that `units` can take one by one, with its last line closed."""
        if self.spoken:
            from .sentences import split_sentences  # its patterns take a while to compile

            yield from self._transcribed(split_sentences(blocks))
            return
        if trim:
            blocks = _without_trailing_space(blocks)
        last = "\n"
        for piece in self._recut(blocks, longest=2 * PIECE):
            yield piece
            last = piece[-1]
        if last != "\n" and not self.verbatim:
            yield "\n"

    def _transcribed(self, blocks: Iterable[str]) -> Iterator[str]:
        """The words and line ends alone, without empty lines."""
        last = self.line_end
        for piece in self._recut(blocks, longest=2 * PIECE):
            units = self.units(piece)
            pairs = zip([last, *units], units, strict=False)
            if kept := [unit for before, unit in pairs if not before == unit == self.line_end]:
                yield " ".join("\n" if unit == self.line_end else unit for unit in kept) + " "
                last = kept[-1]
        if last != self.line_end:
            yield "\n"

    def pieces(self, text: str) -> Iterable[str]:
        """`text` in pieces of bounded size that split no word."""
        if len(text) <= PIECE:
            return (text,)
        blocks = (text[at : at + PIECE] for at in range(0, len(text), PIECE))
        return self._recut(blocks, longest=len(text) if self.lossless else 2 * PIECE)

    def _recut(self, blocks: Iterable[str], longest: int) -> Iterator[str]:
        separators, rest = "\n" if self.keep_whitespace and self.lossless else " \n\t", ""
        for block in blocks:
            rest += block
            cut = max(rest.rfind(separator, len(rest) - len(block)) for separator in separators) + 1
            if not cut and len(rest) > longest:
                # Unspaced text. Accents, Hangul vowels and the like must stay with the letter before them.
                cut = next((at for at in range(len(rest) - 1, 0, -1) if _stands_alone(rest[at])), len(rest))
            if cut:
                yield rest[:cut]
                rest = rest[cut:]
        if rest:
            yield rest


def _plain_line_ends(text: str) -> str:
    """Also without byte-order marks, which joined files have inside them."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "")


def _indented_words(text: str) -> list[str]:
    """Each word with all but one of the spaces before it. A line is taken to start with one more."""
    words = []
    for line in text.split("\n"):
        words += _INDENTED_WORD.findall(" " + line) if line else []
        words.append("\n")
    return words[:-1]


def _without_trailing_space(blocks: Iterable[str]) -> Iterator[str]:
    held = ""
    for block in blocks:
        if text := block.rstrip(" \t\n"):
            yield held + text
            held = ""
        held += block[len(text) :]


def _stands_alone(character: str) -> bool:
    return unicodedata.category(character)[0] != "M" and not "\u1160" <= character <= "\u11ff"
