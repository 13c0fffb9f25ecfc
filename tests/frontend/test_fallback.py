"""What does not compile runs exactly as in the plain loop, with one warning that says why and where."""

import copy
import linecache
import random
import re
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_close, with_gradients
from torch import nn
from user_cells import Formula, H, I

import cellfuse as cf
from cellfuse import ir
from cellfuse.frontend import known
from cellfuse.frontend.lowering import pointwise

calls = 0


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t

    @staticmethod
    def backward(ctx, g):
        return -g.clamp(-0.1, 0.1)


def backward_hook(m, x, h):
    z = m.z(x, h)
    z.register_hook(lambda g: g.clamp(-0.1, 0.1))  # here
    return z


def hook_on_weight(m, x, h):
    weight = m.W * 2
    weight.register_hook(lambda g: g.clamp(-0.1, 0.1))  # here
    return m.inp(x) + h @ weight


def count_in_attribute(m, x, h):
    m.count += 1  # here
    return m.z(x, h) / m.count


def count_in_dict(m, x, h):
    m.notes["count"] += 1  # here
    return m.z(x, h)


def count_in_object(m, x, h):
    m.config.steps += 1  # here
    return m.z(x, h) * torch.tensor(1 / m.config.steps)


def count_in_global(m, x, h):
    global calls
    calls += 1  # here
    return m.z(x, h)


def count_in_queue(m, x, h):
    m.recent.append(len(m.recent))  # here
    return m.z(x, h)


def keep_gates(m, x, h):
    m.log.append(m.z(x, h).detach())  # here
    return m.z(x, h)


def first_step_differs(m, x, h):
    scale = m.inp.bias if m.count else m.rec.bias
    m.count = 1  # here
    return m.z(x, h) * scale


def mask_kept_by_hand(m, x, h):
    if m.cached is None:
        m.cached = torch.bernoulli(torch.full_like(h, 0.5))  # here
    return m.z(x, h * m.cached)


def built_at_first_step(m, x, h):
    if not hasattr(m, "late"):
        m.late = nn.Linear(x.shape[-1], H)  # here
    return m.late(x) + h


def change_state_in_place(m, x, h):
    h = h.detach()
    h += m.inp(x)  # here
    return h


def change_through_data(m, x, h):
    z = m.z(x, h).tanh()
    z.data.clamp_(-0.2, 0.2)  # here
    return z


def change_what_was_detached(m, x, h):
    z = m.z(x, h)
    z.detach().mul_(2)
    return z.tanh()  # here


def inner_autocast(m, x, h):
    with torch.autocast("cpu"):
        z = m.rec(h)  # here
    return m.inp(x) + z


def masks_then_strides(m, x, h):
    z = cf.sequence_dropout(F.dropout(m.z(x, h)), 0.5)
    return z.as_strided(z.shape, (H, 1))  # here


CASES = {
    backward_hook: "register_hook",
    hook_on_weight: "register_hook",
    count_in_attribute: "count",
    count_in_dict: "notes",
    count_in_object: "steps",
    count_in_global: "calls",
    count_in_queue: "recent",
    keep_gates: "log",
    change_state_in_place: "in place",
    change_through_data: "data",
    change_what_was_detached: "detached view",
    inner_autocast: "autocast",
    masks_then_strides: "as_strided",
    lambda m, x, h: m.z(x, h) * h.mean().item(): "value",
    lambda m, x, h: m.inp(x) + h @ Reverse.apply(m.W): "not linear",
    lambda m, x, h: m.z(x, h) * (random.random() < 0.5): "random",
    lambda m, x, h: m.z(x, h) * float(np.random.rand() < 0.5): "RandomState",
    lambda m, x, h: m.z(x, h) + torch.randn(h.shape, generator=m.generator): "generator",
    lambda m, x, h: F.dropout(m.z(x, h)) + torch.poisson(h.abs()): "poisson",
    lambda m, x, h: m.z(x, h) + h.view(torch.int32) % 2: "view",
    lambda m, x, h: m.z(x, h) + h.new_tensor(h.detach().tolist()): "tolist",
    lambda m, x, h: m.z(x, h) + torch.tensor([h.detach()[0, 0]]): "value",
    lambda m, x, h: m.z(x, h) + torch.from_numpy(h.detach().numpy() * 2): "numpy",
    lambda m, x, h: torch.fft.fft(h).real: "fft",  # a call that leaves nothing to fuse
    lambda m, x, h: h + F.conv1d(h[:, None], m.v.view(1, 1, H), padding=9999)[:, 0, :H]: "large conv",
    lambda m, x, h: m.z(x, h) + cf.dynamic_rnn(lambda x, h: (h + x, h), h[:, None], None, h)[1]: "driver",
}
SETTLE = [first_step_differs, mask_kept_by_hand, built_at_first_step]


