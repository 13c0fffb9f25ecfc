"""Generated code on disk, shared by all of a user's processes."""

import uuid
from contextlib import suppress
from pathlib import Path

from ..files import cache_folder

_MOST_BYTES = 256 << 20
_WRITES_PER_TRIM = 256  # on average over all processes, since a look at a full folder takes half a second


def folder() -> Path:
    return cache_folder("kernels")


def read(name: str) -> bytes:
    """Empty if the entry is missing."""
    try:
        return (folder() / name).read_bytes()
    except OSError:
        return b""


def write(name: str, content: bytes) -> None:
    """Atomic, so that processes may race to write the same entry."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = folder() / f"{(chance := uuid.uuid4()).hex}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(folder() / name)
    finally:
        partial.unlink(missing_ok=True)
    if chance.int % _WRITES_PER_TRIM == 0:
        _trim()


def _trim() -> None:
    """The oldest entries make room. A process that loses one which it needs compiles it again."""
    entries = []
    for path in folder().iterdir():
        with suppress(FileNotFoundError):  # another process may be trimming too
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    excess = sum(size for _, size, _ in entries) - _MOST_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
