"""`explain`, `check` and `freeze` on drop-ins and whole models."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cellfuse as cf


class Reader(nn.Module):
    """No `RNNCell`: it declares nothing, and is given its context from outside."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRUCell(8, 8)

    def forward(self, x, h):
        h = self.gru(x * self.context, h)
        return h, h


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.LSTM(4, 4, batch_first=True, bidirectional=True)
        self.reader, self.last = Reader(), nn.GRUCell(8, 8)

    def forward(self, x, lengths):
        y = self.encoder(x)[0]
        self.reader.context = y.mean(1)
        y, h = cf.dynamic_rnn(self.reader, y, lengths, y[:, 0])
        return cf.dynamic_rnn(self.last, y)[0], self.last(h)


@pytest.fixture
def given():
    return torch.randn(3, 9, 4), torch.tensor([9, 2, 5])


def test_explain_gives_each_recurrence_a_line(given):
    model, compiled = Model(), "is compiled for cpu in torch.float32"
    assert cf.explain(model, *given).splitlines() == [
        f"reader: Reader {compiled}",
        f"last: GRUCell {compiled}",
        "encoder: LSTM runs PyTorch's own kernel. cf.convert(model) makes it a drop-in",
    ]
    model.last.register_forward_hook(lambda _, x, h: h * random.random())
    with pytest.warns(UserWarning, match="plain loop"):
        lines = cf.explain(cf.convert(model), given[0], lengths=given[1]).splitlines()
    assert lines[:2] == [f"encoder: the step {compiled}", f"encoder (2): the step {compiled}"]
    assert lines[3].startswith("last: GRUCell falls back") and "random" in lines[3]
    assert cf.explain(model.encoder, given[0]).startswith(f"LSTM: the step {compiled}")
    assert "a single step" in cf.explain(model.encoder, given[0][:, :1])
    assert "loop" in cf.explain(model.reader, torch.randn(3, 9, 8), None, torch.zeros(3, 8))


def test_check_covers_each_recurrence(given):
    model = cf.convert(Model())
    errors = cf.check(model, *given)
    assert {name.partition(":")[0] for name in errors} == {"encoder", "encoder (2)", "reader", "last"}
    assert errors["last: gradient of cell.weight_hh"] < 1e-5
    assert all(p.grad is None for p in model.parameters())
    with pytest.raises(cf.NotCompilable, match=r"nothing to check.*cf\.convert"):
        cf.check(nn.GRU(4, 4), given[0])
    model.last.register_forward_hook(lambda _, x, h: h * random.random())
    with pytest.raises(cf.NotCompilable, match=r"^last: "), pytest.warns(UserWarning, match="plain loop"):
        cf.check(model, *given)


@pytest.mark.parametrize("tool", [cf.explain, cf.check])
def test_a_checkpointed_model_is_left_as_one_run_leaves_it(tool, given):
    class Keeping(nn.Module):
        def forward(self, x):
            def step(x, h):
                self.last = self.last / 2 + x
                return 2 * (self.norm(h + self.last),)

            return checkpoint(cf.dynamic_rnn, step, x, None, x[:, 0], use_reentrant=False)

    model = Keeping()
    model.norm, model.last = nn.BatchNorm1d(4), torch.zeros(3, 4)
    other = copy.deepcopy(model)
    tool(model, given[0]), other(given[0])
    assert_close((model.state_dict(), model.last), (other.state_dict(), other.last))


class Rounded(nn.LSTM):
    def zero_state(self, batch):
        return 2 * (torch.zeros(1, batch, self.hidden_size),)

    def forward(self, x, state=None):
        self._flat_weights = [getattr(self, name).mul(4).round() / 4 for name in self._flat_weights_names]
        return super().forward(x, state)


@torch.no_grad()
def test_a_layer_with_a_zero_state_and_weights_that_it_computes(given):
    layer, x = Rounded(4, 5), given[0]
    want, frozen = layer(x), cf.freeze(layer)
    assert_close([frozen(x), frozen(x), frozen(x, layer.zero_state(9))], [want] * 3)
    assert "is compiled" in cf.explain(frozen, x, layer.zero_state(9))


@torch.no_grad()
def test_global_hooks_see_a_frozen_model_as_they_see_the_original(given):
    model = Model()
    frozen = cf.freeze(model)
    with nn.modules.module.register_module_forward_pre_hook(lambda _, args: (args[0] * 0.9, *args[1:])):
        assert_close(frozen(*given), model(*given))


