"""The dispatch mode of an observed step, which sees every ATen operator."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .custom_operators import on_device, written_in_python
from .lowering import DISTRIBUTIONS, INDEXING, SHAPE_ONLY, per_row, select_at
from .trace import (
    Constant,
    defaults,
    each,
    name_of,
    named_arguments,
    reshapes,
)

if TYPE_CHECKING:
    from .recorder import Recorder

aten = torch.ops.aten
_RESIZING = {aten.resize_, aten.resize_as_, aten.set_}


class OperatorMode(TorchDispatchMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder
        self._subscript: Tensor | None = None  # one of the recorder's that has just been read

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or importing this module would import Dynamo, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # With gradients on, autograd would not see the kernel's operators as the recorder does.
        if func.namespace != "aten" and not torch.is_grad_enabled() and written_in_python(func):
            with self._again():
                return on_device(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            if not _is_composite(func):
                return self.operator(func, args, kwargs)
            with self._again():  # in inference mode such an operator arrives whole
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    @contextmanager
    def _again(self) -> Iterator[None]:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def operator(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        recorder = self.recorder

        def run() -> Any:
            if random and recorder.refusal is None:
                return recorder.draws.from_copy(func, args, kwargs)
            return func(*args, **kwargs)

        random = recorder.refusal is None and _is_random(func, args, kwargs)
        random &= not (recorder.muted and kwargs.get("generator"))  # a mask's, in a dry run
        if random and (recorder.uses_generator or not recorder.draws.can_copy(func, kwargs)):
            recorder.refuse(f"`{name_of(func)}` with this generator")
        # `Function.apply` switches forward-mode gradients off, which `no_grad` does not.
        if recorder.tracking and not (
            recorder.function_start is not None
            or torch._C._is_fwd_grad_enabled()
            or torch.is_inference_mode_enabled()
        ):
            recorder.refuse("an autograd function that is not written in Python")
        if recorder.muted or recorder.refusal or func.namespace == "profiler":
            return run()
        tensors, packet = list(each(Tensor, (args, *kwargs.values()))), func.overloadpacket
        recorder.received.update(map(id, tensors))
        if func is aten.lift_fresh.default:  # from Python's or NumPy's numbers
            return recorder.record(aten.clone.default, (Constant(args[0]),), {}, run, rows=False)
        rows = random or (packet not in SHAPE_ONLY and recorder.has_row(tensors))
        if func.namespace != "aten" or packet is aten._print or (random and packet not in DISTRIBUTIONS):
            recorder.refuse(f"`{name_of(func)}`: the compiler has no rule for it")
        self._check_writes(func, named_arguments(func, args, kwargs), rows)
        if recorder.refusal:
            return run()
        if (index := self._subscript) is not None:  # PyTorch selects by it at once
            self._subscript = None
            if func is not aten.select.int:
                recorder.refuse("reading a tensor's value, for a slice")
                return run()
            return recorder.record(select_at, (*args[:2], index), {}, run, rows=True)
        if rows and packet is aten._local_scalar_dense and any(args[0] is t for t in recorder.subscripts):
            self._subscript = args[0]
            return run()
        if rows and packet in INDEXING:
            at = 1 if "indices" in defaults(func) else 2
            indices = self._fix_indices(args[at], per_row(func, args))
            return recorder.record(func, (*args[:at], indices, *args[at + 1 :]), kwargs, run, rows)
        result = recorder.record(func, args, kwargs, run, rows)
        if random:
            recorder.noise.append(DISTRIBUTIONS[packet].noise_of(result, named_arguments(func, args, kwargs)))
        elif rows and not isinstance(result, Tensor | tuple | list):
            branches = func is aten._local_scalar_dense.default and type(result) is bool
            if not branches and packet is not aten._linalg_check_errors:
                recorder.refuse(f"reading a tensor's value (`{name_of(func)}`)")
        return result

    def _check_writes(self, func: OpOverload, named: dict[str, Any], rows: bool) -> None:
        recorder = self.recorder
        written = [
            named[name]
            for name, argument in zip(named, func._schema.arguments, strict=False)
            if (argument.alias_info and argument.alias_info.is_write)
            or (name in ("running_mean", "running_var") and named.get("training"))  # schemas omit these
        ]
        for t in each(Tensor, written):
            ref = recorder.ref(t)
            recorder.reads_flags |= ref.place is not None and ref.place.storage in recorder.maybe_shared
            if reshapes(func) and func.overloadpacket not in _RESIZING:
                if ref in recorder.given or ref in recorder.captured:
                    recorder.refuse(f"`{name_of(func)}` reshapes a tensor from outside the step in place")
            elif (owner := recorder.owners.get(t.untyped_storage()._cdata)) is not None:
                what = "changes the step's input or state" if recorder.is_row(ref) else "updates a buffer"
                declared = (
                    any(a.alias_info for a in func._schema.arguments) and func.overloadpacket not in _RESIZING
                )
                recorder.note_mutation(owner, f"`{name_of(func)}` {what} in place")
                if not declared or recorder.function_start is not None:
                    recorder.refuse(f"`{name_of(func)}` {what} in place")
            elif (
                ref.place is None
                or ref.place.storage in recorder.sealed
                or recorder.is_older_than_function(ref)
            ):
                recorder.refuse(
                    f"`{name_of(func)}` changes an argument or a result of a custom function in place"
                )
            elif not any(a.alias_info for a in func._schema.arguments):
                recorder.refuse(f"`{name_of(func)}` updates its statistics in place")
            elif not rows and ref.place.storage in recorder.read_by_rows:
                recorder.refuse(f"`{name_of(func)}` changes a tensor in place that the step has already used")

    def _fix_indices(self, value: Any, but: list[Tensor]) -> Any:
        """An index from the prologue becomes part of the trace, and every call checks it."""
        recorder = self.recorder
        if isinstance(value, tuple | list):
            return [self._fix_indices(item, but) for item in value]
        if any(value is t for t in but):
            return value
        if not isinstance(value, Tensor) or value.is_floating_point() or recorder.has_row([value]):
            return value
        constant = Constant(value)
        recorder.record(torch.equal, (value, constant), {}, lambda: True, rows=False)
        return constant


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
