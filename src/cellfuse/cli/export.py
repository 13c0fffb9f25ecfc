"""`cellfuse export`."""

import argparse
from pathlib import Path

from .. import lm
from .loading import add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, reads_text=False)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="FILE", help="the ONNX file to write")
    add(
        "--stateful",
        action="store_true",
        help="x, h0, c0 -> log_probs and next state (default: x, x_lens -> nll)",
    )
    add("--int8", action="store_true", help="quantise the weights")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add("--tolerance", type=float, help="of the check in ONNX Runtime: the largest relative difference")


def run(args: argparse.Namespace) -> None:
    names = ("stateful", "int8", "overwrite", "tolerance")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    difference = lm.load(args.model, "cpu", trust_code=args.trust_code).export(args.out, **options)
    print(
        f"Wrote {args.out} ({args.out.stat().st_size / 1e6:,.1f} MB). "
        f"In ONNX Runtime it differs from the model by {difference:.1e}."
    )
    print(
        "Its metadata holds the tokenizer. The graph has no neural cache, so it scores as `score --no-cache` "
        "does, except that it does not charge an unknown token for its spelling."
    )
