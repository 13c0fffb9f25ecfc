"""What it takes to launch any of a plan's generated kernels."""

import hashlib
import linecache
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen.triton.geometry import power_of_two
from ...ir import walk
from ...passes.plan import Plan
from ..arithmetic import Arithmetic
from ..layout import Layout, PackedLayout

_MOST_HELD = 20_000  # values that four warps keep in registers through a phase
_defined: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Chunks(NamedTuple):
    """Of time. A chunked kernel's `arguments` are a flag for each sequence to run, and a chunk's steps."""

    number: int
    arguments: tuple


WHOLE = Chunks(1, ())


def define(text: str) -> Any:
    """The caller owns the kernel. Triton reads its source through `linecache`, and has its own disk cache."""
    name = f"<cellfuse kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    if (kernel := _defined.get(name)) is None:
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        namespace: dict[str, Any] = {"__name__": "cellfuse_kernel"}
        exec(compile(text, name, "exec"), namespace)
        kernel = _defined[name] = namespace["kernel"]
        weakref.finalize(kernel, linecache.cache.pop, name, None)
    return kernel


def tables(plan: Plan, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    """The plan's constants and indices on the device."""
    constants = torch.tensor(plan.constants or [0], dtype=torch.float64, device="cpu")
    indices = torch.tensor(plan.indices or [0], dtype=torch.int64, device=arithmetic.device)
    return constants.to(arithmetic.device, arithmetic.dtype), indices


def step_table(layout: Layout, indices: Tensor) -> Tensor:
    """Sequences of one length read no table, but a kernel needs a pointer of that type."""
    return layout.device_table if isinstance(layout, PackedLayout) else indices


def options(plan: Plan) -> dict[str, Any]:
    phases = (
        walk(store.value for fused in phase.fused_loops for store in fused.stores) for phase in plan.phases
    )
    held = max(sum(power_of_two(x.width) for x in nodes if x.op == "load") for nodes in phases)
    # Unless told otherwise, libdevice takes float32 denormals for zeros.
    return {"num_warps": 4 if held <= _MOST_HELD else 8, "num_stages": 1, "enable_reflect_ftz": False}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
