"""Recurrences that are linear in their states, and values that a product of gates cannot stand for."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import cellfuse as cf


class Gated(cf.RNNCell):
    def __init__(self, width=3):
        super().__init__()
        self.state_size, self.gates = width, nn.Linear(2, 2 * width)

    def forward(self, x, h):
        z, new = self.gates(x).chunk(2, 1)
        h = torch.lerp(h, new, z.sigmoid() / 2)
        return h.tanh(), h


class StateSpace(cf.RNNCell):
    """A convolution's window, then a diagonal state that is read through a sum."""

    def __init__(self, modes=3):
        super().__init__()
        self.state_size, self.select = (torch.Size([2, 2]), torch.Size([2, modes])), nn.Linear(2, 2 * modes)
        self.taps, self.rates = (nn.Parameter(torch.randn(size)) for size in self.state_size)

    def forward(self, x, state):
        window = torch.cat([state[0][..., 1:], x[..., None]], -1)
        x = (window * self.taps).sum(-1, True)
        write, read = self.select(x[..., 0])[:, None].chunk(2, -1)
        modes = state[1] * (-F.softplus(x) * self.rates.exp()).exp() + x * write
        return (modes * read).sum(-1), (window, modes)


class Advantages(cf.RNNCell):
    """One state feeds the other, and each sequence has a discount of its own."""

    state_size = (1, 1)

    def __init__(self):
        super().__init__()
        self.discount = nn.Parameter(torch.tensor([[0.9], [0.99]]))

    def forward(self, x, state):
        (reward, value), (later, advantage) = x.chunk(2, 1), state
        advantage = reward - value + self.discount * (later + 0.95 * advantage)
        return advantage, (value, advantage)


class Affine(cf.RNNCell):
    state_size = 1

    def forward(self, x, h):
        h = x[:, :1] * h + x[:, 1:]
        return h, h


CALLS = {  # a cell, its steps and the call's options
    "gated": (Gated, 10, {"reset": torch.arange(20).view(2, 10) % 7 == 4}),
    "advantages": (Advantages, 10, {"lengths": [4, 10], "reverse": True}),
    "state_space": (StateSpace, 9, {}),
}

# Gates, terms and the first state, for chunks of three steps.
EXTREMES = {
    "zero gates": ([0.5, 0, 2, 0, 0, 0, 1, 0, 3], [1] * 9, 1),
    "overflow on a zero state": ([1e20] * 6 + [1] * 3, [0] * 6 + [1] * 3, 0),
    "underflow, then growth": ([1e-22] * 3 + [1e22] * 3 + [1] * 3, [0] * 9, 1e28),
    "underflow at a chunk's end": ([1e-20, 1e-10, 1e-30, 1e30] + [1] * 5, [0] * 9, 1e28),
    "underflow on infinity": ([1e-30] * 9, [1] * 9, math.inf),
    "overflow within a chunk": ([1e12, 1e-12, 1] * 3, [0] * 9, 1e28),
    "underflow within a chunk": ([1e-20, 1e20, 1] * 3, [0] * 9, 1e-30),
    "unstable fixed point": ([1001] * 9, [-1000] * 9, 1),
    "whole numbers": ([1] * 9, [2**24 - 1, 2**23, 0] + [0] * 6, 2 - 2**24),
    "not a number": ([0.5] * 9, [1] * 4 + [math.nan] + [1] * 4, 1),
}
