"""Time and peak memory of `cellfuse import-tf`, as a whole process, beside a plain copy of the files.

python benchmarks/import_tf.py FOLDER --data PTB --forget-bias 0
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds and megabytes."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main(folder: str, *flags: str) -> None:
    size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()) / 1e6
    with tempfile.TemporaryDirectory() as scratch:
        out = f"{scratch}/model"
        commands = {
            "import-tf": [sys.executable, "-m", "cellfuse", "import-tf", folder, "--out", out, *flags],
            "cp, sync": ["sh", "-c", 'cp -R "$0" "$1" && sync "$1"/*', folder, out],
        }
        for name, command in commands.items():
            runs = []
            for _ in range(5):
                runs.append(measure(command))
                shutil.rmtree(out)
            seconds, memory = zip(*runs, strict=True)
            print(
                f"{name:10} {size:.0f} MB in {statistics.median(seconds):.2f} s "
                f"({min(seconds):.2f} to {max(seconds):.2f}), peak {max(memory):.0f} MB"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
