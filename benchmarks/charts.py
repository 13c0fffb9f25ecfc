"""Draw docs/speed.png from the first table of the performance page.

python benchmarks/charts.py
"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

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


def main():
    matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    speed().savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
