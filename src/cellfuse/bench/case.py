"""What is to be timed. It needs no torch, so that a mistyped command is refused at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# "gru" has the equations of torch.nn.GRU, so that the vendor's kernel is a true peer.
CELLS = {
    "lstm": "BasicLSTMCell",
    "gru": "CudnnCompatibleGRUCell",
    "tf-gru": "GRUCell",
    "layer-norm-lstm": "LayerNormBasicLSTMCell",
    "slstm": "SLSTMCell",
    "mogrifier": "MogrifierLSTMCell",
}
EXAMPLES = {"spiking": "Spiking", "world-model": "WorldModel", "min-gru": "MinGRU"}
PEERS = ("vendor", "loop", "graph", "jax", "onnx")
PRECISIONS = ("float32", "tf32", "bfloat16", "float16")


class Shape(NamedTuple):
    """T, B and H. Inputs are as wide as the state."""

    steps: int
    batch: int
    units: int

    def __str__(self) -> str:
        return ",".join(map(str, self))


@dataclass(frozen=True)
class Case:
    """One layer over one batch, forward and backward unless `inference`.

    `cell` is a name in `CELLS` or `EXAMPLES`, `module:Class`, or a callable; it is built as
    `cell(input_size, num_units, **cell_args)`. `ragged` draws lengths uniformly from T/4 to T.
    """

    cell: str | Callable[..., Any]
    shape: Shape
    inference: bool = False
    ragged: bool = False
    precision: str = "float32"
    device: str = "auto"
    cell_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.cell, str) and self.cell not in CELLS | EXAMPLES and ":" not in self.cell:
            raise ValueError(
                f"There is no built-in cell {self.cell!r}. Choose from {', '.join(CELLS | EXAMPLES)}, "
                "or name your own as module:Class."
            )
        if len(self.shape) != 3 or not all(isinstance(size, int) and size > 0 for size in self.shape):
            raise ValueError(f"A shape is three positive integers: steps, batch and units; got {self.shape}.")
        object.__setattr__(self, "shape", Shape(*self.shape))
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {self.precision!r}.")
        if not isinstance(self.cell_args, Mapping):
            raise ValueError(f'cell_args must map names to values, as {{"rounds": 4}}; got {self.cell_args}.')

    @property
    def name(self) -> str:
        return self.cell if isinstance(self.cell, str) else getattr(self.cell, "__name__", "cell")
