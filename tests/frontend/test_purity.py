"""Python state of every kind advances at each step as in the user's own loop, and nothing is ever undone."""

import array
import collections
import cProfile
import ctypes
import dataclasses
import datetime
import functools
import gc
import io
import itertools
import logging
import queue
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_close, plain_loop, with_gradients
from torch import nn
from torch.nn.utils import prune

import cellfuse as cf
from cellfuse.frontend import known
from cellfuse.frontend.watch import Watch

pytestmark = pytest.mark.filterwarnings("ignore:.*plain loop", "ignore::DeprecationWarning")
STEPS = 9
X, H0 = torch.ones(2, STEPS, 1), torch.zeros(2, 1)


def stepping(number):
    return lambda x, h: (x * number(), h + x)


def counter_in(owner, name="t"):
    def number():
        setattr(owner, name, getattr(owner, name) + 1)
        return getattr(owner, name)

    setattr(owner, name, 0)
    return number


def deep():
    root = types.SimpleNamespace(a={"b": [types.SimpleNamespace(t=0)]})

    def number():
        root.a["b"][0].t += 1
        return root.a["b"][0].t

    return number


def in_closure():
    t = 0

    def number():
        nonlocal t
        t += 1
        return t

    return number


def in_default():
    def number(seen=[]):  # noqa: B006
        seen.append(1)
        return len(seen)

    return number


def in_item(container):
    def number():
        container[0] += 1
        return int(container[0])

    return number


def behind_an_operator():
    tick = in_closure()

    class Clock:
        __pos__ = lambda self: tick()  # noqa: E731

    clock = Clock()
    return lambda: +clock


def by_a_computed_name():
    owner = types.SimpleNamespace(t0=0)

    def number():
        setattr(owner, f"t{0}", getattr(owner, f"t{0}") + 1)
        return vars(owner)["t0"]

    return number


def in_a_cache():
    boxes = functools.cache(lambda: [0])

    def number():
        boxes()[0] += 1
        return boxes()[0]

    return number


def every_third_step():
    tick = in_closure()
    return lambda: tick() // 3


def through_a_queue():
    numbers = queue.SimpleQueue()
    for n in range(99):
        numbers.put(n)
    return numbers.get


def in_a_stream():
    stream = io.StringIO()
    return lambda: (stream.write("."), stream.tell())[1]


def in_native_memory():
    cell = ctypes.c_int(0)

    def number():
        cell.value += 1
        return cell.value

    return number


def reseeding():
    torch.manual_seed(5)
    return torch.rand(())


@dataclasses.dataclass(slots=True)
class Slots:
    t: int = 0


NUMBERS = {
    "attribute at depth": deep,
    "slot": lambda: counter_in(Slots()),
    "class": lambda: counter_in(type("Clock", (), {})),
    "module": lambda: counter_in(types.ModuleType("config")),
    "function": lambda: counter_in(lambda: None),
    "tensor's attribute": lambda: counter_in(torch.zeros(1)),
    "thread-local": lambda: counter_in(threading.local()),
    "closure": in_closure,
    "default": in_default,
    "operator": behind_an_operator,
    "computed name": by_a_computed_name,
    "cache": in_a_cache,
    "every third step": every_third_step,
    "array": lambda: in_item(np.zeros(1)),
    "bytearray": lambda: in_item(bytearray(1)),
    "typed array": lambda: in_item(array.array("i", [0])),
    "Counter": lambda: in_item(collections.Counter()),
    "tensor": lambda: in_item(torch.zeros(1)),
    "tensor's data": lambda: in_item(torch.zeros(1).data),
    "ctypes": in_native_memory,
    "bound pop": lambda: list(range(99)).pop,
    "long deque": lambda: collections.deque(range(30_000)).popleft,
    "count": lambda: functools.partial(next, itertools.count()),
    "iterator": lambda: iter(range(99)).__next__,
    "generator": lambda: functools.partial(next, (n * n for n in range(99))),
    "queue": through_a_queue,
    "stream": in_a_stream,
    "random": lambda: lambda: random.gauss(0, 1),
    "Random": lambda: random.Random(3).random,
    "numpy": lambda: functools.partial(np.random.normal, 0, 1),
    "numpy Generator": lambda: np.random.default_rng(3).random,
    "torch Generator": lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(3)),
    "reseeding": lambda: reseeding,
}


