"""Recurrences that are linear in their state: parallel over time, in order, and beside accelerated-scan.

python benchmarks/linear_scan.py --device cuda

All times are of the forward and backward pass. The shorter rows show where the choice should turn.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from itertools import chain
from unittest import mock

import torch
from unusual_cells import StateSpace

import cellfuse as cf
from cellfuse.bench import report
from cellfuse.bench.examples import MinGRU
from cellfuse.bench.timing import interleave
from cellfuse.runtime.cuda import graphs, parallel

SHAPES = [(1 << 20, 1, width) for width in (1, 32, 256)] + [(65536, 1, 1024)]
SHAPES += [(steps, batch, 256) for steps in (256, 1024, 8192) for batch in (1, 16, 128)]
FORMS = {"chosen": {}, "parallel": {"_LEAST_STEPS": 0, "_IDLE": 1 << 30}, "in order": {"_IDLE": 0}}


class Affine(cf.RNNCell):
    def __init__(self, width):
        super().__init__()
        self.state_size = width

    def forward(self, x, h):
        h = x[0] * h + x[1]
        return h, h


def training(forward, sources):
    gradient = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), sources, gradient)


def milliseconds(call, device, seconds):
    for _ in range(3):  # the second call is captured as a graph
        call()
    return f"{interleave([call], seconds, device)[0].median * 1e3:.3f}"


def ours(cell, inputs, sources, args):
    for settings in FORMS.values():
        graphs._replays.clear(), graphs._calls.clear()  # a graph holds the form that it was captured in
        with mock.patch.dict(vars(parallel), settings):
            call = training(lambda: cf.dynamic_rnn(cell, inputs, backend="compiled")[0], sources)
            yield milliseconds(call, args.device, args.seconds)


def rows(args):
    for steps, batch, width in args.shape or SHAPES:
        gates, terms = torch.rand(2, batch, steps, width, device=args.device)
        cell, inputs = Affine(width), tuple(t.clone().requires_grad_() for t in (gates, terms))
        row = [f"a·h + b at {steps},{batch},{width}", *ours(cell, inputs, inputs, args)]
        if args.device.type == "cuda" and find_spec("accelerated_scan"):
            from accelerated_scan.scalar import scan

            theirs = [t.mT.contiguous().requires_grad_() for t in (gates, terms)]  # its own layout
            torch.testing.assert_close(scan(*theirs).mT, cf.dynamic_rnn(cell, inputs)[0])
            row.append(milliseconds(training(partial(scan, *theirs), theirs), args.device, args.seconds))
        yield row
    for cell, steps in ((MinGRU(256, 256), 65536), (StateSpace(256, 512, 16), 4096)):
        steps = args.shape[0][0] if args.shape else steps
        x = torch.randn(1, steps, 256, device=args.device, requires_grad=True)
        sources = [x, *cell.to(args.device).parameters()]
        yield [f"{type(cell).__name__} at {steps},1,256", *ours(cell, x, sources, args)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda", help="on the CPU, all forms run in order")
    add("--shape", action="append", metavar="T,B,H", type=lambda text: tuple(map(int, text.split(","))))
    add("--seconds", type=float, default=0.1, help="for each form at each shape")
    args = parser.parse_args()
    print(report.machine(str(args.device)))
    for name, *times in chain([["ms at T,B,H", *FORMS, "accelerated-scan"]], rows(args)):
        print(name.ljust(28), *(time.rjust(16) for time in times), flush=True)


if __name__ == "__main__":
    main()
