"""What a device has to provide. `cpu/backend.py` and `cuda/backend.py` are the two implementations."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..ir import Node, Weight
from ..passes.partition import Loop
from .arithmetic import Arithmetic
from .layout import Layout

Tensors = Sequence[Tensor | None]


class Prepared(Protocol):
    """A matrix as it is, or in the form that its backend's `matmul` reads fastest."""

    @property
    def shape(self) -> torch.Size: ...


class Launcher(Protocol):
    """One way to run a loop."""

    weights: list[Weight]

    def prepare(self, matrix: Tensor, weight: Weight) -> Any:
        """One of `weights`, as `launch` takes it."""

    def launch(
        self, arguments: list[Tensor], weights: list, layout: Layout, reverse: bool, flush_denormals: bool
    ) -> None:
        """`arguments`, all contiguous: the loop's states, which change in place, its inputs and outputs."""


class Kernel(Protocol):
    """A compiled loop. It owns its machine code."""

    reuses: tuple[tuple[Node, Node], ...]  # those of `Loop.reuses` that are safe in this kernel

    def suited_to(self, layout: Layout) -> Launcher: ...


class Backend(Protocol):
    """Matmuls and noise work on any device. Kernels exist only where `unsupported` is None."""

    unsupported: str | None  # why there are no kernels
    fuses: bool  # whether the elementwise work between matmuls repays a kernel of its own
    convolves: bool  # whether kernels are fast enough at a convolution's gathers
    cache_bytes: int  # that passes over the same data should fit in; 0 where larger is always better

    def kernel(self, loop: Loop, arithmetic: Arithmetic) -> Kernel: ...

    def prepare(self, b: Tensor, operands: torch.dtype | None) -> Prepared:
        """For a matrix that is used many times and never changes."""

    def matmul(
        self,
        a: Tensor,
        b: Prepared,
        addend: Tensor | None,
        out: Tensor | None,
        operands: torch.dtype | None,
        flush_denormals: bool,
    ) -> Tensor:
        """See `cellfuse.ops.matmul`."""

    def column_sums(self, t: Tensor) -> Tensor: ...

    def uniform(self, out: Tensor) -> Tensor:
        """Fill a contiguous tensor with numbers in [0, 1) that follow from PyTorch's generator."""

    def has_bfloat16(self) -> bool:
        """Whether matmuls are faster for rounding their operands to bfloat16."""

    def has_int8(self, inner: int) -> bool:
        """Whether loops can take int8 operands, for matmuls that sum over so many numbers."""

    def allows_tf32(self) -> bool:
        """Whether the user has let float32 matmuls round their operands."""

    def may_replay(self, layout: Layout, row_cost: int, frozen: bool) -> bool:
        """Whether this thread's call should go through `replayed`. A row costs so many multiplications."""

    def replayed(
        self, name: Hashable, function: Callable[[Tensors], Tensors], tensors: Tensors, kept: dict
    ) -> Tensors:
        """`function(tensors)`, whose launches must follow from `name` and the tensors' shapes alone.

        `kept` is for recordings that should last as long as the caller.
        """
