"""Find an operator's rule, convert its operands as PyTorch does, and apply it."""

import inspect
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch._ops import OpOverload, OpOverloadPacket

from ... import ir
from ...ir import Node
from ..errors import NotCompilable
from ..trace import Op, defaults, each, named_arguments
from . import (
    attention,
    contractions,
    indexing,
    layers,
    linalg,
    lookups,
    losses,
    movement,
    pointwise,
    ranking,
    reductions,
    selections,
    subscripts,
)
from .convolutions import convolution
from .index_maps import IndexMap, RowOrder, Space, Value
from .pointwise import computing_type
from .randomness import DISTRIBUTIONS, multinomial

aten = torch.ops.aten
_CONVERTING: pointwise.Rules = reductions.RULES | contractions.RULES | {aten.convolution: convolution}
_CONVERTING |= layers.RULES
_AS_GIVEN: pointwise.Rules = {
    **reductions.TRUTHS,
    **attention.RULES,
    **linalg.RULES,
    **indexing.RULES,
    **ranking.RULES,
    **losses.RULES,
    **selections.RULES,
    **subscripts.RULES,
    aten.embedding: lookups.embedding,
    F.one_hot: lookups.one_hot,
}
_MASKS = ("condition", "mask")

WHOLE = {func for func in _CONVERTING | _AS_GIVEN if not isinstance(func, OpOverload | OpOverloadPacket)}
WHOLE -= {*selections.RULES, *subscripts.RULES}
INDEXING = {aten.index, aten.index_select, aten.gather, aten.index_put, aten.index_put_}
# Operators that fill a new tensor with one number, or with the argument of that name. Nothing may read
# what `empty` holds, so zeros will do.
FILLING: dict[Any, Any] = {
    **{
        getattr(aten, form.format(name)): value
        for name, value in {"empty": 0, "zeros": 0, "ones": 1, "full": "fill_value"}.items()
        for form in ("{}", "{}_like", "new_{}")
    },
    aten.scalar_tensor: "s",
}
SHAPE_ONLY = {packet for packet in FILLING if packet.__name__.endswith("_like") or "new_" in packet.__name__}


def functional(func: Any) -> Any:
    """The operator that makes a new tensor where `func` changes one in place."""
    if not isinstance(func, OpOverload) or not func.overloadpacket.__name__.endswith("_"):
        return func
    return _with_same_arguments(func, func.overloadpacket.__name__[:-1])


@cache
def _with_same_arguments(func: OpOverload, name: str) -> OpOverload:
    """Overloads are not named alike: `pow_.Tensor` is `pow.Tensor_Tensor` in place."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    packet = getattr(aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((overload for overload in overloads if signature(overload) == signature(func)), func)


def apply_rule(space: Space, op: Op, args: tuple, kwargs: dict, noise: Callable) -> list[Any]:
    """The results that have a rule. `noise(kind, order, dtype)` makes the leaf of a draw."""
    result = op.results[0]
    if not isinstance(op.func, OpOverload):
        if op.func in _CONVERTING:
            args, values = _converted(space, (args, tuple(kwargs.values())), computing_type(result.dtype))
            kwargs = dict(zip(kwargs, values, strict=True))
        return list(each(IndexMap, (_CONVERTING | _AS_GIVEN)[op.func](space, *args, **kwargs)))

    func, named = functional(op.func), named_arguments(op.func, args, kwargs)
    packet = func.overloadpacket
    if op.func.overloadpacket in DISTRIBUTIONS:
        return _draw(space, op, named, noise)
    ids = lookups.ids_among(named.get("indices", named.get("index")))
    by_first_axis = packet is aten.index or (packet is aten.index_select and named["dim"] == 0)
    if ids and by_first_axis and indexing.is_table(named["input"]) and named["input"].shape:
        return [lookups.look_up(space, named["input"], ids, wraps=packet is aten.index)]
    if func is aten.view.dtype:
        raise NotCompilable("it reads a tensor's bits as another type")
    computed = any(each(Value, [named.get("index"), named.get("indices")]))  # type: ignore[arg-type]
    if packet in movement.VIEWS or (packet in movement.COPIES and not computed):
        if named.get("sparse_grad"):
            raise NotCompilable("the argument `sparse_grad`")
        return movement.run_on_indices(space, func, named, result.dtype)
    if rule := _CONVERTING.get(func) or _CONVERTING.get(packet):
        # An input that is narrower than the result is widened, and one that is wider is rounded first.
        first = result.dtype if named.get("dtype") else computing_type(result.dtype)
        values = _converted(
            space, _converted(space, tuple(named.values()), first), computing_type(result.dtype)
        )
        named = dict(zip(named, values, strict=True))
    if rule := rule or _AS_GIVEN.get(func) or _AS_GIVEN.get(packet):
        found = rule(space, **_known(rule, op.func, named))
        return [found] if isinstance(found, Value) else list(found)  # None for a result that has no rule
    return [_pointwise(space, op, packet, named)]


def _converted(space: Space, value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Value):
        return space.cast(value, dtype)
    return tuple(_converted(space, item, dtype) for item in value) if type(value) is tuple else value


@cache
def _parameters(rule: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(rule).parameters)


def _known(rule: Callable | tuple[str, ...], func: Any, named: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the rule takes. Any other must have its default."""
    known = rule if isinstance(rule, tuple) else _parameters(rule)
    for name, value in named.items():
        if name not in known and (isinstance(value, Value) or value != defaults(func)[name]):
            raise NotCompilable(f"the argument `{name}`")
    return {name: value for name, value in named.items() if name in known}


