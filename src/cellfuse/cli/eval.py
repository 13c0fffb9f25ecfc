"""`cellfuse eval`."""

import argparse
import sys

from .loading import add_adapt_argument, add_model_arguments, add_text_arguments, load_model
from .tables import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "files", metavar="FILE", nargs="+", default=[], help="or folders; - is standard input"
    )
    add_text_arguments(parser)
    parser.add_argument("--allow-unknown", action="store_true", help="go on although most tokens are unknown")
    parser.add_argument("--json", action="store_true", help="print one JSON object; its loss is in nats")
    add_adapt_argument(parser)


def run(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("adapt", "column", "encoding", "allow_unknown")}
    model = load_model(args)
    result = model.evaluate(args.files, **options)
    if args.json:
        print(to_json(result._asdict() | ({"adapted": True} if args.adapt else {})))
    else:
        label = " (adapted: dynamic evaluation)" if args.adapt else ""
        print(f"perplexity          {result.perplexity:.3f}{label}")
        if result.perplexity_without_cache != result.perplexity:
            print(f"without the cache   {result.perplexity_without_cache:.3f}")
        print(f"loss                {result.loss:.4f} nats per token")
        splitter = model.tokenizer.splitter
        form = " (of the transcript)" if splitter.spoken else " (in lower case)" * splitter.lowercase
        print(f"bits per character  {result.bits_per_character:.4f}{form}")
        print(f"tokens              {result.tokens:,}")
        print(f"unknown             {result.oov:,} ({result.oov / (result.tokens + 1):.2%})")
    if 3 * result.oov > result.tokens:
        print(
            "cellfuse: warning: over a third of the tokens are unknown, so the perplexity says little. "
            "If the model knows only lower case, pass --lowercase.",
            file=sys.stderr,
        )
