"""Peak memory of `cellfuse score` as its input grows, and the time that `cellfuse --help` takes.

    python benchmarks/score_memory.py ptb.train.txt

The text is repeated to each size. The model is tiny, so that it hides nothing and 100 MB take little time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

COMMAND = [sys.executable, "-m", "cellfuse"]
TINY = ["--hidden-size=8", "--num-layers=1", "--vocab-size=50", "--max-steps=1", "--device=cpu", "--quiet"]


def measure(*words):
    """Seconds and peak megabytes of one command."""
    start = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 10, 100])
    args = parser.parse_args()
    print(f"--help: {statistics.median(measure('--help')[0] for _ in range(9)):.3f} s")
    sample = args.text.read_text(encoding="utf-8")[: 10**6].rpartition("\n")[0] + "\n"
    with tempfile.TemporaryDirectory() as folder:
        model, file = Path(folder) / "model", Path(folder) / "text.txt"

        def report(name, pieces, *options):
            with file.open("w", encoding="utf-8") as text:
                text.writelines(pieces)
            seconds, peak = measure("score", model, file, "--device=cpu", *options)
            print(f"| {name} | {peak:.0f} | {seconds:.1f} |", flush=True)

        file.write_text(sample, encoding="utf-8")
        measure("train", file, "--out", model, *TINY)
        measure("score", model, file, "--device=cpu")  # compiles the cell
        print("| Input | peak MB | seconds |\n|---|---|---|")
        report("one short line", ["a"])
        for size in args.megabytes:
            report(f"{size} MB", [sample] * (size * 10**6 // len(sample.encode()) or 1))
        words = [word + " " for word in sample.split()]
        report("a line of a million tokens", islice(cycle(words), 10**6))
        report("the same, `--per-token`", islice(cycle(words), 10**6), "--per-token")


if __name__ == "__main__":
    main()
