"""TorchScript functions and methods in an observed step.

Their executor may fuse or differentiate a graph out of the recorder's sight. So while a step is observed, a
graph without side effects is interpreted here instead, one operator at a time.
"""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .recorder import active_recorder
from .trace import changes_first_argument

_NATIVE_CALLS: dict[Any, Any] = {
    kind: vars(kind)["__call__"] for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod)
}
_lock, _observers = threading.Lock(), list[None]()


def _raise(message: str, kind: str | None = None) -> None:
    raise torch.jit.Error(f"{kind or 'Exception'}: {message}")


# The recorder learns from the methods what their operators would not tell it.
_METHODS = "dim numel view reshape flatten view_as reshape_as expand_as"
_IN_PYTHON: dict[str, Callable] = {
    **{f"aten::{name}": getattr(Tensor, name) for name in _METHODS.split()},
    "aten::__is__": lambda a, b: a is b,
    "aten::__isnot__": lambda a, b: a is not b,
    "aten::__getitem__": lambda items, i: items[i],
    "aten::expand": lambda t, size, implicit: t.expand(size),
    "aten::contiguous": lambda t, order: (
        torch.ops.aten.contiguous(t, memory_format=order) if order else t.contiguous()
    ),
    "aten::size": lambda t, *axis: t.size(*axis) if axis else list(t.size()),
    "aten::format": str.format,
    "aten::len": len,
    "prim::TupleConstruct": lambda *items: items,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleIndex": lambda items, i: items[i],
    "prim::dtype": lambda t: t.dtype,
    "prim::device": lambda t: t.device,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise,
    **dict.fromkeys(("prim::TupleUnpack", "prim::ListUnpack", "prim::unchecked_cast"), lambda x: x),
}
_ON_LISTS: dict[str, Callable] = {  # by overload
    "aten::_set_item.t": lambda items, i, item: items.__setitem__(i, item) or items,
    "aten::append.t": lambda items, item: items.append(item) or items,
    "aten::add.t": operator.add,
    "aten::add_.t": operator.iadd,
    "aten::mul.left_t": operator.mul,
    "aten::slice.t": lambda items, *bounds: items[slice(*bounds)],
}
_ON_NUMBERS = """add sub mul div floordiv remainder neg pow sqrt exp log eq ne lt le gt ge Float Int Bool
    __not__ __and__ __or__ __range_length __derive_index __contains__"""


def _live(block: Any) -> list[Any]:
    """An inlined function stays behind as an unused constant."""
    return [node for node in block.nodes() if node.kind() != "prim::Constant" or node.hasUses()]


def _nodes(block: Any) -> Iterator[Any]:
    for node in _live(block):
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _in_python(node: Any) -> Callable | None:
    overload = node.schema().partition("(")[0]
    return None if overload == "aten::view.dtype" else _IN_PYTHON.get(node.kind(), _ON_LISTS.get(overload))


def _is_pure(node: Any) -> bool:
    kind, inputs = node.kind(), [value.type() for value in node.inputs()]
    if kind == "prim::Constant":
        return not any(name in str(node.output().type()) for name in ("Tensor", "__torch__"))
    if kind in ("aten::__is__", "aten::__isnot__"):
        return any(each.kind() == "NoneType" for each in inputs)
    if kind == "prim::TupleConstruct":
        return not node.output().type().annotation_str.startswith("__torch__")  # a named tuple
    if kind == "prim::GetAttr":  # Python is given a copy of a list, so a change to it would be lost
        return "List[" not in node.output().type().annotation_str
    if _in_python(node) or kind in ("prim::If", "prim::Loop"):
        return True
    if not kind.startswith("aten::"):
        return False
    schema = torch._C.parse_schema(node.schema())
    if any("Tensor" in str(each.type) for each in (*schema.arguments, *schema.returns)):
        return torch._C._dispatch_has_kernel(f"{kind}.{schema.overload_name}".rstrip("."))
    return kind.removeprefix("aten::") in _ON_NUMBERS.split()


def _obstacle_in(function: Any) -> str | None:
    """The first operation that the recorder could not account for."""
    return next((node.kind() for node in _nodes(function.inlined_graph) if not _is_pure(node)), None)


