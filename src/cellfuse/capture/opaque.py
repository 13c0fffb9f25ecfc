"""A Python function as two calls of one operator, forward and backward, into which no compiler looks."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd.graph import get_gradient_edge


class _Site(NamedTuple):
    """One call of the operator in one graph."""

    function: Callable[[list[Tensor], list[int]], Sequence[Tensor]]
    results: list[tuple[int, torch.dtype, torch.device]]  # the number of axes comes first


_sites: list[_Site] = []
_histories: dict[int, tuple[list[Tensor], list]] = {}  # autograd's sources and results' edges, by ticket
_tickets = count()
_AUTOGRAD = DispatchKeySet(DispatchKey.AutogradFunctionality).add(DispatchKey.ADInplaceOrView)


def opaque(
    function: Callable, operands: Sequence[Any], forms: Sequence[Tensor], sources: list[set[int]]
) -> Sequence[Tensor]:
    """`function(*operands)` for a tracer. Operands are tensors and numbers, and results are like `forms`.

    `sources` has, for each result, the places of the operands that its gradient reaches.
    """
    tensors = [t for t in operands if isinstance(t, Tensor)]
    integers = [n for n in operands if isinstance(n, torch.SymInt)]
    slots = [
        Tensor if isinstance(t, Tensor) else int if isinstance(t, torch.SymInt) else _constant(t)
        for t in operands
    ]
    kind = forms[0].device.type
    autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    def call(tensors: list[Tensor], integers: list[int]) -> Sequence[Tensor]:
        given = {Tensor: iter(tensors), int: iter(integers)}
        with autocast():
            return function(*[next(given[slot]) if isinstance(slot, type) else slot for slot in slots])

    if torch.is_grad_enabled() and any(needs := [t.requires_grad for t in tensors]):
        feeds = [[i in part for part in sources] for i, slot in enumerate(slots) if slot is Tensor]
        return _Differentiable.apply(partial(_forward, call, needs), integers, forms, feeds, *tensors)
    return _call(torch.no_grad()(call), tensors, integers, forms)


def edges_of(node: Any, output: int) -> Sequence[tuple[Any, int]]:
    """Where the gradient of one output of a node in autograd's graph goes."""
    if not isinstance(node, _Differentiable._backward_cls):
        return node.next_functions
    return [edge for edge, fed in zip(node.next_functions, node.feeds, strict=True) if fed[output]]


def _constant(number: Any) -> Any:
    """The compiled graph gets a guard on its value."""
    return {torch.SymFloat: float, torch.SymBool: bool}.get(type(number), lambda n: n)(number)


def _call(function: Callable, tensors: Sequence[Tensor], integers: list, forms: Sequence[Tensor]) -> Any:
    _sites.append(_Site(function, [(t.dim(), t.dtype, t.device) for t in forms]))
    sizes = [size for t in forms for size in t.shape]
    return _operator(len(_sites) - 1, list(tensors), integers, sizes, device=forms[-1].device)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Callable, integers: list, forms: Sequence, feeds: list, *tensors: Tensor
    ) -> Any:
        ticket, *results = _call(function, tensors, integers, [torch.empty((), dtype=torch.int64), *forms])
        ctx.save_for_backward(ticket)
        fed = [any(column) for column in zip(*compress(feeds, ctx.needs_input_grad[4:]), strict=True)]
        ctx.mark_non_differentiable(*(t for t, needed in zip(results, fed, strict=True) if not needed))
        ctx.set_materialize_grads(False)
        ctx.tensors, ctx.feeds = tensors, feeds
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        """What feeds only unused results gets None, not zeros, so that an optimiser skips it."""
        used, needs = [grad is not None for grad in grads], ctx.needs_input_grad[4:]
        wanted = [needed and any(compress(fed, used)) for needed, fed in zip(needs, ctx.feeds, strict=True)]
        backward = partial(_backward, used, list(compress(wanted, needs)))
        given, forms = [*ctx.saved_tensors, *compress(grads, used)], list(compress(ctx.tensors, wanted))
        found = iter(_call(backward, given, [], forms) if forms else ())
        return (None,) * 4 + tuple(next(found) if wants else None for wants in wanted)


def _forward(call: Callable, needs: list[bool], tensors: list[Tensor], integers: list[int]) -> list[Tensor]:
    """A ticket, then the results. Autograd's history lasts as long as the ticket.

    It shares only parameters with the graph, since a compiler reuses memory that it takes to be dead.
    """
    tensors = [t.detach() if isinstance(t, nn.Parameter) else t.detach().clone() for t in tensors]
    tensors = [t.requires_grad_(needed) for t, needed in zip(tensors, needs, strict=True)]
    with torch.enable_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(True):  # as outside a Function
        results = call(tensors, integers)
    edges = [get_gradient_edge(t) if t.requires_grad else None for t in results]
    results, number = [t.detach() for t in results], next(_tickets)
    _histories[number], ticket = (list(compress(tensors, needs)), edges), torch.tensor(number, device="cpu")
    weakref.finalize(ticket.untyped_storage(), _histories.pop, number)
    return [
        ticket,
        *(t.clone(memory_format=torch.contiguous_format) if _is_shared(t) else t for t in results),
    ]


def _is_shared(t: Tensor) -> bool:
    storage = t.untyped_storage()  # which counts too
    return torch._C._storage_Use_Count(storage._cdata) > 2


def _backward(given: list[bool], wanted: list[bool], tensors: list[Tensor], _: list[int]) -> Sequence[Tensor]:
    sources, edges = _histories[int(tensors[0])]
    sources, edges = list(compress(sources, wanted)), list(compress(edges, given))
    if not any(edges):
        return [torch.zeros_like(t) for t in sources]
    ends, grads = list(compress(edges, edges)), list(compress(tensors[1:], edges))
    return torch.autograd.grad(ends, sources, grads, retain_graph=True, materialize_grads=True)


@torch.library.custom_op(
    "cellfuse::call", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)
)
def _operator(
    site: int, tensors: list[Tensor], integers: list[int], sizes: list[int], *, device: torch.device
) -> list[Tensor]:
    """Each result is contiguous and has memory of its own. Checkpointing saves the generator of `device`."""
    function, forms = _sites[site]
    included, excluded = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    if not torch.is_inference_mode_enabled():  # an operator's kernel runs below autograd
        excluded = excluded - _AUTOGRAD
    with torch._C._ForceDispatchKeyGuard(included, excluded):
        found = function(tensors, integers)
    taken, results = {t.untyped_storage().data_ptr() for t in tensors}, []
    for t, (_, dtype, _) in zip(found, forms, strict=True):
        if t.data_ptr() in taken or t.storage_offset() or t.dtype != dtype or not t.is_contiguous():
            t = t.to(dtype, memory_format=torch.contiguous_format, copy=True)
        taken.add(t.data_ptr())
        results.append(t)
    return results


@_operator.register_fake
def _(
    site: int, tensors: list[Tensor], integers: list[int], sizes: list[int], *, device: torch.device
) -> list[Tensor]:
    rest = iter(sizes)
    return [
        torch.empty(list(islice(rest, axes)), dtype=dtype, device=place)
        for axes, dtype, place in _sites[site].results
    ]
