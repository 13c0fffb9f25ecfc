"""`cellfuse import-tf`."""

import argparse

from .. import lm
from ..tf1.checkpoint import find_prefix
from ..tf1.graph.reading import find_graph
from ..tf1.names import CLASSES
from ..tf1.without_graph import CHOICES

_OPTIONS = (
    *("vocab", "data", "encoding", "overwrite"),
    *("forget_bias", "cell", "num_layers", "partition_strategy", "output_layout", "ignore"),
    *("activation", "cell_clip", "proj_clip"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help="a checkpoint's folder, prefix or any of its files")
    add("--out", metavar="DIR", required=True, help="the model folder to write")
    add("--overwrite", action="store_true", help="replace a model that is already in --out")
    add("--encoding", metavar="NAME", help="of --vocab or --data, without a byte-order mark (default: utf-8)")

    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--vocab", metavar="FILE", help="the tokens in id order: a JSON list, or one per line")
    add("--data", metavar="DIR", help="the PTB tutorial's corpus, to count the vocabulary in")

    add = parser.add_argument_group("for a checkpoint without its .meta graph").add_argument
    add("--forget-bias", metavar="X", type=float, help="of an LSTM: the PTB tutorial uses 0, char-rnn 1")
    add(
        "--cell",
        metavar="CLASS",
        choices=sorted(set(CLASSES.values())),
        help="the class of cells that were given a name of their own: %(choices)s",
    )
    add("--num-layers", metavar="N", type=int, help="of a MultiRNNCell([cell] * N)")
    add("--partition-strategy", choices=CHOICES["partition_strategy"], help="of a partitioned embedding")
    add("--output-layout", choices=CHOICES["output_layout"], help="of square output weights: H is hidden")
    add("--activation", choices=CHOICES["activation"], help="of the cells")
    add("--cell-clip", metavar="X", type=float, help="of an LSTM's state; 0 is none")
    add("--proj-clip", metavar="X", type=float, help="of an LSTM's projection; 0 is none")
    add("--ignore", metavar="NAME", nargs="+", default=[], help="variables or scopes outside the model")


def run(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in _OPTIONS}
    config = lm.import_checkpoint(args.checkpoint, args.out, **options)
    bias = f", forget bias {config.forget_bias:g}" if "LSTM" in config.cell else ""
    print(
        f"Saved {args.out}: {config.num_layers} × {config.cell}({config.hidden_size}){bias}, "
        f"{config.vocab_size:,} {'words' if config.tokens == 'word' else 'characters'}"
    )
    if not config.line_ends:
        print("The model never saw a line end, so it reads one as a space. An added <eos> starts a text.")
    if not find_graph(find_prefix(args.checkpoint)):
        clipping = "the given" if args.cell_clip or args.proj_clip else "no"
        print(
            f"There is no graph, so the cells are taken to use {args.activation or 'tanh'}, with {clipping} "
            "clipping and no other arithmetic."
        )
