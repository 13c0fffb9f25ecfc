"""Draws made anew at each step, in terms of standard noise.

The functions take an operator's arguments by name. `sample` serves IR nodes and tensors alike, and
`noise_of` inverts it, so that a kernel can be run on the very draws of a real step.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ir
from ...ir import Node
from ...ir.indexing import broadcast
from ...ops import Integers, Noise
from ...passes.integers import EXACT
from ..errors import NotCompilable
from .index_maps import IndexMap, RowOrder, Space
from .indexing import pinned
from .reductions import Runs

aten = torch.ops.aten
Named = dict[str, Any]
_FORM = ("input", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "generator")
_MOST_DRAWS = 16  # from one categorical distribution, each of which passes over all its classes


class Distribution(NamedTuple):
    kind: Callable[[Named], Noise]
    parameters: tuple[str, ...]  # the arguments that it knows
    sample: Callable[[Any, Named], Any]  # the result, or the results
    noise_of: Callable[[Any, Named], Tensor]
    wide: bool = False  # whether the noise is at least float32, whatever the result's type
    valid: Callable[[Named], Any] = lambda named: True  # PyTorch's check of the arguments


def _affine(kind: Noise, names: tuple[str, ...], form: Callable[..., tuple]) -> Distribution:
    """noise · scale + shift, where `form` makes those two of the arguments `names`."""

    def sample(noise: Any, named: Named) -> Any:
        scale, shift = form(*map(named.get, names))
        return (noise * scale + shift).detach()

    def noise_of(result: Tensor, named: Named) -> Tensor:
        scale, shift = form(*map(named.get, names))
        return ((result - shift) / scale).detach().nan_to_num(0, 0, 0)

    return Distribution(lambda named: kind, (*_FORM, *names), sample, noise_of)


def _uniform(named: Named) -> Noise:
    return "rand"


def _below(hits: Tensor) -> Tensor:
    """0 lies below any probability that can come true, and 1 below none."""
    return (hits == 0).float()


def _chance(named: Named) -> Any:
    return named.get("p", named["input"])


def _dropout(noise: Any, named: Named) -> tuple[Any, Any]:
    keep, t = noise < 1 - named["p"], named["input"]
    return t * keep.to(t.dtype) * (1 / (1 - named["p"])), keep


def _lowest(named: Named) -> int:
    return named.get("low") or named.get("from") or 0


def _integers(named: Named) -> Noise:
    low, high = _lowest(named), named.get("high", named.get("to"))
    if not isinstance(high, int) or max(-low, high, high - low) > EXACT:
        raise NotCompilable("integers beyond 2**24")
    return Integers(high - low)


def _classes(noise: Tensor, named: Named) -> Tensor:
    totals = named["input"].detach().double().cumsum(-1)
    return torch.searchsorted(totals, noise * totals[..., -1:], right=True)


def _within_classes(result: Tensor, named: Named) -> Tensor:
    """The middle of each class's share of [0, 1)."""
    odds = named["input"].detach().double()
    return (odds.cumsum(-1) - odds / 2).gather(-1, result) / odds.sum(-1, keepdim=True)


def multinomial(space: Space, named: Named, noise: Callable[[RowOrder, torch.dtype], Node]) -> IndexMap:
    """The class in whose share of the running total a uniform number falls. One without odds has no share."""
    count, dtype = named["num_samples"], torch.promote_types(named["input"].dtype, torch.float32)
    if count > (_MOST_DRAWS if named["replacement"] else 1):
        raise NotCompilable("many samples, or several without replacement")
    runs = Runs(space, space.cast(named["input"], dtype), -1)
    lines, size, odds = runs.reduced.width, runs.size, runs.x.detach()
    totals = runs.scan("cumsum", odds)
    total = ir.gather(totals, range(size - 1, odds.width, size))
    space.require(ir.reduce("max", -odds) <= 0)
    space.require((total > torch.finfo(dtype).tiny) & (total < math.inf))
    order = RowOrder(space, np.broadcast_to(runs.rows[..., None], (*runs.reduced.shape, count)))
    point = noise(order, dtype) * ir.repeat(total, count)
    passed = broadcast(totals, (lines, 1, size), (lines, count, size)) <= ir.repeat(point, size)
    drawn = ir.reduce("sum", passed.to(torch.int64), point.width)
    return order.wrap(pinned(-ir.apply("maximum", -drawn, 1 - size)))


DISTRIBUTIONS: dict[Any, Distribution] = {
    **dict.fromkeys((aten.rand, aten.rand_like), _affine("rand", (), lambda: (1, 0))),
    **dict.fromkeys((aten.randn, aten.randn_like), _affine("randn", (), lambda: (1, 0))),
    aten.uniform_: _affine("rand", ("from", "to"), lambda low, high: (high - low, low)),
    **dict.fromkeys(
        (aten.normal, aten.normal_),
        _affine("randn", ("mean", "std"), lambda mean, std: (std, mean))._replace(
            valid=lambda named: named["std"] >= 0
        ),
    ),
    aten.exponential_: _affine("exponential", ("lambd",), lambda rate: (1 / rate, 0))._replace(wide=True),
    **dict.fromkeys(
        (aten.randint, aten.randint_like, aten.random_),
        Distribution(
            _integers,
            (*_FORM, "low", "high", "from", "to"),
            lambda noise, named: noise + _lowest(named),
            lambda result, named: result.double() - _lowest(named),
            wide=True,
        ),
    ),
    **dict.fromkeys(
        (aten.bernoulli, aten.bernoulli_),
        Distribution(
            _uniform,
            (*_FORM, "p"),
            lambda noise, named: noise < _chance(named),
            lambda result, named: _below(result),
            wide=True,
            valid=lambda named: (_chance(named) >= 0) & (_chance(named) <= 1),
        ),
    ),
    aten.native_dropout: Distribution(
        _uniform, ("input", "p", "train"), _dropout, lambda result, named: _below(result[1]), wide=True
    ),
    aten.multinomial: Distribution(
        _uniform, (*_FORM, "num_samples", "replacement"), _classes, _within_classes
    ),
}
