"""N-best lists and reference transcripts, as tab-separated files."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from .text import Source, name_of, read_lines

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_LAYOUT = "A line holds utterance, rank, first-pass log score and text, separated by tabs."


class Hypothesis(NamedTuple):
    utterance: str
    rank: int  # the first pass's choice has the lowest
    score: float  # the first pass's log score: higher is better
    text: str


def read_nbest(source: Source) -> list[Hypothesis]:
    """Lines of utterance, rank, score and text, in any order. The first may be a header."""
    found: dict[tuple[str, int], Hypothesis] = {}
    for count, (place, line) in enumerate(_filled_lines(source)):
        fields = line.split("\t", 3)
        if len(fields) < 3:
            raise ValueError(f"{place} has too few columns: {line[:60]!r}. {_LAYOUT}")
        utterance, rank, score, text = (_unquoted(field) for field in [*fields, ""][:4])
        if count == 0 and not re.search(r"\d", rank) and not re.search(r"\d", score):
            continue
        if not utterance:
            raise ValueError(f"{place} names no utterance. {_LAYOUT}")
        if text and _has_columns(fields[3]):
            raise ValueError(f"{place} has more than four columns. {_LAYOUT}")
        hypothesis = Hypothesis(
            utterance, int(_number(rank, "rank", place)), _number(score, "score", place), text
        )
        if found.setdefault(hypothesis[:2], hypothesis) is not hypothesis:
            raise ValueError(f"{place}: utterance {utterance} already has a rank {rank}. Give each its own.")
    if not any(hypothesis.text for hypothesis in found.values()):
        raise ValueError(f"{name_of(source)} holds no hypotheses with text. {_LAYOUT}")
    return list(found.values())


def read_references(source: Source) -> dict[str, str]:
    """Lines of an utterance and its true text, separated by a tab or, as Kaldi writes them, a space."""
    found: dict[str, str] = {}
    for place, line in _filled_lines(source):
        utterance, _, text = line.partition("\t") if "\t" in line.strip() else line.strip().partition(" ")
        if _has_columns(text):
            raise ValueError(f"{place} has more than two columns. A line holds an utterance and its text.")
        utterance, text = _unquoted(utterance), _unquoted(text)
        if found.setdefault(utterance, text) != text:
            raise ValueError(f"{place}: utterance {utterance} already has another reference. Keep one.")
    return found


def _filled_lines(source: Source) -> Iterator[tuple[str, str]]:
    name = name_of(source)
    return (
        (f"{name}, line {number}", line) for number, line in enumerate(read_lines(source), 1) if line.strip()
    )


def _unquoted(field: str) -> str:
    """Spreadsheets quote whole fields. Any other quotation mark is text, which `csv` would swallow."""
    field = field.strip()
    match = _QUOTED.fullmatch(field)
    return match[1].replace('""', '"') if match else field


def _has_columns(rest: str) -> bool:
    return "\t" in rest.strip() and not _QUOTED.fullmatch(rest.strip())


def _number(field: str, name: str, place: str) -> float:
    try:
        value = float(field)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (name == "rank" and not value.is_integer()):
        example = "3" if name == "rank" else "-12.5"
        raise ValueError(
            f"{place}: the {name} should be a number like {example}; got {field[:40]!r}. {_LAYOUT}"
        )
    return value
