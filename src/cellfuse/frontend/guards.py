"""From a snapshot to a function that tells whether a cell is still as the observed step found it.

The guard is generated as straight-line Python. Classes, modules and globals are compared by identity, and all
else by type and contents. So a cell that is built anew for each call passes, as does a new lambda, and the
guard keeps no weights alive.
"""

import collections
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from ..runtime.generated import function_of
from .natives import READERS, is_atom, nothing, plain_data, same, tensor_form
from .snapshot import Item, Scope, Snapshot, is_pytorchs

Guard = Callable[[Any], list | None]
Skipped = Collection[tuple[Item, Scope | None, str]]
# An object, the function by which it is read, and if that gives a scope, the names that are looked up in it.
Reading = tuple[Any, Callable, frozenset[str] | None]
_CONTAINERS = (tuple, list, set, dict, collections.OrderedDict)


def make_guard(
    snapshot: Snapshot,
    wanted: Sequence[Tensor | Scope] = (),
    skipped: Skipped = (),
    any_numbers: bool = False,
) -> Guard:
    """The guard returns None, or else what now stands in the place of each of the `wanted`.

    What is `skipped`, a list of `Snapshot.changes`, may be anything. With `any_numbers`, so may the values
    of numbers, the lengths of lists of them, and the shapes of tensors.
    """
    writer = _Writer(snapshot, skipped, any_numbers)
    results = ", ".join(writer.variables[id(thing)] for thing in wanted)
    lines = *writer.lines, "if variables is not None: variables.update(locals())", f"return [{results}]"
    body = ["try:", *(f"    {line}" for line in lines), "except Exception:", "    return None"]
    constants = {f"c{i}": value for i, value in enumerate(writer.constants)}
    guard: Any = function_of("v0, variables=None", body, {**constants, "same": same})
    guard.readings = writer.readings
    return guard


def readings_of(guard: Any, cell: Any) -> list[Reading] | None:
    """All that the guard reads on its way through `cell`. None if it fails."""
    variables: dict[str, Any] = {}
    if guard(cell, variables) is None:
        return None
    return [(variables[name], read, names) for name, read, names in guard.readings]


