"""A branch on a tensor gives the loop's result whichever way it goes."""

import pytest
import torch
from plain_loop import assert_close, plain_loop, with_gradients
from stateful import assert_like_loop
from torch import nn
from torch.utils.checkpoint import checkpoint

import cellfuse as cf

B, T, H = 3, 12, 4


class Branching(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.gru, self.rare = step, nn.GRUCell(H, H).double(), nn.Linear(H, H).double()

    def forward(self, inputs, h):
        h = self.step(self, *inputs, h)
        return h, h


def on_the_input(m, x, done, h):
    if done.any():
        h = h * ~done[:, None]
    return m.gru(x, h)


def on_the_state(m, x, done, h):
    return m.gru(x, h / 2 if h.abs().max() > 0.5 else h)


def with_its_own_weights(m, x, done, h):
    if count := done.sum():
        h = m.rare(h / count)
    return m.gru(x, h)


def guarding_a_root(m, x, done, h):
    total = done.sum().double()
    if total > 0:
        h = m.rare(h / total) * (total * h.square() + total).sqrt()
    return m.gru(x, h)


def nested(m, x, done, h):
    if done.any():
        h = -h if done.all() else h + 1
    return m.gru(x, h) * (2 if x.mean() > 0 else 1)


def inputs(*rates):
    return [(torch.randn(B, T, H).double().requires_grad_(), torch.rand(B, T) < rate) for rate in rates]


@pytest.mark.parametrize("step", [on_the_input, on_the_state, with_its_own_weights, guarding_a_root, nested])
def test_each_way(step):
    calls = inputs(0, 0.3, 0.8, 0.5, 0)
    counts = assert_like_loop(Branching(step), calls + calls[1:2], torch.zeros(B, H).double())
    assert counts[-1] == T


@pytest.mark.parametrize("options", [{"lengths": [T, 5, 0]}, {"reverse": True}])
def test_options(options):
    assert_like_loop(Branching(on_the_input), inputs(0, 0.3, 0.3), torch.zeros(B, H).double(), **options)


def test_an_assertion_fails_at_its_step():
    def step(x, h):
        assert (h < 9.5).all(), f"reached {h.max():g}"
        return h, h + x

    x, h = torch.ones(B, 20, 1), torch.zeros(B, 1)
    assert cf.dynamic_rnn(step, x[:, :10], None, h, backend="compiled")[1].eq(10).all()
    with pytest.raises(AssertionError, match="reached 10"):
        cf.dynamic_rnn(step, x, None, h, backend="compiled")


def test_a_path_with_side_effects_runs_in_python(capsys):
    def step(x, h):
        if x.isnan().any():
            print("gap")
            return h, h
        return h + x, h + x

    x, h = torch.randn(B, 30, 2), torch.zeros(B, 2)
    for gaps in ([], [7], [0, 3, 4, 9, 20, 29]):
        x[:, gaps] = torch.nan
        got = cf.dynamic_rnn(step, x, None, h, backend="compiled")[0]
        torch.testing.assert_close(got, x.nan_to_num().cumsum(1))
        assert capsys.readouterr().out.count("gap") == x[0, :, 0].isnan().sum()


def test_a_draw_that_leads_off_the_kernel_stands():
    log = []

    def step(x, h):
        noise = torch.rand_like(h)
        if (noise > 0.95).any():
            log.append(noise.max())
        return noise, h

    x, h = torch.zeros(1, 25, 1), torch.zeros(1, 1)
    draws = torch.cat([cf.dynamic_rnn(step, x, None, h)[0] for _ in range(16)]).flatten()
    torch.testing.assert_close(torch.stack(log), draws[draws > 0.95])
    assert 10 < len(log) < 32


def test_a_comparison_with_none_is_no_branch():
    def step(x, h):
        return h, x if h == None else x + h  # noqa: E711

    x = torch.ones(B, T, 1)
    assert cf.dynamic_rnn(step, x, None, x[:, 0] * 0, backend="compiled")[1].eq(T).all()


@pytest.mark.filterwarnings("ignore:.*saved-tensor hooks")
@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_under_activation_checkpointing(rate):
    cell, h = type("Fresh", (Branching,), {})(on_the_input), torch.zeros(B, H).double()
    for x in inputs(rate, rate):
        got = checkpoint(cf.dynamic_rnn, cell, x, None, h, use_reentrant=False)
        want = cf.dynamic_rnn(cell, x, None, h, backend="reference")
        assert_close(with_gradients(got, [x[0]]), with_gradients(want, [x[0]]))


def test_a_rare_path_that_changes_the_last_output():
    def step(inputs, h):
        x, done = inputs
        if done.any():
            h[done] = 0
        return (h := h + x), h

    for _ in range(2):
        x, h = (torch.randn(B, 30, 2), (torch.arange(30) == 17).expand(B, 30)), torch.zeros(B, 2)
        assert_close(cf.dynamic_rnn(step, x, None, h, backend="compiled"), plain_loop(step, x, None, h), 1e-5)


def test_a_step_that_sets_itself_up_and_keeps_leaving_the_kernel_takes_the_plain_loop(capsys):
    def step(h, x):
        h = x if h is None else h + x
        if (x > 0).any():
            print("up")
        return h, h

    xs = torch.cat([-torch.ones(6, 2, 3), torch.ones(20, 2, 3)])
    with pytest.warns(UserWarning, match="keep failing"):
        for _ in range(6):
            assert cf.scan(step, None, xs)[1].equal(xs.cumsum(0))
    assert capsys.readouterr().out.count("up") == 6 * 20


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("result", [0, 1])
def test_what_the_paths_taken_cut_off_gets_no_gradient(result, reverse):
    weight, other = (torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def step(h, given):
        x, cut = given
        h = (h.detach() * other if cut else h * weight + x).tanh()
        return h, h * 2

    h, x = (torch.randn(*time, 3, 4, dtype=torch.float64, requires_grad=True) for time in ((), (6,)))
    for cuts in ("001010", "100100", "000000", "000001", "111111", "010000", "100001"):
        xs = x, torch.tensor([digit == "1" for digit in cuts])
        runs = (cf.scan(step, h, xs, reverse=reverse, backend=how) for how in ("compiled", "reference"))
        ends = (run[result].sum() for run in runs)
        assert_close(*(torch.autograd.grad(end, [h, x, weight, other], allow_unused=True) for end in ends))
