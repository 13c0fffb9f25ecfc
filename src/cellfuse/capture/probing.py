"""What a step writes to and what its gradients reach, found by running it once on a tracer's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Mutates(ValueError):
    """The one side effect that Dynamo lets pass."""

    def __init__(self) -> None:
        super().__init__(
            "the step writes to a tensor that it did not make, such as running statistics. "
            "Return a new one in the state, or compile without fullgraph=True."
        )


def probe(step: Callable, xs: Sequence, state: Sequence, captured: Sequence) -> list[set[int]]:
    """For each output and each part of the final state, the places in `(*xs, *state, *captured)` that its
    gradient reaches over any number of steps. Raises if the step writes to any of them.
    """
    given = [t.clone() if isinstance(t, Tensor) and t.requires_grad else t for t in (*xs, *state, *captured)]
    with _ReadOnly(given):
        ys, ends = step(*given)
    places = {t.grad_fn: i for i, t in enumerate(given) if isinstance(t, Tensor) and t.grad_fn}
    earlier = {len(xs) + i: t.grad_fn for i, t in enumerate(ends)}

    def reached(result: Tensor) -> set[int]:
        seen, waiting = set(), [result.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += (
                    [earlier.get(places[node])] if node in places else [n for n, _ in node.next_functions]
                )
        return {places[node] for node in seen if node in places}

    # A loop of no steps, or a row of no length, returns the initial state.
    return [*map(reached, ys), *(reached(t) | {len(xs) + i} for i, t in enumerate(ends))]


class _ReadOnly(TorchDispatchMode):
    """Version counters would miss batch norm's statistics, writes through `.data`, and inference mode."""

    supports_higher_order_operators = True

    def __init__(self, values: Sequence[Any]) -> None:
        super().__init__()
        self.storages = storages(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload):
            named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            schema = torch._C._SchemaInfo(func._schema)  # which knows the writes that a schema omits
            schema.add_argument_values({name: flag for name, flag in named.items() if type(flag) is bool})
            if self.storages & storages([value for name, value in named.items() if schema.is_mutable(name)]):
                raise Mutates
        return func(*args, **kwargs)


def storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (t for t in tree_leaves(values) if isinstance(t, Tensor))
    return {t.untyped_storage() for t in tensors if t.layout == torch.strided}
