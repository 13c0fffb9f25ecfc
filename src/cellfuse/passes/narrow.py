"""Steps whose tensors are narrower than a vector, and what it costs to vectorise them either way."""

from collections.abc import Callable

import numpy as np

from .. import ir
from ..ir import Node, Step
from .dependence import Dependence
from .plan import Plan, instructions, stretch

_WIDEST_STATE = 64  # of a narrow step
_MOST_PRODUCTS = 128  # of one matmul that is multiplied out
_MOST_COLUMNS = 8192  # in the buffers of one block of rows, which should stay in a core's own cache
Entries = Callable[[int, np.ndarray], Node]  # those of a matrix, by its number and their flat indices


def has_narrow_states(step: Step) -> bool:
    return all(x.width <= _WIDEST_STATE for x in step.states)


def is_narrow(step: Step) -> bool:
    """Whether the whole step is likely to be one loop, vectorised across the batch."""
    return all(
        x.op != "matmul" and (x.args or x.op in ("vector", "const") or x.width <= _WIDEST_STATE)
        for x in step.nodes()
    )


def small_matrices(step: Step) -> set[int]:
    """The matrices to multiply out: all small ones, provided that no matmul is then left in a time loop."""
    matmuls = [x for x in step.nodes() if x.op == "matmul"]
    large = {x.attr.matrix for x in matmuls if x.width * x.args[0].width // x.attr.groups > _MOST_PRODUCTS}
    small = {x.attr.matrix for x in matmuls} - large
    if not small or not has_narrow_states(step):
        return set()
    return (
        small if Dependence(step).hoisted.issuperset(x for x in matmuls if x.attr.matrix in large) else set()
    )


def multiply_out(step: Step, shapes: dict[int, tuple[int, ...]], entries: Entries) -> Step:
    """Matmuls by the matrices whose `shapes` are given become sums of products, which loops fuse."""

    def rewrite(x: Node, new: dict[Node, Node]) -> Node:
        args = [new[arg] for arg in x.args]
        if x.op != "matmul" or x.attr.matrix not in shapes:
            return ir.rebuild(x, args)
        weight, shape = x.attr, shapes[x.attr.matrix]
        places = np.arange(np.prod(shape)).reshape(-1, *shape[-2:])[:, weight.start : weight.stop]
        columns = np.arange(args[0].width).reshape(weight.groups, 1, -1)
        columns, places = np.broadcast_arrays(columns, places if weight.transposed else places.swapaxes(1, 2))
        row = args[0] if columns.size == args[0].width else ir.gather(args[0], columns.ravel().tolist())
        total = ir.reduce("sum", row * entries(weight.matrix, places.ravel()), x.width)
        return total + args[1] if len(args) > 1 else total

    return ir.verify(step.rewrite(rewrite), "multiply_out")


def rows_to_repay(plan: Plan, lanes: int) -> float:
    """How many rows, one after another, take as long as a whole vector of them vectorised across the batch.

    The estimates are in instructions, and fitted to what filters, Kalman filters, ODEs and CRFs take.
    """
    if (
        plan.matmuls
        or sum(b.width for b in (*plan.arguments, *plan.scratch) if b.kind != "shared") > _MOST_COLUMNS
    ):
        return np.inf
    along, across = 20.0, 5.0 * sum(buffer.width for buffer in plan.arguments if buffer.kind == "stream")
    for fused in plan.fused_loops:
        loads, length, by_lane = [x.attr for x in fused.nodes() if x.op == "load"], fused.width, 0
        for gather in (load for load in loads if load.mode == "gather"):
            own = np.gcd(length, stretch(np.reshape(fused.offsets(gather, plan.indices), fused.shape))[0])
            length, by_lane = (own, by_lane) if own > 2 else (length, by_lane + 1)
        vectors, work = fused.columns // length * -(-length // lanes), instructions(fused)
        sums = fused.runs * sum(bool(store.reduction) for store in fused.stores)
        along += (
            20
            + vectors * (work + len(loads) + 2 * len(fused.stores))
            + 10 * sums
            + 3 * by_lane * fused.columns
        )
        across += fused.columns * work
    return across / along
