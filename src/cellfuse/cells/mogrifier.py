"""The Mogrifier LSTM of Melis, Kočiský and Blunsom."""

from collections.abc import Sequence

from torch import Tensor, nn

from .checks import check_sizes
from .linear import Linear
from .lstm import LSTMCell


class MogrifierLSTMCell(LSTMCell):
    """An LSTM whose input and output first gate each other in turn, `rounds` times.

    Odd rounds: x ← 2σ(h · Q + q)·x.  Even rounds: h ← 2σ(x · R + r)·h.
    With `rank`, each Q and R is a product of two matrices of that rank.
    """

    def __init__(
        self,
        input_size: int,
        num_units: int,
        *,
        rounds: int = 5,
        rank: int | None = None,
        forget_bias: float = 1.0,
    ) -> None:
        super().__init__(input_size, num_units, forget_bias=forget_bias)
        if rounds != 0:
            check_sizes(rounds=rounds)
        sizes = (num_units, input_size), (input_size, num_units)
        self.rounds = nn.ModuleList(_product(*sizes[turn % 2], rank) for turn in range(rounds))

    def _gates(self, x: Tensor, h: Tensor) -> Sequence[Tensor]:
        for turn, product in enumerate(self.rounds):
            if turn % 2 == 0:
                x = 2 * product(h).sigmoid() * x
            else:
                h = 2 * product(x).sigmoid() * h
        return super()._gates(x, h)


def _product(rows: int, columns: int, rank: int | None) -> nn.Module:
    if rank is None:
        return Linear(rows, columns)
    check_sizes(rank=rank)
    return nn.Sequential(Linear(rows, rank, bias=False), Linear(rank, columns))
