"""Compiled cells among PyTorch's other features."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from plain_loop import assert_close, assert_compiles, plain_loop, with_gradients
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from user_cells import Formula, I, make

import cellfuse as cf

compiled = partial(cf.dynamic_rnn, backend="compiled")


@pytest.fixture
def cell():
    return make("lstm").double()


@pytest.fixture
def x():
    return torch.randn(3, 5, I, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("name", ["lstm", "torch_gru", "torch_lstm", "per_head_gates"])
def test_autocast_rounds_operands_only(name):
    cell, x = make(name), torch.randn(4, 6, I)
    exact = compiled(cell, x)[0]
    with torch.autocast("cpu", torch.bfloat16):
        got, want = compiled(cell, x), cf.dynamic_rnn(cell, x, backend="reference")
        cf.check(cell, x, [6, 0, 2, 3])
        assert compiled(cell, x.bfloat16())[0].dtype == torch.float32
    assert got[0].dtype == torch.float32 and not torch.equal(got[0], got[0].bfloat16().float())
    assert (got[0] - want[0]).abs().mean() < (got[0] - exact).abs().mean() / 10 < 1e-3


def test_bfloat16_cell_keeps_its_type():
    cell, x = make("lstm").bfloat16(), torch.randn(4, 6, I).bfloat16()
    assert_compiles(cell, x, tolerance=0.05)


@pytest.mark.parametrize("lengths", [None, [3, 0]])
def test_gradcheck_to_second_order(lengths):
    cell = nn.GRUCell(2, 2).double()
    arguments = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 2), (2, 2))]

    def run(x, h, weight):  # gradcheck changes the weight in place
        return compiled(cell, x, lengths, h, reverse=True)

    assert torch.autograd.gradcheck(run, [*arguments, cell.weight_hh])
    assert torch.autograd.gradgradcheck(run, [*arguments, cell.weight_hh])


@pytest.mark.parametrize("name", ["lstm", "statistics", "per_head_gates", "made_per_row", "shuffled"])
def test_gradient_penalty(name, x):
    cell, found = make(name).double(), []
    for run in (compiled, plain_loop):
        (slope,) = torch.autograd.grad(run(cell, x, [5, 2, 0])[0].square().sum(), x, create_graph=True)
        found.append(with_gradients(slope, [x, *cell.parameters()]))
    assert_close(*found)


@pytest.mark.filterwarnings("ignore:.*plain loop", "ignore::DeprecationWarning")
def test_torch_func_goes_through_the_plain_loop(cell, x):
    def results(run):
        def total(x):
            return run(cell, x)[0].sin().sum()

        batched = torch.func.vmap(total)(torch.stack([x, -x]))
        return batched, torch.func.grad(total)(x), torch.func.jvp(total, (x,), (x,))

    assert_close(results(cf.dynamic_rnn), results(plain_loop))
    with pytest.raises(cf.NotCompilable, match=r"torch\.func"):
        results(compiled)


def test_vectorised_jacobian(cell, x):
    def jacobian(run):
        return torch.autograd.functional.jacobian(lambda x: run(cell, x)[1].h, x, vectorize=True)

    assert_close(jacobian(compiled), jacobian(plain_loop))


def test_vmap_over_a_backward_pass(cell, x):
    def gradients(run):
        y = run(cell, x)[0]
        seeds = torch.stack([y.detach(), y.detach().cos()])
        return torch.vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True)[0])(seeds)

    assert_close(gradients(compiled), gradients(plain_loop))


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_make_fx_records_the_work_of_a_known_step(cell, x):
    compiled(cell, x)
    graph = make_fx(lambda x: cf.dynamic_rnn(cell, x)[0])(x)
    assert_close(graph(-x), plain_loop(cell, -x)[0])


@pytest.mark.parametrize("through", ["copy_", "numpy"])
@pytest.mark.parametrize("step", [None, lambda m, x, h: torch.tanh(m.rec(h) + x[:, :1])])
def test_input_buffer_may_be_refilled_as_in_the_loop(step, through):
    cell, chunks = Formula(step) if step else make("gru"), torch.randn(3, 2, 4, I)
    buffer = torch.zeros(2, 4, I) if through == "copy_" else torch.from_numpy(np.zeros((2, 4, I), "f"))

    def gradients(run, feed):
        state, total = None, 0
        for chunk in chunks:
            y, state = run(cell, feed(chunk), None, state)
            total = total + y.sum()
        return torch.autograd.grad(total, list(cell.parameters()), materialize_grads=True)

    def refill(chunk):
        buffer.copy_(chunk) if through == "copy_" else np.copyto(buffer.numpy(), chunk.numpy())
        return buffer

    assert_close(gradients(compiled, refill), gradients(plain_loop, lambda chunk: chunk), 1e-5)


def test_input_may_be_changed_in_place_after_the_call(cell, x):
    found = []
    for run in (compiled, plain_loop):
        z = x * 2
        z += run(cell, z)[0][..., :I]
        found.append(with_gradients(z, [x, cell.kernel]))
    assert_close(*found)


def test_functional_call(cell, x):
    class Model(nn.Module):
        def forward(self, x, run):
            return run(self.cell, x)

    model = Model()
    model.cell = cell
    weights = {name: p * 2 for name, p in model.named_parameters()}
    found = [torch.func.functional_call(model, weights, (x, run)) for run in (compiled, plain_loop)]
    assert_close(*(with_gradients(results, list(cell.parameters())) for results in found))


def test_backward_in_eval_mode(x):
    assert_compiles(make("stack").double().eval(), x)


@pytest.mark.parametrize("batch", [3, 300])  # large buffers are recycled
def test_retain_graph_and_interleaved_passes(cell, batch):
    first, second = torch.randn(2, batch, 20, I, dtype=torch.float64)
    sources = list(cell.parameters())
    runs = [compiled(cell, first), compiled(cell, second)]
    wanted = [with_gradients(plain_loop(cell, x), sources) for x in (first, second)]
    for i in (0, 1, 0, 0, 1):
        assert_close(with_gradients(runs[i], sources), wanted[i])


def test_backward_leaves_its_arguments_alone(cell, x):
    outputs, state = compiled(cell, x)
    given = [torch.randn_like(t) for t in (outputs, *state)]
    before = [t.clone() for t in (*given, outputs, *state, x)]
    torch.autograd.backward([outputs, *state], given)
    assert_close([*given, outputs, *state, x], before, 0)


@pytest.mark.parametrize("name", ["lstm", "matmul", "nested"])
def test_results_may_be_changed_in_place(name, x):
    cell, found = make(name).double(), []
    for run in (compiled, plain_loop):
        outputs = run(cell, x)[0]
        outputs = outputs[0] if name == "nested" else outputs
        found.append(with_gradients(outputs.relu_(), [x]))
    assert_close(*found)


def test_weights_changed_before_backward_are_noticed(cell, x):
    outputs = compiled(cell, x)[0]
    with torch.no_grad():
        cell.kernel.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        outputs.sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_copies_and_pickles(cell, x, frozen):
    cell = cf.freeze(cell) if frozen else cell
    want = compiled(cell, x)
    torch.save(cell, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(cell), pickle.loads(pickle.dumps(cell)), loaded):
        assert_close(compiled(twin, x), want, 0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["stack", "variational"])
def test_activation_checkpointing(name, reentrant):
    cell, x, found = make(name).double(), torch.randn(6 + reentrant, 5, I).double().requires_grad_(), []
    for wrap in (partial(checkpoint, use_reentrant=reentrant), lambda f, x: f(x)):
        torch.manual_seed(1)
        cell.zero_grad()
        wrap(lambda x: compiled(cell, x)[0], x).square().sum().backward()
        found.append([p.grad for p in cell.parameters()])
    assert_close(*found)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_inside_torch_compile(cell, x):
    def model(x, run=compiled):
        return run(cell, x.tanh(), [5, 1, 3])[0].sin()

    got = torch.compile(model, backend="aot_eager")(x)
    assert_close(*(with_gradients(y, [x, cell.kernel]) for y in (got, model(x, plain_loop))))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cell_that_is_itself_under_torch_compile(cell, x):
    assert_close(compiled(torch.compile(cell, backend="eager"), x), plain_loop(cell, x))


def test_torch_export(cell, x):
    class Model(nn.Module):
        def forward(self, x):
            return cf.dynamic_rnn(self.cell, x)[0]

    model = Model()
    model.cell = cell
    assert_close(torch.export.export(model, (x.detach(),)).module()(-x), model(-x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_nothing_and_spoils_nothing(mode):
    cell, x, saved = make("made_per_row").double(), torch.randn(9, 2, I).double(), []
    frozen = cf.freeze(cell)
    with mode(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        results = compiled(cell, x, [2] * 8 + [1]), compiled(frozen, x, [2] * 8 + [1])
    assert not saved and not results[0][0].requires_grad
    assert_close(*results)
    assert_compiles(cell, x)
    assert_compiles(frozen, x)


def test_default_device_and_dtype_are_not_relied_on(x):
    cell = Formula(lambda m, x, h: torch.tanh(m.z(x, h).roll(3, 1) * 0.37)).double()
    with torch.device("meta"):
        got = compiled(cell, x, [5, 1, 2])
        gradient = torch.autograd.grad(got[0].sum(), x)
    want = plain_loop(cell, x, [5, 1, 2])
    assert_close((got, gradient), (want, torch.autograd.grad(want[0].sum(), x)))


def test_python_threads_share_a_new_cell():
    cell = Formula(lambda m, x, h: torch.tanh(m.z(x, h) - h * m.v.cos())).double()
    batches = [torch.randn(2 + i % 5, 30, I, dtype=torch.float64) for i in range(24)]

    def work(run, x):
        return with_gradients(run(cell, x), list(cell.parameters()))

    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(partial(work, compiled), batches))
    assert_close(got, [work(plain_loop, x) for x in batches])


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_activation_checkpointing_of_a_step_that_falls_back(x):
    cell, found = Formula(lambda m, x, h: m.z(x, h).sort(1).values.tanh()).double(), []
    for wrap in (partial(checkpoint, use_reentrant=False), lambda f, x: f(x)):
        found.append(with_gradients(wrap(lambda x: cf.dynamic_rnn(cell, x)[0], x), [x]))
    assert_close(*found)


def _features(cell, batch):
    with torch.no_grad():
        return compiled(cell, torch.stack(batch))[0]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader")
def test_forked_loader_workers_after_the_parent_has_used_its_threads(threads):
    threads(2)
    cell, data = cf.BasicLSTMCell(I, 128), torch.randn(64, 20, I)
    want = _features(cell, list(data))
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader(list(data), 32, collate_fn=partial(_features, cell), **options)
    assert_close(torch.cat(list(loader)), want, 1e-5)


RANK = """
import sys, torch, cellfuse as cf
import torch.distributed.nn  # imported later, it would keep the group, whose threads can abort the exit
from torch import distributed, nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.unused = cf.GRUCell(3, 4), cf.GRUCell(3, 4)

    def forward(self, x, backend="compiled"):
        return cf.dynamic_rnn(self.cell, x, backend=backend)[0].square().sum()

