"""Tensors that a step keeps for itself become states of the kernel, and are left as the loop leaves them."""

import pytest
import torch
from stateful import assert_like_loop
from torch import nn

import cellfuse as cf

B, H = 3, 4


class Keeper(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.linear = step, nn.Linear(H, H).double()
        self.norm = nn.BatchNorm1d(H).double()
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(H, H).double())
        self.register_buffer("clock", torch.zeros((), dtype=torch.float64))
        self.register_buffer("trace", torch.zeros(B, H, dtype=torch.float64))
        self.restart()

    def restart(self):
        zeros = [torch.zeros(B, H, dtype=torch.float64) for _ in range(7)]
        self.v, self.last, self.pair, self.queue = zeros[0], None, (zeros[1], zeros[2]), zeros[3:6]
        self.memory, self.trace = {"v": 0.0, "name": "lif"}, zeros[6]

    def kept(self):
        return self.v, self.last, self.pair, self.queue, torch.as_tensor(self.memory["v"]), [*self.buffers()]

    def forward(self, x, h):
        return self.step(self, x, h)


def attribute(m, x, h):
    m.v = 0.9 * m.v + m.linear(x)
    return m.v.tanh(), h + m.v


def written_only(m, x, h):
    m.last = (m.linear(h) + x).softmax(1)
    return m.last, m.last * h


def also_the_state(m, x, h):
    m.v = h = (m.linear(m.v) + x + h / 2).tanh()
    return h, h


def pair(m, x, h):
    a, b = m.pair
    m.pair = b, (m.linear(a) + x).tanh()
    return a * b, h


def queue(m, x, h):
    m.queue.append(m.linear(x))
    return m.queue.pop(0) * h, h.cos()


def from_a_number(m, x, h):
    m.memory["v"] = m.memory["v"] * 0.5 + m.linear(x)
    return m.memory["v"].sin(), h


def buffers_in_place(m, x, h):
    m.clock += 0.25
    with torch.no_grad():
        m.trace.mul_(0.5)
        m.trace[:, 1:] += x[:, :-1]
    return (h := m.linear(h).tanh() + m.trace + m.clock.sin()), h


def in_place_then_rebound(m, x, h):
    m.v += m.linear(x)
    m.v = m.v / 2
    return m.v + h, h


def state_in_place(m, x, h):
    h.mul_(0.5).add_(m.linear(x))
    return h.tanh(), h


def batch_norm(m, x, h):
    return (h := m.norm(m.linear(h) + x)), h


def spectral_norm(m, x, h):
    return (h := (m.spectral(h) + x).tanh()), h


STEPS = [attribute, written_only, also_the_state, pair, queue, from_a_number, buffers_in_place]
STEPS += [in_place_then_rebound, state_in_place, batch_norm, spectral_norm]


def inputs(count=3):
    return [torch.randn(B, 8, H).double().requires_grad_() for _ in range(count)]


@pytest.mark.parametrize("step", STEPS)
def test_compiles(step):
    counts = assert_like_loop(Keeper(step), inputs(), torch.randn(B, H).double(), Keeper.kept, Keeper.restart)
    assert counts[0] > 0 and counts[-1] >= 6


@pytest.mark.parametrize("reverse", [False, True])
def test_it_goes_on_from_call_to_call(reverse):
    cell = type("Fresh", (Keeper,), {})(attribute)
    assert assert_like_loop(cell, inputs(), torch.randn(B, H).double(), Keeper.kept, reverse=reverse)[-1] == 8


def test_lengths():
    h = torch.randn(B, H).double()
    assert_like_loop(Keeper(attribute), inputs(), h, lambda m: m.v[0], Keeper.restart, lengths=[8, 3, 0])


def test_what_is_only_written_may_have_lost_its_graph():
    cell = Keeper(written_only)
    for x in inputs():
        cf.dynamic_rnn(cell, x, None, torch.ones(B, H).double(), backend="compiled")[
            0
        ].square().sum().backward()
    assert cell.last.requires_grad


def test_a_closure_variable():
    total = torch.zeros(B, H)

    def step(x, state):
        nonlocal total
        total = total + x
        return total, state

    x = torch.randn(B, 9, H)
    torch.testing.assert_close(cf.dynamic_rnn(step, x, None, (), backend="compiled")[0], x.cumsum(1))
    torch.testing.assert_close(total, x.sum(1))


def returns_what_it_changes(m, x, h):
    return h.add_(x), h


def changes_what_is_saved(m, x, h):
    h += x
    return m.linear(h), h


