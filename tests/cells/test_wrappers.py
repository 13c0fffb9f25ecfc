import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cellfuse as cf
from cellfuse.cells.base import as_cell


class Echo(cf.RNNCell):
    """Outputs its input and counts steps in both parts of its state. It has no output_size."""

    state_size = cf.LSTMStateTuple(64, 64)

    def forward(self, x, state):
        return x, cf.LSTMStateTuple(state.c + 1, state.h + 1)


class Own(cf.RNNCell):
    state_size = 6

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(5 + 6, 6)

    def forward(self, x, h):
        h = self.gate(torch.cat([x, h], -1)).tanh()
        return h, h


@pytest.fixture(params=["reference", "compiled"])
def run(request):
    return lambda cell, x: cf.dynamic_rnn(cell, x, backend=request.param)


def test_stack_of_own_torch_and_residual_cells(run):
    own, lstm, gru, x = Own(), nn.LSTMCell(6, 6), cf.GRUCell(6, 6), torch.randn(3, 7, 5)
    y, state = run(cf.MultiRNNCell([own, cf.ResidualWrapper(lstm), gru]), x)
    first, second, third = torch.zeros(3, 6), None, torch.zeros(3, 6)
    for t in range(7):
        first, _ = own(x[:, t], first)
        second = lstm(first, second)
        third, _ = gru(first + second[0], third)
        assert_close(y[:, t], third)
    assert_close(state, (first, second, third))


def test_stack_with_joined_state():
    cells = [cf.BasicLSTMCell(5, 3, state_is_tuple=False), cf.GRUCell(3, 4)]
    joined, x, state = cf.MultiRNNCell(cells, state_is_tuple=False), torch.randn(2, 5), torch.randn(2, 10)
    assert joined.state_size == 10 and joined.zero_state(2).shape == (2, 10)
    assert_close(joined(x, state)[1], torch.cat(cf.MultiRNNCell(cells)(x, state.split([6, 4], 1))[1], 1))


def test_wrappers_start_from_the_cells_own_zero_state():
    class Ones(Own):
        def zero_state(self, batch_size, dtype=None):
            return torch.ones(batch_size, 6)

    cell = cf.MultiRNNCell([cf.ZoneoutWrapper(cf.DropoutWrapper(Ones()), 0.1)])
    assert cell.zero_state(2)[0].tolist() == [[1] * 6] * 2


def test_residual_fn():
    cell = cf.ResidualWrapper(Echo(), lambda x, y: x - 3 * y)
    assert cell(torch.ones(1, 1), cell.zero_state(1))[0].item() == -2


@pytest.mark.parametrize("variational", [False, True])
@pytest.mark.parametrize("where", ["input_keep_prob", "output_keep_prob"])
def test_dropout_masks(run, where, variational):
    cell, x = (
        cf.DropoutWrapper(Echo(), variational_recurrent=variational, **{where: 0.8}),
        torch.ones(50, 4, 64),
    )
    y, state = run(cell, x)
    assert y.unique().tolist() == [0, 1.25] and y.mean().item() == pytest.approx(1, abs=0.04)
    assert torch.equal(y[:, 0], y[:, 3]) == variational
    assert not torch.equal(y[0], y[1]) and not torch.equal(y, run(cell, x)[0])
    assert (state.h == 4).all() and torch.equal(run(cell.eval(), x)[0], x)


def test_state_dropout_spares_memory_and_output():
    stack = cf.MultiRNNCell([cf.BasicLSTMCell(5, 6), cf.ResidualWrapper(nn.LSTMCell(6, 6)), cf.GRUCell(6, 6)])
    x, start = torch.randn(3, 5), stack.zero_state(3)
    y, (ours, (h, c), gru) = stack(x, start)
    want = y, ((ours.c, 0 * ours.h), (0 * h, c), 0 * gru)
    assert_close(cf.DropoutWrapper(stack, state_keep_prob=0)(x, start), want)

    def only_c(part):
        return (True, False) if isinstance(part, cf.LSTMStateTuple) else True

    chosen = cf.DropoutWrapper(stack, state_keep_prob=0, dropout_state_filter_visitor=only_c)
    assert_close(chosen(x, start)[1], ((0 * ours.c, ours.h), (0 * h, 0 * c), 0 * gru))


