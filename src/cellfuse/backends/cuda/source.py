"""Triton source as text, and the addresses of a plan's buffers in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from ...compiler.plan import Buffer, Place, Plan


class Source:
    def __init__(self, plan: Plan) -> None:
        *self._offsets, used = accumulate((-(-b.width // 16) * 16 for b in plan.scratch), initial=0)
        self.scratch_width = used
        self.prologue: list[str] = []  # runs once, before the time loop
        self.helpers: dict[str, str] = {}
        self._lines: list[tuple[str, Buffer | None]] = []
        self._read: set[Buffer] = set()
        self._depth, self._count = 1, 0

    def line(self, text: str, writes: Buffer | None = None) -> None:
        self._lines.append(("    " * self._depth + text, writes))

    def value(self, expression: str, once: bool = False) -> str:
        self._count += 1
        (self.prologue.append if once else self.line)(f"v{self._count} = {expression}")
        return f"v{self._count}"

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def address(self, place: Place, row: str = "row", reading: bool = True) -> str:
        buffer, offset = place
        if reading:
            self._read.add(buffer)
        if buffer.kind == "scratch":
            return f"scratch + {row} * {self.scratch_width} + {self._offsets[buffer.number] + offset}"
        if buffer.kind in ("constants", "indices"):
            return f"{buffer.kind} + {offset}"
        rows = {"stream": f"(start + {row} * stride)", "row": row, "shared": "0"}[buffer.kind]
        return f"a{buffer.number} + {rows} * {buffer.width} + {offset}"

    def body(self) -> list[str]:
        """Without the stores to scratch memory whose values only ever came from registers."""
        kept = [text for text, b in self._lines if b is None or b.kind != "scratch" or b in self._read]
        return [*(f"    {text}" for text in self.prologue), *kept]
