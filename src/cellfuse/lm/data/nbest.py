"""N-best lists and reference transcripts, as tables."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from . import tables
from .delimited import (
    Header,
    find_column,
    first_filled,
    header_of,
    is_total,
    missing_column,
    split_rows,
    unfenced,
)
from .streams import Source, TextFile, name_of, open_text, suffix_of

_UTTERANCE_COLUMNS = ("utterance", "utterance_id", "utt_id", "utt", "id")
_LAYOUT = "A line holds utterance, rank, first-pass log score and text, separated by tabs."

# Three digits after the comma could also be thousands.
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)

_TRN = re.compile(r"^(.*)\(([^\s()]+)\)\s*$")  # sclite's text (utterance)
_TRN_MARKUP = re.compile(r";;|[{(]\S*|\bIGNORE_TIME_SEGMENT_IN_SCORING\b")
_TIMES = re.compile(r"(\S+ +){0,2}\d+\.\d+ +\d+\.\d+ ")
_MARKERS = re.compile(
    r"(?:\s*(?:<\|[^|\s]+\|>|<(?:/?s|[bse]os|sos/eos|pad|blank|blk|eps)>|\[(?:cls|sep|pad)\]))+\s*",
    re.IGNORECASE,
)


class Hypothesis(NamedTuple):
    utterance: str
    rank: int  # the first pass's choice has the lowest
    score: float  # the first pass's log score: higher is better
    text: str


def read_nbest(source: Source, *, column: str | None = None, encoding: str | None = None) -> list[Hypothesis]:
    """Rows of utterance, rank, score and text, in any order. `column` names that of the text."""
    found: dict[tuple[str, int], Hypothesis] = {}
    names = [*Hypothesis._fields[:3], column or "text"]
    rows = list(_rows(source, names, encoding))
    scores = [_ascii(fields[2]) for _, fields in rows if len(fields) > 2]
    decimal_comma = any(map(_DECIMAL_COMMA.fullmatch, scores)) and not any("." in score for score in scores)
    for count, (place, fields) in enumerate(rows):
        if len(fields) < 3:
            raise ValueError(f"{place} has too few columns: {' '.join(fields)[:60]!r}. {_LAYOUT}")
        utterance, rank, score, text = [*fields, ""][:4]
        text = _without_markers(text)
        if count == 0 and (rank or score) and not re.search(r"\d", rank + score):
            if any(field.lower() in set(names) - {name} for field, name in zip(fields, names, strict=False)):
                raise ValueError(f"{place} has its columns in another order. Name them {', '.join(names)}.")
            continue
        if not utterance:
            raise ValueError(f"{place} names no utterance. {_LAYOUT}")
        if is_total(fields):
            raise ValueError(f"{place} looks like a row of totals. Remove it.")
        if len(fields) > 4:
            raise ValueError(f"{place} has more than four columns. {_LAYOUT}")
        score = score.replace(",", ".") if decimal_comma else score
        hypothesis = Hypothesis(
            utterance, int(_number(rank, "rank", place)), _number(score, "score", place), text
        )
        if found.setdefault(hypothesis[:2], hypothesis) is not hypothesis:
            raise ValueError(f"{place}: utterance {utterance} already has a rank {rank}. Give each its own.")
    if not any(hypothesis.text for hypothesis in found.values()):
        raise ValueError(f"{name_of(source)} holds no hypotheses with text. {_LAYOUT}")
    distinct = {hypothesis.score for hypothesis in found.values()}
    if min(distinct) >= 0 and max(distinct) <= 1 and len(distinct - {0, 1}) > 1:
        raise ValueError(
            f"{name_of(source)} has only scores from 0 to 1, like probabilities. Take their log."
        )
    return list(found.values())


def read_references(
    source: Source, *, column: str | None = None, encoding: str | None = None
) -> dict[str, str]:
    """Rows of an utterance and its true text, separated by a tab or, as Kaldi writes them, a space."""
    found: dict[str, str] = {}
    for place, fields in _rows(source, ["utterance", column or "text"], encoding):
        if len(fields) > 2:
            raise ValueError(f"{place} has more than two columns. A line holds an utterance and its text.")
        utterance, text = [*fields, ""][:2]
        text = _without_markers(text)
        if not found and utterance.lower() in _UTTERANCE_COLUMNS and " " not in text:  # a header
            continue
        if suffix_of(source) == ".trn" and (markup := _TRN_MARKUP.search(f"{utterance} {text}")):
            raise ValueError(f"{place} has sclite's markup, {markup[0]!r}. Keep only the words that count.")
        if not found and _TIMES.match(text):
            raise ValueError(f"{place} has times, as in STM or CTM. Keep only the utterance and its text.")
        if found.setdefault(utterance, text) != text:
            raise ValueError(f"{place}: utterance {utterance} already has another reference. Keep one.")
    return found


def _without_markers(text: str) -> str:
    """A recogniser's special tokens are no words."""
    return _MARKERS.sub(lambda markers: " " * (" " in markers[0]), text).strip()


