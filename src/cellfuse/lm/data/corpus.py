"""Text files to memory-mapped token ids, and batches of them.

The text is read once, numbering its words or characters as they first appear. Splitting, counting and
the change to the vocabulary's ids are then array operations, and each distinct word is looked up once.
"""

import dataclasses
import struct
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ...files import scratch_file
from ..config import Config
from .holdout import IdFile, StoredIds, chunks, draw_splits
from .reading import Reader
from .sources import SPLITS, describe
from .splitting import CONTINUED, Splitter
from .streams import Source, name_of
from .tokenizer import MISSING, Tokenizer
from .vocabulary import choose_tokens, learn_vocabulary

MAX_DISTINCT = 20_000_000  # words, whose spellings are all that is held in memory
_LONGEST_RUN = 64  # characters without a space, after which text may be held out


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    reason: str | None  # for the kind of tokens, if it was chosen here
    ids: dict[str, StoredIds]  # by split
    unknown: dict[str, int]  # tokens that became <unk>
    checksums: dict[str, int]
    origin: str | None = None  # which files each split comes from

    def unknown_share(self, split: str) -> float:
        """Of the tokens other than line ends."""
        tokens = len(self.ids[split]) - self.token_counts(split)[self.tokenizer.eos_id]
        return self.unknown[split] / max(int(tokens), 1)

    def token_counts(self, split: str = "train") -> NDArray[np.int64]:
        return _count(chunks(self.ids[split], [range(len(self.ids[split]))]), len(self.tokenizer))


def read_corpus(
    files: Mapping[str, Sequence[Source]],
    config: Config,
    tokenizer: Tokenizer | None = None,
    reader: Reader | None = None,
    scratch: Path | None = None,
) -> Corpus:
    """Tokenise the `files` of each split, and draw those that have none from the training text.

    The vocabulary is learnt from the training split unless `tokenizer` is given. The ids live in nameless
    files in the folder `scratch`, which vanish with the process.
    """
    reader, reason = reader or Reader(), None
    if tokenizer is not None and config.tokens == "auto":
        config, reason = config.replace(tokens=tokenizer.kind), "the vocabulary is given"
    with scratch_file(scratch) as file:
        numbering = _Numbering(config, reader, file, tokenizer)
        spans = numbering.read(files)
        if tokenizer is None:
            counts = numbering.counts(spans["train"])
            if config.tokens == "auto":
                kind, reason = choose_tokens(counts, config)
                config = config.replace(tokens=kind)
            tokenizer = learn_vocabulary(_subdivided(counts, config), config, describe(files["train"]))

        table, lengths = _lookup_table(numbering.numbers, tokenizer)
        if tokenizer.unk_id is None and MISSING in table:
            for sources in files.values():
                for source in sources:  # one of them raises, naming the line
                    deque(tokenizer.encode_file(source, reader.for_file(source, sources)), 0)

        ids, unknown, checksums = {}, {}, {}
        for split in SPLITS:
            tokens = _translate(chunks(numbering.units, spans[split]), table, lengths)
            ids[split], unknown[split], checksums[split] = _store(tokens, tokenizer, scratch)
    return Corpus(tokenizer, reason, ids, unknown, checksums)


