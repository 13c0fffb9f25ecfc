"""Nodes of Dynamo's graphs as texts that are equal only if the nodes do the same."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import fx
from torch._functorch.autograd_function import autograd_function_apply


class Listing:
    """`names` are those of the arguments. `module_of` finds a subgraph.

    Dynamo keeps only the forward pass of a custom function whose arguments need no gradient. So does this, if
    all their names are in `constants`.
    """

    def __init__(
        self, names: dict[fx.Node, Any], module_of: Callable, constants: Collection[str] = ()
    ) -> None:
        self.names, self.module_of, self.constants = names, module_of, constants
        self.lines: list[Any] = []

    def text(self, nodes: Iterable[fx.Node], results: Any = ()) -> str:
        self._add(nodes)
        return repr((self.lines, fx.map_arg(results, self.name)))

    def name(self, node: fx.Node) -> Any:
        """Sizes go by their values, wherever they were read."""
        return self.names.get(node, node) if (size := _size(node)) is None else size

    def _add(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            if node in self.names or _size(node) is not None:
                continue
            if node.op == "get_attr" and isinstance(inner := self.module_of(node.target), fx.GraphModule):
                route = inner.meta.get("_dynamo_bypassing_wrapper_fn")  # of a loop within the step
                self.names[node] = route, Listing({}, inner.__getattr__).text(inner.graph.nodes)
            elif node.target is autograd_function_apply and all(
                repr(self.name(given)) in self.constants for given in node.args[2:] if needs_gradient(given)
            ):
                self._add_forward(node)
            else:
                target = None if node.op == "placeholder" else node.target
                self.names[node] = "line", len(self.lines)
                self.lines.append((node.op, target, fx.map_arg((node.args, node.kwargs), self.name)))

    def _add_forward(self, call: Any) -> None:
        graph = self.module_of(call.args[0].target).graph
        self.names |= zip(graph.find_nodes(op="placeholder"), map(self.name, call.args[2:]), strict=True)
        self._add(n for n in graph.nodes if n.op != "output" and n.target is not torch._C._set_grad_enabled)
        self.names |= {user: self.name(graph.output_node().args[0][0][user.args[1]]) for user in call.users}


def needs_gradient(node: Any) -> bool:
    return isinstance(node, fx.Node) and getattr(node.meta.get("example_value"), "requires_grad", False)


def _size(node: fx.Node) -> Any:
    value = node.meta.get("example_value")
    known = isinstance(value, torch.Size) or (isinstance(value, torch.SymInt) and value.node.has_hint())
    return value if known else None
