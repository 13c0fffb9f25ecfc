"""Beyond its budget a call keeps only checkpoints of the state, and its gradients stay the loop's."""

import pytest
import torch
from plain_loop import assert_close, assert_compiles, plain_loop, with_gradients
from user_cells import I, make, random_state

import cellfuse as cf
from cellfuse.runtime import checkpoints


@pytest.fixture
def no_budget(monkeypatch):
    for name in ("BUDGET", "COSTLY_BUDGET"):
        monkeypatch.setattr(checkpoints, name, 0)


class Selective(cf.RNNCell):
    """A state that is sixteen times as wide as the input."""

    state_size = torch.Size((I, 16))

    def __init__(self):
        super().__init__()
        self.decay = torch.nn.Parameter(torch.rand(I, 16))

    def forward(self, x, h):
        h = h * self.decay + torch.nn.functional.dropout(x, 0.3, self.training)[..., None]
        return torch.tanh(h).sum(-1), h


def saved_bytes(function):
    sizes = {}

    def note(t):
        sizes[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
        return t

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        return function(), sum(sizes.values())


@pytest.mark.parametrize("name", ["lstm", "stack"])
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True}, {"lengths": [11, 0, 6]}, {"lengths": [3, 9, 6], "reverse": True}]
)
def test_gradients_are_the_loops(name, options, no_budget):
    cell, x = make(name).double().eval(), torch.randn(3, 11, I).double()
    assert_compiles(cell, x, state=random_state(cell, 3), **options)
    assert "computed again" in cf.explain(cell, x)


@pytest.mark.parametrize("time_major", [False, True])
def test_far_less_is_saved_and_the_draws_are_the_same(time_major, request):
    cell, x = Selective().double(), torch.randn(100, 100, I).double().requires_grad_()

    def run():
        torch.manual_seed(1)
        return cf.dynamic_rnn(cell, x, time_major=time_major, backend="compiled")

    run()
    want, everything = saved_bytes(run)
    request.getfixturevalue("no_budget")
    got, little = saved_bytes(run)
    assert little < everything / 4
    assert_close(with_gradients(got, [x, cell.decay]), with_gradients(want, [x, cell.decay]))


def test_second_derivatives_and_a_refilled_input(no_budget):
    cell, x = Selective().double().eval(), torch.randn(2, 9, I).double()

    def penalty(driver):
        buffer = x.clone()
        loss = driver(cell, buffer)[0].square().sum()
        buffer.zero_()
        (g,) = torch.autograd.grad(loss, cell.decay, create_graph=True)
        return torch.autograd.grad(loss + g.square().sum(), cell.decay)

    assert_close(penalty(cf.dynamic_rnn), penalty(plain_loop))
