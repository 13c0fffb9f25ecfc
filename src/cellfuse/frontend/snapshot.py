"""All that the code of one step can reach, as it was before that code could change it.

The snapshot grows while the step runs. Just before an instruction names an attribute or a global, that name
is read from every object found so far, and what it holds is followed. Containers are followed whole. So a
large object costs nothing unless the step goes into it, and what other threads do elsewhere does not count.
"""

import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from . import natives
from .custom_operators import is_custom, registrations
from .natives import is_atom, same

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 64  # of a container of plain data that is guarded item by item
_MISSING = object()
# Python looks these up without an instruction that names them.
_IMPLICIT = {"__call__", "__getattr__", "__wrapped__"}
_SILENT_USES = ("__call__", "__next__", "__iter__", "__getitem__", "__len__", "__float__", "__buffer__")


@dataclass(eq=False)
class Item:
    """An object. One that is `static`, such as a class or a module, is known by its identity."""

    thing: Any
    name: str  # the last name on the way to it
    static: bool = False
    read: Callable[[Any], tuple] | None = None
    contents: tuple = ()
    related: list["Item"] = field(default_factory=list)  # static ones, such as its class
    scopes: list["Scope"] = field(default_factory=list)


@dataclass(eq=False)
class Scope:
    """Attributes, globals or a closure, `of(owner)`. Only its `names` are read, or all if that is None."""

    owner: Any
    of: Callable[[Any], Mapping]
    names: set[str] | None
    found: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.mapping = self.of(self.owner)

    def now(self) -> dict[str, Any]:
        mapping = dict(self.of(self.owner))
        names = mapping if self.names is None else mapping.keys() & (self.names | self.found.keys())
        return {name: mapping[name] for name in names}


def is_pytorchs(item: Item) -> bool:
    """One of PyTorch's own modules. Their names stay, and the recorder sees what their functions do."""
    return type(item.thing) is types.ModuleType and item.thing.__name__.partition(".")[0] == "torch"


def itself(mapping: Mapping) -> Mapping:
    return mapping


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    found = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:  # noqa: SIM105
            found[name] = cell.cell_contents
        except ValueError:
            pass
    return found


def slots_of(thing: Any) -> dict[str, Any]:
    found = {}
    for name, slot in _slots(type(thing)):
        try:  # noqa: SIM105
            found[name] = slot.__get__(thing)
        except AttributeError:
            pass
    return found


def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [(name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType]


def _native_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if natives.is_native(base)]


@cache
def registered(table: str) -> Callable[[nn.Module], Mapping]:
    """Where `Module.__getattr__` looks."""
    return operator.attrgetter(table)


