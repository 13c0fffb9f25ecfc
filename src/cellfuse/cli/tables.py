"""Rows of results as TSV that is safe to open in a spreadsheet, or as JSON Lines with the exact text."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..lm.data.delimited import FORMULA

_NEEDS_QUOTES = re.compile('["\t\r\n]')
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)


def to_json(value: Any) -> str:
    """JSON has no infinity and no NaN, so they become null, as in pandas and JavaScript."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return to_json(json.loads(json.dumps(value), parse_constant=lambda _: None))


def _text_cell(text: str) -> str:
    """As spreadsheets, R and pandas read it. Before Python 3.13, `csv` can leave a carriage return bare."""
    if FORMULA.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _users_cell(value: Any) -> str:
    """A value of the input's other columns, which may be a number."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if _NUMBER.fullmatch(text) else _text_cell(text)


_FORMATS = {int: "%d".__mod__, bool: "%d".__mod__, float: "%.6f".__mod__, str: _text_cell}


class Table:
    """Prints named tuples of one class, whose last field is a user's text. `labels` are true in all rows.

    `columns` are the input's other columns, as far as they are known beforehand.
    """

    def __init__(
        self, record: Any, jsonl: bool = False, labels: Sequence[str] = (), columns: Iterable[str] = ()
    ) -> None:
        self.jsonl, self.labels, self.columns = jsonl, dict.fromkeys(labels, True), dict.fromkeys(columns)
        self.formats = [_FORMATS[kind] for kind in record.__annotations__.values()]
        self.names = [*record._fields[:-1], *labels, record._fields[-1]]
        self.has_header = False

    def write(
        self,
        rows: Iterable[Any],
        extras: Sequence[Mapping[str, Any]] = (),
        first_line: int = 1,
        shared: Mapping[str, Any] | None = None,
    ) -> None:
        """`extras` are further columns for each input line from `first_line` on, which rows name as `line`.

        `shared` are columns of our own with the same values in all of them. The header waits for the first
        call, so that input which cannot be read prints only its error.
        """
        ours = shared or {}
        pairs = ((row, extras[row.line - first_line] if extras else {}) for row in rows)
        if self.jsonl:
            records = (row._asdict() | self.labels | self._joined(ours, extra) for row, extra in pairs)
            lines = (to_json(record) for record in records)
        else:
            self._header(ours, [name for extra in extras for name in extra if name not in self.columns])
            lines = (self._line(row, [*ours.values(), *map(extra.get, self.columns)]) for row, extra in pairs)
        sys.stdout.writelines(line + "\n" for line in lines)
        sys.stdout.flush()

    def _joined(self, shared: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
        """The user's columns make way for ours."""
        joined = dict(shared)
        for name, value in extra.items():
            if name in self.names or name in shared:
                while name in self.names or name in extra:
                    name = "input_" + name
            joined[name] = value
        return joined

    def _header(self, shared: Mapping[str, Any], new_columns: Sequence[str]) -> None:
        if not self.has_header:
            self.columns |= dict.fromkeys(new_columns)
            self.has_header = True
            print(*map(_text_cell, [*self.names, *self._joined(shared, self.columns)]), sep="\t")
        elif new_columns:
            raise ValueError(
                f"The column {new_columns[0]} came too late for the header. Use --jsonl, or name the file."
            )

    def _line(self, row: Any, extra_values: list[Any]) -> str:
        *cells, text = (form(value) for form, value in zip(self.formats, row, strict=True))
        return "\t".join([*cells, *"1" * len(self.labels), text, *map(_users_cell, extra_values)])
