"""CSV and TSV: which row is the header, and what quotation marks mean.

A file that has two readings is refused.
"""

import csv
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from .streams import MAX_LINE, TextFile, suffix_of

DELIMITERS = "\t,;|"
_WHOLE_LINE = "\x1f"  # a delimiter that no text has: a lone column's commas are often left unquoted
_TOP_LINES = 30  # in which the header is looked for
_TITLE_ROWS = 4
_SAMPLE_LINES = 10_000  # from the first quotation mark on, which show whether a TSV quotes its cells
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_ROW_NAME = re.compile(r'\d+[,;]|"\d+"[,; \t]"')
_QUOTED_ROW_NAME = re.compile(r'"[^"]*"([\t,;])(?! )')
_MARKDOWN_RULE = re.compile(r"[ |:]*---[- |:]*\s*")
CONSOLE_RULE = re.compile(r"(?=.*----)[-+=,;|\s]+")
_ROW_COUNT = re.compile(r"\(\d+ rows?( affected)?\)")
_TOTAL = re.compile(r"(Grand )?(Totals?|TOTALS?):?")
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*"(?![^\t\r\n])')
# Excel's delimiter, PowerShell's class, or a comment that cannot be a header.
_PREAMBLE = re.compile(r"sep=.\s*$|#TYPE |# [^\t,;|]*(:|$)")
_FENCE = re.compile(r"```\w*\s*")
# A text that gets an apostrophe in front in our own TSV. One that has it already gets another.
FORMULA = re.compile(r"'*\s*[-=+@]")

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # it has no setting for one reader


class Header(NamedTuple):
    start: int  # the number of lines above it
    end: int  # and with its own
    delimiter: str
    columns: list[str]
    padded: bool  # a space follows its delimiters
    quoted: bool
    markdown: bool = False  # where quotation marks are text

    @property
    def width(self) -> int:
        """Up to its last name."""
        return max(place for place, name in enumerate(self.columns, 1) if name)


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column that is spelled as `name`, or else differs only in case, outer spaces and Unicode form."""
    matches = [column for column in columns if _same(column, name)]
    return name if name in matches else matches[0] if len(matches) == 1 else None


def _same(column: str, name: str) -> bool:
    return _folded(column) == _folded(name)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name.strip()).casefold()


def missing_column(place: str, name: str, columns: Iterable[str]) -> ValueError:
    found = ", ".join(repr(column[:30]) for column in list(columns)[:12]) or "none"
    return ValueError(
        f"{place} needs exactly one column named {name!r}, but its columns are {found}. "
        "Choose the one that holds the text with --column."
    )


def first_row(lines: Sequence[str], delimiter: str) -> tuple[list[str], int]:
    """The cells of the row that `lines` start with, and how many lines it takes."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return [cell.strip().removeprefix("\ufeff") for cell in next(reader, [])], reader.line_num
    except csv.Error:  # a bare carriage return
        return [], 1


def _names_all(cells: Sequence[str], required: Sequence[str]) -> bool:
    return all(any(_same(cell, name) for cell in cells) for name in required)


def possible_headers(lines: Sequence[str], required: Sequence[str]) -> Iterator[Header]:
    """The rows that name all of `required`."""
    end = 0
    for start in range(len(lines)):
        for delimiter in DELIMITERS + _WHOLE_LINE if start >= end else "":
            cells, count = first_row(lines[start:], delimiter)
            split = len(cells) > 1 or delimiter == _WHOLE_LINE
            if split and _names_all(cells, required):
                text, end = "".join(lines[start : start + count]), start + count
                quoted = all(f'"{cell}"' in text for cell in cells if cell)
                yield Header(start, end, delimiter, cells, delimiter + " " in text, quoted)
                break


def unfenced(lines: Iterator[str]) -> Iterator[str]:
    """With an empty line in place of Markdown's fence, if one surrounds them."""
    first = list(islice(lines, 1))
    if not (first and _FENCE.fullmatch(first[0])):
        return chain(first, lines)
    inner = list(lines)
    while inner and not inner[-1].strip():
        inner.pop()
    return chain("\n", inner[:-1] if inner and _FENCE.fullmatch(inner[-1]) else inner)


