"""The trace of one step: the operators that it ran, without the tensors that they ran on.

A *row value* depends on the step's input, its state or a random draw. A *capture* is a tensor that the step
found elsewhere, such as a weight. Operations on captures alone make up the *prologue*, which is the same at
every step and so runs once per call.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from .masks import sequence_mask

PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout)  # arguments


class Place(NamedTuple):
    """Where a tensor lies in memory that the step allocated, which is named after its first tensor."""

    storage: int
    stride: tuple[int, ...]
    offset: int


class Ref(NamedTuple):
    number: int  # negative for the result of an operation on row values
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    place: Place | None  # None in memory from outside the step
    sparse: bool = False


class Constant:
    """A tensor whose values are part of the trace."""

    def __init__(self, t: Tensor) -> None:
        with torch.inference_mode(False):
            self.tensor = t.detach().clone(memory_format=torch.contiguous_format)
        content = self.tensor.cpu().flatten().view(torch.uint8).numpy()
        self.name = f"{t.dtype}{list(t.shape)} on {t.device}: {hashlib.sha256(content.data).hexdigest()}"

    def __repr__(self) -> str:
        return self.name


class Op(NamedTuple):
    func: Callable  # an ATen operator, or a function that is recorded whole
    args: tuple
    kwargs: dict[str, Any]
    results: tuple[Ref, ...]
    on_rows: bool
    tracks_gradient: bool  # False under a `no_grad` of the step's own
    answer: str | None = None  # the repr of a result that is no tensor, and that Python may have acted on

    @property
    def name(self) -> str:
        return getattr(self.func, "overloadpacket", self.func).__name__

    def refs(self) -> list[Ref]:
        return list(each(Ref, (self.args, *self.kwargs.values())))

    def call(
        self, value: Callable[[Ref], Any], func: Callable | None = None, keep_constants: bool = False
    ) -> Any:
        """Run it, or `func`, with `value(ref)` for each tensor."""
        kwargs = {name: substitute(x, value, keep_constants) for name, x in self.kwargs.items()}
        return (func or self.func)(*substitute(self.args, value, keep_constants), **kwargs)


@dataclass(frozen=True, eq=False)
class Trace:
    inputs: tuple[Ref, ...]
    states: tuple[Ref, ...]
    captures: tuple[Ref, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Ref, ...]
    updates: tuple[Ref, ...]
    differentiable: tuple[int, ...]  # the inputs and the prologue's tensors that need a gradient
    device: torch.device
    lines: tuple[str, ...] = field(repr=False)  # where each op stands in the user's code
    measured: tuple[int, ...] = ()  # the row values whose first size Python may have learnt

    @cached_property
    def key(self) -> str:
        """Equal for equal traces. Unlike `==`, `repr` tells 1 from 1.0 and 0.0 from -0.0, and finds NaN."""
        return repr(self)


def each(kind: type, value: Any) -> Iterator[Any]:
    """The instances of `kind` in nested lists and tuples."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from each(kind, item)


def substitute(argument: Any, value: Callable[[Ref], Any], keep_constants: bool = False) -> Any:
    if type(argument) is Ref:
        return value(argument)
    if type(argument) is tuple:
        return tuple([substitute(item, value, keep_constants) for item in argument])
    return argument.tensor if type(argument) is Constant and not keep_constants else argument


def named_arguments(func: OpOverload, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an operator's arguments, defaults included, by their names. `self` is called `input`."""
    named = dict(defaults(func))
    return named | dict(zip(named, args, strict=False)) | kwargs


@cache
def defaults(func: OpOverload) -> dict[str, Any]:
    """`...` where there is none."""
    return {
        "input" if a.name == "self" else a.name: a.default_value if a.has_default_value() else ...
        for a in func._schema.arguments
    }


def name_of(func: Any) -> str:
    name = getattr(getattr(func, "overloadpacket", func), "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def reshapes(func: Callable) -> bool:
    return isinstance(func, OpOverload) and torch.Tag.inplace_view in func.tags


def changes_first_argument(func: Callable) -> bool:
    """Whether it writes values, rather than only a shape, into its first argument."""
    if not isinstance(func, OpOverload) or torch.Tag.inplace_view in func.tags:
        return False
    return any(a.alias_info and a.alias_info.is_write for a in func._schema.arguments[:1])


def digest(trace: Trace, captures: dict[int, Tensor]) -> list[int]:
    """How the step computed its results, drew numbers and wrote in place, from the tensors of those numbers.

    Whether the step found those tensors or has just made them makes no difference.
    """
    names = {ref.number: i for i, ref in enumerate((*trace.inputs, *trace.states))}
    names |= {number: id(t) for number, t in captures.items()}
    own = {
        ref.place.storage for op in trace.ops for ref in op.results if ref.place and ref.number in captures
    }

    def name(ref: Ref) -> tuple[int]:
        return (names.get(ref.number, id(trace)),)

    effects: list[int] = []
    for op in trace.ops:
        found = hash(repr((op.func, op.call(name, lambda *a, **k: (a, k), True), op.tracks_gradient)))
        draws = op.func is sequence_mask or torch.Tag.nondeterministic_seeded in getattr(op.func, "tags", ())
        writes = changes_first_argument(op.func) and not (
            op.results[0].place and op.results[0].place.storage in own
        )
        if draws or writes:
            effects.append(found := hash((found, len(effects))))
        names |= {
            ref.number: hash((found, i)) for i, ref in enumerate(op.results) if ref.number not in captures
        }
    return effects + [name(ref)[0] for ref in (*trace.outputs, *trace.updates)]


def data(t: Tensor) -> Tensor:
    """Stands in a trace for `.data`, which the dispatcher cannot tell from `detach`."""
    return t.data
