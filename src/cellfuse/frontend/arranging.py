"""Between a step's own tensors, whose batch axis may be anywhere or nowhere, and a kernel's rows."""

from collections.abc import Sequence

from torch import Tensor

from .lowering.batch_axes import Axis


def as_rows(tensors: Sequence[Tensor], axes: Sequence[Axis], batch: int, at: int = 0) -> list[Tensor]:
    """With the batch on axis `at`. The axes before that are not the step's."""
    return [
        t.unsqueeze(at).expand(*t.shape[:at], batch, *t.shape[at:])
        if axis is None
        else t.movedim(at + axis, at)
        for t, axis in zip(tensors, axes, strict=True)
    ]


def from_rows(tensors: Sequence[Tensor], axes: Sequence[Axis], at: int = 0) -> list[Tensor]:
    """The inverse of `as_rows`, as views."""
    return [
        t.select(at, 0) if axis is None else t.movedim(at, at + axis)
        for t, axis in zip(tensors, axes, strict=True)
    ]
