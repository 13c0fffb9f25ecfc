"""Custom autograd functions, hooks and assertions in a graph of Dynamo's, as ordinary ones again."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.autograd_function import autograd_function_apply
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._ops import HigherOrderOperator


def restore_functions(graph: fx.Graph, root: fx.GraphModule) -> None:
    """Dynamo's operator defines a new class and interprets a graph at each call, so it cannot compile."""
    for node in graph.find_nodes(op="call_function", target=autograd_function_apply):
        forward, backward, *arguments = node.args
        if not node.kwargs.get("dirty_idx"):
            forward, backward = (root.get_submodule(part.target) for part in (forward, backward))
            node.target = _function(forward, backward, node.kwargs["non_differentiable_idx"])
            node.args, node.kwargs = tuple(arguments), {}
    for node in graph.find_nodes(op="call_function", target=torch._assert_async):
        node.target = _assertion
    for node in graph.find_nodes(op="call_function", target=dynamo_bypassing_wrapper):  # an inner loop
        key, body, *operands = node.args
        inner: Any = root.get_submodule(body.target)
        node.target, node.args = inner.meta[key](inner), tuple(operands)
    for node in filter(is_hook, graph.nodes):
        node.target = _with_hook
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)


def is_hook(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "register_hook"


def _with_hook(t: Tensor, hook: fx.GraphModule, *captured: Any) -> Tensor:
    if t.requires_grad:
        t.register_hook(lambda grad: hook.forward(grad, *captured))
    return t


def _assertion(condition: Tensor, message: str = "assertion failed") -> None:
    if type(condition) is not Tensor:  # an exporter's, which has no value
        torch._assert_async(condition, message)
    elif not condition:
        raise AssertionError(message)


def _function(forward: Any, backward: Any, constant: list[int]) -> Any:
    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            results, saved = forward.forward(*arguments)
            ctx.save_for_backward(*[t if isinstance(t, Tensor) else None for t in saved])
            ctx.others = tuple([None if isinstance(t, Tensor) else t for t in saved])
            if constant:
                ctx.mark_non_differentiable(*[results[i] for i in constant])
            return results

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
            return backward.forward(*grads, *[other if t is None else t for t, other in pairs])

    def custom_function(*arguments: Any) -> Any:
        return Traced.apply(*arguments)

    return custom_function
