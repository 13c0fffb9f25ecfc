"""Turn a recorded step into the IR."""

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import contractions, ir, pointwise, reductions
from .errors import NotCompilable
from .frames import Frame, Rows, Space, Value, View
from .ir import Node, Step
from .passes import optimise
from .randomness import RANDOM_RULES
from .record import Call, Record, Ref, thaw, traits

_COPIES = {
    "cat",
    "concat",
    "concatenate",
    "stack",
    "hstack",
    "column_stack",
    "repeat",
    "tile",
    "flip",
    "fliplr",
}
_COPIES |= {"repeat_interleave", "roll", "index_select", "pad", "setitem", "copy"}
_VIEWS = {
    *(
        "view",
        "view_as",
        "reshape",
        "reshape_as",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "contiguous",
    ),
    *("t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "diagonal"),
    *("expand", "expand_as", "broadcast_to", "broadcast_tensors", "getitem", "narrow", "select", "unfold"),
    *("chunk", "unsafe_chunk", "split", "split_with_sizes", "tensor_split", "hsplit", "unbind"),
}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
_FEATURE_RULES = reductions.RULES | contractions.RULES


class Lowered(NamedTuple):
    """`views[i]` makes the operand of the `vector` or `fixed` leaf, or the matrix, numbered `i`."""

    step: Step
    views: tuple[tuple[str, View], ...]


class UnsupportedCall(NotCompilable):
    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


def lower(record: Record) -> Lowered:
    lowering = _Lowering(record)
    for number, call in enumerate(record.calls):
        try:
            lowering.add(call)
        except NotCompilable as error:
            raise UnsupportedCall(number, f"`{traits(call.func).name}`: {error}") from None
        except (TypeError, AttributeError, StopIteration) as error:
            raise UnsupportedCall(number, f"`{traits(call.func).name}` with these arguments") from error
    updates, outputs = (tuple(map(lowering.result, refs)) for refs in (record.updates, record.outputs))
    return Lowered(optimise(Step(lowering.states, updates, outputs)), tuple(lowering.space.views))


class _Lowering:
    def __init__(self, record: Record) -> None:
        given = (*record.inputs, *record.states)
        self.space = Space(given[0].shape[0])
        self.floats = {ref.dtype for ref in given if ref.dtype.is_floating_point}
        self.values: dict[int, Rows] = {}
        self.sharing: dict[int, set[int]] = {ref.number: {ref.number, -1} for ref in given}  # -1: the caller
        self.spoilt: set[int] = set()
        self.draws = 0
        self.states = tuple(self._leaf("state", i, ref) for i, ref in enumerate(record.states))
        for i, ref in enumerate(record.inputs):
            self._leaf("input", i, ref)

    def _leaf(self, op: str, number: int, ref: Ref) -> Node:
        frame = self.space.leading(ref.shape)
        x = ir.leaf(op, number, frame.width)
        if self._representable(ref.dtype):
            self.values[ref.number] = frame.wrap(x)
        return x

    def _representable(self, dtype: torch.dtype) -> bool:
        """All arithmetic is done in one floating type, so none that is narrower than the cell's may occur."""
        narrowest = min((t.itemsize for t in self.floats), default=4)
        return dtype == torch.bool or (dtype.is_floating_point and dtype.itemsize >= narrowest)

    def value(self, ref: Ref) -> Value:
        if not ref.is_row:
            return ref
        if ref.number in self.spoilt:
            raise NotCompilable("it reads a tensor after an in-place change to a view of the same memory")
        if ref.number not in self.values:
            raise NotCompilable(f"a {ref.dtype} value that changes from step to step")
        return self.values[ref.number]

    def result(self, ref: Ref) -> Node:
        return self.space.leading(ref.shape).node(self.value(ref))

    def add(self, call: Call) -> None:
        spelling, _, in_place, _ = traits(call.func)
        name = re.sub(r"^(special|linalg)_", "", spelling.strip("_"))
        name = name[1:] if in_place and spelling.startswith("__i") else name
        kwargs = dict(call.kwargs)
        in_place = kwargs.pop("inplace", False) or in_place
        refs: list[Ref] = []
        thaw((tuple, call.args, *kwargs.values()), refs.append)

        if name in _VIEWS or name in _COPIES:
            results = self._move(call, name)
        else:
            named = {
                {"axis": "dim", "keepdims": "keepdim"}.get(k, k): thaw(v, self.value)
                for k, v in kwargs.items()
            }
            results = self._compute(call, name, list(thaw(call.args, self.value)), named, refs)

        keeps_memory = name in _VIEWS or name in _CASTS or name in ("detach", "data", "dropout")
        if in_place:
            shared = self.sharing.get(refs[0].number, set()) if refs[0].is_row else set()
            if -1 in shared:
                raise NotCompilable("it changes the step's input or state in place")
            self.spoilt |= shared
        for ref, rows in zip(call.results, results, strict=False):
            if (
                ref.dtype.is_floating_point
                and not self._representable(ref.dtype)
                and refs
                and refs[0].dtype == torch.bool
            ):
                pass  # a mask is exact in any type
            elif not self._representable(ref.dtype):
                raise NotCompilable(f"its result is {ref.dtype}")
            rows = Rows(rows.addresses.reshape(ref.shape))
            if not call.tracks_gradient:
                frame = self.space.frame([rows], rows.shape)
                rows = frame.wrap(frame.node(rows).detach())
            self.values[ref.number] = rows
            aliased = keeps_memory and refs[0].is_row and not in_place
            self.sharing[ref.number] = self.sharing[refs[0].number] if aliased else set()
            self.sharing[ref.number].add(ref.number)

    def _move(self, call: Call, name: str) -> list[Rows]:
        """Run the call itself on addresses."""

        def addresses(ref: Ref) -> Tensor:
            if ref.indices is not None:
                return torch.tensor(ref.indices, dtype=ref.dtype, device="cpu").view(ref.shape)
            if name.endswith("_as") and not ref.is_row:
                return torch.empty(ref.shape, device="cpu")
            return torch.from_numpy(self.space.rows(self.value(ref)).addresses.copy())

        args = list(thaw(call.args, addresses))
        kwargs = {key: thaw(value, addresses) for key, value in call.kwargs}
        filler = 0.0
        if name == "pad" and kwargs.get("mode", "constant") == "constant":
            filler, kwargs["value"] = kwargs.get("value") or 0.0, -1
        if name == "setitem" and not isinstance(args[2], Tensor):
            filler, args[2] = args[2], -1
        if name in ("getitem", "setitem", "index_select"):
            selectors: list[Ref] = []
            thaw((tuple, *call.args[2 : 3 + (name == "index_select")]), selectors.append)
            if any(ref.is_row for ref in selectors):
                raise NotCompilable("an index that changes from step to step")
        result = call.func(*args, **kwargs)
        tensors = [args[0]] if result is None else [result] if isinstance(result, Tensor) else result
        return [self._filled(t.numpy(), filler) for t in tensors]

    def _filled(self, addresses: np.ndarray, filler: float) -> Rows:
        if (addresses >= 0).all():
            return Rows(addresses)
        frame = self.space.leading(addresses.shape)
        return Rows(np.where(addresses < 0, frame.wrap(ir.const(filler, frame.width)).addresses, addresses))

    def _compute(self, call: Call, name: str, args: list, kwargs: dict, refs: list[Ref]) -> list[Rows]:
        result = call.results[0]
        if name in ("max", "min"):
            name = f"{name}imum" if len(refs) == 2 else f"a{name}"
        if name == "rms_norm":
            kwargs["default_eps"] = torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps
        if name in _FEATURE_RULES:
            made = _FEATURE_RULES[name](self.space, *args, **kwargs)
            return [made] if isinstance(made, Rows) else list(made)

        if name in _CASTS:
            name, args, kwargs = "bool" if result.dtype == torch.bool else "clone", args[:1], {}
        elif name == "where" and call.func is Tensor.where:
            args[:2] = args[1::-1]
        elif name == "prelu":
            args[1] = reductions.per_channel(args[1], len(result.shape))
        elif name == "nan_to_num":
            limits = {"posinf": torch.finfo(result.dtype).max, "neginf": torch.finfo(result.dtype).min}
            kwargs = limits | {key: value for key, value in kwargs.items() if value is not None}
        random = RANDOM_RULES.get(traits(call.func).name)
        if random is None and name not in pointwise.RULES:
            raise NotCompilable("the compiler has no rule for it")

        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Rows | Ref)]
        frame = self.space.leading(result.shape) if random else self.space.frame(operands, result.shape)

        def node(x: Any) -> Any:
            return frame.node(x) if isinstance(x, Rows | Ref) else x

        args, kwargs = [node(x) for x in args], {key: node(x) for key, x in kwargs.items()}
        if random:
            x = random(lambda kind: self._noise(kind, frame), *args, **kwargs)
        else:
            x = pointwise.RULES[name](*args, **kwargs)
        if result.dtype == torch.bool and name == "add":
            x = x > 0
        return [frame.wrap(x)]

    def _noise(self, kind: str, frame: Frame) -> Node:
        self.draws += 1
        return ir.leaf("noise", (kind, self.draws - 1), frame.width)
