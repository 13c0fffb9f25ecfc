"""Run generated code on PyTorch's own threads, for as long as they are a help.

OpenMP waits for every thread at the end of a launch. When another program has taken a core, that wait can be
a whole time slice, a hundred times a small job. The calling thread then does all shares itself for a while.
The shares stay the same, and so do the bits of the results.
"""

import ctypes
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
_PAUSE_PER_LOSS, _LONGEST_PAUSE = 32, 0.5
_SMALLEST_DENORMAL = 5e-324
_first_process = os.getpid()


class Account:
    """The seconds that other threads have saved the caller, less those that it has waited for them."""

    def __init__(self) -> None:
        self.credit, self.alone_until = _MOST_CREDIT, 0.0

    def book(self, saved: float, waited: float, now: float) -> None:
        loss = waited - saved
        self.credit = min(self.credit - min(loss, _MOST_DEBIT), _MOST_CREDIT)
        if self.credit < 0:
            self.credit, self.alone_until = 0.0, now + min(loss * _PAUSE_PER_LOSS, _LONGEST_PAUSE)


_account = Account()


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
    # In a forked child, OpenMP would wait for ever for its parent's threads.
    alone = time.monotonic() < _account.alone_until or os.getpid() != _first_process
    return 1 if alone else torch.get_num_threads()


def report(failed: int, threads: int, total: float, own: float) -> None:
    """After launches that took `total` seconds, of which the caller spent `own` on its shares."""
    if failed:
        raise RuntimeError("PyTorch's thread pool failed to run a kernel")
    _account.book(own * (threads - 1), total - own, time.monotonic())


def entry_points() -> tuple[int, int]:
    """For generated code that launches tasks itself: PyTorch's `parallel_for`, and `timed` or 0."""
    return ctypes.cast(_parallel_for(), ctypes.c_void_p).value or 0, _timed_task() or 0


def _share_out(task: int, count: int, words: array, parallel: bool) -> None:
    timed, context = _timed_task(), words.buffer_info()[0]
    threads = min(count, available()) if parallel and count > 1 else 1
    if threads < 2 or timed is None:
        if failed := _parallel_for()(0, count, count if threads < 2 else 1, task, context):
            report(failed, threads, 0, 0)
    else:
        timer, start = array("q", [task, context, 0, 0, 0, 0]), time.monotonic()
        failed = _parallel_for()(0, count, 1, timed, timer.buffer_info()[0])
        report(failed, threads, time.monotonic() - start, timer[4] - timer[2] + (timer[5] - timer[3]) * 1e-9)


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
