"""Results hold on more threads than most machines that run the tests have cores."""

import pytest
import torch
from plain_loop import assert_close, plain_loop, with_gradients
from user_cells import I

import cellfuse as cf
from cellfuse.runtime.cpu import threads as pool


class Narrow(cf.RNNCell):
    state_size = 2

    def __init__(self):
        super().__init__()
        self.rates = torch.nn.Parameter(torch.rand(2))

    def forward(self, x, h):
        h = (self.rates * h + x[:, :2]).tanh()
        return h, h


@pytest.mark.parametrize(
    ("make", "batch", "ragged"),
    [
        (lambda: cf.GRUCell(I, 333), 1, False),
        (lambda: cf.GRUCell(I, 333), 7, True),
        (lambda: cf.GRUCell(I, 333), 67, False),
        (Narrow, 300, True),
    ],
    ids=["one row", "fewer rows than threads", "many rows", "across the batch"],
)
def test_results_and_gradients_hold(make, batch, ragged, threads, monkeypatch):
    cell, x = make().double(), torch.randn(batch, 3, I, dtype=torch.float64, requires_grad=True)
    lengths, sources = torch.arange(batch) % 4 if ragged else None, [x, *cell.parameters()]
    want = with_gradients(plain_loop(cell, x, lengths), sources)
    monkeypatch.setattr(pool, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(pool, "_account", pool.Account())
    monkeypatch.setattr(pool, "_LONGEST_PAUSE", 0)  # or the caller would soon work alone
    used, share_out = [], pool._share_out
    monkeypatch.setattr(pool, "_share_out", lambda *given: used.append(given[1]) or share_out(*given))
    for count in (3, 4, 8, 16):
        threads(count)
        got = with_gradients(cf.dynamic_rnn(cell, x, lengths, backend="compiled"), sources)
        threads(1)
        assert_close(got, want)
        assert any(count // 2 < shares <= count for shares in used)
        used.clear()
