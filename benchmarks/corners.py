"""cellfuse on the CPU, away from the usual: odd shapes, cells unlike an LSTM, and a machine that is busy.

python benchmarks/corners.py [shapes] [cells] [busy]
"""

import argparse
import multiprocessing
import time
from functools import partial

import torch
from unusual_cells import examples

import cellfuse as cf
from cellfuse.bench import report
from cellfuse.bench.timing import interleave

HEADINGS = ["training, ms", "ratio", "inference, ms", "ratio"]
SHAPES = [  # T, B, inputs, units, layers
    ("LSTM", 1, 1, 64, 64, 1),
    ("GRU", 1, 1, 64, 64, 1),
    ("LSTM", 5, 1, 128, 128, 1),
    ("LSTM", 1, 32, 256, 256, 1),
    ("LSTM", 50, 2000, 3, 16, 1),
    ("LSTM", 50, 16, 1, 300, 1),
    ("LSTM", 50, 16, 4000, 32, 1),
    ("LSTM", 20, 1, 2048, 2048, 1),
    ("LSTM", 20000, 1, 8, 8, 1),
    ("LSTM", 20, 8, 64, 64, 12),
]
BUSY_SHAPES = [("LSTM", 20, 8, 64, 64, 12), ("LSTM", 20, 20, 200, 200, 2), ("LSTM", 100, 1, 512, 512, 1)]


def passes(run, module):
    """A training call and an inference call."""
    gradient = torch.randn_like(run()[0])
    return lambda: torch.autograd.grad(run()[0], [*module.parameters()], gradient), torch.no_grad()(run)


def layer(package, kind, steps, batch, *sizes):
    module = getattr(package, kind)(*sizes)
    return passes(partial(module, torch.randn(steps, batch, sizes[0])), module)


def race(ours, theirs):
    for calls in zip(ours, theirs, strict=True):
        for call in calls:
            call()
        mine, other = interleave(calls, 0.25, torch.device("cpu"))
        yield from (f"{mine.median * 1e3:.3g}", f"{other.median / mine.median:.2f}×")


def shapes():
    """cellfuse.nn against torch.nn."""
    yield ["T, B, inputs, units, layers", *HEADINGS]
    for shape in SHAPES:
        yield [" ".join(map(str, shape)), *race(layer(cf.nn, *shape), layer(torch.nn, *shape))]


def cells():
    """dynamic_rnn against the plain loop."""
    yield ["", *HEADINGS]
    for name, cell, x in examples():
        runs = (partial(cf.dynamic_rnn, cell, x, backend=backend) for backend in ("auto", "reference"))
        yield [name, *race(*(passes(run, cell) for run in runs))]


def neighbour(trains, started):
    work = layer(cf.nn, "LSTM", 30, 16, 100, 100, 2)[0] if trains else int
    work()
    started.set()
    while True:
        work()


def mean_seconds(call):
    """A median would hide the stalls."""
    call()
    began, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < 1:
        call()
        count += 1
    return spent / count


def busy():
    """Mean time of a training call beside another process, against torch.nn."""
    yield ["beside", "T, B, inputs, units, layers", "ms", "ratio"]
    spawn = multiprocessing.get_context("spawn")
    for name, trains in (("a busy loop", False), ("cellfuse", True)):
        started = spawn.Event()
        process = spawn.Process(target=neighbour, args=(trains, started), daemon=True)
        process.start()
        if not started.wait(60):
            raise RuntimeError("the other process did not start")
        for shape in BUSY_SHAPES:
            ours, theirs = (mean_seconds(layer(package, *shape)[0]) for package in (cf.nn, torch.nn))
            yield [name, " ".join(map(str, shape)), f"{ours * 1e3:.3g}", f"{theirs / ours:.2f}×"]
        process.kill()
        process.join()


def main():
    parts = {part.__name__: part for part in (shapes, cells, busy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=" ".join(parts))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {' '.join(parts)}")
    print(report.machine("cpu"))
    for name in args.parts or parts:
        print(f"\n{parts[name].__doc__}\n{report.aligned(list(parts[name]()))}", flush=True)


if __name__ == "__main__":
    main()
