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
_BY_CHANCE = 200  # among this many lines of another encoding, one may pass for UTF-8

_PACKINGS = (".gz", ".bz2", ".xz")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f]")  # but not white space, or the escape of colour codes
_ARCHIVE = "an archive. Unpack it, and name the folder"
_OTHER_FORMATS = {  # by how they start
    rb"PK(\x03\x04|\x05\x06)": "an archive or an Office file. Unpack it, or save it as text or CSV",
    rb"(?s).{257}ustar(\0|  \0)|7z\xbc\xaf|Rar!\x1a": _ARCHIVE,
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18": "compressed with Zstandard or LZ4. Unpack it",
    rb"\xd0\xcf\x11\xe0|%PDF-|\{\\rtf": "not plain text, but a PDF or Office file. Save it as text or CSV",
    rb"PAR1\x15|ARROW1\0|SQLite format 3\0": "a binary table. Save it as CSV or JSON Lines",
}
_END_OF_FILE = "\x1a"  # Ctrl-Z, which DOS programs and `copy` append
_SOURCE_SUFFIX = re.compile(
    r"\.(c|cc|cpp|cs|css|cu|go|h|hpp|hs|html|java|jl|jsx?|kt|lua|m|md|mjs|php|pl|pyi?|r|rb|rs|rst|scala|sh"
    r"|sql|swift|tex|toml|tsx?|xml|ya?ml)"
)
# What is left of a line end when its bytes are read as the other of UTF-16 and an 8-bit encoding.
_UTF16_INSIDE, _BYTES_INSIDE = re.compile("\0.\0.\0"), re.compile("\u0a0d|[\u2020-\u7e7e]{3}[\u0a20-\u0a7e]")
# A few bytes of another encoding can be valid UTF-8 by chance, but hardly ever give these characters.
_PLAINLY_UTF8 = re.compile(
    "[a-z][\x80-\u024f]|[\x80-\u024f][a-z]|[\u2010-\u20ac\U0001f300-\U0001faff]"
    "|[\u0800-\U0010ffff]{2}|(?:[\x80-\u07ff][ -~]{0,9}){6}"
)
_C1_CONTROL = re.compile("[\x80-\x9f]")
_ISO_2022 = re.compile(r"\x1b\$[@AB()]")
_UTF16_REMEDY = "Save all of it as UTF-8, or if it is UTF-16 without a mark, pass --encoding utf-16-le."
_REMEDY = "If it is text, save it as UTF-8, or name its encoding, as in --encoding cp1252."


def name_of(source: Source) -> str:
    """How messages refer to `source`."""
    return "standard input" if source == "-" else os.fspath(source)


def suffix_of(source: Source) -> str:
    """The extension in lower case, less that of the compression."""
    stem, suffix = os.path.splitext(name_of(source).lower())
    return os.path.splitext(stem)[1] if suffix in _PACKINGS else suffix


def is_source_code(source: Source) -> bool:
    """Or markup. Such a file is neither a table nor a split, whatever it holds or is called."""
    return bool(_SOURCE_SUFFIX.fullmatch(suffix_of(source)))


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


