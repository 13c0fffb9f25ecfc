"""The engine's operations on plain tensors, outside autograd and on any device."""

from ..runtime.backend import Prepared
from ..runtime.memory import keep_freed
from .matmuls import PRECISIONS, Precision, check_precision, has_bfloat16, matmul, prepare
from .noise import Integers, Noise, draw
from .rows import mean_squares

__all__ = [
    "PRECISIONS",
    "Integers",
    "Noise",
    "Precision",
    "Prepared",
    "check_precision",
    "draw",
    "has_bfloat16",
    "keep_freed",
    "matmul",
    "mean_squares",
    "prepare",
]