class _Writer:
    def __init__(self, snapshot: Snapshot, skipped: Skipped, any_numbers: bool) -> None:
        self.snapshot, self.ignored = snapshot, (int, float) if any_numbers else ()
        self.skipped = {(id(scope), name) if scope else id(item) for item, scope, name in skipped}
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self.readings: list[Reading] = []  # with variables for objects
        self.variables: dict[int, str] = {}  # by the id of an object or a scope
        self._names: dict[int, str] = {}  # of the constants
        held = [item.contents for item in snapshot.items.values()] + [
            s.found.values() for _, s in snapshot.scopes()
        ]
        self._integers = {x for values in held for x in values if type(x) is int}
        self._count = 0
        self._pending: list[Item] = []
        self._distinct: list[str] = []
        self._expect("v0", snapshot.cell)
        self._drain()
        for root in snapshot.roots:
            self._fix(root)
            self._drain()
        if len(self._distinct) > 1:  # the step may have compared them with `is`
            self._fail_if(
                f"len({{{', '.join(f'id({v})' for v in self._distinct)}}}) != {len(self._distinct)}"
            )

    def _constant(self, value: Any) -> str:
        """Classes and functions are held weakly, since a closure of theirs may hold a whole model."""
        if id(value) not in self._names:
            name, weak = f"c{len(self.constants)}", isinstance(value, type | types.FunctionType)
            weak = weak and id(value) in self.snapshot.items
            self.constants.append(weakref.ref(value) if weak else value)
            self._names[id(value)] = f"{name}_" if weak else name
            if weak:
                self._fail_if(f"({name}_ := {name}()) is None")
        return self._names[id(value)]

    def _new(self, count: int = 1) -> list[str]:
        self._count += count
        return [f"v{self._count - i}" for i in reversed(range(count))]

    def _assign(self, expression: str) -> str:
        (variable,) = self._new()
        self.lines.append(f"{variable} = {expression}")
        return variable

    def _fail_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return")

    def _fix(self, item: Item) -> str:
        """An object that is known by its identity."""
        if id(item) not in self.variables:
            self.variables[id(item)] = self._constant(item.thing)
            self.variables.setdefault(id(item.thing), self.variables[id(item)])
            self._pending.append(item)
        return self.variables[id(item)]

    def _expect(self, expression: str, value: Any, in_class: bool = False) -> None:
        item = self.snapshot.items.get(id(value))
        if type(value) in self.ignored:
            return
        if is_atom(value) and value is not None and type(value) is not bool:
            constant = self._constant(value)
            self._fail_if(f"(v := {expression}) is not {constant} and not same(v, {constant})")
        elif item is None:
            self._fail_if(f"{expression} is not {self._constant(value)}")
        elif id(item) in self.variables:
            self._fail_if(f"{expression} is not {self.variables[id(item)]}")
        elif item.static or (in_class and type(value) is types.FunctionType):
            self._fail_if(f"{expression} is not {self._fix(item)}")
        else:
            variable = self.variables[id(item)] = self.variables[id(value)] = self._assign(expression)
            self._fail_if(f"type({variable}) is not {self._constant(type(value))}")
            if type(value) not in (*_CONTAINERS, types.MethodType):
                self._distinct.append(variable)
            if id(value) in self._integers:  # the step may look it up by its `id`
                self._fail_if(f"id({variable}) != {id(value)}")
            self._pending.append(item)

    def _drain(self) -> None:
        while self._pending:
            item = self._pending.pop()
            variable = self.variables[id(item)]
            for other in item.related:
                self._fix(other)
            if type(item.thing) is types.FunctionType:
                idle = not self.snapshot.has_run(item.thing) and not any(s.found for s in item.scopes)
                if idle and variable.startswith("c"):
                    continue
                self.readings.append((variable, READERS[types.FunctionType], None))
                self._fail_if(f"{variable}.__globals__ is not {self._constant(item.thing.__globals__)}")
                for name, value in zip(("__code__", "__name__", "__qualname__"), item.contents, strict=True):
                    if name == "__code__" or name in self.snapshot.names:
                        self._expect(f"{variable}.{name}", value)
            elif item.read and id(item) not in self.skipped:
                self._contents(item, variable)
            for scope in item.scopes:
                self._scope(item, scope, variable)

    def _contents(self, item: Item, variable: str) -> None:
        contents, kind = item.contents, type(item.thing)
        self.readings.append((variable, item.read or nothing, None))
        if not contents and kind in _CONTAINERS:
            return self._fail_if(variable)
        numbers = item.read in (tensor_form, plain_data) or all(type(x) in self.ignored for x in contents)
        if item.read is nothing or (self.ignored and numbers):
            return None
        read = f"{self._constant(item.read)}({variable})"
        if item.read is tensor_form:
            self._fail_if(f"{read} != {self._constant(contents)}")
        elif is_atom(contents):
            self._fail_if(f"not same({read}, {self._constant(contents)})")
        else:
            parts = self._new(len(contents))
            self.lines.append(f"{', '.join(parts)}, = {variable if kind in (tuple, list) else read}")
            for part, value in zip(parts, contents, strict=True):
                self._expect(part, value)

    def _scope(self, item: Item, scope: Scope, variable: str) -> None:
        is_class = isinstance(item.thing, type)
        mapping = self._assign(f"{self._constant(scope.of)}({variable})")
        self.variables[id(scope)] = mapping
        self.readings.append((variable, scope.of, frozenset((*(scope.names or ()), *scope.found))))
        skipped = {name for name in (*scope.found, *scope.mapping) if (id(scope), name) in self.skipped}
        if is_class or scope.names is None:
            if not skipped:
                self._fail_if(f"len({mapping}) != {len(scope.mapping) if is_class else len(scope.found)}")
        elif (absent := scope.names - scope.found.keys() - skipped) and not is_pytorchs(item):
            self._fail_if(f"{mapping} and not {mapping}.keys().isdisjoint({self._constant(absent)})")
        for name in sorted(scope.found.keys() - skipped):
            self._expect(f"{mapping}[{name!r}]", scope.found[name], is_class)
