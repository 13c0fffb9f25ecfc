"""Generated code on disk, shared by all of a user's processes."""

import os
import uuid
from pathlib import Path

import platformdirs


def folder() -> Path:
    return Path(os.environ.get("CELLFUSE_CACHE") or platformdirs.user_cache_dir("cellfuse")) / "kernels"


def read(name: str) -> bytes:
    """Empty if the entry is missing."""
    try:
        return (folder() / name).read_bytes()
    except OSError:
        return b""


def write(name: str, content: bytes) -> None:
    """Atomic, so that processes may race to write the same entry."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = folder() / f"{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(folder() / name)
    finally:
        partial.unlink(missing_ok=True)
