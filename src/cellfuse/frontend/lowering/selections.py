"""`h[mask] = f(x[mask])`, whose shapes change from step to step, in terms of fixed shapes.

The trace is rewritten so that a *selection* keeps all the elements that its mask chooses among, along its
first axis. Those that are not chosen may come to hold anything, so they are cleared wherever they could reach
a shared tensor's gradient. A selection can end only in an assignment through the same mask.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ir
from ..errors import NotCompilable
from ..trace import Op, Ref, Trace, changes_first_argument, each, named_arguments, substitute
from .index_maps import IndexMap, Space, Value
from .movement import packets
from .pointwise import Rules, computing_type
from .rewriting import Rewriter

aten = torch.ops.aten
_ELEMENTWISE = {aten._to_copy, aten.clone, aten.detach, aten.alias, aten.fill_, aten.zero_}
# Operators that treat the first axis of their first operand, or first two, as a batch.
_BY_ROW: dict[Any, int] = {
    **dict.fromkeys((F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, aten.mm), 1),
    aten.native_layer_norm: 1,
    **dict.fromkeys((torch.gru_cell, torch.lstm_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell), 2),
}
_ALONG_DIM = packets(
    "cat stack split unsafe_split split_with_sizes slice select unsqueeze squeeze sum mean amax amin max min "
    "argmax argmin logsumexp linalg_vector_norm _softmax _log_softmax cumsum"
)


def _flat(space: Space, mask: Value) -> IndexMap:
    return space.by_rows(mask).reshape(math.prod(mask.shape))


def _along_first(mask: Value, rank: int) -> Value:
    return mask.reshape(-1, *[1] * (rank - 1))


def _require_same(space: Space, masks: tuple[Value, ...]) -> None:
    order = space.order(masks)
    for mask in masks[1:]:
        if mask.shape != masks[0].shape:
            raise NotCompilable("selections by masks of different shapes")
        if order.node(mask) is not order.node(masks[0]):
            space.require(order.node(mask).eq(order.node(masks[0])))


def _cleared(space: Space, value: Value, masks: tuple[Value, ...], shape: tuple[int, ...]) -> IndexMap:
    """`value`, broadcast to `shape`, with zeros where the masks, which must agree, do not choose."""
    _require_same(space, masks)
    mask = _along_first(masks[0], len(shape))
    order = space.order([mask], shape)
    return order.wrap(ir.where(order.node(mask), order.node(value), 0))


def _selected(space: Space, input: Value, mask: Value) -> list[IndexMap]:
    """The selection, and the mask as it is now."""
    flat = _flat(space, mask)
    shape = (*flat.shape, *input.shape[len(mask.shape) :])
    return [_cleared(space, input.reshape(*shape), (flat,), shape), flat]


def _assigned(
    space: Space, input: Value, axis: int, mask: Value, values: Value, masks: tuple[Value, ...], adds: bool
) -> IndexMap:
    """The mask covers some axes from `axis` on. `masks` has that of the values, if they are a selection."""
    flat = _flat(space, mask)
    _require_same(space, (flat, *masks))
    shape = (*input.shape[:axis], *flat.shape, *input.shape[axis + len(mask.shape) :])
    mask, dtype = _along_first(flat, len(shape) - axis), computing_type(input.dtype)
    order = space.order([mask], shape)
    old, new = order.node(input.reshape(*shape)), order.node(values.reshape(*values.shape[-len(shape) :]))
    new = (old.to(dtype) + new.to(dtype) if adds else new).to(input.dtype)
    return order.wrap(ir.where(order.node(mask), new, old))


RULES: Rules = {rule: rule for rule in (_cleared, _selected, _assigned)}


def with_fixed_shapes(trace: Trace) -> Trace:
    return _Selections(trace).rewritten() if any(map(_mask_of, trace.ops)) else trace


def _packet(op: Op) -> Any:
    return getattr(op.func, "overloadpacket", op.func)


def _mask_of(op: Op) -> Ref | None:
    """The mask of `t[mask]` or `t[:, mask]`, if the step computes it."""
    if op.on_rows and _packet(op) in (aten.index, aten.index_put, aten.index_put_):
        *others, mask = op.args[1]
        return mask if isinstance(mask, Ref) and mask.dtype == torch.bool and not any(others) else None
    return None


class _Selections(Rewriter):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.masks: dict[int, Ref] = {}  # by the number of a selection
        self.whole: dict[int, Ref] = {}  # likewise: the selection with all its elements
        self.viewed: set[int] = set()  # storages

    def result(self, ref: Ref) -> Ref:
        if ref.number in self.masks:
            raise NotCompilable("the step returns what a mask has selected")
        return ref

    def add(self, op: Op) -> None:
        mask, chosen = _mask_of(op), [ref for ref in op.refs() if ref.number in self.masks]
        if mask and (op.args[0] in chosen or mask in chosen):
            raise NotCompilable("a selection from a selection")
        if mask and len(op.args[1]) > 1 and (chosen or _packet(op) is aten.index):
            raise NotCompilable("a selection along an axis that is not the first")
        if mask and _packet(op) is aten.index:
            flat = self.new(mask, (mask.shape.numel(),))
            self.emit(op, _selected, (op.args[0], mask), self._widen(op.results[0], flat), flat)
        elif mask:
            self._assign(op, mask)
        elif not chosen:
            self.ops.append(op)
        elif _packet(op) is aten.view and chosen[0].shape[0] == 1 == len(op.args[0].shape) - len(op.args[1]):
            self._drop_first_axis(op)
        else:
            self._compute(op, chosen)

    def _widen(self, ref: Ref, mask: Ref) -> Ref:
        if ref.number in self.trace.measured:
            raise NotCompilable("the step reads how many elements a mask has selected")
        self.masks[ref.number] = mask
        self.whole[ref.number] = self.new(ref, (*mask.shape, *ref.shape[1:]))
        return self.whole[ref.number]

    def _drop_first_axis(self, op: Op) -> None:
        """As an assignment does to its values if one element was chosen. Nothing else takes the result."""
        (source, _), (result,) = op.args, op.results
        if result.shape != source.shape[1:]:
            raise NotCompilable("a selection by a mask is reshaped")
        self.masks[result.number], self.whole[result.number] = (
            self.masks[source.number],
            self.whole[source.number],
        )

    def _assign(self, op: Op, mask: Ref) -> None:
        target, (*skipped, _), values, *_ = op.args
        rank = len(target.shape) - len(skipped) - len(mask.shape) + 1  # from the selection's axis on
        masks = (self.masks[values.number],) if values.number in self.masks else ()
        values = self.whole.get(values.number, values)
        if len(values.shape) != rank if masks else (*[1] * rank, *values.shape)[-rank] != 1:
            raise NotCompilable("values that do not follow the mask")
        adds = named_arguments(op.func, op.args, op.kwargs)["accumulate"]  # type: ignore[arg-type]
        self.emit_update(op, _assigned, target, len(skipped), mask, values, masks, adds)

    def _compute(self, op: Op, chosen: list[Ref]) -> None:
        masks, in_place = tuple(self.masks[ref.number] for ref in chosen), changes_first_argument(op.func)
        elementwise = torch.Tag.pointwise in getattr(op.func, "tags", ()) or _packet(op) in _ELEMENTWISE
        whole = all(len(ref.shape) == len(self.whole[ref.number].shape) for ref in chosen)
        fits = op.on_rows and op.results and whole and "out" not in op.kwargs
        if not fits or not (self._is_elementwise if elementwise else self._is_by_row)(op, chosen):
            raise NotCompilable("the compiler has no rule for it on what a mask has selected")
        storages = {ref.place.storage for ref in op.results if ref.place and ref.place.storage != ref.number}
        if (in_place and op.args[0].place.storage in self.viewed) or (in_place and storages):
            raise NotCompilable("a change in place through a view of what a mask has selected")
        self.viewed |= storages

        def operand(ref: Ref) -> Ref:
            known = self.whole.get(ref.number, ref)
            shared = elementwise and op.results[0].dtype.is_floating_point and ref not in chosen
            if (in_place and ref == op.args[0]) or not (
                ref in chosen or (shared and ref.dtype.is_floating_point)
            ):
                return known
            shape = (*masks[0].shape, *(op.results[0] if shared else ref).shape[1:])
            self.emit(op, _cleared, (known, masks, shape), cleared := self.new(ref, shape))
            return cleared

        args = substitute(op.args, operand, keep_constants=True)
        kwargs = {name: substitute(x, operand, keep_constants=True) for name, x in op.kwargs.items()}
        results = tuple(self.whole[r.number] if in_place else self._widen(r, masks[0]) for r in op.results)
        self.ops.append(op._replace(args=args, kwargs=kwargs, results=results))
        for ref, known in zip(op.results, results, strict=True):
            if _packet(op) in _BY_ROW and ref in op.results[: _BY_ROW[_packet(op)]]:
                self.emit(op, _cleared, (known, masks, tuple(known.shape)), self._widen(ref, masks[0]))

    def _is_elementwise(self, op: Op, chosen: list[Ref]) -> bool:
        rank = len(op.results[0].shape)
        if changes_first_argument(op.func) and op.args[0] not in chosen:
            return False
        return all(
            len(ref.shape) == rank if ref in chosen else len(ref.shape) < rank or ref.shape[0] == 1
            for ref in op.refs()
        )

    def _is_by_row(self, op: Op, chosen: list[Ref]) -> bool:
        rank = len(chosen[0].shape)
        if (batched := _BY_ROW.get(_packet(op))) is not None:
            others = [ref for ref in op.refs() if ref not in chosen]
            normal = op.args[1] if _packet(op) is aten.native_layer_norm else (0,)
            flat = all(len(ref.shape) <= 2 for ref in others)
            return list(each(Ref, op.args[:batched])) == chosen and rank > len(normal) and flat
        if _packet(op) not in _ALONG_DIM or op.refs() != chosen:
            return False
        dims = list(each(int, named_arguments(op.func, op.args, op.kwargs).get("dim")))  # type: ignore[arg-type]
        rank += _packet(op) in (aten.stack, aten.unsqueeze)
        return bool(dims) and all(dim % rank for dim in dims)