def _rows(source: Source, names: Sequence[str], encoding: str | None) -> Iterator[tuple[str, list[str]]]:
    """The place and fields of each row. A header with all of `names` picks their columns."""
    with open_text(source, encoding) as file:
        lines = list(unfenced(iter(file.head.splitlines(True)[:12])))
        spellings = ([utterance, *names[1:]] for utterance in _UTTERANCE_COLUMNS)
        found = ((header, spelled) for spelled in spellings if (header := header_of(lines, spelled)))
        header, names = next(found, (None, names))
        # Kaldi's lines keep their spaces under a header.
        named = header and (len(names) > 2 or any(header.delimiter in row for row in lines[header.end :]))
        if named or tables.is_json(file) or names[-1] != "text":
            rows = _by_name(file, names)
        else:
            rows = _by_position(file, names, lines, header.end if header else first_filled(lines))
        for line, fields in rows:
            yield f"{file.name}, line {line}", [field.strip() for field in fields]


def _by_name(file: TextFile, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    for line, record in tables.read_records(file, names):
        fields = []
        utterance = next((name for name in _UTTERANCE_COLUMNS if find_column(record, name)), names[0])
        for name in (utterance, *names[1:]):
            if (column := find_column(record, name)) is None:
                raise missing_column(f"{file.name}, line {line}", name, record)
            fields.append("" if record[column] is None else str(record[column]))
        yield line, fields


def _by_position(
    file: TextFile, names: Sequence[str], top: Sequence[str], skip: int
) -> Iterator[tuple[int, list[str]]]:
    """The delimiter is a tab, or else the comma or semicolon that follows the first utterance."""
    is_csv, width, first = suffix_of(file.name) == ".csv", len(names), "".join(top[skip : skip + 1])
    mark = re.match(r'("[^"]*"|[^",;\t]*)([,;])', first)
    delimiter = mark[2] if mark and (is_csv or (width > 2 and "\t" not in first)) else "\t"
    lines: Iterator[str] = islice(unfenced(file.lines()), skip, None)
    may_be_spaced = width == 2 and not is_csv
    if may_be_spaced and (suffix_of(file.name) == ".trn" or first.startswith("<s>")) and _TRN.match(first):
        lines = (" ".join(_TRN.sub(r"\2 \1", line).split()) + "\n" for line in lines)
    if may_be_spaced and not re.search(r"\t *\S", file.head):
        lines = ("\t".join(line.split(maxsplit=1)).rstrip() + "\n" for line in lines)
    layout = Header(0, skip, delimiter, [*names[:-1], ""], padded=False, quoted=False)
    for line, cells in split_rows(lines, file.name, layout):
        if may_be_spaced and len(cells) == 1:
            cells = cells[0].split(maxsplit=1)
        elif len(cells) > width:  # several tabs may align the text, or trail it
            cells[width - 1 :] = [cell for cell in cells[width - 1 :] if cell.strip()] or [""]
        yield line, cells


def _ascii(number: str) -> str:
    return unicodedata.normalize("NFKC", number).replace("\N{MINUS SIGN}", "-")


def _number(field: str, name: str, place: str) -> float:
    try:
        value = float(_ascii(field))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (name == "rank" and not value.is_integer()):
        example = "3" if name == "rank" else "-12.5"
        advice = "Use a decimal point, and no mark for thousands." if "," in field else _LAYOUT
        raise ValueError(
            f"{place}: the {name} should be a number like {example}; got {field[:40]!r}. {advice}"
        )
    return value
