"""LevelDB's sorted table, the container of a bundle's index and of a whole old checkpoint."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import cramjam
import google_crc32c
import numpy as np

from .messages import Damage

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER, _TRAILER = 48, 5  # a block's trailer is its compression and its checksum
_MAX_EXPANSION = 22  # Snappy's densest element makes 64 bytes of 3
_MAX_KEY = 1 << 14


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Damage as damage:
        raise ValueError(f"{path} is damaged or cut short: {damage}. Copy it again.") from None


def checksum(*parts: Any) -> int:
    """CRC32C, masked as LevelDB stores it."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, np.frombuffer(part, np.uint8))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def varints(data: bytes | memoryview, at: int, count: int) -> tuple[list[int], int]:
    """`count` numbers from position `at` on, and the position after them."""
    numbers = []
    for _ in range(count):
        number = 0
        for place, byte in enumerate(data[at : at + 10]):
            number |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                break
        else:
            raise Damage("a number has no end")
        numbers.append(number)
        at += place + 1
    return numbers, at


def is_table(path: Path) -> bool:
    with path.open("rb") as file:
        return _footer(file).endswith(MAGIC)


def _footer(file: BinaryIO) -> bytes:
    file.seek(max(file.seek(0, os.SEEK_END) - _FOOTER, 0))
    return file.read(_FOOTER)


def read_table(path: Path) -> Iterator[tuple[bytes, memoryview]]:
    """Keys and values in order, holding one block at a time."""
    with path.open("rb") as file:
        footer = _footer(file)
        if len(footer) < _FOOTER or not footer.endswith(MAGIC):
            file.seek(0)
            if file.read(23) == b"version https://git-lfs":
                raise ValueError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
            raise Damage("it does not end as a TensorFlow checkpoint does")
        limit = file.tell() - _FOOTER
        (_, _, index_at, index_size), _ = varints(footer, 0, 4)
        start = 0
        for _, handle in _entries(_block(file, index_at, index_size, limit)):
            (at, size), _ = varints(handle, 0, 2)
            if at < start:
                raise Damage("its blocks overlap")
            entries = deque(_entries(_block(file, at, size, index_at)))
            while entries:  # handed over, not kept: a block may be a whole embedding
                yield entries.popleft()
            start = at + size + _TRAILER


def _block(file: BinaryIO, at: int, size: int, limit: int) -> memoryview:
    if at + size + _TRAILER > limit:
        raise Damage(f"a block of {size:,} bytes at byte {at:,} lies past its end")
    file.seek(at)
    block = memoryview(file.read(size + _TRAILER))
    if checksum(block[:-4]) != int.from_bytes(block[-4:], "little"):
        raise Damage(f"the block at byte {at:,} fails its checksum")
    if block[size] == 0:
        return block[:size]
    if block[size] != 1 or varints(block, 0, 1)[0][0] > _MAX_EXPANSION * size:
        raise Damage(f"the block at byte {at:,} is not Snappy data")
    try:
        return memoryview(cramjam.snappy.decompress_raw(block[:size]))
    except cramjam.DecompressionError:
        raise Damage(f"the block at byte {at:,} does not decompress") from None


def _entries(block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    # The block ends with restart offsets and their count, which only a search would need.
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    at, key = 0, b""
    while at != end:
        (shared, own, size), at = varints(block, at, 3)
        if shared > len(key) or shared + own > _MAX_KEY or at + own + size > end:
            raise Damage("an entry overruns its block")
        key = key[:shared] + block[at : at + own]
        yield key, block[at + own : at + own + size]
        at += own + size
