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
