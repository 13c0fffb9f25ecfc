"""Show what the compiler makes of a cell."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch

from ..calls import Call
from ..frontend.running import kernel_arguments
from ..ir import Node
from .models import is_model_call, survey
from .names import capture_names
from .restoring import restored


class Explanation(str):
    def __repr__(self) -> str:  # readable at the prompt too
        return str(self)


def explain(cell: Any, *arguments: Any, **options: Any) -> str:
    """The schedule that a call with these arguments runs, or why it takes the plain loop.

    Arguments are `dynamic_rnn`'s, except `backend`. Where a gradient is needed, the backward pass follows.
    A step that is new runs a few times for real. What it does to its modules and variables is undone.

    For a drop-in or a whole model the arguments are its own. It runs once, and each recurrence gets a line
    that says whether it compiled, or why not.
    """
    if not is_model_call(cell, arguments, options):
        with restored(make := partial(Call, cell, *arguments, **options)):
            return _explain(make())

    def summary(backend: str, make: Callable[[], Call]) -> str:
        if backend == "reference":
            return 'takes the plain loop, since backend="reference"'
        return _explain(make(), briefly=True)

    found, others = survey(cell, arguments, options, summary)
    lines = [f"{name}: {text}" for name, text in (found | others).items()]
    return Explanation("\n".join(lines) or "It calls no driver, and has no recurrent layer.")


def _explain(call: Call, briefly: bool = False) -> str:
    call, kind = call.on_reals(), type(call.given)
    title = (
        "the step" if kind in (FunctionType, MethodType) or kind.__name__.startswith("_") else kind.__name__
    )
    with torch.autocast(call.layout.device.type, enabled=False):
        binding, reason = call.decide(insist=True, dry=True)
        if binding is None:
            reason = reason or "the call is too short to show what its step does"
            return Explanation(f"{title} falls back to the plain loop: {reason}")
    device, dtype, operands, _ = binding.program.arithmetic
    header = f"{title} is compiled for {device.type} in {dtype}"
    if operands:
        header += f", matmuls in {operands}"
    if len(binding.step.paths) > 1:
        header += f", with {len(binding.step.paths)} paths through its branches"
    if call.taken:
        header += f", after {call.taken} of its steps in the plain loop"
    if briefly:
        return header
    with torch.autocast(call.layout.device.type, enabled=False):
        loop = call.begin()
        no_noise = [torch.empty(0)] * len(binding.step.lowered.draws)
        if not binding.step.by_row:
            loop.lengths = None  # they become masks
        xs, states, run, _ = kernel_arguments(loop, binding, loop.layout.steps)
        sources = binding.sources(xs, states, run, no_noise)
    names = dict(
        zip((ref.number for ref in binding.step.trace.captures), capture_names(call, binding), strict=True)
    )
    for op in binding.step.prologue:
        text = f"{op.name}({', '.join(names.get(ref.number, '') for ref in op.refs())})"
        names |= {ref.number: text if len(text) < 60 else f"tensor{ref.number}" for ref in op.results}
    views = [names.get(view.number, f"tensor{view.number}") for view in binding.step.lowered.views]

    def name(source: Node | int) -> str | None:
        if isinstance(source, int):
            return views[source]
        return views[source.attr] if source.op in ("vector", "fixed") else None

    listing = binding.program.listing(tuple(t.requires_grad for t in sources), run, name)
    return Explanation(f"{header}\n{listing}")
