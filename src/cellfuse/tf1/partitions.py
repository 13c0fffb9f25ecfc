"""The row order of a partitioned embedding, which depends on how the model looked its ids up."""

import numpy as np

_CLEARLY = 2.0  # the tutorial's small model gives a ratio above 20, and unrelated rows one near 1
_ROWS = 10_000


def dealt(rows: np.ndarray, count: int) -> np.ndarray:
    """In id order, if ids were dealt out to `count` partitions in turn: `partition_strategy="mod"`."""
    ordered = np.empty_like(rows)
    for first, part in enumerate(np.array_split(rows, count)):
        ordered[first::count] = part
    return ordered


def evident_strategy(embedding: np.ndarray, output: np.ndarray, count: int) -> str | None:
    """Training gives words that are alike in `embedding` [V, I] like rows in `output` [V, H] too.

    So the two covary only in the right order. None if neither order is clearly the better.
    """
    output = output[:_ROWS] - output[:_ROWS].mean(0)
    div, mod = (
        np.square(rows[:_ROWS, :256].T @ output).sum() for rows in (embedding, dealt(embedding, count))
    )
    return "div" if div > _CLEARLY * mod else "mod" if mod > _CLEARLY * div else None
