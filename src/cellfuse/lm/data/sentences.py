"""Prose, a sentence to a line, for a model of what a speech recogniser writes."""

import re
from collections.abc import Iterable, Iterator

_LONGEST = 1 << 17  # characters held back in wait for a line end
_STOP = r"""[.!?…]+["'’”»)\]_]*"""
_TITLES = {"mr": "mister", "mrs": "missus", "dr": "doctor"}
_TITLE = re.compile(rf"\b({'|'.join(_TITLES)})\b(?: ?\.)?", re.IGNORECASE)
_INITIAL = re.compile(r"(?<![\w'’])([A-HJ-Z]|St)\.")
_END = re.compile(rf"""{_STOP}(?=\s+["'‘“«(_]*(\w))|[。！？।؟]""")
_WRAP = re.compile(r"\n(?<=[^\n]{40}\n)(?=[^\S\n]*\S)")  # a shorter line is a heading, or a paragraph's last
_PUNCTUATED = re.compile(rf"{_STOP}(?!\S)")


def split_sentences(blocks: Iterable[str]) -> Iterator[str]:
    """The text of `blocks` with a line end after each sentence, and none where a paragraph was wrapped.

    Text that has next to no punctuation is taken to be transcripts already, and keeps its lines.
    """
    rest, is_prose = "", None
    for block in blocks:
        rest += block
        if is_prose is None:
            is_prose = 20 * len(_PUNCTUATED.findall(block)) > block.count("\n")
        # The last line may be incomplete, and the one before may be wrapped onto it.
        cut = rest.rfind("\n", 0, max(0, len(rest.rstrip()) - 1)) + 1
        cut = cut or (rest.rfind(" ") + 1 or len(rest)) * (len(rest) > _LONGEST)
        if cut:
            following = rest[cut:].lstrip(" ")[:1] if is_prose else ""
            text = _split(rest[:cut] + following) if is_prose else rest[:cut]
            yield text[: len(text) - len(following)]
            rest = rest[cut:]
    yield _split(rest) if is_prose else rest


def _split(text: str) -> str:
    text = _TITLE.sub(lambda title: _TITLES[title[1].lower()].capitalize() + " ", _WRAP.sub(" ", text))
    return _END.sub(lambda end: end[0] if (end[1] or "").islower() else "\n", _INITIAL.sub(r"\1 ", text))
