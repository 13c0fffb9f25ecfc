"""Short calls that recur are replayed as CUDA graphs, which must never show."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import optree
import pytest
import torch
from runtime.cuda.cases import build
from user_cells import ALL

import cellfuse as cf
from cellfuse.runtime.cuda import graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(cell, x, backend="compiled"):
    outputs, _ = cf.dynamic_rnn(cell, x, backend=backend)
    return outputs, *torch.autograd.grad(outputs.square().sum(), list(cell.parameters()))


@pytest.mark.parametrize("name", ALL)
def test_replays_follow_new_inputs_and_weights(name, replays):
    """Against the same kernels launched one by one, which test_on_gpu.py holds against the plain loop."""
    cell, x, _, state, _ = build(name, "cuda", torch.float32)

    def results(x):
        torch.manual_seed(1)
        leaves = optree.tree_leaves(cf.dynamic_rnn(cell, x, None, state, backend="compiled"))
        loss = sum(t.square().sum() for t in leaves if t.requires_grad)
        sources = [x, *(p for p in cell.parameters() if p.requires_grad)]
        return leaves, torch.autograd.grad(loss, sources, allow_unused=True)

    for new in torch.randn(4, *x.shape, device=x.device):
        for parameter in cell.parameters():
            parameter.data.mul_(0.9)
        got = results(new.requires_grad_())
        with mock.patch.object(graphs, "replayed", lambda name, function, given, device: function(given)):
            torch.testing.assert_close(got, results(new))
    assert replays


@pytest.mark.parametrize("units", [30, 300])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_replays_give_the_same_bits(units, precision, replays):
    cell, x = cf.LayerNormBasicLSTMCell(9, units).cuda(), torch.randn(5, 11, 9, device="cuda")
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == torch.bfloat16):
        first, *later = [run(cell, x) for _ in range(4)]
    assert len(replays) == 4
    for result in later:
        torch.testing.assert_close(result, first, rtol=0, atol=0)


def test_many_forward_calls_before_one_backward(replays):
    cell, chunks = cf.SLSTMCell(6, 12).cuda(), torch.randn(6, 3, 4, 6, device="cuda")

    def gradients(backend):
        state, loss = None, 0
        for chunk in chunks:
            outputs, state = cf.dynamic_rnn(cell, chunk, initial_state=state, backend=backend)
            loss = loss + outputs.square().sum()
        return torch.autograd.grad(loss, list(cell.parameters()))

    torch.testing.assert_close(gradients("compiled"), gradients("reference"), rtol=1e-4, atol=1e-4)
    assert replays


def test_a_graph_made_in_inference_mode_from_odd_addresses_serves_later_calls(replays):
    cell, x = cf.IndRNNCell(4, 8).cuda(), torch.randn(2, 7, 4, device="cuda")
    state = torch.randn(17, device="cuda")[1:].view(2, 8)
    frozen = cf.freeze(cell)
    with torch.inference_mode():
        for _ in range(3):
            cf.dynamic_rnn(frozen, x, initial_state=state)
    del frozen
    other = cf.IndRNNCell(4, 8).cuda()
    with torch.no_grad():
        got, want = (
            cf.dynamic_rnn(other, x, None, state, backend=name) for name in ("compiled", "reference")
        )
    torch.testing.assert_close(got, want)
    assert len(replays) == 2


def test_many_shapes_hold_few_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 3)
    cell = cf.GRUCell(5, 13).cuda()
    for steps in [*range(1, 6)] * 5:
        x = torch.randn(2, steps, 5, device="cuda")
        torch.testing.assert_close(run(cell, x), run(cell, x, "reference"), rtol=1e-4, atol=1e-4)
        torch.cuda.empty_cache()
    assert len(graphs._replays) == 3


def test_other_threads_never_capture(replays):
    cell, x, results = cf.GRUCell(5, 14).cuda(), torch.randn(2, 3, 5, device="cuda"), []
    worker = threading.Thread(target=lambda: results.extend(run(cell, x) for _ in range(4)))
    worker.start()
    worker.join()
    assert (len(results), replays) == (4, [])


def test_a_capture_draws_no_random_numbers():
    cell, x = cf.GRUCell(5, 15).cuda(), torch.randn(2, 3, 5, device="cuda")
    before = torch.cuda.get_rng_state()
    for _ in range(4):
        run(cell, x)
    assert torch.equal(before, torch.cuda.get_rng_state())


def test_another_thread_draws_and_waits_undisturbed():
    stop, draws = threading.Event(), []

    def draw():
        while not stop.is_set():
            draws.append(torch.rand(1, device="cuda"))
            torch.cuda.synchronize()

    cell = cf.GRUCell(5, 16).cuda()
    inputs = [torch.randn(2, steps, 5, device="cuda") for steps in range(2, 12)]
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(draw)
        try:
            for x in inputs * 4:
                run(cell, x)
        finally:
            stop.set()
        drawing.result()
    torch.manual_seed(1)
    assert torch.equal(torch.cat(draws), torch.cat([torch.rand(1, device="cuda") for _ in draws]))


@pytest.mark.parametrize("name", ["gru", "indexed"])
def test_a_users_own_graph_takes_in_a_call(name):
    cell, x, *_ = build(name, "cuda", torch.float32)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for backend in ("reference", "auto", "auto"):
            run(cell, x, backend)
    with torch.cuda.graph(graph, stream=stream):
        got = run(cell, x, "auto")
    x.normal_()
    graph.replay()
    torch.testing.assert_close(got, run(cell, x, "reference"), rtol=1e-4, atol=1e-4)
