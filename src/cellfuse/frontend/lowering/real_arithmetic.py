"""Rewrite a trace so that its row values are real and its weights dense, as kernels need them.

A complex row value becomes two real ones, and the prologue takes its own apart. An operator without a rule
here gets its complex operands back, and so is left to PyTorch.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, partialmethod
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from ... import ir
from ..errors import NotCompilable
from ..trace import Op, Place, Ref, Trace, changes_first_argument, each, named_arguments
from . import movement
from .index_maps import Space, Value

aten = torch.ops.aten
_MOST_DENSE = 1 << 20  # elements of a sparse matrix. Up to here a dense matmul beats PyTorch's sparse one


@dataclass(eq=False)
class _Real:
    """A tensor of the new trace. Arithmetic on it adds operators."""

    ref: Ref
    emit: Callable[..., Any]

    def _binary(self, func: OpOverload, other: Any) -> "_Real":
        return self.emit(func, self, other)

    __add__ = __radd__ = partialmethod(_binary, aten.add.Tensor)
    __mul__ = __rmul__ = partialmethod(_binary, aten.mul.Tensor)
    __truediv__ = partialmethod(_binary, aten.div.Tensor)

    def __neg__(self) -> "_Real":
        return self.emit(aten.neg.default, self)

    def then(self, func: Callable, *args: Any, **kwargs: Any) -> Any:
        return self.emit(func, self, *args, **kwargs)


class PartOp(Op):
    """One of the several that stand for a complex operator."""


class _Pair(NamedTuple):
    real: Any  # a tensor or a number
    imag: Any = None  # None for zero


def _pair(value: Any) -> _Pair:
    if isinstance(value, complex):
        return _Pair(value.real, value.imag)
    return value if isinstance(value, _Pair) else _Pair(value)


def _full(z: Any) -> _Pair:
    """Both parts as tensors of one shape."""
    real, imag = _pair(z)
    if not isinstance(real, _Real):
        real = imag.then(aten.full_like.default, real)
    if not isinstance(imag, _Real):
        imag = real.then(aten.full_like.default, imag or 0)
    shape = tuple(torch.broadcast_shapes(real.ref.shape, imag.ref.shape))
    return _Pair(*(t if t.ref.shape == shape else t.then(aten.expand.default, shape) for t in (real, imag)))


def _sum(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


def _add(input: Any, other: Any, alpha: complex = 1) -> _Pair:
    return _Pair(*map(_sum, _pair(input), _pair(other if alpha == 1 else _multiply(other, alpha))))


def _multiply(input: Any, other: Any, times: Callable = lambda a, b: a * b) -> _Pair:
    (a, b), (c, d) = _pair(input), _pair(other)
    bd, ad, bc = (None if p is None or q is None else times(p, q) for p, q in ((b, d), (a, d), (b, c)))
    return _Pair(_sum(times(a, c), None if bd is None else -bd), _sum(ad, bc))


def _conjugate(input: _Pair) -> _Pair:
    return _Pair(input.real, input.imag and -input.imag)


def _scaled(z: _Pair) -> tuple[_Pair, _Real]:
    """`z` over the size of its larger part, so that squares neither overflow nor vanish. And that size."""
    real, imag = _full(z)
    size = real.then(aten.abs.default).then(aten.maximum.default, imag.then(aten.abs.default))
    limits = torch.finfo(size.ref.dtype)
    size = size.then(aten.detach.default).then(aten.clamp.default, limits.tiny, limits.max)
    return _Pair(real / size, imag / size), size


def _divide(input: Any, other: Any) -> _Pair:
    divisors = [_pair(other).real]
    if isinstance(other, complex):
        return _multiply(input, 1 / other)
    if _pair(other).imag is not None:
        (c, d), size = _scaled(other)
        input, divisors = _multiply(input, _Pair(c, -d)), [c * c + d * d, size]
    for divisor in divisors:
        input = _Pair(*(part and part / divisor for part in _pair(input)))
    return input


def _side_by_side(input: _Pair) -> _Real:
    parts = _full(input)
    return parts.real.emit(aten.stack.default, tuple(parts), -1)


def _abs(input: _Pair) -> _Real:
    z, size = _scaled(input)
    return _side_by_side(z).then(aten.linalg_vector_norm.default, 2, (-1,)) * size


def _sign(input: _Pair) -> _Pair:
    """0 at 0, where it passes no gradient."""
    size = _abs(input)
    zero = size.then(aten.eq.Scalar, 0)
    size = size.then(aten.masked_fill.Scalar, zero, 1)
    return _Pair(*((part / size).then(aten.masked_fill.Scalar, zero, 0) for part in _full(input)))


def _polar(abs: _Real, angle: _Real) -> _Pair:
    return _Pair(abs * angle.then(aten.cos.default), abs * angle.then(aten.sin.default))


def _signed_polar(abs: _Real, angle: _Real) -> _Pair:
    """PyTorch's gradient is that of the magnitude's size."""
    size = abs.then(aten.abs.default)
    return _polar(size + (abs + -size).then(aten.detach.default), angle)


def _convert(input: Any, dtype: torch.dtype | None, **form: Any) -> Any:
    if dtype is None or not dtype.is_complex:
        return input if dtype is None else NotImplemented  # which warns
    return _Pair(*(part and part.then(aten._to_copy.default, dtype=dtype.to_real()) for part in _pair(input)))


def _matmul(a: Any, b: Any, func: Callable = torch.matmul) -> _Pair:
    return _multiply(a, b, lambda p, q: p.then(func, q))


def _linear(input: Any, weight: Any, bias: Any = None) -> _Pair:
    return _add(_matmul(input, weight, F.linear), 0 if bias is None else bias)


_RULES: dict[Any, Callable] = {
    aten.complex.default: _Pair,
    aten.polar.default: _signed_polar,
    aten.view_as_complex.default: lambda input: _Pair(*(input.then(aten.select.int, -1, i) for i in (0, 1))),
    aten.view_as_real.default: _side_by_side,
    aten._to_copy.default: _convert,
    **dict.fromkeys((aten._conj.default, aten._conj_physical.default), _conjugate),
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), _add),
    aten.sub.Tensor: lambda input, other, alpha: _add(input, other, -alpha),
    aten.rsub.Scalar: lambda input, other, alpha: _add(other, input, -alpha),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _multiply),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _divide),
    aten.abs.default: _abs,
    aten.sgn.default: _sign,
    aten.exp.default: lambda input: _polar(input.real.then(aten.exp.default), _full(input).imag),
    **dict.fromkeys((aten.mm.default, aten.bmm.default), lambda input, mat2: _matmul(input, mat2)),
    **dict.fromkeys(
        (torch.matmul, Tensor.matmul, Tensor.__matmul__), lambda input, other: _matmul(input, other)
    ),
    aten.mv.default: lambda input, vec: _matmul(input, vec),
    F.linear: _linear,
}
# These act on each part alone.
_BY_PART = movement.VIEWS | movement.COPIES | {aten.detach, aten.neg, aten.where, aten.sum, aten.mean}


class _Rewriting:
    def __init__(self, trace: Trace) -> None:
        self.ops: list[Op] = []
        self.lines: list[str] = []
        self.differentiable = list(trace.differentiable)
        self.pairs: dict[int, _Pair] = {}  # by number
        self.made: set[int] = set()  # the complex row values that are also there as they were
        # By storage, or None for all from outside the step: how many writes to it are still to come.
        self._writes = Counter(_storage(op.refs()[0]) for op in trace.ops if _writes(op))
        numbers = [ref.number for op in trace.ops for ref in (*op.refs(), *op.results)]
        numbers += [ref.number for ref in (*trace.inputs, *trace.states, *trace.captures)]
        self._numbers = {True: count(min(numbers) - 1, -1), False: count(max(0, *numbers) + 1)}
        for self.op, self.line in zip(trace.ops, trace.lines, strict=True):
            if self.op.on_rows and any(map(_is_foreign, (*self.op.refs(), *self.op.results))):
                try:
                    self._rewrite(self.op)
                except (
                    AttributeError,
                    RuntimeError,
                    TypeError,
                ) as error:  # a rule supports only what it can run
                    raise NotCompilable(
                        f"`{self.op.name}` on complex or sparse tensors, at {self.line}"
                    ) from error
            else:
                self._append(self.op)
            if _writes(self.op):
                self._writes[_storage(self.op.refs()[0])] -= 1

    def _append(self, op: Op) -> None:
        self.ops.append(op)
        self.lines.append(self.line)

    def _emit(self, func: Callable, *args: Any, **kwargs: Any) -> Any:
        """A list if the operator gives one."""
        encoded = _mapped(args, lambda x: x.ref if isinstance(x, _Real) else x)
        refs = list(each(Ref, encoded))
        rows = any(ref.number < 0 for ref in refs) and func is not aten.full_like.default
        op = PartOp(func, encoded, kwargs, (), rows, self.op.tracks_gradient)
        with torch.no_grad():
            found = op.call(lambda ref: torch.zeros(ref.shape, dtype=ref.dtype, device=ref.device))
        results = []
        for t in each(Tensor, found):
            number = next(self._numbers[rows])
            results.append(Ref(number, t.shape, t.dtype, t.device, Place(number, t.contiguous().stride(), 0)))
            if not rows and op.tracks_gradient and func not in (aten.full_like.default, aten.detach.default):
                self.differentiable += [number] * any(ref.number in self.differentiable for ref in refs)
        self._append(op._replace(results=tuple(results)))
        reals = [_Real(ref, self._emit) for ref in results]
        return reals[0] if isinstance(found, Tensor) else reals

    def _value(self, ref: Ref) -> Any:
        t = _Real(ref, self._emit)
        if ref.dtype.is_complex and ref.number not in self.pairs:
            op, self.op = self.op, self.op._replace(tracks_gradient=True)  # later operators use these too
            if ref.number < 0:
                parts = t.then(aten.view_as_real.default)
                self.pairs[ref.number] = _Pair(*(parts.then(aten.select.int, -1, i) for i in (0, 1)))
            else:
                self.pairs[ref.number] = _Pair(*(t.then(_part, i) for i in (0, 1)))
            self.op = op
        return self.pairs.get(ref.number, t)

    def _rewrite(self, op: Op) -> None:
        refs = op.refs()
        if not any(ref.dtype.is_complex for ref in (*refs, *op.results)):
            return self._densify(op)
        views = [r for r in op.results if r.dtype.is_complex or _storage(r) != r.number]
        if any(self._writes[_storage(r)] for r in (*refs, *views) if r.place or r.number < 0):
            raise NotCompilable(
                "parts are not copied, so a change in place would reach too far, or not far enough"
            )
        found = NotImplemented if any(ref.sparse for ref in refs) else self._by_rule(op)
        if found is NotImplemented:
            for ref in refs:
                if ref.dtype.is_complex and ref.number < 0 and ref.number not in self.made:
                    self._define(ref, aten.complex.default, *_full(self.pairs[ref.number]))
            self.made.update(ref.number for ref in op.results)
            return self._append(op)
        for ref, value in zip(op.results, found if isinstance(found, list) else [found], strict=True):
            if isinstance(value, _Real):
                self._define(ref, aten.clone.default, value)
            else:
                self.pairs[ref.number] = self._fitted(value, ref)

    def _fitted(self, z: _Pair, ref: Ref) -> _Pair:
        """Each part with the shape and precision of `ref`."""
        fits = all(t is None or (isinstance(t, _Real) and t.ref.shape == ref.shape) for t in z)
        dtype = ref.dtype.to_real()
        parts = z if fits else _full(z)
        return _Pair(
            *(
                t and (t if t.ref.dtype == dtype else t.then(aten._to_copy.default, dtype=dtype))
                for t in parts
            )
        )

    def _define(self, ref: Ref, func: OpOverload, *args: _Real) -> None:
        self.made.add(ref.number)
        own = ref._replace(place=Place(ref.number, torch.empty(ref.shape, device="meta").stride(), 0))
        self._append(PartOp(func, tuple(t.ref for t in args), {}, (own,), True, True))

    def _by_rule(self, op: Op) -> Any:
        func, complex_rows = op.func, [r.number for r in op.refs() if r.dtype.is_complex and r.number < 0]
        packet = getattr(func, "overloadpacket", None)
        by_part = packet in _BY_PART and packet is not aten.constant_pad_nd and "dtype" not in op.kwargs
        stays = complex_rows and not any(
            number in self.pairs for number in complex_rows
        )  # in PyTorch's hands
        if stays or not (by_part or func in _RULES):
            return NotImplemented
        args, kwargs = op.call(self._value, lambda *args, **kwargs: (args, kwargs), keep_constants=True)
        if not by_part and isinstance(func, OpOverload):
            return _RULES[func](**named_arguments(func, args, kwargs))
        if not by_part:
            return _RULES[func](*args, **kwargs)
        if any(
            t.ref.dtype.is_floating_point
            for t in each(_Real, _mapped(args, lambda x: None if isinstance(x, _Pair) else x))
        ):
            return NotImplemented
        real, imag = (self._emit(func, *_mapped(args, partial(_part_of, i)), **kwargs) for i in (0, 1))
        return list(map(_Pair, real, imag)) if isinstance(real, list) else _Pair(real, imag)

    def _densify(self, op: Op) -> None:
        """Only constant matrices, since PyTorch's sparse gradients differ from operator to operator."""
        sparse = [ref for ref in op.refs() if ref.sparse]
        small = all(math.prod(r.shape) <= _MOST_DENSE and r.number not in self.differentiable for r in sparse)
        func = aten.addmm.default if op.func is aten._sparse_addmm.default else op.func
        if not small or func not in _MATMULS or any(ref.sparse for ref in op.results):
            return self._append(op)
        dense = {ref.number: self._emit(Tensor.to_dense, _Real(ref, self._emit)).ref for ref in sparse}
        args = _mapped(op.args, lambda x: dense.get(x.number, x) if isinstance(x, Ref) else x)
        self._append(op._replace(func=func, args=args))
        # A zero that is stored turns an infinity into NaN, where one that is left out does not.
        self._append(Op(require_finite, (op.results[0],), {}, (), True, True))