def first_filled(lines: Sequence[str]) -> int:
    """The number of lines above the first row that is not empty."""
    filled = (at for at, line in enumerate(lines) if line.strip(DELIMITERS + ' "\r\n'))
    return next((at for at in filled if not _PREAMBLE.match(lines[at])), 0)


def header_of(lines: Sequence[str], required: Sequence[str]) -> Header | None:
    """The first row that names all of `required`, if the rows above it cannot be data."""
    header, first = next(possible_headers(lines, required), None), first_filled(lines)
    if header is None or header.start <= first:
        return header
    if header.width == 1 or header.padded or any(map(_NUMBER.fullmatch, header.columns)):
        return None
    rows = (first_row([line], header.delimiter)[0] for line in lines[first : header.start])
    above = [cells for cells in rows if any(cells)]
    return header if len(above) <= _TITLE_ROWS and all(_is_title(row, header) for row in above) else None


def _is_title(cells: list[str], header: Header) -> bool:
    """It fills only its first cell, or has labels for groups of columns."""
    filled = list(filter(None, cells))
    are_labels = 2 * len(filled) <= header.width > 2 and not any(map(_NUMBER.fullmatch, filled))
    return are_labels or not any(cells[1:])


def refuse_spaced(lines: Sequence[str], name: str, column: str) -> None:
    if lines[1:] and re.fullmatch(rf'("[^"]*" )*"{re.escape(column)}"( "[^"]*")*\s*', lines[0], re.I):
        raise ValueError(
            f"{name} is a table with spaces between its columns, as from R's write.table. Use write.csv."
        )


def _checked_header(lines: Sequence[str], name: str, required: Sequence[str]) -> Header:
    if header := header_of(lines, required):
        splits = {each: first_row(lines[header.start :], each)[0] for each in DELIMITERS}
        fitting = [each for each, cells in splits.items() if len(cells) > 1 and _names_all(cells, required)]
        if len(fitting) > 1:
            raise ValueError(
                f"{name}: the header names {required[-1]!r} whether it is split at {fitting[0]!r} or at "
                f"{fitting[1]!r}. Rename the other column."
            )
        for column in required:
            if header.columns.count(find_column(header.columns, column) or "\0") != 1:
                raise missing_column(name, column, header.columns)
        return header
    refuse_spaced(lines, name, required[-1])
    rows = (first_row(lines[first_filled(lines) :], each)[0] for each in DELIMITERS)
    columns = [column for column in max(rows, key=len) if column]
    absent = next((column for column in required if not find_column(columns, column)), required[0])
    error = missing_column(name, absent, columns)
    if later := next(possible_headers(lines, required), None):
        raise ValueError(f"{error} If line {later.start + 1} is the header, remove the rows above it.")
    raise ValueError(f"{error} A table needs a header that names its columns.")


def _fitted(header: Header, body: list[str], name: str) -> Header:
    """With what the first rows below it add: Markdown's rule, R's row names, or a lone column's delimiter."""
    first, place = "".join(body[:1]), f"{name}, line {header.end + 1}"
    if header.delimiter == "|" and "|" in first and _MARKDOWN_RULE.fullmatch(first):
        return header._replace(end=header.end + 1, markdown=True)
    if CONSOLE_RULE.fullmatch(first):
        raise ValueError(f"{place} is a rule, as a console prints it. Export the table as CSV or JSON Lines.")
    if header.quoted and (row_name := _QUOTED_ROW_NAME.match(first)):
        mark = row_name[1]
        is_longer = len(first_row(body, mark)[0]) == len(header.columns) + 1
        if is_longer and header.delimiter in (mark, _WHOLE_LINE) and first.rstrip("\r\n")[-1] != mark:
            return header._replace(delimiter=mark, columns=["", *header.columns])
    if header.delimiter != _WHOLE_LINE:
        return header
    if first.strip() and all(_ROW_NAME.match(line) for line in body[:3] if line.strip()):
        raise ValueError(
            f"{place} starts with a row name that the header lacks. Name that column, or in R, use write.csv."
        )
    return header if suffix_of(name) == ".csv" else header._replace(delimiter="\t")


