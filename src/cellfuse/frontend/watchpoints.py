"""A guard for one object that has passed it, in a fraction of a microsecond.

While nothing that the guard read has been written to, its answer stays the same. So native code compares a
few words of CPython's objects with what they were: a dict's version, a list's items, an object's class.
Globals are looked up by name, since a script rebinds others all the time. What is of another kind is read
again each time. Where objects are not laid out as expected, as from Python 3.14 on, the guard itself runs.
"""

import ctypes
import gc
import types
from array import array
from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from ..codegen.llvm import target
from ..codegen.llvm.watchpoints import DICT_VERSION, ENTRY, watchpoints
from ..runtime.cpu import native
from . import natives
from .guards import Guard, readings_of
from .snapshot import closure_of, itself, slots_of

_WORD = 8
_CLASS, _SIZE, _VERSION = (
    1,
    2,
    DICT_VERSION,
)  # the places of words in an object; a list's items are at `_VERSION`
_HEAP_TYPE = 1 << 9  # of a class's flags: its instances may be given another class
_MANAGED_DICT = 1 << 4  # of a class's flags: the pointer to an instance's dict lies before the instance
_CONSTANT = (tuple, frozenset, slice, types.MethodType)


class Unwatchable(Exception):
    """The guard has to run at each call."""


class Watchpoints:
    """It holds what it watches, but for the `unheld` objects, which its user must know to be alive.

    The forms of the tensors `checked` are left to its user too.
    """

    def __init__(self, guard: Guard, cell: Any, checked: tuple[Tensor, ...], unheld: tuple) -> None:
        if not _versions_count_writes() or (readings := readings_of(guard, cell)) is None:
            raise Unwatchable
        self._words: dict[int, int] = {}
        self._entries: list[int] = []
        self._polled: list[tuple[Callable, Any, tuple]] = []
        self._held: list[Any] = []
        for thing, read, names in readings:
            self._held.append(thing)
            if type(thing).__flags__ & _HEAP_TYPE or isinstance(thing, types.ModuleType):
                self._watch(id(thing), _CLASS)
            if names is not None:
                self._scope(thing, read, names)
            elif not any(thing is t for t in checked):
                self._contents(thing, read)
        self._held = [thing for thing in self._held if not any(thing is other for other in unheld)]
        get_item = ctypes.cast(ctypes.pythonapi.PyDict_GetItem, ctypes.c_void_p).value or 0
        words = [word for pair in self._words.items() for word in pair]
        self._table = array(
            "Q", [0, get_item, len(self._words), len(self._entries) // ENTRY, *words, *self._entries]
        )
        # Another thread may have written between the guard and the reading of the words.
        again = readings_of(guard, cell) or ()
        if [id(thing) for thing, _, _ in again] != [id(thing) for thing, _, _ in readings]:
            raise Unwatchable

    def alarm(self) -> tuple[str, dict[str, Any]]:
        """A Python expression that is true if something may have changed, and the constants that it names."""
        test = "watched[0] or look(watched_at) or watched[0]" + " or differs()" * bool(self._polled)
        return test, {
            "watched": self._table,
            "watched_at": ctypes.byref(ctypes.c_uint64.from_buffer(self._table)),
            "look": _looker(),
            "differs": self._differs,  # which also keeps alive all that is watched
        }

    def _differs(self) -> bool:
        try:
            return not all(natives.same(read(thing), contents) for read, thing, contents in self._polled)
        except (LookupError, RuntimeError, ValueError):  # it could be read before
            return True

    def _watch(self, address: int, *places: int) -> None:
        for place in places:
            self._words[address + place * _WORD] = _word(address, place)

    def _watch_pointer(self, thing: Any, value: Any) -> None:
        """The word of `thing` that points to `value`."""
        kind = type(thing)
        places = range(-4 if kind.__flags__ & _MANAGED_DICT else 0, kind.__basicsize__ // _WORD)
        if not (found := [place for place in places if _word(id(thing), place) == id(value)]):
            raise Unwatchable
        self._watch(id(thing), *found)
        self._held.append(value)

    def _watch_whole(self, thing: Any) -> None:
        weak = type(thing).__weakrefoffset__ // _WORD
        self._watch(id(thing), *(i for i in range(_CLASS, type(thing).__basicsize__ // _WORD) if i != weak))
        self._held += gc.get_referents(thing)  # so that nothing else comes to lie at their addresses

    def _watch_dict(self, mapping: Any) -> None:
        if type(mapping) is types.MappingProxyType:
            (mapping,) = gc.get_referents(mapping)
        if type(mapping) not in (dict, OrderedDict):
            raise Unwatchable
        self._watch(id(mapping), _VERSION)
        self._held.append(mapping)

    def _scope(self, thing: Any, of: Callable, names: frozenset[str]) -> None:
        if of is itself and type(thing) is dict:
            for name in names:
                self._entries += [id(thing), id(name), id(thing[name]) if name in thing else 0, 0]
                self._held += [name, thing.get(name)]
        elif of is closure_of:
            for part in (thing, *(thing.__closure__ or ())):
                self._watch_whole(part)
        elif of is slots_of:
            self._watch_whole(thing)
        else:
            if of is vars and not isinstance(thing, type | types.MethodType):  # a method shows its function's
                self._watch_pointer(thing, vars(thing))
            self._watch_dict(of(thing))

    def _contents(self, thing: Any, read: Callable) -> None:
        kind, itemwise = type(thing), read is not natives.plain_data
        if kind in (staticmethod, classmethod, property, partial, types.FunctionType):
            self._watch_whole(thing)
        elif read is natives.lineage:
            self._watch_pointer(thing, thing.__name__)
            self._watch_pointer(thing, thing.__mro__)
        elif itemwise and kind is list:
            self._watch(id(thing), _SIZE, _VERSION)
            self._watch(_word(id(thing), _VERSION), *range(len(thing)))
            self._held += thing
        elif itemwise and (kind is dict or (kind is OrderedDict and len(thing) < 2)):  # it has no other order
            self._watch_dict(thing)
        elif read is not natives.nothing and not (itemwise and isinstance(thing, _CONSTANT)):
            self._polled.append((read, thing, read(thing)))


def _word(address: int, place: int) -> int:
    return ctypes.c_uint64.from_address(address + place * _WORD).value


@cache
def _versions_count_writes() -> bool:
    """Whether a dict has a version that each write changes, also a write to an attribute from hot code."""
    if dict.__basicsize__ != 6 * _WORD or object.__basicsize__ != 2 * _WORD:
        return False
    thing = type("Probe", (), {})()
    thing.number = -1
    mapping, versions = vars(thing), set()
    for thing.number in range(100):
        versions.add(_word(id(mapping), _VERSION))
    items = [thing]
    return (
        len(versions) == 100
        and _word(id(items), _SIZE) == 1
        and _word(_word(id(items), _VERSION), 0) == id(thing)
    )


@cache
def _looker() -> Any:
    (code,) = native.load(watchpoints(target.current()), "look")
    look: Any = ctypes.PYFUNCTYPE(None)(code)
    look.code, look.argtypes = code, None
    return look
