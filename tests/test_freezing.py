"""A frozen cell is a snapshot, packed once."""

from functools import partial

import pytest
import torch
from plain_loop import assert_close, plain_loop
from torch import nn
from user_cells import Formula, H, I, make, random_state

import cellfuse as cf
from cellfuse.frontend import known
from cellfuse.runtime.cpu import gemm

compiled = partial(cf.dynamic_rnn, backend="compiled")
reference = partial(cf.dynamic_rnn, backend="reference")
GAIN = 1.0


def test_frozen_weight_that_depends_on_the_batch():
    cell = Formula(lambda m, x, h: torch.tanh(m.inp(x) + h @ (m.W / len(x)))).double()
    frozen = cf.freeze(cell)
    for batch in (2, 3, 2, 2, 3):
        x = torch.randn(batch, 4, I).double()
        assert_close(compiled(frozen, x), plain_loop(cell, x))


@pytest.mark.parametrize("name", ["lstm", "stack", "torch_gru", "per_head_gates", "made_per_row", "nested"])
def test_frozen_cell_is_a_snapshot(name):
    cell, batches = make(name).double().eval(), [torch.randn(b, 4, I).double() for b in (3, 1, H, 3)]
    options = [{}, {"reverse": True}, {"reset": torch.rand(H, 4) < 0.3}, {"reset": torch.rand(3, 4) < 0.3}]
    wanted = [plain_loop(cell, x, **more) for x, more in zip(batches, options, strict=True)]
    frozen = cf.freeze(cell.train())
    assert cell.training and all(p.requires_grad for p in cell.parameters())
    for _ in range(2):
        for p in cell.parameters():
            p.data.add_(1)
        got = [compiled(frozen.train(), x, **more) for x, more in zip(batches, options, strict=True)]
        assert_close(got, wanted)


def test_frozen_cell_is_traced_and_packed_once(monkeypatch):
    frozen, x, reset = cf.freeze(make("lstm")), torch.randn(3, 4, I), torch.rand(3, 4) < 0.5
    want = compiled(frozen, x), compiled(frozen, x, reset=reset)
    monkeypatch.setattr(known, "find", None)
    monkeypatch.setattr(gemm, "pack", None)
    assert_close((compiled(frozen, x), compiled(frozen, x, reset=reset)), want, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda frozen, patch: frozen.state_dict()["rec.weight"].data.mul_(2),
        lambda frozen, patch: frozen.register_forward_hook(
            lambda module, given, result: (-result[0], result[1])
        ),
        lambda frozen, patch: patch.setitem(globals(), "GAIN", 3.0),
    ],
)
def test_frozen_cell_agrees_with_a_loop_over_itself(change, monkeypatch):
    frozen, x = cf.freeze(Formula(lambda m, x, h: torch.tanh(m.z(x, h) * GAIN))), torch.randn(3, 4, I)
    for _ in range(2):
        for batch in (3, 2, 3):
            assert_close(compiled(frozen, x[:batch]), reference(frozen, x[:batch]), 1e-5)
        change(frozen, monkeypatch)


def test_frozen_cell_is_saved_and_loaded_with_its_owner():
    cell, x = make("lstm"), torch.randn(3, 4, I)
    saved, loaded = nn.ModuleList([cf.freeze(cell)]), nn.ModuleList([cf.freeze(make("lstm"))])
    compiled(loaded[0], x)
    assert list(saved.state_dict()) == list(nn.ModuleList([cell]).state_dict())
    loaded.load_state_dict(saved.state_dict())
    assert_close(compiled(loaded[0], x), compiled(saved[0], x), 0)
    with pytest.raises(RuntimeError, match=r"Missing.*0\.kernel"):
        loaded.load_state_dict({})


def test_only_a_module_can_be_frozen():
    with pytest.raises(TypeError, match="Derive your cell"):
        cf.freeze(lambda x, h: (h, h))


def test_frozen_cell_follows_its_owner_to_another_type():
    cell, x = make("lstm"), torch.randn(3, 4, I)
    owner = nn.ModuleList([cf.freeze(cell)])
    compiled(owner[0], x)
    assert_close(compiled(owner.double()[0], x.double()), plain_loop(cell.double(), x.double()))


def test_streaming_one_step_at_a_time():
    cell, x = make("stack").double().eval(), torch.randn(1, 7, I).double()
    frozen, states, outputs = cf.freeze(cell), [random_state(cell, 1)], []
    for step in x.split(1, 1):
        output, state = compiled(frozen, step, None, states[-1])
        outputs.append(output)
        states.append(state)
    assert_close((torch.cat(outputs, 1), states[-1]), plain_loop(cell, x, None, states[0]))
    assert_close(states[3], plain_loop(cell, x[:, :3], None, states[0])[1])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("backend", ["compiled", "reference"])
def test_masks_per_sequence_and_per_step(backend, frozen):
    def step(m, x, h):
        return (cf.sequence_dropout(x, 0.25, True), nn.functional.dropout(x, 0.25)), h

    cell, x = cf.freeze(Formula(step)) if frozen else Formula(step), torch.ones(40, 8, 100)
    (held, fresh), (held_next, _) = (cf.dynamic_rnn(cell, x, backend=backend)[0] for _ in range(2))
    assert (held == held[:, :1]).all() and (held != held[:1]).any() and (held != held_next).any()
    assert (fresh[:, 1:] != fresh[:, :-1]).float().mean() == pytest.approx(2 * 0.25 * 0.75, abs=0.02)
    for kept in (held, fresh):
        assert kept.unique().tolist() == pytest.approx([0, 4 / 3]) and kept.mean() == pytest.approx(
            1, abs=0.04
        )


def test_frozen_cell_sees_a_write_to_a_tensor_that_is_not_its_own():
    outside = torch.randn(H, H)
    frozen, x = cf.freeze(Formula(lambda m, x, h: torch.tanh(m.z(x, h) @ outside))), torch.randn(3, 4, I)
    for _ in range(2):
        with torch.inference_mode():
            assert_close(compiled(frozen, x), reference(frozen, x), 1e-5)
        outside.data.mul_(0.5)


def test_an_attribute_of_a_frozen_cell_is_not_set_in_vain():
    with pytest.raises(AttributeError, match="freeze again"):
        cf.freeze(cf.BasicLSTMCell(I, H)).forget_bias = 0.0


def test_frozen_step_that_depends_on_strides():
    def step(m, x, h):
        x = x.clone()
        x.contiguous().mul_(2)
        return torch.tanh(m.z(x, h))

    frozen, x = cf.freeze(Formula(step)), torch.randn(3, 4, I)
    for given in (x, x.permute(2, 1, 0).contiguous().permute(2, 1, 0), x):
        assert_close(compiled(frozen, given), reference(frozen, given), 1e-5)


def test_a_cell_of_pytorchs_keeps_its_keys():
    frozen, other, x = cf.freeze(torch.nn.GRUCell(3, 4)), torch.nn.GRUCell(3, 4), torch.randn(2, 3)
    frozen.load_state_dict(other.state_dict())
    assert frozen.state_dict().keys() == other.state_dict().keys()
    torch.testing.assert_close(frozen(x, torch.zeros(2, 4))[1], other(x))
