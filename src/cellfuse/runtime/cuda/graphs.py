"""The cache of CUDA graphs, for work that recurs and whose kernels take longer to launch than to run."""

import gc
import sys
import threading
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from weakref import WeakSet

import torch
from torch import Tensor

from ..backend import Tensors

_MOST_BYTES = 64 << 20  # of a call's arguments and results; beyond that the GPU is the slower side
_MOST_HELD, _MOST_GRAPHS = 256 << 20, 64
# The threads of PyTorch's data loaders, which neither draw nor wait for a GPU.
_HARMLESS = {"multiprocessing.queues", "torch.utils.data._utils.pin_memory"}

_lock = threading.Lock()  # held through every capture and replay
_calls: Counter[tuple] = Counter()
_replays: OrderedDict[tuple, "_Replay"] = OrderedDict()  # the last used comes last


def _capture(run: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    stream, family = _family(device)
    elder = next(iter(family), None)
    with _no_collection(), torch.cuda.stream(stream), torch.inference_mode(False), torch.no_grad():
        graph.capture_begin(None if elder is None else elder.pool(), capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    family.add(graph)
    return graph


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold a graph, and to destroy one would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _is_alone() -> bool:
    """Whether no other thread could use the GPU during a capture.

    CUDA would refuse that thread's wait for the device, and PyTorch 2.11 its random draws. In a backward
    pass, the main thread waits for the one that autograd keeps for the device.
    """
    others = {ident for ident, frame in sys._current_frames().items() if _home(frame) not in _HARMLESS}
    others.discard(threading.get_ident())
    in_backward = torch._C._current_graph_task_id() >= 0 and torch._C._is_multithreading_enabled()
    return others <= ({threading.main_thread().ident} if in_backward else set())


def _home(frame: FrameType) -> str | None:
    """The module of the function that a thread was started with."""
    modules = [f.f_globals.get("__name__") for f, _ in traceback.walk_stack(frame)]
    return next((name for name in reversed(modules) if name != "threading"), None)


@cache
def _family(device: torch.device) -> tuple[torch.cuda.Stream, WeakSet]:
    """A stream to capture on, and its living graphs.

    They all use one cuBLAS workspace, which goes with the pool that it lies in, so they need one pool too.
    PyTorch deals out the same 32 streams of each priority in turn, and few programs ask for these.
    """
    return torch.cuda.Stream(device, priority=-1), WeakSet()


class _Replay:
    """Arguments are copied in and results out, so nothing outside depends on the graph's addresses."""

    def __init__(
        self, function: Callable[[Tensors], Tensors], tensors: Tensors, device: torch.device
    ) -> None:
        with torch.inference_mode(False), torch.no_grad():
            arguments = [None if t is None else torch.empty_like(t) for t in tensors]
        results: list[Tensor | None] = []
        self.graph = _capture(lambda: results.extend(function(arguments)), device)
        self.bytes = _bytes([*arguments, *results])
        self.arguments, self.results = _present(arguments), _present(results)
        self.gaps = [t is None for t in results]

    def __call__(self, tensors: Tensors) -> Tensors:
        if not tensors:
            self.graph.replay()
            return ()
        with torch.no_grad():
            torch._foreach_copy_(self.arguments, _present(tensors))
            self.graph.replay()
            copies = iter(torch._foreach_mul(self.results, 1))  # allocates and copies all in one launch
        return [None if gap else next(copies) for gap in self.gaps]


def replayed(
    name: Hashable, function: Callable[[Tensors], Tensors], tensors: Tensors, device: torch.device
) -> Tensors:
    """`function(tensors)`, whose launches must follow from `name` and the tensors' shapes alone.

    A function of no tensors works in place and returns none. Its name must hold the addresses that it uses.
    """
    if torch.cuda.current_stream(device).cuda_stream:  # only on one stream, the default, can no two overlap
        return function(tensors)
    key = (
        name,
        torch.backends.cuda.matmul.fp32_precision,
        *[None if t is None else t.shape for t in tensors],
    )
    with _lock:
        if replay := _replays.get(key):
            _replays.move_to_end(key)
            return replay(tensors)
        if len(_calls) > 4096:
            _calls.clear()
        count = _calls[key] = _calls[key] + 1
    results = function(tensors)
    # At the 2nd, 4th, 8th... call, so that shapes which keep pushing each other out cost little.
    worth_it = not tensors or (_bytes(results) and _bytes([*tensors, *results]) <= _MOST_BYTES)
    if count > 1 and count.bit_count() == 1 and worth_it and _is_alone():
        with _lock, suppress(torch.OutOfMemoryError):
            _replays[key] = _Replay(function, tensors, device)
            while len(_replays) > _MOST_GRAPHS or sum(r.bytes for r in _replays.values()) > _MOST_HELD:
                _replays.popitem(last=False)
    return results


def _present(tensors: Tensors) -> list[Tensor]:
    return [t for t in tensors if t is not None]


def _bytes(tensors: Tensors) -> int:
    return sum(t.nbytes for t in _present(tensors))
