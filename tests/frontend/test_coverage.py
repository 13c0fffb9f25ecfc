"""What compiles gives the plain loop's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_close, assert_compiles, plain_loop
from published_cells import CELLS
from torch import nn
from user_cells import ALL, Formula, H, I, make, random_state

import cellfuse as cf


@pytest.fixture(autouse=True)
def _double():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ALL)
def test_cell_matches_the_plain_loop(name):
    cell, x = make(name), torch.randn(4, 6, I)
    cf.check(cell, x, None, random_state(cell, 4))
    cf.check(cell, x.transpose(0, 1), [1, 6, 0, 4], random_state(cell, 4), time_major=True, reverse=True)
    cf.check(cell, x[:1], None, random_state(cell, 1))


@pytest.mark.parametrize("name", CELLS)
def test_published_cell(name):
    cell = CELLS[name]()
    for batch in (1, 3, 4, I, 11, H):  # widths, and the size at which cells are probed
        assert_compiles(cell, torch.randn(batch, 4, I), None, random_state(cell, batch))
    assert_compiles(cell, torch.randn(3, 5, I), [2, 0, 5], random_state(cell, 3), reverse=True)


@pytest.mark.parametrize("name", ["Antisymmetric", "MatrixLSTM", "RWKV"])
def test_reset_restarts_from_the_cells_own_zero_state(name):
    cell, reset = CELLS[name](), torch.rand(3, 6) < 0.4
    assert_compiles(cell, torch.randn(3, 6, I), reset=reset)
    assert_compiles(cell, torch.randn(3, 6, I), [6, 2, 0], random_state(cell, 3), reset=reset, reverse=True)


@pytest.mark.parametrize("batch", [1, 4, 11, H])
def test_attention_over_a_memory_that_the_cell_holds(batch):
    def step(m, x, h):
        scores = (torch.tanh(m.memory + m.rec(h)[:, None]) @ m.v).masked_fill(m.padding, -torch.inf)
        context = torch.bmm(scores.softmax(-1).unsqueeze(1), m.memory).squeeze(1)
        return torch.tanh(m.inp(x) + context + torch.einsum("bsd,bd->bs", m.memory, h).mean(1, True))

    cell = Formula(step)
    for _ in range(2):
        source = torch.randn(batch, 4, H, requires_grad=True)
        cell.memory, cell.padding = source.tanh(), torch.arange(4) > torch.randint(4, (batch, 1))
        assert_compiles(cell, torch.randn(batch, 3, I), torch.randint(4, (batch,)), also=[source])


def test_integer_and_boolean_inputs():
    def step(m, inputs, h):
        x, count, done = inputs
        h = h * (1 - done.float().unsqueeze(-1)) * (~done).long()[:, None]
        return torch.where((count != 0)[:, None], torch.tanh(m.z(x, h) + count[:, None] / 3 * m.v), h)

    inputs = (torch.randn(3, 6, I), torch.randint(3, (3, 6)), torch.rand(3, 6) < 0.3)
    assert_compiles(Formula(step), inputs, [6, 3, 1])


def _embedded(m, inputs, h):
    ids, pair = inputs
    words = F.embedding(ids, m.W, padding_idx=2) + F.embedding(pair, m.rec.weight).mean(1)
    code = F.one_hot(pair[:, 1], I).to(h.dtype)
    return torch.tanh(m.z(code, h) + words * m.W.T[pair[:, :1]].squeeze(1))


@pytest.mark.parametrize("batch", [1, 3, H])
def test_inputs_that_the_step_looks_up(batch):
    cell, inputs = Formula(_embedded), (torch.randint(H, (batch, 4)), torch.randint(I, (batch, 4, 2)))
    assert_compiles(cell, inputs, None, torch.randn(batch, H))
    assert_compiles(cell, inputs, torch.randint(5, (batch,)), torch.randn(batch, H), reverse=True)
    assert_close(cf.dynamic_rnn(cf.freeze(cell), inputs, backend="compiled"), plain_loop(cell, inputs))
    assert "lookup(input0, W)" in cf.explain(cell, inputs)


def test_embedding_checks_real_ids_only_and_keeps_its_gradient_sparse():
    cell = Formula(lambda m, ids, h: torch.tanh(m.table(ids) + m.rec(h)))
    cell.table, ids = nn.Embedding(7, H, sparse=True), torch.tensor([[1, 6, -100], [3, 99, 99]])
    cf.dynamic_rnn(cell, ids, [2, 1], backend="compiled")[0].sum().backward()
    assert cell.table.weight.grad.coalesce().indices().tolist() == [[1, 3, 6]]
    with pytest.raises(IndexError):
        cf.dynamic_rnn(cell, ids, backend="compiled")


@pytest.mark.parametrize(
    "look_up",
    [
        lambda m, ids: F.embedding(ids, m.W, max_norm=1.0),
        lambda m, ids: F.embedding(ids, m.W, scale_grad_by_freq=True),
    ],
)
def test_look_up_that_depends_on_the_other_ids_of_its_step_is_refused(look_up):
    cell = Formula(lambda m, ids, h: m.rec(h) + look_up(m, ids))
    with pytest.raises(cf.NotCompilable, match="embedding"):
        cf.dynamic_rnn(cell, torch.randint(H, (3, 4)), backend="compiled")


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_one_hot_whose_width_changes_from_step_to_step():
    cell = Formula(lambda m, ids, h: m.rec(h) + F.one_hot(ids).double().mean(1, True)).double()
    for ids in (torch.full((3, 6), 4), torch.randint(H, (3, 6))):
        assert_close(cf.dynamic_rnn(cell, ids), plain_loop(cell, ids))


@pytest.mark.parametrize(("rows", "columns"), [(9, 8), (16, 37), (5, 3), (70, 16)])
def test_matrix_state_read_and_written_along_both_axes(rows, columns):
    def step(m, x, memory):
        u, v = m.sides(x).split([rows, columns], 1)
        decay = torch.einsum("br,rc->brc", u.sigmoid(), m.rates).neg().exp()
        memory = memory * decay + u[:, :, None] * (v - (u[:, None] @ memory)[:, 0] / rows)[:, None]
        reads = (memory.mT @ u[..., None], memory @ v[..., None], memory.tanh() @ m.rates[0])
        return (*reads, memory.amax(1), memory.softmax(1)), memory

    cell = Formula(step)
    cell.sides, cell.rates = nn.Linear(I, rows + columns), nn.Parameter(torch.rand(rows, columns))
    assert_compiles(cell, torch.randn(3, 4, I), [4, 1, 2], torch.randn(3, rows, columns))


@pytest.mark.parametrize(("slots", "count"), [(3, 1), (13, 2)])
def test_slots_that_share_their_weights(slots, count, threads):
    def step(m, x, h):
        heard = (m.neighbours @ h).flatten(0, 1)
        h = m.gru(m.inp(x).flatten(0, 1), heard).view_as(h)
        return m.out(h) + m.inp(x) @ m.out.weight.T, h

    cell = Formula(step, torch.Size([slots, 70]))
    cell.gru, cell.inp, cell.out = nn.GRUCell(70, 70), nn.Linear(I, 70), nn.Linear(70, 3)
    cell.neighbours = nn.Parameter(torch.rand(slots, slots) / slots)
    threads(count)  # with one row, two threads share its slots
    assert_compiles(cell, torch.randn(1, 4, slots, I), None, random_state(cell, 1))
    assert_compiles(cell, torch.randn(3, 4, slots, I), [4, 0, 2], random_state(cell, 3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 8, 3, padding=1), (2, 5, 4)),
        (lambda: nn.Conv2d(4, 8, (2, 3), padding="same", dilation=(3, 1), groups=2, bias=False), (2, 5, 4)),
        (lambda: nn.Conv1d(6, 12, 5, stride=2, padding=4), (3, 5)),
        (lambda: nn.Conv3d(2, 4, 1, padding="valid"), (1, 2, 3, 2)),
    ],
)
def test_convolutional_lstm(layer, shape):
    def step(m, x, state):
        i, f, g, o = m.conv(torch.cat([x, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return c, (o.sigmoid() * c.tanh(), c)

    cell = Formula(step, (torch.Size(shape),) * 2)
    cell.conv = layer()
    assert_compiles(cell, torch.randn(3, 4, *shape), [4, 1, 2], random_state(cell, 3))
    with torch.autocast("cpu", torch.bfloat16):
        cf.check(cell.float(), torch.randn(3, 4, *shape).float())


def test_chains_of_operations_before_and_after_the_loop():
    def step(m, x, h):
        h = torch.tanh(m.inp(F.layer_norm(x, (I,), m.v[:I]) * m.gain) + m.rec(h))
        return F.layer_norm(F.gelu(h @ m.W) * m.inp(x) + h, (H,), m.v), h

    cell = Formula(step)
    cell.gain = torch.randn(3, I, requires_grad=True)
    for lengths in (None, [4, 0, 2]):
        assert_compiles(cell, torch.randn(3, 4, I), lengths, also=[cell.gain])


def test_sum_along_a_transposition_that_an_earlier_stage_made():
    def step(m, x, h):
        shares = x.softmax(1)
        return shares, torch.tanh(m.rec(h) * shares.sum(2) + m.wide(x.flatten(1)))

    cell = Formula(step)
    cell.wide = nn.Linear(7 * H, H)
    assert_compiles(cell, torch.randn(3, 4, H, 7))


def test_numbers_written_into_booleans_and_integers_take_their_type():
    def step(m, x, h):
        z = m.z(x, h)
        flags, counts = F.pad(z[:, 1:] > 0, (1, 0), value=3), (z < 0).long()
        flags[:, 1] = 2
        flags[h > 0.2] = -1
        counts[:, 2] = 2.5
        return z.tanh() * flags + counts * m.v

    assert_compiles(Formula(step), torch.randn(3, 4, I))


def test_boolean_state():
    def step(m, x, state):
        h = torch.where(state[1], state[0], m.z(x, state[0]).tanh())
        return h, (h, state[1] | (h > 0.7))

    assert_compiles(Formula(step), torch.randn(3, 6, I), None, (torch.randn(3, H), torch.rand(3, H) < 0.2))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_by_hook():
    cell = make("shared_weight")
    nn.utils.weight_norm(cell.rec)
    for _ in range(2):
        assert_compiles(cell, torch.randn(3, 4, I))
        cell.rec.weight_g.data *= 2
    x = torch.randn(3, 4, I)
    assert_close(cf.dynamic_rnn(cf.freeze(cell), x, backend="compiled"), plain_loop(cell, x))


def test_step_may_note_what_is_the_same_at_every_step():
    def step(m, x, h):
        m.batch_size, m.last_weight = x.size(0), m.W * 2
        return torch.tanh(m.inp(x) + h.view(m.batch_size, -1) @ m.last_weight)

    cell = Formula(step)
    cf.dynamic_rnn(cell, torch.randn(300, 2, I), backend="compiled")
    assert cell.batch_size == 300
    assert_compiles(cell, torch.randn(3, 4, I))


def test_step_that_depends_on_the_batch_size():
    cell = Formula(lambda m, x, h: torch.tanh(m.inp(x) + h[:, None].expand(-1, len(h), -1).sum(1)))
    for batch in (11, 3):
        assert_compiles(cell, torch.randn(batch, 4, I))


def test_step_with_a_recursive_helper():
    def step(m, x, h):
        def deep(n):
            return m.rec(deep(n - 1)).tanh() if n else m.z(x, h)

        return deep(2)

    for _ in range(2):
        assert_compiles(Formula(step), torch.randn(3, 4, I))


def test_dropout_over_heads_and_on_no_rows():
    cell = Formula(lambda m, x, h: nn.functional.dropout(m.z(x, h).view(-1, 4)).view(-1, H))
    for batch in (3, 0):
        cf.check(cell, torch.randn(batch, 4, I))


def test_wide_broadcasts_and_maxima_across_the_last_axis():
    def step(m, x, memory):  # enough repeats to need gathers rather than slices
        z = m.inp(x)
        memory = torch.tanh(memory * z[:, None, 3:6] + z[:, None, 8:11])
        return (memory.sum(1), memory.max(2).values, memory.cumsum(2)), memory

    assert_compiles(Formula(step), torch.randn(3, 4, I), [4, 1, 2], torch.randn(3, 70, 3))


def test_width_one():
    assert_compiles(cf.LayerNormBasicLSTMCell(1, 1), torch.randn(1, 3, 1), tolerance=1e-6)
    assert_compiles(nn.GRUCell(1, 1), torch.randn(2, 1, 1))
    scalars = Formula(lambda m, x, h: torch.tanh(h * m.s + x), torch.Size([]))
    assert_compiles(scalars, torch.randn(3, 4), [4, 0, 2])


@pytest.mark.parametrize("backend", ["compiled", "reference"])
@pytest.mark.parametrize(
    ("batch", "steps", "lengths"), [(0, 3, None), (3, 0, None), (0, 0, []), (2, 3, [0, 0])]
)
def test_nothing_to_do(backend, batch, steps, lengths):
    cell, x = make("lstm"), torch.randn(batch, steps, I, requires_grad=True)
    state = cf.LSTMStateTuple(*(s.requires_grad_() for s in random_state(cell, batch)))
    outputs, final = cf.dynamic_rnn(cell, x, lengths, state, backend=backend)
    assert_close((outputs, final), (torch.zeros(batch, steps, H), state))
    (outputs.sum() + final.c.sum()).backward()
    assert torch.equal(state.c.grad, torch.ones(batch, H)) and not cell.kernel.grad.any()


@pytest.mark.parametrize("name", ["gru", "nested", "no_product_in_loop"])
def test_strided_and_expanded_tensors(name):
    cell = make(name)
    for tensor in cell.parameters():
        tensor.data = torch.stack([tensor.data] * 2, -1)[..., 0]
    for x in (torch.randn(I, 8, 3).permute(2, 1, 0)[:, ::2], torch.randn(1, 1, 1).expand(3, 4, I)):
        assert_compiles(cell, x, None, random_state(cell, 3))
    gradients = []
    for run in (cf.dynamic_rnn, plain_loop):  # a sum's gradient is expanded too
        outputs = run(cell, x)[0]
        gradients.append(torch.autograd.grad((outputs[0] if name == "nested" else outputs).sum(), x))
    assert_close(*gradients)


def test_double_inside_a_float_cell_is_honoured():
    cell = Formula(lambda m, x, h: ((h.double() + 1e9) - 1e9).float() + m.inp(x)).float()
    assert_compiles(cell, torch.randn(3, 4, I).float(), tolerance=1e-5)
