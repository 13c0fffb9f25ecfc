"""Recurrences whose states are a few numbers, for random_shapes.py.

Each is written once, as `step(xp, weights, x, state)`, where `xp` holds PyTorch's functions or JAX's.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Recurrence(NamedTuple):
    step: Callable
    weights: dict[str, torch.Tensor]
    inputs: int
    state: tuple[torch.Tensor, ...]  # of one sequence


def biquads(size):
    """A cascade of second-order filters."""
    sections = max(size // 2, 1)

    def step(xp, w, x, state):
        x, new = x[:, 0], []
        for i, z in enumerate(state):
            b, a = w["b"][i], w["a"][i]
            y = b[0] * x + z[:, 0]
            new.append(xp.stack([b[1] * x - a[0] * y + z[:, 1], b[2] * x - a[1] * y], 1))
            x = y
        return x[:, None], tuple(new)

    weights = {"b": torch.rand(sections, 3) * 0.5, "a": torch.rand(sections, 2) * 0.4}
    return Recurrence(step, weights, 1, tuple(torch.zeros(sections, 2)))


def kalman(size):
    """A mean and its covariance, with one number observed at each step."""
    n = 2 if size < 9 else 3 if size < 15 else 4

    def step(xp, w, z, state):
        mean, cov = state[0] @ w["F"].T, w["F"] @ state[1] @ w["F"].T + w["Q"]
        spread = cov @ w["H"]
        variance, error = (spread @ w["H"])[:, None] + w["R"], z - (mean @ w["H"])[:, None]
        gain = spread / variance
        new = mean + gain * error, cov - gain[:, :, None] * spread[:, None, :]
        return error * error / variance + xp.log(variance), new

    eye = torch.eye(n)
    weights = {
        "F": 0.8 * eye + 0.05 * torch.randn(n, n),
        "Q": 0.1 * eye,
        "H": torch.randn(n),
        "R": torch.ones(1),
    }
    return Recurrence(step, weights, 1, (torch.zeros(n), eye))


def oscillators(size):
    """Runge-Kutta steps of forced, damped pendulums."""
    n, dt = max(size // 2, 1), 0.05

    def step(xp, w, force, state):
        def slope(y):
            angle, speed = y[:, :n], y[:, n:]
            return xp.concatenate([speed, force - w["damping"] * speed - w["gravity"] * xp.sin(angle)], 1)

        (y,) = state
        k1 = slope(y)
        k2 = slope(y + dt / 2 * k1)
        k3 = slope(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + dt * k3))
        return y[:, :n], (y,)

    return Recurrence(
        step,
        {"damping": torch.rand(n) + 0.5, "gravity": torch.rand(n) + 1},
        1,
        (torch.rand(2 * n),),
    )


def buckets(size):
    """Rain fills the soil, which spills into a chain of linear stores."""

    def step(xp, w, weather, state):
        rain, demand, (soil, *stores) = xp.abs(weather[:, 0]), xp.abs(weather[:, 1]), state
        wetness = xp.clip(soil / w["capacity"], 0.01, 1)
        flow = rain * wetness ** w["shape"]
        new = [soil + rain - flow - xp.minimum(demand * wetness, soil)]
        for i, store in enumerate(stores):
            store = store + flow
            flow = w["rates"][i] * store
            new.append(store - flow)
        return flow[:, None], tuple(new)

    weights = {
        "capacity": torch.tensor(20.0),
        "shape": torch.tensor(1.7),
        "rates": torch.rand(size - 1) * 0.4 + 0.1,
    }
    return Recurrence(step, weights, 2, tuple(torch.rand(size) + 5))


def crf(size):
    """The forward algorithm, normalised at each step."""

    def step(xp, w, scores, state):
        alpha = xp.logsumexp(state[0][:, :, None] + w["transitions"], 1) + scores
        total = xp.logsumexp(alpha, 1)[:, None]
        return total, (alpha - total,)

    return Recurrence(step, {"transitions": torch.randn(size, size)}, size, (torch.zeros(size),))


def elman(size):
    def step(xp, w, x, state):
        h = xp.tanh(x @ w["input"] + state[0] @ w["state"] + w["bias"])
        return h, (h,)

    weights = {
        "input": torch.randn(2, size),
        "state": torch.randn(size, size) / size,
        "bias": torch.randn(size),
    }
    return Recurrence(step, weights, 2, (torch.zeros(size),))


RECURRENCES = (biquads, kalman, oscillators, buckets, crf, elman)
