"""The checkpoint format since TensorFlow 0.12: an index of entries that point into data files."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .messages import Damage, parse
from .table import blaming, checksum, read_table, varints
from .tensors import STORED, STRING, Variable, box_of, is_array, joined, shape_of, sides, widened


def read_bundle(index: Path) -> Iterator[Variable]:
    with blaming(index):
        records = dict(read_table(index))
        if b"" not in records:
            raise Damage("it has no header")
        header = parse("BundleHeader", records.pop(b""))
        if header.endianness:
            raise ValueError(f"{index} was written on a big-endian machine, which is not supported.")
        entries = {key: parse("BundleEntry", record) for key, record in records.items()}
        files = _data_files(
            index, header.num_shards, [entry for entry in entries.values() if not entry.slices]
        )
        for key, entry in entries.items():
            name = key.decode(errors="backslashreplace")
            if key.startswith(b"\0") or not is_array(name, entry.dtype):  # slices' keys start with a zero
                continue
            if not entry.slices:
                yield Variable(name, widened(_read(name, entry, files), entry.dtype))
                continue
            shape = shape_of(entry.shape)
            boxes = [box_of(part, shape) for part in entry.slices]
            parts = [entries.get(_slice_key(key, part)) for part in entry.slices]
            for box, part in zip(boxes, parts, strict=True):
                if not part or part.slices or (part.dtype, shape_of(part.shape)) != (entry.dtype, sides(box)):
                    raise Damage(f"a slice of {name} is missing or does not fit")
            yield joined(name, shape, entry.dtype, boxes, (_read(name, part, files) for part in parts))


def _data_files(index: Path, shards: int, entries: list[Any]) -> dict[int, Path]:
    """Checks every size in the index against the files, so that no more is allocated than they hold."""
    ends: dict[int, int] = {}
    for entry in sorted(entries, key=lambda entry: (entry.offset, entry.size)):
        if not 0 <= entry.shard_id < shards or entry.offset < ends.get(entry.shard_id, 0) or entry.size < 0:
            raise Damage("its entries overlap or lie outside the data")
        ends[entry.shard_id] = entry.offset + entry.size
        if entry.dtype in STORED:
            count, width = math.prod(shape_of(entry.shape)), np.dtype(STORED[entry.dtype]).itemsize
            fits = entry.size >= count if entry.dtype == STRING else entry.size == count * width
            if not fits:
                raise Damage(f"an entry has {entry.size:,} bytes for {count:,} values")
    files = {shard: index.with_suffix(f".data-{shard:05}-of-{shards:05}") for shard in ends}
    for shard, file in files.items():
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing. It holds the values that {index.name} lists.")
        with blaming(file):
            if (size := file.stat().st_size) < ends[shard]:
                raise Damage(f"it has {size:,} bytes, and the index needs {ends[shard]:,}")
    return files


def _read(name: str, entry: Any, files: dict[int, Path]) -> np.ndarray:
    path, shape = files[entry.shard_id], shape_of(entry.shape)
    raw = np.fromfile(path, np.uint8, entry.size, offset=entry.offset)
    with blaming(path):
        if entry.dtype == STRING:
            values, covered = _strings(raw.tobytes(), math.prod(shape))
        else:
            values, covered = raw.view(STORED[entry.dtype]), [raw]
        if checksum(*covered) != entry.crc32c:
            raise Damage(f"{name} fails its checksum")
    return values.reshape(shape)


def _strings(raw: bytes, count: int) -> tuple[np.ndarray, list[Any]]:
    """Stored as lengths, their checksum, then the bytes. The entry's checksum takes the lengths as uint32."""
    lengths, at = varints(raw, 0, count)
    if at + 4 + sum(lengths) != len(raw):
        raise Damage("strings overrun their entry")
    ends = np.cumsum([at + 4, *lengths])
    values = np.array(
        [raw[end - length : end] for end, length in zip(ends[1:], lengths, strict=True)], object
    )
    return values, [np.array(lengths, "<u4"), raw[at:]]


def _slice_key(name: bytes, part: Any) -> bytes:
    """TensorFlow's OrderedCode of (0, name, number of axes, each axis's start and length)."""
    escaped = b"\0\xff".join(run.replace(b"\xff", b"\xff\0") for run in name.split(b"\0"))
    axes = bytes([1, len(part.extent)]) if part.extent else b"\0"
    extents = (_signed(e.start) + _signed(e.length if e.HasField("length") else -1) for e in part.extent)
    return b"\0" + escaped + b"\0\1" + axes + b"".join(extents)


def _signed(number: int) -> bytes:
    """Seven bits a byte, after as many leading bits, opposite to the sign, as there are bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    marker = ((1 << size) - 1) << (7 * size)
    return ((number % (1 << 8 * size)) ^ marker).to_bytes(size, "big")
