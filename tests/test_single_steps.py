"""A frozen cell's recurring calls are one native call, and still notice whatever changes."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import optree
import pytest
import torch
from plain_loop import assert_close, plain_loop
from torch import nn
from user_cells import Formula, H, I, make, random_state

import cellfuse as cf
from cellfuse import frozen_calls, shortcuts
from cellfuse.frontend import watchpoints
from cellfuse.runtime.cpu import loop, tape

WARM = 4
GAIN, OTHER = 1.0, 0


def agrees(frozen, x, state, times=WARM):
    for _ in range(times):
        assert_close(frozen(x, state), frozen.plain_step()(x, state), 1e-5)


@pytest.mark.parametrize(
    "name", ["lstm", "stack", "torch_gru", "layer_norm_lstm", "per_head_gates", "nested"]
)
def test_stepping_gives_the_loops_results_with_no_launch_from_python(name, monkeypatch):
    cell, x = make(name).eval(), torch.randn(2, 9, I)
    frozen, start = cf.freeze(cell), random_state(cell, 2)
    want = plain_loop(cell, x, None, start)
    for _ in range(WARM):
        cf.dynamic_rnn(frozen, x, None, start)
    state, outputs = start, []
    for t in range(9):
        if t == WARM + 1 and name != "nested" and not tape.target.CHECKED:
            monkeypatch.setattr(loop, "launch", None)
            monkeypatch.setattr(frozen_calls, "Call", None)
            monkeypatch.setattr(shortcuts, "Call", None)
        y, state = frozen(x[:, t], state)
        outputs.append(y)
    assert_close(cf.dynamic_rnn(frozen, x, None, start), want, 1e-5)
    assert_close((optree.tree_map(lambda *ys: torch.stack(ys, 1), *outputs), state), want, 1e-5)


def scaled(t, factor=1.0):
    return t * factor


def build():
    offset, outside = 0.0, torch.ones(H)

    def shift():
        nonlocal offset
        offset += 1

    class Settings:
        __slots__ = ("slope",)

    class Cell(cf.RNNCell):
        state_size, power = H, 1.0

        def forward(self, x, h):
            h = self.layer(x) * GAIN * self.power * self.gains[0] + h * self.options.keep * self.slots.slope
            return scaled(h) * abs(self.table["a"]) + offset, h * outside

    cell = Cell()
    cell.layer, cell.gains, cell.table = nn.Linear(I, H), [1.0], {"a": -1.0}
    cell.options, cell.slots = SimpleNamespace(keep=0.5), Settings()
    cell.slots.slope = 1.0
    frozen = cf.freeze(cell)
    return SimpleNamespace(frozen=frozen, cell=frozen.cell, kind=Cell, shift=shift, outside=outside)


def negate(module, given, result):
    return -result if isinstance(result, torch.Tensor) else (-result[0], result[1])


CHANGES = {
    "global": lambda s, patch: patch.setitem(globals(), "GAIN", 3.0),
    "builtin hidden": lambda s, patch: patch.setitem(globals(), "abs", float),
    "closure": lambda s, patch: s.shift(),
    "defaults": lambda s, patch: patch.setattr(scaled, "__defaults__", (2.0,)),
    "code": lambda s, patch: patch.setattr(scaled, "__code__", (lambda t, factor=1.0: t + factor).__code__),
    "class attribute": lambda s, patch: setattr(s.kind, "power", 2.0),
    "class attribute hidden": lambda s, patch: setattr(s.cell, "power", 2.0),
    "class": lambda s, patch: setattr(s.cell, "__class__", type("Other", (s.kind,), {"power": 2.0})),
    "dict of attributes": lambda s, patch: object.__setattr__(
        s.cell, "__dict__", vars(s.cell) | {"power": 2}
    ),
    "list": lambda s, patch: s.cell.gains.__setitem__(0, 2.0),
    "list grown": lambda s, patch: s.cell.gains.__setitem__(slice(0), [2.0] * 50),
    "dict": lambda s, patch: s.cell.table.update(a=2.0),
    "namespace": lambda s, patch: setattr(s.cell.options, "keep", 2.0),
    "slot": lambda s, patch: setattr(s.cell.slots, "slope", 2.0),
    "tensor outside": lambda s, patch: s.outside.data.mul_(2),
    "parameter": lambda s, patch: setattr(s.cell.layer, "bias", nn.Parameter(torch.ones(H), False)),
    "loaded": lambda s, patch: s.frozen.load_state_dict({"layer.bias": torch.ones(H)}, strict=False),
    "hook": lambda s, patch: s.frozen.register_forward_hook(negate),
    "inner hook": lambda s, patch: s.cell.layer.register_forward_hook(negate),
    "global hook": lambda s, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, negate),
    "library": lambda s, patch: patch.setattr(nn.Linear, "forward", lambda m, x: x @ m.weight.T),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_at_the_next_step(change, monkeypatch):
    built, x, h = build(), torch.randn(2, I), torch.randn(2, H)
    agrees(built.frozen, x, h)
    before = built.frozen(x, h)
    CHANGES[change](built, monkeypatch)
    assert not all(map(torch.allclose, built.frozen.plain_step()(x, h), before))
    agrees(built.frozen, x, h)


@pytest.mark.skipif(not watchpoints._versions_count_writes(), reason="this Python's dicts have no versions")
def test_other_globals_may_change_without_a_guard_running(monkeypatch):
    frozen, x, h = build().frozen, torch.randn(2, I), torch.randn(2, H)
    agrees(frozen, x, h)
    for entry in frozen.kept[False].entries.values():
        monkeypatch.setattr(entry.binding.step, "guard", None)
    monkeypatch.setitem(globals(), "OTHER", 1)
    agrees(frozen, x, h)


def test_side_effects_happen_once_a_step():
    frozen, x, seen = cf.freeze(cf.GRUCell(I, H)), torch.randn(2, I), []
    agrees(frozen, x, h := torch.randn(2, H))
    frozen.register_forward_hook(lambda *_: seen.append(1))
    for count in range(1, 8):
        assert_close(frozen(x, h), frozen.cell(x, h), 1e-5)
        assert len(seen) == count


def test_what_no_kernel_takes_goes_to_the_cells_own_code():
    frozen, x, h = cf.freeze(nn.GRUCell(H, H)), torch.randn(2, H), torch.randn(2, H)
    agrees(frozen, x, h)
    agrees(frozen, x[0], h[0])
    agrees(frozen, x, None)
    agrees(copy.copy(frozen), x, h)
    assert_close(frozen(x=x, state=h), frozen(x, h), 1e-5)
    assert_close(torch.vmap(frozen)(x[None], h[None])[0][0], frozen(x, h)[0], 1e-5)
    with torch.autocast("cpu"):
        assert_close(frozen(x, h), frozen.cell(x, h), 0)
    with torch.autograd.forward_ad.dual_level():
        y, _ = frozen(torch.autograd.forward_ad.make_dual(x, h), h)
        assert torch.autograd.forward_ad.unpack_dual(y).tangent is not None
    with pytest.raises((RuntimeError, ValueError)):
        frozen(x[:, 1:], h)
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(f(x, h)[0].sum(), x) for f in (frozen, frozen.cell)), 0)


def test_a_frozen_cell_inside_another_step_compiles():
    frozen, x = cf.freeze(cf.GRUCell(I, H)), torch.randn(2, 4, I)
    agrees(frozen, x[:, 0], torch.zeros(2, H))
    stack = cf.MultiRNNCell([frozen])
    assert_close(cf.dynamic_rnn(stack, x, backend="compiled"), plain_loop(stack, x), 1e-5)


def test_an_index_out_of_range_raises_the_cells_own_error():
    class Reader(cf.GRUCell):
        def forward(self, x, h):
            return super().forward(self.table(self.table(x).argmax(1) + x), h)

    cell, h = Reader(I, H), torch.randn(2, H)
    cell.table = nn.Embedding(3 * I, I)
    frozen = cf.freeze(cell)
    agrees(frozen, torch.tensor([1, 2]), h)
    with pytest.raises(IndexError):
        frozen(torch.tensor([1, 3 * I]), h)
    agrees(frozen, torch.tensor([0, 3]), h)


def test_weights_may_move_to_shared_memory():
    frozen, x, h = cf.freeze(nn.GRUCell(I, 4 * H)), torch.randn(2, I), torch.randn(2, 4 * H)
    agrees(frozen, x, h)
    for p in frozen.cell.parameters():  # as sending the cell to another process does
        torch.full_like(p.share_memory_(), torch.nan)  # this is likely to take the freed memory
    agrees(frozen, x, h)


def test_each_step_draws_afresh():
    frozen, x = cf.freeze(Formula(lambda m, x, h: h + torch.randn_like(h))), torch.randn(2, I)
    assert len({frozen(x, torch.zeros(2, H))[0].sum().item() for _ in range(8)}) == 8


def test_threads_share_a_frozen_cell_which_goes_with_its_last_reference():
    cell, xs = make("lstm"), torch.randn(4, 1, 200, I)
    cells = [cf.freeze(cell)]

    def stream(x):
        state = cell.zero_state(1)
        for step in x.unbind(1):
            _, state = cells[0](step, state)
        return state

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(stream, xs)), [plain_loop(cell, x)[1] for x in xs], 1e-5)
    gc.collect()
    alive = weakref.ref(cells.pop())
    assert alive() is None


def test_a_computed_weight_is_kept_once_for_all_batch_sizes():
    frozen = cf.freeze(Formula(lambda m, x, h: (h @ m.rec.weight.tanh()).sin()))
    for batch in (2, 3, 5):
        agrees(frozen, torch.randn(batch, I), torch.randn(batch, H))
    bindings = [entry.binding for entry in frozen.kept[False].entries.values()]
    assert len(bindings) == 3 and len({id(t) for b in bindings for t in (*b.views, b.constant[-1])}) == 1


@pytest.mark.parametrize("returns_it", [True, False])
def test_a_step_that_writes_to_its_state_is_taken_once(returns_it):
    class Counter(torch.nn.Module):
        def forward(self, x, state):
            state["n"] = state["n"] + x
            return state["n"] * 1, state if returns_it else dict(state)

    frozen = cf.freeze(Counter())
    for batch in (2, 1):
        state = {"n": torch.zeros(batch, 3)}
        for count in range(1, 6):
            y, new = frozen(torch.ones(batch, 3), state)
            assert {t.unique().item() for t in (y, state["n"], new["n"])} == {count}
            assert (new is state) == returns_it
            state = new
