"""Run generated code on PyTorch's own threads, for as long as they are a help.

OpenMP waits for every thread at the end of a launch. When another program has taken a core, that wait can be
a whole time slice, a hundred times a small job. The calling thread then does all shares itself for a while.
The shares stay the same, and so do the bits of the results.
"""

import ctypes
import math
import os
import time
from array import array
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...codegen.llvm import target, timing
from . import native
from .bounds import checked_context

_WORK_PER_THREAD = 500_000  # multiplications that repay waking a thread
_MOST_CREDIT, _MOST_DEBIT = 0.01, 0.004  # seconds; so a lone hiccup, however long, changes nothing
_FRESH_CREDIT = 0.0005  # after a pause, for waking the threads and filling their caches
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5
_SMALLEST_DENORMAL = 5e-324


class Account:
    """The seconds that other threads have saved the caller, less those that it has waited for them.

    Each overdraft makes a longer pause than the last, until the credit has been full again.
    """

    def __init__(self) -> None:
        self.credit, self.pause, self.alone_until = _MOST_CREDIT, 0.0, 0.0

    def book(self, saved: float) -> None:
        self.credit += saved if saved > -_MOST_DEBIT else -_MOST_DEBIT
        if self.credit >= _MOST_CREDIT:
            self.credit, self.pause = _MOST_CREDIT, 0.0
        elif self.credit < 0:
            self.pause = min(max(4 * self.pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self.credit, self.alone_until = _FRESH_CREDIT, time.monotonic() + self.pause


_account = Account()
if hasattr(os, "register_at_fork"):  # in the child, OpenMP would wait for ever for its parent's threads
    os.register_at_fork(after_in_child=lambda: setattr(_account, "alone_until", math.inf))


class Listener(TorchDispatchMode):
    """A dispatch mode that hears of launches too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or this would import Dynamo, which takes over a second

    def launched(self, task: int, shares: int, words: list[int], parallel: bool, flush: bool) -> None:
        raise NotImplementedError


def why_unsupported() -> str | None:
    try:
        _parallel_for()
    except (OSError, AttributeError) as error:
        return f"this build of PyTorch does not lend out its threads ({error})"
    return None


def threads_for(multiplications: int) -> int:
    return max(1, min(torch.get_num_threads(), multiplications // _WORK_PER_THREAD))


def thread_flushes_denormals() -> bool:
    """What `torch.set_flush_denormal` last said on this thread. PyTorch has no way to ask."""
    return _SMALLEST_DENORMAL * 2 == 0


def launch(
    task: int, count: int, arguments: list[int], parallel: bool = True, flush_denormals: bool = False
) -> None:
    """Have any number of threads do the shares `0..count` of a task.

    All of them flush denormals if that is asked for here, or if the calling thread does.
    """
    if modes := torch._C._len_torch_dispatch_stack():
        mode = torch._C._get_dispatch_stack_at(modes - 1)
        if isinstance(mode, Listener):
            mode.launched(task, count, arguments, parallel, flush_denormals)
    flush = flush_denormals or thread_flushes_denormals()
    if target.CHECKED:
        with checked_context(flush, arguments) as words:
            _share_out(task, count, words, parallel)
    else:
        _share_out(task, count, array("q", [flush, *arguments]), parallel)


def available() -> int:
    """The threads that a launch may use now."""
    return 1 if time.monotonic() < _account.alone_until else torch.get_num_threads()


def report(failed: int, saved: int) -> None:
    """After launches in which the other threads have `saved` so many nanoseconds, or cost them."""
    if failed:
        raise RuntimeError("PyTorch's thread pool failed to run a kernel")
    _account.book(saved * 1e-9)


def entry_points() -> tuple[int, int]:
    """For generated code that launches tasks itself: PyTorch's `parallel_for`, and `timed` or 0."""
    return ctypes.cast(_parallel_for(), ctypes.c_void_p).value or 0, _timed_task() or 0


def _share_out(task: int, count: int, words: array, parallel: bool) -> None:
    timed, context = _timed_task(), words.buffer_info()[0]
    threads = min(count, available()) if parallel and count > 1 else 1
    if threads < 2 or timed is None:
        if failed := _parallel_for()(0, count, count if threads < 2 else 1, task, context):
            report(failed, 0)
    else:
        timer, start = array("q", [task, context] + [0] * (timing.WORDS - 2)), time.monotonic_ns()
        failed = _parallel_for()(0, count, 1, timed, timer.buffer_info()[0])
        seconds, nanoseconds = (timer[timing.AFTER + i] - timer[timing.BEFORE + i] for i in (0, 1))
        total, own = time.monotonic_ns() - start, seconds * 10**9 + nanoseconds
        report(failed, own * threads - total)


@cache
def _parallel_for() -> ctypes._CFuncPtr:  # type: ignore[name-defined]
    # A handle to torch's extension module also finds the symbols of the libraries that it loaded.
    function = ctypes.CDLL("torch_cpu" if os.name == "nt" else torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


@cache
def _timed_task() -> int | None:
    if not hasattr(time, "CLOCK_MONOTONIC"):  # Windows
        return None
    return native.load(timing.timed(target.current(), time.CLOCK_MONOTONIC), "timed")[0]