def test_zoneout_keeps_old_values_at_its_rates(run):
    cell, x = cf.ZoneoutWrapper(Echo(), (0.5, 0.1)), torch.ones(50, 10, 64)
    c, h = run(cell, x)[1]
    assert torch.equal(c, c.round()) and c.var().item() == pytest.approx(10 * 0.25, rel=0.15)
    assert [c.mean().item(), h.mean().item()] == pytest.approx([5, 9], abs=0.1)
    assert_close(run(cell.eval(), x)[1], (torch.full_like(c, 5), torch.full_like(h, 9)))


def test_zoneout_outputs_the_zoned_h(run):
    y, state = run(cf.ZoneoutWrapper(cf.BasicLSTMCell(5, 6), 0.5), torch.randn(3, 7, 5))
    assert torch.equal(y[:, -1], state.h) and (y[:, 1:] == y[:, :-1]).any()


@pytest.mark.parametrize(
    ("build", "weights", "recurrent"),
    [
        (lambda: cf.BasicLSTMCell(5, 6), None, lambda cell: [cell.kernel[5:]]),
        (lambda: cf.GRUCell(5, 6), None, lambda cell: [cell.gates.kernel[5:], cell.candidate.kernel[5:]]),
        (lambda: nn.GRUCell(5, 6), None, lambda cell: [cell.weight_hh]),
        (lambda: cf.MultiRNNCell([nn.RNNCell(5, 6)]), None, lambda cell: [cell.cells[0].cell.weight_hh]),
        (Own, {"gate.weight": (1, 5)}, lambda cell: [cell.gate.weight[:, 5:]]),
        (Own, ["gate.weight"], lambda cell: [cell.gate.weight]),
    ],
)
def test_weight_drop_equals_one_mask_on_the_recurrent_weights(run, build, weights, recurrent):
    cell, x = build(), torch.randn(3, 7, 5)
    masked, wrapper = copy.deepcopy(cell), cf.WeightDropWrapper(cell, 0.5, weights)
    whole, _ = cf.dynamic_rnn(wrapper.cell, x, backend="reference")
    y, _ = run(wrapper, x)
    y.sum().backward()
    assert_close(run(wrapper.eval(), x)[0], whole)
    assert not torch.allclose(y, whole)

    reached = copy.deepcopy(cell)  # a dropped weight has no gradient, which reveals the mask
    with torch.no_grad():
        for target, parameter in zip(reached.parameters(), cell.parameters(), strict=True):
            target.copy_(parameter.grad != 0)
        for weight, mask in zip(recurrent(masked), recurrent(reached), strict=True):
            weight *= 2 * mask
    assert_close(y, cf.dynamic_rnn(as_cell(masked), x, backend="reference")[0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cf.MultiRNNCell([]), "at least one cell"),
        (lambda: cf.MultiRNNCell([cf.GRUCell]), "Expected a cell"),
        (lambda: cf.ResidualWrapper(nn.LSTM(3, 3)), "Expected a cell"),
        (lambda: cf.MultiRNNCell([Echo()], state_is_tuple=False), "joins flat states"),
        (lambda: cf.MultiRNNCell([Own()])(torch.zeros(1, 5), torch.zeros(1, 6)), "tuple of 1 states"),
        (lambda: cf.ResidualWrapper(Own())(torch.zeros(1, 5), torch.zeros(1, 6)), "as many units"),
        (lambda: cf.DropoutWrapper(Own(), 1.5), "input_keep_prob is a probability"),
        (
            lambda: cf.ZoneoutWrapper(Own(), [0.1, 0.2])(torch.zeros(1, 5), torch.zeros(1, 6)),
            "2 zoneout rates",
        ),
        (lambda: cf.WeightDropWrapper(Own(), 0.5), "parameters are .'gate.weight'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
