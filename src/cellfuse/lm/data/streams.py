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
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from typing import Any

from .mixtures import MixtureCheck

Source = str | os.PathLike[str]  # "-" is standard input

MAX_LINE = 1 << 26  # characters, where a line has to be held whole
BLOCK = 1 << 16
_BLOCKS_AHEAD = 256  # read beyond a bad byte, to tell a mixture of encodings from another encoding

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
_ARCHIVE = "an archive. Unpack it, and name the folder"
_OTHER_FORMATS = {  # by how they start
    rb"PK(\x03\x04|\x05\x06)": "an archive or an Office file. Unpack it, or save it as text or CSV",
    rb"(?s).{257}ustar(\0|  \0)|7z\xbc\xaf|Rar!\x1a": _ARCHIVE,
    rb"\x1f\x8b": "compressed. Unpack it, or if it holds one file, end its name with .gz",
    rb"BZh\d1AY": "compressed. Unpack it, or if it holds one file, end its name with .bz2",
    rb"\xfd7zXZ": "compressed. Unpack it, or if it holds one file, end its name with .xz",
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
        if controls > 2 + len(head) // 20:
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
        codec = codecs.lookup(self.encoding).name
        line, mixture, is_utf8 = 1, MixtureCheck(self.name, codec), codec.startswith("utf-8")
        while text := read():
            if text[-1] == _END_OF_FILE and not (text := (text + read()).removesuffix(_END_OF_FILE)):
                break
            if not (is_utf8 and mixture.utf8_line):  # from then on, any bad byte settles it
                mixture.feed(text)
            try:
                text.encode()  # bytes that the encoding lacks have arrived as lone surrogates
            except UnicodeEncodeError as error:
                line += text.count("\n", 0, error.start)
                if mixture.utf8_line and is_utf8:
                    raise mixture.error(line) from None
                if self.name != name_of("-"):  # which may never end
                    for block in islice(iter(lambda: self.file.read(BLOCK), ""), _BLOCKS_AHEAD):
                        mixture.feed(block)
                mixture.feed("")
                raise ValueError(
                    f"{self.name}, line {line}: byte 0x{ord(text[error.start]) & 0xFF:02X} is not "
                    f"{self.encoding.removesuffix('-sig').upper()} text. {_REMEDY}"
                ) from None
            if "\0" in text and (mixed := _UTF16_INSIDE.search(text)):  # as after PowerShell's >>
                line += text.count("\n", 0, mixed.start())
                raise ValueError(f"{self.name}, line {line} is UTF-16 or not text. {_REMEDY}")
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
        mixture.feed("")


@contextmanager
def open_text(source: Source, encoding: str | None = None, verbatim: bool = False) -> Iterator[TextFile]:
    """A byte-order mark settles the encoding. Otherwise it is UTF-8, or `encoding` if it cannot be that."""
    name = name_of(source)
    if (
        encoding
        and not encoding.lower().startswith("utf")
        and source != "-"
        and os.path.isfile(source)
        and _is_utf8(source)
    ):
        encoding = None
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


def _is_utf8(source: Source) -> bool:
    """Whether the first stretch beyond ASCII is valid UTF-8, as that of another encoding next to never is."""
    with suppress(ValueError), open_text(source) as file:
        blocks = file.blocks()
        return any(not block.isascii() for block in blocks) and next(blocks, "") is not None
    return False


def read_text(source: Source, limit: int, encoding: str | None = None) -> str:
    """All of a file that has at most `limit` characters."""
    blocks, size = [], 0
    with open_text(source, encoding) as file:
        for block in file.blocks():
            blocks.append(block)
            if (size := size + len(block)) > limit:
                raise ValueError(f"{file.name} is too large: the limit is {limit:,} characters.")
    return "".join(blocks)
