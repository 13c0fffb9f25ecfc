"""Steps whose tensors are narrower than a vector, and what it costs to vectorise them either way."""

import math
from collections.abc import Callable, Container

import numpy as np

from .. import ir
from ..ir import Node, Step
from .dependence import Dependence
from .plan import FusedLoop, Plan, instructions, stretch
from .unrolling import stored_columns

_WIDEST_STATE = 64  # of a narrow step
_MOST_PRODUCTS = 128  # of one matmul that is multiplied out
_SHORT_SUM = 8
_CACHED_COLUMNS, _MOST_COLUMNS = 1024, 8192  # of a block's buffers, in the first and the second cache
_LOOP, _CALL = 5, 60  # instructions that starting a loop is worth, and a call to the C library
Entries = Callable[[int, np.ndarray], Node]  # those of a matrix, by its number and where they lie


def is_narrow(step: Step) -> bool:
    """Whether the whole step is likely to be one loop, vectorised across the batch."""
    return all(
        x.op != "matmul" and (x.args or x.op in ("vector", "const") or x.width <= _WIDEST_STATE)
        for x in step.nodes()
    )


def small_matrices(step: Step, trains_one_row: bool) -> set[int]:
    """The matrices to multiply out: all small ones, provided that no matmul is then left in a time loop.

    A matmul with short sums is mostly overhead, and may be larger. But its weight gradient repays that only
    if the matmul is cut into groups, or there are several rows to vectorise across.
    """

    def is_large(x: Node) -> bool:
        inner = x.args[0].width // x.attr.groups
        allowance = 1 if inner > _SHORT_SUM else 4 if x.attr.groups > 1 else 1 if trains_one_row else 2
        return x.width * inner > _MOST_PRODUCTS * allowance

    matmuls = [x for x in step.nodes() if x.op == "matmul"]
    large = {x.attr.matrix for x in matmuls if is_large(x)}
    small = {x.attr.matrix for x in matmuls} - large
    if not small or any(x.width > _WIDEST_STATE for x in step.states):
        return set()
    left = {x for x in matmuls if x.attr.matrix in large}
    return small if left <= Dependence(step).hoisted else set()


def multiply_out(step: Step, matrices: dict[int, np.ndarray], entries: Entries) -> Step:
    """Matmuls become sums of products, which loops fuse. `matrices` say where each of their entries lies."""

    def rewrite(x: Node, new: dict[Node, Node]) -> Node:
        args = [new[arg] for arg in x.args]
        if x.op != "matmul" or x.attr.matrix not in matrices:
            return ir.rebuild(x, args)
        weight, matrix = x.attr, matrices[x.attr.matrix]
        places = matrix.reshape(-1, *matrix.shape[-2:])[:, weight.start : weight.stop]
        columns = np.arange(args[0].width).reshape(weight.groups, 1, -1)
        columns, places = np.broadcast_arrays(columns, places if weight.transposed else places.swapaxes(1, 2))
        row = args[0] if columns.size == args[0].width else ir.gather(args[0], columns.ravel().tolist())
        total = ir.reduce("sum", row * entries(weight.matrix, places.ravel()), x.width)
        return total + args[1] if len(args) > 1 else total

    return ir.verify(step.rewrite(rewrite), "multiply_out")


def rows_to_repay(plan: Plan, lanes: int, by_lane: Container[str]) -> float:
    """How many rows, one after another, take as long as a whole vector of them vectorised across the batch.

    The estimates are in instructions. The operations `by_lane` have no vector form.
    """
    columns = sum(buffer.width for buffer in (*plan.arguments, *plan.scratch) if buffer.kind != "shared")
    if plan.matmuls or columns > _MOST_COLUMNS:
        return np.inf
    along = _LOOP + sum(_row_instructions(fused, plan.indices, lanes) for fused in plan.fused_loops)
    calls = _CALL * sum(fused.columns for fused in plan.fused_loops for x in fused.nodes() if x.op in by_lane)
    slowdown = 2 if columns > _CACHED_COLUMNS else 1
    return (slowdown * block_instructions(plan) + calls * lanes) / (along + calls)


def _row_instructions(fused: FusedLoop, indices: list[int], lanes: int) -> int:
    """With vectors along the row, which an irregular gather shortens or fills lane by lane."""
    loads, length, filled = [x.attr for x in fused.nodes() if x.op == "load"], fused.width, 0
    for gather in (load for load in loads if load.mode == "gather"):
        own = math.gcd(length, stretch(np.reshape(fused.offsets(gather, indices), fused.shape))[0])
        length, filled = (own, filled) if own > 2 else (length, filled + fused.columns)
    vectors = fused.columns // length * -(-length // lanes)
    sums = fused.runs * sum(bool(store.reduction) for store in fused.stores)
    return (
        _LOOP + vectors * (instructions(fused) + len(loads) // 2 + len(fused.stores)) + 6 * sums + 2 * filled
    )


def block_instructions(plan: Plan) -> int:
    """For one step of a vector of rows, with the transposition of its streams."""
    streamed = sum(buffer.width for buffer in plan.arguments if buffer.kind == "stream")
    work = sum(max(x.columns * instructions(x), stored_columns(x)) for x in plan.fused_loops)
    return 12 * streamed + work
