"""`cellfuse score`."""

import argparse
import os
import select
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from .loading import add_adapt_argument, add_model_arguments, add_text_arguments, load_model
from .tables import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The column logprob is in nats. Each line starts from a zero state fed <eos>."
    add_model_arguments(parser)
    parser.add_argument(
        "files", metavar="FILE", nargs="*", default=[], help="or folders (default: standard input)"
    )
    add_text_arguments(parser)
    parser.add_argument("--per-token", action="store_true", help="a row for each word or character")
    parser.add_argument("--subwords", action="store_true", help="a row for each subword of a BPE model")
    parser.add_argument("--no-eos", action="store_true", help="leave out each line's closing <eos>")
    parser.add_argument("--context", action="store_true", help="carry the state from line to line")
    parser.add_argument("--jsonl", "--json", action="store_true", help="JSON Lines in place of TSV")
    add_adapt_argument(parser)


def run(args: argparse.Namespace) -> None:
    from ..lm.data.reading import Reader, Row
    from ..lm.data.sources import find_files
    from ..lm.data.streams import name_of
    from ..lm.infer.scoring import LineScore, Scorer, TokenScore

    model, per_token = load_model(args), args.per_token or args.subwords
    options = {"eos": not args.no_eos, "context": args.context, "adapt": args.adapt}
    scorer = Scorer(model.runner, model.tokenizer, **options)
    files, reader = find_files(args.files or "-"), Reader(args.column, args.encoding)
    columns = () if args.jsonl else _other_columns(reader, files)
    table = Table(TokenScore if per_token else LineScore, args.jsonl, ["adapted"] * args.adapt, columns)
    for file in files:
        scorer.source, scorer.line = name_of(file), 1
        rows = reader.for_file(file, files).rows(file, *model.tokenizer.reading)
        origin = {"file": name_of(file)} if len(files) > 1 else {}
        waiting: deque[Row] = deque()
        for batch in scorer.batches(_texts(rows, waiting), _input_is_waiting if file == "-" else None):
            first, (texts, others) = scorer.line, zip(*(waiting.popleft() for _ in batch), strict=True)
            scores = (
                scorer.token_scores(batch, args.subwords) if per_token else scorer.line_scores(batch, texts)
            )
            table.write(scores, others, first, origin)
    table.write([])


def _other_columns(reader: Any, files: list[Any]) -> Iterator[str]:
    """Of the files that can be read twice. A fault is reported later, after the rows before it."""
    for file in files:
        if file != "-" and os.path.isfile(file):
            with suppress(ValueError):
                yield from reader.for_file(file, files).other_columns(file)


def _texts(rows: Iterable[Any], waiting: deque[Any]) -> Iterator[str]:
    """Each row's text, less a cell's own last line end. The row itself joins `waiting`."""
    for row in rows:
        waiting.append(row)
        yield row.text.removesuffix("\n")


def _input_is_waiting() -> bool:
    """So that a person or a program that sends one line gets its answer, while a pipe gets full batches."""
    try:
        return bool(select.select([sys.stdin], [], [], 0)[0])
    except OSError:  # Windows can poll only sockets
        return sys.stdin.seekable()