_MATMULS = {aten.mm.default, aten.addmm.default, aten.mv.default, F.linear}
_MATMULS |= {torch.matmul, Tensor.matmul, Tensor.__matmul__, Tensor.__rmatmul__}


def require_finite(space: Space, value: Value) -> None:
    """It also stands in a trace for that requirement, as an operator without results."""

    def require(space: Space, value: Value) -> None:
        space.require(
            ir.apply(
                "abs", space.order([value]).node(value).to(torch.promote_types(value.dtype, torch.float32))
            )
            < math.inf
        )

    space.on_shared(require, value)


def _part(t: Tensor, index: int) -> Tensor:
    return (t.imag if index else t.real).resolve_neg().contiguous()


def _part_of(index: int, value: Any) -> Any:
    return _full(value)[index] if isinstance(value, _Pair) else value


def _mapped(args: Any, function: Callable[[Any], Any]) -> Any:
    return tuple(_mapped(item, function) for item in args) if type(args) is tuple else function(args)


def _storage(ref: Ref) -> int | None:
    return ref.place.storage if ref.place else None


def _writes(op: Op) -> bool:
    return op.on_rows and changes_first_argument(op.func)


def _is_foreign(ref: Ref) -> bool:
    return ref.dtype.is_complex or ref.sparse


def in_real_arithmetic(trace: Trace) -> Trace:
    if not any(_is_foreign(ref) for op in trace.ops if op.on_rows for ref in (*op.refs(), *op.results)):
        return trace
    new = _Rewriting(trace)
    return replace(
        trace, ops=tuple(new.ops), lines=tuple(new.lines), differentiable=tuple(new.differentiable)
    )
