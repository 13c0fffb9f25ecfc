"""What a captured step may read and write, and which gradients it gives."""

import io

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import cellfuse as cf

pytestmark = pytest.mark.filterwarnings("ignore")


def one_graph(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


class Normed(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.mean, self.var = norm, nn.Buffer(torch.zeros(4)), nn.Buffer(torch.ones(4))

    def forward(self, xs):
        return cf.scan(lambda h, x: (self.norm(h + x, self.mean, self.var).tanh(), None), xs[0], xs)[0]


def batch_norm(x, mean, var):
    return F.batch_norm(x, mean, var, training=True)


@pytest.mark.parametrize(
    ("norm", "mode"),
    [
        (batch_norm, torch.enable_grad),
        (lambda x, mean, var: F.instance_norm(x.T[None], mean, var)[0].T, torch.no_grad),
        (lambda x, mean, var: x + mean.data.add_(1), torch.enable_grad),
        (lambda x, mean, var: x + mean[:1].add_(1), torch.inference_mode),
    ],
)
def test_one_graph_refuses_writes_that_leave_no_version(norm, mode):
    model, xs = Normed(norm), torch.randn(5, 3, 4, requires_grad=True)
    with mode(), pytest.raises(Exception, match="writes to a tensor"):
        one_graph(model)(xs)


def test_statistics_may_be_read_and_an_export_updates_them():
    reading, xs = Normed(F.batch_norm), torch.randn(5, 3, 4)
    assert_close(one_graph(reading)(xs), reading(xs))
    with pytest.warns(UserWarning, match="unrolled"):
        exported = torch.export.export(Normed(batch_norm), (xs,)).module()
    model = Normed(batch_norm)
    assert_close((exported(xs), exported.mean), (model(xs), model.mean))


def test_what_feeds_only_unused_results_has_no_gradient():
    layers = late, unused, detached = [nn.Linear(4, 4, bias=False) for _ in range(3)]

    def step(state, x):
        a, b, c = state
        return (late(x), a.tanh(), b + detached(c).detach()), (c, unused(c))

    def model(xs):
        return cf.scan(step, tuple(torch.ones(3, 3, 4)), xs)[1][0].sum()

    xs, weights = torch.randn(6, 3, 4), [layer.weight for layer in layers]
    got, want = (torch.autograd.grad(f(xs), weights, allow_unused=True) for f in (one_graph(model), model))
    assert_close(got, want)
    assert [grad is None for grad in got] == [False, True, True]


@pytest.mark.parametrize("dynamic", [True, None])
def test_floats_that_the_compiler_leaves_free(dynamic):
    class Cell(nn.Module):
        def forward(self, x, h):
            h = self.norm(self.drop(h) * self.gain + x)
            return h, h

    def model(x):
        return cf.dynamic_rnn(cell, x, None, x[:, 0], backend="compiled")[0]

    cell, x = Cell(), torch.randn(3, 6, 4)
    cell.drop, cell.norm, compiled = nn.Dropout(), nn.LayerNorm(4), one_graph(model, dynamic=dynamic)
    for cell.drop.p, cell.norm.eps, cell.gain in [(0.1, 0.1, 0.5), (0.5, 0.2, 0.7), (0.5, 0.2, 0.9)]:
        found = []
        for function in (compiled, model):
            torch.manual_seed(0)
            y = function(x)
            found.append((y, torch.autograd.grad(y.sin().sum(), cell.norm.weight)))
        assert_close(*found)


def test_onnx_takes_tensors_that_share_memory():
    class Attending(nn.Module):
        def forward(self, x):
            def step(state, _):
                h = (state[1] + (x * state[0][:, None]).mean(1) + first).tanh()
                return (h, h), h

            first = x[:, 0]
            (a, b), ys = cf.scan(step, (first, first), length=x.shape[1])
            return ys + a * b

    model, x = Attending().eval(), torch.randn(2, 9, 4)
    free = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("time")},)
    graph = torch.onnx.export(model, (torch.randn(3, 6, 4),), dynamic_shapes=free, verbose=False).model_proto
    (got,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(got), model(x))


@pytest.mark.parametrize("kind", [cf.LSTMCell, cf.SLSTMCell])
def test_a_program_that_takes_and_returns_a_named_state_is_saved(kind):
    cell, file = kind(4, 4), io.BytesIO()
    given = torch.randn(2, 4), cell.zero_state(2)
    torch.export.save(torch.export.export(cell, given), file)
    got = torch.export.load(io.BytesIO(file.getvalue())).module()(*given)
    assert_close(got, cell(*given))
    assert type(got[1]) is type(given[1])
