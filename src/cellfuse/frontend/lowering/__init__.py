"""PyTorch's operators in terms of the IR. A rule is found by its operator's identity, never by a name."""

from .indexing import per_row
from .lower import Lowered, lower
from .randomness import DISTRIBUTIONS
from .rules import INDEXING, SHAPE_ONLY, WHOLE
from .subscripts import select_at

__all__ = ["DISTRIBUTIONS", "INDEXING", "SHAPE_ONLY", "WHOLE", "Lowered", "lower", "per_row", "select_at"]
