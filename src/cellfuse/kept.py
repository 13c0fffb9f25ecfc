"""What a frozen cell keeps between calls."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .cells.base import RNNCell
from .frontend.binding import Binding
from .ops import PRECISIONS, Precision
from .runtime.program import Program, program_for

_MOST_BINDINGS = 4096


class Entry(NamedTuple):
    binding: Binding
    copies: list[Tensor | None]  # of the captures that are not the cell's own, which anyone may write to
    flags: tuple | None  # of the inputs and the state, if the step depends on them

    def holds(self, found: Sequence[Tensor]) -> bool:
        """The state that a reset restores is another tensor at each call."""
        for now, kept, copy in zip(found, self.binding.captures, self.copies, strict=False):
            if now is not kept if copy is None else not (now.equal(copy) and kept.equal(copy)):
                return False
        return True


class Kept:
    """The results of a cell's prologue, and its packed weights."""

    def __init__(self, cell: nn.Module, precision: Precision) -> None:
        self.cell, self.operands = cell, PRECISIONS[precision]
        self._forget()

    def _forget(self) -> None:
        self.entries: dict[tuple, Entry] = {}
        self.prepared: dict = {}
        self.shortcuts: dict = {}

    def find(self, key: tuple, cell: Any, flags: Callable[[], tuple]) -> Entry | None:
        if (entry := self.entries.get(key)) is None or (entry.flags is not None and entry.flags != flags()):
            return None
        if (found := entry.binding.step.guard(cell)) is not None and entry.holds(found):
            return entry
        self._forget()
        return None

    def add(self, key: tuple, new: Binding, flags: Callable[[], tuple], trains: bool) -> Entry | None:
        """Calls of all shapes share one packed copy of a weight, unless the step computes it from a shape.

        A call that `trains` what lies before the cell keeps the weights as they are.
        """
        if any(t.requires_grad for t in new.captures):
            return None
        if not trains:
            new = new._replace(program=self._narrowed(new.program))
        own = {id(t) for t in (*self.cell.parameters(), *held(self.cell))}
        copies = [None if id(t) in own else t.clone() for t in new.captures]
        entry = Entry(new, copies, flags() if new.step.reads_flags else None)
        old = next(iter(self.entries.values()), entry)
        first, last = _matrices(old.binding), _matrices(new)
        same = first.keys() == last.keys() and all(
            t.is_set_to(last[n]) or t.equal(last[n]) for n, t in first.items()
        )
        if not same or not old.holds(old.binding.captures) or len(self.entries) > _MOST_BINDINGS:
            self._forget()
        elif old is not entry:
            new = _with_matrices(new, old.binding)
        entry = self.entries[key] = entry._replace(binding=new._replace(prepared=self.prepared))
        return entry

    def _narrowed(self, program: Program) -> Program:
        inner = max((x.args[0].width for x in program.step.nodes() if x.op == "matmul"), default=0)
        possible = inner and (self.operands != torch.int8 or program.backend.has_int8(inner))
        if self.operands is None or program.arithmetic.dtype != torch.float32 or not possible:
            return program
        return program_for(program.step, program.arithmetic._replace(operands=self.operands))


class Frozen(RNNCell):
    """What the drivers know of a frozen cell."""

    cell: Any
    kept: dict[bool, Kept]  # by whether the call has a reset mask, which makes another step of the cell

    def plain_step(self) -> Callable:
        """Its hooks and its `forward`, with no kernel."""
        return MethodType(nn.Module.__call__, self)


def held(module: nn.Module) -> list[Tensor]:
    """Its buffers, and the tensors that are plain attributes."""
    values = (t for part in module.modules() for t in (*vars(part).values(), *part._buffers.values()))
    return [t for t in values if isinstance(t, Tensor)]


def _matrices(binding: Binding) -> dict[int, Tensor]:
    return {source: binding.views[source] for source in binding.program.sources if isinstance(source, int)}


def _with_matrices(binding: Binding, equal: Binding) -> Binding:
    """Those of an `equal` binding, so that what a prologue computes is kept once for all shapes."""
    matrices, converted = _matrices(equal), dict(zip(equal.program.sources, equal.constant, strict=True))
    if binding.program.arithmetic.dtype != equal.program.arithmetic.dtype:
        return binding
    pairs = zip(binding.program.sources, binding.constant, strict=True)
    return binding._replace(
        views=[matrices.get(number, t) for number, t in enumerate(binding.views)],
        constant=[converted[source] if source in matrices else t for source, t in pairs],
    )