def stateful(step):
    global calls
    calls = 0
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    cell = Formula(step)
    cell.count, cell.cached, cell.log, cell.notes, cell.recent = 0, None, [], {"count": 0}, deque(maxlen=9)
    cell.config, cell.norm, cell.generator = SimpleNamespace(steps=0), nn.BatchNorm1d(H), torch.Generator()
    cell.register_buffer("ticks", torch.zeros(()))
    return cell


def everything(cell, x, backend):
    results = cf.dynamic_rnn(cell, x, None, torch.ones(len(x), H) / 3, backend=backend)
    tensors = (
        with_gradients(results, list(cell.parameters())),
        dict(cell.state_dict()),
        cell.log,
        torch.rand(1),
    )
    return tensors, (
        calls,
        cell.count,
        cell.notes,
        cell.recent,
        cell.config,
        random.random(),
        np.random.rand(),
    )


@pytest.mark.parametrize(("step", "reason"), CASES.items(), ids=CASES.values())
def test_falls_back(step, reason):
    x = torch.randn(3, 6, I)
    want = everything(stateful(step), x, "reference")
    explanation = cf.explain(stateful(step), x)
    assert re.search(f"plain loop.*({reason})", explanation)
    line = linecache.getline(
        *(lambda file, n: (file, int(n)))(*explanation.rpartition(", at ")[2].split(":"))
    )
    assert (
        line.endswith("# here\n") or f'"{reason}"' in line or (step.__name__ == "<lambda>" and "m.z(" in line)
    )
    with pytest.raises(cf.NotCompilable, match=reason):
        cf.dynamic_rnn(stateful(step), x, backend="compiled")
    known._entries.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # first observed, then known
            got = everything(cell := stateful(step), x, "auto")
            (results, gradients), *effects = got[0]
            assert_close((results, effects), (want[0][0][0], list(want[0][1:])), 0)
            assert_close(
                gradients, want[0][0][1], 1e-4
            )  # an observed step adds up its state's in another order
            assert got[1] == want[1]
        cf.dynamic_rnn(cell, x)
    assert [w.filename for w in caught] == [__file__] * 2 and re.search(reason, str(caught[0].message))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [{}, {"reverse": True}, {"sequence_length": [5, 1, 0], "reverse": True}, {"sequence_length": [5, 1, 0]}],
)
@pytest.mark.parametrize("step", SETTLE)
def test_step_that_sets_something_up_stands_before_the_kernel(step, options):
    x, found = torch.randn(3, 5, I), []
    for backend in ("reference", "compiled", "compiled"):
        cell = stateful(step)
        results = cf.dynamic_rnn(cell, x, backend=backend, **options)
        found.append((with_gradients(results, list(cell.parameters())), torch.rand(1)))
        assert_close(found[-1], found[0], 1e-5)
    assert "after 1 of its steps" in cf.explain(stateful(step), x)


def test_packed_sequence_after_a_step_that_stands():
    x = nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, I), [2, 5, 1], enforce_sorted=False)
    got, want = (
        cf.dynamic_rnn(stateful(first_step_differs), x, backend=b) for b in ("compiled", "reference")
    )
    assert_close((got[0].data, got[1]), (want[0].data, want[1]), 1e-5)


def test_single_steps_that_keep_changing_something_end_with_a_warning():
    cell, x = stateful(count_in_attribute), torch.randn(3, 1, I)
    with pytest.warns(UserWarning, match="count") as caught:
        for _ in range(5):
            cf.dynamic_rnn(cell, x)
    assert cell.count == 5 and len(caught) == 1


def test_kernel_that_differs_from_the_real_step_is_not_trusted(monkeypatch):
    monkeypatch.setitem(pointwise.ARITHMETIC, torch.ops.aten.asinh, pointwise.tanh)
    cell, x = Formula(lambda m, x, h: m.z(x, h).asinh() * 0.93), torch.randn(3, 4, I)
    with pytest.warns(UserWarning, match="bug report"):
        assert_close(cf.dynamic_rnn(cell, x), cf.dynamic_rnn(cell, x, backend="reference"), 0)