class _Numbering:
    """Numbers characters, or the words between spaces, from which any other units can be had later."""

    def __init__(self, config: Config, reader: Reader, file: IO[bytes], given: Tokenizer | None) -> None:
        self.splitter, self.reader, self.file, self.units = Splitter.of(config), reader, file, IdFile(file)
        self.reading = given.reading if given else (False, config.keep_whitespace)
        if not self.splitter.by_character and self.splitter.version > 1:
            self.splitter = dataclasses.replace(self.splitter, kind="bpe", split_punctuation=False)
        self.numbers: dict[str, int] = defaultdict(count().__next__)

    def read(self, files: Mapping[str, Sequence[Source]]) -> dict[str, list[range]]:
        """Fill `units`, and return where each split lies in them."""
        drawn = len(files) < len(SPLITS)
        spans = {
            split: [self._append(sources, drawn and split == "train")] for split, sources in files.items()
        }
        if not drawn:
            return spans
        line_end, spread = self.numbers[self.splitter.line_end], self.reader.version > 1
        parts = draw_splits(self.units, spans["train"][0].stop, line_end, spread)
        kept = sorted((span for split in files for span in parts[split]), key=lambda span: span.start)
        return parts | spans | {"train": kept}

    def counts(self, spans: Sequence[range]) -> dict[str, int]:
        counts = _count(chunks(self.units, spans), len(self.numbers)).tolist()
        return {unit: n for unit, n in zip(self.numbers, counts, strict=True) if n}

    def _append(self, sources: Sequence[Source], divisible: bool) -> range:
        """Write the numbers of the units of `sources`, and return where they lie.

        Where the text is to be `divisible`, long runs without a space become several units.
        """
        splitter, start, blank = self.splitter, self.file.tell() // 4, True
        piece, numbers = "\n", self.numbers
        for source in sources:
            reader = self.reader.for_file(source, sources)
            blocks = reader.blocks(source, *self.reading, splitter.row_end)
            if splitter.verbatim and piece[-1] != "\n":  # the file before left its last line open
                blocks = chain("\n", blocks)
            for piece in splitter.stream(blocks, trim=divisible and splitter.trims):
                units = splitter.units(piece)
                if divisible and splitter.lossless and len(piece) > 9 * len(units):
                    units = list(chain.from_iterable(map(_cut_run, units)))
                self.file.write(struct.Struct(f"{len(units)}i").pack(*[numbers[unit] for unit in units]))
                blank = blank and piece.isspace()
                if len(numbers) > MAX_DISTINCT:
                    raise ValueError(
                        f"{name_of(source)} brings the text to more than {MAX_DISTINCT:,} distinct words, "
                        "which is the limit. Use --lowercase or --tokens char."
                    )
        if blank:
            raise ValueError(f"{describe(sources)} is empty. Name a file with text in it.")
        return range(start, self.file.tell() // 4)


def _cut_run(unit: str) -> Sequence[str]:
    if len(unit) <= _LONGEST_RUN or len(unit) <= _LONGEST_RUN * len(unit.split()):
        return (unit,)
    return [CONTINUED * bool(at) + unit[at : at + _LONGEST_RUN] for at in range(0, len(unit), _LONGEST_RUN)]


def _store(
    pieces: Iterable[StoredIds], tokenizer: Tokenizer, scratch: Path | None
) -> tuple[StoredIds, int, int]:
    """The ids as a memory map, how many of them became <unk>, and their checksum."""
    unknown = checksum = 0
    with scratch_file(scratch) as file:
        for tokens in pieces:
            missing = tokens == MISSING
            tokens[missing] = tokenizer.unk_id or 0
            unknown, checksum = unknown + int(np.count_nonzero(missing)), zlib.crc32(tokens.data, checksum)
            file.write(tokens.data)
        ids = np.memmap(file, np.int32, "r") if file.tell() else np.zeros(0, np.int32)
    while tokenizer.splitter.trims and ids[-2:].tolist() == [tokenizer.eos_id] * 2:
        ids = ids[:-1]
    return ids, unknown, checksum


def _count(numbers: Iterable[StoredIds], size: int) -> NDArray[np.int64]:
    counts = np.zeros(size, np.int64)
    for chunk in numbers:
        np.add.at(counts, chunk, 1)
    return counts


def _subdivided(counts: Mapping[str, int], config: Config) -> dict[str, int]:
    units: dict[str, int] = {}
    subdivide = Splitter.of(config).subdivide
    for word, times in counts.items():
        for unit in subdivide(word):
            units[unit] = units.get(unit, 0) + times
    return units


def _lookup_table(words: Iterable[str], tokenizer: Tokenizer) -> tuple[StoredIds, NDArray[np.int64]]:
    """The ids of all `words` end to end, and how many each has."""
    table, unit_ends, word_ends, words = array("i"), array("q", [0]), array("q", [0]), iter(words)
    while batch := list(islice(words, 10_000)):
        units = list(map(tokenizer.splitter.subdivide, batch))
        ids = list(tokenizer.lookup_all(list(chain.from_iterable(units))))
        table.extend(chain.from_iterable(ids))
        unit_ends.extend(map(len, ids))
        word_ends.extend(map(len, units))
    return np.frombuffer(table, np.int32), np.diff(np.cumsum(unit_ends)[np.cumsum(word_ends)])


def _translate(
    numbers: Iterable[StoredIds], table: StoredIds, lengths: NDArray[np.int64]
) -> Iterator[StoredIds]:
    """Replace unit number n by its `lengths[n]` ids, which `table` holds end to end."""
    ends, one_each = lengths.cumsum(), (lengths == 1).all()
    for chunk in numbers:
        if one_each:
            yield table[chunk]
        else:
            sizes = lengths[chunk]
            places = np.repeat(ends[chunk] - sizes.cumsum(), sizes)
            yield table[places + np.arange(len(places))]


def batch_rows(ids: StoredIds, batch_size: int, num_steps: int) -> StoredIds:
    """`batch_size` consecutive stretches of the text, each of whole windows plus one target."""
    length = len(ids) // batch_size
    rows = np.asarray(ids[: batch_size * length]).reshape(batch_size, length)
    return rows[:, : max(length - 1, 0) // num_steps * num_steps + 1]
