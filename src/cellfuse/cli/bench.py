"""`cellfuse bench`."""

import argparse
import json
import re

from .. import bench
from ..bench.case import CELLS, EXAMPLES, PEERS, PRECISIONS, Case, Shape

_SHAPES = [Shape(20, 20, 200), Shape(200, 8, 64), Shape(100, 1, 256)]


def _shape(text: str) -> Shape:
    if not (sizes := re.fullmatch(r"\(?\s*(\d+)\s*[,x]\s*(\d+)\s*[,x]\s*(\d+)\s*\)?", text)):
        raise argparse.ArgumentTypeError(f"expected steps, batch and units, as in 100,32,256; got {text!r}")
    return Shape(*map(int, sizes.groups()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "cells",
        metavar="CELL",
        nargs="*",
        default=["lstm"],
        help=f"{', '.join(CELLS | EXAMPLES)}, or your own as module:Class, "
        "built as Class(input_size, num_units)",
    )
    add("--cell-args", type=json.loads, default={}, metavar="JSON", help="further keywords of the cell")
    add(
        "--shape",
        type=_shape,
        action="append",
        metavar="T,B,H",
        help=f"steps, batch and units; may be repeated (default: {' '.join(map(str, _SHAPES))})",
    )
    add("--inference", action="store_true", help="forward only, frozen and unfrozen")
    add("--ragged", action="store_true", help="draw lengths uniformly from T/4 to T")
    add("--precision", choices=PRECISIONS, default="float32", help="of the operands of matrix products")
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--peers", default=",".join(PEERS), help="those to time, if installed (default: %(default)s)")
    add("--seconds", type=float, default=0.5, help="time given to each contender (default: %(default)s)")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    cases = [
        Case(cell, shape, args.inference, args.ragged, args.precision, args.device, args.cell_args)
        for cell in args.cells
        for shape in args.shape or _SHAPES
    ]
    from ..bench import report

    ceiling, records = None, []
    for case in cases:
        result = bench.compare(case, args.peers.replace(",", " ").split(), args.seconds)
        if ceiling is None:  # after the first case, whose first call thus pays for all that is compiled
            ceiling = bench.matmul_ceiling(args.precision, args.device, min(args.seconds, 0.3))
            if not args.json:
                print(f"{report.machine(args.device)}\nmatmul ceiling: {ceiling}")
        if args.json:
            records.append(report.as_record(result, ceiling))
        else:
            print("\n" + report.as_table(result, ceiling), flush=True)
    if args.json and ceiling:
        print(
            json.dumps(
                {"machine": report.machine(args.device), "ceiling": ceiling._asdict(), "cases": records}
            )
        )
