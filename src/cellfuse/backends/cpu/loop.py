"""A whole time loop as one native call.

Threads form teams. Each team takes a range of the batch through all steps, with no word to the others.
A team has several members only if rows are few or the weights outgrow a core's cache: they then share the
columns of each product, and meet after every phase.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from ...compiler.plan import Buffer, Place, Plan, Product
from .. import memory
from ..layout import Layout
from . import gemm, native, target
from .emit import Function, Module, Pointer, Value, Variable
from .sweeps import emit_sweep, without_recomputation
from .target import Target
from .tiles import Tiling

_FIELDS = (
    *("steps", "reverse", "table", "pitch", "stride", "members", "flags"),
    *("product", "copies", "scratch", "constants", "indices"),
)
_FLAG_WORDS = 16  # each member's flag has two cache lines to itself
_ROWS_TOGETHER = 4  # enough to overlap one row's latencies with the next row's work
_CORE_CACHE = 600_000  # bytes of weights that stay in one core's own cache


class Kernel:
    prepare = staticmethod(gemm.pack)

    def __init__(
        self, plan: Plan, device: torch.device, dtype: torch.dtype, operands: torch.dtype | None
    ) -> None:
        self.library = gemm.library_for(dtype, operands)
        emitter = Emitter(plan, target.current(), self.library.tiling)
        self.source = str(emitter.module)
        (self.worker,) = native.load(emitter.module, "loop")
        self.weights = [product.weight for product in plan.products]
        self.scratch_width, self.dtype, self.device = emitter.scratch_width, dtype, device
        self.constants = torch.tensor(plan.constants, dtype=torch.float64, device=device).to(dtype)
        self.indices = torch.tensor(plan.indices, dtype=torch.int64, device=device)
        self.multiplications = sum(p.weight.groups * p.inner * p.columns for p in plan.products)
        self.weight_bytes = self.multiplications * dtype.itemsize // (1 + self.library.tiling.pairs)
        self.row_work = self.multiplications + 100 * sum(
            s.runs * s.width for p in plan.phases for s in p.sweeps
        )

    def launch(
        self, arguments: list[Tensor], weights: list[gemm.Packed], layout: Layout, reverse: bool
    ) -> None:
        teams, members = self._teams(layout)
        scratch = memory.empty(layout.batch, self.scratch_width, self.dtype, self.device)
        flags = (
            torch.zeros(teams * members * _FLAG_WORDS, dtype=torch.int64, device=self.device)
            if members > 1
            else None
        )
        context = [
            *(layout.steps, reverse, 0 if layout.table is None else layout.table.ctypes.data),
            *(layout.pitch, layout.stride, members, 0 if flags is None else flags.data_ptr()),
            *(self.library.product, gemm.scratch(self.library.tiling, teams * members), scratch.data_ptr()),
            *(self.constants.data_ptr(), self.indices.data_ptr()),
            *[t.data_ptr() for t in arguments],
            *[packed.panels.data_ptr() for packed in weights],
            *layout.shares(teams),
        ]
        native.launch(self.worker, teams * members, context)

    def _teams(self, layout: Layout) -> tuple[int, int]:
        threads = max(1, min(native.threads(), (layout.rows + 4) * self.row_work // gemm.WORK_PER_THREAD))
        members = 1
        for larger in (n for n in range(2, threads + 1) if threads % n == 0):
            rows = layout.rows / layout.steps * members / threads  # of one team at one step
            streams_weights = self.weight_bytes / members > _CORE_CACHE and rows < 16
            if not streams_weights and (rows >= 1 or self.multiplications / larger < 50_000):
                break
            members = larger
        return min(threads // members, layout.batch), members


class Emitter:
    def __init__(self, plan: Plan, target: Target, tiling: Tiling) -> None:
        self.tiling, self.module = tiling, Module(target)
        phases = without_recomputation(plan)
        widths = [-(-buffer.width // 16) * 16 for buffer in plan.scratch]
        *self.scratch_offsets, used = accumulate(widths, initial=0)
        self.scratch_width = used | 16  # an odd number of cache lines

        self.f = f = self.module.function("loop", 3)
        begin, end, address = f.parameters
        context = Pointer(address, "i64")
        count = len(_FIELDS) + len(plan.arguments) + len(plan.products)
        words = [(context + i).load() for i in range(count)]
        self.fields = fields = dict(zip(_FIELDS, words, strict=False))
        self.arguments = words[len(_FIELDS) :]
        weights = dict(zip(plan.products, self.arguments[len(plan.arguments) :], strict=True))
        members = fields["members"]

        with f.flushing_denormals(), f.loop(begin, end) as worker:
            team, self.member = worker // members, worker % members
            self.flags = Pointer(fields["flags"], "i64") + team * members * _FLAG_WORDS
            self.copies = Pointer(fields["copies"], tiling.element) + worker * tiling.scratch
            self.phase, self.patience = Variable(f.constant(0)), Variable(f.constant(1000))
            first, bound = ((context + team + count + i).load() for i in (0, 1))
            with f.loop(0, fields["steps"]) as n:
                t = fields["reverse"].equals(0).select(n, fields["steps"] - 1 - n)
                self.start, last = Variable(t * fields["pitch"]), Variable(bound)
                with f.when(fields["table"].differs(0)):
                    entry = Pointer(fields["table"], "i64") + t * 2
                    self.start.set(entry.load())
                    last.set((entry + 1).load().at_most(bound))
                rows = last.get() - first
                with f.when(rows > 0):
                    for products, sweeps in phases:
                        if products:
                            with self._parts() as part:
                                for product in products:
                                    self._product(product, weights[product], first, rows, part)
                        if sweeps:
                            with self._parts() as part:
                                self._sweeps(sweeps, *(first + self._share(rows, part + i) for i in (0, 1)))

    def _share(self, total: Value | int, part: Value) -> Value:
        members = self.fields["members"]
        return (part * total + members - 1) // members

    def _address(self, place: Place, row: Value) -> Pointer:
        buffer = place.buffer
        if buffer.kind in ("constants", "indices"):
            return (
                Pointer(self.fields[buffer.kind], "i64" if buffer.kind == "indices" else self.tiling.element)
                + place.offset
            )
        if buffer.kind == "scratch":
            start = Pointer(self.fields["scratch"], self.tiling.element) + self.scratch_offsets[buffer.number]
        else:
            start = Pointer(self.arguments[buffer.number], self.tiling.element)
        if buffer.kind == "stream":
            start += self.start.get() * buffer.width
        return start + row * self._pitch(buffer) + place.offset

    def _pitch(self, buffer: Buffer) -> Value | int:
        if buffer.kind == "stream":
            return self.fields["stride"] * buffer.width
        return {"row": buffer.width, "scratch": self.scratch_width}.get(buffer.kind, 0)

    def _sweeps(self, sweeps: tuple, first: Value, last: Value) -> None:
        f = self.f
        with f.loop(first, last, _ROWS_TOGETHER) as top:
            for sweep in sweeps:
                with f.loop(top, (top + _ROWS_TOGETHER).at_most(last)) as row:
                    emit_sweep(
                        f,
                        sweep,
                        lambda place: self._address(place, row),
                        self.tiling.element,
                        self.tiling.lanes,
                    )

    def _product(self, product: Product, weight: Value, first: Value, rows: Value, part: Value) -> None:
        f, panel = self.f, self.tiling.panel
        panels, size = -(-product.columns // panel), self.tiling.panel_size(product.inner)
        mine = [self._share(panels * product.weight.groups, part + i) for i in (0, 1)]
        with f.loop(mine[0] // panels, (mine[1] + panels - 1) // panels) as group:
            begin, end = (mine[0] - group * panels).at_least(0), mine[1] - group * panels
            column = group * product.columns + begin * panel
            f.call(
                self.fields["product"],
                self._address(product.row, first) + group * product.inner,
                Pointer(weight, self.tiling.element) + (group * panels + begin) * size,
                self._address(product.addend, first) + column if product.addend else 0,
                self._address(product.result, first) + column,
                self.copies,
                *(rows, product.inner, (end * panel).at_most(product.columns) - begin * panel),
                *(self._pitch(product.row.buffer), 1, 0, 0, size),
                self._pitch(product.addend.buffer) if product.addend else 0,
                self._pitch(product.result.buffer),
            )

    @contextmanager
    def _parts(self) -> Iterator[Value]:
        """Run the block for this member's part of a phase, and leave when all parts are done.

        A part's flag is odd while it is being worked on. A member takes over any part that nobody starts, so
        the loop ends however many threads really run.
        """
        f, members = self.f, self.fields["members"]
        free = self.phase.get()
        self.phase.set(free + 2)
        with f.loop(0, members) as turn:
            part = self.member + turn
            part = (part < members).select(part, part - members)
            flag = (self.flags + part * _FLAG_WORDS).raw
            mine = Variable(members.equals(1))
            with f.when(members > 1):
                _await_or_claim(f, flag, free, turn.equals(0).select(0, self.patience.get()), mine)
                with f.when(turn > 0):  # having once stood in for a member, do not wait long for it again
                    self.patience.set(mine.get().select(2, 1000))
            with f.when(mine.get()):
                yield part
                with f.when(members > 1):
                    f.write(f"store atomic {free + 2}, {flag} release, align 8")


def _await_or_claim(f: Function, flag: Value, free: Value, patience: Value, mine: Variable) -> None:
    spins, seen = Variable(f.constant(0)), Variable(free)

    def unfinished() -> Value:
        seen.set(f.value("i64", 0, f"load atomic i64, {flag} acquire, align 8"))
        return (seen.get() < free + 2) & mine.get().equals(0)

    with f.repeat(unfinished):
        with f.when(seen.get().equals(free) & (spins.get() >= patience)):
            swap = f.value("{i64, i1}", 0, f"cmpxchg {flag}, {free}, {free + 1} acquire monotonic")
            mine.set(f.value("i1", 0, f"extractvalue {swap}, 1"))
        spins.set(spins.get() + 1)
        if f.module.target.is_x86:
            with f.when(spins.get() > 200):
                f.call("llvm.x86.sse2.pause")
        if "windows" not in f.module.target.triple:
            with f.when(spins.get() > 5000):  # the member at work may have lost its core to this one
                f.call("sched_yield", like=f.constant(0, "i32"))
