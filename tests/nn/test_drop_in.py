"""cellfuse.nn against torch.nn."""

import copy
import pickle

import optree
import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import cellfuse as cf

LAYERS = [
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"num_layers": 2, "proj_size": 3, "bidirectional": True}),
    ("LSTM", {"proj_size": 3, "bias": False}),
    ("GRU", {"num_layers": 2, "bidirectional": True}),
    ("GRU", {"bias": False, "batch_first": True}),
    ("GRU", {"num_layers": 3}),
    ("LSTM", {"num_layers": 2, "proj_size": 3}),
    ("RNN", {"bidirectional": True}),
    ("RNN", {"nonlinearity": "relu"}),
]


def pair(kind="LSTM", dtype=torch.float64, **args):
    ours, theirs = (getattr(package, kind)(6, 5, dtype=dtype, **args) for package in (cf.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    ours.backend = "compiled"
    return ours, theirs


def values_and_grads(module, x, state=None, prepare=lambda x: x):
    y, end = module(prepare(x), state)
    results = [y.data if isinstance(y, PackedSequence) else y, *optree.tree_leaves(end)]
    loss = sum((t * torch.arange(t.numel()).view(t.shape).cos()).sum() for t in results)
    return y, end, torch.autograd.grad(loss, [x, *optree.tree_leaves(state), *module.parameters()])


def inputs(*shape):
    return torch.randn(*shape, 6, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("form", ["batched", "unbatched", "packed", "sorted"])
@pytest.mark.parametrize(("kind", "args"), LAYERS)
def test_equals_torch(kind, args, form):
    ours, theirs = pair(kind, **args)
    x = inputs(7) if form == "unbatched" else inputs(7, 4)

    def prepare(x):
        if form == "sorted":
            return pack_padded_sequence(x, [7, 4, 4, 1])
        return pack_padded_sequence(x, [2, 6, 1, 4], enforce_sorted=False) if form == "packed" else x

    state = optree.tree_map(lambda t: torch.randn_like(t, requires_grad=True), theirs(prepare(x))[1])
    for start in (None, state):
        got, want = (values_and_grads(module, x, start, prepare) for module in (ours, theirs))
        assert type(got[0]) is type(want[0]) and type(got[1]) is type(want[1])
        assert_close(got, want)


@pytest.mark.parametrize("shape", [(1, 1), (1,)])
@pytest.mark.parametrize(("kind", "args"), LAYERS)
def test_brief_call_needs_no_driver(kind, args, shape, monkeypatch):
    ours, theirs = pair(kind, **args)
    ours.backend, x = "auto", inputs(*shape)
    monkeypatch.delattr(cf.nn, "dynamic_rnn")
    state = optree.tree_map(lambda t: torch.randn_like(t, requires_grad=True), theirs(x)[1])
    for start in (None, state):
        assert_close(*(values_and_grads(module, x, start) for module in (ours, theirs)))


def test_dropout_falls_between_layers_and_only_in_training():
    ours, theirs = pair(num_layers=2, bidirectional=True, dropout=0.5)
    x, results = inputs(7, 4), []
    for module in (ours, theirs):
        torch.manual_seed(1)
        results.append((module.train()(x), module.eval()(x)))
    assert_close(*results)
    assert not torch.equal(results[0][0][0], results[0][1][0])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("x", "h"),
    [
        (torch.zeros(6), None),
        (torch.zeros(2, 3, 4, 6), None),
        (torch.zeros(7, 4, 9), None),
        (torch.zeros(0, 4, 6), None),
        (torch.zeros(7, 4, 6).double(), None),
        (torch.zeros(7, 4, 6), torch.zeros(1, 3, 5)),
        (torch.zeros(7, 4, 6), torch.zeros(4, 5)),
        (torch.zeros(7, 6), torch.zeros(1, 1, 5)),
        (torch.zeros(7, 4, 6), torch.zeros(1, 4, 5).double()),
    ],
)
def test_raises_what_torch_raises(kind, x, h):
    errors = []
    for module in pair(kind, torch.float32):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            module(x, (h, h) if kind == "LSTM" and h is not None else h)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda module: parametrizations.weight_norm(module, "weight_hh_l0"),
        lambda module: prune.l1_unstructured(module, "weight_hh_l0", 0.5),
        lambda module: module.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:])),
    ],
)
def test_hooks_and_parametrisations_follow_an_update(change):
    modules, x = pair(), inputs(7, 4)
    for module in modules:
        change(module)
    for _ in range(2):
        assert_close(*(values_and_grads(module, x) for module in modules))
        for module in modules:
            for parameter in module.parameters():
                parameter.data.mul_(1.5)