def _unpacked(raw: Any) -> Any:
    start = raw.peek(BLOCK)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if re.match(rb"BZh\d(1AY|\x17rE)", start):
        return io.BufferedReader(_Unpacked(raw, bz2.BZ2Decompressor))
    if start.startswith(b"\xfd7zXZ"):
        return io.BufferedReader(_Unpacked(raw, lzma.LZMADecompressor))
    return raw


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
        if suffix_of(name) in (".tar", ".tgz", ".tbz2", ".txz"):
            raise ValueError(f"{name} is {_ARCHIVE}.")
        for mark, cause in _OTHER_FORMATS.items():
            if re.match(mark, start):
                raise ValueError(f"{name} is {cause}.")
        controls = len(_CONTROL.findall(head := self.head[:1024]))
        if controls > (2 + len(head) // 20 if re.search(r"\s", head) else head.count(_END_OF_FILE)):
            remedy = _UTF16_REMEDY if _UTF16_INSIDE.search(head) else _REMEDY
            raise ValueError(f"{name} is not plain text. {remedy}")
        if _ISO_2022.search(self.head):
            raise ValueError(f"{name} has the escapes of ISO 2022. Name that, as in --encoding iso2022_jp.")
        self._utf8_lines = self._other_lines = 0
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
        line, is_unicode = 1, codecs.lookup(self.encoding).name.startswith("utf")
        while text := read():
            if text[-1] == _END_OF_FILE and not (text := (text + read()).removesuffix(_END_OF_FILE)):
                break
            if not (is_unicode or text.isascii()):
                self._refuse_utf8(text, line)
                if control := _C1_CONTROL.search(text):
                    line += text.count("\n", 0, control.start())
                    raise ValueError(
                        f"{self.name}, line {line} has a control code in {self.encoding}, where Windows has "
                        "a letter or mark. Try its encoding, as in --encoding cp1252."
                    )
            try:
                text.encode()  # bytes that the encoding lacks have arrived as lone surrogates
            except UnicodeEncodeError as error:
                line += text.count("\n", 0, error.start)
                raise ValueError(
                    f"{self.name}, line {line}: byte 0x{ord(text[error.start]) & 0xFF:02X} is not "
                    f"{self.encoding.removesuffix('-sig').upper()} text. {_REMEDY}"
                ) from None
            if "\0" in text and (mixed := _UTF16_INSIDE.search(text)):  # as after PowerShell's >>
                line += text.count("\n", 0, mixed.start())
                raise ValueError(f"{self.name}, line {line} is UTF-16 or not text. {_UTF16_REMEDY}")
            if self.encoding.lower().startswith("utf-16") and (mixed := _BYTES_INSIDE.search(text)):
                line += text.count("\n", 0, mixed.start())
                raise ValueError(f"{self.name} is UTF-16, but line {line} is not. Save all of it as UTF-8.")
            if len(text) > MAX_LINE and text[-1] != "\n":
                raise ValueError(
                    f"{self.name}, line {line} is longer than the limit of {MAX_LINE:,} characters. "
                    "Break it into lines."
                )
            line += text.count("\n")
            yield text

    def _refuse_utf8(self, text: str, first_line: int) -> None:
        """An 8-bit encoding would decode UTF-8 without complaint, and garble it."""
        again = text.encode(self.encoding, "surrogateescape").decode("utf-8", "replace")
        for number, line in enumerate(again.split("\n"), first_line):
            self._other_lines += "\ufffd" in line
            self._utf8_lines += (found := "\ufffd" not in line and bool(_PLAINLY_UTF8.search(line)))
            if found and self._utf8_lines * _BY_CHANCE > self._other_lines:
                raise ValueError(
                    f"{self.name}, line {number} is UTF-8, not {self.encoding}: {line.strip()[:40]!r}. "
                    "Drop --encoding, and save any text that has another encoding as UTF-8."
                )


@contextmanager
def open_text(source: Source, encoding: str | None = None, verbatim: bool = False) -> Iterator[TextFile]:
    """The encoding is that of a byte-order mark, or else `encoding`, or else UTF-8."""
    name = name_of(source)
    if source == "-" and sys.stdin is None:
        raise ValueError("Standard input is closed. Pipe some text in, or name a file.")
    with ExitStack() as stack:
        raw: Any = sys.stdin.buffer if source == "-" else stack.enter_context(open(source, "rb"))
        raw = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
        try:
            text = TextFile(_unpacked(raw), name, encoding, verbatim)
            stack.callback(text.file.detach)  # standard input is not ours to close
            yield text
        except UnicodeError as error:
            raise ValueError(f"{name} cannot be decoded ({error}). {_REMEDY}") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(
                f"{name} is not a whole compressed file ({error}). Fetch or pack it again."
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
