"""What is known about code and objects that cannot be watched. Whatever is not listed counts as a change."""

import _abc
import _functools
import _thread
import array
import builtins
import collections
import contextvars
import functools
import gc
import itertools
import marshal
import operator
import os
import re
import sys
import sysconfig
import types
import typing
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lazy_loader
import numpy as np
import optree
import torch
from torch._ops import OpOverload, OpOverloadPacket

from .errors import CELLFUSE, TORCH

# Python code


def _folder(module: types.ModuleType) -> str:
    return f"{Path(str(module.__file__)).parent}{os.sep}"


_STANDARD = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES: tuple[str, ...] = (TORCH, CELLFUSE, _folder(np), _folder(optree), "<frozen ")
if _opt_einsum := torch.backends.opt_einsum.get_opt_einsum():  # it orders the operands of `torch.einsum`
    _LIBRARIES += (_folder(_opt_einsum),)
# Code that keeps no state of its own, and whose work on tensors the recorder sees.
_TRANSPARENT = (
    *(
        TORCH + name.replace("/", os.sep)
        for name in (
            *("_tensor.py", "_ops.py", "_VF.py", "_compile.py", "_dynamo/", "functional.py", "overrides.py"),
            *("nn/functional.py", "autograd/grad_mode.py", "autograd/function.py", "amp/autocast_mode.py"),
            *("_jit_internal.py", "autograd/profiler.py", "compiler/", "utils/checkpoint.py"),
        )
    ),
    os.path.join(CELLFUSE, "frontend", "masks.py"),
    *(os.path.join(_folder(np), name) for name in ("_core", "core", "linalg", f"lib{os.sep}_function_base")),
    typing.__file__,
    _folder(optree),
    _folder(lazy_loader),
)
_MODULE = torch.nn.Module
_ACCESSORS = {id(f.__code__) for f in (_MODULE.__getattr__, _MODULE.__setattr__, _MODULE.__delattr__)}


def is_transparent(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_TRANSPARENT) or id(code) in _ACCESSORS


def is_library(code: types.CodeType) -> bool:
    file = code.co_filename
    return file.startswith(_LIBRARIES) or (file.startswith(_STANDARD) and "-packages" not in file)


# Native functions and types that a step may call

REFLECTIVE = (getattr, hasattr, setattr, delattr, vars, dir)
PICKERS = (operator.attrgetter, operator.methodcaller)  # of attributes, by names that cannot be seen
_BUILTINS = """abs all any ascii bin callable chr divmod format hash hex id isinstance issubclass iter len max
    min next oct ord pow repr round sorted sum getattr hasattr setattr delattr vars dir"""
_MODULES = {
    *("math", "cmath", "_operator", "_functools", "_bisect", "_heapq", "_abc", "_collections", "_typing"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft", "torch._C._sparse"),
    *("optree._C", "numpy"),
    *("numpy._core._multiarray_umath", "numpy._core.multiarray", "numpy.core._multiarray_umath"),
}
# What these report is part of the key under which a step is known.
_TORCH_SETTINGS = """is_grad_enabled _set_grad_enabled is_inference_mode_enabled is_autocast_enabled
    get_autocast_dtype get_default_dtype _get_tracing_state _is_tracing _has_torch_function
    _has_torch_function_unary _has_torch_function_variadic _are_functorch_transforms_active
    _log_api_usage_once"""
# These take no argument, and the guard asks them again.
_QUERIES = """_get_deterministic_algorithms _get_cudnn_enabled _get_mkldnn_enabled
    _get_float32_matmul_precision is_anomaly_enabled get_num_threads"""
QUERIES: dict[int, Callable[[Any], tuple]] = {
    **{id(getattr(torch._C, name)): lambda query: (query(),) for name in _QUERIES.split()},
    **dict.fromkeys(
        map(
            id,
            (_thread.get_ident, sys.getrecursionlimit, torch._C._dynamo.eval_frame.get_eval_frame_callback),
        ),
        lambda query: (query(),),
    ),
    **dict.fromkeys(
        map(id, (_abc._abc_instancecheck, _abc.get_cache_token)), lambda _: (_abc.get_cache_token(),)
    ),
}
_FUNCTIONS = {
    *(id(getattr(builtins, name)) for name in _BUILTINS.split()),
    *(id(getattr(torch._C, name)) for name in _TORCH_SETTINGS.split()),
}
_TYPES = {
    *(
        kind
        for module in (builtins, itertools, types)
        for kind in vars(module).values()
        if isinstance(kind, type)
    ),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, functools.partial, typing.Generic),
    *(operator.itemgetter, *PICKERS, weakref.ref),
    *(torch.Size, torch.device, torch.dtype, torch.layout, torch.memory_format),
    *(torch.finfo, torch.iinfo, torch._C.TensorBase),
    *(torch._C._LegacyVariableBase, *torch._tensor_classes, np.ndarray, np.dtype),
}


_PYBIND_METHOD = type(vars(torch._C.Graph)["nodes"])
_native: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def is_native(kind: type) -> bool:
    """Whether it lies outside the heap, or has native methods of its own."""
    if kind not in _native:
        methods = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType)
        owners = (_owner(member) for member in vars(kind).values() if type(member) in methods)
        _native[kind] = not kind.__flags__ & (1 << 9) or any(owner is kind for owner in owners)
        _native[kind] |= any(type(member) is _PYBIND_METHOD for member in vars(kind).values())
    return _native[kind]


def _owner(function: Any) -> Any:
    return getattr(function, "__objclass__", None) or getattr(function, "__self__", None)


