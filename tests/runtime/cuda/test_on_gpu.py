import copy

import pytest
import torch
from plain_loop import plain_loop
from runtime.cuda import linear_cases
from runtime.cuda.cases import SIZED, build
from user_cells import ALL, random_state

import cellfuse as cf
from cellfuse.bench import Case, torch_peers
from cellfuse.bench.precision import float32_products
from cellfuse.bench.workload import Workload
from cellfuse.ops import matmul

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def thread_groups_only(monkeypatch):
    monkeypatch.setattr("cellfuse.runtime.cuda.register_resident.RegisterResident.suits", lambda *args: False)


@pytest.mark.parametrize("name", [*ALL, *SIZED])
def test_cell_matches_the_plain_loop_in_a_thread_group(name, thread_groups_only):
    cell, x, lengths, state, options = build(f"{name}+", "cuda", torch.float32)
    cf.check(cell, x, lengths, state, **options)


@pytest.mark.parametrize("name", [*ALL, *SIZED])
def test_cell_matches_the_plain_loop(name):
    for variant in (name, f"{name}+"):
        cell, x, lengths, state, options = build(variant, "cuda", torch.float32)
        cf.check(cell, x, lengths, state, **options)


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "batch", "units"),
    [
        ("BasicLSTMCell", 20, 650),
        ("BasicLSTMCell", 37, 1500),
        ("BasicRNNCell", 150, 4200),
        ("LayerNormBasicLSTMCell", 16, 768),
        ("LayerNormBasicLSTMCell", 700, 64),
        ("GRUCell", 3, 301),
        ("SLSTMCell", 50, 256),
        ("MogrifierLSTMCell", 9, 200),
        ("LayerNormBasicLSTMCell", 200, 100),
        ("SLSTMCell", 7, 128),
        ("GRUCell", 140, 61),
        ("IndRNNCell", 300, 1000),
    ],
)
def test_larger_cells_match_the_plain_loop(kind, batch, units, precision):
    cell, x = getattr(cf, kind)(units, units).cuda(), torch.randn(batch, 12, units, device="cuda")
    with (
        float32_products(precision, x.device),
        torch.autocast("cuda", torch.bfloat16, precision == "bfloat16"),
    ):
        cf.check(cell, x, None, random_state(cell, batch))
        cf.check(cell, x, torch.randint(13, (batch,)), reverse=True)


@pytest.mark.parametrize("units", [20, 300])
def test_float64(units):
    cell = cf.LayerNormBasicLSTMCell(7, units).to("cuda", torch.float64)
    assert max(cf.check(cell, torch.randn(5, 6, 7, device="cuda", dtype=torch.float64)).values()) < 1e-11


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_cell_keeps_its_dtype(dtype):
    cell, x = cf.BasicLSTMCell(8, 100).to("cuda", dtype), torch.randn(4, 9, 8, device="cuda", dtype=dtype)
    outputs, state = cf.dynamic_rnn(cell, x, backend="compiled")
    want, _ = cf.dynamic_rnn(copy.deepcopy(cell).float(), x.float(), backend="reference")
    assert outputs.dtype == state.c.dtype == dtype
    assert (outputs - want).abs().max() < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("units", [100, 512])
def test_long_runs_repeat_bit_for_bit_on_two_streams(units):
    """A missing barrier shows as results that vary, and a thread group not wholly on the chip hangs."""
    cell, x = cf.LayerNormBasicLSTMCell(16, units).cuda(), torch.randn(24, 1500, 16, device="cuda")
    streams, results = [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for stream in streams * 3:
        with torch.cuda.stream(stream):
            outputs, _ = cf.dynamic_rnn(cell, x, backend="compiled")
            results.append((outputs.detach(), *torch.autograd.grad(outputs[:, 30].sum(), cell.kernel)))
    torch.cuda.synchronize()
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_drop_in(name):
    theirs = getattr(torch.nn, name)(9, 40, 2, bidirectional=True).double()
    ours = getattr(cf.nn, name)(9, 40, 2, bidirectional=True).cuda()
    ours.backend = "compiled"
    ours.load_state_dict(theirs.state_dict())
    x = torch.nn.utils.rnn.pack_padded_sequence(torch.randn(7, 3, 9), [3, 7, 1], enforce_sorted=False)
    got, want = ours(x.cuda())[0].data, theirs(x.double())[0].data
    torch.testing.assert_close(got.cpu(), want.float())


def test_weights_stream_when_shared_memory_runs_out(monkeypatch, thread_groups_only):
    from cellfuse.codegen.triton import geometry

    monkeypatch.setattr(geometry, "_SHARE_FOR_WEIGHTS", 2.0)
    cf.check(cf.BasicRNNCell(4, 199).cuda(), torch.randn(3, 5, 4, device="cuda"))


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["LayerNormBasicLSTMCell", "GRUCell", "CudnnCompatibleGRUCell"])
def test_crowded_batches_replay_a_graph_on_new_inputs(kind, precision, replays):
    cell = getattr(cf, kind)(8, 1000).cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == torch.bfloat16):
        for _ in range(6):
            cf.check(cell, torch.randn(700, 5, 8, device="cuda"), reverse=True)
    assert replays


