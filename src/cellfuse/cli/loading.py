"""The arguments that commands share: a model to open, and text to read."""

import argparse
from typing import TYPE_CHECKING

from .. import lm

if TYPE_CHECKING:
    from ..lm.infer.language_model import LanguageModel


def add_model_arguments(parser: argparse.ArgumentParser, reads_text: bool = True) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    parser.add_argument(
        "--trust-code", action="store_true", help="import the model's cell, if it is a user's own"
    )
    if reads_text:
        parser.add_argument("--device", default="auto", help="auto (the default), cpu or cuda")
        parser.add_argument("--lowercase", action="store_true", help="lower-case the text for the model")
        parser.add_argument(
            "--precision", default="float32", choices=("float32", "bfloat16", "int8"), help="of matmuls"
        )
        parser.add_argument("--no-cache", action="store_true", help="leave out the model's neural cache")


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--column", metavar="NAME", help='of a CSV, TSV or JSON Lines table (default: text); "" reads lines')
    add("--encoding", metavar="NAME", help="of files without a byte-order mark (default: utf-8)")


def add_adapt_argument(parser: argparse.ArgumentParser) -> None:
    help = "dynamic evaluation: learn from the text as it is scored; the stored model does not change"
    parser.add_argument("--adapt", action="store_true", help=help)


def load_model(args: argparse.Namespace) -> "LanguageModel":
    return lm.load(
        args.model,
        args.device,
        precision=args.precision,
        lowercase=args.lowercase,
        cache=not args.no_cache,
        trust_code=args.trust_code,
    )
