"""Which files are tables, and their rows."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from . import delimited
from .streams import TextFile, is_source_code, suffix_of

Record = tuple[int, dict[str, Any]]  # the line that it starts on, and its values by column

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DECODER = json.JSONDecoder(
    parse_constant=lambda word: None if word == "NaN" else float(word)
)  # pandas' null
_SPACED_HEADER = re.compile(r'("[^"]*" )*"text"( "[^"]*")*', re.IGNORECASE)
_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:')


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
    if len(lines) > 1 and _SPACED_HEADER.fullmatch(lines[0].strip()):
        raise ValueError(
            f"{file.name} is a table with spaces between its columns, as from R's write.table. Use write.csv."
        )
    for header in delimited.possible_headers(lines, ["text"]):
        if header.width == 1 and header.start:
            continue
        if header.start == 0 and header.width > 1 and not header.padded:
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
    lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file.lines(), 1))
    values: Iterable[tuple[int, Any]]
    if file.head.lstrip().startswith("["):  # one array, as pandas and browsers save it
        array = _parse_json("".join(file.blocks()), file.name, 1)
        values = enumerate(({column: item} if isinstance(item, str) else item for item in array), 1)
    elif file.head.split("\n")[0].strip() == "{":  # one object, indented
        values = [(1, _parse_json("".join(file.blocks()), file.name, 1))]
    else:
        values = ((n, _parse_json(line.rstrip(), file.name, n)) for n, line in lines if line.strip())
    values = iter(values)
    first = list(islice(values, 1))
    if first and (layout := _other_layout(first[0][1], column)):
        raise ValueError(
            f'{file.name} {layout}. Save an object for each row, as with pandas\' orient="records".'
        )
    values = chain(first, values)
    if suffix_of(file.name) == ".json":
        first = list(islice(values, 2))
        rows = _by_columns(first[0][1]) if len(first) == 1 else None
        values = chain(first, values) if rows is None else enumerate(rows, 1)
    for number, value in values:
        if not isinstance(value, dict):
            raise ValueError(f'{file.name}, line {number} should be a JSON object, as in {{"text": "..."}}.')
        yield number, value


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
        isinstance(row, dict) and (key.isdigit() or delimited.find_column(row, column))
        for key, row in table.items()
    )
    return 'has its rows under their labels (orient="index")' if table and all(keyed) else None


def _by_columns(table: Any) -> list[dict[str, Any]] | None:
    """The rows of an object of columns: lists of one length, or pandas' objects with the same keys."""
    if not (isinstance(table, dict) and table and all(isinstance(c, list | dict) for c in table.values())):
        return None
    columns = {name: dict(enumerate(c)) if isinstance(c, list) else c for name, c in table.items()}
    keys = next(iter(columns.values())).keys()
    if any(column.keys() != keys for column in columns.values()):
        return None
    return [{name: column[key] for name, column in columns.items()} for key in keys]


def _parse_json(text: str, name: str, line: int) -> Any:
    try:
        value = _DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{name}, line {line + error.lineno - 1} is not valid JSON ({error.msg}): "
            f"{text[max(0, error.pos - 20) : error.pos + 20]!r}. JSON Lines has one object on each line."
        ) from None
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ValueError(f"{name}, line {line} has {half!r}, which is half a character. Remove it.") from None
    return value
