"""Follow a call of `autograd.Function.apply`, which in recent PyTorch is native, by the frames around it."""

import inspect
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from . import operator_mode
from .recorder import Recorder


def is_forward(frame: FrameType) -> bool:
    """Whether `apply` has just called it, which unlike `no_grad` switches forward-mode gradients off."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    caller: FrameType | None = frame
    while caller and caller.f_code.co_filename != operator_mode.__file__:
        caller = caller.f_back
    return caller is None  # or else it has to do with an operator of a native Function


class Application:
    """It ends when the frame that called `apply` goes on."""

    def __init__(self, forward: FrameType, recorder: Recorder) -> None:
        self.forward, self.caller, self.recorder = forward, forward.f_back, recorder
        code, values = forward.f_code, forward.f_locals
        arguments = [values[name] for name in code.co_varnames[: code.co_argcount]]
        if code.co_flags & inspect.CO_VARARGS:
            arguments += values[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]]
        self.arguments = tuple(x for x in arguments if not isinstance(x, BackwardCFunction))
        self.returned: Any = None
        self.made = 0  # tensors, by the time that `forward` returned
        recorder.enter_function()

    def hear(self, frame: FrameType, event: str, value: Any) -> bool:
        """Whether it has ended."""
        if frame is self.forward and event == "return":
            self.returned, self.made = value, len(self.recorder.tensors)
        elif frame is self.caller:
            self.recorder.leave_function(self.arguments, self._results())
        return frame is self.caller

    def _results(self) -> tuple:
        """In the place of an argument that `forward` returned, `apply` returns a view of it."""
        results = list(self.returned) if isinstance(self.returned, tuple) else [self.returned]
        given = set(map(id, self.arguments))
        own = [t for t in results if isinstance(t, Tensor) and id(t) not in given]
        values = [t for t in (*own, *list(self.recorder.tensors.values())[self.made :]) if t.grad_fn]
        if any(t.grad_fn is not values[0].grad_fn for t in values):
            self.recorder.refuse("an autograd function that native code applies several times")
            return ()
        for i, t in enumerate(results):
            if isinstance(t, Tensor) and id(t) in given:
                results[i] = self.recorder.silently(Tensor.detach, (t,), {})
        for t in values:
            results[t.output_nr] = t
        return tuple(results)
