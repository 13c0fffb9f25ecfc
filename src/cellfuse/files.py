"""Where cached files go, and writing so that a crash or a full disk never leaves half a file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from safetensors import SafetensorError


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("CELLFUSE_CACHE") or platformdirs.user_cache_dir("cellfuse")) / kind


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary path to write, which replaces `path` only once it is whole and on disk."""
    # A folder, because safetensors adds temporary files of its own, which a kill would leave for good.
    workplace = path.with_name(f".{path.name}.partial")
    try:
        workplace.mkdir(exist_ok=True)
        yield (partial := workplace / path.name)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"Cannot write {path}: {reason}. The files saved before are intact.") from error
    finally:
        shutil.rmtree(workplace, ignore_errors=True)
