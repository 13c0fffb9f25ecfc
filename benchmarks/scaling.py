"""What cellfuse costs besides its steps: compiling, memory beside nn.LSTM, and growth with length.

python benchmarks/scaling.py [compile] [memory] [length]
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from cells import NAMED

from cellfuse.bench import Case, compare, report, torch_peers
from cellfuse.bench.timing import clock
from cellfuse.bench.workload import Workload


def first_calls(cell, device, cache):
    """In a new process: how much longer first calls take than later ones, and the files that they cache."""
    os.environ["CELLFUSE_CACHE"] = os.environ["TRITON_CACHE_DIR"] = cache
    # PyTorch's own first backward pass imports modules, which any program pays for.
    x = torch.ones(2, 2, device=device, requires_grad=True)
    torch.autograd.grad(x @ x, x, x)
    found = []
    for steps, batch in ((20, 20), (33, 20), (20, 7), (1, 1), (50, 64)):
        work, before = Workload(Case(cell, (steps, batch, 200), device=device)), set(Path(cache).rglob("*"))
        call = next(torch_peers.ours(work)).call
        first, *later = (clock(call, work.device) for _ in range(3))
        found.append((first - min(later), len(set(Path(cache).rglob("*")) - before)))
    return found


def compiling(args):
    """Seconds added to the first training call, H = 200. Targets: under 3 cold, under 0.3 from the cache."""
    yield ["", "empty cache", "from the cache", "new batch or length, at most", "files compiled for those"]
    spawn = multiprocessing.get_context("spawn")
    for cell in args.cell or ("lstm", "gru", "layer-norm-lstm", "slstm", "mogrifier"):
        with (
            tempfile.TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
        ):
            cold, warm = (pool.submit(first_calls, cell, args.device, cache).result() for _ in range(2))
        delays, files = zip(*cold[1:], strict=True)
        yield [cell, f"{cold[0][0]:.2f}", f"{warm[0][0]:.2f}", f"{max(delays):.3f}", str(sum(files))]


def memory(args):
    """Peak MB that a training call adds to its weights and inputs. Target: at most nn.LSTM's."""
    yield ["", "T,B,H", "cellfuse", "vendor", "share"]
    for cell in args.cell or ["lstm"]:
        for shape in NAMED:
            result = compare(Case(cell, shape, device=args.device), ["vendor"], seconds=0)
            ours, vendor = (m.peak_bytes for m in result.measurements.values())
            figures = (
                [f"{ours / 1e6:.1f}", f"{vendor / 1e6:.1f}", f"{ours / vendor:.0%}"] if vendor else ["?"] * 3
            )
            yield [cell, str(result.case.shape), *figures]


def length(args):
    """A training call's cost for each step, B = 4 and H = 32. Target: level as T grows."""
    yield ["", "T", "µs", "KB"]
    for cell in args.cell or ["lstm"]:
        for steps in (1000, 10_000, 100_000):
            ours = compare(Case(cell, (steps, 4, 32), device=args.device), (), seconds=0.5).ours
            size = "?" if ours.peak_bytes is None else f"{ours.peak_bytes / steps / 1e3:.2f}"
            yield [cell, f"{steps:,}", f"{ours.seconds / steps * 1e6:.2f}", size]


def main():
    parts = {"compile": compiling, "memory": memory, "length": length}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=" ".join(parts))
    parser.add_argument("--cell", action="append", help="as for `cellfuse bench`; may be repeated")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {' '.join(parts)}")
    print(report.machine(args.device))
    for name in args.parts or parts:
        print(f"\n{parts[name].__doc__}\n{report.aligned(list(parts[name](args)))}", flush=True)


if __name__ == "__main__":
    main()
