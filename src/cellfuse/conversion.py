"""Swap the recurrent layers of a whole model for their drop-ins, and back.

A layer only changes its class, as under a parametrisation. So all that refers to it or hangs on it stays.
"""

import dis
import inspect
import re
import warnings
from collections.abc import Callable
from functools import cache
from types import CellType, CodeType, MethodType
from typing import Any, Generic, TypeVar, get_args

from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from .cells.base import RNNCell
from .drivers import Backend
from .frontend.holdings import reachable
from .nn import GRU, LSTM, RNN, DropIn

Model = TypeVar("Model", bound=nn.Module)
_DROP_INS: tuple[Any, ...] = (LSTM, GRU, RNN)
_OWN_FORWARD_CALLS = ("permute_hidden", "check_forward_args", "check_hidden_size", "get_expected_cell_size")
_DRIVERS = {
    "dynamic_rnn",
    "static_rnn",
    "bidirectional_dynamic_rnn",
    "stack_bidirectional_dynamic_rnn",
    "scan",
}


def convert(model: Model) -> Model:
    """Make each `torch.nn.LSTM`, `GRU` and `RNN` in `model` its drop-in, in place, and return `model`.

    A subclass keeps its own methods, and reaches the drop-in through `super().forward`. One that
    might then behave differently is left as it is, with a warning.
    """
    for layer in _layers(model):
        if isinstance(layer, DropIn):
            continue
        if reason := obstacle(layer):
            warnings.warn(f"{type(layer).__name__} stays on PyTorch's own kernel: {reason}.", stacklevel=2)
        else:
            _change_class(layer, _converted)
    return model


def obstacle(layer: nn.RNNBase) -> str | None:
    """Why `convert` leaves this layer alone. A subclass's instance would get a class derived from it."""
    kind: Any = type_before_parametrizations(layer)
    if (drop_in := _drop_in(kind)) is None:
        return "it is no LSTM, GRU or RNN"
    own = [base for base in kind.__mro__ if base not in (*drop_in.__mro__, Generic)]
    if getattr(layer, "backend", "auto") not in get_args(Backend):
        return "it has a `backend` attribute of its own"
    for name in _OWN_FORWARD_CALLS:
        if getattr(kind, name, None) is not getattr(drop_in, name, None):
            return f"it overrides {name}, which only PyTorch's own forward always calls"
    if not isinstance(drop_in, type(kind)) or any("__init_subclass__" in vars(base) for base in own):
        return "its metaclass or __init_subclass__ would run again"
    if any(_reads_class(member) for base in own for member in vars(base).values()):
        return "its methods use type(self) or self.__class__, which would be another class"
    return None


def revert(model: Model) -> Model:
    """Make each drop-in in `model` a layer of `torch.nn` again, in place, and return `model`."""
    for layer in _layers(model):
        _change_class(layer, lambda kind: vars(kind).get("replaces") or vars(kind).get("_original", kind))
    for part in model.modules():
        vars(part).pop("_frozen_twins", None)
    return model


def is_model(module: nn.Module) -> bool:
    """Whether it takes whole sequences. The other kind is a cell, which need not declare itself."""
    if isinstance(module, RNNCell | nn.RNNCellBase):
        return False
    has_state = hasattr(module, "zero_state") and (hasattr(module, "state_size") or not accepts(module, None))
    members = [
        f for part in module.modules() for kind in type(part).__mro__[:-2] for f in vars(kind).values()
    ]
    functions = filter(inspect.isfunction, reachable([module, *members]))
    return (
        not accepts(module, None, None)
        or any(_DRIVERS.intersection((f.__qualname__, *f.__code__.co_names)) for f in functions)
        or (not has_state and (has_layers(module) or _takes_lengths(module)))
    )


def _takes_lengths(module: nn.Module) -> bool:
    """Where a cell takes its state."""
    names = list(inspect.signature(module.forward).parameters) if inspect.ismethod(module.forward) else []
    return any(re.search(r"(^|_)(len|lens|lengths?|masks?)$", name) for name in names[1:2])


def has_layers(module: nn.Module) -> bool:
    return bool(_layers(module))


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


def _drop_in(kind: type) -> Any:
    return next((ours for ours in _DROP_INS if issubclass(kind, ours.replaces)), None)


def _reads_class(member: Any) -> bool:
    """Whether a method asks for an object's class, other than for its name."""
    if isinstance(member, property):
        return _reads_class(member.fget) or _reads_class(member.fset)
    if inspect.isfunction(member):  # a decorator holds the method in its closure
        held = [cell.cell_contents for cell in member.__closure__ or () if cell != CellType()]
        return any(
            _reads_class(f.__code__) for f in (member, inspect.unwrap(member), *held) if inspect.isfunction(f)
        )
    if not isinstance(member, CodeType):
        return False
    names = [(op.opname, op.argval) for op in dis.get_instructions(member) if isinstance(op.argval, str)]
    return any(map(_reads_class, member.co_consts)) or any(
        name in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__"))
        and ("LOAD_ATTR", "__name__") not in names[at + 1 : at + 3]
        for at, name in enumerate(names)
    )


class _StandIn(type(DropIn)):  # type: ignore[misc]
    """The class of a converted subclass's instances. What is assigned to it goes to the subclass."""

    def __setattr__(cls, name: str, value: Any) -> None:
        if "_original" in vars(cls):
            setattr(cls._original, name, value)
        else:
            super().__setattr__(name, value)


@cache
def _converted(kind: Any) -> type:
    drop_in = _drop_in(kind)
    if kind is drop_in.replaces:
        return drop_in

    def reduce(layer: nn.Module, protocol: int) -> tuple:
        return _blank, (kind,), layer.__getstate__()

    own = {"__reduce_ex__": reduce, "__module__": kind.__module__, "__doc__": kind.__doc__}
    converted = _StandIn(kind.__name__, (kind, drop_in), own)
    converted._original = kind
    return converted


def _blank(kind: type) -> Any:
    """For `pickle` and `deepcopy`, since the class of a converted subclass cannot be imported."""
    return object.__new__(_converted(kind))