def may_create(kind: type) -> bool:
    return kind in _TYPES or issubclass(kind, np.generic | tuple | type | torch._C._FunctionBase)


def may_call(function: Any) -> bool:
    """A native function, or a native method that is not yet bound."""
    name, module = function.__name__, getattr(function, "__module__", None)
    owner = _owner(function)
    if name in ("fromfile", "tofile", "dump"):
        return False
    return (
        id(function) in _FUNCTIONS
        or module in _MODULES
        or getattr(torch._C._VariableFunctions, name, None) is function
        or (isinstance(owner, type) and (may_create(owner) or owner in READERS))
    )


# Objects

_LARGEST_ARRAY = 1 << 24  # bytes
ATOMS = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), re.Pattern),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
    *np.sctypeDict.values(),
    *map(type, map(np.dtype, np.sctypeDict.values())),
} - {np.void, np.object_}
# These never change, and do nothing that is not seen elsewhere.
IMMUTABLE = (
    *(types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType, types.UnionType),
    *(types.GenericAlias, type(collections.namedtuple("Pair", "a").a), operator.itemgetter),  # type: ignore[attr-defined]
    *(np.ufunc, OpOverload, OpOverloadPacket, optree.PyTreeSpec, torch._C.ScriptFunction, torch._C.Graph),
)
NATIVE_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, types.MethodWrapperType),
)


def is_atom(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(is_atom, value)))


def same(a: Any, b: Any) -> bool:
    """Whether `a` is `b`, or an atom that no step could tell from it."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if type(a) in (bytes, str, int):
        return a == b
    return type(a) in ATOMS and repr(a) == repr(b)


def tensor_form(t: torch.Tensor) -> tuple:
    return t.shape, t.dtype, t.device, t.requires_grad, t.layout is torch.strided and t.stride()


def plain_data(container: Any) -> tuple:
    """All of a container that holds only built-in containers and atoms. Raises `ValueError` for any other."""
    return (marshal.dumps(container, 2),)  # later versions depend on reference counts


def lineage(kind: type) -> tuple:
    return kind.__name__, id(kind.__mro__)


def nothing(thing: Any) -> tuple:
    return ()


def _items(kind: Any) -> Callable[[Any], tuple]:
    return lambda container: tuple(kind.__iter__(container))


def _pairs(kind: Any) -> Callable[[Any], tuple]:
    return lambda mapping: (*kind.keys(mapping), *kind.values(mapping))


def _array(a: np.ndarray) -> tuple:
    if a.nbytes > _LARGEST_ARRAY:
        raise LookupError("too large to compare at every call")
    return (a.shape, *a.flat) if a.dtype.hasobject else (a.shape, str(a.dtype), a.tobytes())


def _cached_results(wrapper: Any) -> tuple:
    """The collector sees into the cache. A bounded one lists its links among its keys and results."""
    return tuple(x for x in gc.get_referents(wrapper) if x is not vars(wrapper) and not isinstance(x, type))


def _scripted(module: Any) -> tuple:
    """Its code, and the attributes of it and its submodules. Each reading makes new lists and submodules."""
    attributes = torch._C._jit_debug_module_iterators(module)["named_attributes_r"]  # type: ignore[attr-defined]
    graphs = [module._get_method(name).graph for name in module._method_names()]
    pairs = [(name, value) for name, value in attributes if type(value) is not torch._C.ScriptModule]
    return *graphs, *(
        x for name, value in pairs for x in (name, *(value if type(value) is list else [value]))
    )


# For each native type, all that its instances hold beside their attributes.
READERS: dict[type, Callable[[Any], tuple]] = {
    **{kind: _items(kind) for kind in (tuple, list, set, frozenset, collections.deque)},
    **{kind: _pairs(kind) for kind in (dict, collections.OrderedDict, types.MappingProxyType)},
    **dict.fromkeys(
        (object, types.SimpleNamespace, types.ModuleType, _thread._local, typing.Generic), nothing
    ),
    **{kind: lambda value, kind=kind: (kind.__repr__(value),) for kind in (int, float, str, bytes)},  # type: ignore[misc]
    **dict.fromkeys((bytearray, array.array), lambda buffer: (bytes(buffer),)),
    **dict.fromkeys((staticmethod, classmethod), lambda method: (method.__func__,)),
    collections.defaultdict: lambda d: (*dict.keys(d), *dict.values(d), d.default_factory),
    **dict.fromkeys(
        map(type, ({}.keys(), {}.values(), {}.items())), lambda view: tuple(gc.get_referents(view))
    ),
    np.ndarray: _array,
    torch._C.ScriptModule: _scripted,
    **dict.fromkeys(
        (torch._C.ModuleDict, torch._C.ParameterDict, torch._C.BufferDict), nothing
    ),  # views of one
    torch._C.ScriptMethod: lambda method: (method.name, *_scripted(method.owner)),
    type(torch._C._VariableFunctions): nothing,
    torch._C.TensorBase: tensor_form,
    types.FunctionType: lambda f: (f.__code__, f.__name__, f.__qualname__),
    types.MethodType: lambda method: (method.__func__, method.__self__),
    functools.partial: lambda p: (p.func, p.args, p.keywords),
    _functools._lru_cache_wrapper: _cached_results,
    type(np.sum): lambda dispatcher: (dispatcher._implementation,),
    property: lambda p: (p.fget, p.fset),
    slice: lambda s: (s.start, s.stop, s.step),
    weakref.ref: lambda reference: (reference(),),
    contextvars.ContextVar: lambda variable: (variable.get(None),),
}
