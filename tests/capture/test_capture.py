"""Whole models under PyTorch's exporters and `torch.compile`. Each capture takes seconds, so they are few."""

import copy
import random

import onnxruntime
import optree
import pytest
import torch
from plain_loop import with_gradients
from torch import nn
from torch.testing import assert_close

import cellfuse as cf
from cellfuse.capture import opaque

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH, TIME = torch.export.Dim("batch"), torch.export.Dim("time")
FREE = ({0: BATCH, 1: TIME}, {0: BATCH}, {0: BATCH, 1: TIME})
MIX = torch.linspace(-1, 1, 16).view(4, 4)


class Reader(cf.RNNCell):
    """A dict for its state, with the batch on the second axis of one part; ids as inputs; a global tensor."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)

    def zero_state(self, batch_size, dtype=None):
        return {"layers": torch.ones(2, batch_size, 4), "last": torch.zeros(batch_size, 4)}

    def forward(self, ids, state):
        x = cf.sequence_dropout(self.table(ids), 0.5, self.training)
        layers = torch.tanh(state["layers"].flip(0) @ MIX + x * state["last"])
        return layers[0], {"layers": layers, "last": x}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = Reader()

    def forward(self, ids, lengths, reset):
        y, state = cf.dynamic_rnn(self.cell, ids, lengths, reverse=True, reset=reset, backend="compiled")
        return y, state["layers"]


def batch(rows, steps):
    lengths = torch.arange(steps, steps - 2 * rows, -2).clamp(min=0)
    ids = torch.randint(5, (rows, steps)).where(torch.arange(steps) < lengths[:, None], -100)
    return ids, lengths, torch.rand(rows, steps) < 0.2


def test_onnx_leaves_batch_and_time_free():
    class Stacked(Model):
        def forward(self, ids, lengths, reset):
            y, state = super().forward(ids, lengths, reset)
            for layer in self.layers:
                y = y + layer(y)[0]
            return y, state

    model = Stacked()
    layers = nn.LSTM(4, 2, bidirectional=True), nn.GRU(4, 4, bias=False), nn.RNN(4, 4, nonlinearity="relu")
    model.layers = cf.convert(nn.ModuleList(layers))
    for layer in layers:
        layer.batch_first = True
    graph = torch.onnx.export(model.eval(), batch(3, 6), dynamic_shapes=FREE, verbose=False).model_proto
    loops = [node.op_type for node in graph.graph.node if node.op_type in ("Scan", "LSTM", "GRU", "RNN")]
    assert loops == ["Scan", "LSTM", "LSTM", "GRU", "RNN"]
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for given in (batch(7, 11), batch(1, 1)):
        got = session.run(None, {i.name: t.numpy() for i, t in zip(session.get_inputs(), given, strict=True)})
        assert_close(tuple(map(torch.from_numpy, got)), model(*given))


def test_strict_export_leaves_batch_and_time_free():
    class Topped(Model):
        def forward(self, ids, lengths, reset):
            return cf.dynamic_rnn(self.top, super().forward(ids, lengths, reset)[0])

    model = Topped().eval()
    model.top = nn.GRUCell(4, 4)
    exported = torch.export.export(model, batch(3, 6), dynamic_shapes=FREE, strict=True).module()
    ids, lengths, reset = batch(7, 11)
    assert_close(exported(ids, lengths, reset), model(ids, lengths, reset))
    with pytest.raises(RuntimeError, match="sequence_length is out of range"):
        exported(ids, lengths + 1, reset)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_jit_trace_takes_other_values_of_lengths():
    model, given = Model().eval(), batch(5, 6)
    assert_close(torch.jit.trace(model, batch(3, 6), check_trace=False)(*given), model(*given))


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count = step, nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.last = x[:, 0]
        return cf.dynamic_rnn(lambda x, h: 2 * (self.step(self, x) + h,), x, None, x[:, 0])[0]


def rebinding(model, x):
    model.last = model.last * x
    return model.last


@pytest.mark.parametrize("step", [rebinding, lambda model, x: x * model.count.add_(1)])
def test_a_step_with_effects_is_unrolled_or_refused(step):
    model, x = Stateful(step), torch.randn(2, 4, 3)
    with pytest.warns(UserWarning, match="unrolled"):
        exported = torch.export.export(copy.deepcopy(model), (-x,)).module()
    assert_close(exported(x), model(x))
    with pytest.raises(Exception, match=r"side effect|writes to a tensor"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(x)


@pytest.mark.parametrize(
    "step", [lambda model, x: x * random.uniform(0, 1), lambda model, x: x if x.sum() > 0 else -x]
)
def test_one_graph_never_takes_a_step_that_python_varies(step):
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=r"random|branching"):
        torch.compile(Stateful(step), backend="aot_eager", fullgraph=True)(torch.randn(2, 4, 3))


def test_one_graph_runs_the_kernels_and_keeps_nothing():
    model, given, found = Model(), batch(3, 6), []
    for function in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        results, gradients = with_gradients(function(*given), list(model.parameters()))
        found.append(optree.tree_map(torch.Tensor.detach, (results, gradients)))
    assert_close(*found)
    assert len(opaque._histories) == 1
    del results
    assert not opaque._histories


class Growth(nn.Module):
    def forward(self, x):
        def step(c, x):
            """It is not defined after the end."""
            return c + x.sum(), x * (9 - c).sqrt()

        total, ys = cf.scan(step, x.new_zeros(()), x, reverse=True, until=lambda c: c > 9)
        return ys, cf.scan(lambda c, _: (c / 2, None), total, length=x.shape[0])[0]


@pytest.mark.parametrize("route", ["export", "compile"])
def test_scan_with_until_and_with_a_free_length(route):
    model = Growth()
    if route == "export":
        graph = torch.export.export(
            model, (torch.rand(5, 3),), dynamic_shapes=({0: TIME, 1: BATCH},)
        ).module()
    else:
        graph = torch.compile(model, backend="aot_eager", fullgraph=True)
    for x in (torch.rand(9, 4), torch.rand(9, 4) / 9):
        results = [f(x.requires_grad_()) for f in (graph, model)]
        assert_close(*((ys, end, torch.autograd.grad(ys.sin().sum() + end, x)) for ys, end in results))


def test_one_graph_refuses_a_step_that_writes_to_its_state():
    def model(x):
        return cf.scan(lambda c, x: (c.add_(x), c.sin()), torch.zeros(3), x)

    with torch.no_grad(), pytest.raises(Exception, match="writes to a tensor"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(4, 3))


def test_per_sample_gradients_with_lengths():
    cell, x, lengths = cf.GRUCell(3, 4), torch.randn(3, 4, 3, requires_grad=True), torch.tensor([1, 4, 0])
    gradient = torch.func.vmap(torch.func.grad(lambda x, n: cf.dynamic_rnn(cell, x[None], n[None])[0].sum()))
    want = torch.autograd.grad(cf.dynamic_rnn(cell, x, lengths, backend="reference")[0].sum(), x)[0]
    assert_close(gradient(x, lengths), want)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        gradient(x, lengths + 1)
