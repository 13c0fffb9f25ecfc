"""Drawing validation and test text from a collection, and finding lines that the training text repeats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .sources import SPLITS

StoredIds = NDArray[np.int32]

CHUNK = 1 << 19  # ids handled at once
_ENOUGH_HELD_OUT, _MOST_STRETCHES = 100_000, 200
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class IdFile:
    """Slices of a file of ids. Unlike a memory map, it keeps no page of them in this process."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def __getitem__(self, span: slice) -> StoredIds:
        self.file.seek(4 * span.start)
        return np.frombuffer(self.file.read(4 * (span.stop - span.start)), np.int32)


def chunks(ids: StoredIds | IdFile, spans: Sequence[range]) -> Iterator[StoredIds]:
    for span in spans:
        for start in span[::CHUNK]:
            yield np.asarray(ids[start : min(start + CHUNK, span.stop)])


def draw_splits(units: IdFile, length: int, line_end: int, spread: bool = True) -> dict[str, list[range]]:
    """Cut `length` units into equal stretches, and each of those into 90% train, 5% valid and 5% test.

    The stretches grow in number and in length with the text, and a long text gives smaller shares, since more
    would only make validation slow. Without `spread` there is one stretch, and the shares are fixed.
    """
    count = min(max(1, math.isqrt(length) // 10), _MOST_STRETCHES) if spread else 1
    parts = max(20, length // _ENOUGH_HELD_OUT) if spread else 20
    shares = [parts * stretch - back for stretch in range(1, count + 1) for back in (2, 1, 0)]
    # A cut moves on to the next line end if one is near, unless that leaves a split with nothing.
    for reach in (length // max(40, 4 * count), 0):
        cuts = [0]
        for share in shares:
            cut = max(1, length * share // (parts * count))
            ends = np.flatnonzero(units[cut - 1 : min(cut + reach, length)] == line_end)
            cuts.append(max(cuts[-1], cut + int(ends[0]) if len(ends) else cut))
        spans = list(map(range, cuts, cuts[1:]))
        splits = {split: spans[place::3] for place, split in enumerate(SPLITS)}
        if all(map(any, splits.values())):
            break
    return splits


class Overlap(NamedTuple):
    repeated: int  # lines that also stand in the training text
    lines: int  # all that are not empty
    share: float  # of the tokens, in the repeated lines


def count_overlap(ids: Mapping[str, StoredIds], eos_id: int) -> dict[str, Overlap]:
    """For each held-out split. Lines are compared by a hash of their tokens."""
    held_out = {split: np.concatenate([*_line_hashes(ids[split], eos_id)], axis=1) for split in SPLITS[1:]}
    distinct = np.unique(np.concatenate([np.zeros(1, np.uint64), *(lines[0] for lines in held_out.values())]))
    trained, overlaps = np.zeros(len(distinct), np.bool_), {}
    for hashes, _ in _line_hashes(ids["train"], eos_id):
        places = distinct.searchsorted(hashes).clip(max=len(distinct) - 1)
        trained[places[distinct[places] == hashes]] = True
    for split, (hashes, lengths) in held_out.items():
        repeated = lengths[trained[distinct.searchsorted(hashes)]]
        overlaps[split] = Overlap(
            len(repeated), len(hashes), int(repeated.sum()) / max(int(lengths.sum()), 1)
        )
    return overlaps


def _line_hashes(ids: StoredIds, eos_id: int) -> Iterator[NDArray[np.uint64]]:
    """`[2, lines]`: the sum of a hash of each token with its place in the line, and the line's length."""
    total, length = np.zeros(1, np.uint64), 0  # of the line that a chunk begins in
    for chunk in chunks(ids, [range(len(ids))]):
        ends = np.flatnonzero(chunk == eos_id)
        starts = np.concatenate([[-length], ends + 1])
        places = np.arange(len(chunk)) - np.repeat(starts, np.diff(ends + 1, prepend=0, append=len(chunk)))
        mixed = ((places + 1) << 32 | chunk).view(np.uint64) * _MULTIPLIER
        sums = ((mixed ^ mixed >> np.uint64(29)) * _MULTIPLIER).cumsum()
        closed = np.concatenate([-total, sums[ends]])
        yield np.stack([np.diff(closed), (ends - starts[:-1]).astype(np.uint64)])[:, ends > starts[:-1]]
        total, length = sums[-1:] - closed[-1:], len(chunk) - starts[-1]
