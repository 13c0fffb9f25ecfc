"""Time several calls in alternating rounds, so that a busy spell of the machine hits them all."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

_ROUNDS = 5
_OVERRUN = 5  # a call that has used this many times its allowance sits out the remaining rounds


class Timing(NamedTuple):
    median: float  # seconds
    spread: float  # between the quartiles, as a share of the median
    repeats: int
    least: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        if len(samples) == 1:
            return cls(samples[0], 0.0, 1, samples[0])
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, (high - low) / median, len(samples), min(samples))


def clock(call: Callable[[], object], device: torch.device) -> float:
    """Seconds until the device has finished one call."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    began = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began


def settle() -> None:
    """Wait until this process is idle. Thread pools spin after their work, and would slow the next one."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def interleave(calls: Sequence[Callable[[], object]], seconds: float, device: torch.device) -> list[Timing]:
    """Give each call, which must have run before, about `seconds` in all and at least one repeat."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, taken in zip(calls, samples, strict=True):
            if taken and sum(taken) > _OVERRUN * seconds:
                continue
            if device.type == "cpu":
                settle()
            turn: list[float] = []
            end = time.perf_counter() + seconds / _ROUNDS
            while not turn or time.perf_counter() < end:
                turn.append(clock(call, device))
            taken += turn[1:] or turn  # the first wakes threads and refills caches
    return [Timing.of(taken) for taken in samples]
