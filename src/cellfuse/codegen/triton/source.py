"""Triton source as text, and the addresses of a plan's buffers in it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from ...passes.plan import Buffer, Place, Plan, lasting_buffers

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

FLOAT = tl.constexpr(tl.{})"""


class KernelSource:
    """A store to scratch memory or to a state is left out unless its buffer is read, or is `lasting`.

    A `chunked` kernel has a program to each sequence and each `chunk_steps` steps, with states of its own.
    """

    def __init__(self, plan: Plan, lasting: Iterable[Buffer] | None = None, chunked: bool = False) -> None:
        widths = (-(-b.width // 16) * 16 for b in plan.scratch)  # aligned, for vector loads
        *self.offsets, self.scratch_width = accumulate(widths, initial=0)
        self._arguments = [f"a{b.number}" for b in plan.arguments]
        self._chunked = chunked
        self.prologue = self._select_chunk(plan) if chunked else []  # runs once, before the time loop
        self.helpers: dict[str, str] = {}
        self._lines: list[tuple[int, list[str], Buffer | None]] = []  # by depth, with what they write
        self._read = {*(lasting_buffers(plan.phases) | {*plan.arguments} if lasting is None else lasting)}
        self._depth, self._count, self._once = 1, 0, False

    def _select_chunk(self, plan: Plan) -> list[str]:
        """Move the arguments, so that the rest of the kernel takes its chunk for the whole sequence."""
        moved = [f"a{b.number} += {b.kind}s_before * {b.width}" for b in plan.arguments if b.kind != "shared"]
        return [
            "if tl.load(wanted + tl.program_id(0)) == 0:",
            "    return",
            "steps_before = tl.program_id(1) * chunk_steps",
            "steps = tl.minimum(steps - steps_before, chunk_steps)",
            "table += 2 * steps_before",
            "streams_before = tl.where(packed != 0, 0, steps_before.to(tl.int64) * pitch)",
            "rows_before = tl.program_id(1).to(tl.int64) * tl.num_programs(0)",
            f"scratch += rows_before * {self.scratch_width}",
            *moved,
        ]

    def line(self, text: str, writes: Buffer | None = None) -> None:
        self._lines.append((self._depth, [text], writes))

    def gap(self) -> list[str]:
        """Lines that are added to this list later come here."""
        lines: list[str] = []
        self._lines.append((self._depth, lines, None))
        return lines

    @contextmanager
    def before_loop(self) -> Iterator[None]:
        """Values are computed `once`."""
        before, self._once = self._once, True
        yield
        self._once = before

    def value(self, expression: str, once: bool = False) -> str:
        self._count += 1
        (self.prologue.append if once or self._once else self.line)(f"v{self._count} = {expression}")
        return f"v{self._count}"

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def address(self, place: Place, row: str = "row", reading: bool = True, start: str = "start") -> str:
        buffer, offset = place
        if reading:
            self._read.add(buffer)
        if buffer.kind == "scratch":
            return f"scratch + {row} * {self.scratch_width} + {self.offsets[buffer.number] + offset}"
        if buffer.kind in ("constants", "indices"):
            return f"{buffer.kind} + {offset}"
        rows = {"stream": f"({start} + {row} * stride)", "row": row, "shared": "0"}[buffer.kind]
        return f"a{buffer.number} + {rows} * {buffer.width} + {offset}"

    def module(self, working: str, pointers: Sequence[str], integers: Sequence[str]) -> str:
        """It defines `kernel`, which takes the plan's arguments, scratch and tables, and then these."""
        last = [*integers, *["wanted", "chunk_steps"] * self._chunked]
        parameters = ", ".join([*self._arguments, "scratch", "constants", "indices", *pointers, *last])
        head = f"@triton.jit(do_not_specialize={last})\ndef kernel({parameters}):"
        kept = [
            "    " * depth + text
            for depth, lines, buffer in self._lines
            for text in lines
            if buffer is None or buffer.kind == "stream" or buffer in self._read
        ]
        kernel = "\n".join([head, *(f"    {text}" for text in self.prologue), *kept, ""])
        return "\n\n\n".join([_HEADER.format(working), *self.helpers.values(), kernel])