rank = int(sys.argv[1])
distributed.init_process_group("gloo", store=distributed.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
torch.manual_seed(0)
model, x = Model(), torch.randn(2, 2, 3, 5, 3)
parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
with parallel.no_sync():
    parallel(x[rank, 0]).backward()
parallel(x[rank, 1]).backward()
want = torch.autograd.grad(model(x.flatten(0, 2), "reference") / 2, list(model.cell.parameters()))
torch.testing.assert_close([p.grad for p in model.cell.parameters()], want)
assert all(p.grad is None for p in model.unused.parameters())
del parallel
distributed.barrier()
distributed.destroy_process_group()
"""


def test_distributed_ranks_share_a_cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, rank, tmp_path / "store"]) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert {file.suffix for file in (tmp_path / "kernels").iterdir()} == {".o"}


def test_checkpointing_a_new_step_with_lengths():
    cell, x = type("Fresh", (cf.GRUCell,), {})(3, 4), torch.randn(2, 5, 3, requires_grad=True)
    got = torch.utils.checkpoint.checkpoint(cf.dynamic_rnn, cell, x, [5, 2], use_reentrant=False)[0]
    want = cf.dynamic_rnn(cell, x, [5, 2], backend="reference")[0]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))


def test_a_higher_order_operator_falls_back():
    def step(h, x):
        return torch.cond(x.sum() > 0, lambda h: h.sin(), lambda h: h + 1, (h,)), h

    xs, want = torch.randn(5, 2), (h := torch.ones(2, requires_grad=True))
    for x in xs:
        want = step(want, x)[0]
    with pytest.warns(UserWarning, match="plain loop"):
        got = cf.scan(step, h, xs)[0]
    torch.testing.assert_close(*((t, *torch.autograd.grad(t.sum(), h)) for t in (got, want)))
