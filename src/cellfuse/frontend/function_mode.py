"""The function mode of an observed step.

It sees what never reaches the dispatcher, such as `tolist`, and keeps a few functions whole whose operators
differ by device or by stride.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .custom_operators import is_custom, through_dispatcher, written_in_python
from .lowering import WHOLE
from .lowering.attention import attends_with_dropout
from .lowering.layers import drops_between_layers, layer_by_layer
from .masks import sequence_mask
from .rewrites import respelt
from .rounding import round_operand
from .trace import (
    PLAIN,
    Constant,
    Op,
    data,
    each,
    name_of,
)

if TYPE_CHECKING:
    from .recorder import Recorder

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
(_GRAD_FN,), (_IS_LEAF,), (_DATA,) = map(_methods, ("grad_fn", "is_leaf", "data"))
_IDS = (torch.int64, torch.int32, torch.int16, torch.int8)


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return self.function(func, args, kwargs or {})

    def function(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        recorder = self.recorder

        def run() -> Any:
            return func(*args, **kwargs)

        def run_muted() -> Any:
            return recorder.silently(func, args, kwargs)

        if recorder.refusal or recorder.muted or func in _GUARDED:
            return run()
        tensors = list(each(Tensor, (args, *kwargs.values())))
        rows = recorder.has_row(tensors)
        if func in _SIZES:
            dim = (*args[1:], *kwargs.values(), 0)[0]
            made = id(args[0]) in recorder.refs and not any(args[0] is t for t in recorder.captures)
            if made and (not isinstance(dim, int) or dim % max(args[0].dim(), 1) == 0):
                recorder.reads_batch = True
                recorder.measured.add(recorder.refs[id(args[0])].number)
            return run()
        if func == _GRAD_FN:
            self.function(_IS_LEAF, args, {})  # the watch refuses any other use of it
            return run()
        if func in _LEND_SIZES:
            recorder.measured.update(recorder.refs[id(t)].number for t in tensors if recorder.has_row([t]))
        subscripts = each(Tensor, args[1 + (func not in (Tensor.__getitem__, Tensor.__setitem__)) :][:1])
        recorder.subscripts = [
            t for t in subscripts if func in _SUBSCRIPTS and not t.dim() and t.dtype in _IDS
        ]
        if func in _TAKE_SIZES and rows:
            sizes = each(int, (args, *kwargs.values()))
            recorder.reads_batch |= any(n > 0 and n % recorder.batch == 0 for n in sizes)
        result = (
            respelt(func, args, kwargs, self.function) if rows or func is F.batch_norm else NotImplemented
        )
        if result is not NotImplemented:
            return result
        if func is round_operand:
            if rows and not args[2]:
                recorder.refuse("a matmul for which the step has changed autocast")
            recorder.held.append(result := run_muted())
            recorder.refs[id(result)] = recorder.ref(args[0])
            return result
        if func is sequence_mask:
            return recorder.record(func, args, kwargs, run_muted, rows=False)
        if func in (Tensor.detach_, torch.detach_) and rows and recorder.ref(tensors[0]).place:
            return recorder.record(aten.detach_.default, (tensors[0],), {}, run_muted, rows)
        if rows and drops_between_layers(func, args):
            return layer_by_layer(self.function, func, args)
        if func in WHOLE and rows and "out" not in kwargs and not attends_with_dropout(func, args, kwargs):
            drawn = len(recorder.draws.pending)
            result = recorder.record(func, args, kwargs, run_muted, rows)
            if len(recorder.draws.pending) > drawn:
                recorder.refuse(f"`{name_of(func)}` with dropout")
            return result
        if is_custom(func):
            if operator := written_in_python(func):
                with self:
                    return through_dispatcher(operator, args, kwargs)
            recorder.refuse(f"`{func}`: the compiler has no rule for it")
        if func in (Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.backward, torch.autograd.grad):
            recorder.refuse(f"`{name_of(func)}`")
        needs, recorded = [t.requires_grad for t in tensors], len(recorder.ops)
        recorder.received.clear()
        try:
            result = run()
        except Exception:  # the step may catch this, and it may follow from sizes or strides
            recorder.reads_batch = recorder.reads_flags = True
            raise
        if not tensors or recorder.refusal or func is Tensor.type or result is NotImplemented:  # `t == None`
            return result
        ops = recorder.ops[recorded:]
        # `contiguous` and `reshape` copy or not by the layout, which shows in a later change in place.
        if func in _VIEW_OR_COPY or ("memory_format" in kwargs and func is Tensor.to):
            refs = [recorder.refs.get(id(t)) for t in (tensors[0], result)]
            recorder.maybe_shared.update(ref.place.storage for ref in refs if ref and ref.place)
        if func == _DATA and ops:
            recorder.ops[-1] = ops[-1]._replace(func=data)
        elif (
            not ops
            and getattr(func, "__name__", "") == "__get__"
            and isinstance(result, Tensor)
            and result is not args[0]
        ):
            recorder.refuse(f"`{name_of(func)}`")  # such as `grad`, which no guard looks at
        elif not ops and needs != [t.requires_grad for t in tensors]:
            recorder.refuse(f"`{name_of(func)}`")
        elif func is Tensor.__setitem__ or any(True for _ in each(Tensor, result)):
            self._check_unreceived(func, tensors, result, ops)
        elif rows and (func in _FLAGS or (func is Tensor.stride and args[0].is_contiguous())):
            recorder.reads_batch |= func is Tensor.stride
            recorder.reads_flags = True
        elif not any(op.answer is not None for op in ops):
            if result is None or not all(isinstance(x, PLAIN) for x in _flat(result)):
                recorder.refuse(f"`{name_of(func)}`")
            self._note_read(func, args, kwargs, name_of(func))
        return result

    def _check_unreceived(self, func: Callable, tensors: list[Tensor], result: Any, ops: list[Op]) -> None:
        """A tensor that reached no operator may have been read by other means, as in `torch.tensor([t])`."""
        recorder = self.recorder
        from_numbers = any(isinstance(op.args[0], Constant) for op in ops if op.args)
        lenders = tensors[1:] if func in _FOR_THEIR_FORM else tensors[:1] if func in _MAKE_NEW else []
        harmless = recorder.received | set(map(id, (*lenders, *each(Tensor, result))))
        for t in tensors:
            if id(t) not in harmless and (from_numbers or not t.is_floating_point()):
                self._note_read(Tensor.tolist, (t,), {}, name_of(func))

    def _note_read(self, func: Callable, args: tuple, kwargs: dict, name: str) -> None:
        """Python has learnt something about a tensor. Every call checks that it would learn the same."""
        recorder = self.recorder
        if recorder.has_row(list(each(Tensor, args))):
            recorder.refuse(f"reading a tensor's value (`{name}`)")
        if not recorder.refusal:
            recorder.record(func, args, kwargs, lambda: recorder.silently(func, args, kwargs), rows=False)


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _flat(item)
    else:
        yield value
