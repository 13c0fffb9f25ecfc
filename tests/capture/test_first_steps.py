"""One traced step stands only for steps that do the same. Each model is compared with its Python loop."""

import onnxruntime
import optree
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cellfuse as cf

pytestmark = pytest.mark.filterwarnings("ignore")
FREE = ({0: torch.export.Dim("time"), 1: torch.export.Dim("batch")},)


def loop(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.a, self.b = body, nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, scan=cf.scan):
        return self.body(self, scan, x)


def one_graph(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def by_identity(m, scan, x):
    """The first two steps differ from the rest, and from each other."""

    def step(carry, u):
        a, b = carry
        return (m.a(a) + u, a), u if a is b else a if b is first else a - b

    first = x[0] * 2
    return scan(step, (first, first), x)


def by_requires_grad(m, scan, x):
    def step(h, u):
        if h.requires_grad:
            h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        h = (m.a(h) + u + (1 if h.requires_grad else 0)).tanh()
        return h, h

    return scan(step, x[0], x), scan(step, m.b(x[0]), x)


def from_none(m, scan, x):
    return scan(lambda h, u: (m.b(u) if h is None else m.a(h) + u, u), None, x)


def refilling(m, scan, x):
    def step(carry, u):
        carry["h"] = m.a(init["h"]) + u
        return carry, u

    init = {"h": x[0]}
    return scan(step, init, x), init


def nested(m, scan, x):
    """`b` feeds only a result that is dropped."""

    def step(h, u):
        (h, _), _ = scan(lambda c, v: ((m.a(c[0]) + v, m.b(c[1])), v), (h, h), u.expand(2, -1, -1))
        return h, h

    return scan(step, x[0], x)


def too_short(m, scan, x):
    """`b` would reach the third output."""
    return scan(lambda c, u: ((m.b(u), c[0] * 2), m.a(c[1])), (x[0], x[1]), x[:2])[1]


def transformed(m, scan, x):
    return torch.func.vmap(torch.func.grad(lambda x: from_none(m, scan, x)[0].sin().sum()), 1)(x)


@pytest.mark.parametrize("body", [by_identity, by_requires_grad, refilling, nested, too_short, transformed])
def test_one_graph_gives_the_loops_values_and_gradients(body):
    if body is by_requires_grad and torch.__version__ < "2.13":
        pytest.skip("Dynamo cannot put a hook on a tensor from outside the step")
    model, x, found = Model(body), torch.randn(5, 2, 3), []
    for results in (one_graph(model)(x), model(x, loop)):
        total = sum(t.sin().sum() for t in optree.tree_leaves(results))
        found.append((results, torch.autograd.grad(total, list(model.parameters()), allow_unused=True)))
    assert_close(*found)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs())


def test_a_first_state_without_a_gradient_needs_no_step_of_its_own():
    def body(m, scan, x):
        return scan(lambda v, u: (m.a(u) - Spike.apply(v - 1), m.b(u).detach()), x[0], x)[0]

    x = torch.randn(5, 2, 3)
    exported = torch.export.export(Model(body), (x,)).module()
    exported(x).sum().backward()
    assert exported.a.weight.grad.any() and exported.b.weight.grad is None
    graph = exported.graph
    assert [str(node.target) for node in graph.nodes if "linear" in node.name or node.name == "scan"] == [
        "scan"
    ]


def test_onnx_takes_a_layer_in_a_step_and_fewer_steps_than_differ():
    def body(m, scan, x):
        return by_identity(m, scan, x), scan(lambda h, u: m.gru(u[None], h)[::-1], None, x)

    model = Model(body).eval()
    model.gru = nn.GRU(3, 3).eval()
    graph = torch.onnx.export(model, (torch.randn(5, 2, 3),), dynamic_shapes=FREE, verbose=False).model_proto
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for x in (torch.randn(1, 4, 3), torch.randn(2, 1, 3), torch.randn(7, 3, 3)):
        got = map(torch.from_numpy, session.run(None, {"x": x.numpy()}))
        assert_close(list(got), optree.tree_leaves(model(x, loop)))


@torch.no_grad()
def test_an_export_takes_sizes_that_happen_to_agree():
    lstm, x = cf.nn.LSTM(3, 8, num_layers=2, proj_size=4), torch.randn(7, 4, 3)
    assert_close(torch.export.export(lstm, (torch.randn(5, 2, 3),), dynamic_shapes=FREE).module()(x), lstm(x))


def schedule():
    for k in range(99):
        yield k // 9


@pytest.mark.parametrize("make", [schedule, lambda: iter(range(9)), lambda: iter({0: 0, 1: 1, 2: 2})])
def test_a_step_that_advances_an_iterator_is_refused(make):
    def body(m, scan, x):
        scales = [make()]
        return scan(lambda h, u: (h + u * scales[0].__next__(), h), x[0], x)

    with pytest.raises(Exception, match=r"advances an iterator|side effect"):
        one_graph(Model(body))(torch.ones(3, 2))


def alternating(m, scan, x):
    a = x[0]
    return scan(lambda c, u: ((c[1], c[0]), u if c[0] is a else -u), (a, x[1]), x)


def hooking(m, scan, x):
    def step(h, u):
        m.a.bias.register_hook(lambda grad: grad * 2)
        return m.a(h), u

    return scan(step, x[0], x)


@pytest.mark.parametrize(("body", "reason"), [(alternating, "keep differing"), (hooking, "puts a hook")])
def test_steps_that_no_graph_stands_for_are_refused(body, reason):
    with pytest.raises(Exception, match=reason):
        one_graph(Model(body))(torch.randn(5, 2, 3))


def test_an_exported_loop_that_ends_among_its_first_steps_has_finite_gradients():
    class Roots(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(3))

        def forward(self, xs):
            def step(h, x):
                return (h := x * self.gain if h is None else h.sqrt() * self.gain + x), h

            return cf.scan(step, None, xs)[1]

    model, free = Roots(), ({0: torch.export.Dim("time")},)
    exported = torch.export.export(model, (torch.rand(5, 2, 3),), dynamic_shapes=free).module()
    for xs in (-torch.ones(1, 2, 3), torch.rand(4, 2, 3)):
        torch.testing.assert_close(*(torch.autograd.grad(m(xs).sum(), m.gain) for m in (exported, model)))
