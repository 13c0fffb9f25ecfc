"""The cache of CUDA graphs, on a mock of `torch.cuda`."""

import gc
import multiprocessing
import threading
from collections import Counter, OrderedDict
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from cellfuse.runtime.cuda import graphs

GPU = torch.device("cuda", 0)


class Cuda:
    """A capture records what is given to `launch`, and a replay runs it."""

    def __init__(self):
        self.current, self.capturing, self.captured = SimpleNamespace(cuda_stream=0), None, []
        cuda = self

        class Graph:
            def capture_begin(self, pool, capture_error_mode):
                self.memory, self.stream, self.work = pool or object(), cuda.current, []
                cuda.capturing = self

            def capture_end(self):
                cuda.captured.append(self)
                cuda.capturing = None

            def pool(self):
                return self.memory

            def replay(self):
                for kernel in self.work:
                    kernel()

        self.CUDAGraph = Graph

    def launch(self, kernel):
        self.capturing.work.append(kernel) if self.capturing else kernel()

    def current_stream(self, device):
        return self.current

    def Stream(self, device, priority):
        return SimpleNamespace(cuda_stream=1)

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(torch, "cuda", Cuda())
    monkeypatch.setattr(graphs, "_calls", Counter())
    monkeypatch.setattr(graphs, "_replays", OrderedDict())
    monkeypatch.setattr(graphs, "_family", cache(graphs._family.__wrapped__))
    # Those of the test runner, and of earlier tests, do not count.
    frames, earlier = graphs.sys._current_frames, set(graphs.sys._current_frames()) - {threading.get_ident()}
    present = SimpleNamespace(_current_frames=lambda: {i: f for i, f in frames().items() if i not in earlier})
    monkeypatch.setattr(graphs, "sys", present)
    return torch.cuda


def double_in_place(t, device=GPU):
    graphs.replayed(t.data_ptr(), lambda _: torch.cuda.launch(lambda: t.mul_(2)) or (), (), device)


def doubled(t):
    """A whole call, with work in place inside it."""

    def function(given):
        out = torch.empty_like(given[0])
        torch.cuda.launch(lambda: out.copy_(given[0]))
        double_in_place(out)
        return [out]

    return graphs.replayed("doubled", function, [t], GPU)[0]


def test_work_in_place_runs_once_a_call(cuda):
    t = torch.ones(3)
    for call in range(1, 6):
        double_in_place(t)
        assert t.tolist() == [2**call] * 3 and len(cuda.captured) == (call > 1)


def test_a_captured_call_takes_in_the_work_inside_it(cuda):
    inputs = torch.randn(5, 3)
    torch.testing.assert_close(torch.stack([doubled(t) for t in inputs]), 2 * inputs)
    assert [len(graph.work) for graph in cuda.captured] == [2]


def test_both_kinds_share_one_limit(cuda, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 3)
    kept = []
    for t in map(torch.ones, range(1, 5)):
        for _ in range(2):
            double_in_place(t), kept.append((t, doubled(t)))
    assert (len(cuda.captured), len(graphs._replays)) == (8, 3)


def test_graphs_share_a_pool_exactly_when_they_share_a_capturing_stream(cuda):
    """Otherwise the end of one graph frees the cuBLAS workspace of another."""
    for t, index in zip(torch.ones(3, 2), (0, 1, 0), strict=True):
        for _ in range(2):
            double_in_place(t, torch.device("cuda", index))
    first, other, third = cuda.captured
    assert first.memory is third.memory is not other.memory
    assert first.stream is third.stream is not other.stream


def test_nothing_is_captured_beside_another_thread_but_graphs_are_replayed(cuda):
    known, new, stop = torch.ones(3), torch.ones(3), threading.Event()
    for _ in range(2):
        double_in_place(known)
    (graph,) = cuda.captured
    graph.work.append(lambda: known.add_(1))
    (other := threading.Thread(target=stop.wait)).start()
    try:
        for t in (known, new, new, new, new):
            double_in_place(t)
    finally:
        stop.set()
        other.join()
    assert (cuda.captured, known[0], new[0]) == ([graph], 9, 16)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_second_thread_captures_only_as_autograds_own(cuda, in_backward):
    t, x = torch.ones(3), torch.ones((), requires_grad=True)

    def twice(*_):
        double_in_place(t), double_in_place(t)

    x.register_hook(twice)
    (worker := threading.Thread(target=x.backward if in_backward else twice)).start()
    worker.join()
    assert (len(cuda.captured), t[0]) == (in_backward, 4)


def test_no_garbage_is_collected_during_a_capture(cuda):
    seen = []
    for _ in range(2):
        graphs.replayed("work", lambda _: seen.append(gc.isenabled()) or (), (), GPU)
    assert [*seen, gc.isenabled()] == [True, True, False, True]


def test_a_queues_thread_is_no_obstacle(cuda):
    t, queue = torch.ones(3), multiprocessing.Queue()
    queue.put(None), queue.get()
    double_in_place(t), double_in_place(t)
    queue.close(), queue.join_thread()
    assert len(cuda.captured) == 1