@pytest.mark.parametrize("step", [returns_what_it_changes, changes_what_is_saved])
def test_a_change_that_reaches_earlier_steps_falls_back(step):
    assert "in place" in cf.explain(
        Keeper(step), torch.randn(B, 8, H).double(), None, torch.ones(B, H).double()
    )


def test_a_state_that_shares_memory_with_the_input():
    cell = Keeper(state_in_place)
    assert_like_loop(cell, inputs(2), torch.randn(B, H).double())
    found = []
    for backend in ("compiled", "reference"):
        x = torch.ones(8, B, H).double()
        with torch.no_grad():
            cf.dynamic_rnn(cell, x, None, torch.ones(B, H).double(), time_major=True, backend=backend)
            found.append(cf.dynamic_rnn(cell, x, None, x[0], time_major=True, reverse=True, backend=backend))
    torch.testing.assert_close(*found)


def test_the_state_and_the_attribute_stay_one_tensor():
    cell = Keeper(also_the_state)
    assert cf.dynamic_rnn(cell, inputs()[0], None, torch.ones(B, H).double(), backend="compiled")[1] is cell.v


def test_training_after_inference_mode():
    cell, h = Keeper(attribute), torch.ones(B, H).double()
    for x in inputs():
        cf.dynamic_rnn(cell, x, None, h, backend="compiled")[0].sum().backward()
        with torch.inference_mode():
            cf.dynamic_rnn(cell, x, None, h, backend="compiled")
        assert x.grad.any()


def test_statistics_do_not_upset_a_step_that_ran_in_python():
    def step(m, x, h):
        return batch_norm(m, x + from_a_number(m, x, h)[0], h)

    assert_like_loop(Keeper(step), inputs(), torch.randn(B, H).double(), Keeper.kept, Keeper.restart)


def scales_its_input(m, x, h):
    x[:, 1:] *= 0.5
    return (h := (m.linear(h) + x).tanh()), h


def sometimes_clears_its_input(m, x, h):
    if x[0, 0] > 0:
        x.clamp_(max=0.25)
    return (h := (m.linear(h) + x).tanh()), h


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("step", [scales_its_input, sometimes_clears_its_input])
def test_a_step_that_overwrites_its_input(step, reverse):
    xs, h = [x.detach() for x in inputs(5)], torch.randn(B, H).double()
    assert assert_like_loop(Keeper(step), xs, h, reverse=reverse)[-1] == 8
    assert max(cf.check(Keeper(step), xs[0], None, h, reverse=reverse).values()) < 1e-12


def test_an_overwritten_input_that_is_one_tensor_at_all_steps():
    cell, h, found = Keeper(scales_its_input), torch.ones(B, H).double(), []
    for backend in ("compiled", "reference"):
        cf.dynamic_rnn(cell, torch.ones(B, 8, H).double(), None, h, backend=backend)
        x = torch.ones(B, 1, H).double().expand(-1, 8, -1)
        found.append((cf.dynamic_rnn(cell, x, None, h, backend=backend), x))
    torch.testing.assert_close(*found)


def test_an_input_that_no_step_has_overwritten_can_still_be_differentiated_through():
    cell, h = Keeper(sometimes_clears_its_input), torch.ones(B, H).double()
    assert_like_loop(cell, [x.detach() for x in inputs()], h)
    x = -torch.rand(B, 8, H).double()
    loss = cell.linear(x).sum()
    cf.dynamic_rnn(cell, x, None, h, backend="compiled")
    loss.backward()
    torch.testing.assert_close(cell.linear.weight.grad[0], x.sum((0, 1)))


def test_an_overwritten_input_that_the_backward_pass_needs_falls_back():
    cell = Keeper(lambda m, x, h: (m.linear(x.mul_(2)), h))
    assert "in place" in cf.explain(cell, torch.randn(B, 8, H).double(), None, torch.ones(B, H).double())


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_buffers_that_change_in_place_and_swap():
    def step(pair, x):
        return (pair[1], pair[0].add_(x)), pair[0] * pair[1]

    for _ in range(3):
        cf.scan(step, pair := (torch.zeros(2, 3), torch.zeros(2, 3)), torch.ones(6, 2, 3))
        assert torch.stack(pair).unique().item() == 3


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_an_overwritten_input_that_needs_a_gradient():
    x = torch.ones(8, B, H, requires_grad=True)
    for _ in range(3):
        total = cf.scan(lambda h, x: (h + x.mul_(2), None), torch.zeros(B, H), x * 1)[0]
        assert torch.autograd.grad(total.sum(), x)[0].unique() == 2
