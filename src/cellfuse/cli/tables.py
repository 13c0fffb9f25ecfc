"""Rows of results as TSV or JSON Lines, with users' text intact."""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

_NEEDS_QUOTES = re.compile('["\t\r\n]')


def _quoted(text: str) -> str:
    """As spreadsheets, R and pandas read it. Before Python 3.13, `csv` can leave a carriage return bare."""
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


class Table:
    """Prints named tuples of one class, whose last field is a user's text."""

    def __init__(self, record: Any, jsonl: bool = False) -> None:
        self.jsonl = jsonl
        self.header = "" if jsonl else "\t".join(record._fields) + "\n"
        formats = {int: "%d", bool: "%d", float: "%.6f", str: "%s"}
        self.template = "\t".join(formats[kind] for kind in record.__annotations__.values()) + "\n"

    def write(self, rows: Iterable[Any]) -> None:
        """The header waits for the first call, so that input which cannot be read prints only its error."""
        sys.stdout.write(self.header)
        self.header = ""
        if self.jsonl:
            sys.stdout.writelines(json.dumps(row._asdict(), ensure_ascii=False) + "\n" for row in rows)
        else:
            sys.stdout.writelines(self.template % (*row[:-1], _quoted(row[-1])) for row in rows)
        sys.stdout.flush()