def read(model, x, lengths):
    return cf.dynamic_rnn(model.step, model.lstm(x)[0], lengths, x[:, 0])[0]


class Closing(nn.Module):
    """Its step is a closure, and its `forward` has a cell's arguments and names no driver."""

    def __init__(self):
        super().__init__()
        self.lstm = parametrizations.weight_norm(nn.LSTM(4, 4), "weight_hh_l0")
        self.drop, self.mix = nn.Dropout(), nn.Linear(4, 4)
        self.step = lambda x, h, mix=self.mix: 2 * (self.drop(mix(h) + x).tanh(),)

    def forward(self, x, n):
        return read(self, x, n)


def test_a_frozen_model_has_closures_of_its_own(given):
    model, other = Closing(), Closing().eval()
    model(*given)
    frozen = cf.freeze(model)
    frozen.load_state_dict(other.state_dict())
    assert_close(frozen(*given), other(*given))


@torch.no_grad()
@pytest.mark.parametrize("make", [Model, lambda: nn.GRU(4, 4)])
def test_no_graph_drops_a_frozen_models_precision(make, given):
    frozen = cf.freeze(make(), "bfloat16")
    given = given[: 1 + isinstance(frozen, Model)]
    with pytest.raises(ValueError, match="frozen to int8 or bfloat16"):
        torch.export.export(frozen, given)
    assert_close(torch.compile(frozen, backend="eager")(*given), frozen(*given))


@torch.no_grad()
def test_a_frozen_model_follows_what_is_done_to_it_but_not_to_the_original(given):
    model, other = Model(), Model()
    for m in (model, other):
        parametrizations.weight_norm(m.encoder, "weight_hh_l0")
    frozen, want = cf.freeze(model), model(*given)
    model.last.weight_hh.zero_()
    for _ in range(4):
        assert_close(frozen(*given), want)
    assert not isinstance(model.encoder, cf.nn.LSTM)
    frozen.load_state_dict(other.state_dict())
    x = torch.randn(3, 9, 4)
    assert_close([frozen(x, given[1]), copy.deepcopy(frozen)(x, given[1])], [other(x, given[1])] * 2)
    assert_close(frozen.double()(x.double(), given[1]), other.double()(x.double(), given[1]))


@pytest.mark.parametrize("options", [{"num_layers": 2}, {"proj_size": 16, "bidirectional": True}])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_frozen_layer_has_the_precision_asked_for(options):
    layer, reset = nn.LSTM(32, 32, **options), torch.rand(6, 2) < 0.3
    exact, rough = cf.freeze(layer), pickle.loads(pickle.dumps(cf.freeze(layer, "bfloat16")))
    for x in [torch.randn(1, 2, 32)] * 4 + [torch.randn(6, 2, 32)] * 4:
        want = layer(x)
        assert_close(exact(x), want)
        assert 1e-5 < (rough(x)[0] - want[0]).abs().max() < 2e-2
    assert_close(exact(x, reset=reset), cf.convert(layer)(x, reset=reset))


@pytest.mark.parametrize("options", [{"length": 5}, {"until": lambda h: h > 6}])
def test_a_function_that_scans(options):
    def model(rate):
        return cf.scan(lambda h, _: (h * rate, h.sin()), torch.ones(3), **options)

    rate = torch.tensor([1.5, 2, 3], requires_grad=True)
    assert "test_models.py" in (text := cf.explain(model, rate)) and "the step is compiled" in text
    assert any("gradient of rate" in name for name in cf.check(model, rate))


def test_a_model_that_renames_its_driver_is_frozen_and_reverted(given):
    class Renaming(nn.Module):
        def forward(self, x, h=None, run=cf.dynamic_rnn):
            return run(self.cell, x, None, h)[0]

    model, seen = Renaming(), set()
    model.cell = nn.GRUCell(4, 4)
    frozen = cf.freeze(model)
    hook = nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(type(module)))
    with hook:
        assert_close(frozen(given[0]), model(given[0]))
    assert seen == {Renaming, nn.GRUCell}
    assert b"cellfuse" not in pickle.dumps(cf.revert(cf.freeze(nn.Sequential(nn.LSTM(3, 4)))))


def test_a_subclass_keeps_its_own_checks():
    class Strict(nn.GRU):
        def check_forward_args(self, *given):
            raise ValueError("refused")

    with pytest.warns(UserWarning, match="check_forward_args"), pytest.raises(ValueError, match="refused"):
        cf.convert(Strict(4, 4))(torch.randn(9, 3, 4))
