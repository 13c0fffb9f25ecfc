"""Checks of the cells' arguments."""

from collections.abc import Callable
from numbers import Integral, Real

import torch
from torch import Tensor

Activation = Callable[[Tensor], Tensor]


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or isinstance(size, bool) or int(size) < 1:
            raise ValueError(f"{name} must be a positive integer; got {size!r}.")


def check_numbers(**numbers: object) -> None:
    for name, number in numbers.items():
        if not isinstance(number, Real | Tensor):
            raise TypeError(f"{name} must be a number; got {number!r}.")


def check_activation(activation: Activation | None) -> Activation:
    if activation is not None and not callable(activation):
        raise TypeError(f"activation must be a function such as torch.relu; got {activation!r}.")
    return torch.tanh if activation is None else activation


def check_probabilities(**probabilities: float) -> None:
    for name, p in probabilities.items():
        if not 0 <= p <= 1:
            raise ValueError(f"{name} is a probability, so it lies in 0..1; got {p}.")
