"""From a seed to the source of a cell, and the driver calls to make with it."""

import random
from typing import NamedTuple

import torch

from . import control, indexing, library, statements
from .body import FLOATS, HEADER, Body
from .python_state import CHANGES_TO_WEIGHTS, EFFECTS, SETTINGS
from .statements import fitted, floating
from .wrappers import WRAPPERS

SHARES = statements.SHARES | indexing.SHARES | library.SHARES | control.SHARES


class Form(NamedTuple):
    """One input or state, without its batch and time axes. Integers lie below `high`."""

    shape: tuple[int, ...]
    dtype: str
    high: int


class Call(NamedTuple):
    seed: int  # of the data, and of which tensors need a gradient and which results are in the loss
    batch: int
    steps: int
    lengths: list[int] | None
    packed: bool
    reset: bool
    reverse: bool
    time_major: bool
    mode: str  # the name of one of PyTorch's contexts
    share: float  # of those tensors and results
    second_derivatives: bool
    change: bool  # whether `cell.change` comes first
    wrapper: str | None  # the name of one of `wrappers.WRAPPERS`


class Case(NamedTuple):
    source: str  # defines `Cell`
    inputs: list[Form]
    states: list[Form]
    narrowest: torch.dtype  # of its floats
    frozen: bool
    overwrites: bool  # its first input, which then gets no gradient
    calls: list[Call]

    def __str__(self):
        notes = [f"inputs: {self.inputs}", f"states: {self.states}", f"frozen: {self.frozen}", *self.calls]
        return "\n".join([self.source, *(f"# {note}" for note in notes)])


def generate(seed):
    rng = random.Random(seed)
    floats = rng.choices([["float64"], ["float32"], rng.sample(FLOATS, 2), list(FLOATS)], [9, 4, 3, 1])[0]
    features = rng.sample(SETTINGS, rng.choice([0, 0, 1, 2])) + rng.sample(EFFECTS, rng.random() < 0.1)
    may_fail = rng.random() < 0.3  # in the backward pass
    while True:
        inputs, states = (_forms(rng, floats, share) for share in (0.3, 0.06))
        try:
            body = _body(rng, floats, inputs, states, features)
            outputs, updates = _results(body, states)
        except (RuntimeError, ValueError):  # a view whose base has changed, or a result that is too large
            continue
        if may_fail or body.backward_works():
            break
    frozen = rng.random() < 0.1 and not body.kept
    source = _source(body, features, len(inputs), outputs, updates)
    narrowest = max((t for t in body.types if t.is_floating_point), key=lambda t: torch.finfo(t).eps)
    return Case(source, inputs, states, narrowest, frozen, body.overwrites, _calls(rng, body, inputs, frozen))


def _forms(rng, floats, share_of_others):
    forms, width = [], rng.choice([2, 3, 4, 5, 8, 19])
    for i in range(rng.choice([1, 1, 2, 3])):
        sizes = [rng.choice([1, 2, 3, 4]) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3]))]
        shape = (width,) if len(sizes) == 1 else tuple(sizes)
        other = i and rng.random() < share_of_others
        dtype = rng.choice(
            ["torch.bool", "torch.bool", "torch.bool", "int64", "int64", "int32", "uint8"]
            if other
            else floats
        )
        forms.append(Form(shape, dtype, rng.choice([5, 2**41]) if dtype == "int64" else 5))
    return forms


def _body(rng, floats, inputs, states, features):
    body = Body(rng, floats)
    for letter, forms in (("x", inputs), ("h", states)):
        for i, form in enumerate(forms):
            body.given(f"{letter}{i}", *form)
    if rng.random() < 0.05:
        control.overwrite_first_input(body)
    pending = [None] * rng.randint(2, 12) + features
    rng.shuffle(pending)
    for feature in pending:
        if feature:
            name = body.let(f"{floating(body, body.pick())} * 1")
            body.lines[-1] = body.lines[-1].removesuffix("1") + feature.factor
            body.pool.append(name)
        while not feature and not body.attempt(rng.choices(list(SHARES), list(SHARES.values()))[0]):
            pass
    return body


