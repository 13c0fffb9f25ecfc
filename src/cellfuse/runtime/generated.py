"""Straight-line Python for the paths on which a microsecond counts."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import optree


class Source(NamedTuple):
    """A part of a function's body, and the constants that it names."""

    lines: list[str]
    constants: dict[str, Any]


def joined(parameters: str, *parts: Source) -> Callable:
    lines = [line for part in parts for line in part.lines]
    return function_of(parameters, lines, {name: x for part in parts for name, x in part.constants.items()})


def function_of(parameters: str, lines: list[str], constants: dict[str, Any]) -> Callable:
    """A function with that body, in which the `constants` go by their names."""
    body = "".join(f"        {line}\n" for line in lines)
    source = f"def make({', '.join(constants)}):\n    def function({parameters}):\n{body}    return function"
    return _compiled(source)(*constants.values())


@lru_cache(maxsize=256)
def _compiled(source: str) -> Callable:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<cellfuse>", "exec"), namespace)
    return namespace["make"]


def flattening(tree: optree.PyTreeSpec) -> Source:
    """From `given` to its `leaves`. It returns None if the containers or their order are not the tree's."""
    lines, leaves, constants = [], [], dict[str, Any](flatten=optree.tree_flatten)

    def visit(name: str, node: optree.PyTreeSpec) -> None:
        if node.is_leaf():
            return leaves.append(name)
        parts = [f"{name}_{i}" for i in range(node.num_children)]
        constants[f"{name}_type"] = node.type
        if _is_sequence(node):
            lines.append(f"if type({name}) is not {name}_type or len({name}) != {len(parts)}: return")
            lines.append(f"[{', '.join(parts)}] = {name}")
            for part, child in zip(parts, node.children(), strict=True):
                visit(part, child)
            return None
        # Equal trees may have their dicts in different orders, which only a copy's `repr` shows.
        constants[f"{name}_tree"], constants[f"{name}_order"] = (
            node,
            repr(node.unflatten(range(node.num_leaves))),
        )
        lines.append(f"{name}_leaves, tree = flatten({name})")
        lines.append(f"if tree != {name}_tree: return")
        lines.append(f"if repr(tree.unflatten(range({node.num_leaves}))) != {name}_order: return")
        return leaves.append(f"*{name}_leaves")

    visit("given", tree)
    return Source([*lines, f"leaves = ({''.join(f'{leaf}, ' for leaf in leaves)})"], constants)


def unflattening(tree: optree.PyTreeSpec) -> Source:
    """`return tree.unflatten(results)`."""
    constants: dict[str, Any] = {}

    def expression(node: optree.PyTreeSpec, start: int) -> str:
        if node.is_leaf():
            return f"results[{start}]"
        name = f"container{len(constants)}"
        if not _is_sequence(node):
            constants[name] = node.unflatten
            return f"{name}(results[{start}:{start + node.num_leaves}])"
        constants[name], parts = node.type, ""
        for child in node.children():
            parts, start = f"{parts}{expression(child, start)}, ", start + child.num_leaves
        return (
            f"({parts})" if node.type is tuple else f"[{parts}]" if node.type is list else f"{name}({parts})"
        )

    return Source([f"return {expression(tree, 0)}"], constants)


def _is_sequence(node: optree.PyTreeSpec) -> bool:
    return node.kind in (optree.PyTreeKind.TUPLE, optree.PyTreeKind.LIST, optree.PyTreeKind.NAMEDTUPLE)
