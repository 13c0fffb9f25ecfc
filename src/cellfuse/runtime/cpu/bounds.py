"""The addresses that generated code is given. In checked mode they carry the bounds of their buffers."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from ...codegen.llvm.emit import REPORT_WORDS
from ...codegen.llvm.target import CHECKED


class OutOfBounds(RuntimeError):
    """Generated code tried to load or store outside a buffer."""


class Address(int):
    """The start of a buffer. Its class tells a recording that this word is no plain number."""

    end: int
    tensor: Tensor | None = None


def region(start: int, size: int) -> int:
    """The address of a buffer of `size` bytes."""
    found = Address(start)
    found.end = start + size
    return found


def address(t: Tensor) -> int:
    found = Address(t.data_ptr())
    found.tensor = t
    if CHECKED:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        found.end = found + ((last + 1) * t.itemsize if t.numel() else 0)
    return found


@contextmanager
def checked_context(flush_denormals: bool, arguments: Sequence[int]) -> Iterator[array]:
    """A task's context in checked mode. A plain integer, if used as an address, has an empty buffer."""
    report = array("q", [0, -1] + [0] * (REPORT_WORDS - 2))
    triples = [word for n in arguments for word in (n, n, getattr(n, "end", n))]
    yield array("q", [flush_denormals, report.buffer_info()[0], len(arguments), *triples])
    offset, size = report[:2]
    if size >= 0:
        raise OutOfBounds(
            f"generated code reached byte {offset} of a buffer of {size} bytes. The access was skipped. "
            "This is a bug in cellfuse: please report it, with the cell and the shapes of its inputs."
        )
