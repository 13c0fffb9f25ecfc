"""The drop-ins under PyTorch's tracers, transforms and modes."""

import io

import optree
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.func import functional_call, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import cellfuse as cf

pytestmark = pytest.mark.filterwarnings("error:.*plain loop")
KINDS = [
    ("LSTM", {"num_layers": 2, "proj_size": 3, "bidirectional": True}),
    ("GRU", {"batch_first": True}),
    ("RNN", {"bias": False}),
    ("RNN", {"nonlinearity": "relu"}),
]
every_kind = pytest.mark.parametrize(("kind", "args"), KINDS)
scripts = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


class Model(torch.nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        y, state = self.rnn(x)
        return y, self.rnn(x, state)[1]


class PackedModel(Model):
    def forward(self, x: PackedSequence):
        y, state = self.rnn(x)
        return y, self.rnn(x, state)[1]


class Residual(cf.nn.GRU):
    def forward(self, x, hx=None):
        y, h = super().forward(x, hx)
        return y + x, h


def pair(kind, args):
    ours, theirs = (getattr(package, kind)(6, 5, **args).double() for package in (cf.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, torch.randn(7, 8, 6).double()


@scripts
@every_kind
def test_scripting_leaves_the_original_alone(kind, args):
    ours, theirs, x = pair(kind, args)
    packed = pack_padded_sequence(x, [2, 7, 1, 4, 7, 3, 3, 5], enforce_sorted=False)
    for wrapper, examples in ((Model, [x, x[0]]), (PackedModel, [packed])):
        model, file = wrapper(ours), io.BytesIO()
        torch.jit.save(torch.jit.script(model), file)
        scripted = torch.jit.load(io.BytesIO(file.getvalue()))
        assert model.rnn is ours and list(scripted.state_dict()) == list(model.state_dict())
        for example in examples:
            assert_close(*(optree.tree_leaves(m(example)) for m in (scripted, wrapper(theirs))))


@scripts
def test_scripting_checks_the_state():
    class Started(Model):
        def forward(self, x, h):
            return self.rnn(x, h)

    with pytest.raises(torch.jit.Error, match="Expected hidden size"):
        torch.jit.script(Started(cf.nn.GRU(6, 5)))(torch.zeros(7, 4, 6), torch.zeros(1, 3, 5))


@scripts
def test_scripting_never_drops_the_forward_of_a_subclass():
    class Renamed(cf.nn.LSTM):
        pass

    model, x = Model(Renamed(6, 6)), torch.randn(7, 4, 6)
    assert_close(torch.jit.script(model)(x), model(x))
    with pytest.raises(RuntimeError, match="super"):  # as for a subclass of torch.nn.GRU
        torch.jit.script(Model(Residual(6, 6)))


@scripts
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@every_kind
def test_jit_trace_serves_other_lengths(kind, args):
    ours, theirs, x = pair(kind, args)
    assert_close(torch.jit.trace(ours, x[:2, :2])(x), theirs(x))


@every_kind
def test_graphs_of_fx_hold_the_layers_work(kind, args):
    ours, theirs, x = pair(kind, args)
    model, want = Model(ours.requires_grad_(False)), Model(theirs)(x)
    assert_close(torch.fx.symbolic_trace(model)(x), want)
    assert_close(make_fx(model)(torch.randn_like(x))(x), want)


def test_fx_runs_a_subclass_and_its_hooks_once():
    model, x = Model(Residual(6, 6)), torch.randn(7, 4, 6)
    model.rnn.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


@every_kind
def test_flops_are_counted(kind, args):
    *modules, x = pair(kind, args)
    counts = []
    for module in modules:
        with FlopCounterMode(display=False) as counter:
            module(x)[0].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@every_kind
def test_fake_and_meta_tensors_get_their_shapes(kind, args):
    ours, theirs, x = pair(kind, args)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = ours(mode.from_tensor(x))
    results = fake, ours.to("meta")(x.to("meta")), theirs(x)
    first, *others = ([t.shape for t in optree.tree_leaves(result)] for result in results)
    assert others == [first, first]


@every_kind
def test_function_transforms(kind, args):
    *modules, x = pair(kind, args)

    def transformed(module):
        def loss(weights):
            return functional_call(module, weights, x)[0].square().sum()

        return grad(loss)(dict(module.named_parameters())), jvp(module, (x,), (x.cos(),))

    assert_close(*map(transformed, modules))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients():
    lstm, x = cf.nn.LSTM(4, 8, batch_first=True), torch.randn(5, 12, 4, requires_grad=True)
    want = torch.stack([torch.autograd.grad(lstm(row[None])[0].sum(), lstm.weight_hh_l0)[0] for row in x])

    def loss(weights, row):
        return functional_call(lstm, weights, row[None])[0].sum()

    mapped = vmap(grad(loss), (None, 0))(dict(lstm.named_parameters()), x)
    call_for_per_sample_grads(lstm, batch_size=5)(x)[0].sum().backward()
    assert_close([mapped["weight_hh_l0"], lstm.weight_hh_l0.grad_sample], [want, want])


@every_kind
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_needs_no_state_of_its_own_for_each_sample(kind, args):
    layer, x = getattr(cf.nn, kind)(4, 8, **args), torch.randn(3, 2, 4)
    gradient = grad(lambda row, state: layer(row, state)[0].sum())
    for state in (None, layer(x[0])[1]):
        assert_close(vmap(gradient, (0, None))(x, state), torch.stack([gradient(row, state) for row in x]))


@every_kind
def test_per_sample_gradients_with_resets(kind, args):
    if "proj_size" in args and torch.__version__ < "2.13":
        pytest.skip("PyTorch's expanded weights take no projection")
    layer = getattr(cf.nn, kind)(4, 8, **args | {"batch_first": True})
    x, reset, weights = torch.randn(3, 5, 4), torch.rand(3, 5) < 0.3, list(layer.parameters())
    call_for_per_sample_grads(layer, batch_size=3)(x, reset=reset)[0].sum().backward()
    layer.backend = "reference"
    for row in range(3):
        want = torch.autograd.grad(layer(x[row], reset=reset[row])[0].sum(), weights)
        assert_close([weight.grad_sample[row] for weight in weights], want)


def test_an_explicit_backend_raises_where_auto_falls_back():
    ours, _, x = pair("GRU", {})
    ours.backend = "compiled"
    with FlopCounterMode(display=False), pytest.raises(cf.NotCompilable):
        ours(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_dynamic_quantisation_treats_a_drop_in_as_torchs_layer():
    from torch.ao.quantization import quantize_dynamic

    for kind in ("LSTM", "GRU"):
        ours, theirs, x = (part.float() for part in pair(kind, {}))
        assert_close(*(quantize_dynamic(Model(m))(x) for m in (ours, theirs)), rtol=0, atol=0)
        assert quantize_dynamic(Model(ours), {torch.nn.Linear}, inplace=True).rnn is ours
    assert type(quantize_dynamic(Model(Residual(6, 6))).rnn) is Residual
    assert isinstance(ours, cf.nn.GRU) and not isinstance(theirs, cf.nn.GRU)
