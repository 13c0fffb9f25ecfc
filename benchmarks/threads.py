"""A training call on 1 to 16 threads, beside nn.LSTM and JAX.

python benchmarks/threads.py [--threads 1 2]

Each count runs in a process of its own that is held to so many cores, from which JAX sizes its pool.
A ratio is the other's median time over cellfuse's, so above 1 cellfuse is faster.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import psutil

from cellfuse.bench import Case

CASES = [
    ("lstm", (20, 20, 200)),
    ("lstm", (35, 20, 650)),
    ("lstm", (100, 1, 256)),
    ("lstm", (100, 64, 512)),
    ("layer-norm-lstm", (100, 32, 256)),
    ("slstm", (200, 8, 64)),
]


def measure(cores, seconds):
    psutil.Process().cpu_affinity(cores)
    os.environ.update(JAX_PLATFORMS="cpu", OMP_NUM_THREADS=str(len(cores)))
    from cellfuse.bench import compare, report  # only now, since PyTorch counts its cores once

    print(f"\n{report.machine('cpu')}")
    for cell, shape in CASES:
        result = compare(Case(cell, shape, device="cpu"), ("vendor", "jax"), seconds, memory=False)
        peers = (
            f"{m.name} {result.speedup(m):.2f}×" for m in result.measurements.values() if m.role == "peer"
        )
        notes = ", ".join([*peers, *result.absent.values()])
        print(
            f"  {cell:16} {result.case.shape!s:12} {result.ours.seconds * 1e3:8.2f} ms  {notes}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each contender at each shape")
    args = parser.parse_args()
    cores = psutil.Process().cpu_affinity()
    print(f"{len(cores)} processors to use; the machine has {psutil.cpu_count(logical=False)} physical cores")
    for count in (count for count in args.threads if count <= len(cores)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, cores[:count], args.seconds).result()


if __name__ == "__main__":
    main()
