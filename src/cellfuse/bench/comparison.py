"""Time one case for cellfuse and for its peers."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from importlib.util import find_spec

from . import torch_peers
from .case import CELLS, PEERS, Case
from .memory import peak_bytes
from .precision import float32_products
from .timing import clock, interleave
from .workload import Contender, Role, Workload


@dataclass(frozen=True)
class Measurement:
    name: str
    role: Role
    form: str
    seconds: float  # the median
    spread: float  # between the quartiles, as a share of the median
    repeats: int
    first_call_seconds: float  # with any compiling, and no part of the median
    peak_bytes: int | None  # that one call adds to its weights and inputs


@dataclass(frozen=True)
class Comparison:
    case: Case
    flops: int | None  # of the cell's products; None if it fell back to the plain loop
    measurements: dict[str, Measurement]  # by name
    absent: dict[str, str]  # peers that could not run, with the reason

    @property
    def ours(self) -> Measurement:
        return self.measurements["cellfuse"]

    def fastest(self, role: Role = "peer") -> Measurement | None:
        found = (m for m in self.measurements.values() if m.role == role)
        return min(found, key=lambda m: m.seconds, default=None)

    def speedup(self, over: Measurement) -> float:
        return over.seconds / self.ours.seconds


def compare(
    case: Case, peers: Collection[str] = PEERS, seconds: float = 0.5, memory: bool = True
) -> Comparison:
    """Give cellfuse and each of `peers` about `seconds` in alternating rounds.

    In training, all compute the outputs and the gradients of the inputs and of every weight.
    """
    if unknown := set(peers) - set(PEERS):
        raise ValueError(f"There is no peer {min(unknown)!r}. Choose from {', '.join(PEERS)}.")
    if not 0 <= seconds <= 3600:
        raise ValueError(f"seconds must lie between 0 and 3600; got {seconds}.")
    work = Workload(case)
    absent: dict[str, str] = {}
    with float32_products(case.precision, work.device), warnings.catch_warnings():
        # PyTorch cannot lay bfloat16 weights out for cuDNN, and says so at every call.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        warm = [(ours, clock(ours.call, work.device)) for ours in torch_peers.ours(work)]
        for peer in (peer for peer in PEERS if peer in peers):
            try:
                warm += [(other, clock(other.call, work.device)) for other in _contenders(peer, work)]
            except (ImportError, RuntimeError, ValueError) as error:
                absent[peer] = str(error).strip().partition("\n")[0]

        timings = interleave([contender.call for contender, _ in warm], seconds, work.device)
        measurements: dict[str, Measurement] = {}
        for ((name, role, call, form, release), first), timing in zip(warm, timings, strict=True):
            if name in measurements and measurements[name].seconds < timing.median:
                continue
            if memory:
                release()
            peak = peak_bytes(call, work.device) if memory else None
            measurements[name] = Measurement(
                name, role, form, timing.median, timing.spread, timing.repeats, first, peak
            )
        return Comparison(case, work.flops(), measurements, absent)


def _contenders(peer: str, work: Workload) -> Iterable[Contender]:
    """Empty where the peer has nothing to offer for such a case."""
    case = work.case
    if peer == "vendor":
        return torch_peers.vendor(work)
    if peer == "loop":
        return torch_peers.loop(work)
    if peer == "graph" and work.device.type == "cuda":
        return torch_peers.graphs(work)
    if work.device.type != "cpu" or work.narrow:
        return ()
    if peer == "jax" and case.cell in CELLS and not case.cell_args:
        _require("jax")
        from .jax_peer import scan

        return scan(work)
    if peer == "onnx" and case.inference:
        _require("onnxruntime")
        from .. import onnx  # noqa: F401  # first, as it turns ONNX Runtime's telemetry off
        from .onnx_peer import session

        return session(work)
    return ()


def _require(package: str) -> None:
    if not find_spec(package):
        raise ImportError(f"{package} is not installed; cellfuse's extra `bench` brings it")
