"""What the built-in cells have in common."""

from .base import RNNCell
from .checks import check_sizes


class Layer(RNNCell):
    """A cell of `num_units` units over inputs of width `input_size`."""

    # Names of the weights that multiply the state, each with the first row that does.
    recurrent_rows: dict[str, int]

    def __init__(self, input_size: int, num_units: int) -> None:
        super().__init__()
        check_sizes(input_size=input_size, num_units=num_units)
        self.input_size = input_size
        self.state_size = self.output_size = self.num_units = num_units

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.num_units}"
