"""The statements of a random step. Each is tried on real tensors, and kept only if PyTorch accepts it."""

import math
import random
import types

import torch

BATCH = 101  # of the tensors that statements are tried on: a prime, so that its axis can be recognised
_MOST_ELEMENTS = 100  # in a row
FLOATS = ("float64", "float32", "bfloat16", "float16")
HEADER = """\
import itertools, random, types
import numpy as np
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int8, int32, int64, nn, uint8


def draw(shape, dtype, seed, high=5):
    host = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
    form = torch.empty(0, dtype=dtype)  # on the default device
    if dtype.is_floating_point:
        return (0.6 * torch.randn(shape, dtype=float64, **host)).to(form)
    return torch.randint(2 if dtype == torch.bool else high, shape, **host).to(form)
"""


def type_name(dtype):
    return "torch.bool" if dtype == torch.bool else str(dtype).removeprefix("torch.")


class Body:
    """`pool` names the values that later statements may use. Each has the batch on exactly one axis."""

    def __init__(self, rng: random.Random, floats):
        self.rng, self.floats = rng, floats
        self.lines, self.pool = [], []
        self.weights, self.per_sequence = [], []  # lines of `__init__`, and of `start`
        self.definitions = []  # at the top of the module
        self.kept = {}  # the attributes that the step changes, with what each call sets them to
        self.mixes_rows = self.overwrites = False
        self.scope = {"self": types.SimpleNamespace(), "B": BATCH}
        self.types = set()  # of all values
        exec(HEADER, self.scope)

    def __getitem__(self, name):
        return self.scope[name]

    def given(self, name, shape, dtype, high):
        t = eval(f"draw({(BATCH, *shape)}, {dtype}, 0, {high})", self.scope)
        self.scope[name] = t.requires_grad_(t.is_floating_point())
        self.types.add(t.dtype)
        self.pool.append(name)

    def let(self, expression):
        """The name of a new value. Raises ValueError if it is too large, or has lost its batch axis."""
        t, name = eval(expression, self.scope), f"v{len(self.lines)}"
        if sum(size % BATCH == 0 for size in t.shape) != 1 or not 0 < t.numel() <= BATCH * _MOST_ELEMENTS:
            raise ValueError(expression)
        self.scope[name] = t
        self.types.add(t.dtype)
        self.lines.append(f"{name} = {expression}")
        return name

    def define(self, source):
        if source not in self.definitions:
            exec(source, self.scope)
            self.definitions.append(source)

    def do(self, statement):
        exec(statement, self.scope)
        self.lines.append(statement)

    def pick(self, suits=lambda t: True):
        """A value of the pool, more likely a late one. Raises IndexError if none suits."""
        names = [name for name in self.pool if suits(self[name])]
        return self.rng.choices(names, [(i + 1) ** 2 for i in range(len(names))])[0]

    def batch_axis(self, name):
        return next(axis for axis, size in enumerate(self[name].shape) if size % BATCH == 0)

    def axis(self, name):
        """A feature axis, counted from either end."""
        rank = self[name].dim()
        axis = self.rng.choice([axis for axis in range(rank) if axis != self.batch_axis(name)])
        return axis - rank * (self.rng.random() < 0.4)

    def sizes(self, shape, batch="B"):
        """A shape as source."""
        words = (str(n) if n % BATCH else batch if n == BATCH else f"{n // BATCH} * B" for n in shape)
        return f"({''.join(f'{word}, ' for word in words).rstrip()})"

    def weight(self, shape, dtype):
        """A new attribute, with a row for each sequence if `shape` holds the batch."""
        if math.prod(shape) > BATCH * _MOST_ELEMENTS:
            raise ValueError(shape)
        number = len(self.weights) + len(self.per_sequence)
        made = f"draw({self.sizes(shape)}, {type_name(dtype)}, {number})"
        learns = dtype.is_floating_point and self.rng.random() < 0.85
        line = f"self.w{number} = {f'nn.Parameter({made})' if learns else made}"
        exec(line, self.scope)
        (self.weights if all(size % BATCH for size in shape) else self.per_sequence).append(line)
        self.types.add(dtype)
        return f"self.w{number}"

    def attempt(self, operation):
        """Add what `operation(self, value)` makes to the pool, unless it does not suit that value."""
        lists = self.lines, self.weights, self.per_sequence
        before = [len(each) for each in lists]
        try:
            self.pool.append(operation(self, self.pick()))
        except (RuntimeError, IndexError, ValueError, TypeError):
            for each, count in zip(lists, before, strict=True):
                del each[count:]
            return False
        return True

    def backward_works(self):
        """A change in place may have overwritten what an earlier operation saved."""
        try:
            ends = [self[name].sum() for name in self.pool if self[name].requires_grad]
            torch.autograd.backward(ends, retain_graph=True)
        except RuntimeError:
            return False
        return True
