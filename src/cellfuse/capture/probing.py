"""What a step writes to and what its gradients reach, found by running it once on a tracer's tensors."""

import itertools
from collections.abc import Callable, Sequence
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .opaque import edges_of


class Mutates(ValueError):
    """The one side effect that Dynamo lets pass."""

    def __init__(self) -> None:
        super().__init__(
            "the step writes to a tensor that it did not make, such as running statistics. "
            "Return a new one in the state, or compile without fullgraph=True."
        )


class Reach(NamedTuple):
    """For each of the first steps, and each of its outputs and states, the arguments that a gradient reaches.

    Places count in `(*x, *state, *captured)`.
    """

    steps: list[tuple[list[set[int]], list[set[int]]]]
    inputs: int
    states: int  # at the start
    captured: int

    def after(self, count: int, fewest: int | None) -> list[set[int]]:
        """The same for a loop of `count` steps, of which a row may take only the `fewest`."""
        if fewest is None and free_unbacked_symbols(count):
            fewest = 1
        given = [{place} for place in range(self.inputs + self.states + self.captured)]
        xs, state, captured = given[: self.inputs], given[self.inputs :], given[self.inputs + self.states :]
        state, outputs = state[: self.states], [set[int]() for _ in self.steps[0][0]]
        for t in itertools.count():
            given, last = [*xs, *state, *captured], len(self.steps) - 1
            ys, new = (
                [set().union(*(given[i] for i in part)) for part in parts]
                for parts in self.steps[min(t, last)]
            )
            ys = list(map(or_, ys, outputs))
            new = new if fewest is None or t < fewest else list(map(or_, new, state))
            # Only a step that changes something asks for the count, on which a compiled graph then depends.
            if (t >= last and (ys, new) == (outputs, state)) or (t and guard_or_false(count <= t)):
                break
            outputs, state = ys, new
        return outputs + state


def probe(steps: Sequence[Callable], x: Sequence, state: Sequence, captured: Sequence) -> tuple[list, Reach]:
    """The results of `steps`, taken one after another. Raises if any of them writes to its arguments."""
    taken, reach = [], Reach([], len(x), len(state), len(captured))
    for step in steps:
        tracks = torch.is_grad_enabled()  # a later state may need a gradient where this one does not
        state = [
            t.detach().requires_grad_(tracks and (t.is_floating_point() or t.is_complex())) for t in state
        ]
        given = [
            t.clone() if isinstance(t, Tensor) and t.requires_grad else t for t in (*x, *state, *captured)
        ]
        with _ReadOnly(given):
            taken.append(step(*given))
        places = {t.grad_fn: i for i, t in enumerate(given) if isinstance(t, Tensor) and t.grad_fn}
        ys, ends = ([_reached(t, places) for t in part] for part in taken[-1])
        reach.steps.append((ys, ends))
        state = taken[-1][1]
    return taken, reach


def _reached(result: Tensor, places: dict[Any, int]) -> set[int]:
    seen, waiting = set(), [(result.grad_fn, result.output_nr)]
    while waiting:
        node, output = edge = waiting.pop()
        if node is not None and edge not in seen:
            seen.add(edge)
            waiting += () if node in places else edges_of(node, output)
    return {places[node] for node, _ in seen if node in places}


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