def _results(body, states):
    """Mostly sums of values that nothing has read, so that few statements are dead."""
    rng, text = body.rng, " ".join(line.partition(" = ")[2] for line in body.lines)
    unread = [name for name in body.pool if f"{name}." not in text and f"{name} " not in text]
    rng.shuffle(unread)

    def result(shape, dtype):
        names = [unread.pop() if unread else body.pick() for _ in range(rng.randint(1, 2))]
        parts = [fitted(body, name, shape, dtype) for name in names]
        return body.let(" + ".join(parts)) if len(parts) > 1 else parts[0]

    updates = [result(form.shape, body[f"h{i}"].dtype) for i, form in enumerate(states)]
    outputs = [
        unread.pop() if unread else rng.choice([body.pick(), *updates]) for _ in range(rng.randint(1, 3))
    ]
    outputs = [body.let(f"{y}.movedim({axis}, 0)") if (axis := body.batch_axis(y)) else y for y in outputs]
    if rng.random() < 0.4:  # then nothing is dead
        floats = [name for name in body.pool if body[name].is_floating_point()]
        parts = [fitted(body, name, (2,), body[name].dtype) for name in floats[-8:]]
        outputs[-1] = body.let(f"torch.cat([{', '.join(parts)}], 1)")
    body.pool += updates
    return outputs, updates


def nest(leaves):
    """The tree in which a cell takes and returns so many tensors."""
    first, *rest = leaves
    return (
        first if not rest else (first, rest[0]) if len(rest) == 1 else (first, {"a": rest[0], "b": rest[1:]})
    )


def _source(body, features, inputs, outputs, updates):
    def tree(names):
        return repr(nest(names)).replace("'a'", '"a"').replace("'b'", '"b"').replace("'", "")

    def unpacked(whole, letter, count):
        paths = [[""], ["[0]", "[1]"], ["[0]", "[1]['a']", "[1]['b'][0]"]][count - 1]
        return [f"{letter}{i} = {whole}{path}" for i, path in enumerate(paths)]

    def method(signature, lines):
        return [f"    def {signature}:", *(f"        {line}" for line in lines if line), ""]

    forward = [*unpacked("x", "x", inputs), *unpacked("state", "h", len(updates))]
    forward += ["B = x0.shape[0]" * any("B" in line for line in body.lines), *(f.step for f in features)]
    changes = [f.change for f in features] + [body.rng.choice(CHANGES_TO_WEIGHTS)]
    lines = [
        HEADER,
        *body.definitions,
        *(f.top for f in features if f.top),
        "\nclass Cell(nn.Module):",
        *method("__init__(self)", ["super().__init__()", *body.weights, *(f.init for f in features)]),
        *method("start(self, B)", body.per_sequence or ["pass"]),
        *method("prepare(self, B)", [f"{name} = {first}" for name, first in body.kept.items()] or ["pass"]),
        *method("carried(self)", [f"return [{', '.join(body.kept)}]"]),
        *method("change(self, n)", changes),
        *method("report(self)", [f"return [{', '.join(f.report for f in features)}]"]),
        *method(
            "forward(self, x, state)", [*forward, *body.lines, f"return {tree(outputs)}, {tree(updates)}"]
        ),
    ]
    return "\n".join(lines)


def _calls(rng, body, inputs, frozen):
    """Later calls mostly resemble the one before, so that they meet what it left in the caches."""
    calls, last = [], {}
    twice = not any("attention" in line for line in body.lines)  # PyTorch's kernel is differentiable once
    wrapper = rng.choice(list(WRAPPERS)) if rng.random() < 0.3 else None
    for _ in range(rng.randint(2, 4)):
        new = {
            "batch": rng.choice([1, 1, 2, 2, 3, 3, 4, 4, 5, 8, 19]),
            "steps": rng.choice([1, 1, 2, 3, 3, 4, 5, 6, 11]),
            "reset": rng.random() < 0.2,
            "mode": rng.choices(["enable_grad", "no_grad", "inference_mode"], [8, 1, 1])[0],
            "share": rng.choice([1, 1, 0.6]),
        }
        kept = {
            name for name in last if rng.random() < 0.7 or (name == "batch" and frozen and body.per_sequence)
        }
        last = new | {name: last[name] for name in kept}
        # What finished rows hold is not defined, so it must not reach the others.
        ragged = not body.mixes_rows and rng.random() < 0.4
        packed = ragged and len(inputs) == 1 and not last["reset"] and rng.random() < 0.5
        lengths = [rng.randint(packed, last["steps"]) for _ in range(last["batch"])] if ragged else None
        may_wrap = not (ragged or frozen or last["reset"])
        calls.append(
            Call(
                **last | ({"steps": max(lengths)} if packed else {}),
                seed=rng.randrange(10**6),
                lengths=lengths,
                packed=packed,
                reverse=rng.random() < 0.3,
                time_major=rng.random() < 0.3,
                second_derivatives=rng.random() < 0.1 and twice,
                change=bool(calls) and not frozen and rng.random() < 0.6,
                wrapper=wrapper if may_wrap else None,
            )
        )
    return calls
