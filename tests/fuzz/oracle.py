"""Make a case's calls through the driver, and through a plain loop on a twin, and compare all that shows."""

import copy
import random
import warnings
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import optree
import torch
from plain_loop import plain_loop
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cellfuse as cf
from cellfuse import calls
from cellfuse.runtime import checkpoints

from .generator import nest
from .interpreted import interpreted_loops
from .wrappers import WRAPPERS, steps_taken

_WIDEN = "bfloat16 = float16 = float32 = float64\n"


def _through_loop(cell, call, inputs, state, reset):
    if stop := steps_taken(call):
        inputs = optree.tree_map(lambda x: x[:, -stop:] if call.reverse else x[:, :stop], inputs)
    ragged = call.packed or (call.lengths and min(call.lengths) < call.steps)
    return plain_loop(cell, inputs, call.lengths if ragged else None, state, call.reverse, reset)


def _through_driver(cell, call, inputs, state, reset):
    if call.wrapper:
        return WRAPPERS[call.wrapper](cell, inputs, state, call.reverse, steps_taken(call))

    def there(x):
        if call.packed:
            return pack_padded_sequence(x, call.lengths, batch_first=True, enforce_sorted=False)
        return x.transpose(0, 1) if call.time_major else x

    def back(y):
        if call.packed:
            return pad_packed_sequence(y, batch_first=True)[0]
        return y.transpose(0, 1) if call.time_major else y

    outputs, state = cf.dynamic_rnn(
        cell,
        optree.tree_map(there, inputs),
        None if call.packed else call.lengths,
        state,
        time_major=call.time_major,
        reverse=call.reverse,
        reset=None if reset is None else there(reset),
    )
    return optree.tree_map(back, outputs, is_leaf=lambda y: hasattr(y, "batch_sizes")), state


def _laid_out(t, rng):
    """Now and then with its axes in another order in memory, or with gaps between its elements."""
    order = rng.sample(range(t.dim()), t.dim())
    permuted = torch.empty_permuted(t.shape, order, dtype=t.dtype).copy_(t)
    return rng.choice([t, t, t, permuted, torch.stack([t, t], -1)[..., 1]])


class _Twin:
    """A cell of its own class, with its own globals. If it is `wide`, all its floats are float64."""

    def __init__(self, case, driver, wide=False):
        self.case, self.driver, self.scope = case, driver, {"__name__": "fuzzed"}
        source = case.source.replace("\ndef draw", f"{_WIDEN}def draw") if wide else case.source
        exec(compile(source, "<cell>", "exec"), self.scope)
        self.cell = self.called = self.scope["Cell"]()
        self.batch = case.calls[0].batch
        self.cell.start(self.batch)
        if case.frozen and driver is _through_driver:
            self.called = cf.freeze(self.cell)
            self.cell = self.called.cell
        elif case.frozen:
            self.cell = self.called = copy.deepcopy(self.cell).eval().requires_grad_(False)

    def observe(self, number, call):
        """By name: the results, the gradients, the error and the side effects of one call."""
        if call.change:
            self.cell.change(number)
        if call.batch != self.batch:
            self.batch = call.batch
            self.cell.start(call.batch)
        self.cell.prepare(call.batch)
        seen = {}
        try:
            self._run(call, seen)
        except Exception as error:
            seen["error"] = error
        return seen | {"side effects": copy.deepcopy(self.cell.report())}

    def _run(self, call, seen):
        rng, draw, axes = random.Random(call.seed), self.scope["draw"], (call.batch, call.steps)
        inputs, states = (
            [draw((*first, *f.shape), eval(f.dtype, self.scope), rng.randrange(10**6), f.high) for f in forms]
            for first, forms in ((axes, self.case.inputs), (axes[:1], self.case.states))
        )
        inputs, states = ([_laid_out(t, rng) for t in each] for each in (inputs, states))
        reset = draw(axes, torch.int64, call.seed) == 0 if call.reset else None
        tensors = {f"x{i}": t for i, t in enumerate(inputs)} | {f"h{i}": t for i, t in enumerate(states)}
        tensors |= {} if self.case.frozen else dict(self.cell.named_parameters())
        for t in tensors.values():
            t.requires_grad_(rng.random() < call.share and t.is_floating_point())
        if self.case.overwrites:
            seen["overwritten input"] = inputs[0].requires_grad_(False)
        sources = {name: t for name, t in tensors.items() if t.requires_grad}
        zeros = nest([torch.zeros_like(t) for t in states])
        self.cell.zero_state = lambda batch: zeros
        with getattr(torch, call.mode)():
            results, seen["tree"] = optree.tree_flatten(
                self.driver(self.called, call, nest(inputs), nest(states), reset)
            )
        results += optree.tree_leaves(self.cell.carried())
        seen |= {f"result {i}": t for i, t in enumerate(results)}
        if call.mode != "enable_grad":
            return
        ends = [t for t in results if rng.random() < call.share]
        for order in ("gradient", "second derivative")[: 1 + call.second_derivatives]:
            terms = [
                (t * draw(t.shape, t.dtype, i)).sum()
                for i, t in enumerate(ends)
                if t is not None and t.requires_grad
            ]
            ends = [None] * len(sources)
            if terms and sources:
                again = call.second_derivatives and order == "gradient"
                ends = torch.autograd.grad(terms, [*sources.values()], create_graph=again, allow_unused=True)
            for (name, t), g in zip(sources.items(), ends, strict=True):
                # Which second derivatives are None depends on how each of PyTorch's formulas is written.
                seen[f"{order} of {name}"] = torch.zeros_like(t) if g is None and order != "gradient" else g


