"""Record the `backward` of each custom `autograd.Function` that an observed step has applied.

Nobody has asked for that call, so it must have no effect. It is first tried under a watch that stops it
before it could change anything.
"""

import array
import collections
import dis
from collections.abc import Callable
from dataclasses import replace
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import natives
from .bytecode import Access
from .custom_functions import CustomGradient
from .draws import Draws
from .recorder import Applied, Recorder
from .replay import run_ops
from .watch import Watch

_MUTABLE = (list, dict, set, bytearray, collections.deque, array.array, np.ndarray)
_SETTERS = {"setattr", "delattr", "vars", "__setattr__", "__delattr__", "__dict__", "cell_contents"}
_WRITES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}


class _Stop(BaseException):
    """No handler of the user's should take it."""


class _Strict(Recorder):
    def refuse(self, what: str, where: str | None = None) -> None:
        if self.refusal is None:
            super().refuse(what, where)
            raise _Stop

    def note_mutation(self, t: Tensor, what: str) -> None:
        self.refuse(what)


class _Wary(Watch):
    def _enter(self, frame: FrameType) -> Callable | None:
        callback, code = super()._enter(frame), frame.f_code
        for x in () if natives.is_transparent(code) else dis.get_instructions(code):
            if x.opname in _WRITES or (x.opname == "STORE_DEREF" and x.argval in code.co_freevars):
                self.recorder.refuse(
                    f"it writes to `{x.argval}`", f"{code.co_filename}:{code.co_firstlineno}"
                )
        self._check_reach("")
        return callback

    def _before(self, access: Access, frame: FrameType) -> None:
        super()._before(access, frame)
        self._check_reach(access.name)

    def _check_reach(self, name: str) -> None:
        changeable = (item.name for item in self.snapshot.items.values() if isinstance(item.thing, _MUTABLE))
        if culprit := name if name in _SETTERS else next(changeable, None):
            self.recorder.refuse(f"it could change something through `{culprit}`", self._place)


def record_backward_passes(recorder: Recorder, watch: Watch) -> None:
    """Complete the op of each Function. What their code reads joins the `watch`'s snapshot."""
    for applied in reversed(recorder.applied):  # later ops move
        name = applied.node._forward_cls.__name__
        try:
            problem = None if recorder.refusal else _record(applied, recorder, watch)
        except Exception as error:
            problem = f"it raised {error!r}"
        if problem:
            recorder.refuse(f"the backward pass of `{name}`: {problem}", applied.line)


def _record(applied: Applied, recorder: Recorder, watch: Watch) -> str | None:
    node, function = applied.node, applied.node._forward_cls
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    if len(applied.values) > 1 and "set_materialize_grads" in watch.snapshot.names:
        return "it may tell a missing gradient from zeros"
    saved = tuple(applied.saved)
    context = SimpleNamespace(
        **vars(node), saved_tensors=saved, saved_variables=saved, needs_input_grad=node.needs_input_grad
    )
    generator = torch.Generator().manual_seed(0)

    def sample() -> list[Tensor]:
        return [torch.randn(t.shape, generator=generator, device="cpu").to(t) for t in applied.values]

    incoming = sample()
    by_value = dict(zip(map(id, applied.values), incoming, strict=True))
    given = [
        by_value.get(id(t), torch.zeros_like(t)) if isinstance(t, Tensor) else None for t in applied.results
    ]
    trial = _Strict([t for t in given if t is not None], Draws(dry=True), recorder.device)
    try:
        wary = _Wary((backward, context), [Tensor], trial)
        with torch.no_grad(), trial.recording(), wary.watching():
            backward(context, *given)
    except _Stop:
        return trial.refusal
    if trial.noise:
        return "it draws random numbers"

    with recorder.aside(applied, incoming) as ops:
        with torch.no_grad(), recorder.recording(), watch.watching():
            found = backward(context, *given)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(applied.arguments) or any(g is not None for g in found[len(applied.arguments) :]):
            return "it returns too many gradients or too few"
        pairs = [(ref, g) for ref, g in zip(applied.arguments, found, strict=False) if ref and g is not None]
        gradients, incoming_refs = recorder.refs_of([g for _, g in pairs]), recorder.refs_of(incoming)
    if recorder.refusal:
        return None
    if any(op.on_rows and op.answer for op in ops):
        return "it branches on a tensor"
    op = recorder.ops[applied.place]
    made = {ref.number for ref in incoming_refs} | {ref.number for each_op in ops for ref in each_op.results}
    used = [*(ref for each_op in ops for ref in each_op.refs()), *gradients]
    read = tuple(dict.fromkeys(ref for ref in used if ref.number not in made))
    custom = CustomGradient(function.__name__, op.args[0], read, incoming_refs, tuple(ops), gradients, _run)

    def pull_back(grads: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            return custom.pull_back(grads, [recorder.tensors[ref.number] for ref in read])

    # Kernels pass zeros where the loop passes nothing.
    if any(g.any() for g in pull_back([0 * g for g in incoming])):
        return "it makes something of a zero gradient"
    custom = replace(custom, is_linear=_is_linear(pull_back, incoming, sample()))
    if not op.on_rows and not custom.is_linear:  # the prologue sees only the sum of all steps' gradients
        return "it is applied to weights alone, and is not linear in its gradient"
    done = op._replace(func=custom, args=(op.args[0], tuple(ref for ref, _ in pairs), read))
    recorder.replace(
        applied.place,
        [*(each_op for each_op in ops if not each_op.on_rows and op.on_rows), done],
        applied.line,
    )
    return None


def _run(ops: Any, values: dict[int, Tensor]) -> bool:
    return run_ops(ops, values, [])


def _is_linear(pull_back: Callable[[list[Tensor]], list[Tensor]], a: list[Tensor], b: list[Tensor]) -> bool:
    """Clipping and normalising show at one scale or the other."""
    for scale in (2.0**-12, 2.0**12):
        mixed = pull_back([(p - q) * scale for p, q in zip(a, b, strict=True)])
        for whole, p, q in zip(mixed, pull_back(a), pull_back(b), strict=True):
            allowed = 64 * torch.finfo(p.dtype).eps * (p.abs() + q.abs()).max()
            if not ((whole / scale - (p - q)).abs() <= allowed).all():
                return False
    return True
