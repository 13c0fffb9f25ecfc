"""NaN, padding, denormals, and gradients that should not exist."""

import math
from functools import partial

import pytest
import torch
from plain_loop import assert_close, plain_loop, with_gradients
from user_cells import Formula, H, I, make

import cellfuse as cf

compiled = partial(cf.dynamic_rnn, backend="compiled")


@pytest.mark.parametrize("name", ["lstm", "torch_rnn", "layer_norm_lstm", "lstm_with_everything"])
def test_nan_stays_nan_and_stays_in_its_row(name):
    cell, x = make(name).double(), torch.randn(4, 5, I).double()
    x[1, 2, 0] = math.nan
    outputs = compiled(cell, x)[0]
    assert outputs[1, 2:].isnan().all() and outputs.isnan().sum() == outputs[1, 2:].numel()
    assert_close(outputs, plain_loop(cell, x)[0])


@pytest.mark.parametrize("backend", ["compiled", "reference"])
@pytest.mark.parametrize("reverse", [False, True])
def test_nan_in_padding_reaches_nothing(backend, reverse):
    cell, clean, lengths = make("lstm").double(), torch.randn(3, 5, I).double(), torch.tensor([2, 5, 0])
    dirty, found = clean.masked_fill((torch.arange(5) >= lengths[:, None])[..., None], math.nan), []
    for x in (clean.requires_grad_(), dirty.requires_grad_()):
        results = cf.dynamic_rnn(cell, x, lengths, reverse=reverse, backend=backend)
        found.append(with_gradients(results, [x, *cell.parameters()]))
    assert_close(*found, 0)


def test_only_the_backward_pass_flushes_denormals(threads):
    threads(2)
    cell, first = Formula(lambda m, x, h: h * 0.5), torch.ones(512, H, requires_grad=True)
    outputs, last = compiled(cell, torch.zeros(512, 140, I), None, first)
    assert (outputs[:, 100] == 2.0**-101).all() and (last == 2.0**-140).all()
    assert not torch.autograd.grad(last.sum(), first)[0].any()
    assert (torch.full((1 << 18,), 2.0**-126) * 0.5).all()  # enough to reach every thread


def test_long_sequence_agrees_with_float64():
    cell, x = make("lstm"), torch.randn(1, 20_000, I, requires_grad=True)
    got = compiled(cell, x)[0]
    got = got, *torch.autograd.grad(got.sum() / 20_000, cell.kernel)
    want = compiled(cell.double(), x.double())[0]
    want = want, *torch.autograd.grad(want.sum() / 20_000, cell.kernel)
    assert_close([t.double() for t in got], list(want), 1e-5)


def test_parameters_outside_the_loss_get_no_gradient():
    def step(m, x, h):
        m.both(torch.cat([x, h], 1))
        h = torch.tanh(m.z(x, h) + (h * m.v).detach())
        return (h @ m.W, h.relu().sqrt(), h.detach()), h

    cell, x, found = Formula(step).double(), torch.randn(3, 4, I).double(), []
    for run in (compiled, plain_loop):
        outputs, state = run(cell, x)
        assert not outputs[2].requires_grad
        found.append(torch.autograd.grad(state.sum(), list(cell.parameters()), allow_unused=True))
    assert_close(*found)


def test_a_state_that_is_only_written_counts_at_the_last_step_alone():
    def step(x, state):
        h = (state[0] / 2 + x @ w).tanh()
        return h, (h, h.square().sum(-1).sqrt())

    w, x, state = (
        torch.randn(4, 4, requires_grad=True),
        torch.randn(3, 6, 4),
        (torch.zeros(3, 4), torch.zeros(3)),
    )
    x[:, 0] = 0
    ends = (cf.dynamic_rnn(step, x, None, state, backend=b)[1][1] for b in ("compiled", "reference"))
    torch.testing.assert_close(*(torch.autograd.grad(end.sum(), w) for end in ends))


def test_polar_with_a_negative_magnitude():
    def step(x, h):
        return h, torch.polar(x, h).real

    x, h = torch.randn(3, 6, 4, requires_grad=True), torch.randn(3, 4)
    ys = (cf.dynamic_rnn(step, x, None, h, backend=b)[0] for b in ("compiled", "reference"))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in ys))


def test_the_sign_of_zero():
    def step(x, h):
        return (1 / (x * 0 + 0), 1 / ((h * 0.5).long() * -1), 1 / (-(h * 0.5).long()).float()), h * 0.5 + x

    x, h = torch.randn(3, 6, 4), torch.randn(3, 4)
    torch.testing.assert_close(
        *(cf.dynamic_rnn(step, x, None, h, backend=b) for b in ("compiled", "reference"))
    )


def test_a_shared_state_is_used_as_it_was_rounded():
    def step(x, state):
        clock = state[1] + 1
        return x * clock, (state[0], clock)

    x, state = torch.ones(3, 6, 4), (torch.ones(3, 4), torch.tensor(254, dtype=torch.bfloat16))
    outputs, _ = cf.dynamic_rnn(step, x, None, state, backend="compiled")
    assert outputs[0, :, 0].tolist() == [255, 256, 256, 256, 256, 256]
