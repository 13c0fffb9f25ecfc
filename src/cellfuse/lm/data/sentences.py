"""Prose, a sentence to a line, for a model of what a speech recogniser writes.

Each paragraph is judged by itself, so that one file may hold both prose and transcripts.
"""

from collections.abc import Iterable, Iterator

import regex

_LONGEST = 1 << 17  # characters held back in wait for a line's or a paragraph's end
_MOST_LINES = 100  # after which a paragraph ends with the next line that ends a sentence
_FULL = 0.75  # of the longest line; typists and `fmt` break some lines early
_LONGEST_SENTENCE = 100  # words, on average, in what counts as punctuated

_TERMINAL, _GAP = r"[\p{Sentence_Terminal}…]", r"[^\p{L}\p{N}]"
_UNSPACED = r"\p{Line_Break=Ideographic}\p{Line_Break=Complex_Context}"
_START = r"(?<![\p{L}\p{N}\p{M}'’])"
_TITLES = (  # those that are words too count only with a capital
    r"(?i:st|prof|capt|lt|lieut|sgt|cpl|cmdr|supt|insp|revd|messrs|mme|mlle|mt)"
    r"|Ms|Mx|Rev|Fr|Hon|Sen|Rep|Gov|Pres|Gen|Col|Maj|Adm|Sr|Sra"
)
_TITLE = regex.compile(r"(?<![\p{L}\p{N}])([Mm][Rr][Ss]?|[Dd][Rr]) ?\.")
_INITIAL = rf"(?!I)\p{{Lu}}|(?:(?i:mrs?|dr)|(?:{_TITLES}|\p{{Lu}})\.) +I"  # by itself, I is the pronoun
_ABBREVIATION = regex.compile(rf"\.(?<={_START}(?:{_INITIAL}|{_TITLES}|\p{{L}}\.\p{{Ll}})\.)")
# With all up to the next word. The marks inside 3.14 and example.org end nothing.
_END = regex.compile(rf"(?![.!?．](?![{_UNSPACED}])[\p{{L}}\p{{N}}]){_TERMINAL}{_GAP}*(?=(\p{{SB=Lower}})?)")
_CLOSED = regex.compile(rf"(?r){_TERMINAL}{_GAP}*")  # these two are matched from a line's end
_MARKED = regex.compile(r"(?r)\p{P}")
_CAPITALISED = regex.compile(r"\p{Lu}\p{Ll}")
_FIRST_WORD = regex.compile(rf"\s*([^\s{_UNSPACED}]*)")


def split_sentences(blocks: Iterable[str]) -> Iterator[str]:
    """The text of `blocks` with a line end after each sentence, and none where a paragraph was wrapped."""
    rest, size, paragraph = "", 0, list[str]()
    for block in blocks:
        *lines, rest = (rest + block).split("\n")
        done = []
        for line in map(str.rstrip, lines):
            if line:
                paragraph.append(line)
                size += len(line)
            if not line or size > _LONGEST or (len(paragraph) > _MOST_LINES and _CLOSED.match(line)):
                done.append(_sentences(paragraph))
                size, paragraph = 0, []
        if len(rest) > _LONGEST:
            cut = rest.rfind(" ") + 1 or len(rest)
            done.append(_sentences(paragraph) + _split(rest[:cut]))
            rest, size, paragraph = rest[cut:], 0, []
        yield "".join(done)
    yield _sentences([*paragraph, rest.rstrip()] if rest.strip() else paragraph)


def _sentences(paragraph: list[str]) -> str:
    return "".join(_split(line) + "\n" for line in _unwrapped(paragraph))


def _unwrapped(lines: list[str]) -> list[str]:
    """A paragraph was wrapped if it is punctuated, and most lines that stop inside a sentence are full."""
    if len(lines) < 2:
        return lines
    width = _FULL * max(map(len, lines))
    words = [match[1] for match in map(_FIRST_WORD.match, lines[1:]) if match]
    full = [len(line) + 1 + len(word) > width for line, word in zip(lines, words, strict=False)]
    unfinished = [is_full for line, is_full in zip(lines, full, strict=False) if not _CLOSED.match(line)]
    if 2 * sum(unfinished) <= len(unfinished) > 0 or not _is_punctuated(lines):
        return lines
    breaks = ["\n" if not is_full else " " if word else "" for is_full, word in zip(full, words, strict=True)]
    return "".join(map(str.__add__, lines, [*breaks, ""])).split("\n")


def _is_punctuated(lines: list[str]) -> bool:
    """Marks at the ends of lines are no sign of wrapping, unless the paragraph is one written sentence."""
    if len(lines) > 3 and all(line.lstrip()[:1].isupper() for line in lines):
        return False
    ends = sum(end.end() < len(line) for line in map(_undotted, lines) for end in _END.finditer(line))
    words = sum(len(line.split()) for line in lines)
    ends += bool(_MARKED.match(lines[-1])) and not lines[0].lstrip()[:1].islower()
    return _LONGEST_SENTENCE * ends >= words


def _undotted(line: str) -> str:
    """Without the full stops of titles and abbreviations."""
    return _ABBREVIATION.sub(" ", _TITLE.sub(r"\1 ", line))


def _split(line: str) -> str:
    """Where sentences start with capitals, a word in lower case starts none, as in "Go!" said he."""
    if not _END.search(line):
        return line
    has_capitals = _CAPITALISED.search(line)
    return _END.sub(lambda end: end[0] if has_capitals and end[1] else "\n" + end[0], _undotted(line))
