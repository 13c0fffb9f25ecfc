"""State that a step keeps for itself: tensors that it rebinds, as in `self.v = ...`, or changes in place.

The kernel *carries* them as further states, and they are written back when it has run. Inputs that the step
changes in place are written back too.
"""

import collections
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from .containers import key_order, mutable_parts
from .natives import same
from .snapshot import Item, Scope, Snapshot, closure_of, slots_of

Change = tuple[Item, Scope | None, str]


def _cell(function: types.FunctionType, name: str) -> Any:
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)]


_ACCESS: dict[str, tuple[Callable, Callable]] = {
    "item": (lambda owner, key: owner[key], lambda owner, key, value: owner.__setitem__(key, value)),
    "slot": (object.__getattribute__, object.__setattr__),
    "cell": (
        lambda owner, key: _cell(owner, key).cell_contents,
        lambda owner, key, value: setattr(_cell(owner, key), "cell_contents", value),
    ),
}


class Slot(NamedTuple):
    """An attribute, a variable, or an item of a list or a dict, that holds a tree of tensors."""

    access: str
    key: Any
    states: tuple[int | None, ...]  # for each of its leaves; None for one that stays


class Rebinding(NamedTuple):
    """What an observed step did to a slot. The guard finds the `owner` again."""

    owner: Any
    access: str
    key: Any
    old: Any
    new: Any

    def leaves(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(optree.tree_leaves(self.old), optree.tree_leaves(self.new), strict=True)


class Carry(NamedTuple):
    """What the next observed step is expected to rebind or to change in place."""

    tensors: tuple[Tensor, ...] = ()
    mutable: frozenset[int] = frozenset()  # places among the explicit states, then those tensors
    inputs: frozenset[int] = frozenset()  # places among the inputs


NOTHING = Carry()


class Carrying(NamedTuple):
    """A compiled step's part in this. Its last `own` states are carried."""

    own: int = 0
    slots: tuple[Slot, ...] = ()
    kept: frozenset[int] = frozenset()  # states that change in place, and stay the same object
    spoilt: frozenset[int] = frozenset()  # states that change in place, and are then replaced
    quiet: frozenset[int] = frozenset()  # those kept of whose change autograd is not told, as by batch norm
    inputs: frozenset[int] = frozenset()  # those that change in place, which become further outputs
    spoils_containers: bool = False  # whether it writes to the state's lists or dicts, and returns new ones

    def __bool__(self) -> bool:
        return bool(self.own or self.kept or self.spoilt or self.inputs or self.spoils_containers)

    def joined(self, other: "Carrying") -> "Carrying":
        """With what a step's paths need not agree on."""
        return self._replace(
            inputs=self.inputs | other.inputs,
            spoils_containers=self.spoils_containers or other.spoils_containers,
        )

    def allows(self, states: Sequence[Tensor], inputs: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
        """Whether each change in place shows in that tensor alone."""
        given = (*states, *inputs, *others)
        memory = [t.untyped_storage()._cdata for t in given if t.layout is torch.strided]
        return all(
            may_mutate(states[i]) and memory.count(memory[i]) == 1 for i in self.kept | self.spoilt
        ) and all(
            not torch._debug_has_internal_overlap(inputs[i]) and memory.count(memory[len(states) + i]) == 1
            for i in self.inputs
        )

    def write_back(self, owners: Sequence[Any], old: Sequence[Tensor], new: Sequence[Tensor]) -> list[Tensor]:
        """Leave things as the loop would, and return the states."""
        states = [old[i] if i in self.kept else t for i, t in enumerate(new)]
        for i in self.kept:
            (old[i].data if i in self.quiet else old[i]).copy_(new[i])
        for owner, (access, key, places) in zip(owners, self.slots, strict=True):
            get, put = _ACCESS[access]
            leaves, tree = optree.tree_flatten(get(owner, key))
            leaves = [t if i is None else states[i] for t, i in zip(leaves, places, strict=True)]
            put(owner, key, tree.unflatten(leaves))
        return states


def may_mutate(t: Tensor) -> bool:
    whole = t.is_contiguous() and not t.storage_offset()
    return (
        whole
        and not (t.requires_grad and (t.is_leaf or t._is_view()))
        and (torch.is_inference_mode_enabled() or not t.is_inference())
    )


def rebindings(change: Change) -> list[Rebinding] | None:
    """None unless the change only puts tensors in the place of others."""
    item, scope, name = change
    thing = item.thing
    if scope is not None:
        access = "cell" if scope.of is closure_of else "slot" if scope.of is slots_of else "item"
        if name.startswith("__") or not (access != "item" or isinstance(scope.mapping, dict)):
            return None
        owner = scope if access == "item" else thing
        found = [Rebinding(owner, access, name, scope.found.get(name), scope.now().get(name))]
    elif type(thing) is list and len(thing) == len(item.contents):
        found = [
            Rebinding(thing, "item", i, *pair)
            for i, pair in enumerate(zip(item.contents, thing, strict=True))
        ]
    elif type(thing) in (dict, collections.OrderedDict) and same(
        tuple(thing), item.contents[: len(item.contents) // 2]
    ):
        pairs = zip(thing.items(), item.contents[len(thing) :], strict=True)
        found = [Rebinding(thing, "item", key, old, new) for (key, new), old in pairs]
    else:
        return None
    found = [each for each in found if not same(each.old, each.new)]
    return found if found and all(map(_keeps_form, found)) else None


def _keeps_form(rebinding: Rebinding) -> bool:
    (old, old_tree), (new, new_tree) = map(optree.tree_flatten, (rebinding.old, rebinding.new))
    return (
        type(rebinding.key) in (str, int)
        and bool(old)
        and (old_tree, key_order(old_tree)) == (new_tree, key_order(new_tree))
        and all(
            isinstance(a, Tensor)
            and (a is b or (type(b) is Tensor and not vars(b)))
            and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
            for a, b in zip(old, new, strict=True)
        )
    )


def next_carry(
    states: Sequence[Tensor], explicit: int, found: Sequence[Rebinding], mutated: dict[int, Tensor]
) -> Carry:
    """`states` were given to the step, and `mutated` are the tensors that it changed in place, by id."""
    tensors: dict[int, Tensor] = {}
    mutable = {id(t) for t in mutated.values()}
    replaced = {id(t) for t in states[:explicit]}
    for old, new in (pair for each in found for pair in each.leaves() if pair[0] is not pair[1]):
        tensors[id(new)] = new
        replaced.add(id(old))
        if id(old) in mutated:
            mutable.add(id(new))
    tensors |= {key: t for key, t in mutated.items() if key not in replaced}
    everything = (*states[:explicit], *tensors.values())
    return Carry(tuple(tensors.values()), frozenset(i for i, t in enumerate(everything) if id(t) in mutable))


def account(
    states: Sequence[Tensor],
    updates: Sequence[Tensor],
    found: Sequence[Rebinding],
    mutated: dict[int, Tensor],
    mutable: frozenset[int],
) -> tuple[Carrying, list[Tensor]] | None:
    """With all of the next states. None unless the step changed just those that it was expected to."""
    places, new = {id(t): i for i, t in enumerate(states)}, dict(enumerate(updates))
    slots = []
    for each in found:
        targets = [None if a is b else places.get(id(a), -1) for a, b in each.leaves()]
        for i, (_, t) in zip(targets, each.leaves(), strict=True):
            if i is not None and (i < len(updates) or new.setdefault(i, t) is not t):
                return None
        slots.append(Slot(each.access, each.key, tuple(targets)))
    changed = {places.get(key) for key in mutated}
    if changed != mutable or any(i not in new and i not in mutable for i in range(len(states))):
        return None
    following = [new.get(i, t) for i, t in enumerate(states)]
    kept = frozenset(i for i in mutable if following[i] is states[i])
    return Carrying(len(states) - len(updates), tuple(slots), kept, mutable - kept), following


def are_private(found: Sequence[Rebinding], result: Any, snapshot: Snapshot) -> bool:
    """Whether what the slots held was held by them alone, and their new lists and dicts are too."""
    old: collections.Counter[int] = collections.Counter()
    for each in found:
        old.update(_replaced(each.old, each.new, old))
    held = [x for item in snapshot.items.values() for x in item.contents]
    held += [x for _, scope in snapshot.scopes() for x in scope.found.values()]
    counts = collections.Counter(id(x) for x in held if id(x) in old)
    fresh = [id(part) for _, part in mutable_parts((*(each.new for each in found), *result))]
    own = {id(part) for each in found for _, part in mutable_parts(each.new)}
    return counts == old and all(fresh.count(key) == 1 and key not in snapshot.items for key in own)


def _replaced(old: Any, new: Any, met: Any) -> Iterator[int]:
    if old is not new:
        yield id(old)
        if not isinstance(old, Tensor) and id(old) not in met:
            for a, b in zip(*(optree.tree_flatten_one_level(tree)[0] for tree in (old, new)), strict=True):
                yield from _replaced(a, b, met)


def loose_form(t: Tensor) -> tuple:
    """All that a guard needs to know of a carried tensor, which the kernel takes as it takes any state."""
    return tuple(t.shape), t.dtype, t.device, t.layout
