"""What has no rule, or mixes batch rows, costs a call to PyTorch at each step."""

import pytest
import torch
import torch.nn.functional as F
from fuzz.interpreted import interpreted_loops
from plain_loop import assert_close, assert_compiles, plain_loop, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import cellfuse as cf
from cellfuse.frontend.complex_values import as_reals
from cellfuse.frontend.lowering import batch_axes
from cellfuse.runtime import calling

B, H = 3, 8


@pytest.fixture(autouse=True)
def _double(monkeypatch):
    monkeypatch.setattr(batch_axes, "_LARGEST_ROW", 0)  # or batches so small would be taken for one row
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Gated(nn.Module):
    """A gated cell around `function(cell, x, h)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gates = function, nn.Linear(2 * H, 3 * H)
        self.filters = nn.Parameter(torch.randn(2, 2, 3))
        self.W = nn.Parameter(torch.randn(H, H, dtype=torch.complex128) / 3)
        self.sparse = (torch.randn(H, H) * (torch.rand(H, H) < 0.3)).to_sparse()
        self.values = nn.Parameter(self.sparse.values().clone())

    def forward(self, x, h):
        y = self.function(self, x, h)
        i, f, o = self.gates(torch.cat([x, y], 1)).chunk(3, 1)
        new = torch.sigmoid(f) * h + (1 - torch.sigmoid(f)) * torch.tanh(i) * torch.sigmoid(o * h + i)
        return y * torch.sigmoid(o) + torch.tanh(new) * new, new


def spread(m, t):
    return F.max_pool1d(F.conv_transpose1d(t.view(-1, 2, 4), m.filters, stride=2), 2).flatten(1)


FUNCTIONS = {
    "convolution": lambda m, x, h: spread(m, h),
    "on the inputs alone": lambda m, x, h: spread(m, x) + h,
    "behind a detach": lambda m, x, h: spread(m, h.detach()),
    "two in turn": lambda m, x, h: torch.lgamma(1 + spread(m, h * x).exp()),
    "spectrum": lambda m, x, h: torch.fft.irfft(torch.fft.rfft(h + x) * m.W[0, :5]),
    "detached spectrum": lambda m, x, h: h * torch.fft.fft(h).detach().abs(),
    "median": lambda m, x, h: h - (h * x).median(0).values,
    "another row": lambda m, x, h: h + h.roll(1, 0) * x[:1],
    "pairs of rows": lambda m, x, h: (h @ x.T).softmax(1) @ h,
    "trained sparse weight": lambda m, x, h: (
        torch.sparse.mm(torch.sparse_coo_tensor(m.sparse.indices(), m.values, (H, H)), h.T).T
    ),
}


def case(name):
    return Gated(FUNCTIONS[name]), torch.randn(B, 4, H), torch.randn(B, H)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, monkeypatch):
    monkeypatch.setattr(calling, "_NUMBERS", 1)  # as many parts as steps, but other ones
    cell, x, h = case(name)
    assert_compiles(cell, x, None, h)
    assert "call[" in str(cf.explain(cell, x, initial_state=h))


@pytest.mark.parametrize("name", ["convolution", "another row"])
def test_lengths_directions_and_inference(name):
    cell, x, h = case(name)
    for lengths in (None, [2, 4, 0]):
        options = {"sequence_length": lengths, "initial_state": h, "reverse": True, "time_major": True}
        got, want = (
            with_gradients(
                cf.dynamic_rnn(cell, x.transpose(0, 1), backend=backend, **options), list(cell.parameters())
            )
            for backend in ("compiled", "reference")
        )
        assert_close(got, want)
    with torch.inference_mode():
        assert_close(cf.dynamic_rnn(cell, x, None, h, backend="compiled"), plain_loop(cell, x, None, h))


def test_backward_twice_checkpointed_and_second_derivatives():
    cell, x, h = case("convolution")
    sources = [cell.filters, x.requires_grad_()]

    def everything(run):
        results = run(x)
        (slope,) = torch.autograd.grad(results[0].sum(), x, create_graph=True)
        again = checkpoint(run, x, use_reentrant=False)
        return [with_gradients(r, sources) for r in (results, results, slope, again)]

    got = everything(lambda x: cf.dynamic_rnn(cell, x, None, h, backend="compiled"))
    assert_close(got, everything(lambda x: plain_loop(cell, x, None, h)))


ON_REALS = {
    "unitary": lambda m, x, h: (
        ((torch.complex(h, x.relu() * h.relu()).sgn() @ m.W.mH + 1j) * m.W[0].conj()).imag
    ),
    "modulus": lambda m, x, h: (F.linear(h.to(m.W.dtype), m.W) / (torch.polar(x.exp(), h) + m.W[1])).abs(),
    "pairs": lambda m, x, h: torch.view_as_real(torch.view_as_complex(h.view(B, -1, 2)).exp() - 2).flatten(1),
    "reservoir": lambda m, x, h: torch.sparse.mm(m.sparse, h.T).T + (m.sparse @ x.T).T,
}


@pytest.mark.parametrize("name", ON_REALS)
def test_complex_and_sparse_arithmetic_is_fused(name):
    cell, x, h = Gated(ON_REALS[name]), torch.randn(B, 4, H), torch.randn(B, H)
    with interpreted_loops():
        assert_compiles(cell, x, [4, 1, 2], h)
        assert "call[" not in str(cf.explain(cell, x, initial_state=h))


def test_complex_inputs_states_and_outputs():
    cell = Gated(None)

    def step(x, state):
        h = state["h"] * cell.W[0].sgn() * 0.9 + x @ cell.W
        return (h, h.abs()), {"h": h}

    x, h = (torch.randn(B, *steps, H, dtype=cell.W.dtype, requires_grad=True) for steps in ([5], []))

    def results(backend):
        found = cf.dynamic_rnn(step, x, [5, 2, 3], {"h": h}, backend=backend)
        assert found[0][0].dtype == found[1]["h"].dtype == h.dtype
        return with_gradients(as_reals(found), [x, h, cell.W])

    assert_close(results("compiled"), results("reference"))


OVER_THE_BATCH = {
    "mean": lambda m, x, h: h - h.mean(0) + x.sum(),
    "batch norm": lambda m, x, h: F.batch_norm((h + x).view(B, 2, 4), None, None, training=True).flatten(1),
    "softmax": lambda m, x, h: (h * x).softmax(0) * (h > 1).any(),
    "maximum with ties": lambda m, x, h: h * (x.sign() * m.values[0] + h * 0).amax(),
    "weight": lambda m, x, h: h + m.filters.sum() * (h.detach() * 0 + m.values[0]).mean(0),
}


@pytest.mark.parametrize("name", OVER_THE_BATCH)
def test_reductions_over_the_batch_need_no_routine(name):
    cell, x, h = Gated(OVER_THE_BATCH[name]), torch.randn(B, 4, H), torch.randn(B, H)
    assert_compiles(cell, x, None, h)
    assert "batch_" in (listing := str(cf.explain(cell, x, initial_state=h))) and "call[" not in listing


def test_a_call_that_leaves_little_to_fuse_is_refused():
    with pytest.raises(cf.NotCompilable, match="lgamma"):
        cf.dynamic_rnn(
            lambda x, h: (h, torch.lgamma(h + x)),
            torch.rand(B, 4, H),
            None,
            torch.ones(B, H),
            backend="compiled",
        )


def test_a_complex_state_whose_list_the_step_refills():
    def step(x, state):
        state[0] = state[0] * 0.9j + x
        return state[0], state

    x, h = torch.randn(B, 5, H), torch.randn(B, H, dtype=torch.complex128)
    for _ in range(2):
        mine, theirs = [h], [h]
        got = cf.dynamic_rnn(step, x, None, mine, backend="compiled")
        assert_close((got, mine), (plain_loop(step, x, None, theirs), theirs))


def test_a_part_that_changes_in_place_leaves_the_complex_tensor_alone():
    def step(x, h):
        real = h * 2
        z = torch.complex(real, x)
        return z.abs() + real.zero_(), h / 2

    x, h = torch.randn(B, 5, H), torch.randn(B, H)
    with pytest.warns(UserWarning, match="complex"):
        assert_close(cf.dynamic_rnn(step, x, None, h), plain_loop(step, x, None, h))


def test_history_passes_through_a_complex_tensor():
    cell, x, h = Gated(lambda m, x, h: torch.fft.fft((h * m.values[0]).zero_()).real), *case("median")[1:]
    cf.dynamic_rnn(cell, x, None, h, backend="compiled")[0].sum().backward()
    assert_close(cell.values.grad, torch.zeros_like(cell.values))


def test_a_large_convolution_that_waits_for_no_step_is_a_call():
    cell = Gated(lambda m, x, h: h + m.conv(x.repeat(1, 100)[:, None]).tanh().view(B, H, -1).mean(2))
    cell.conv, x, h = nn.Conv1d(1, 2, 7, padding=3), torch.randn(B, 3, H), torch.randn(B, H)
    with interpreted_loops():
        assert_compiles(cell, x, None, h)
        assert "call[convolution]" in str(cf.explain(cell, x, initial_state=h))
