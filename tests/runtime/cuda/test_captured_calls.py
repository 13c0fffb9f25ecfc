"""What a GPU forbids, shown on the CPU: reading values during a user's capture, and looking up bad ids."""

import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_close, plain_loop
from torch import nn

import cellfuse as cf
from cellfuse.frontend import compiled
from cellfuse.runtime.program import Program


class Cell(cf.BasicRNNCell):
    def __init__(self, read):
        super().__init__(4, 4)
        self.read, self.order = read, torch.tensor([2, 0, 3, 1])

    def forward(self, x, h):
        return super().forward(x, self.read(self, x, h))


@pytest.mark.parametrize("wrap", [lambda cell: cell, cf.freeze], ids=["trained", "frozen"])
@pytest.mark.parametrize(
    ("read", "in_kernels"),
    [
        (lambda cell, x, h: h.sin(), True),
        (lambda cell, x, h: h[:, cell.order], False),
        (lambda cell, x, h: h.gather(1, x.abs().long()), False),
    ],
    ids=["plain", "guarded indices", "checked indices"],
)
def test_a_step_that_needs_the_host_is_captured_as_its_loop(read, in_kernels, wrap, monkeypatch):
    cell, x, runs, call = Cell(read), torch.rand(2, 5, 4) * 3, [], Program.__call__
    given = wrap(cell)
    cf.dynamic_rnn(given, x, backend="compiled")
    monkeypatch.setattr(compiled, "is_capturing", lambda device: True)
    monkeypatch.setattr("cellfuse.frontend.binding.is_capturing", lambda device: True)
    monkeypatch.setattr("cellfuse.calls.is_capturing", lambda device: True)
    monkeypatch.setattr(Program, "__call__", lambda *args: runs.append(1) or call(*args))
    monkeypatch.setattr("cellfuse.drivers.has_shortcuts", lambda *args: False)  # a GPU has none
    assert_close(cf.dynamic_rnn(given, x), plain_loop(cell, x), 1e-5)
    assert bool(runs) == in_kernels


@pytest.mark.parametrize("bad", [-1, 6])
def test_ids_after_the_end_of_a_loop_are_never_looked_up(bad, monkeypatch):
    table, ids, embedding = nn.Embedding(6, 3), torch.tensor([1, 2, 3, 4, 5, 0, bad]), F.embedding

    def on_a_gpu(ids, *args, **options):
        assert 0 <= ids.min() <= ids.max() < 6
        return embedding(ids, *args, **options)

    def step(carry, word):
        return (carry[0] * 0.5 + table(word), word), carry[0]

    monkeypatch.setattr("cellfuse.ir.registry.F", type("F", (), {"embedding": on_a_gpu}))
    got, want = (
        cf.scan(step, (torch.zeros(3), ids[0]), ids, until=lambda carry: carry[1] == 0, backend=backend)
        for backend in ("compiled", "reference")
    )
    assert_close(got, want, 1e-6)
