"""Undo what trial runs of a step do to the user's objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..frontend.holdings import reachable
from ..kept import Frozen


@contextmanager
def restored(call: partial) -> Iterator[None]:
    """The tensors, attributes, variables, lists and dicts that a call's step and arguments hold."""
    held = reachable(
        [*call.args, *call.keywords.values()], lambda t: not isinstance(t, Frozen | LazyModuleMixin)
    )
    undos = list(filter(None, map(_undo, held)))
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _undo(thing: Any) -> Callable[[], None] | None:
    if type(thing) in (Tensor, nn.Parameter) and thing.layout is torch.strided:
        return partial(_write, thing, thing.detach().clone())
    if isinstance(thing, CellType) and thing != CellType():
        return partial(setattr, thing, "cell_contents", thing.cell_contents)
    if isinstance(thing, list):
        return partial(thing.__setitem__, slice(None), list(thing))
    return partial(_refill, thing, dict(thing)) if isinstance(thing, dict) else None


def _write(t: Tensor, values: Tensor) -> None:
    with torch.inference_mode(t.is_inference()), suppress(RuntimeError):  # a tensor without values
        if not t.equal(values):
            t.data.copy_(values)


def _refill(table: dict, items: dict) -> None:
    for key in table.keys() - items.keys():
        del table[key]
    table.update({key: value for key, value in items.items() if key not in table or table[key] is not value})
