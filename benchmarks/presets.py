"""Perplexity and the whole command's time for `cellfuse train`, on several seeds.

python benchmarks/presets.py ptb --preset fast
"""

import argparse
import subprocess
import sys
import tempfile
import time

from cellfuse.lm.storage import read_metrics


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, epilog="Other arguments go to `cellfuse train`."
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, passed_on = parser.parse_known_args()
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "cellfuse", "train", *passed_on, "--quiet"]
            began = time.perf_counter()
            subprocess.run([*command, f"--seed={seed}", f"--out={out}"], check=True)
            seconds = time.perf_counter() - began
            *_, epoch, last = read_metrics(out)
        print(
            f"seed {seed}  valid {epoch['valid']:.2f}  test {last['test']:.2f}  {seconds:.1f} s", flush=True
        )


if __name__ == "__main__":
    main()