def _size(t):
    return float(t.detach().nan_to_num(0, 0, 0).abs().max()) if t.numel() else 0.0


def _assert_same(got, want, exact, narrowest):
    """Rounding may cost a few times what it costs the loop, and some ulps of the narrowest type."""
    errors = [seen.pop("error", None) for seen in (got, want)]
    if type(errors[0]) is not type(errors[1]):
        raise AssertionError(f"the driver raised {errors[0]!r}, the loop {errors[1]!r}") from errors[0]
    ulps = {torch.float64: 2**16, torch.float32: 2**8}.get(narrowest, 4)
    assert got.keys() == want.keys()
    for name, theirs in want.items():
        mine = got[name]
        if not isinstance(theirs, torch.Tensor) or not isinstance(mine, torch.Tensor):
            assert type(mine) is type(theirs) and mine == theirs, f"{name} is {mine}, not {theirs}"
            continue
        allowed = 0
        if theirs.is_floating_point():
            rounding = 0 if exact.get(name) is None else _size(theirs - exact[name])
            allowed = 8 * rounding + ulps * torch.finfo(narrowest).eps * max(_size(theirs), 1)
        torch.testing.assert_close(
            mine, theirs, rtol=0, atol=allowed, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )


def raises(case):
    """Whether any of its calls fails in the loop. A GPU does not recover from an index out of range."""
    twin = _Twin(case, _through_loop)
    return any("error" in twin.observe(number, call) for number, call in enumerate(case.calls))


def check(case, interpreted=False):
    """Counts the calls, and those that were compiled. If `interpreted`, the IR runs in place of kernels."""
    mine, twin = _Twin(case, _through_driver), _Twin(case, _through_loop)
    wide = None if case.narrowest == torch.float64 else _Twin(case, _through_loop, wide=True)
    with ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        spy = mock.patch.object(calls.Call, "_compiled", autospec=True, side_effect=calls.Call._compiled)
        compiled = stack.enter_context(spy)
        if case.calls[0].seed % 3 == 0:  # the backward pass runs each span of steps again
            stack.enter_context(mock.patch.multiple(checkpoints, BUDGET=0, COSTLY_BUDGET=0))
        if interpreted:
            stack.enter_context(interpreted_loops())
        for number, call in enumerate(case.calls):
            calls._warned.clear()
            got, want = mine.observe(number, call), twin.observe(number, call)
            try:
                assert not (reports := [str(w.message) for w in caught if "bug report" in str(w.message)]), (
                    reports
                )
                _assert_same(got, want, wide.observe(number, call) if wide else {}, case.narrowest)
            except AssertionError as error:
                raise AssertionError(f"call {number}: {error}") from error
    return Counter(steps=1, calls=len(case.calls), compiled=compiled.call_count)
