"""Which files are tables, and their rows."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from . import delimited
from .streams import TextFile, is_source_code, suffix_of

Record = tuple[int, dict[str, Any]]  # the line that it starts on, and its values by column

_JSON_LINES = (".jsonl", ".ndjson")
_JSON_SUFFIXES = (*_JSON_LINES, ".json")
# NaN is pandas' null.
_DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else float(word))
_VALUE_START = re.compile(r"[^\s\ufeff]")
_SURROGATE = re.compile(r"\\u[dD]")
_OPEN_OBJECT = re.compile(r"\s*\{.*(?<=[{\[,:])\s*\n")  # a first line that cannot be a whole object
_JSON_OBJECT = re.compile(r'(```\w*\s|(//.*\n)*)\s*\[?\s*\{\s*"[^"\n]*"\s*:')


def has_table_suffix(name: str) -> bool:
    return suffix_of(name) in (".csv", ".tsv", *_JSON_SUFFIXES)


def is_json(file: TextFile) -> bool:
    looks_so = _JSON_OBJECT.match(file.head) and not is_source_code(file.name)
    return suffix_of(file.name) in _JSON_SUFFIXES or bool(looks_so)


def is_table(file: TextFile) -> bool:
    """By its name, or by its first line: Excel saves tables as .txt too, and a pipe has no name."""
    if has_table_suffix(file.name) or is_json(file):
        return True
    if is_source_code(file.name) or "text" not in file.head.lower():
        return False
    lines = [line for line in file.head.splitlines(True) if line.strip()][:8]
    delimited.refuse_spaced(lines, file.name, "text")
    for header in delimited.possible_headers(lines, ["text"]):
        if header.width == 1 and header.start:
            continue
        is_ruled = delimited.CONSOLE_RULE.fullmatch("".join(lines[header.end :][:1]))
        if header.start == 0 and header.width > 1 and (is_ruled or not header.padded):
            return True
        below = [delimited.first_row([line], header.delimiter)[0] for line in lines[header.end :][:2]]
        if below and all(len(cells) >= len(header.columns) for cells in below):
            raise ValueError(
                f"{file.name} may be a table with the header {lines[header.start].strip()[:60]!r}, or lines "
                'of text. Pass --column text for a table, or --column "" for lines.'
            )
    return False


def read_records(file: TextFile, required: Sequence[str]) -> Iterator[Record]:
    """The rows of a table whose header names the `required` columns. Empty rows are left out."""
    return _json_records(file, required[-1]) if is_json(file) else delimited.read_records(file, required)


def _json_records(file: TextFile, column: str) -> Iterator[Record]:
    values = _json_values(file)
    first = list(islice(values, 1))
    rows = first[0][1] if first else None
    if not isinstance(rows, list):
        rows = None if suffix_of(file.name) in _JSON_LINES else _by_columns(rows, column)
    if rows is not None and next(values, None):
        raise ValueError(
            f'{file.name} has lists or columns where its rows should be. Write each as {{"{column}": "..."}}.'
        )
    for number, value in chain(first, values) if rows is None else enumerate(rows, 1):
        if number == 1 and (layout := _other_layout(value, column)):
            raise ValueError(
                f'{file.name} {layout}. Save an object for each row, as with pandas\' orient="records".'
            )
        if not isinstance(value, dict | str):
            raise ValueError(f'{file.name}, line {number} should be a JSON object, as in {{"text": "..."}}.')
        yield number, {column: value} if isinstance(value, str) else value


def _json_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """JSON Lines is read a line at a time. An array, or indented objects as from jq, are held whole."""
    if file.head.lstrip().startswith("[") or _OPEN_OBJECT.match(file.head):
        return _parse_json("".join(file.blocks()), file.name, 1)
    lines = delimited.unfenced(file.lines())
    if file.head.startswith("```"):
        return _parse_json("".join(lines), file.name, 1)
    return chain.from_iterable(_parse_json(line, file.name, n) for n, line in enumerate(lines, 1))


def _other_layout(table: Any, column: str) -> str | None:
    """How the rows lie in a JSON value that is neither a row nor an object of columns."""
    if isinstance(table, list):
        return 'has lists for rows, without column names (orient="values")'
    if not isinstance(table, dict) or delimited.find_column(table, column):
        return None
    if table.keys() >= {"columns", "data"}:
        return 'keeps its column names apart from its rows (orient="split")'
    if table.keys() >= {"schema", "data"}:
        return 'has its rows inside a schema (orient="table")'
    for key, value in table.items():
        row = value[0] if isinstance(value, list) and value else None
        if isinstance(row, dict) and (len(table) == 1 or delimited.find_column(row, column)):
            return f"has its rows nested under {key!r:.40}"
    keyed = (
        key.isdigit() or (isinstance(row, dict) and delimited.find_column(row, column))
        for key, row in table.items()
    )
    return 'has its rows under their labels (orient="index")' if table and all(keyed) else None


def _by_columns(table: Any, column: str) -> list[dict[str, Any]] | None:
    """The rows of an object of columns: lists of one length, or pandas' objects with the same keys."""
    if not (isinstance(table, dict) and table and all(isinstance(c, list | dict) for c in table.values())):
        return None
    if not delimited.find_column(table, column):
        return None
    columns = {name: dict(enumerate(c)) if isinstance(c, list) else c for name, c in table.items()}
    keys = next(iter(columns.values())).keys()
    if any(column.keys() != keys for column in columns.values()):
        return None
    if list(map(str, keys)) != list(map(str, range(len(keys)))):
        columns.setdefault("index", {key: key for key in keys})
    return [{name: values[key] for name, values in columns.items()} for key in keys]


def _parse_json(text: str, name: str, line: int) -> Iterator[tuple[int, Any]]:
    """Each value in `text`, with the line that it starts on."""
    start = end = 0
    while found := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
            if _SURROGATE.search(text, start, end):
                json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            line += text[start : error.pos].rstrip().count("\n")
            raise ValueError(
                f"{name}, line {line} is not valid JSON ({error.msg}): "
                f"{text[max(0, error.pos - 20) : error.pos + 20]!r}."
            ) from None
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise ValueError(f"{name}, line {line} has {half!r}, which is half a character.") from None
        yield line, value