def test_frozen_cell_streams():
    cell, x = (
        cf.MultiRNNCell([cf.GRUCell(8, 200), cf.BasicLSTMCell(200, 50)]).cuda(),
        torch.randn(3, 5, 8).cuda(),
    )
    frozen, state, outputs = cf.freeze(cell), None, []
    for step in x.split(1, 1):
        output, state = cf.dynamic_rnn(frozen, step, initial_state=state, backend="compiled")
        outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs, 1), cf.dynamic_rnn(cell, x, backend="reference")[0])


@pytest.mark.parametrize("operands", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "columns"), [(50, 21), (5001, 3003)])
def test_matmuls_round_operands_alone(operands, rows, columns):
    a, b, out = (
        torch.randn(shape, device="cuda").T for shape in ((37, rows), (columns, 37), (columns, rows))
    )
    wide = [t.to(operands or t.dtype).double() for t in (a, b)]
    torch.testing.assert_close(matmul(a, b, out=out, operands=operands), (wide[0] @ wide[1]).float())
    torch.testing.assert_close(matmul(a, b, out, out=out, operands=operands), 2 * (wide[0] @ wide[1]).float())


@pytest.fixture
def parallel_launches(monkeypatch):
    from cellfuse.runtime.cuda.parallel import ParallelKernel

    seen, launch = [], ParallelKernel.launch
    monkeypatch.setattr(ParallelKernel, "launch", lambda *args: seen.append(launch(*args)))
    return seen


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("Gated", [100]), ("Gated", [5000]), ("StateSpace", [40]), ("StateSpace", [3000]), ("Advantages", [])],
)
def test_linear_recurrences_run_parallel_over_time(kind, sizes, parallel_launches):
    cell, x = getattr(linear_cases, kind)(*sizes).cuda(), torch.randn(2, 1100, 2, device="cuda")
    cf.check(cell, x, None, random_state(cell, 2), reset=torch.rand(2, 1100, device="cuda") < 0.01)
    cf.check(cell, x.transpose(0, 1), [1100, 517], reverse=True, time_major=True)
    assert parallel_launches


@pytest.mark.parametrize("place", [0, 30, 62])
def test_extreme_gates_give_the_loops_results(place, parallel_launches):
    parts = zip(*linear_cases.EXTREMES.values(), strict=True)
    gates, terms, first = (torch.tensor(part, device="cuda") for part in parts)
    x = torch.tensor([1.0, 0.0], device="cuda").repeat(len(gates), 1024, 1)
    x[:, place : place + 9] = torch.stack([gates, terms], -1)
    arguments = linear_cases.Affine(), x, None, first[:, None]
    torch.testing.assert_close(cf.dynamic_rnn(*arguments), plain_loop(*arguments), equal_nan=True)
    assert parallel_launches


def test_a_million_steps_count_exactly(parallel_launches):
    counts = cf.dynamic_rnn(linear_cases.Affine(), torch.ones(1, 10**6, 2, device="cuda"))[0]
    assert torch.equal(counts.flatten(), torch.arange(1.0, 10**6 + 1, device="cuda"))
    assert len(parallel_launches) > 1  # the chunks' own loop is long too


def test_the_benchmarks_graphs_do_the_loops_work():
    work = Workload(Case("spiking", (5, 3, 16), device="cuda"))
    want = next(torch_peers.loop(work)).call()
    for contender in torch_peers.graphs(work):
        torch.testing.assert_close(contender.call(), want, rtol=1e-4, atol=1e-4)
