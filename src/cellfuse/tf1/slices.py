"""The checkpoint format before TensorFlow 0.12: tables that hold the values themselves."""

import math
from collections.abc import Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from .messages import Damage, parse
from .table import blaming, read_table
from .tensors import Box, Variable, box_of, is_array, joined, shape_of, sides, values_of


def read_slices(files: Sequence[Path]) -> Iterator[Variable]:
    """Each file starts with a list of its variables; a partitioned one may continue in another file."""
    listed: dict[str, Any] = {}
    parts: dict[str, list[tuple[Box, np.ndarray]]] = {}  # of the variables that are not yet whole
    for path in files:
        with blaming(path):
            for record in _records(path):
                for variable in record.meta.variables:
                    if variable.name not in listed and is_array(variable.name, variable.dtype):
                        parts[variable.name] = []
                    listed.setdefault(variable.name, variable)
                if not record.HasField("data"):
                    continue
                name = record.data.name
                if name not in listed:
                    raise Damage(f"{name} is not in its list of variables")
                if name not in parts:
                    continue
                shape, dtype = shape_of(listed[name].shape), listed[name].dtype
                box, values = box_of(record.data.slice, shape), values_of(record.data.data, dtype)
                del record  # a second copy of the values
                if values.size != math.prod(sides(box)):
                    raise Damage(f"a slice of {name} has {values.size:,} values for {list(sides(box))}")
                parts[name].append((box, values.reshape(sides(box))))
                del values
                if sum(part.size for _, part in parts[name]) >= math.prod(shape):
                    yield joined(name, shape, dtype, *zip(*parts.pop(name), strict=True))
    with blaming(files[-1]):
        if parts:
            raise Damage(f"it lacks values of {', '.join(map(str, parts))}")


def _records(path: Path) -> Iterator[Any]:
    """Unlike a generator, this holds no block once it is parsed."""
    return starmap(lambda _, value: parse("SavedSlices", value), read_table(path))
