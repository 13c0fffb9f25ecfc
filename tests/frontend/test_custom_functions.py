"""Custom autograd Functions compile with their own gradients, and their backward passes never run unasked."""

import pytest
import torch
from plain_loop import assert_close, assert_compiles, plain_loop, with_gradients
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from user_cells import Formula, H, I

import cellfuse as cf

LOG, COUNT = [], torch.zeros(())


class Spike(Function):
    slope = 5.0

    @staticmethod
    def forward(ctx, v, scale=1.0):
        ctx.save_for_backward(v)
        ctx.scale = scale
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        (v,) = ctx.saved_tensors
        return ctx.scale * g / (Spike.slope * v.abs() + 1) ** 2, None


class Box(Function):
    @staticmethod
    def forward(v, width):
        return v.gt(0).to(v)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        v, width = ctx.saved_tensors
        g = g.clone()
        g[v.abs() > width.abs() * 2] = 0
        return g, None


class Threshold(Function):
    @staticmethod
    def forward(ctx, v, threshold):
        ctx.gap = v - threshold
        return (ctx.gap > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        g = g * torch.exp(-(ctx.gap**2))
        return g, -g.sum(0)


class Gates(Function):
    @staticmethod
    def forward(ctx, a):
        s, t = a.sigmoid(), a.tanh()
        ctx.save_for_backward(s, t)
        ctx.mark_non_differentiable(mask := a > 0)
        return s, mask, t

    @staticmethod
    def backward(ctx, gs, unused, gt):
        s, t = ctx.saved_tensors
        return gs * s * (1 - s) + gt * (1 - t * t)


def with_backward(backward):
    methods = {"forward": staticmethod(lambda ctx, t: t), "backward": staticmethod(backward)}
    return type("Custom", (Function,), methods).apply


clip, reverse = with_backward(lambda ctx, g: g.clamp(-0.1, 0.1)), with_backward(lambda ctx, g: -g)


def gates(m, x, h):
    s, mask, t = Gates.apply(m.z(x, h))
    return s * t + mask


STEPS = {
    "old style": lambda m, x, h: m.z(x, h) - Spike.apply(h + m.inp(x), 2.0),
    "new style": lambda m, x, h: m.z(x, h) * Box.apply(m.z(x, h), m.v),
    "learnt threshold": lambda m, x, h: h / 2 + Threshold.apply(m.z(x, h), m.v),
    "several results": gates,
    "clipped twice": lambda m, x, h: clip(z := m.z(x, h)) + 3 * clip(z),
    "on a weight": lambda m, x, h: m.inp(x) + h @ reverse(m.W),
}


def arguments():
    return torch.randn(3, 5, I).double(), torch.randn(3, H).double()


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_compiles(step):
    x, h = arguments()
    assert_compiles(Formula(step).double(), x, [5, 2, 4], h)


def test_a_changed_slope_takes_effect(monkeypatch):
    cell, (x, h) = Formula(STEPS["old style"]).double(), arguments()
    assert_compiles(cell, x, state=h)
    monkeypatch.setattr(Spike, "slope", 1.0)
    assert_compiles(cell, x, state=h)


@pytest.mark.parametrize("name", ["old style", "several results"])
def test_second_derivatives(name):
    cell, (x, h) = Formula(STEPS[name]).double(), arguments()
    found = []
    for y, _ in (cf.dynamic_rnn(cell, x, None, h, backend="compiled"), plain_loop(cell, x, None, h)):
        (g,) = torch.autograd.grad(y.square().sum(), cell.rec.weight, create_graph=True)
        found.append(torch.autograd.grad(g.square().sum(), cell.inp.weight))
    assert_close(*found)


def logs(ctx, g):
    LOG.append(1)
    return g


def counts(ctx, g):
    COUNT.add_(1)
    return g


def prints(ctx, g):
    print("backward")
    return g


def notes(ctx, g):
    Spike.seen = getattr(Spike, "seen", 0) + 1
    return g


@pytest.mark.parametrize(
    "backward", [logs, counts, prints, notes, lambda ctx, g: g + 1, lambda ctx, g: g * torch.rand_like(g)]
)
def test_other_backward_passes_run_only_when_asked(backward, capsys):
    function, (x, h) = with_backward(backward), arguments()
    cell, found = Formula(lambda m, x, h: function(m.z(x, h))).double(), []
    for run in (lambda: plain_loop(cell, x, None, h), lambda: cf.dynamic_rnn(cell, x, None, h)):
        LOG.clear(), COUNT.zero_(), torch.manual_seed(0)
        Spike.seen = 0
        with pytest.warns(match="backward pass of `Custom`") if found else torch.enable_grad():
            results = with_gradients(run(), [cell.rec.weight])
        found.append((results, torch.tensor([len(LOG), COUNT, Spike.seen, len(capsys.readouterr().out)])))
    assert_close(*found)


def test_a_clipped_weight_falls_back():
    cell, (x, h) = Formula(lambda m, x, h: m.inp(x) + h @ clip(m.W)).double(), arguments()
    assert "not linear" in cf.explain(cell, x, None, h)


def test_a_missing_gradient_is_not_taken_for_zeros():
    class Twice(Function):
        @staticmethod
        def forward(ctx, t):
            ctx.set_materialize_grads(False)
            return t.clone(), t.clone()

        @staticmethod
        def backward(ctx, a, b):
            return a if b is None else (a + b) / 2

    cell, (x, h) = Formula(lambda m, x, h: Twice.apply(m.z(x, h))[0]).double(), arguments()
    with pytest.warns(match="missing gradient"):
        got = with_gradients(cf.dynamic_rnn(cell, x, None, h), [cell.rec.weight])
    assert_close(got, with_gradients(plain_loop(cell, x, None, h), [cell.rec.weight]))


class Scaled(Function):
    @staticmethod
    def forward(ctx, t, gain=2.0):
        return t

    @staticmethod
    def backward(ctx, g):
        return 3 * g


@pytest.mark.filterwarnings("ignore:.*plain loop")
@pytest.mark.parametrize(
    "use",
    [
        lambda a, b: Scaled.apply(a) + b,
        lambda a, b: sum(map(Scaled.apply, [a, b])),
        lambda a, b: torch.add(*map(Scaled.apply, [a, b])),
        lambda a, b: sum(map(Scaled.apply, [a])) + b,
    ],
)
def test_defaults_and_calls_from_native_code(use):
    cell, (x, h) = Formula(lambda m, x, h: use(m.z(x, h), m.rec(h).sin()).tanh()).double(), arguments()
    runs = cf.dynamic_rnn(cell, x, None, h), plain_loop(cell, x, None, h)
    assert_close(*(with_gradients(results, [cell.rec.weight]) for results in runs))


def test_a_function_in_the_first_steps_makes_no_zeros_of_a_missing_gradient():
    total = None

    def step(h, x):
        nonlocal total
        total = x if total is None else total + x
        return Scaled.apply(h).sin(), total

    h, xs = torch.ones(3, 4, requires_grad=True), torch.ones(8, 3, 4, requires_grad=True)
    last, ys = cf.scan(step, h, xs, backend="compiled")
    assert torch.autograd.grad(ys.sum(), [h, xs], allow_unused=True, retain_graph=True)[0] is None
    assert torch.autograd.grad(last.sum(), h)[0].all()
