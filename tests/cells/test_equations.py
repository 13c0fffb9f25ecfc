"""Each cell against its equations in NumPy or against torch.nn, over several steps from a random state."""

import numpy as np
import optree
import pytest
import torch
from torch.testing import assert_close

import cellfuse as cf

INPUTS, UNITS = 5, 6


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def dense(p, scope, *inputs):
    return np.hstack(inputs) @ p[scope + "kernel"] + p.get(scope + "bias", 0)


def lstm(p, x, c, h, forget_bias=1.0, cell_clip=np.inf, proj_clip=np.inf):
    i, j, f, o = np.hsplit(dense(p, "", x, h), 4)
    kept = c * sigmoid(f + forget_bias + p.get("w_f_diag", 0) * c)
    c = np.clip(kept + sigmoid(i + p.get("w_i_diag", 0) * c) * np.tanh(j), -cell_clip, cell_clip)
    h = sigmoid(o + p.get("w_o_diag", 0) * c) * np.tanh(c)
    return c, np.clip(h @ p.get("projection.kernel", np.eye(UNITS)), -proj_clip, proj_clip)


def layer_norm_lstm(p, x, c, h):
    def norm(t, name):
        t = (t - t.mean(1, keepdims=True)) / np.sqrt(t.var(1, keepdims=True) + 1e-12)
        return t * p[f"norms.{name}.weight"] + p[f"norms.{name}.bias"]

    i, j, f, o = map(norm, np.hsplit(dense(p, "", x, h), 4), ["input", "transform", "forget", "output"])
    c = norm(c * sigmoid(f + 1) + sigmoid(i) * np.tanh(j), "state")
    return c, sigmoid(o) * np.tanh(c)


def gru(p, x, h):
    r, u = np.hsplit(sigmoid(dense(p, "gates.", x, h)), 2)
    return [u * h + (1 - u) * np.tanh(dense(p, "candidate.", x, r * h))]


def min_gru(p, x, h):
    z, n = np.hsplit(dense(p, "gates.", x), 2)
    return [(1 - sigmoid(z)) * h + sigmoid(z) * n]


def mogrifier(p, x, c, h):
    x = 2 * sigmoid(dense(p, "rounds.0.1.", dense(p, "rounds.0.0.", h))) * x
    h = 2 * sigmoid(dense(p, "rounds.1.1.", dense(p, "rounds.1.0.", x))) * h
    x = 2 * sigmoid(dense(p, "rounds.2.1.", dense(p, "rounds.2.0.", h))) * x
    return lstm(p, x, c, h)


CASES = {
    "BasicRNNCell": ({}, lambda p, x, h: [np.tanh(dense(p, "", x, h))]),
    "IndRNNCell": ({}, lambda p, x, h: [np.maximum(dense(p, "input.", x) + p["u"] * h, 0)]),
    "GRUCell": ({}, gru),
    "MinGRUCell": ({}, min_gru),
    "BasicLSTMCell": ({"forget_bias": 0.5}, lambda *args: lstm(*args, forget_bias=0.5)),
    "LSTMCell": (
        {"use_peepholes": True, "cell_clip": 0.6, "num_proj": 3, "proj_clip": 0.2},
        lambda *args: lstm(*args, cell_clip=0.6, proj_clip=0.2),
    ),
    "LSTMBlockCell": ({"cell_clip": 0.6}, lambda *args: lstm(*args, cell_clip=0.6)),
    "LayerNormBasicLSTMCell": ({}, layer_norm_lstm),
    "MogrifierLSTMCell": ({"rounds": 3, "rank": 2}, mogrifier),
}


def randomized(cell):
    for parameter in cell.double().parameters():
        parameter.data.normal_(0, 0.5)
    return cell, {name: value.numpy() for name, value in cell.state_dict().items()}


def inputs():
    return torch.randn(3, 7, INPUTS, dtype=torch.float64)


@pytest.fixture(params=["reference", "compiled"])
def backend(request):
    return request.param


@pytest.mark.parametrize("name", CASES)
def test_equations(name, backend):
    args, step = CASES[name]
    cell, p = randomized(getattr(cf, name)(INPUTS, UNITS, **args))
    x, start = inputs(), optree.tree_map(torch.randn_like, cell.zero_state(3))
    y, end = cf.dynamic_rnn(cell, x, initial_state=start, backend=backend)
    state = [t.numpy() for t in optree.tree_leaves(start)]
    for t in range(7):
        state = step(p, x[:, t].numpy(), *state)
        assert_close(y[:, t], torch.tensor(state[-1]))
    assert_close(optree.tree_leaves(end), [torch.tensor(part) for part in state])
    assert y.shape[-1] == cell.output_size


