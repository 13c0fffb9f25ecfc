"""Record the operators of one real step, as `operator_mode` and `function_mode` report them.

The step always runs to its end. What the trace cannot account for is only noted, in `refusal`.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .draws import Draws
from .errors import users_line
from .function_mode import FunctionMode
from .operator_mode import OperatorMode
from .trace import (
    PLAIN,
    Constant,
    Op,
    Place,
    Ref,
    Trace,
    each,
    name_of,
    reshapes,
)

aten = torch.ops.aten


class Applied(NamedTuple):
    """A custom Function whose op, at that `place`, still lacks its backward pass."""

    node: Any
    arguments: list[Ref | None]  # None for one that needs no gradient
    results: tuple
    values: list[Tensor]  # the results that have a gradient
    saved: list[Tensor | None]
    place: int
    line: str


class Recorder:
    def __init__(
        self,
        given: list[Tensor],
        draws: Draws,
        device: torch.device | None = None,
        mutable: Container[int] = (),
    ) -> None:
        """Without a `device`, the first tensor tells it, and has the batch on its first axis.

        `mutable` are the places of those `given` that the step is expected to change in place.
        """
        self.draws, self.device, self.batch = (
            draws,
            device or given[0].device,
            1 if device else len(given[0]),
        )
        self.tracking = torch.is_grad_enabled()
        self.refusal: str | None = None
        self.reads_flags = False  # whether Python saw a row value's `requires_grad` or contiguity
        self.reads_batch = False  # whether it may have seen the batch size
        self.uses_generator = False  # whether something else relies on the generator's position
        self.noise: list[Tensor] = []  # for each draw, the standard noise that would have given it
        self.captures: list[Tensor] = []
        self.ops: list[Op] = []
        self._lines: list[str] = []
        self.held: list[Tensor] = []  # so that their ids and their memory stay theirs
        self.tensors: dict[int, Tensor] = {}  # by number
        self._counts = {False: count(), True: count(-1, -1)}  # row values are numbered apart
        self.refs: dict[int, Ref] = {}
        self._storages: dict[int, int | None] = {}
        self._row_storages: set[int] = set()
        self.read_by_rows: set[int] = set()  # storages
        self.maybe_shared: set[int] = set()  # storages that are shared or not, as the strides decide
        self.received: set[int] = set()  # ids of the tensors that reached the dispatcher
        self.measured: set[int] = set()
        self.subscripts: list[Tensor] = []  # integers without axes, in the subscript that is being taken
        self.muted = False
        self.applied: list[Applied] = []
        self.function_start: int | None = None  # while a Function runs, the number of ops before it
        self.sealed: set[int] = set()  # storages that Functions have returned
        self._aside = False
        self.mutated: dict[int, Tensor] = {}  # tensors from outside that it has changed in place, by id
        self.mutation: str | None = None  # the first such change that was not expected
        self.owners: dict[int, Tensor] = {}  # of the memory from outside
        self.given = [self._add(t, row=True, outside=True, mutable=i in mutable) for i, t in enumerate(given)]

    @contextmanager
    def recording(self) -> Iterator[None]:
        # A dispatch mode's own `__enter__` saves and restores flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(OperatorMode(self))
        torch._C._push_on_torch_function_stack(FunctionMode(self))
        try:
            yield
        finally:
            self.withdraw()

    def withdraw(self) -> None:
        """Take its two modes off their stacks, wherever they lie."""
        native = torch._C
        operators = [
            native._pop_torch_dispatch_stack(None) for _ in range(native._len_torch_dispatch_stack())
        ]
        functions = [native._pop_torch_function_stack() for _ in range(native._len_torch_function_stack())]
        for modes, push in (
            (operators, native._push_on_torch_dispatch_stack),
            (functions, native._push_on_torch_function_stack),
        ):
            for mode in reversed(modes):
                if not (isinstance(mode, OperatorMode | FunctionMode) and mode.recorder is self):
                    push(mode)

    def trace(self, inputs: int, outputs: list[Tensor], updates: list[Tensor]) -> Trace:
        ys, news = map(self.refs_of, (outputs, updates))
        states = self.given[inputs:]
        differentiable = [
            number for number, t in self.tensors.items() if t.requires_grad and number >= -inputs
        ]
        if self.tracking:
            differentiable += [ref.number for ref in states]
        captures = tuple(self.captured)
        given = tuple(self.given[:inputs]), tuple(states)
        return Trace(
            *given,
            captures,
            tuple(self.ops),
            ys,
            news,
            tuple(differentiable),
            self.device,
            tuple(self._lines),
            tuple(sorted(self.measured)),
        )

    @property
    def captured(self) -> list[Ref]:
        return [self.refs[id(t)] for t in self.captures]

    def made_by_prologue(self, t: Tensor) -> Ref | None:
        ref = self.refs.get(id(t))
        return None if ref is None or self.is_row(ref) else ref

    def refuse(self, what: str, where: str | None = None) -> None:
        """From here on the step runs unrecorded, and draws from the generator itself."""
        if self.refusal is None:
            self.refusal = f"{what}, at {where or users_line()}"
            self.draws.commit()

    def expect_generator_use(self) -> None:
        self.uses_generator = True
        if self.draws.pending:
            self.refuse("random draws beside activation checkpointing")

    # Tensors

    def _add(self, t: Tensor, row: bool, outside: bool = False, mutable: bool = False) -> Ref:
        number, place, sparse = next(self._counts[row]), None, t.layout != torch.strided
        if type(t) not in (Tensor, nn.Parameter) or t.is_nested or t.is_mkldnn or (sparse and row):
            self.refuse(f"a {t.layout} {type(t).__name__}")
        elif not sparse:
            memory = t.untyped_storage()._cdata
            if outside and self.owners.setdefault(memory, t) is not t and (mutable or self._storages[memory]):
                self.refuse("a change in place to memory that two tensors share")
            storage = self._storages.setdefault(memory, None if outside and not mutable else number)
            place = None if storage is None else Place(storage, t.stride(), int(t.storage_offset()))
        shape = torch.Size() if t.is_nested else t.shape
        ref = self.refs[id(t)] = Ref(number, shape, t.dtype, t.device, place, sparse)
        self.tensors[number] = t
        return ref

    def refs_of(self, tensors: Iterable[Tensor]) -> tuple[Ref, ...]:
        return tuple(map(self.ref, tensors))

    def ref(self, t: Tensor) -> Ref:
        if id(t) not in self.refs:
            self.captures.append(t)
            return self._add(t, row=False, outside=True)
        return self.refs[id(t)]

    def is_row(self, ref: Ref) -> bool:
        return ref.number < 0 or bool(ref.place and ref.place.storage in self._row_storages)

    def has_row(self, tensors: list[Tensor]) -> bool:
        return any(id(t) in self.refs and self.is_row(self.refs[id(t)]) for t in tensors)

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.ref(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._encode, value))
        if not isinstance(value, (*PLAIN, torch.memory_format, np.generic, Constant)):
            self.refuse(f"a {type(value).__name__} as the argument of an operation")
        return value

    def record(self, func: Callable, args: tuple, kwargs: dict, run: Callable[[], Any], rows: bool) -> Any:
        encoded = self._encode(args), {name: self._encode(value) for name, value in kwargs.items()}
        op = Op(func, *encoded, (), rows, torch.is_grad_enabled() or not self.tracking or self._aside)
        switched_on = torch.is_grad_enabled() and (
            not self.tracking or (self.function_start is not None and func is not aten.detach.default)
        )
        tracked = switched_on and any(t.requires_grad for t in each(Tensor, (args, *kwargs.values())))
        if torch.is_autocast_enabled(self.device.type) or tracked:
            self.refuse("autocast or gradients that are switched on inside the step")
        try:
            result = run()
        except Exception:
            if (
                func is not aten.view.default
            ):  # with other values it might not fail, and the step may catch this
                self.refuse(f"`{name_of(func)}` raised an error")
            raise
        results = []
        for t in each(Tensor, result):
            ref = self.refs.get(id(t))
            results.append(self._add(t, rows) if ref is None or reshapes(func) else ref)
        if rows:
            self.read_by_rows.update(ref.place.storage for ref in op.refs() if ref.place)
            self._row_storages.update(ref.place.storage for ref in results if ref.place)
        answer = None if results else repr(result)
        self.ops.append(op._replace(results=tuple(results), answer=answer))
        self._lines.append(users_line())
        return result

    def note_mutation(self, t: Tensor, what: str) -> None:
        self.mutated[id(t)] = t
        if self.refs[id(t)].place is None:
            self.mutation = self.mutation or f"{what}, at {users_line()}"

    # Custom autograd functions

    def enter_function(self) -> None:
        self.function_start = len(self.ops)

    def leave_function(self, arguments: tuple, results: tuple) -> None:
        self.function_start = None
        if self.refusal or self.muted or not torch.is_grad_enabled():
            return
        self.reads_flags |= any(
            t.is_floating_point() and not t.requires_grad and self.has_row([t])
            for t in each(Tensor, arguments)
        )
        if not (values := [t for t in results if isinstance(t, Tensor) and t.grad_fn]):
            return
        node: Any = values[0].grad_fn
        given = arguments[: len(node.needs_input_grad)]  # the rest are defaults
        refs = [self.ref(t) if isinstance(t, Tensor) and t.requires_grad else None for t in given]
        if tuple(map(bool, refs)) != node.needs_input_grad:
            return self.refuse("an autograd function whose `forward` is given other arguments than `apply`")
        candidates = [*values, *each(Tensor, arguments), *reversed(self.tensors.values())]
        saved = [
            t if t is None else next(other for other in candidates if _form(other) == _form(t))
            for t in self.silently(lambda: node.saved_tensors, (), {})
        ]
        old, rows = self.refs_of(values), self.has_row([*values, *each(Tensor, arguments)])
        self.sealed.update(ref.place.storage for ref in old if ref.place)
        self.applied.append(Applied(node, refs, results, values, saved, len(self.ops), line := users_line()))
        self.replace(
            len(self.ops),
            [Op(type(node), (old,), {}, tuple(self._add(t, rows) for t in values), rows, True)],
            line,
        )

    def is_older_than_function(self, ref: Ref) -> bool:
        if self.function_start is None or ref.place is None:
            return False
        own = (result for op in self.ops[self.function_start :] for result in op.results)
        return all(x.number != ref.place.storage for x in own)

    @contextmanager
    def aside(self, applied: Applied, incoming: list[Tensor]) -> Iterator[list[Op]]:
        """Record a Function's backward pass into a list of its own."""
        old = dict(zip(map(id, applied.values), self.ops[applied.place].args[0], strict=True))
        kept, refs = (self.ops, self._lines), {key: self.refs[key] for key in old}
        self.ops, self._lines, self._aside = [], [], True
        self.refs |= old
        for t in incoming:
            self._add(t, row=True, outside=True)
        try:
            yield self.ops
        finally:
            (self.ops, self._lines), self._aside = kept, False
            self.refs |= refs

    def replace(self, place: int, ops: list[Op], line: str) -> None:
        self.ops[place : place + 1], self._lines[place : place + 1] = ops, [line] * len(ops)

    def silently(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Call it without recording its operators."""
        self.muted = True
        try:
            return func(*args, **kwargs)
        finally:
            self.muted = False


def _form(t: Tensor) -> tuple:
    return t.data_ptr(), t.shape, t.stride(), t.dtype


def active_recorder() -> Recorder | None:
    """That of the observed step which this thread is inside."""
    modes = map(torch._C._get_dispatch_stack_at, reversed(range(torch._C._len_torch_dispatch_stack())))
    return next((mode.recorder for mode in modes if isinstance(mode, OperatorMode)), None)


def hide_from_dynamo(*functions: Callable) -> None:
    """Inside a cell under `torch.compile`, Dynamo would compile these callbacks and all that they call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


hide_from_dynamo(OperatorMode.__torch_dispatch__, FunctionMode.__torch_function__)
