"""The contenders that run inside PyTorch: cellfuse, the vendor's kernels and Python loops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ..cells.base import as_cell
from ..drivers import dynamic_rnn
from ..freezing import freeze
from ..frontend.plain_loop import choose_state
from .precision import is_native
from .workload import Contender, Role, Workload


class _Twins(NamedTuple):
    layer: Any
    cell: Any


_VENDORS = {"lstm": _Twins(nn.LSTM, nn.LSTMCell), "gru": _Twins(nn.GRU, nn.GRUCell)}


def ours(work: Workload) -> Iterator[Contender]:
    """The first is the one that ratios refer to."""

    def call(cell: Any, operands: torch.dtype | None) -> Callable[[], Any]:
        run = partial(dynamic_rnn, cell, sequence_length=work.lengths, time_major=True)
        return _differentiated(work, cell, lambda x: run(x)[0], work.x, operands)

    cell = freeze(work.cell) if work.case.inference else work.cell
    yield Contender("cellfuse", "ours", call(cell, work.narrow))
    if work.case.inference:
        yield Contender("cellfuse unfrozen", "ours", call(work.cell, work.narrow))
    if work.narrow and work.device.type == "cpu":
        yield Contender("cellfuse float32", "ours", call(cell, None))


def vendor(work: Workload) -> Iterator[Contender]:
    """oneDNN's or cuDNN's layer. Narrow types get whole narrow weights, which spares it autocast's copies."""
    twins, units = _twins(work), work.case.shape.units
    layer = twins.layer if twins else nn.LSTM
    role: Role = "peer" if twins else "yardstick"
    dtypes = [work.narrow or torch.float32]
    if work.narrow is torch.bfloat16 and work.device.type == "cuda":
        dtypes.append(torch.float16)  # cuDNN's fastest kernels, and what autocast may choose for it anyway
    for dtype in dtypes:
        dtype = dtype if is_native(dtype, work.device) else torch.float32
        module = work.placed(layer(units, units, dtype=dtype))
        call = _differentiated(work, module, partial(_packed, module, work.lengths), work.x.to(dtype), None)
        form = str(dtype).removeprefix("torch.") if work.narrow else ""
        yield Contender(f"nn.{layer.__name__}", role, call, form)


def loop(work: Workload) -> Iterator[Contender]:
    """A step at a time, with PyTorch's own one-step cell where it has one."""
    units, twins = work.case.shape.units, _twins(work)
    cell = work.placed(as_cell(twins.cell(units, units))) if twins else work.cell
    yield _loop(work, cell, cell)


def graphs(work: Workload) -> Iterator[Contender]:
    """The loop over a `torch.compile`d step, with its backward pass, as one CUDA graph. And ours as one."""
    torch.compiler.reset()  # or after some shapes it would silently stop compiling
    # Inductor's pool of compilers would leave threads behind, beside which cellfuse captures no graph.
    step = torch.compile(work.cell, dynamic=False, options={"compile_threads": 1})
    contenders = {"compiled step in a graph": _loop(work, work.cell, step)}
    if work.lengths is None:  # lengths are copied from the host
        contenders["cellfuse in a graph"] = next(ours(work))
    for name, contender in contenders.items():
        yield contender._replace(name=name, call=_captured(contender.call, work.device))


def _captured(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Its inputs and results stay where they are, so a replay copies nothing."""
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        results = optree.tree_map(Tensor.detach, call())

    def replay(keeps_alive: Any = call) -> Any:
        graph.replay()
        return results

    return replay


def _loop(work: Workload, cell: Any, step: Callable) -> Contender:
    steps, batch, _ = work.case.shape
    live = None if work.lengths is None else (torch.arange(steps)[:, None] < work.lengths).to(work.device)

    def forward(x: Tensor) -> Any:
        state, outputs = cell.zero_state(batch), []
        for t, x_t in enumerate(x.unbind()):
            y, new = step(x_t, state)
            state = new if live is None else choose_state(live[t], new, state)
            outputs.append(y)
        y = optree.tree_map(lambda *ys: torch.stack(ys), *outputs)
        return y if live is None else optree.tree_map(lambda t: t * live[(..., *[None] * (t.dim() - 2))], y)

    operands = work.narrow if work.narrow and is_native(work.narrow, work.device) else None
    form = "float32" if operands != work.narrow else ""
    return Contender("PyTorch loop", "peer", _differentiated(work, cell, forward, work.x, operands), form)


def _twins(work: Workload) -> _Twins | None:
    """PyTorch's layer and one-step cell with the equations of this cell, if it has them."""
    return None if work.case.cell_args else _VENDORS.get(work.case.cell)  # type: ignore[arg-type]


def _packed(layer: nn.RNNBase, lengths: Tensor | None, x: Tensor) -> Tensor:
    if lengths is None:
        return layer(x)[0]
    outputs = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0]
    return pad_packed_sequence(outputs, total_length=len(x))[0]


def _differentiated(
    work: Workload,
    module: nn.Module,
    forward: Callable[[Tensor], Any],
    x: Tensor,
    operands: torch.dtype | None,
) -> Callable[[], Any]:
    if operands:
        forward = torch.autocast(work.device.type, operands)(forward)
    if work.case.inference:
        return torch.no_grad()(lambda: (forward(x),))
    x = x.detach().requires_grad_()
    sources = [x, *(p for p in module.parameters() if p.requires_grad)]

    def call() -> tuple[Tensor, ...]:
        outputs = [y for y in optree.tree_leaves(forward(x)) if y.requires_grad]
        cotangents = [work.cotangent(y.shape, y.dtype) for y in outputs]
        return *outputs, *torch.autograd.grad(outputs, sources, cotangents, allow_unused=True)

    return call
