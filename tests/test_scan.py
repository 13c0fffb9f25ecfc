"""`scan` beside the loop that its contract describes."""

import optree
import pytest
import torch
from plain_loop import assert_close, with_gradients

import cellfuse as cf
from cellfuse.frontend.plain_loop import PlainLoop


def loop(f, carry, xs=None, length=None, reverse=False, until=None):
    ys = []
    for t in range(length or len(optree.tree_leaves(xs)[0]))[:: -1 if reverse else 1]:
        carry, y = f(carry, optree.tree_map(lambda x, t=t: x[t], xs))
        ys.append(y)
        if until and torch.as_tensor(until(carry)).all():
            break
    return carry, optree.tree_map(lambda *steps: torch.stack(steps), *ys[:: -1 if reverse else 1])


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64).div(2).requires_grad_()


def assert_scans(f, init, xs=None, weights=(), **options):
    sources = [t for t in (*optree.tree_leaves((init, xs)), *weights) if t.requires_grad]
    want = with_gradients(loop(f, init, xs, **options), sources)
    assert_close(with_gradients(cf.scan(f, init, xs, backend="compiled", **options), sources), want)
    with pytest.MonkeyPatch.context() as patch:  # now it is known, and no step runs in Python
        patch.setattr(PlainLoop, "advance", None)
        assert_close(with_gradients(cf.scan(f, init, xs, backend="compiled", **options), sources), want)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch", [(), (5,), (4,), (2, 3)])
def test_any_batch_axes(batch, reverse):
    w = rand(4, 4)
    assert_scans(
        lambda h, x: (h := (h @ w + x).tanh(), h.sum(-1)),
        rand(*batch, 4),
        rand(6, *batch, 4),
        [w],
        reverse=reverse,
    )


def test_the_batch_is_found_on_any_axis():
    w = rand(3, 3)
    assert_scans(lambda h, x: (h := (w @ h).sin() * x, {"h": h, "t": h.T}), rand(3, 7), rand(6, 7), [w])


def test_inputs_that_the_rows_share():
    def euler(y, step):
        t, dt = step
        return y + dt * (torch.cos(t) - y), y

    assert_scans(euler, rand(5, 2), (rand(8), rand(8)))


def test_without_inputs_or_outputs():
    rate = rand()
    assert_scans(lambda x, _: (rate * x * (1 - x), None), rand(), None, [rate], length=9)


def test_a_number_that_becomes_a_tensor():
    def add(total, x):
        total += x * 2
        return total * 1, 1 / total

    xs = rand(7, 2).detach()
    for _ in range(3):
        assert_close(cf.scan(add, 0, xs, backend="compiled"), loop(add, 0, xs))


def test_a_python_counter_stays_one():
    with pytest.warns(match="Python number"):
        count, ys = cf.scan(lambda count, x: (count + 1, x * 2**-count), 0, torch.ones(7))
    assert count == 7 and ys.tolist() == [2**-t for t in range(7)]


def test_a_call_that_recurs():
    w, calls = rand(4, 4), [(rand(*batch, 4), rand(6, *batch, 4)) for batch in ((), (3,))]
    for h, xs in calls * 3:
        assert_scans(lambda h, x: (h := (h @ w + x).tanh(), h[..., 0]), h, xs, [w])


@pytest.mark.parametrize("tolerance", [1e-2, 1e-5, 0])
def test_until(tolerance):
    def relax(carry, _):
        x = 0.8 * carry[0] + 0.2 * (a / carry[0])
        return (x, (x - carry[0]).abs()), x

    a = rand(3, 2).detach().exp().requires_grad_()
    ones = torch.ones(3, 2, dtype=torch.float64)
    assert_scans(relax, (ones, ones * 9), None, [a], length=40, until=lambda carry: carry[1] < tolerance)


@pytest.mark.parametrize("reverse", [False, True])
def test_until_on_inputs(reverse):
    xs = rand(60, 2).detach().abs().requires_grad_()
    assert_scans(lambda s, x: (s + x, s), rand(2), xs, until=lambda s: (s > 9).all(), reverse=reverse)


def test_until_alone_ends_the_loop():
    def collatz(n, _):
        return (n := torch.where(n % 2 == 0, n // 2, 3 * n + 1)), n

    last, path = cf.scan(collatz, torch.tensor(27), until=lambda n: n == 1, backend="compiled")
    assert (last, len(path), path.max()) == (1, 111, 9232)


def test_no_step_runs_after_the_end():
    table, log = torch.arange(20.0), []
    assert cf.scan(lambda i, _: (i + 1, table[i]), torch.tensor(0), length=99, until=lambda i: i == 20)[
        1
    ].equal(table)
    with pytest.warns(match="log"):
        cf.scan(lambda i, _: (i + 1, log.append(1)), torch.tensor(0), length=99, until=lambda i: i == 7)
    assert len(log) == 7


def test_no_steps():
    carry, ys = cf.scan(lambda h, x: (h + x, h[:2]), torch.ones(3), torch.ones(0, 3))
    assert carry.equal(torch.ones(3)) and ys.shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "xs, length or until"),
        ({"xs": torch.ones(3), "length": 4}, r"\[4, 3\]"),
        ({"xs": [1.0, 2.0]}, "not a float"),
        ({"length": 2, "f": lambda c, x: c}, "the pair"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cf.scan(**{"f": lambda c, x: (c, x), "init": torch.ones(())} | arguments)


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_an_answer_whose_shape_changes():
    init, options = torch.tensor([9.0, 3.0, 1.0]), {"length": 20, "until": lambda c: c[c > 0] < 2}
    assert_close(*(run(lambda c, _: (c - 1, c), init, **options) for run in (cf.scan, loop)))


def test_an_infinite_gradient_reaches_only_the_maximum():
    xs, init = torch.zeros(6, 3, requires_grad=True), torch.tensor([-1.0, -2.0, 0.0])
    results = (run(lambda c, x: (c + x, c.max()), init, xs) for run in (cf.scan, loop))
    assert_close(*(torch.autograd.grad(c.sum() + ys.sqrt().sum(), xs) for c, ys in results))