def _converted(value: Any, kind: Any) -> Any:
    """An argument as TorchScript takes it. Raises `TypeError` if that is not plain to see."""
    name, parts = kind.kind(), kind.containedTypes()
    if name == "OptionalType":
        return None if value is None else _converted(value, parts[0])
    if name == "ListType" and isinstance(value, list | tuple):
        return [_converted(item, parts[0]) for item in value]
    if name == "TupleType" and type(value) is tuple and len(value) == len(parts):
        return tuple(map(_converted, value, parts))
    if name == "FloatType" and isinstance(value, int | float | Tensor):
        return float(value)
    exact = {"IntType": int, "BoolType": bool, "StringType": str}
    if type(value) is exact.get(name) or (name == "TensorType" and isinstance(value, Tensor)):
        return value
    raise TypeError


def _arguments(function: Any, args: tuple, kwargs: dict) -> list[Any]:
    owners = [function.owner] if isinstance(function, torch._C.ScriptMethod) else []
    formal = function.schema.arguments[len(owners) :]
    positional = dict(zip([each.name for each in formal if not each.kwarg_only], args, strict=False))
    defaults = {each.name: each.default_value for each in formal if each.has_default_value()}
    given = defaults | dict(**positional, **kwargs)
    if len(positional) < len(args) or given.keys() != {each.name for each in formal}:
        raise TypeError
    return owners + [_converted(given[each.name], each.type) for each in formal]


def _apply(node: Any, args: list[Any], values: dict[int, Any]) -> Any:
    kind, blocks = node.kind(), list(node.blocks())
    if kind == "prim::Constant":
        return [node.output().toIValue()]
    if kind == "prim::GetAttr":
        return [args[0].getattr(node.s("name"))]
    if kind == "prim::If":
        return _run(blocks[0 if args[0] else 1], [], values)
    if kind == "prim::Loop":
        most, goes_on, *carried = args
        for i in range(most):
            if not goes_on:
                break
            goes_on, *carried = _run(blocks[0], [i, *carried], values)
        return carried
    if function := _in_python(node):
        result = function(*args)
    else:
        schema = torch._C.parse_schema(node.schema())
        function = getattr(
            getattr(torch.ops.aten, kind.removeprefix("aten::")), schema.overload_name or "default"
        )
        pairs = list(zip(schema.arguments, args, strict=True))
        result = function(
            *[x for a, x in pairs if not a.kwarg_only], **{a.name: x for a, x in pairs if a.kwarg_only}
        )
    return result if node.outputsSize() > 1 or kind.endswith("Unpack") else [result][: node.outputsSize()]


def _run(block: Any, args: list[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip([each.unique() for each in block.inputs()], args, strict=True))
    for node in _live(block):
        results = _apply(node, [values[each.unique()] for each in node.inputs()], values)
        values.update(zip([each.unique() for each in node.outputs()], results, strict=True))
    return [values[each.unique()] for each in block.outputs()]


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if recorder := active_recorder():
        try:
            given = _arguments(function, args, kwargs)
        except TypeError:
            recorder.refuse(f"the arguments of the TorchScript function `{function.name}`")
        if obstacle := _obstacle_in(function):
            recorder.refuse(f"`{obstacle}` in the TorchScript function `{function.name}`")
        if not recorder.refusal:
            start = len(recorder.ops)
            try:
                return _run(function.inlined_graph, given, {})[0]
            except Exception as error:  # TorchScript raises its own, unless that would repeat a change
                recorder.refuse(f"the TorchScript function `{function.name}` raised an error")
                if any(changes_first_argument(op.func) for op in recorder.ops[start:]):
                    raise error if isinstance(error, torch.jit.Error) else RuntimeError(error) from None
    return _NATIVE_CALLS[type(function)](function, *args, **kwargs)


@contextmanager
def interpreted() -> Iterator[None]:
    """PyTorch has no hook for these calls. Threads that are not being observed get the native ones."""
    with _lock:
        _observers.append(None)
        for kind in _NATIVE_CALLS:
            kind.__call__ = _call
    try:
        yield
    finally:
        with _lock:
            _observers.pop()
            for kind, call in () if _observers else _NATIVE_CALLS.items():
                kind.__call__ = call
