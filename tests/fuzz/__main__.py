"""Fuzz for some minutes, and print each cell that fails. With no minutes, only the first seed runs."""

import argparse
import itertools
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import nullcontext

import torch

from .generator import generate
from .oracle import check, raises

parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="the first")
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--loops", choices=["kernels", "interpreted", "both"], default="both")
parser.add_argument("--device", type=torch.device, help="on which the cells and their data are made")
options = parser.parse_args()
cache = tempfile.TemporaryDirectory(prefix="cellfuse-")  # or these kernels would fill the user's own
os.environ["CELLFUSE_CACHE"] = cache.name

counts, end = {"kernels": Counter(), "interpreted": Counter()}, time.monotonic() + 60 * options.minutes
for seed in itertools.count(options.seed):
    loops = options.loops if options.loops != "both" else "interpreted" if seed % 3 else "kernels"
    case = generate(seed)
    if options.device and raises(case):
        continue
    try:
        with options.device or nullcontext():
            counts[loops] += check(case, loops == "interpreted")
    except Exception:
        counts[loops]["failed"] += 1
        print(f"Seed {seed} ({loops}) fails:\n\n{case}\n\n{traceback.format_exc()}", flush=True)
    if time.monotonic() >= end:
        break

print(f"Seeds {options.seed} to {seed}")
for loops, found in counts.items():
    calls = f"{found['compiled']} of their {found['calls']} calls were compiled"
    print(f"{loops}: {found['failed']} steps failed, {found['steps']} passed; {calls}")
sys.exit(any(found["failed"] for found in counts.values()))
