"""Indices that are known only at run time.

A row is read as `[lines, size, block]`. An index picks one of a line's `size` blocks, and each line has
equally many indices. Reading is a load at a computed address. Writing compares them with all positions,
so that no two stores can meet and the order of a sum is fixed.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import nodes as ir
from .nodes import OPS, Node, Op, TypeRule, where
from .type_rules import is_number, uniform

_MOST_TERMS = 4  # indices to a line. A sum over more is a reduction


class Blocks(NamedTuple):
    """The attr of `take` and `iota`."""

    size: int
    block: int = 1

    def positions(self, width: int) -> np.ndarray:
        return np.arange(width) // self.block % self.size


def iota(width: int, blocks: Blocks, dtype: torch.dtype) -> Node:
    """For each column, the number of its block within its line."""
    return ir.node("iota", [ir.const(0, 1, dtype)], width, blocks)


def take(source: Node, index: Node, blocks: Blocks) -> Node:
    """An index outside its line reads some block of that line."""
    return ir.node("take", [source, index], index.width * blocks.block, blocks)


def is_table_read(x: Node) -> bool:
    """Whether it reads a table that all rows share, whose gradient is too wide to be made row by row."""
    return x.op == "take" and x.args[0].op == "vector" and x.args[0].width == x.attr.size * x.attr.block


def add_to_table(gradient: Tensor, index: Tensor, g: Tensor, blocks: Blocks) -> None:
    """Add the gradient of a table's reads, at all steps and rows, to that of the flat table."""
    gradient.view(blocks).index_add_(0, _inside(index, blocks).flatten(), g.reshape(-1, blocks.block))


def broadcast(x: Node, shape: tuple[int, ...], to: tuple[int, ...]) -> Node:
    return _columns(x, np.broadcast_to(np.arange(x.width).reshape(shape), to))


def hits(index: Node, lines: int, blocks: Blocks) -> Node:
    """Where a line's one index points."""
    width = lines * blocks.size * blocks.block
    return ir.repeat(index, width // lines).eq(iota(width, blocks, index.dtype))


def scattered(values: Node, index: Node, lines: int, blocks: Blocks) -> Node:
    """Zeros, to which each block of `values` is added where its index points: the transpose of `take`."""
    (size, block), count = blocks, index.width // lines
    by_index = np.arange(index.width).reshape(lines, 1, 1, count)
    by_value = np.arange(values.width).reshape(lines, 1, count, block).swapaxes(2, 3)
    by_value = np.broadcast_to(by_value, (lines, size, block, count))
    if count <= _MOST_TERMS:
        found = (hits(_columns(index, by_index[..., k]), lines, blocks) for k in range(count))
        return reduce(add, (where(hit, _columns(values, by_value[..., k]), 0) for k, hit in enumerate(found)))
    positions = iota(by_value.size, Blocks(size, block * count), index.dtype)
    hit = _columns(index, np.broadcast_to(by_index, by_value.shape)).eq(positions)
    return ir.reduce("sum", where(hit, _columns(values, by_value), 0), lines * size * block)


def _columns(x: Node, index: np.ndarray) -> Node:
    flat, times = index.ravel(), index.size // x.width
    if np.array_equal(flat, np.arange(x.width).repeat(times)):
        return ir.repeat(x, times)
    return ir.gather(x, flat.tolist())


def _inside(index: Tensor, blocks: Blocks) -> Tensor:
    return index.detach().long().clamp(0, blocks.size - 1)


def _lines(x: Node) -> int:
    return x.args[0].width // (x.attr.size * x.attr.block)


def _take(x: Node, source: Tensor, index: Tensor) -> Tensor:
    lines, (size, block) = _lines(x), x.attr
    starts = torch.arange(0, len(source) * lines * size, size, device=source.device).view(-1, lines, 1)
    found = starts + _inside(index, x.attr).unflatten(1, (lines, index.shape[1] // lines))
    return source.reshape(-1, block).index_select(0, found.flatten()).view(len(found), x.width)


def _take_fits(x: Node) -> bool:
    (source, index), (size, block) = x.args, x.attr
    whole = source.width % (size * block) == 0 and index.width % _lines(x) == 0
    return whole and is_number(index.dtype) and x.width == index.width * block


def _iota(x: Node, like: Tensor) -> Tensor:
    return (torch.arange(x.width, device=like.device) // x.attr.block % x.attr.size).to(like.dtype)[None]


OPS["iota"] = Op("movement", uniform(is_number, lambda x: x.args[0].op == "const"), _iota)
OPS["take"] = Op(
    "movement",
    TypeRule(lambda args, attr: args[0].dtype, _take_fits),
    _take,
    lambda x, g, y, source, index: (scattered(g, index, _lines(x), x.attr), None),
    arity=(2,),
)