def test_kernel_whose_gradient_differs_is_not_trusted(monkeypatch):
    monkeypatch.setitem(
        pointwise.ARITHMETIC, torch.ops.aten.asinh, lambda input: ir.apply("asinh", input).detach()
    )
    with pytest.raises(cf.NotCompilable, match="bug report"):
        cf.dynamic_rnn(
            Formula(lambda m, x, h: m.z(x, h).asinh() * 0.94), torch.randn(3, 4, I), backend="compiled"
        )


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_layers_are_not_taken_for_rows(backend):
    def step(x, state):
        y, state = lstm(x[None], state)
        seen.append(y)
        return y[0], state

    lstm, state, seen = nn.LSTM(I, H, 2), (torch.zeros(2, 2, H),) * 2, []
    for _ in range(2):
        with pytest.raises(ValueError, match="batch on axis 1"):
            cf.dynamic_rnn(step, torch.randn(2, 4, I), [4, 2], state, backend=backend)


@pytest.mark.parametrize("where", ["layer", "all modules"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_hooks_see_every_step(kind, where):
    cell, x, seen = Formula(lambda m, x, h: m.z(x, h).tanh()), torch.randn(3, 4, I, requires_grad=True), []
    cf.dynamic_rnn(cell, x, backend="compiled")
    owner, prefix = (cell.inp, "") if where == "layer" else (nn.modules.module, "module_")
    handle = getattr(owner, f"register_{prefix}{kind}")(lambda module, *values: seen.append(module))
    with handle, pytest.warns(UserWarning, match="hook|seen"):
        cf.dynamic_rnn(cell, x)[0].sum().backward()
    assert seen.count(cell.inp) == 4


def test_integer_state_is_not_rounded():
    cell = Formula(lambda m, x, state: (m.inp(x), state + 1), torch.Size([]))
    with pytest.warns(UserWarning, match="integer is too large"):
        assert cf.dynamic_rnn(cell, torch.randn(1, 4, I), None, torch.tensor([2**40]))[1] == 2**40 + 4


@pytest.mark.filterwarnings("ignore:This overload")
def test_factor_before_the_operands_is_not_taken_for_one():
    cell, x = Formula(lambda m, x, h: h.addcdiv(0.5, m.inp(x), m.rec(h).exp())), torch.randn(3, 4, I)
    assert_close(
        cf.dynamic_rnn(cell, x, backend="compiled"), cf.dynamic_rnn(cell, x, backend="reference"), 1e-5
    )


def test_state_that_grows():
    cell = Formula(lambda m, x, cache: (cache.sum(1), torch.cat([cache, x[:, None]], 1)), torch.Size([0, I]))
    x = torch.randn(3, 4, I)
    with pytest.warns(UserWarning, match="returns one of"):
        assert torch.equal(cf.dynamic_rnn(cell, x)[1], x)


def test_lazy_module_compiles_once_it_is_built():
    cell, x = Formula(lambda m, x, h: m.z(x, h).tanh()), torch.randn(3, 4, I)
    cell.inp = nn.LazyLinear(H)
    first = cf.dynamic_rnn(cell, x, backend="compiled")
    assert_close(cf.dynamic_rnn(copy.deepcopy(cell), x, backend="reference"), first, 1e-5)


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_a_step_that_catches_a_bad_index():
    table, ids = torch.nn.Embedding(5, 4), torch.tensor([[0, 1, 2, 3, 7, 1]] * 3)

    def step(i, h):
        try:
            return table(i), h
        except IndexError:
            return table(i.clamp(max=4)), h

    for given, backend in (ids % 5, "compiled"), (ids, "auto"), (ids.flip(1), "auto"):
        outputs, _ = cf.dynamic_rnn(step, given, initial_state=torch.zeros(3, 1), backend=backend)
        assert outputs.equal(table(given.clamp(max=4)))


def test_a_step_that_switches_autocast_off_keeps_its_precision():
    decay = 0.999 * torch.eye(4)

    def step(x, h):
        with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
            return x, h @ decay

    with torch.autocast("cpu"), pytest.warns(UserWarning, match="autocast"):
        _, state = cf.dynamic_rnn(step, torch.zeros(3, 100, 1), initial_state=torch.ones(3, 4))
    torch.testing.assert_close(state, torch.full((3, 4), 0.999**100))
