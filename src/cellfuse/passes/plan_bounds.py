"""Check a plan's accesses against its buffers, before any code is written from it."""

from collections.abc import Iterable

from .. import ir
from .plan import CONSTANTS, Load, Phase, Place, Plan


class PlanError(RuntimeError):
    """A bug in the compiler, caught before it could touch memory."""


def check_bounds(plan: Plan, phases: Iterable[Phase]) -> None:
    """`phases` are the plan's own, or a rewriting of them."""
    widths = {buffer: buffer.width for buffer in (*plan.arguments, *plan.scratch)}
    widths[CONSTANTS] = len(plan.constants)

    def check(place: Place, count: int, writes: bool = False) -> None:
        buffer, start = place
        if buffer not in widths:
            raise PlanError(f"the plan uses {buffer}, which is not one of its buffers")
        if start < 0 or start + count > widths[buffer]:
            name = f"{buffer.kind} buffer {buffer.number}"
            raise PlanError(f"columns {start}:{start + count} lie outside {name} of width {widths[buffer]}")
        if writes and buffer.kind in ("shared", "constants"):
            raise PlanError(f"the plan writes to {buffer}, which all rows share")

    def check_load(load: Load, runs: int, columns: int) -> None:
        if load.mode != "gather":
            return check(load.place, {"each": columns, "one": 1, "run": runs}[load.mode])
        if load.table < 0 or len(index := plan.indices[load.table : load.table + columns]) < columns:
            raise PlanError(f"indices {load.table}:{load.table + columns} lie outside the plan's table")
        check(load.place.shifted(min(index)), max(index) - min(index) + 1)

    for matmuls, fused_loops in phases:
        for matmul in matmuls:
            groups = matmul.weight.groups
            check(matmul.row, groups * matmul.inner)
            check(matmul.addend or matmul.result, groups * matmul.columns)
            check(matmul.result, groups * matmul.columns, writes=True)
        for runs, width, stores in fused_loops:
            for store in stores:
                check(store.place, runs if store.reduction else runs * width, writes=True)
            for x in ir.walk(store.value for store in stores):
                if x.op == "load":
                    check_load(x.attr, runs, runs * width)
                elif x.op == "take":
                    check(x.args[0].attr.place, x.attr.lines * x.attr.size * width)