@pytest.mark.parametrize("kind", NUMBERS)
def test_state_advances_as_in_the_loop(kind):
    found = []
    for run in (cf.dynamic_rnn, plain_loop):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        step = stepping(number := NUMBERS[kind]())
        found.append([run(step, X, None, H0) for _ in range(3)] + [torch.as_tensor(number()), torch.rand(1)])
    assert_close(*found, 0)


@pytest.mark.parametrize(
    "number",
    [
        time.perf_counter_ns,
        lambda: datetime.datetime.now().microsecond,
        lambda: random.SystemRandom().random(),
        lambda: random.Random().random(),
        lambda: np.random.default_rng().random(),
        lambda: __import__("time").time_ns(),
        lambda: eval("1"),
    ],
)
def test_clocks_and_fresh_entropy_are_refused(number):
    with pytest.raises(cf.NotCompilable):
        cf.dynamic_rnn(stepping(number), X, None, H0, backend="compiled")


@pytest.mark.parametrize(
    "say",
    [
        lambda: print("step"),
        lambda: list(map(print, ["step"])),
        lambda: sys.stdout.write("step\n"),
        lambda: logging.getLogger("cell").warning("step"),
    ],
)
def test_output_appears_at_every_step(say, capsys, caplog):
    for _ in range(2):
        cf.dynamic_rnn(stepping(lambda: (say(), 1)[1]), X, None, H0)
    assert capsys.readouterr().out.count("step") + len(caplog.records) == 2 * STEPS


def test_output_that_is_switched_off_compiles_until_it_is_switched_on(capsys, caplog):
    options, logger = types.SimpleNamespace(verbose=False), logging.getLogger("quiet cell")

    def number():
        logger.debug("step")
        return print("step") or 1 if options.verbose else 1

    for _ in range(2):
        cf.dynamic_rnn(stepping(number), X, None, H0, backend="compiled")
    with caplog.at_level(logging.DEBUG, logger.name):
        cf.dynamic_rnn(stepping(number), X, None, H0)
    options.verbose = True
    cf.dynamic_rnn(stepping(number), X, None, H0)
    assert capsys.readouterr().out.count("step") == len(caplog.records) == STEPS


def test_tensor_kept_from_the_step_is_a_real_one():
    neuron = Slots(torch.zeros(2, 1))

    def step(x, h):
        neuron.t = 0.5 * neuron.t + x
        return neuron.t, h

    outputs, _ = cf.dynamic_rnn(step, X, None, H0)
    assert outputs[0, :3, 0].tolist() == [1, 1.5, 1.75] and torch.equal(neuron.t, outputs[:, -1])


def test_state_that_the_step_hooks_or_keeps_is_the_loops_own_tensor():
    def step(x, h):
        if h.requires_grad:
            h.register_hook(lambda g: g.clamp(-0.1, 0.1))
            kept.append(h)
        return (h + x,) * 2

    found = []
    for run in (cf.dynamic_rnn, plain_loop):
        kept, x = [], X.clone().requires_grad_()
        found.append(torch.autograd.grad(run(step, x, None, H0)[0].sum(), [x, *kept]))
    assert_close(*found, 1e-6)


def test_tensor_that_is_both_given_and_captured():
    start = torch.randn(2, 1, requires_grad=True)

    def step(x, state):
        return state[0] * start, (state[0] + x, state[1] * start)

    for _ in range(2):
        got = cf.dynamic_rnn(step, X, None, (start, start), backend="compiled")
        assert_close(
            with_gradients(got, [start]),
            with_gradients(plain_loop(step, X, None, (start, start)), [start]),
            1e-5,
        )


