"""What a step or a model holds, found without running it."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from .natives import is_library


def reachable(roots: Iterable, enters: Callable[[Any], bool] = lambda _: True) -> list:
    """Through closures, globals, containers and the attributes of the objects that it `enters`."""
    seen, waiting = {}, list(roots)
    while waiting:
        if id(thing := waiting.pop()) not in seen and not isinstance(thing, type | ModuleType):
            seen[id(thing)] = thing
            waiting += _parts(thing, enters)
    return list(seen.values())


def _parts(thing: Any, enters: Callable[[Any], bool]) -> list:
    """Of a container's items only those that can be part of a model, and not a trainer or its data."""
    if isinstance(thing, FunctionType):
        return [
            *(thing.__closure__ or ()),
            thing.__defaults__,
            thing.__kwdefaults__,
            *_globals(thing).values(),
        ]
    if isinstance(thing, CellType):
        return [] if thing == CellType() else [thing.cell_contents]
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, list | tuple | dict):
        parts = thing.values() if isinstance(thing, dict) else thing
        return [part for part in parts if callable(part) or isinstance(part, list | tuple | dict | Tensor)]
    has_attributes = hasattr(thing, "__dict__") and not isinstance(thing, Tensor)
    return [vars(thing)] if has_attributes and enters(thing) else []


def _globals(function: FunctionType) -> dict[str, Any]:
    names = () if is_library(function.__code__) else function.__code__.co_names
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def copy_with_functions(model: Any, parts: Iterable, memo: dict[int, Any]) -> Any:
    """`deepcopy`, which alone would leave a lambda on the model bound to the original's `parts`."""
    own = set(map(id, parts))

    def is_bound(thing: Any) -> bool:
        return not own.isdisjoint(map(id, reachable([thing], lambda _: False)))

    def copied(thing: Any) -> Any:
        return deepcopy(thing, memo) if is_bound(thing) else thing

    bound = [t for t in reachable([model]) if isinstance(t, CellType | FunctionType) and is_bound(t)]
    cells = [t for t in bound if isinstance(t, CellType)]
    functions = [t for t in bound if isinstance(t, FunctionType)]
    memo |= {id(cell): CellType() for cell in cells}
    for f in functions:
        closure = tuple(memo.get(id(cell), cell) for cell in f.__closure__ or ())
        names = dict(f.__globals__) if is_bound(_globals(f)) else f.__globals__
        memo[id(f)] = FunctionType(f.__code__, names, f.__name__, None, closure)
    result = deepcopy(model, memo)
    for cell in cells:
        memo[id(cell)].cell_contents = copied(cell.cell_contents)
    for f in functions:
        new = memo[id(f)]
        new.__defaults__, new.__kwdefaults__, new.__dict__ = (
            copied(f.__defaults__),
            copied(f.__kwdefaults__),
            vars(f),
        )
        new.__globals__.update(
            {name: copied(value) for name, value in _globals(f).items() if is_bound(value)}
        )
    return result