def test_functional_call_uses_the_given_weights():
    (ours, _), (_, theirs), x = pair(), pair(), inputs(7, 4)
    assert_close(torch.func.functional_call(ours, dict(theirs.named_parameters()), x), theirs(x))


def test_copies_and_state_dict():
    (ours, theirs), x = pair(), inputs(7, 4)
    assert isinstance(ours, torch.nn.LSTM) and repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours(x)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(twin(x), theirs(x))


@pytest.mark.filterwarnings("ignore:The tensor attributes")  # as for torch.nn's own
def test_exports_as_torchs_own_operator():
    (ours, theirs), x = pair("GRU"), inputs(7, 4).detach()
    program = torch.export.export(ours, (x,))
    assert "aten.gru" in str(program.graph)
    assert_close(program.module()(x), theirs(x))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "args"), [("LSTM", {}), ("LSTM", {"proj_size": 3}), ("GRU", {})])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_keeps_float32_results(kind, args, half):
    (ours, theirs), x = pair(kind, torch.float32, **args), torch.randn(7, 4, 6).to(half)
    with torch.autocast("cpu", torch.bfloat16):
        got = ours(x)
    assert_close(got, theirs(x.float()), rtol=0, atol=2**-6)  # a few roundings of bfloat16


def test_half_precision_and_empty_batches_work_as_in_torch():
    ours, theirs = pair("GRU", torch.bfloat16)
    for x in (inputs(7, 4).bfloat16(), inputs(7, 0).bfloat16()):
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(("kind", "args"), [LAYERS[i] for i in (1, 2, 5, 8)])
def test_reset_runs_each_episode_alone(kind, args):
    (ours, theirs), x = pair(kind, **args), inputs(7, 3)
    time = 1 if ours.batch_first else 0
    start = optree.tree_map(torch.randn_like, theirs(x.movedim(0, time))[1])
    reset, rows = torch.zeros(7, 3, dtype=torch.bool), []
    for row, firsts in enumerate([[], [0, 3], [2, 6]]):
        reset[firsts, row] = True
        episodes = x[:, row].tensor_split([t for t in firsts if t])
        outputs = []
        for i, episode in enumerate(episodes):
            kept = [i == 0 and 0 not in firsts, i == len(episodes) - 1][: 1 + ours.bidirectional]
            kept = torch.tensor(kept * ours.num_layers)[:, None]
            outputs.append(theirs(episode, optree.tree_map(lambda t, k=kept, r=row: t[:, r] * k, start))[0])
        rows.append(torch.cat(outputs))
    got = ours(x.movedim(0, time), start, reset=reset.movedim(0, time))[0].movedim(time, 0)
    want = torch.stack(rows, 1)
    assert_close(got, want)
    grads = (
        torch.autograd.grad(y.sin().sum(), [x, *m.parameters()]) for y, m in ((got, ours), (want, theirs))
    )
    assert_close(*grads)
    alone = ours(x[:, 2], optree.tree_map(lambda t: t[:, 2], start), reset=reset[:, 2])[0]
    assert_close(alone, want[:, 2])


def test_a_wrong_reset_is_refused():
    (ours, _), x, reset = pair(), inputs(7, 4), torch.zeros(7, 4, dtype=torch.bool)
    with pytest.raises(ValueError, match="check batch_first"):
        ours(x, reset=reset.T)
    with pytest.raises(TypeError, match="boolean"):
        ours(x, reset=reset.float())
    with pytest.raises(ValueError, match="padded batch"):
        ours(pack_padded_sequence(x, [7, 4, 4, 1]), reset=reset)
