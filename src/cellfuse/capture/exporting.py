"""A loop as PyTorch's `scan` operator, which its exporters keep whole and so leave the time axis free."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, fx, nn
from torch._decomp.decompositions import gru_impl, lstm_impl
from torch._dynamo.exc import TorchDynamoException
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.utils import _maybe_compile_and_run_fn
from torch.export._patches import _register_rnn_while_loop_decomposition
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from . import rows
from .graphs import LoopGraph
from .probing import Mutates, storages
from .tracing import Step, traced_loop

_HALF = 1 << 32
_UNROLLED = (
    "The loop is unrolled, so the export is for this number of steps only. To stay a loop, a step must have "
    "no side effects and no branches on tensors.\n"
)


def exported(
    plain: Callable, step: Step, inputs: Any, state: Any, time: int, reverse: bool, stops: bool = False
) -> tuple[Any, Any]:
    """What `plain(step, inputs, state)` returns: `(outputs, state)`, with time on the axis `time`.

    If the loop `stops`, the step's last output says when.
    """

    def loop() -> tuple[Any, Any]:
        return traced_loop(partial(_route, plain, reverse, stops), step, inputs, state, time)

    if torch.compiler.is_dynamo_compiling():  # strict export, which cannot recover from a refusal
        return loop()
    model = getattr(getattr(get_proxy_mode(), "tracer", None), "scope_root", None)
    for part in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(part, nn.RNNBase):  # or it would note the tracer's weights during a step
            part._update_flat_weights()
    # Sizes that merely happen to be equal would share a symbol, whose guard would fix a free one.
    apart = shapes_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    try:
        with (
            torch._dynamo.config.patch(
                assume_static_by_default=True, specialize_float=True, replay_side_effects=True
            ),
            apart,
            _layers_unrolled(),
        ):
            return _maybe_compile_and_run_fn(loop)
    except (TorchDynamoException, Mutates) as error:
        warnings.warn(_UNROLLED + "\n".join(str(error).strip().splitlines()[:4]), stacklevel=4)
    return plain(step, inputs, state)


@contextmanager
def _layers_unrolled() -> Iterator[None]:
    """The ONNX exporter makes a `while_loop` of `torch.nn`'s layers, which cannot be traced within a step."""
    with ExitStack() as stack:
        if torch.onnx.is_in_onnx_export():
            stack.enter_context(_register_rnn_while_loop_decomposition(torch.ops.aten.gru.input, gru_impl))
            stack.enter_context(_register_rnn_while_loop_decomposition(torch.ops.aten.lstm.input, lstm_impl))
        yield


def _route(
    plain: Callable, reverse: bool, stops: bool, graph: LoopGraph, operands: Sequence, forms: Any
) -> Sequence[Tensor]:
    if forms is None:
        captured, inputs, state, _ = graph.split(operands)
        return graph.results(*plain(graph.cell(captured), inputs, state))
    trains = torch.is_grad_enabled() and not torch.onnx.is_in_onnx_export()
    # This keeps the operator's autograd, which gives zeros for None, out of it, also when it is traced again.
    constant = graph.unreached(operands) if trains else range(len(operands))
    operands = [t.detach() if i in constant and isinstance(t, Tensor) else t for i, t in enumerate(operands)]
    captured, inputs, state, _ = graph.split(operands)
    xs = [x.movedim(graph.time, 0).flip(0) if reverse else x.movedim(graph.time, 0) for x in inputs]
    steps = [partial(_step, module, stops) for module in graph.steps]
    start = rows.Ending.at_start(state, xs) if stops else state
    ys, end = _peeled(steps, xs, start, captured, trains)
    ys = [(y.flip(0) if reverse else y).movedim(0, min(graph.time, y.dim() - 1)) for y in ys]
    found = graph.results(ys, end.carry if stops else end)
    return [t if t.dtype == form.dtype else t.to(form.dtype) for t, form in zip(found, forms, strict=True)]


def _step(
    module: fx.GraphModule, stops: bool, captured: Sequence, x: Sequence, state: Any
) -> tuple[Any, Any]:
    def step(x: Sequence, state: Any) -> tuple[Any, Any]:
        return module.forward(*x, *state, *captured)

    return rows.standing_still(step, x, state) if stops else step(x, state)


