"""Tensors whose batch axis is not the first, that all rows share, or whose rows mix."""

import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_close, assert_compiles, with_gradients
from user_cells import Formula, H, I

import cellfuse as cf

MIXING = {
    "mean": lambda m, x, h: m.z(x, h) - h.mean(0),
    "norm": lambda m, x, h: m.z(x, h) / (1 + h.norm()),
    "softmax": lambda m, x, h: m.z(x, h).softmax(0),
    "flip": lambda m, x, h: m.z(x, h).flip(0),
    "first row": lambda m, x, h: m.inp(x) + h[:1],
    "gram": lambda m, x, h: m.inp(x) + (h @ h.T) @ h / 99,
    "batch norm": lambda m, x, h: F.batch_norm(m.z(x, h), None, None, training=True),
}


@pytest.mark.parametrize("step", MIXING.values(), ids=MIXING)
def test_rows_that_mix(step):
    x, h = torch.randn(3, 4, I).double(), torch.randn(3, H).double()
    assert_compiles(Formula(step).double(), x, state=h)


def test_rows_that_mix_take_every_step_whatever_their_lengths():
    x, h = torch.randn(3, 5, I).double(), torch.randn(3, H).double()
    cell = Formula(MIXING["mean"]).double()
    for reverse in (False, True):
        got, want = (
            with_gradients(
                cf.dynamic_rnn(cell, x, [2, 5, 0], h, reverse=reverse, backend=b), [cell.rec.weight]
            )
            for b in ("compiled", "reference")
        )
        assert_close(got, want)


@pytest.mark.parametrize(("batch", "options"), [(3, {}), (2, {}), (3, {"sequence_length": [4, 0, 2]})])
def test_layers_before_the_batch(batch, options):
    cells = torch.nn.ModuleList([torch.nn.GRUCell(4, 4), torch.nn.GRUCell(4, 4)]).double()

    def step(x, h):
        low = cells[0](x, h[0])
        return (high := cells[1](low, h[1])), torch.stack([low, high])

    x, h = torch.randn(batch, 5, 4).double(), torch.randn(2, batch, 4).double().requires_grad_()
    got = cf.dynamic_rnn(step, x, initial_state=h, backend="compiled", **options)
    ys, state = [], h
    for t in range(5):
        y, new = step(x[:, t], state)
        live = (t < torch.tensor(options.get("sequence_length", [5] * batch)))[:, None]
        ys.append(y * live)
        state = torch.where(live, new, state)
    sources = [h, *cells.parameters()]
    assert_close(with_gradients(got, sources), with_gradients((torch.stack(ys, 1), state), sources))


def test_a_clock_that_all_rows_share():
    rate = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)

    def step(x, state):
        h, t = state
        h = h * torch.cos(t) + torch.cat([x, torch.ones_like(x[:, :1]) * t], 1)
        return (h, t * 2), (h, t + rate)

    x, state = torch.randn(3, 5, 2).double(), (torch.randn(3, 3).double(), rate * 2)
    got, want = (
        with_gradients(cf.dynamic_rnn(step, x, None, state, backend=b), [rate])
        for b in ("compiled", "reference")
    )
    assert_close(got, want)
    with pytest.raises(ValueError, match="a row for each"):
        cf.dynamic_rnn(step, x, [1, 2, 3], state)


@pytest.mark.parametrize("backend", ["compiled", "reference"])
@pytest.mark.parametrize("lengths", [[5, 2], None])
def test_as_many_layers_as_rows(backend, lengths):
    def step(x, h):
        h = torch.stack([(h[0] + x).tanh(), (h[1] + h[0]).tanh()])
        return h[1], h

    x, h, reset = (
        torch.randn(2, 5, 3),
        torch.randn(2, 2, 3),
        torch.arange(10).view(2, 5) % 5 == torch.tensor([[3], [0]]),
    )
    ends = list(h.split(1, 1))
    for row, length in enumerate(lengths or [5, 5]):
        for t in range(length):
            ends[row] = step(x[row : row + 1, t], ends[row] * ~reset[row, t])[1]
    for _ in range(2):
        got = cf.dynamic_rnn(step, x, lengths, h, reset=reset, backend=backend)[1]
        torch.testing.assert_close(got, torch.cat(ends, 1))


def test_a_reset_does_not_reach_finished_rows():
    def step(x, h):
        return h + x + h.mean(0), h + x

    x, h, reset = torch.ones(2, 4, 1), torch.tensor([[0.0], [9.0]]), torch.arange(8).view(2, 4) == 0
    torch.testing.assert_close(
        cf.dynamic_rnn(step, x, [4, 1], h, reset=reset), cf.dynamic_rnn(step, x, [4, 1], h)
    )


def test_a_first_state_of_none():
    def step(x, state):
        state = state or [torch.zeros_like(x)]
        state[0] = state[0] + x
        return state[0], state

    x = torch.randn(2, 6, 3)
    for _ in range(2):
        torch.testing.assert_close(cf.dynamic_rnn(step, x, backend="compiled"), (x.cumsum(1), [x.sum(1)]))


def test_the_largest_value_of_a_batch_always_gets_its_gradient():
    def step(x, h):
        squashed = h[:, -3:].tanh()
        return h, (squashed * squashed.amax()).repeat(1, 4) + x

    x, h = torch.randn(19, 30, 12, requires_grad=True), torch.randn(19, 12)
    got, want = (
        with_gradients(cf.dynamic_rnn(step, x, None, h, backend=b), [x]) for b in ("compiled", "reference")
    )
    assert_close(got, want, 1e-3)


def test_the_largest_value_of_rows_that_are_all_alike():
    def step(m, x, h):
        alike = h.clone().copy_(m.v).tanh()
        return m.z(x, h) + alike * alike.amax()

    assert_compiles(Formula(step).double(), torch.randn(3, 4, I).double(), state=torch.randn(3, H).double())
