"""How a loop's weights are shared out among a GPU's multiprocessors.

A *team* of programs, one to a multiprocessor, takes some rows of the batch through all steps. Each member
multiplies by one *tile* of every weight, which stays in its registers if all its tiles fit there.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from ...compiler import ir
from ...compiler.ir import Node, Weight
from ...compiler.partition import Loop

WARPS = 8
_GRAIN = 16  # the least side of a tensor-core product
_WIDTHS = (16, 32, 64, 128, 256, 512)
_STREAMED_WIDTH = 64  # of weights that do not fit, and are read from the L2 cache at each step
_ROOMY, _FULL = 64 << 10, 128 << 10  # bytes of weights in a multiprocessor's 256 KB of registers


class Tile(NamedTuple):
    """A product's inner axis is cut in `splits`, which are summed afterwards, and its columns in `width`s."""

    splits: int
    width: int
    inner: int
    count: int

    @property
    def chunks(self) -> list[int]:
        """Powers of two that cover the inner axis."""
        grain = min(WARPS * _GRAIN, max(_GRAIN, power_of_two(self.inner)))
        padded = -(-self.inner // grain) * grain
        return [1 << bit for bit in reversed(range(padded.bit_length())) if padded >> bit & 1]

    @property
    def size(self) -> int:
        return sum(self.chunks) * self.width


class Geometry(NamedTuple):
    loop: Loop  # with split products spelled out
    members: int
    resident: bool
    tiles: dict[Weight, Tile]


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def arrange(loop: Loop, multiprocessors: int, weight_bytes: int) -> Geometry:
    """The smallest team that holds the weights: small teams meet sooner, and more of them fit."""
    step = loop.step
    body = ir.walk((*step.updates, *step.outputs), stop=loop.inputs)
    products = [x for x in body if x.op == "matmul" and x not in loop.inputs]
    # A result written over its addend must be complete when it is written.
    whole = {x.attr for x, _ in loop.reuses} | {x.attr for x in products if x.attr.groups > 1}

    def tiles_for(members: int, widths: Sequence[int] = _WIDTHS) -> dict[Weight, Tile]:
        return {x.attr: _best_tile(x, members, widths, x.attr not in whole) for x in products}

    def fits(members: int, room: int) -> bool:
        tiles = tiles_for(members).values()
        return all(t.count <= members for t in tiles) and sum(t.size for t in tiles) * weight_bytes <= room

    tries = [(1, _FULL), *((n, room) for room in (_ROOMY, _FULL) for n in range(2, multiprocessors + 1))]
    members = next((n for n, room in tries if fits(n, room)), None)
    tiles = tiles_for(members) if members else tiles_for(multiprocessors, [_STREAMED_WIDTH])

    new = {x: x for x in (*step.states, *loop.inputs)}
    by_weight = {}
    for x in body:
        if x in products:
            tile = tiles[x.attr]
            weight = x.attr._replace(groups=x.attr.groups * tile.splits)
            by_weight[weight] = tile
            row, *addend = (new[arg] for arg in x.args)
            if tile.splits > 1:
                partial = ir.node("matmul", [row], x.width * tile.splits, weight)
                new[x] = reduce(
                    add, [ir.part(partial, s * x.width, x.width) for s in range(tile.splits)] + addend
                )
        if x not in new:
            new[x] = ir.rebuild(x, [new[arg] for arg in x.args])
    step = step._replace(
        updates=tuple(new[x] for x in step.updates), outputs=tuple(new[x] for x in step.outputs)
    )
    busy = max((tile.count for tile in tiles.values()), default=1)
    return Geometry(loop._replace(step=step), min(busy, multiprocessors), members is not None, by_weight)


def _tile(x: Node, splits: int, width: int) -> Tile:
    groups = x.attr.groups * splits
    return Tile(splits, width, x.args[0].width // groups, groups * -(-x.width // x.attr.groups // width))


def _best_tile(x: Node, members: int, widths: Sequence[int], may_split: bool) -> Tile:
    splits = [s for s in range(1, 9 if may_split else 2) if x.args[0].width % s == 0]
    options = [_tile(x, s, width) for s in splits for width in widths]
    # A member reads the rows as well as the weights, and each split is one more read for the next phase.
    return min(
        options, key=lambda t: (max(t.count, members), sum(t.chunks) * (t.width + 32) + 500 * t.splits)
    )
