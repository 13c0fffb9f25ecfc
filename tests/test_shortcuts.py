"""A driver's recurring calls go round `Call`, and nothing else about them changes."""

import pytest
import torch
from plain_loop import assert_close, plain_loop, with_gradients
from torch.utils.checkpoint import checkpoint
from user_cells import Formula, H, I, make, random_state

import cellfuse as cf
from cellfuse import shortcuts

WARM = 8
GAIN = 1.0


def warm(function, monkeypatch=None):
    """Returns the first result. With `monkeypatch`, no later call may go the long way."""
    first = function()
    for _ in range(WARM):
        function()
    if monkeypatch:
        monkeypatch.setattr(shortcuts, "Call", None)
    return first


def with_prologue(m, x, h):
    top, bottom = (m.W * 2).exp().chunk(2)
    return torch.tanh(m.inp(x) + h @ torch.cat([bottom, -top]).T * m.W.sum(0) / 20)


def with_axes(m, x, h):
    blocks = m.W.view(2, H // 2, H).permute(2, 0, 1)
    return torch.tanh(m.inp(x) + torch.einsum("bi,igo->bgo", h, blocks).flatten(1) + m.W[:, 0].flip(0))


@pytest.mark.parametrize("step", ["torch_lstm", "per_head_gates", with_prologue, with_axes])
@pytest.mark.parametrize("options", [{}, {"time_major": True, "reverse": True}])
def test_later_calls_give_the_first_ones_bits_and_follow_the_weights(step, options, monkeypatch):
    cell = (make(step) if isinstance(step, str) else Formula(step)).double()
    x, state = torch.randn(4, 4, I).double().requires_grad_(), random_state(cell, 4)

    def run(backend="compiled"):
        results = cf.dynamic_rnn(cell, x, None, state, backend=backend, **options)
        return with_gradients(results, [x, *cell.parameters()])

    assert_close(warm(run, monkeypatch), run(), 0)
    for p in cell.parameters():
        p.data = p.data * 0.5
    assert_close(run(), run("reference"))


def test_what_autograd_allows_is_still_allowed(monkeypatch):
    cell, x = make("torch_gru").double(), torch.randn(2, 3, I).double().requires_grad_()
    sources = [x, *cell.parameters()]

    def run(driver=cf.dynamic_rnn):
        y = driver(cell, x)[0].mul_(2)
        first = torch.autograd.grad(y.square().sum(), sources, create_graph=True)
        ones = torch.ones(2, *y.shape).double()
        batched = torch.autograd.grad(y, sources, ones, is_grads_batched=True, retain_graph=True)
        return batched, torch.autograd.grad(sum(g.square().sum() for g in first), sources)

    warm(lambda: cf.dynamic_rnn(cell, x), monkeypatch)
    assert_close(run(), run(plain_loop))


def test_an_input_buffer_may_be_refilled_before_the_backward_pass(monkeypatch):
    cell, x = make("lstm").double(), torch.randn(2, 3, I).double()

    def run(driver=cf.dynamic_rnn):
        y = driver(cell, buffer := x.clone())[0]
        buffer.zero_()
        return torch.autograd.grad(y.sum(), cell.kernel)

    warm(run, monkeypatch)
    assert_close(run(), run(plain_loop))


def test_checkpointing_while_a_shape_becomes_known():
    cell, x = make("torch_lstm").double(), torch.randn(5, 2, I).double().requires_grad_()
    want = torch.autograd.grad(plain_loop(cell, x)[0].sum(), x)
    for _ in range(WARM):
        y = checkpoint(lambda x: cf.dynamic_rnn(cell, x)[0], x, use_reentrant=False)
        cf.dynamic_rnn(cell, x)
        assert_close(torch.autograd.grad(y.sum(), x), want)


def test_changes_are_noticed(monkeypatch):
    cell, x = Formula(lambda m, x, h: torch.tanh(m.z(x, h) * GAIN)), torch.randn(2, 3, I)
    changes = [
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: cell.requires_grad_(False),
        lambda: x.requires_grad_(),
        lambda: cell.register_forward_hook(lambda module, given, result: (-result[0], result[1])),
    ]
    for change in changes:
        warm(lambda: cf.dynamic_rnn(cell, x))
        change()
        got, want = cf.dynamic_rnn(cell, x), plain_loop(cell, x)
        assert_close(got, want, 1e-5)
        assert got[0].requires_grad == want[0].requires_grad
    warm(lambda: cf.dynamic_rnn(cell, x))
    with torch.no_grad():
        assert not cf.dynamic_rnn(cell, x)[0].requires_grad
