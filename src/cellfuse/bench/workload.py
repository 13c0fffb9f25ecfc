"""The cell and the tensors of a case, which all contenders share."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import psutil
import torch
from torch import Tensor, nn

import cellfuse as cf

from ..calls import Call
from ..cells.base import as_cell
from ..lm.devices import pick_device
from ..lm.model import import_cell
from . import examples
from .case import CELLS, EXAMPLES, Case
from .precision import NARROW

# A peer computes the same function as the cell. A yardstick is the vendor's LSTM beside any other cell.
Role = Literal["ours", "peer", "yardstick"]


class Contender(NamedTuple):
    """`call` returns the outputs and then, in training, the gradients of the inputs and of every weight."""

    name: str
    role: Role
    call: Callable[[], Any]
    form: str = ""  # tells apart set-ups of one contender, of which the fastest counts
    release: Callable[[], object] = lambda: None  # gives back the memory that it keeps between calls


class Workload:
    def __init__(self, case: Case) -> None:
        self.case, self.device = case, pick_device(case.device)
        self.narrow = NARROW.get(case.precision)
        _check_memory(case, self.device)
        steps, batch, units = case.shape
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.cell = self.placed(_make_cell(case))
            self.x = torch.randn(steps, batch, units).to(self.device)
            self.lengths = torch.randint(max(steps // 4, 1), steps + 1, (batch,)) if case.ragged else None
        self.tokens = steps * batch if self.lengths is None else int(self.lengths.sum())
        self._cotangents: dict[tuple, Tensor] = {}

    def placed(self, module: nn.Module) -> Any:
        return module.to(self.device).train(not self.case.inference)

    def cotangent(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """The outputs' gradient. It is dense, as that of a sum would spare some contenders their reading."""
        if (shape, dtype) not in self._cotangents:
            values = torch.randn(shape, generator=torch.Generator().manual_seed(1))
            self._cotangents[shape, dtype] = values.to(self.device, dtype)
        return self._cotangents[shape, dtype]

    def flops(self) -> int | None:
        """Of the products over real steps; each has two more in training. None for an uncompiled cell."""
        with torch.autocast(self.device.type, self.narrow, self.narrow is not None):
            call = Call(self.cell, self.x, time_major=True)  # the timed call's program, not one more to build
        binding, _ = call.decide(insist=False, dry=True)
        if binding is None:
            return None
        return 2 * binding.step.products * self.tokens * (1 if self.case.inference else 3)


def _make_cell(case: Case) -> Any:
    make = case.cell
    if isinstance(make, str) and make in EXAMPLES:
        make = getattr(examples, EXAMPLES[make])
    elif isinstance(make, str):
        make = getattr(cf, CELLS[make]) if make in CELLS else import_cell(make)
    try:
        cell = as_cell(make(case.shape.units, case.shape.units, **case.cell_args))  # type: ignore[operator]
    except TypeError as error:
        raise ValueError(
            f"Cannot build {case.name}(input_size, num_units, **{dict(case.cell_args)}): {error}"
        ) from error
    if not isinstance(cell, nn.Module) or not hasattr(cell, "zero_state"):
        raise ValueError(f"{case.name} gives a {type(cell).__name__}, not a cell. Subclass cellfuse.RNNCell.")
    return cell


def _check_memory(case: Case, device: torch.device) -> None:
    """Refuse a shape at which even a plain LSTM cannot fit, before the system kills the process for it."""
    steps, batch, units = case.shape
    need = 4 * ((6 if case.inference else 16) * steps * batch * units + 32 * units**2)
    have = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    if need > have:
        raise MemoryError(
            f"The shape {case.shape} needs at least {need / 1e9:,.0f} GB, and the {device.type} has "
            f"{have / 1e9:,.0f} GB. Use fewer steps, rows or units."
        )
