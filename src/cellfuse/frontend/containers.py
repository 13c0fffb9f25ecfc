"""What a step can tell about the lists and dicts of its inputs and state, and what it can do to them."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

import optree

Path = tuple[Any, ...]
NOT_APART = "the step writes to a list or dict of its state that is also used otherwise"


def key_order(tree: optree.PyTreeSpec) -> str | None:
    """Equal trees may have their dicts in different orders, which a step sees if it iterates over one."""
    return repr(tree.unflatten(range(tree.num_leaves))) if _has_dict(tree) else None


@lru_cache(maxsize=1024)
def _has_dict(tree: optree.PyTreeSpec) -> bool:
    return any(issubclass(kind, dict) for kind in classes(tree))


def classes(tree: optree.PyTreeSpec) -> Iterator[type]:
    pending = [tree]
    for inner in pending:
        pending += inner.children()
        if inner.type is not None:
            yield inner.type


def mutable_parts(tree: Any, path: Path = ()) -> Iterator[tuple[Path, list | dict]]:
    if isinstance(tree, (list, dict)):  # Dynamo traces this, and no `|` of types
        yield path, tree
    if isinstance(tree, (list, dict, tuple)):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from mutable_parts(part, (*path, key))


def copy_of(tree: Any) -> Any:
    """New containers around the same tensors."""
    return optree.tree_map(lambda t: t, tree)


def contents(container: list | dict) -> list:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def are_apart(state: Any, captures: Iterable[Any]) -> bool:
    """Whether a write to one of the state's containers can show nowhere else."""
    return are_unshared(state, ()) and set(map(id, captures)).isdisjoint(map(id, optree.tree_leaves(state)))


def are_unshared(state: Any, others: Any) -> bool:
    """Whether each of the state's containers stands once in it, and nowhere in the `others`."""
    ids = [id(part) for _, part in mutable_parts(state)]
    return len(set(ids)) == len(ids) and {id(part) for _, part in mutable_parts(others)}.isdisjoint(ids)


def refill(state: Any, final: Any, paths: Iterable[Path]) -> Any:
    """Leave the caller's containers as a step that writes to them would. Returns `final`, made of them."""
    targets = [(reduce(getitem, path, state), reduce(getitem, path, final)) for path in paths]
    theirs = {id(new): old for old, new in targets}

    def with_theirs(tree: Any) -> Any:
        return optree.tree_map(lambda t: theirs.get(id(t), t), tree, is_leaf=lambda t: id(t) in theirs)

    for old, new in targets:
        items = with_theirs(new.copy())
        old.clear()
        (old.update if isinstance(old, dict) else old.extend)(items)
    return with_theirs(final)
