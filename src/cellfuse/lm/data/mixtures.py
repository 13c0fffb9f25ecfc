"""Files that are partly UTF-8 and partly not. Whichever encoding reads one part garbles the other."""

import re

_LONGEST = 1 << 16  # characters held back in wait for a line's end
_BY_CHANCE = 200  # among this many short lines of another encoding, one may pass for UTF-8 all the same
_BAD_BYTE = re.compile("[\udc80-\udcff]")
# A few bytes of a Chinese or Korean encoding can be valid UTF-8 by chance, but hardly ever give these.
_BEYOND_CHANCE = re.compile(
    "[A-Za-z][\x80-\u024f]|[\x80-\u024f][A-Za-z]|[\u0800-\U0010ffff]|(?:[\x80-\u07ff][ -~]{0,9}){6}"
)


class MixtureCheck:
    """Is fed a file's text as `encoding` decodes it, with escaped bad bytes, and then an empty string."""

    def __init__(self, name: str, encoding: str) -> None:
        self.name, self.encoding = name, encoding
        self.line, self.rest = 1, ""
        self.utf8_line = self.other_line = 0  # the first of each kind
        self.utf8_count = self.other_count = 0

    def feed(self, text: str) -> None:
        if self.encoding.startswith(("utf-16", "utf-32")):  # their lines cannot be read as UTF-8 at all
            return
        whole = self.rest + text
        cut = whole.rfind("\n") + 1 if text and len(self.rest) < _LONGEST else len(whole)
        lines, self.rest = whole[:cut], whole[cut:]
        if not lines.isascii():
            if not self.encoding.startswith("utf-8"):
                lines = lines.encode(self.encoding, "surrogateescape").decode("utf-8", "surrogateescape")
            for number, line in enumerate(lines.split("\n"), self.line):
                if _BAD_BYTE.search(line):
                    self.other_line, self.other_count = self.other_line or number, self.other_count + 1
                elif _BEYOND_CHANCE.search(line):
                    self.utf8_line, self.utf8_count = self.utf8_line or number, self.utf8_count + 1
        self.line += lines.count("\n")
        if self.other_line and self.utf8_count * _BY_CHANCE > self.other_count:
            raise self.error(self.other_line)

    def error(self, other_line: int) -> ValueError:
        return ValueError(
            f"{self.name} mixes encodings: line {self.utf8_line} is UTF-8, but line {other_line} is not. "
            "No one encoding reads both. Mend the odd lines, and save all of it as UTF-8."
        )