def read_records(file: TextFile, required: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the cells by column of each row. A column without a name is `column_N`."""
    lines = unfenced(file.lines())
    top = list(islice(lines, _TOP_LINES))
    if not any(map(str.strip, top)) and not any(map(str.strip, lines)):
        return
    header = _checked_header(top, file.name, required)
    header = _fitted(header, top[header.end :], file.name)
    columns, width, body = header.columns, header.width, top[header.end :]
    is_ours = header.delimiter == "\t" and "logprob" in columns
    names, wanted = _distinct(columns), _folded(required[-1])
    rows, folded = split_rows(chain(body, lines), file.name, header), list(map(_folded, columns))
    first = list(islice(rows, _TOP_LINES)) if width > 1 else []
    if len(first) > 1 and first[1][1][0].startswith('{"ImportId":'):  # Qualtrics' questions, and their ids
        del first[:2]
    if _continues_header(columns, [cells for _, cells in first], folded.index(wanted)):
        raise ValueError(
            f"{file.name}, line {first[0][0]} looks like a second row of the header, such as units or "
            "pandas' further levels. Give each column one name, or if it is data, use JSON Lines."
        )
    above: list[str] = []
    total = None
    for number, cells in chain(first, rows):
        if total:
            yield total
        total = None
        titles = [_folded(cell.strip('\ufeff" ')) for cell in cells]
        if len(columns) > 1 and wanted in titles:  # perhaps a second header, as in joined files
            if titles == folded and width > 1:
                continue
            reordered = titles != folded and sorted(titles) == sorted(folded)
            if reordered or _is_other_header(titles, wanted, folded, above):
                raise ValueError(
                    f"{file.name}, line {number} looks like the header of a table with other columns, or in "
                    "another order. Keep each table in a file of its own, or if it is data, use JSON Lines."
                )
        above = cells
        if is_ours:
            cells = [cell.removeprefix("'") if FORMULA.match(cell) else cell for cell in cells]
        if header.delimiter == "|" and any(cell.endswith("\\") for cell in cells[:-1]):
            raise ValueError(f"{file.name}, line {number} may have an escaped bar. Save the table as CSV.")
        if len(cells) < width:
            raise ValueError(
                f"{file.name}, line {number} is no row of the table: {cells[0][:40]!r} has too few columns. "
                "Remove it, fill it up with delimiters, or put a cell that holds a line break between "
                "quotation marks."
            )
        if len(cells) > width:
            runs_on = cells[width].startswith(" ") and cells[width].strip() and not header.padded
            if runs_on or any(map(str.strip, cells[len(columns) :])):
                raise _too_many(f"{file.name}, line {number}", header.delimiter)
        triples = zip(names, columns, cells, strict=False)
        record = number, {name: cell for name, named, cell in triples if named or cell.strip()}
        if is_total(cells):
            total = record  # if it is the last
        else:
            yield record
    if total:
        raise ValueError(f"{file.name}, line {total[0]} looks like a row of totals, not text. Remove it.")


def _continues_header(columns: list[str], rows: list[list[str]], text_at: int) -> bool:
    """Whether the first of `rows` holds further names: it has no number, and lies above the rows' index."""
    if len(rows) < 2 or any(map(_NUMBER.fullmatch, rows[0])):
        return False
    if not rows[0][0]:
        is_index = all(row[0] for row in rows[3:] or rows[-1:])
        is_units = not any(rows[0][text_at : text_at + 1]) and any(map(_NUMBER.fullmatch, rows[-1]))
        return is_index and (not columns[0] or is_units)
    # Where the levels have names, the index's own name follows on a row by itself.
    return not columns[0] and any(not (any(row[1:]) or _NUMBER.fullmatch(row[0])) for row in rows[1:3])


def _is_other_header(cells: list[str], name: str, columns: Container[str], above: list[str]) -> bool:
    """Whether a row that holds the `name` of the text's column has a second name, or has it below numbers."""
    if any(map(_NUMBER.fullmatch, cells)):
        return False
    below_digits = any(
        cell == name and re.search(r"\d", other) for cell, other in zip(cells, above, strict=False)
    )
    return below_digits or any(cell in columns or cell == "id" for cell in set(cells) - {name, ""})


def _distinct(columns: Sequence[str]) -> list[str]:
    names: list[str] = []
    for place, column in enumerate(columns, 1):
        name = column or f"column_{place}"
        while name in names or (name != column and name in columns):
            name += f".{place}"
        names.append(name)
    return names


def is_total(cells: Sequence[str]) -> bool:
    if not _TOTAL.fullmatch(cells[0]):
        return bool(_ROW_COUNT.fullmatch(cells[0]))
    others = [cell.strip() for cell in cells[1:] if cell.strip()]
    return bool(others) and all(map(_NUMBER.fullmatch, others))


def _too_many(place: str, delimiter: str) -> ValueError:
    return ValueError(
        f"{place} has more columns than the header. Name every column (in R, pass row.names=FALSE), and put "
        f"a cell that holds {delimiter!r} between quotation marks."
    )


def split_rows(lines: Iterator[str], name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row below `header` that is not empty. A lone `""` is a text."""
    before, quoting, only_cells = header.end, not header.markdown, False
    if header.delimiter == "\t" and not header.quoted:
        for line in lines:
            if '"' in line:
                sample = [line, *islice(lines, _SAMPLE_LINES)]
                lines, quoting = chain(sample, lines), _quotes_cells(sample, name, before, header)
                only_cells = quoting and not _has_loose_mark(sample)
                break
            before += 1
            if line.strip():
                yield before, line.rstrip("\r\n").split("\t")
    raw: list[str] = []  # the lines of the row that is being read
    reader = csv.reader(
        (raw.append(line) or line for line in lines),  # type: ignore[func-returns-value]
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=header.padded,
        strict=True,
    )
    number = before + 1
    try:
        for cells in reader:
            if only_cells and _has_loose_mark(raw):
                raise csv.Error("the rows far above it quote whole cells")
            if any('\\"' in line for line in raw) and _has_escaped_mark(cells, raw):
                raise csv.Error("a backslash stands before it, which may or may not be text")
            if any(map(str.strip, cells)) or (len(header.columns) == 1 and '"' in raw[0]):
                yield number, cells
            raw.clear()
            number = before + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {number} has a stray quotation mark ({error}). Put the whole cell between "
            'quotation marks, and write those inside it as "", not as \\" (in R, qmethod="double").'
        ) from None


def _has_escaped_mark(cells: list[str], lines: list[str]) -> bool:
    """In a quoted cell that mark would have been doubled."""
    return any('\\"' in cell and cell.replace('"', '""') not in "".join(lines) for cell in cells)


def _has_loose_mark(lines: list[str]) -> bool:
    text = "".join(lines)
    return '"' in text and '"' in _QUOTED_CELL.sub("", text)


def _quotes_cells(lines: list[str], name: str, before: int, header: Header) -> bool:
    """Between tabs, spreadsheets quote whole cells and scripts quote nothing. Which wrote these lines?"""
    text, width = "".join(lines), header.width
    if header.padded:
        text = text.replace("\t ", "\t")

    def are_rows(text: str) -> bool:
        rows = filter(str.strip, text.split("\n"))
        return all(
            row.rstrip().count("\t") < len(header.columns) and row.count("\t") + 1 >= width for row in rows
        )

    quoted, rest = list(_QUOTED_CELL.finditer(text)), _QUOTED_CELL.sub("cell", text)
    if len(lines) > _SAMPLE_LINES:  # the sample may end inside a cell
        rest = re.sub(r'(?<![^\t\n])"(?:[^"]|"")*\Z', "cell" + "\t" * width, rest)
    if not are_rows(text):
        return not re.search(r'(?<![^\t\n])"', rest)
    if '"' in rest or not are_rows(rest):
        return False
    if not any('""' in cell[0][1:-1] for cell in quoted):
        for cell in quoted:
            indented = "\n\t" in cell[0] and not lines[0].startswith("\t")  # a row would not be
            if "\n" in cell[0] and not indented:
                line = before + 1 + text.count("\n", 0, cell.start())
                raise ValueError(
                    f"{name}, line {line}: the quotation mark may be text, or may open a cell of several "
                    "lines. Save the table as CSV or JSON Lines, which leave no doubt."
                )
    return True