@pytest.mark.parametrize("heads", [1, 2])
def test_slstm_equals_its_unstabilised_form(heads, backend):
    cell, p = randomized(cf.SLSTMCell(INPUTS, UNITS, num_heads=heads))
    x = inputs()
    y, _ = cf.dynamic_rnn(cell, x, backend=backend)
    for head, got in enumerate(y.chunk(heads, -1)):
        c = n = h = np.zeros((3, UNITS // heads))
        for t in range(7):
            own = np.hsplit(dense(p, "input.", x[:, t].numpy()), heads)[head]
            i, j, f, o = np.hsplit(own + h @ p["recurrent_kernel"][head], 4)
            c, n = sigmoid(f + 1) * c + np.exp(i) * np.tanh(j), sigmoid(f + 1) * n + np.exp(i)
            h = sigmoid(o) * c / n
            assert_close(got[:, t], torch.tensor(h))


def test_slstm_survives_huge_gates(backend):
    cell, _ = randomized(cf.SLSTMCell(INPUTS, UNITS))
    y, _ = cf.dynamic_rnn(cell, 1e4 * inputs(), backend=backend)
    y.sum().backward()
    assert y.abs().max() <= 1 and cell.recurrent_kernel.grad.isfinite().all()


def test_cudnn_compatible_gru_is_torchs(backend):
    cell, _ = randomized(cf.CudnnCompatibleGRUCell(INPUTS, UNITS))
    from_x, from_h = cell.candidate.values()
    weights = {
        "weight_ih_l0": torch.cat([cell.gates.kernel[:INPUTS], from_x.kernel], 1).T,
        "weight_hh_l0": torch.cat([cell.gates.kernel[INPUTS:], from_h.kernel], 1).T,
        "bias_ih_l0": torch.cat([cell.gates.bias, from_x.bias]),
        "bias_hh_l0": torch.cat([0 * cell.gates.bias, from_h.bias]),
    }
    x = inputs()
    want, _ = torch.func.functional_call(torch.nn.GRU(INPUTS, UNITS, batch_first=True), weights, x)
    got, _ = cf.dynamic_rnn(cell, x, backend=backend)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.square().sum(), list(cell.parameters())) for y in (got, want)))


def test_linear_sums_over_all_inputs():
    linear = cf.Linear([6, 6], 4, bias=False, kernel_initializer=torch.nn.init.ones_)
    x = torch.arange(1.0, 7) * torch.tensor([[1.0], [2], [1]])
    assert linear(x, x).tolist() == linear([x, x]).tolist() == [[42] * 4, [84] * 4, [42] * 4]
    assert cf.Linear(2, 3, bias_start=0.5)(torch.zeros(1, 2)).tolist() == [[0.5] * 3]


def test_joined_state_is_c_then_h():
    split, joined = cf.LSTMCell(5, 6, num_proj=2), cf.LSTMCell(5, 6, num_proj=2, state_is_tuple=False)
    joined.load_state_dict(split.state_dict())
    x, state = torch.randn(3, 5), torch.randn(3, joined.state_size)
    assert_close(joined(x, state)[1], torch.cat(split(x, (state[:, :6], state[:, 6:]))[1], 1))


def test_only_the_block_cell_passes_gradients_through_its_clip():
    x, h, c = torch.zeros(1, 2), torch.zeros(1, 3), torch.full((1, 3), 9.0, requires_grad=True)
    for cell, slope in [(cf.LSTMCell, 0.0), (cf.LSTMBlockCell, 0.5)]:
        new = cell(2, 3, cell_clip=1, forget_bias=0)(x, (c, h))[1].c
        assert new.tolist() == [[1] * 3] and torch.autograd.grad(new.sum(), c)[0].tolist() == [[slope] * 3]
    assert cf.LSTMBlockCell(2, 3, cell_clip=0, forget_bias=0)(x, (c, h))[1].c.tolist() == [[4.5] * 3]
    assert cf.LSTMCell(2, 3, cell_clip=0)(x, (c, h))[1].c.tolist() == [[0] * 3]


def test_layer_norm_lstm_drops_its_candidate_in_training():
    cell = cf.LayerNormBasicLSTMCell(4, 500, layer_norm=False, dropout_keep_prob=0.8)
    x, state = torch.randn(8, 4), cell.zero_state(8)
    dropped, whole = cell(x, state)[1].c, cell.eval()(x, state)[1].c
    assert (dropped != 0).float().mean() == pytest.approx(0.8, abs=0.03)
    assert_close(dropped, whole / 0.8 * (dropped != 0))


def test_initial_values_are_tensorflows():
    lstm, gru = cf.LSTMCell(100, 200, use_peepholes=True), cf.GRUCell(3, 4)
    for values, bound in [(lstm.kernel, (6 / 1100) ** 0.5), (lstm.w_f_diag, (3 / 200) ** 0.5)]:
        assert 0.95 * bound < values.abs().max() <= bound
    assert not lstm.bias.any() and not gru.candidate.bias.any() and (gru.gates.bias == 1).all()
    assert cf.LayerNormBasicLSTMCell(3, 4, layer_norm=False).bias.all()
    norm = cf.LayerNormBasicLSTMCell(3, 4, norm_gain=2, norm_shift=3).norms["state"]
    assert (norm.weight == 2).all() and (norm.bias == 3).all()
    chosen = cf.LSTMCell(3, 4, num_proj=2, initializer=torch.ones_like, dtype=torch.float64)
    assert (chosen.projection.kernel == 1).all() and chosen.zero_state(1).c.dtype == torch.float64


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cf.GRUCell(3, 0), "num_units must be a positive integer"),
        (lambda: cf.GRUCell(3.0, 4), "input_size must be a positive integer"),
        (lambda: cf.Linear([], 4), "input_size must be a positive integer"),
        (lambda: cf.BasicRNNCell(3, 4, activation="relu"), "must be a function"),
        (lambda: cf.BasicLSTMCell(3, 4, forget_bias="1"), "forget_bias must be a number"),
        (lambda: cf.LSTMCell(3, 4, cell_clip=-1), "cell_clip must be at least 0"),
        (lambda: cf.SLSTMCell(3, 4, num_heads=3), "must divide"),
        (lambda: cf.GRUCell(3, 4)(torch.zeros(2, 5), torch.zeros(2, 4)), r"\[2, 5\].*add up to 7"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
