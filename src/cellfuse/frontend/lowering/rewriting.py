"""Rewrite a trace, one operator at a time, before it is lowered."""

import dataclasses
from collections.abc import Callable
from itertools import count

import torch

from ..custom_functions import CustomGradient
from ..errors import NotCompilable
from ..trace import Op, Place, Ref, Trace, changes_first_argument, each


class Rewriter:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.ops = trace, list[Op]()
        customs = [op.func for op in trace.ops if isinstance(op.func, CustomGradient)]
        results = [op.results for ops in (trace.ops, *(custom.ops for custom in customs)) for op in ops]
        refs = each(Ref, (trace.inputs, trace.states, results, [custom.incoming for custom in customs]))
        self._numbers = count(min(0, *(ref.number for ref in refs)) - 1, -1)

    def add(self, op: Op) -> None:
        """Append to `ops` what stands for it."""
        raise NotImplementedError

    def result(self, ref: Ref) -> Ref:
        """What stands for an output or a new state."""
        raise NotImplementedError

    def rewritten(self) -> Trace:
        trace, lines = self.trace, list[str]()
        for op, line in zip(trace.ops, trace.lines, strict=True):
            try:
                self.add(op)
            except NotCompilable as error:
                raise NotCompilable(f"`{op.name}`: {error}, at {line}") from None
            lines += [line] * (len(self.ops) - len(lines))
        outputs, updates = (tuple(map(self.result, refs)) for refs in (trace.outputs, trace.updates))
        return dataclasses.replace(
            trace, ops=tuple(self.ops), outputs=outputs, updates=updates, lines=tuple(lines)
        )

    def new(self, like: Ref, shape: tuple[int, ...]) -> Ref:
        """A row value with memory of its own."""
        number = next(self._numbers)
        place = Place(number, torch.empty(shape, device="meta").stride(), 0)
        return Ref(number, torch.Size(shape), like.dtype, like.device, place)

    def emit(self, op: Op, func: Callable, args: tuple, *results: Ref) -> None:
        """Another operator in the same mode as `op`."""
        self.ops.append(op._replace(func=func, args=args, kwargs={}, results=results))

    def emit_update(self, op: Op, func: Callable, target: Ref, *args: object) -> None:
        """`func(target, *args)` becomes the result of `op` or, if that works in place, the target's value."""
        in_place = changes_first_argument(op.func)
        result = self.new(target, target.shape) if in_place else op.results[0]
        self.emit(op, func, (target, *args), result)
        if in_place:
            self.emit(op, torch.ops.aten.copy_.default, (target, result), target)
