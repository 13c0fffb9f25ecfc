"""`cellfuse eval`."""

import argparse
import json
import sys

from .loading import add_adapt_argument, add_model_arguments, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("file", metavar="FILE", help="text, plain or .gz; - is standard input")
    parser.add_argument("--json", action="store_true", help="print one JSON object; its loss is in nats")
    add_adapt_argument(parser)


def run(args: argparse.Namespace) -> None:
    result = load_model(args).evaluate(args.file, adapt=args.adapt)
    if args.json:
        print(json.dumps(result._asdict() | ({"adapted": True} if args.adapt else {})))
    else:
        label = " (adapted: dynamic evaluation)" if args.adapt else ""
        print(f"perplexity          {result.perplexity:.3f}{label}")
        print(f"loss                {result.loss:.4f} nats per token")
        print(f"bits per character  {result.bits_per_character:.4f}")
        print(f"tokens              {result.tokens:,}")
        print(f"unknown             {result.oov:,} ({result.oov / (result.tokens + 1):.2%})")
    if 3 * result.oov > result.tokens:
        print(
            "cellfuse: warning: over a third of the tokens are unknown, so the perplexity says little. "
            "If the model knows only lower case, pass --lowercase.",
            file=sys.stderr,
        )
