"""`check` raises no false alarm, and passes no wrong kernel."""

import numpy as np
import pytest
import torch
from torch import nn
from user_cells import Formula, H, I, make

import cellfuse as cf
from cellfuse.runtime.program import Program


def test_long_chain_of_sums_in_float64():
    moves, emits = torch.randn(16, 16).double().log_softmax(1), torch.randn(50, 16).double().log_softmax(0)

    def step(seen, alpha):
        alpha = torch.logsumexp(alpha[:, :, None] + moves, 1) + emits[seen]
        return alpha.logsumexp(1), alpha

    assert (
        max(cf.check(step, torch.randint(50, (8, 200)), None, torch.zeros(8, 16).double()).values()) < 1e-10
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_chaos_is_no_alarm(dtype):
    cell = Formula(lambda m, x, h: torch.tanh(m.inp(x) + h @ m.W * 4)).to(dtype)
    assert cf.check(cell, torch.randn(2, 80, I, dtype=dtype))["outputs"] > 100 * torch.finfo(dtype).eps


def test_gradient_that_is_zero_but_for_rounding_is_no_alarm():
    cell = Formula(lambda m, x, h: (m.z(x, h) + m.s).softmax(1))
    assert "gradient of s" in cf.check(cell, torch.randn(4, 9, I))


def test_threshold_that_rounding_may_cross_is_no_alarm():
    def step(m, x, h):
        z = m.z(x, h).tanh()
        return z + ((z.exp().log() > z) & (x[:, :1] > 2)).float()

    x = torch.randn(16, 6, I).clamp(max=1)
    x[:8, :, 0] = 3
    assert cf.check(Formula(step), x)["outputs"] > 0.1


@pytest.mark.parametrize("method", ["forward", "backward"])
@pytest.mark.parametrize("name", ["lstm", "straight_through", "noisy"])
def test_kernel_that_is_slightly_wrong_late_in_a_sequence_is_found(name, method, monkeypatch):
    cell, x, right = make(name), torch.randn(4, 12, I), getattr(Program, method)
    cf.check(cell, x)

    def wrong(*arguments):
        results = list(right(*arguments))
        streams = [t for t in results if t is not None and len(t) == 4 * 12]
        streams[0][-1] *= 1.01
        return results

    monkeypatch.setattr(Program, method, wrong)
    with pytest.raises(AssertionError, match="outputs" if method == "forward" else "gradient of inputs"):
        cf.check(cell, x)


def test_every_tensor_that_a_function_captured_is_compared():
    cell, gain = nn.GRUCell(I, H), torch.randn(H, requires_grad=True).exp()
    errors = cf.check(lambda x, h: (cell(x, h) * gain,) * 2, torch.randn(2, 5, I), None, torch.zeros(2, H))
    assert {f"gradient of {name}" for name in ("gain", *dict(cell.named_parameters()))} < errors.keys()
    assert all(p.grad is None for p in cell.parameters())


def test_cell_with_hidden_noise_is_not_passed():
    with pytest.raises(cf.NotCompilable, match="random"):
        cf.check(Formula(lambda m, x, h: m.z(x, h) + np.random.randn()), torch.randn(3, 9, I))


@pytest.mark.parametrize("tool", [cf.check, cf.explain])
def test_generator_stays_where_it_is(tool):
    cell, x = make("stack"), torch.randn(3, 4, I)
    for _ in range(2):
        before = torch.get_rng_state()
        tool(cell, x)
        assert torch.equal(torch.get_rng_state(), before)


def test_check_accepts_a_gradient_that_is_zero_but_for_rounding():
    cell = Formula(lambda m, ids, h: (m.W[ids] + m.rec(h) + m.s).softmax(1) * 1000)
    torch.nn.init.normal_(cell.rec.weight, std=1e-3)
    assert "gradient of s" in cf.check(cell, torch.randint(12, (16, 6)))


def test_check_compares_sparse_gradients():
    cell = Formula(lambda m, ids, h: torch.tanh(m.table(ids) + m.rec(h)))
    cell.table = nn.Embedding(7, H, sparse=True)
    assert cf.check(cell, torch.randint(7, (3, 4)))["gradient of table.weight"] < 1e-5


class Odd(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.linear, self.v = step, torch.nn.Linear(4, 4), torch.zeros(3, 4)

    def forward(self, x, h):
        return self.step(self, x, h)


def keeps_state(m, x, h):
    m.v = m.v / 2 + torch.nn.functional.dropout(m.linear(x))
    return m.v * h, h


ODD = {
    "kept state": (keeps_state, (3, 4)),
    "one row": (lambda m, x, h: (h, (m.linear(h) + x).flip(0).tanh()), (3, 4)),
    "layers": (lambda m, x, h: (h[1], m.linear(h.flip(0)).tanh() + x), (2, 3, 4)),
    "branch": (lambda m, x, h: (h, m.linear(h).tanh() if x.mean() > 0 else x), (3, 4)),
}


@pytest.mark.parametrize("lengths", [None, [7, 2, 4]])
@pytest.mark.parametrize(("step", "shape"), ODD.values(), ids=ODD)
def test_steps_that_are_not_plain_rows(step, shape, lengths):
    x, h = torch.randn(3, 7, 4), torch.randn(shape)
    assert "is compiled" in cf.explain(Odd(step), x, lengths, h)
    errors = cf.check(Odd(step), x, lengths, h)
    assert "gradient of linear.weight" in errors and max(errors.values()) < 1e-5


def test_hooks_on_weights_see_nothing_of_a_check():
    cell, x, seen = cf.GRUCell(I, 4), torch.randn(3, 5, I), []
    next(cell.parameters()).register_hook(seen.append)
    cf.check(cell, x)
    assert not seen
    cf.dynamic_rnn(cell, x)[0].sum().backward()
    assert len(seen) == 1
