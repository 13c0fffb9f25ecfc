"""The processor that code is generated for."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
CHECKED = os.environ.get("CELLFUSE_CHECKED", "") not in ("", "0")


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    checked: bool = CHECKED  # whether code tests each load and store against its buffer

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_float16(self) -> bool:
        """Without the instructions, LLVM would call functions that a Python process does not have."""
        return self.is_arm or self.has("f16c")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def tile_vectors(self) -> int:
        """A matmul's tile of six rows takes three quarters of the vector registers."""
        return 2 if self.is_x86 and not self.has("avx512f") else 4


NAMED = {
    "avx2": Target(_X86, "x86-64-v3", "+avx,+avx2,+fma,+f16c"),
    "neon": Target(_ARM, "generic", "+neon"),
}


def core_cache_bytes() -> int:
    """The size of a core's second-level cache, where Linux tells it."""
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().rstrip("K\n")) << 10
    except (OSError, ValueError):
        return 1 << 20


@cache
def current() -> Target:
    """This machine, or its AVX2 subset if `CELLFUSE_CPU=avx2`."""
    host = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    name = os.environ.get("CELLFUSE_CPU")
    if not name:
        return host
    if name != "avx2" or not host.has("avx2"):
        raise ValueError(
            f"CELLFUSE_CPU may only be avx2, on a processor that has it; got {name!r}. Unset it."
        )
    return NAMED[name]._replace(triple=host.triple)
