"""From a file's bytes to its text: decompressed, decoded whatever the locale, and in bounded memory."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

Source = str | os.PathLike[str]  # "-" is standard input

MAX_LINE = 1 << 26  # characters, where a line has to be held whole
BLOCK = 1 << 16

_DECOMPRESSORS: dict[str, Any] = {".bz2": bz2.BZ2Decompressor, ".xz": lzma.LZMADecompressor}
_PACKINGS = (".gz", *_DECOMPRESSORS)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f]")  # but not white space, or the escape of colour codes
_REMEDY = "If it is text, save it as UTF-8, or name its encoding, as in --encoding cp1252."


def name_of(source: Source) -> str:
    """How messages refer to `source`."""
    return "standard input" if source == "-" else os.fspath(source)


def suffix_of(source: Source) -> str:
    """The extension in lower case, less that of the compression."""
    stem, suffix = os.path.splitext(name_of(source).lower())
    return os.path.splitext(stem)[1] if suffix in _PACKINGS else suffix


class _Unpacked(io.RawIOBase):
    """All streams of a file, padded or not. `lzma.open` and `bz2.open` stop silently at a bad one."""

    def __init__(self, file: Any, decompressor: Callable[[], Any]) -> None:
        self.file, self.new_stream, self.stream = file, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self.stream.eof:
                rest = chain([self.stream.unused_data], iter(lambda: self.file.read(BLOCK), b""))
                if not (data := next(filter(None, (block.lstrip(b"\0") for block in rest)), b"")):
                    return 0
                self.stream = self.new_stream()
            elif not (data := self.file.read(BLOCK * self.stream.needs_input)) and self.stream.needs_input:
                raise EOFError("it ends too soon")
            if unpacked := self.stream.decompress(data, len(buffer)):
                buffer[: len(unpacked)] = unpacked
                return len(unpacked)


class TextFile:
    """An open file, to be read once. Every line end is `\\n`, unless `verbatim`."""

    def __init__(self, raw: Any, name: str, encoding: str | None, verbatim: bool) -> None:
        start = raw.peek(BLOCK)[:4096]
        marked = (marked for mark, marked in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
        self.name, self.encoding = name, next(marked, encoding or "utf-8")
        try:
            self.head = start.decode(self.encoding, "replace")
        except LookupError:
            raise ValueError(f"There is no encoding {encoding!r}. Try utf-8, cp1252 or gb18030.") from None
        controls = len(_CONTROL.findall(head := self.head[:1024]))
        if controls > 2 + len(head) // 20 or head.startswith(("%PDF-", "{\\rtf")):
            raise ValueError(f"{name} is not plain text. {_REMEDY}")
        self.file = io.TextIOWrapper(
            raw, self.encoding, "surrogateescape", newline="\n" if verbatim else None
        )

    def blocks(self) -> Iterator[str]:
        """The text in blocks that are cut anywhere."""
        return self._checked(lambda: self.file.read(BLOCK))

    def lines(self) -> Iterator[str]:
        """Each line with its end, as soon as it arrives."""
        return self._checked(lambda: self.file.readline(MAX_LINE + 1))

    def _checked(self, read: Callable[[], str]) -> Iterator[str]:
        line = 1
        while text := read():
            try:
                text.encode()  # bytes that the encoding lacks have arrived as lone surrogates
            except UnicodeEncodeError as error:
                line += text.count("\n", 0, error.start)
                raise ValueError(
                    f"{self.name}, line {line}: byte 0x{ord(text[error.start]) & 0xFF:02X} is not "
                    f"{self.encoding.removesuffix('-sig').upper()} text. {_REMEDY}"
                ) from None
            if "\0" in text and (mixed := re.search("\0.\0.\0", text)):  # as after PowerShell's >>
                line += text.count("\n", 0, mixed.start())
                raise ValueError(f"{self.name}, line {line} is UTF-16 or not text. {_REMEDY}")
            if len(text) > MAX_LINE and text[-1] != "\n":
                raise ValueError(
                    f"{self.name}, line {line} is longer than the limit of {MAX_LINE:,} characters. "
                    "Break it into lines."
                )
            line += text.count("\n")
            yield text


@contextmanager
def open_text(source: Source, encoding: str | None = None, verbatim: bool = False) -> Iterator[TextFile]:
    """A byte-order mark settles the encoding. Otherwise it is `encoding`, or UTF-8."""
    name = name_of(source)
    if source == "-" and sys.stdin is None:
        raise ValueError("Standard input is closed. Pipe some text in, or name a file.")
    packing = os.path.splitext(name.lower())[1]
    with ExitStack() as stack:
        raw: Any = sys.stdin.buffer if source == "-" else None
        raw = raw or stack.enter_context((gzip.open if packing == ".gz" else open)(source, "rb"))
        if packing in _DECOMPRESSORS:
            raw = io.BufferedReader(_Unpacked(raw, _DECOMPRESSORS[packing]))
        try:
            text = TextFile(raw if hasattr(raw, "peek") else io.BufferedReader(raw), name, encoding, verbatim)
            stack.callback(text.file.detach)  # standard input is not ours to close
            yield text
        except UnicodeError as error:
            raise ValueError(f"{name} cannot be decoded ({error}). {_REMEDY}") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if packing not in _PACKINGS or getattr(error, "errno", None):
                raise
            raise ValueError(
                f"{name} is not a whole {packing} file ({error}). Fetch or pack it again."
            ) from None


def read_text(source: Source, limit: int, encoding: str | None = None) -> str:
    """All of a file that has at most `limit` characters."""
    blocks, size = [], 0
    with open_text(source, encoding) as file:
        for block in file.blocks():
            blocks.append(block)
            if (size := size + len(block)) > limit:
                raise ValueError(f"{file.name} is too large: the limit is {limit:,} characters.")
    return "".join(blocks)
