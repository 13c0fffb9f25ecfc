"""Where cached files go, and writing so that a crash or a full disk never leaves half a file."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs
from safetensors import SafetensorError


def cache_folder(kind: str) -> Path:
    try:
        return Path(os.environ.get("CELLFUSE_CACHE") or platformdirs.user_cache_dir("cellfuse")) / kind
    except RuntimeError as error:  # callers that can do without a cache expect this type
        raise OSError("There is no home folder to keep a cache in. Set CELLFUSE_CACHE.") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary path to write, which replaces `path` only once it is whole and on disk."""
    # A folder, because safetensors adds temporary files of its own, which a kill would leave for good.
    workplace = path.with_name(f".{path.name}.partial")
    try:
        workplace.mkdir(parents=True, exist_ok=True)
        yield (partial := workplace / path.name)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise _cannot_write(path, error) from error
    finally:
        shutil.rmtree(workplace, ignore_errors=True)


@contextmanager
def scratch_file(folder: Path | None) -> Iterator[IO[bytes]]:
    """A nameless file, whose errors name its folder."""
    file = None
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
    except OSError as error:
        if file is None or error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _cannot_write(f"in {folder or tempfile.gettempdir()}", error) from error
        raise


def _cannot_write(place: Path | str, error: Exception) -> OSError:
    reason = getattr(error, "strerror", None) or error
    return OSError(f"Cannot write {place}: {reason}. The files saved before are intact.")