def _pointwise(space: Space, op: Op, packet: Any, named: dict[str, Any]) -> IndexMap:
    result = op.results[0]
    operands = {name: value for name, value in named.items() if isinstance(value, Value)}
    if rule := pointwise.ARITHMETIC.get(packet):
        wider = (v.dtype for v in operands.values() if v.shape or not result.shape)  # if in place
        dtype = computing_type(reduce(torch.promote_types, wider, result.dtype))
        adds = packet in (aten.add, aten.sub, aten.rsub) and isinstance(named["other"], int | float)
        if adds and result.device.type == "cpu" and result.dtype in (torch.bfloat16, torch.float16):
            named["other"] = ir.const(named["other"], 1, result.dtype).attr  # rounded first, unlike a factor
    elif rule := (pointwise.SELECTIONS | (pointwise.INTEGER_BITS if result.dtype != torch.bool else {})).get(
        packet
    ):
        dtype = result.dtype
    elif rule := pointwise.COMPARISONS.get(packet):
        dtype = torch.result_type(*(_sample(named.get(name, named["input"])) for name in ("input", "other")))
    elif rule := (pointwise.LOGIC | (pointwise.BITWISE if result.dtype == torch.bool else {})).get(packet):
        dtype = torch.bool
    else:
        raise NotCompilable("the compiler has no rule for it")
    order = space.order(list(operands.values()), result.shape)
    for name, value in operands.items():
        named[name] = order.node(value if name in _MASKS else space.cast(value, dtype))
    extra = {k: v for k, v in (("result", result.dtype), ("space", space)) if k in _parameters(rule)}
    x = rule(**_known(rule, op.func, named), **extra)
    if packet in pointwise.LOGIC and result.dtype.is_floating_point:  # in place, which autograd overlooks
        x = ir.apply("straight_through", x.to(result.dtype), order.node(operands["input"]))
    return order.wrap(x if isinstance(x, Node) else ir.const(x, order.width, dtype))


def _sample(value: Any) -> Any:
    if isinstance(value, Value):
        return torch.empty([1] * bool(value.shape), dtype=value.dtype, device="cpu")
    return value


def _draw(space: Space, op: Op, named: dict[str, Any], noise: Callable) -> list[IndexMap]:
    assert isinstance(op.func, OpOverload)
    distribution, result = DISTRIBUTIONS[op.func.overloadpacket], op.results[0]
    named = _known(distribution.parameters, op.func, named)
    if named.get("train") is False:
        raise NotCompilable("the argument `train`")
    kind = distribution.kind(named)
    if op.func.overloadpacket is aten.multinomial:
        return [multinomial(space, named, partial(noise, kind))]
    operands = {name: value for name, value in named.items() if isinstance(value, Value)}
    order: RowOrder = space.order(list(operands.values()), result.shape)
    wide = torch.promote_types(result.dtype, torch.float32)
    x = noise(kind, order, wide if distribution.wide else result.dtype).to(wide)
    named |= {name: order.node(space.cast(value, wide)) for name, value in operands.items()}
    known = {name: x.attr for name, x in named.items() if isinstance(x, Node) and x.op == "const"}
    if isinstance(valid := distribution.valid(named | known), Node):
        space.require(valid)
    return [order.wrap(y) for y in each(Node, distribution.sample(x, named))]