class Snapshot:
    """`obstacle` hears of anything that the step is about to use, and that cannot be read."""

    def __init__(self, cell: Any, obstacle: Callable[[str], None]) -> None:
        self.obstacle = obstacle
        self.items: dict[int, Item] = {}
        self.names = set(_IMPLICIT)
        self._by_name: list[Scope] = []  # the scopes that `names` applies to
        self._globals: dict[int, Scope] = {}
        self._functions: dict[int, list[Item]] = defaultdict(list)  # by the id of their code
        self._ran: dict[int, types.CodeType] = {}
        self._unreadable: list[Item] = []
        self._wide: dict[int, Any] = {}  # objects of which any attribute may be read
        self._all_wide = False
        self._pending: list[tuple[Any, str]] = []
        self.cell, self.roots = cell, list[Item]()  # the other roots are static

    def add_root(self, thing: Any, name: str) -> None:
        self.follow(thing, name)
        if (item := self.items.get(id(thing))) and item not in self.roots:
            self.roots.append(item)

    def add_name(self, name: str) -> None:
        """An attribute of that name is about to be read or written, on any object."""
        if name not in self.names:
            self.names.add(name)
            for scope in self._by_name:
                if scope.names is not None:
                    self._read(scope, name)
            for item in self._unreadable:
                self._check_use(item, [name])
            self._drain()

    def add_global(self, mapping: dict, name: str) -> None:
        if (scope := self._globals.get(id(mapping))) is None:
            scope = self._globals[id(mapping)] = Scope(mapping, itself, set())
            self.roots.append(Item(mapping, name, static=True, scopes=[scope]))
        assert scope.names is not None
        if name not in scope.names:
            scope.names.add(name)
            self._read(scope, name)
            self._drain()

    def reaches(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def add_running(self, code: types.CodeType) -> None:
        if id(code) not in self._ran:
            self._ran[id(code)] = code
            for item in self._functions.get(id(code), ()):
                self._open_closure(item)
            self._drain()

    def has_run(self, function: types.FunctionType) -> bool:
        return id(function.__code__) in self._ran

    def widen(self, thing: Any = _MISSING) -> None:
        """An attribute is about to be picked by a name that is not known: of `thing`, or of any object."""
        if thing is _MISSING:
            self._all_wide = True
        else:
            self._wide[id(thing)] = thing
        for item in list(self.items.values()):
            self._widen_if_due(item)
        self._drain()

    def scopes(self) -> Iterator[tuple[Item, Scope]]:
        items = dict.fromkeys((*self.items.values(), *self.roots))
        return ((item, scope) for item in items for scope in item.scopes)

    def changes(self) -> Iterator[tuple[Item, Scope | None, str]]:
        """Each container whose contents have changed, and each name that is now bound otherwise."""
        for item in self.items.values():
            try:
                unchanged = not item.read or same(item.read(item.thing), item.contents)
            except (LookupError, RuntimeError, ValueError):  # it could be read before
                unchanged = False
            if not unchanged:
                yield item, None, item.name
        for item, scope in self.scopes():
            now = scope.now()
            for name in now.keys() | scope.found.keys():
                if not same(now.get(name, _MISSING), scope.found.get(name, _MISSING)):
                    yield item, scope, name

    def _read(self, scope: Scope, name: str) -> None:
        if name in scope.mapping and name not in scope.found:
            value = scope.found[name] = scope.mapping.get(name)
            # The watch looks at each call of a builtin such as `getattr` that goes by its own name.
            watched = scope.of is itself and any(
                value is f and name == f.__name__ for f in natives.REFLECTIVE
            )
            if not watched:
                self._pending.append((value, name))

    def follow(self, thing: Any, name: str) -> None:
        self._pending.append((thing, name))
        self._drain()

    def _drain(self) -> None:
        while self._pending:
            thing, name = self._pending.pop()
            if thing is np or type(thing).__module__ == "numpy":
                self._guard_numpy()
            if id(thing) not in self.items and not is_atom(thing):
                if len(self.items) > _MOST_OBJECTS:
                    self._pending.clear()
                    return self.obstacle(f"the step can reach more than {_MOST_OBJECTS} objects")
                self._visit(thing, name)
            # A class that is known as some object's type is judged once the step can call it.
            if isinstance(thing, type) and not all(map(natives.may_create, _native_bases(thing))):
                self.obstacle(f"`{name}` is a native class that may have effects")

    def _guard_numpy(self) -> None:
        """Its settings decide whether a division by zero raises an error."""
        if not any(root.thing is np.errstate for root in self.roots):
            self.roots.append(item := Item(np.errstate, "errstate", static=True))
            self._set_contents(item, lambda _: tuple(np.geterr().values()))

    def _visit(self, thing: Any, name: str) -> Item:
        if id(thing) in self.items:
            return self.items[id(thing)]
        item = self.items[id(thing)] = Item(thing, name)
        kind = type(thing)
        if issubclass(kind, natives.IMMUTABLE):
            item.static = True
            if is_custom(thing):
                self._set_contents(item, registrations)
        elif issubclass(kind, natives.NATIVE_FUNCTIONS):
            self._visit_native_function(item)
        elif issubclass(kind, type):
            self._visit_class(item)
        else:
            self._visit_object(item)
        self._widen_if_due(item)
        return item

    def _visit_native_function(self, item: Item) -> None:
        function = item.thing
        receiver = getattr(function, "__self__", None)
        if natives.may_call(function) or id(function) in natives.QUERIES:
            item.static = True
            if id(function) in natives.QUERIES:
                self._set_contents(item, natives.QUERIES[id(function)])
            if isinstance(receiver, type):
                item.related = [self._visit(receiver, item.name)]
            if any(function is f for f in natives.REFLECTIVE):
                self.widen()
        elif type(receiver) in (*natives.READERS, *natives.ATOMS) and type(receiver) is not types.ModuleType:
            self._set_contents(item, _receiver_and_name)
        else:
            item.static = True
            self.obstacle(f"`{function.__qualname__}` is a native function that may have effects")

    def _visit_class(self, item: Item) -> None:
        kind, item.static = item.thing, True
        if issubclass(kind, torch.autograd.Function):  # autograd calls these
            for method in ("forward", "setup_context", "backward", "vjp"):
                self.add_name(method)
        if kind in natives.PICKERS:
            self.widen()
        if kind not in _native_bases(kind):
            item.related = [self._visit(other, item.name) for other in (*kind.__bases__, type(kind))]
            scope = self._add_scope(item, vars)
            if not kind.__module__.startswith(("torch", "cellfuse")):
                self._set_contents(item, natives.lineage)
            for name, member in list(vars(kind).items()):  # operators are called without being named
                code = getattr(getattr(member, "__func__", member), "__code__", None)
                if (
                    name.startswith("__")
                    and type(code) is types.CodeType
                    and not natives.is_transparent(code)
                ):
                    self._read(scope, name)

    def _visit_object(self, item: Item) -> None:
        thing, kind = item.thing, type(item.thing)
        item.related = [self._visit(kind, item.name)]
        item.static = issubclass(kind, types.ModuleType)
        bases = _native_bases(kind)
        read = natives.READERS.get(tuple if issubclass(kind, tuple) else bases[0])
        if kind in (list, tuple, dict) and len(thing) > _MOST_ITEMS:
            with suppress(ValueError):
                return self._set_contents(item, natives.plain_data)
        try:
            self._set_contents(item, read or _unreadable)
        except (LookupError, RuntimeError, ValueError):
            item.read = None
            self._unreadable.append(item)
            self._check_use(item, [*self.names - _IMPLICIT, *_SILENT_USES])
        if kind is types.FunctionType:
            self._functions[id(thing.__code__)].append(item)
            if self.has_run(thing):
                self._open_closure(item)
        if kind.__dictoffset__ or hasattr(thing, "__dict__"):
            self._add_scope(item, vars)
        if _slots(kind):
            self._add_scope(item, slots_of)
        if issubclass(kind, nn.Module):
            for table in ("_parameters", "_buffers", "_modules"):
                if isinstance(vars(thing).get(table), dict):
                    self._add_scope(item, registered(table))
                elif issubclass(kind, torch.jit.ScriptModule):  # its tables are views of this
                    self._read(item.scopes[0], "_c")
                    self._read(item.scopes[0], "_modules")
                elif table in vars(thing):
                    self.obstacle(f"`{item.name}` is a {kind.__name__}, whose state cannot be read")

    def _set_contents(self, item: Item, read: Callable[[Any], tuple]) -> None:
        item.contents, item.read = read(item.thing), read
        if read is not natives.tensor_form:
            self._pending += [(x, item.name) for x in item.contents if type(x) not in natives.ATOMS]

    def _check_use(self, item: Item, names: list[str]) -> None:
        kind = type(item.thing)
        if issubclass(kind, natives.PICKERS):
            item.static = True
            self.widen()
        elif any(name in vars(base) for base in _native_bases(kind)[:-1] for name in names):
            self.obstacle(f"`{item.name}` is a {kind.__module__}.{kind.__name__}, whose state cannot be read")

    def _add_scope(self, item: Item, of: Callable[[Any], Mapping]) -> Scope:
        item.scopes.append(scope := Scope(item.thing, of, self.names))
        self._by_name.append(scope)
        for name in scope.mapping.keys() & self.names:
            self._read(scope, name)
        return scope

    def _read_whole(self, scope: Scope) -> None:
        """What has been named before is not read again: the step may have bound it since."""
        if scope.names is not None:
            named, scope.names = scope.names, None
            for name in scope.mapping.keys() - named:
                self._read(scope, name)

    def _open_closure(self, item: Item) -> None:
        item.scopes.append(scope := Scope(item.thing, closure_of, set()))
        self._read_whole(scope)

    def _widen_if_due(self, item: Item) -> None:
        due = id(item.thing) in self._wide or (self._all_wide and not item.static)
        # A namespace is compared and printed by native code, which reads all of it.
        if is_pytorchs(item) or not (due or issubclass(type(item.thing), types.SimpleNamespace)):
            return
        for scope in item.scopes:
            self._read_whole(scope)
        # It may be a method, or another attribute of the class.
        for kind in type(item.thing).__mro__:
            if id(kind) in self.items and not kind.__module__.startswith("torch"):
                for scope in self.items[id(kind)].scopes:
                    for name in scope.mapping.keys() - self.names:
                        if not name.startswith(("__", "_abc_")):
                            self._read(scope, name)


def _receiver_and_name(method: Any) -> tuple:
    return method.__self__, method.__name__


def _unreadable(thing: Any) -> tuple:
    raise LookupError
