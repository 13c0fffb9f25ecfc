"""Find the recurrences of a whole model by running it once."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn

from ..cells.base import RNNCell
from ..conversion import accepts, has_layers, is_model, obstacle
from ..drivers import listener
from ..frontend.errors import users_line
from ..kept import Frozen
from ..nn import DropIn
from .restoring import restored


def is_model_call(subject: Any, given: tuple, named: dict) -> bool:
    """Whether the arguments are the subject's own, and not a driver's."""
    if not callable(subject) or isinstance(subject, type | RNNCell | nn.RNNCellBase):
        return False
    has_state = hasattr(subject, "zero_state") or len(given) > 2 or "initial_state" in named
    is_step = has_state and accepts(subject, None, None)
    if isinstance(subject, nn.Module) and (
        is_model(subject) or (has_layers(subject) and _is_state(given[1:2]))
    ):
        return not is_step or accepts(subject, *given, **named)
    return not is_step and accepts(subject, *given, **named)


def _is_state(second: Any) -> bool:
    """A driver's second argument would be lengths."""
    return any(isinstance(t, Tensor) and t.is_floating_point() for t in optree.tree_leaves(second))


def survey(model: Any, given: tuple, named: dict, visit: Callable[..., Any]) -> tuple[dict, dict[str, str]]:
    """What `visit` gives for each driver call, and why each other recurrent layer made none. Both by name."""
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    names = {id(module): name or type(module).__name__ for name, module in modules.items()}
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def listen(backend: str, make: partial) -> Any:
        cell = make.args[0].cell if isinstance(make.args[0], Frozen) else make.args[0]
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
        owner = next((part for part in (cell, *callers) if id(part) in names), None)
        seen.update(map(id, cell.modules() if isinstance(cell, nn.Module) else ()), [id(owner)])
        stem = name = names.get(id(owner)) or users_line()
        while name in found:
            name = f"{stem} ({sum(other.startswith(stem) for other in found) + 1})"
        token = listener.set(None)  # a loop inside a step is part of that step
        try:
            with restored(make), _without_saved_tensor_hooks():
                found[name] = visit(backend, make)
            return make().run_as_asked(backend)
        finally:
            listener.reset(token)

    token = listener.set(listen)
    try:
        with same_generators():
            model(*given, **named)
    finally:
        listener.reset(token)
    layers = (m for m in modules.values() if isinstance(m, nn.RNNBase) and id(m) not in seen)
    return found, {names[id(layer)]: _why_unseen(layer) for layer in layers}


@contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """Checkpointing would take the tensors that a trial saves for the model's own."""
    autograd: Any = torch._C._autograd
    with ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def same_generators() -> AbstractContextManager:
    return torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])


def _why_unseen(layer: nn.RNNBase) -> str:
    if not isinstance(layer, DropIn):
        reason = obstacle(layer)
        advice = f"leaves it alone: {reason}" if reason else "makes it a drop-in"
        return f"{type(layer).__name__} runs PyTorch's own kernel. cf.convert(model) {advice}"
    return (
        f"{type(layer).__name__} was not called, or ran PyTorch's own kernel, as it does for a single "
        "step of a few rows, for half-precision weights and on a GPU"
    )
