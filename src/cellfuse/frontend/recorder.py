"""Record the operators of one real step.

A dispatch mode sees every ATen operator. A thin function mode sees what never reaches the dispatcher, such as
`tolist`, and keeps a few functions whole whose operators differ by device or by stride. The step always runs
to its end. What the trace cannot account for is only noted, in `refusal`.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .draws import Draws
from .errors import users_line
from .lowering import DISTRIBUTIONS, INDEXING, SHAPE_ONLY, WHOLE, select_at
from .lowering.attention import attends_with_dropout
from .lowering.layers import drops_between_layers, layer_by_layer
from .masks import sequence_mask
from .rewrites import respelt
from .rounding import round_operand
from .trace import (
    Constant,
    Op,
    Place,
    Ref,
    Trace,
    data,
    defaults,
    each,
    named_arguments,
)

aten = torch.ops.aten


def _methods(names: str) -> set[Callable]:
    """As a function mode meets them: methods, properties' getters, and functions of the same name."""
    found: list[Any] = [getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch)]
    return {f if callable(f) else f.__get__ for f in found if callable(f) or hasattr(f, "__get__")}


_GUARDED = _methods(
    "dim ndim ndimension dtype device layout is_floating_point is_complex is_signed element_size itemsize "
    "is_cuda is_cpu is_meta is_mps is_xla is_sparse is_nested is_quantized get_device result_type __hash__"
)
_SIZES = _methods("shape size numel nelement __len__")
_TAKE_SIZES = _methods("view reshape expand broadcast_to unflatten")
_FLAGS = _methods("requires_grad is_contiguous is_leaf")
_FOR_THEIR_FORM = _methods("to type_as view_as reshape_as expand_as")
_LEND_SIZES = _methods("view_as reshape_as expand_as broadcast_tensors")
_SUBSCRIPTS = _methods("__getitem__ __setitem__ select")
_VIEW_OR_COPY = _methods("reshape reshape_as flatten ravel contiguous")
_MAKE_NEW = _methods("new new_tensor")
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout)
_IDS = (torch.int64, torch.int32, torch.int16, torch.int8)
_RESIZING = {aten.resize_, aten.resize_as_, aten.set_}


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
        self.draws, self.device, self._batch = (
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
        self._held: list[Tensor] = []  # so that their ids and their memory stay theirs
        self.tensors: dict[int, Tensor] = {}  # by number
        self._counts = {False: count(), True: count(-1, -1)}  # row values are numbered apart
        self._refs: dict[int, Ref] = {}
        self._storages: dict[int, int | None] = {}
        self._row_storages: set[int] = set()
        self._read_by_rows: set[int] = set()  # storages
        self._maybe_shared: set[int] = set()  # storages that are shared or not, as the strides decide
        self._received: set[int] = set()  # ids of the tensors that reached the dispatcher
        self._measured: set[int] = set()
        self._subscripts: list[Tensor] = []  # integers without axes, in the subscript that is being taken
        self._subscript: Tensor | None = None  # one that has just been read
        self._muted = False
        self.applied: list[Applied] = []
        self._applying: list[int] = []  # for each Function that is running, the ops before it
        self._sealed: set[int] = set()  # storages that Functions have returned
        self._aside = False
        self.mutated: dict[int, Tensor] = {}  # tensors from outside that it has changed in place, by id
        self.mutation: str | None = None  # the first such change that was not expected
        self._owners: dict[int, Tensor] = {}  # of the memory from outside
        self._given = [
            self._add(t, row=True, outside=True, mutable=i in mutable) for i, t in enumerate(given)
        ]

    @contextmanager
    def recording(self) -> Iterator[None]:
        # A dispatch mode's own `__enter__` saves and restores flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(_Operators(self))
        try:
            with _Functions(self):
                yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def trace(self, inputs: int, outputs: list[Tensor], updates: list[Tensor]) -> Trace:
        ys, news = map(self.refs_of, (outputs, updates))
        states = self._given[inputs:]
        differentiable = [
            number for number, t in self.tensors.items() if t.requires_grad and number >= -inputs
        ]
        if self.tracking:
            differentiable += [ref.number for ref in states]
        captures = tuple(self._captured)
        given = tuple(self._given[:inputs]), tuple(states)
        return Trace(
            *given,
            captures,
            tuple(self.ops),
            ys,
            news,
            tuple(differentiable),
            self.device,
            tuple(self._lines),
            tuple(sorted(self._measured)),
        )

    @property
    def _captured(self) -> list[Ref]:
        return [self._refs[id(t)] for t in self.captures]

    def made_by_prologue(self, t: Tensor) -> Ref | None:
        ref = self._refs.get(id(t))
        return None if ref is None or self._is_row(ref) else ref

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
            if (
                outside
                and self._owners.setdefault(memory, t) is not t
                and (mutable or self._storages[memory])
            ):
                self.refuse("a change in place to memory that two tensors share")
            storage = self._storages.setdefault(memory, None if outside and not mutable else number)
            place = None if storage is None else Place(storage, t.stride(), int(t.storage_offset()))
        shape = torch.Size() if t.is_nested else t.shape
        ref = self._refs[id(t)] = Ref(number, shape, t.dtype, t.device, place, sparse)
        self.tensors[number] = t
        return ref

    def refs_of(self, tensors: Iterable[Tensor]) -> tuple[Ref, ...]:
        return tuple(map(self._ref, tensors))

    def _ref(self, t: Tensor) -> Ref:
        if id(t) not in self._refs:
            self.captures.append(t)
            return self._add(t, row=False, outside=True)
        return self._refs[id(t)]

    def _is_row(self, ref: Ref) -> bool:
        return ref.number < 0 or bool(ref.place and ref.place.storage in self._row_storages)

    def has_row(self, tensors: list[Tensor]) -> bool:
        return any(id(t) in self._refs and self._is_row(self._refs[id(t)]) for t in tensors)

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._ref(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._encode, value))
        if not isinstance(value, (*_PLAIN, torch.memory_format, np.generic, Constant)):
            self.refuse(f"a {type(value).__name__} as the argument of an operation")
        return value

    def _record(self, func: Callable, args: tuple, kwargs: dict, run: Callable[[], Any], rows: bool) -> Any:
        encoded = self._encode(args), {name: self._encode(value) for name, value in kwargs.items()}
        op = Op(func, *encoded, (), rows, torch.is_grad_enabled() or not self.tracking or self._aside)
        switched_on = torch.is_grad_enabled() and (
            not self.tracking or (self._applying and func is not aten.detach.default)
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
                self.refuse(f"`{_name(func)}` raised an error")
            raise
        results = []
        for t in each(Tensor, result):
            ref = self._refs.get(id(t))
            results.append(self._add(t, rows) if ref is None or _reshapes(func) else ref)
        if rows:
            self._read_by_rows.update(ref.place.storage for ref in op.refs() if ref.place)
            self._row_storages.update(ref.place.storage for ref in results if ref.place)
        answer = None if results else repr(result)
        self.ops.append(op._replace(results=tuple(results), answer=answer))
        self._lines.append(users_line())
        return result

    # The dispatch mode

    def operator(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        def run() -> Any:
            if random and self.refusal is None:
                return self.draws.from_copy(func, args, kwargs)
            return func(*args, **kwargs)

        random = self.refusal is None and _is_random(func, args, kwargs)
        random &= not (self._muted and kwargs.get("generator"))  # a mask's, in a dry run
        if random and (self.uses_generator or not self.draws.can_copy(func, kwargs)):
            self.refuse(f"`{_name(func)}` with this generator")
        # `Function.apply` switches forward-mode gradients off, which `no_grad` does not.
        if self.tracking and not (
            self._applying or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
        ):
            self.refuse("an autograd function that is not written in Python")
        if self._muted or self.refusal or func.namespace == "profiler":
            return run()
        tensors, packet = list(each(Tensor, (args, *kwargs.values()))), func.overloadpacket
        self._received.update(map(id, tensors))
        if func is aten.lift_fresh.default:  # from Python's or NumPy's numbers
            return self._record(aten.clone.default, (Constant(args[0]),), {}, run, rows=False)
        rows = random or (packet not in SHAPE_ONLY and self.has_row(tensors))
        if func.namespace != "aten" or packet is aten._print or (random and packet not in DISTRIBUTIONS):
            self.refuse(f"`{_name(func)}`: the compiler has no rule for it")
        self._check_writes(func, named_arguments(func, args, kwargs), rows)
        if self.refusal:
            return run()
        if (index := self._subscript) is not None:  # PyTorch selects by it at once
            self._subscript = None
            if func is not aten.select.int:
                self.refuse("reading a tensor's value, for a slice")
                return run()
            return self._record(select_at, (*args[:2], index), {}, run, rows=True)
        if rows and packet is aten._local_scalar_dense and any(args[0] is t for t in self._subscripts):
            self._subscript = args[0]
            return run()
        # `contiguous` and `reshape` copy or not by the layout, which shows in a later change in place.
        if rows and packet in INDEXING:
            at = 1 if "indices" in defaults(func) else 2
            return self._record(
                func, (*args[:at], self._fix_indices(args[at]), *args[at + 1 :]), kwargs, run, rows
            )
        result = self._record(func, args, kwargs, run, rows)
        if random:
            self.noise.append(DISTRIBUTIONS[packet].noise_of(result, named_arguments(func, args, kwargs)))
        elif rows and not isinstance(result, Tensor | tuple | list):
            branches = func is aten._local_scalar_dense.default and type(result) is bool
            if not branches and packet is not aten._linalg_check_errors:
                self.refuse(f"reading a tensor's value (`{_name(func)}`)")
        return result

    def _check_writes(self, func: OpOverload, named: dict[str, Any], rows: bool) -> None:
        written = [
            named[name]
            for name, argument in zip(named, func._schema.arguments, strict=False)
            if (argument.alias_info and argument.alias_info.is_write)
            or (name in ("running_mean", "running_var") and named.get("training"))  # schemas omit these
        ]
        for t in each(Tensor, written):
            ref = self._ref(t)
            self.reads_flags |= ref.place is not None and ref.place.storage in self._maybe_shared
            if _reshapes(func) and func.overloadpacket not in _RESIZING:
                if ref in self._given or ref in self._captured:
                    self.refuse(f"`{_name(func)}` reshapes a tensor from outside the step in place")
            elif (owner := self._owners.get(t.untyped_storage()._cdata)) is not None:
                what = "changes the step's input or state" if self._is_row(ref) else "updates a buffer"
                declared = (
                    any(a.alias_info for a in func._schema.arguments) and func.overloadpacket not in _RESIZING
                )
                self.note_mutation(owner, f"`{_name(func)}` {what} in place")
                if not declared or self._applying:
                    self.refuse(f"`{_name(func)}` {what} in place")
            elif ref.place is None or ref.place.storage in self._sealed or self._is_older_than_function(ref):
                self.refuse(f"`{_name(func)}` changes an argument or a result of a custom function in place")
            elif not rows and ref.place.storage in self._read_by_rows:
                self.refuse(f"`{_name(func)}` changes a tensor in place that the step has already used")

    def note_mutation(self, t: Tensor, what: str) -> None:
        self.mutated[id(t)] = t
        if self._refs[id(t)].place is None:
            self.mutation = self.mutation or f"{what}, at {users_line()}"

    def _fix_indices(self, value: Any) -> Any:
        """An index from the prologue becomes part of the trace, and every call checks it."""
        if isinstance(value, tuple | list):
            return list(map(self._fix_indices, value))
        if not isinstance(value, Tensor) or value.is_floating_point() or self.has_row([value]):
            return value
        constant = Constant(value)
        self._record(torch.equal, (value, constant), {}, lambda: True, rows=False)
        return constant

    # Custom autograd functions

    def enter_function(self) -> None:
        self._applying.append(len(self.ops))

    def leave_function(self, arguments: tuple, result: Any) -> None:
        self._applying.pop()
        if self.refusal or self._muted or not torch.is_grad_enabled():
            return
        self.reads_flags |= any(
            t.is_floating_point() and not t.requires_grad and self.has_row([t])
            for t in each(Tensor, arguments)
        )
        results = result if isinstance(result, tuple) else (result,)
        if not (values := [t for t in results if isinstance(t, Tensor) and t.grad_fn]):
            return
        node: Any = values[0].grad_fn
        refs = [self._ref(t) if isinstance(t, Tensor) and t.requires_grad else None for t in arguments]
        candidates = [*values, *each(Tensor, arguments), *reversed(self.tensors.values())]
        saved = [
            t if t is None else next(other for other in candidates if _form(other) == _form(t))
            for t in self._silently(lambda: node.saved_tensors, (), {})
        ]
        old, rows = self.refs_of(values), self.has_row([*values, *each(Tensor, arguments)])
        self._sealed.update(ref.place.storage for ref in old if ref.place)
        self.applied.append(Applied(node, refs, results, values, saved, len(self.ops), line := users_line()))
        self.replace(
            len(self.ops),
            [Op(type(node), (old,), {}, tuple(self._add(t, rows) for t in values), rows, True)],
            line,
        )

    def _is_older_than_function(self, ref: Ref) -> bool:
        own = (
            (result for op in self.ops[self._applying[0] :] for result in op.results)
            if self._applying
            else None
        )
        return own is not None and ref.place is not None and all(x.number != ref.place.storage for x in own)

    @contextmanager
    def aside(self, applied: Applied, incoming: list[Tensor]) -> Iterator[list[Op]]:
        """Record a Function's backward pass into a list of its own."""
        old = dict(zip(map(id, applied.values), self.ops[applied.place].args[0], strict=True))
        kept, refs = (self.ops, self._lines), {key: self._refs[key] for key in old}
        self.ops, self._lines, self._aside = [], [], True
        self._refs |= old
        for t in incoming:
            self._add(t, row=True, outside=True)
        try:
            yield self.ops
        finally:
            (self.ops, self._lines), self._aside = kept, False
            self._refs |= refs

    def replace(self, place: int, ops: list[Op], line: str) -> None:
        self.ops[place : place + 1], self._lines[place : place + 1] = ops, [line] * len(ops)

    # The function mode

    def function(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        def run() -> Any:
            return func(*args, **kwargs)

        def run_muted() -> Any:
            return self._silently(func, args, kwargs)

        if self.refusal or self._muted or func in _GUARDED:
            return run()
        tensors = list(each(Tensor, (args, *kwargs.values())))
        rows = self.has_row(tensors)
        if func in _SIZES:
            dim = (*args[1:], *kwargs.values(), 0)[0]
            made = id(args[0]) in self._refs and not any(args[0] is t for t in self.captures)
            if made and (not isinstance(dim, int) or dim % max(args[0].dim(), 1) == 0):
                self.reads_batch = True
                self._measured.add(self._refs[id(args[0])].number)
            return run()
        if func in _LEND_SIZES:
            self._measured.update(self._refs[id(t)].number for t in tensors if self.has_row([t]))
        subscripts = each(Tensor, args[1 + (func not in (Tensor.__getitem__, Tensor.__setitem__)) :][:1])
        self._subscripts = [t for t in subscripts if func in _SUBSCRIPTS and not t.dim() and t.dtype in _IDS]
        if func in _TAKE_SIZES and rows:
            sizes = each(int, (args, *kwargs.values()))
            self.reads_batch |= any(n > 0 and n % self._batch == 0 for n in sizes)
        result = (
            respelt(func, args, kwargs, self.function) if rows or func is F.batch_norm else NotImplemented
        )
        if result is not NotImplemented:
            return result
        if func is round_operand:
            if rows and not args[2]:
                self.refuse("a matmul for which the step has changed autocast")
            self._held.append(result := run_muted())
            self._refs[id(result)] = self._ref(args[0])
            return result
        if func is sequence_mask:
            return self._record(func, args, kwargs, run_muted, rows=False)
        if func in (Tensor.detach_, torch.detach_) and rows and self._ref(tensors[0]).place:
            return self._record(aten.detach_.default, (tensors[0],), {}, run_muted, rows)
        if rows and drops_between_layers(func, args):
            return layer_by_layer(self.function, func, args)
        if func in WHOLE and rows and "out" not in kwargs and not attends_with_dropout(func, args, kwargs):
            drawn = len(self.draws.pending)
            result = self._record(func, args, kwargs, run_muted, rows)
            if len(self.draws.pending) > drawn:
                self.refuse(f"`{_name(func)}` with dropout")
            return result
        if isinstance(func, OpOverload | OpOverloadPacket) and not str(func).startswith(
            ("aten.", "profiler.")
        ):
            self.refuse(f"`{func}`: the compiler has no rule for it")
        if func in (Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.backward, torch.autograd.grad):
            self.refuse(f"`{_name(func)}`")
        needs, recorded = [t.requires_grad for t in tensors], len(self.ops)
        self._received.clear()
        try:
            result = run()
        except Exception:  # the step may catch this, and it may follow from sizes or strides
            self.reads_batch = self.reads_flags = True
            raise
        if not tensors or self.refusal or func is Tensor.type:
            return result
        ops = self.ops[recorded:]
        if func in _VIEW_OR_COPY or ("memory_format" in kwargs and func is Tensor.to):
            refs = [self._refs.get(id(t)) for t in (tensors[0], result)]
            self._maybe_shared.update(ref.place.storage for ref in refs if ref and ref.place)
        if func == Tensor.data.__get__ and ops:  # type: ignore[attr-defined]
            self.ops[-1] = ops[-1]._replace(func=data)
        elif not ops and needs != [t.requires_grad for t in tensors]:
            self.refuse(f"`{_name(func)}`")
        elif func is Tensor.__setitem__ or any(True for _ in each(Tensor, result)):
            self._check_unreceived(func, tensors, result, ops)
        elif func in _FLAGS and rows:
            self.reads_flags = True
        elif not any(op.answer is not None for op in ops):
            if result is None or not all(isinstance(x, _PLAIN) for x in _flat(result)):
                self.refuse(f"`{_name(func)}`")
            self._note_read(func, args, kwargs, _name(func))
        return result

    def _check_unreceived(self, func: Callable, tensors: list[Tensor], result: Any, ops: list[Op]) -> None:
        """A tensor that reached no operator may have been read by other means, as in `torch.tensor([t])`."""
        from_numbers = any(isinstance(op.args[0], Constant) for op in ops if op.args)
        lenders = tensors[1:] if func in _FOR_THEIR_FORM else tensors[:1] if func in _MAKE_NEW else []
        harmless = self._received | set(map(id, (*lenders, *each(Tensor, result))))
        for t in tensors:
            if id(t) not in harmless and (from_numbers or not t.is_floating_point()):
                self._note_read(Tensor.tolist, (t,), {}, _name(func))

    def _note_read(self, func: Callable, args: tuple, kwargs: dict, name: str) -> None:
        """Python has learnt something about a tensor. Every call checks that it would learn the same."""
        if self.has_row(list(each(Tensor, args))):
            self.refuse(f"reading a tensor's value (`{name}`)")
        if not self.refusal:
            self._record(func, args, kwargs, lambda: self._silently(func, args, kwargs), rows=False)

    def _silently(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Call it without recording its operators."""
        self._muted = True
        try:
            return func(*args, **kwargs)
        finally:
            self._muted = False


def _form(t: Tensor) -> tuple:
    return t.data_ptr(), t.shape, t.stride(), t.dtype


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _flat(item)
    else:
        yield value


def _name(func: Any) -> str:
    name = getattr(getattr(func, "overloadpacket", func), "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _reshapes(func: Callable) -> bool:
    return isinstance(func, OpOverload) and torch.Tag.inplace_view in func.tags


def _is_random(func: OpOverload, args: tuple, kwargs: dict) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    return "dropout_p" not in defaults(func) or bool(named_arguments(func, args, kwargs)["dropout_p"])


@cache
def _is_composite(func: OpOverload) -> bool:
    def has(key: DispatchKey) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)

    known = torch._C._dispatch_has_kernel(func.name())
    return known and has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU)


class _Operators(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or importing this module would import Dynamo, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if not _is_composite(func):
                return self.recorder.operator(func, args, kwargs)
            # In inference mode such an operator arrives whole.
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return self.recorder.function(func, args, kwargs or {})


def is_recording() -> bool:
    """Whether this thread is inside an observed step."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(isinstance(mode, _Operators) for mode in modes)


def hide_from_dynamo(*functions: Callable) -> None:
    """Inside a cell under `torch.compile`, Dynamo would compile these callbacks and all that they call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


hide_from_dynamo(_Operators.__torch_dispatch__, _Functions.__torch_function__)
