"""Draw the two charts in docs/.

    python benchmarks/charts.py speed
    python benchmarks/charts.py perplexity 'fast=runs/fast' 'small in TensorFlow=runs/small@8421'

`speed` reads the first table of the performance page. `perplexity` takes LABEL=FOLDER for each run. Its time
is the run's own clock or, after @, that of training at so many words a second.
"""

import argparse
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from cellfuse.lm.fitting.checkpoint import Checkpoint
from cellfuse.lm.storage import read_metrics

DOCS = Path(__file__).parents[1] / "docs"


def speed():
    page = (DOCS / "performance.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| ([^|]+) \| ([^|]+) \| ([\d.]+)× \| ([\d.]+)× \|", page.split("\n### ")[1])
    names = [f"{work}\nagainst {peer}".replace("`", "") for work, peer, *_ in rows]
    means, worst = ([float(row[i]) for row in rows] for i in (2, 3))
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="speed over the peer, on two AMD Zen 5 cores")
    axes.bar_label(axes.barh(names, means, label="mean over random shapes"), fmt="%.1f×", padding=3)
    axes.plot(worst, names, "k|", markersize=13, label="worst shape")
    axes.axvline(1, color="black", linestyle=":")
    axes.set_xlim(0, 1.1 * max(means))
    axes.invert_yaxis()
    axes.legend(frameon=False, fontsize="small", loc="lower right")
    return figure


def minutes_of(folder, epochs, words_per_s):
    if not words_per_s:
        return [line["elapsed_s"] / 60 for line in epochs]
    run = Checkpoint.read(Path(folder))
    epoch_words = run.progress.step * run.config.batch_size * run.config.num_steps / len(epochs)
    return [line["epoch"] * epoch_words / float(words_per_s) / 60 for line in epochs]


def perplexity(runs):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="minutes on two CPU cores", ylabel="validation perplexity", xscale="log")
    colours = {}
    for run in runs:
        label, folder, words_per_s = re.fullmatch(r"([^=]+)=(.+?)(?:@([\d.]+))?", run).groups()
        epochs = [line for line in read_metrics(folder) if "valid" in line]
        minutes, valid = minutes_of(folder, epochs, words_per_s), [line["valid"] for line in epochs]
        style = "--" if folder in colours else "-"
        colour = colours.setdefault(folder, f"C{len(colours)}")
        axes.plot(minutes, valid, style, color=colour, marker="o", markevery=[-1], label=label)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(frameon=False, fontsize="small", loc="outside upper center", ncols=3)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chart", choices=("speed", "perplexity"))
    parser.add_argument("runs", nargs="*", metavar="LABEL=FOLDER[@WORDS_PER_S]")
    args = parser.parse_args()
    matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure = speed() if args.chart == "speed" else perplexity(args.runs)
    figure.savefig(DOCS / f"{args.chart}.png", dpi=110)


if __name__ == "__main__":
    main()
