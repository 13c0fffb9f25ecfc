"""TensorFlow's element types, shapes and slices as NumPy's."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .messages import Damage

Box = tuple[slice, ...]

STRING, BFLOAT16 = 7, 14
# DataType -> how it is stored. 11 to 13, 15 and 16 are the quantised integers.
STORED = {
    **{1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", STRING: "O", 8: "<c8", 9: "<i8", 10: "?"},
    **{11: "i1", 12: "u1", 13: "<i4", BFLOAT16: "<u2", 15: "<i2", 16: "<u2", 17: "<u2", 18: "<c16"},
    **{19: "<f2", 22: "<u4", 23: "<u8"},
}
_MAX_AXES = 32


class Variable(NamedTuple):
    name: str
    value: np.ndarray
    partitions: int = 1  # blocks of rows that it was saved in


def is_array(name: str, dtype: int) -> bool:
    if dtype not in STORED:
        warnings.warn(f"{name} is left out: its type, DataType {dtype}, is no array's.", stacklevel=2)
    return dtype in STORED


def widened(values: np.ndarray, dtype: int) -> np.ndarray:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    return (values.astype(np.uint32) << 16).view(np.float32) if dtype == BFLOAT16 else values


def shape_of(message: Any) -> tuple[int, ...]:
    shape = tuple(dim.size for dim in message.dim)
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 58:
        raise Damage(f"{list(shape[:_MAX_AXES])} is no shape")
    return shape


def box_of(message: Any, shape: Sequence[int]) -> Box:
    """A slice's place in its variable. An extent without a length is the whole axis."""
    if len(message.extent) != len(shape):
        raise Damage("a slice and its variable differ in their axes")
    box = tuple(
        slice(extent.start, extent.start + extent.length) if extent.HasField("length") else slice(0, size)
        for extent, size in zip(message.extent, shape, strict=True)
    )
    if not all(0 <= side.start <= side.stop <= size for side, size in zip(box, shape, strict=True)):
        raise Damage("a slice lies outside its variable")
    return box


def sides(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def joined(
    name: str, shape: Sequence[int], dtype: int, boxes: Sequence[Box], parts: Iterable[Any]
) -> Variable:
    """A variable from its slices. They must give each element one value, or some would be uninitialised."""
    _check_tiling(name, boxes, shape)
    whole = np.empty(shape, STORED[dtype])
    for box, values in zip(boxes, parts, strict=True):
        whole[box] = values[()]
    return Variable(name, widened(whole, dtype), len({box[0].start if box else 0 for box in boxes}))


def _check_tiling(name: str, boxes: Sequence[Box], shape: Sequence[int]) -> None:
    if not boxes or sum(math.prod(sides(box)) for box in boxes) != math.prod(shape):
        raise Damage(f"the slices of {name} do not fill it")
    starts = np.array([[side.start for side in box] for box in boxes])
    stops = np.array([[side.stop for side in box] for box in boxes])
    for i in range(1, len(boxes)):
        if (np.maximum(starts[:i], starts[i]) < np.minimum(stops[:i], stops[i])).all(1).any():
            raise Damage(f"the slices of {name} overlap")


def values_of(tensor: Any, dtype: int) -> np.ndarray:
    """The flat values of a TensorProto, in whichever field its type uses. They may be read-only."""
    stored = np.dtype(STORED[dtype])
    if dtype == STRING:
        return np.array(list(tensor.strings), object)
    packed = stored.kind in "fc" and stored.itemsize > 2
    if raw := tensor.content or (packed and getattr(tensor, stored.name)):
        if len(raw) % stored.itemsize:
            raise Damage("a tensor ends within a value")
        return np.frombuffer(raw, stored)
    if dtype == BFLOAT16 or stored.kind == "f":
        return np.array(tensor.half).astype("<u2").view(stored)
    wide = stored.itemsize > 2 or stored.kind == "b"
    return np.array(getattr(tensor, stored.name if wide else "int32")).astype(stored)
