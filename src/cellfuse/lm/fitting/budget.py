"""`minutes`: from the pace of a run's first steps to the number that it has time for."""

import time
from collections.abc import Callable

from .schedule import HELD

_UNTIMED_SECONDS = 2.5  # to import PyTorch before the clock starts, and to save, draw the curve and exit
_TOLERANCE, _MOST_SLACK = 0.03, 2.0  # a plan that runs over by this share, or these seconds, is cut


class Budget:
    """Plans once, when the learning rate is about to decline, and again only if the run falls behind.

    `read` evaluates a sample of the validation text, and returns the number of its tokens.
    """

    def __init__(
        self, seconds: float, began: float, read: Callable[[], int], tokens: int, tokens_per_step: float
    ) -> None:
        """The run must still evaluate `tokens` at its end, and `tokens_per_step` on average until then."""
        read()  # compiles
        clock, count = time.perf_counter(), read()
        per_token = (time.perf_counter() - clock) / count
        self.deadline = began + seconds - _UNTIMED_SECONDS - tokens * per_token
        self.slack, self.validation = min(_TOLERANCE * seconds, _MOST_SLACK), tokens_per_step * per_token
        self.steps, self.seconds = 0, 0.0
        self.warm = False

    def plan(self, step: int, steps: int, seconds: float, length: int, planned: bool) -> int | None:
        """Note that `steps` more took `seconds` and led to `step`. Returns the run's new length, if any."""
        left = self.deadline - time.perf_counter()
        if self.warm:  # the first step compiles
            self.steps, self.seconds = self.steps + steps, self.seconds + seconds
        self.warm = True
        if not self.steps:
            return None
        pace = self.seconds / self.steps + self.validation
        affordable = step + max(0, int(left / pace))
        if planned:
            return affordable if (length - step) * pace > left + self.slack else None
        return affordable if step >= HELD * min(affordable, length) else None
