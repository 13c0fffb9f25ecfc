"""Notice Python side effects of a step, which a compiled loop would have once instead of every time."""

import dis
import inspect
from collections.abc import Callable, Container
from numbers import Number
from operator import is_
from types import BuiltinFunctionType, FunctionType, ModuleType

from torch import Tensor, nn

from .errors import NotCompilable

_HARMLESS = (Number, str, type(None), tuple, type, Tensor, ModuleType, FunctionType, BuiltinFunctionType)


class Snapshot:
    """The attributes of a cell and its submodules before a step."""

    def __init__(self, cell: nn.Module) -> None:
        self.tables: list[tuple[dict, dict]] = []
        self.lists: list[tuple[list, int]] = []
        pending: list[nn.Module | None] = [cell]
        while pending:
            if (module := pending.pop()) is None:
                continue
            pending.extend(module._modules.values())
            attributes = vars(module)
            self.tables += [(attributes, attributes.copy()), (module._buffers, module._buffers.copy())]
            if list in map(type, attributes.values()):
                self.lists += [(value, len(value)) for value in attributes.values() if type(value) is list]
            if module._backward_hooks or module._backward_pre_hooks:
                raise NotCompilable(f"a backward hook on {type(module).__name__}")
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                if _may_keep_notes(hook):
                    raise NotCompilable(f"a hook on {type(module).__name__} that may keep notes of its calls")

    def check(self, read: Container[int]) -> None:
        """A tensor may be replaced if the step never read the old one, as when weight norm recomputes it."""
        for now, then in self.tables:
            if len(now) == len(then) and all(map(is_, now.values(), then.values())):
                continue
            for name, value in now.items():
                old = then.get(name)
                if value is not old and (not isinstance(value, Tensor) or id(old) in read):
                    raise NotCompilable(f"the step changes the cell's attribute `{name}`")
        if any(len(values) != length for values, length in self.lists):
            raise NotCompilable("the step changes a list that the cell holds")

    def restore(self) -> None:
        for now, then in self.tables:
            for name in now.keys() - then.keys():
                del now[name]
            now.update(then)
        for values, length in self.lists:
            del values[length:]


def _may_keep_notes(hook: Callable) -> bool:
    """Such a hook must not even be tried: what it stored could not be taken back."""
    if not isinstance(hook, FunctionType):
        owner = getattr(hook, "__self__", hook)
        return not type(owner).__module__.startswith("torch.nn.utils")
    used = inspect.getclosurevars(hook)
    values = [*used.nonlocals.values(), *used.globals.values(), *(hook.__defaults__ or ())]
    stores = any(
        op.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR") for op in dis.get_instructions(hook)
    )
    return stores or "print" in used.builtins or not all(isinstance(value, _HARMLESS) for value in values)