def _peeled(steps: Sequence[Callable], xs: list[Tensor], state: Any, captured: Sequence, trains: bool) -> Any:
    """All of `steps` but the last come before the operator.

    That still takes a step for each input, since a free number of steps might leave it none. In the place of
    those that are done, it tries the next one and drops the results.
    """
    *first, last = steps
    if not first:
        return _scan(last, xs, state, captured, trains)
    count, outputs = xs[0].shape[0], []
    times = torch.arange(count, device=xs[0].device)
    final = times.max()
    for t, step in enumerate(first):
        x = [x.index_select(0, final.clamp(max=t)[None])[0] for x in xs]
        ys, state = (
            _only_if(step, trains, captured, (*x, final >= t), state) if t else step(captured, x, state)
        )
        outputs.append(ys)
    xs = [x.index_select(0, times.clamp(min=len(first)).minimum(final)) for x in xs]
    ys, state = _scan(partial(_only_if, last, trains), [*xs, times >= len(first)], state, captured, trains)
    for t, early in enumerate(outputs):
        ys = [rows.choose(times == t, a.expand_as(b), b) for a, b in zip(early, ys, strict=True)]
    return ys, state


def _only_if(step: Callable, trains: bool, captured: Sequence, x: Sequence, state: Any) -> tuple[Any, Any]:
    """The last input says whether the step counts. If it does not, its NaN must reach no gradient."""

    def gated(t: Any) -> Any:
        return t.where(x[-1], t.detach()) if trains and isinstance(t, Tensor) and t.is_floating_point() else t

    ys, new = step(list(map(gated, captured)), list(map(gated, x[:-1])), optree.tree_map(gated, state))
    return ys, rows.either(x[-1], new, state)


def _scan(step: Callable, xs: list[Tensor], state: Any, captured: Sequence, trains: bool) -> tuple[list, Any]:
    encode, decode = (_as_floats, _from_floats) if trains else (lambda t: t, lambda t, _: t)
    xs, (start, layout) = list(map(_own, xs)), optree.tree_flatten(state)
    carried = [_own(encode(t)) for t in start] or [xs[0].new_zeros(1, dtype=torch.float32)]  # it needs one
    tensors = {id(t): t for t in captured if isinstance(t, Tensor)}
    if trains and torch.__version__ < "2.13":  # no gradient would pass a state that starts without one
        zero = sum(
            t.unsqueeze(0)[:0].sum() for t in (*carried, *xs, *tensors.values()) if t.is_floating_point()
        )
        carried = [(t + zero).to(t.dtype) for t in carried]
    shapes = [n for t in (*xs, *carried, *tensors.values()) for n in t.shape]
    # The operator's autograd fails if it has to save a free size that is not among its operands.
    sizes = {str(n): n for n in (*shapes, *captured) if isinstance(n, torch.SymInt)}
    dtypes: list[torch.dtype] = []  # of the outputs

    def decoded(parts: Sequence[Tensor]) -> Any:
        return layout.unflatten(map(decode, parts, [t.dtype for t in start]))

    def body(*given: Any) -> list[Tensor]:
        old, x = given[: len(carried)], given[len(carried) : len(carried) + len(xs)]
        inner = dict(zip([*tensors, *sizes], given[len(old) + len(x) :], strict=True))
        own = [inner.get(str(t) if isinstance(t, torch.SymInt) else id(t), t) for t in captured]
        ys, new = step(own, x, decoded(old))
        dtypes[:] = [y.dtype for y in ys]
        ends = [encode(a.to(b.dtype)) for a, b in zip(optree.tree_leaves(new), start, strict=True)] or old
        return [_own(t) for t in (*ends, *map(encode, ys))]

    results = scan_op(body, carried, xs, (*_apart(list(tensors.values())), *sizes.values()))
    return list(map(decode, results[len(carried) :], dtypes)), decoded(results)


def _as_floats(t: Tensor) -> Tensor:
    """The operator's autograd fails on results that are integers. Their halves are exact in float64."""
    if t.is_floating_point() or t.is_complex():
        return t
    return torch.stack([t.long() // _HALF, t.long() % _HALF], -1).double()


def _from_floats(t: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return t
    return (t.select(-1, 0).long() * _HALF + t.select(-1, 1).long()).to(dtype)


def _own(t: Tensor) -> Tensor:
    """The operator takes no two tensors that share memory, and wants each step's strides to be the same."""
    return t.clone(memory_format=torch.contiguous_format)


def _apart(tensors: list[Tensor]) -> list[Tensor]:
    return [
        _own(t) if t._is_view() or storages(t) & storages(tensors[:i]) else t for i, t in enumerate(tensors)
    ]