def test_seed_gives_the_same_draws_before_and_after_a_cache_is_filled():
    cache, found = {}, []

    def step(x, h):
        if not cache:
            cache["gain"] = torch.ones(1).mul_(3)
        return x * cache["gain"] * torch.rand_like(h), h

    for _ in range(2):
        torch.manual_seed(0)
        found.append((cf.dynamic_rnn(step, X, None, H0, backend="compiled"), torch.rand(1)))
    assert_close(*found, 0)


def test_weight_that_a_hook_writes_is_written_by_a_known_call_too():
    layer = nn.Linear(1, 1)
    prune.custom_from_mask(layer, "weight", torch.ones(1, 1))
    for _ in range(3):
        layer.weight_orig.data += 1
        cf.dynamic_rnn(lambda x, h: (layer(x), h), X, None, H0, backend="compiled")
        assert torch.equal(layer.weight, layer.weight_orig)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_noise_on_a_weight_is_drawn_at_each_step():
    def drop(w):
        return F.dropout(w, 0.5, True)

    memory, scripted = torch.randn(2, 9, 9), torch.jit.script(drop)
    for noisy in (
        lambda: scripted(memory),
        lambda: F.scaled_dot_product_attention(*[memory] * 3, dropout_p=0.5),
    ):
        outputs, _ = cf.dynamic_rnn(stepping(lambda noisy=noisy: noisy().sum(1)), X, None, H0)
        assert outputs.unique(dim=1).size(1) == STEPS


def test_error_in_an_observed_step_leaves_what_the_loop_would():
    def step(x, h):
        seen.append(F.dropout(x))
        return x * (1 / (2 - len(seen))), h

    found = []
    for run in (cf.dynamic_rnn, plain_loop):
        torch.manual_seed(0)
        seen = []
        with pytest.raises(ZeroDivisionError):
            run(step, X, None, H0)
        found.append((seen, torch.rand(1)))
    assert_close(*found, 0)
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()


def test_what_another_thread_does_meanwhile_stands():
    """The other thread runs in the middle of each observed step, where the step never looks."""
    service, draws = nn.ModuleDict({"cell": cf.GRUCell(1, 1)}), []
    service.served = []

    def meanwhile():
        service.served.append(len(draws))
        draws.append(torch.randint(2**62, ()).item())

    def step(x, h):
        return service.cell(F.dropout(x), h)

    def on_call(frame, event, argument):
        if event == "return" and frame.f_code is step.__code__:
            (thread := threading.Thread(target=meanwhile)).start()
            thread.join()

    sys.setprofile(on_call)
    try:
        cf.dynamic_rnn(step, X, None, H0, backend="compiled")
    finally:
        sys.setprofile(None)
    meanwhile()
    assert service.served == list(range(len(draws))) and len(set(draws)) == len(draws) >= 3


def test_what_the_collector_runs_is_no_part_of_the_step():
    def note(phase, details):
        phases.append(phase)

    phases, thresholds = [], gc.get_threshold()
    gc.callbacks.append(note)
    gc.set_threshold(20, 1000, 1000)
    try:
        assert "after" not in cf.explain(lambda x, h: (x * 11, h), X, None, H0).splitlines()[0]
        cf.dynamic_rnn(lambda x, h: (x * 11, h), X, None, H0, backend="compiled")
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert phases


def test_profilers_and_tracers_carry_on():
    def tracer(frame, event, argument):
        return None

    before, profile = sys.gettrace(), cProfile.Profile()
    sys.settrace(tracer)
    try:
        profile.runcall(cf.dynamic_rnn, lambda x, h: (x * 7, h), X, None, H0, backend="compiled")
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("kind", ["attribute at depth", "computed name", "numpy"])
def test_python_that_reports_no_instructions(kind, monkeypatch):
    def without_instructions(self, frame, event, argument):
        return self._on_event if event == "opcode" else on_event(self, frame, event, argument)

    on_event = Watch._on_event
    monkeypatch.setattr(Watch, "_on_event", without_instructions)
    monkeypatch.setattr(Watch, "sees_instructions", True)
    monkeypatch.setattr(known, "_entries", collections.OrderedDict())
    test_state_advances_as_in_the_loop(kind)
    assert not Watch.sees_instructions
    assert "is compiled" in cf.explain(cf.GRUCell(1, 2), X)
