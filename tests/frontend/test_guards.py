"""A known call runs none of the step's Python, yet notices all that has changed."""

import copy
import gc
import math
import os
import sys
import threading
import warnings
import weakref
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from plain_loop import assert_close, assert_compiles, plain_loop
from torch import nn
from user_cells import Formula, H, I, make

import cellfuse as cf
from cellfuse.frontend import learning
from cellfuse.runtime.cpu import native

compiled = partial(cf.dynamic_rnn, backend="compiled")


def adjustable():
    def step(m, x, h):
        z = m.z(x, h) * m.gain + m.shift(h).clamp(min=m.floor) * m.s.item() + m.extra(m, x, h)
        return m.activation(z / len(x) if m.training else z)

    cell = Formula(step).double()
    cell.gain, cell.floor, cell.activation = 0.7, -0.1, torch.tanh
    cell.shift, cell.extra = lambda h: h[:, :1], lambda m, x, h: h * m.v * m.v
    return cell


CHANGES = {
    "eval": lambda m: m.eval(),
    "number": lambda m: setattr(m, "gain", -1.3),
    "number to tensor": lambda m: setattr(m, "gain", nn.Parameter(torch.randn(H).double())),
    "function": lambda m: setattr(m, "activation", torch.sigmoid),
    "new parameter": lambda m: setattr(m.rec, "weight", nn.Parameter(torch.randn(H, H).double())),
    "no bias": lambda m: setattr(m.rec, "bias", None),
    "data in place": lambda m: m.rec.weight.data.add_(0.1),
    "data replaced": lambda m: setattr(m.inp.weight, "data", torch.randn(I, H).double().t()),
    "value read by item": lambda m: m.s.data.add_(1),
    "keyword": lambda m: setattr(m, "floor", 0.2),
    "slice": lambda m: setattr(m, "shift", lambda h: h[:, 1:2]),
    "shape of a parameter": lambda m: setattr(m.v, "data", torch.randn(1).double()),
    "two tensors for one": lambda m: setattr(m, "extra", lambda m, x, h: h * m.v * m.rec.bias),
    "state for a parameter": lambda m: setattr(m, "extra", lambda m, x, h: h * m.v * h),
    "one call fewer": lambda m: setattr(m, "activation", lambda z: z),
    "one call more": lambda m: setattr(m, "activation", lambda z: z.tanh().sin()),
    "another result": lambda m: setattr(m, "activation", lambda z: (torch.tanh(z), z)),
    "no_grad": lambda m: setattr(m, "activation", torch.no_grad()(torch.tanh)),
    "requires_grad": lambda m: m.rec.requires_grad_(False),
    "pure hook": lambda m: m.rec.register_forward_hook(lambda module, arguments, y: y * 2),
    "parametrisation": lambda m: nn.utils.parametrize.register_parametrization(m.rec, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_between_calls(change):
    cell, x = adjustable(), torch.randn(3, 4, I).double()
    for _ in range(2):
        assert_compiles(cell, x)
    CHANGES[change](cell)
    for _ in range(2):
        assert_compiles(cell, x)


def test_indices_changed_between_calls():
    cell, x = make("shuffled").double(), torch.randn(3, 4, I).double()
    for _ in range(2):
        assert_compiles(cell, x)
        cell.order.data.copy_(cell.order.flip(0))


@pytest.mark.parametrize("effect", ["count", "keep", "keep out of sight"])
def test_side_effect_that_starts_between_calls(effect):
    class Tanh(torch.nn.Module):
        def forward(self, z):
            if self.on:
                self.calls += effect == "count"
                if effect != "count":
                    (self.kept.append if effect == "keep" else self.queue.put)(z)
            return torch.tanh(z)

    cell, x = adjustable(), torch.randn(3, 4, I).double()
    cell.activation = tanh = Tanh()
    tanh.on, tanh.calls, tanh.kept, tanh.queue = False, 0, [], SimpleQueue()
    for _ in range(2):
        compiled(cell, x)
    tanh.on = True
    with pytest.raises(cf.NotCompilable):
        compiled(cell, x)
    assert tanh.calls or tanh.kept or not tanh.queue.empty()


def python_run_by(call):
    """The names of this file's functions that `call` runs."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {code.co_name for code in names if code.co_filename == __file__} - {"<lambda>"}


def test_known_call_runs_none_of_the_steps_python():
    def step_with(weight):
        def step(x, h):
            return (torch.tanh(x @ weight + h),) * 2

        return step

    x, h = torch.randn(3, 4, I), torch.zeros(3, H)
    first, second = (step_with(weight) for weight in torch.randn(2, I, H))
    assert python_run_by(lambda: compiled(first, x, None, h)) == {"step"}
    assert not python_run_by(lambda: compiled(second, x, None, h))
    assert not python_run_by(lambda: compiled(second, x[:2], None, h[:2]))
    assert_close(compiled(second, x, None, h), plain_loop(second, x, None, h), 1e-5)


GAIN = 1.0


class Options:
    shared = 1.0

    def __init__(self):
        self.inner, self.table, self.name, self.a, self.b = (
            SimpleNamespace(gain=1.0),
            {"k": [1.0]},
            "a",
            1.0,
            2.0,
        )
        self.array, self.mode, self.fast = np.ones(H), object(), object()

    def method(self, default=1.0):
        return default

    @property
    def computed(self):
        return self.a

    def __getitem__(self, key):
        return self.b


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


READS = {
    "global": (lambda o: GAIN, lambda o, patch: patch.setitem(globals(), "GAIN", 3.0)),
    "builtin": (lambda o: abs(-1.0), lambda o, patch: patch.setitem(globals(), "abs", lambda v: 3.0)),
    "module": (lambda o: math.e, lambda o, patch: patch.setattr(math, "e", 3.0)),
    "local import": (lambda o: imported(), lambda o, patch: patch.setattr(math, "tau", 3.0)),
    "nested": (lambda o: o.inner.gain, lambda o, patch: setattr(o.inner, "gain", 3.0)),
    "container": (lambda o: o.table["k"][0], lambda o, patch: o.table["k"].insert(0, 3.0)),
    "array": (lambda o: torch.from_numpy(o.array), lambda o, patch: o.array.fill(3)),
    "class attribute": (lambda o: o.shared, lambda o, patch: patch.setattr(Options, "shared", 3.0)),
    "shadowed": (lambda o: o.shared, lambda o, patch: setattr(o, "shared", 3.0)),
    "method": (lambda o: o.method(), lambda o, patch: patch.setattr(Options, "method", lambda self: 3.0)),
    "default": (lambda o: o.method(), lambda o, patch: patch.setattr(Options.method, "__defaults__", (3.0,))),
    "property": (lambda o: o.computed, lambda o, patch: setattr(o, "a", 3.0)),
    "operator": (lambda o: o[0], lambda o, patch: setattr(o, "b", 3.0)),
    "absent": (lambda o: getattr(o, "late", 1.0), lambda o, patch: setattr(o, "late", 3.0)),
    "by a name": (lambda o: getattr(o, o.name), lambda o, patch: setattr(o, "a", 3.0)),
    "by a computed name": (lambda o: getattr(o, "A".lower()), lambda o, patch: setattr(o, "a", 3.0)),
    "through vars": (lambda o: vars(o)["a"], lambda o, patch: setattr(o, "a", 3.0)),
    "through __dict__": (lambda o: o.__dict__["a"], lambda o, patch: setattr(o, "a", 3.0)),
    "attrgetter": (lambda o: attrgetter("inner.gain")(o), lambda o, patch: setattr(o.inner, "gain", 3.0)),
    "identity": (lambda o: 1 + (o.mode is o.fast), lambda o, patch: setattr(o, "mode", o.fast)),
    "slot": (lambda o: o.slotted.gain, lambda o, patch: setattr(o.slotted, "gain", 3.0)),
    "type of a number": (lambda o: 1 + isinstance(o.a, int), lambda o, patch: setattr(o, "a", 1)),
    "environment": (lambda o: float(os.environ.get("GAIN", 1)), lambda o, patch: patch.setenv("GAIN", "3")),
    "thread-local": (lambda o: o.local.gain, lambda o, patch: setattr(o.local, "gain", 3.0)),
    "format": (lambda o: float("{0.a}".format(o)), lambda o, patch: setattr(o, "a", 3.0)),  # noqa: UP030, UP032
    "compared": (
        lambda o: 1 + (o.inner == SimpleNamespace(gain=1.0)),
        lambda o, patch: setattr(o.inner, "gain", 3.0),
    ),
    "by its id": (lambda o: o.by_id.get(id(o.mode), 3.0), lambda o, patch: setattr(o, "mode", object())),
    "function's name": (
        lambda o: len(imported.__name__),
        lambda o, patch: patch.setattr(imported, "__name__", "f"),
    ),
    "large table": (lambda o: o.large[70][0], lambda o, patch: o.large[70].insert(0, 3.0)),
    "NumPy's Python": (lambda o: float(np.clip(np.mean(o.array), 0, 9)), lambda o, patch: o.array.fill(3)),
    "dropped": (lambda o: 1 + (o.weak() is None), lambda o, patch: setattr(o, "target", None)),
    "tensor's attribute": (lambda o: o.t.gain, lambda o, patch: setattr(o.t, "gain", 3.0)),
    "tensor's values": (lambda o: o.t.tolist()[0], lambda o, patch: o.t.data.fill_(3)),
    "shape from values": (lambda o: len(o.t.nonzero()), lambda o, patch: o.t.data[0].zero_()),
}


def imported():
    from math import tau

    return tau


@pytest.mark.parametrize("kind", READS)
def test_what_the_step_read_changes_between_calls(kind, monkeypatch):
    (read, change), options = READS[kind], Options()
    options.slotted, options.local, options.t = Slotted(), threading.local(), torch.ones(2)
    options.by_id, options.large = {id(options.mode): 1.0}, {n: [1.0] for n in range(30_000)}
    options.target = Options()
    options.weak = weakref.ref(options.target)
    options.local.gain = options.t.gain = 1.0

    def step(x, h):
        return (torch.tanh(x * read(options) + h),) * 2

    x, h, found = torch.randn(3, 4, H).double(), torch.zeros(3, H).double(), []
    for _ in range(2):
        found.append(compiled(step, x, None, h))
        assert not python_run_by(lambda: compiled(step, x, None, h))
        assert_close(found[-1], plain_loop(step, x, None, h))
        change(options, monkeypatch)
    assert not torch.allclose(found[0][0], found[1][0])


def test_what_the_step_does_not_read_is_not_guarded():
    cell, x = adjustable(), torch.randn(3, 4, I).double()
    cell.history, cell.lock, cell.huge = [], threading.Lock(), [[n] for n in range(50_000)]
    compiled(cell, x)
    cell.history.append(1)
    cell.iteration = 5
    assert not python_run_by(lambda: compiled(cell, x))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, h: (x / len(x), h),
        lambda x, h: (x[:3] if x.size(0) < 4 else -x, h),
        lambda x, h: (x.reshape(3, -1).softmax(1).reshape(-1, 2), h),
        lambda x, h: (x.roll(3, 0), h),
        lambda x, h: (x * torch.ones_like(x).sum(), h),
    ],
)
@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_step_that_means_something_else_at_another_batch_size(step):
    for batch in (3, 6, 3):
        x, h = torch.randn(batch, 4, 2), torch.zeros(batch, 1)
        assert_close(cf.dynamic_rnn(step, x, None, h), plain_loop(step, x, None, h), 1e-6)


def test_step_that_looks_at_whether_a_gradient_is_needed():
    def step(x, h):
        return (x * 2 if h.requires_grad else x), h + x

    for needs in (True, False, True):
        x, h = torch.randn(3, 6, 2, requires_grad=needs), torch.zeros(3, 2)
        assert_close(compiled(step, x, None, h), plain_loop(step, x, None, h), 1e-6)


def test_error_that_the_step_catches_may_come_and_go():
    matrix = torch.eye(2)

    def step(x, h):
        try:
            return x @ torch.linalg.cholesky(matrix), h
        except RuntimeError:
            return -x, h

    x, h = torch.randn(3, 4, 2), torch.zeros(3, 1)
    for sign in (1, -1, -1):
        matrix *= sign
        with warnings.catch_warnings(action="ignore"):
            assert_close(cf.dynamic_rnn(step, x, None, h), plain_loop(step, x, None, h), 1e-6)


def test_step_with_a_cache_of_its_own_compiles():
    @lru_cache(maxsize=8)
    def gains(width):
        return [torch.arange(width)]

    x, h = torch.randn(3, 4, 2), torch.zeros(3, 1)
    for _ in range(2):
        assert_close(compiled(lambda x, h: (x * gains(2)[0], h), x, None, h)[0], x * gains(2)[0], 0)
        gains(2)[0] = torch.arange(2, 4)


def test_known_step_keeps_no_weight_alive():
    cell, x = make("stack").double().eval(), torch.randn(3, 4, I).double()
    nn.utils.parametrize.register_parametrization(cell.cells[0].cell.gates, "kernel", nn.Tanh())
    assert_compiles(cell, x)
    weights = list(map(weakref.ref, cell.parameters()))
    del cell
    gc.collect()
    assert all(weight() is None for weight in weights)


def test_new_batch_length_or_constant_compiles_nothing(monkeypatch):
    cell = adjustable()
    assert_compiles(cell, torch.randn(3, 4, I).double())
    monkeypatch.setattr(native, "object_code", None)
    monkeypatch.setattr(native.disk, "read", None)
    for batch, steps, cell.gain in [(2, 1, 0.7), (11, 9, 0.123), (H, 2, -5.0), (70, 3, 0.7)]:
        assert_compiles(cell, torch.randn(batch, steps, I).double())
        assert_compiles(cell, torch.randn(batch, steps, I).double(), torch.randint(steps + 1, (batch,)))


def test_seed_gives_the_same_masks_whether_or_not_the_cell_is_new():
    cell, x, found = make("variational"), torch.randn(17, 3, I), []
    for _ in range(2):
        torch.manual_seed(1)
        found.append((compiled(cf.ZoneoutWrapper(cell, 0.31), x), torch.rand(1)))
    assert_close(*found, 0)


def test_steps_that_set_up_each_call_are_run_but_not_observed_again(monkeypatch):
    cell, x = nn.GRUCell(I, 8), torch.randn(3, 6, I)
    nn.utils.parametrizations.weight_norm(cell, "weight_hh")

    def run(backend):
        with nn.utils.parametrize.cached():
            y = cf.dynamic_rnn(cell, x, backend=backend)[0]
        return y, torch.autograd.grad(y.sum(), list(cell.parameters()))

    run("compiled")
    monkeypatch.setattr(learning, "observe", None)
    assert_close(run("compiled"), run("reference"), 1e-5)


@pytest.mark.parametrize(
    "gain",
    [
        lambda z: torch.autograd.Variable(torch.ones(z.size())),
        lambda z: torch.FloatTensor([2.0]),
        lambda z: torch.FloatTensor([z[0, 0].detach()]),
        lambda z: torch.autograd.Variable(z),
    ],
)
def test_legacy_constructors_give_the_loops_results(gain):
    cell, x = Formula(lambda m, x, h: torch.tanh((z := m.z(x, h)) * gain(z))), torch.randn(3, 4, I)
    with warnings.catch_warnings(action="ignore"):
        got = [cf.dynamic_rnn(cell, x, backend=backend)[0] for backend in ("auto", "auto", "reference")]
    results = [(y, torch.autograd.grad(y.sum(), cell.rec.weight)) for y in got]
    assert_close(results[:2], results[2:] * 2, 1e-5)


def test_numpys_error_state_is_guarded():
    cell = Formula(lambda m, x, h: torch.tanh(m.z(x, h) * min(1 / m.zero, 0.3)))
    cell.zero, x = np.float64(0), torch.randn(3, 4, I)
    with np.errstate(divide="ignore"):
        compiled(cell, x)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        compiled(cell, x)


def test_copies_of_containers_compile():
    cell, x = (
        Formula(lambda m, x, h: torch.tanh(m.z(*copy.copy([x, h])) * copy.deepcopy([2])[0])),
        torch.randn(3, 4, I),
    )
    assert_close(compiled(cell, x), plain_loop(cell, x), 1e-5)


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_a_step_that_asks_whether_a_weight_has_a_gradient():
    weight = torch.ones(4, requires_grad=True)

    def step(h, x):
        return h + (1 if weight.grad is None else 2), h

    for weight.grad in (torch.ones(4), None, torch.ones(4), None):
        assert cf.scan(step, torch.zeros(3, 4), length=5)[0].unique() == (5 if weight.grad is None else 10)
