import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import cellfuse as cf


class Residual(nn.GRU):
    def forward(self, x, scale=2.0):
        return scale * x + super().forward(x)[0]


class Renamed(nn.LSTM):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(6, 6, 2), nn.RNN(6, 6, nonlinearity="relu"), Renamed(6, 6)])
        self.residual, self.again = Residual(6, 6), self.layers[0]

    def forward(self, x):
        for layer in (*self.layers, self.again):
            x = layer(x)[0]
        return self.residual(x)


def results(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))


@pytest.fixture
def driver_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(cf.nn, "dynamic_rnn", lambda *a, **k: calls.append(a) or cf.dynamic_rnn(*a, **k))
    return calls


def test_there_and_back_with_hooks_and_parametrisations(driver_calls):
    model, x = Model().double(), torch.randn(9, 3, 6).double()
    model.layers[1].register_forward_hook(lambda _, given, result: (-result[0], result[1]))
    for layer in (model.again, model.residual):
        parametrizations.weight_norm(layer, "weight_hh_l0")
    twin, parameters, want = copy.deepcopy(model), list(model.parameters()), results(model, x)
    for change, count in [(cf.convert, 5), (cf.convert, 5), (cf.revert, 0), (cf.convert, 5)]:
        driver_calls.clear()
        assert change(model) is model and isinstance(model.residual, Residual)
        assert_close([results(model, x), results(twin, x)], [want, want])
        assert len(driver_calls) == count and repr(model) == repr(twin)
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        model.load_state_dict(twin.state_dict())
    assert type(parametrize.remove_parametrizations(model.again, "weight_hh_l0")) is cf.nn.LSTM
    assert list(map(type, cf.revert(model).layers)) == [nn.LSTM, nn.RNN, Renamed]
    assert not any(isinstance(layer, cf.nn.DropIn) for layer in model.modules())


def test_copies_stay_converted(driver_calls):
    model, x = Model(), torch.randn(9, 3, 6)
    want = model(x)
    cf.convert(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(x), want)
    assert len(driver_calls) == 10


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_converted_model_can_be_scripted():
    class Scripted(nn.Module):
        def forward(self, x):
            return self.second(self.first(x)[0])[0]

    scripted, x, file = Scripted(), torch.randn(9, 3, 6), io.BytesIO()
    scripted.first, _, scripted.second = Model().layers
    want = scripted(x)
    torch.jit.save(torch.jit.script(cf.convert(scripted)), file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), want)


def test_a_forward_that_was_wrapped_on_the_instance_follows(driver_calls):
    layer, x = nn.GRU(6, 6), torch.randn(9, 3, 6)
    layer.wrapped, layer.forward = layer.forward, lambda x: 2 * layer.wrapped(x)[0]
    want = layer(x)
    assert_close([cf.convert(layer)(x), cf.revert(layer)(x)], [want, want])
    assert len(driver_calls) == 1


def test_a_subclass_keeps_one_set_of_class_attributes(driver_calls):
    class Counting(nn.GRU):
        calls = 0

        @classmethod
        def count(cls):
            cls.calls += 1

        def forward(self, x):
            self.count()
            return type(self).__name__, super().forward(x)

    assert cf.convert(Counting(6, 6))(torch.randn(9, 3, 6))[0] == "Counting"
    assert Counting.calls == len(driver_calls) == 1


def test_what_a_drop_in_would_change_is_left_alone():
    class Halving(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return hx / 2

    class Configured(nn.GRU):
        backend = "remote"

    class Listed(nn.GRU):
        def __init_subclass__(cls, name):
            listed[name] = cls

    listed = {}

    class Entry(Listed, name="entry"):
        pass

    class Upward(nn.GRU):
        @torch.no_grad()
        def forward(self, x):
            return super(self.__class__, self).forward(x)

    class Exact(nn.GRU):
        is_exact = property(lambda self: type(self) is Exact)

    for kind in (Halving, Configured, Entry, Upward, Exact):
        with pytest.warns(UserWarning, match=f"{kind.__name__} stays"):
            assert type(cf.convert(kind(6, 6))) is kind
    assert listed == {"entry": Entry}
    with pytest.raises(TypeError, match="pass the attribute"):
        cf.convert([nn.GRU(6, 6)])
