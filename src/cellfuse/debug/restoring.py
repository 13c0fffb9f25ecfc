"""Undo what trial runs of a step do to the user's objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..frontend.natives import is_library
from ..kept import Frozen

_LEFT_ALONE = (type, ModuleType, Frozen, LazyModuleMixin)


@contextmanager
def restored(call: partial) -> Iterator[None]:
    """The tensors, attributes, variables, lists and dicts that a call's step and arguments hold."""
    undos, seen, waiting = list[Callable[[], None]](), {}, [*call.args, *call.keywords.values()]
    while waiting:
        if id(thing := waiting.pop()) not in seen and not isinstance(thing, _LEFT_ALONE):
            seen[id(thing)] = thing
            waiting += _parts(thing)
            undos += filter(None, [_undo(thing)])
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _parts(thing: Any) -> list:
    """Of an object's attributes only those that can be part of a model, and not a trainer or its data."""
    if isinstance(thing, FunctionType):
        names = () if is_library(thing.__code__) else thing.__code__.co_names
        return [*(thing.__closure__ or ()), *map(thing.__globals__.get, names)]
    if isinstance(thing, CellType):
        return [] if thing == CellType() else [thing.cell_contents]
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, list | tuple | dict):
        parts = thing.values() if isinstance(thing, dict) else thing
        return [part for part in parts if callable(part) or isinstance(part, list | tuple | dict | Tensor)]
    return [vars(thing)] if hasattr(thing, "__dict__") and not isinstance(thing, Tensor) else []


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
