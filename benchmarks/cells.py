"""The speed targets for cells: each row over seven named shapes and three odd ones, beside its peers.

    python benchmarks/cells.py                   every row; several minutes on two cores
    python benchmarks/cells.py gru ragged        some rows
    python benchmarks/cells.py --device cuda     the targets for a GPU

A ratio is the other's median time over cellfuse's, so above 1 cellfuse is faster.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import NamedTuple

from cellfuse.bench import Case, Shape, compare, matmul_ceiling, report
from cellfuse.bench.case import PEERS, PRECISIONS

NAMED = [
    (20, 20, 200),
    (35, 20, 650),
    (100, 32, 256),
    (200, 8, 64),
    (100, 1, 256),
    (100, 64, 512),
    (1000, 4, 32),
]
LONG = (1024, 16, 768)  # the shape of FlashRNN's chart


class Target(NamedTuple):
    """A ratio, with the least that its geometric mean and its worst shape should be."""

    against: str  # a contender, or "fastest peer"
    mean: float | None = None
    worst: float | None = None
    ours: str = "cellfuse"

    def ratio(self, result):
        other = result.fastest() if self.against == "fastest peer" else result.measurements.get(self.against)
        if other and self.ours in result.measurements:
            return other.seconds / result.measurements[self.ours].seconds
        return None


class Row(NamedTuple):
    cell: str
    peers: tuple[str, ...]
    targets: list[Target]
    options: dict = {}  # noqa: RUF012
    suits: Callable[[Shape], bool] = lambda shape: True


CUSTOM = [Target("fastest peer", mean=2), Target("PyTorch loop", mean=4)]
FROZEN = [
    Target("ONNX Runtime", worst=1),
    Target("ONNX Runtime", ours="cellfuse unfrozen"),
    Target("fastest peer"),
]
ON_GPU = [Target("PyTorch loop", worst=15), Target("nn.LSTM", mean=1, worst=0.6)]
IN_GRAPHS = [
    Target("compiled step in a graph", worst=2, ours=ours) for ours in ("cellfuse", "cellfuse in a graph")
]
ROWS = {
    "cpu": {
        "lstm": Row("lstm", ("vendor", "jax"), [Target("fastest peer", mean=1.6, worst=1)]),
        "gru": Row("gru", PEERS, CUSTOM),
        **{
            cell: Row(cell, ("loop", "jax"), CUSTOM)
            for cell in ("tf-gru", "layer-norm-lstm", "slstm", "mogrifier")
        },
        "ragged": Row(
            "lstm", ("vendor", "jax"), [Target("nn.LSTM", mean=3), Target("fastest peer")], {"ragged": True}
        ),
        "bfloat16": Row(
            "lstm",
            ("vendor",),
            [Target("cellfuse float32", mean=1.5), Target("nn.LSTM")],
            {"precision": "bfloat16"},
            lambda shape: shape.units >= 200,
        ),
        "inference": Row("lstm", ("vendor", "jax", "onnx"), FROZEN, {"inference": True}),
        "gru-inference": Row("gru", ("vendor", "jax", "onnx"), FROZEN, {"inference": True}),
    },
    "cuda": {
        **{cell: Row(cell, ("vendor", "loop"), ON_GPU) for cell in ("layer-norm-lstm", "slstm", "mogrifier")},
        "lstm": Row("lstm", ("vendor",), [Target("nn.LSTM")]),
        "gru": Row("gru", ("vendor",), [Target("nn.GRU")]),
        "graph-gated": Row("layer-norm-lstm", ("graph",), IN_GRAPHS),
        **{f"graph-{cell}": Row(cell, ("graph",), IN_GRAPHS) for cell in ("spiking", "world-model")},
    },
}
DEFAULT_ROWS = {"cpu": list(ROWS["cpu"]), "cuda": ["layer-norm-lstm", "slstm"]}


def odd_shapes(seed):
    draw = random.Random(seed).randrange
    return [(draw(11, 150, 2), draw(3, 40, 2), draw(17, 400, 2)) for _ in range(3)]


def fill_cache(case, peers):
    compare(case, peers, seconds=0, memory=False)


def compile_in_parallel(jobs):
    """Triton takes seconds for each kernel, and keeps it on disk. A failure shows again when it is timed."""
    workers = min(len(jobs), os.cpu_count() or 1, 12)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        wait([pool.submit(fill_cache, *job) for job in jobs])


def line_of(result, ceiling):
    times = (
        f"{m.name} {m.seconds * 1e3:.3f}" + f" ({m.form})" * bool(m.form)
        for m in result.measurements.values()
    )
    share, peer = report.ceiling_share(result, result.ours, ceiling), result.fastest()
    notes = [f"{share:.0%} of the ceiling" if share else "NOT COMPILED", *result.absent.values()]
    ratio = f"{result.speedup(peer):6.2f}×" if peer else ""
    return f"  {result.case.shape!s:12} {ratio}  {', '.join(times)}; {'; '.join(notes)}"


def summary(name, target, results, complete):
    ratios = {result.case.shape: ratio for result in results if (ratio := target.ratio(result))}
    name += target.ours.removeprefix("cellfuse")
    if not ratios:
        return [name, target.against, "", "", "", "", "not timed"]
    mean, shape = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    goals = [f"{kind} {least}×" for kind, least in (("mean", target.mean), ("worst", target.worst)) if least]
    met = mean >= (target.mean or 0) and ratios[shape] >= (target.worst or 0)
    if not complete:
        verdict = "INCOMPLETE"
    elif goals:
        verdict = "met" if met else "MISSED"
    else:
        verdict = ""
    figures = [f"{mean:.2f}×", f"{ratios[shape]:.2f}×", str(shape)]
    return [name, target.against, *figures, ", ".join(goals), verdict]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("rows", nargs="*", help="\n".join(f"{device}: {' '.join(rows)}" for device, rows in ROWS.items()))
    add("--device", choices=ROWS, default="cpu")
    add("--precision", choices=PRECISIONS, default="float32")
    add("--shape", action="append", metavar="T,B,H", type=lambda text: tuple(map(int, text.split(","))))
    add("--seed", type=int, default=0, help="of the odd shapes")
    add("--seconds", type=float, help="for each contender at each shape (0.3, or 0.1 on a GPU)")
    add("--alone", action="store_true", help="time no peers, for tuning")
    args = parser.parse_args()
    on_gpu, rows = args.device == "cuda", ROWS[args.device]
    if unknown := set(args.rows) - set(rows):
        parser.error(f"there is no row {min(unknown)} on {args.device}; choose from {' '.join(rows)}")
    seconds = (0.1 if on_gpu else 0.3) if args.seconds is None else args.seconds
    shapes = [Shape(*sizes) for sizes in args.shape or [*NAMED, *odd_shapes(args.seed), *[LONG] * on_gpu]]
    common = {"device": args.device, "precision": args.precision}
    cases = {
        name: [
            Case(rows[name].cell, shape, **common | rows[name].options)
            for shape in filter(rows[name].suits, shapes)
        ]
        for name in args.rows or DEFAULT_ROWS[args.device]
    }
    if on_gpu:
        compile_in_parallel(
            [(case, {"graph"} & {*rows[name].peers}) for name in cases for case in cases[name]]
        )

    print(report.machine(args.device))
    ceilings, table = {}, [["", "against", "mean", "worst", "at T,B,H", "target", ""]]
    for name, row_cases in cases.items():
        row, results = rows[name], []
        precision = (common | row.options)["precision"]
        if precision not in ceilings:
            ceilings[precision] = matmul_ceiling(precision, args.device, seconds)
        print(f"\n{name}, {precision}: ratio to the fastest peer, then ms; ceiling {ceilings[precision]}")
        for case in row_cases:
            try:
                results.append(compare(case, () if args.alone else row.peers, seconds, memory=False))
                print(line_of(results[-1], ceilings[precision]), flush=True)
            except Exception:  # the other shapes are still worth their time
                print(f"  {case.shape} FAILED\n{traceback.format_exc(-4)}", flush=True)
        complete = len(results) == len(row_cases) and not any(result.absent for result in results)
        table += [summary(name, target, results, complete) for target in row.targets]
    print("\n" + report.aligned(table))
    raise SystemExit(any(line[-1] == "INCOMPLETE" for line in table))


if __name__ == "__main__":
    main()
