"""Rows of results as TSV or JSON Lines, with users' text intact."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_NEEDS_QUOTES = re.compile('["\t\r\n]')
_FORMATS = {int: "%d", bool: "%d", float: "%.6f", str: "%s"}


def _quoted(text: str) -> str:
    """As spreadsheets, R and pandas read it. Before Python 3.13, `csv` can leave a carriage return bare."""
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


class Table:
    """Prints named tuples of one class, whose last field is a user's text. `labels` are true in all rows."""

    def __init__(self, record: Any, jsonl: bool = False, labels: Sequence[str] = ()) -> None:
        self.jsonl, self.labels = jsonl, dict.fromkeys(labels, True)
        *fields, (text, _) = record.__annotations__.items()
        formats = {name: _FORMATS[kind] for name, kind in fields} | dict.fromkeys(labels, "1") | {text: "%s"}
        self.header = "" if jsonl else "\t".join(formats) + "\n"
        self.template = "\t".join(formats.values()) + "\n"

    def write(self, rows: Iterable[Any]) -> None:
        """The header waits for the first call, so that input which cannot be read prints only its error."""
        sys.stdout.write(self.header)
        self.header = ""
        if self.jsonl:
            records = (row._asdict() | self.labels for row in rows)
            sys.stdout.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        else:
            sys.stdout.writelines(self.template % (*row[:-1], _quoted(row[-1])) for row in rows)
        sys.stdout.flush()
