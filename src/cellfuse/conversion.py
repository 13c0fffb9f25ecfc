"""Swap the recurrent layers of a whole model for their drop-ins, and back.

A layer only changes its class, as under a parametrisation. So all that refers to it or hangs on it stays.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any, TypeVar, get_args

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .cells.base import RNNCell
from .drivers import Backend
from .nn import GRU, LSTM, RNN, DropIn

Model = TypeVar("Model", bound=nn.Module)
_DROP_INS: tuple[Any, ...] = (LSTM, GRU, RNN)
_DRIVERS = {
    "dynamic_rnn",
    "static_rnn",
    "bidirectional_dynamic_rnn",
    "stack_bidirectional_dynamic_rnn",
    "scan",
}


def convert(model: Model) -> Model:
    """Make each `torch.nn.LSTM`, `GRU` and `RNN` in `model` its drop-in, in place, and return `model`.

    A subclass keeps its own methods, and reaches the drop-in through `super().forward`.
    """
    for layer in _layers(model):
        if not isinstance(layer, DropIn) and getattr(layer, "backend", "auto") in get_args(Backend):
            _change_class(layer, _converted)
    return model


def revert(model: Model) -> Model:
    """Make each drop-in in `model` a layer of `torch.nn` again, in place, and return `model`."""
    for layer in _layers(model):
        _change_class(layer, lambda kind: vars(kind).get("replaces") or vars(kind).get("_original", kind))
    return model


def is_model(module: nn.Module) -> bool:
    """Whether it takes whole sequences. The other kind is a cell, which need not declare itself."""
    if isinstance(module, RNNCell | nn.RNNCellBase):
        return False
    parts = list(module.modules())
    methods = (f for part in parts for kind in type(part).__mro__[:-2] for f in vars(kind).values())
    return (
        not accepts(module, None, None)
        or any(_DRIVERS.intersection(f.__code__.co_names) for f in methods if inspect.isfunction(f))
        or (not hasattr(module, "zero_state") and any(isinstance(part, nn.RNNBase) for part in parts))
    )


def accepts(function: Any, /, *given: Any, **named: Any) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(
            *given, **named
        )
    except TypeError:
        return False
    except ValueError:  # a native function may have no signature
        pass
    return True


def _layers(model: Any) -> list[nn.RNNBase]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module; got {type(model).__name__}. "
            "If this object wraps a network, pass the attribute that holds it."
        )
    return [module for module in model.modules() if isinstance(module, nn.RNNBase)]


def _change_class(layer: nn.RNNBase, change: Callable[[type], type]) -> None:
    old: Any = type(layer)
    new: Any
    if is_parametrized(layer):  # its class holds the parametrised weights, and its base must be the layer's
        base = change(old.__base__)
        own = {name: value for name, value in vars(old).items() if not name.startswith("_abc")}
        new = old if base is old.__base__ else type(base)(old.__name__, (base,), own)
    else:
        new = change(old)
    layer.__class__ = new
    for name, value in vars(layer).items():  # what wraps `forward` on the instance has kept the old one
        if isinstance(value, MethodType) and value.__self__ is layer and value.__func__ is old.forward:
            vars(layer)[name] = MethodType(new.forward, layer)


@cache
def _converted(kind: Any) -> type:
    drop_in = next((ours for ours in _DROP_INS if issubclass(kind, ours.replaces)), None)
    if drop_in is None or not isinstance(drop_in, type(kind)):  # metaclasses must have a common heir
        return kind
    if kind is drop_in.replaces:
        return drop_in
    if kind.permute_hidden is not drop_in.permute_hidden:  # which only PyTorch's own forward calls
        return kind

    def reduce(layer: nn.Module, protocol: int) -> tuple:
        return _blank, (kind,), layer.__getstate__()

    own = {"_original": kind, "__reduce_ex__": reduce, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(drop_in)(kind.__name__, (kind, drop_in), own)


def _blank(kind: type) -> Any:
    """For `pickle` and `deepcopy`, since the class of a converted subclass cannot be imported."""
    return object.__new__(_converted(kind))
