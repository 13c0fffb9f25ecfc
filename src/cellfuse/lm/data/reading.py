"""The one reader of users' text: the lines of a plain file, or one column of a table."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import tables
from .delimited import find_column, header_of, missing_column, unfenced
from .sources import Sources, find_files
from .streams import BLOCK, Source, TextFile, name_of, open_text


class Row(NamedTuple):
    text: str  # without its line end
    others: Mapping[str, Any]  # a table's other columns


@dataclasses.dataclass(frozen=True)
class Reader:
    """How the user's files are to be read. A checkpoint records it."""

    column: str | None = None  # by default the one named text; "" reads any file as lines
    encoding: str | None = None
    version: int = 2  # 1 knew no tables, and held out the end of a text

    def for_file(self, source: Source, among: Sequence[Source]) -> "Reader":
        """Where tables and plain files are read together, `column` is meant for the tables."""
        if not self.column or tables.has_table_suffix(name_of(source)):
            return self
        mixed = any(tables.has_table_suffix(name_of(other)) for other in among)
        return _BesideTables(self.column, self.encoding, self.version) if mixed else self

    def rows(self, source: Source, verbatim: bool = False, keep_whitespace: bool = False) -> Iterator[Row]:
        """Each line or table row as soon as it arrives. A `verbatim` line keeps the `\\r` of a CRLF."""
        with open_text(source, self.encoding, verbatim) as file:
            if self._is_table(file):
                yield from self._table_rows(file, keep_whitespace)
            else:
                yield from (Row(line.removesuffix("\n").removeprefix("\ufeff"), {}) for line in file.lines())

    def blocks(
        self, source: Source, verbatim: bool = False, keep_whitespace: bool = False, row_end: str = "\n"
    ) -> Iterator[str]:
        """The same text, with `row_end` after each table row, in blocks that are cut anywhere."""
        with open_text(source, self.encoding, verbatim) as file:
            if not self._is_table(file):
                yield from file.blocks()
                return
            block = ""
            for row in self._table_rows(file, keep_whitespace):
                block += row.text.removesuffix("\n") + row_end
                if len(block) >= BLOCK:
                    yield block
                    block = ""
            yield block

    def other_columns(self, source: Source) -> Iterator[str]:
        """The keys of each row's `others`, without reading a plain file."""
        with open_text(source, self.encoding) as file:
            for row in self._table_rows(file, False) if self._is_table(file) else ():
                yield from row.others

    def _is_table(self, file: TextFile) -> bool:
        return self.version > 1 and (tables.is_table(file) if self.column is None else bool(self.column))

    def _table_rows(self, file: TextFile, keep_whitespace: bool) -> Iterator[Row]:
        name, exact = self.column or "text", keep_whitespace or tables.is_json(file)
        for line, record in tables.read_records(file, [name]):
            if (column := find_column(record, name)) is None:
                raise missing_column(f"{file.name}, line {line}", name, record)
            if (text := record.pop(column)) is None:
                text = ""
            if not isinstance(text, str):
                raise ValueError(f"{file.name}, line {line}: {column} should be a string; got {text!r:.40}.")
            yield Row(text if exact else text.strip(" "), record)


class _BesideTables(Reader):
    """Reads lines where a file shows no sign of being a table."""

    def _is_table(self, file: TextFile) -> bool:
        top = list(unfenced(iter(file.head.splitlines(True)[:12])))
        return bool(header_of(top, [self.column or "text"])) or tables.is_table(file)


def strings_of(text: str | Iterable[str]) -> Iterator[str]:
    """One string or several. Iterating over a table would give its columns' names."""
    if isinstance(text, Mapping) or hasattr(text, "columns"):
        raise TypeError(
            f"Expected strings; got a {type(text).__name__}. Pass one column, as in table['text']."
        )
    for string in [text] if isinstance(text, str | bytes) else text:
        if not isinstance(string, str):
            raise TypeError(f"Expected a string or several strings; got {type(string).__name__}.")
        yield string


def read_lines(
    files: Sources, *, column: str | None = None, encoding: str | None = None, verbatim: bool = False
) -> Iterator[str]:
    """The lines of files or folders, or the cells of their tables' `column`, lazily.

    `verbatim` keeps the `\\r` of a line's CRLF: a token to an imported character model that knows it.
    """
    reader, sources = Reader(column, encoding), find_files(files)
    return (row.text for s in sources for row in reader.for_file(s, sources).rows(s, verbatim, verbatim))
