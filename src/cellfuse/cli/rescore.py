"""`cellfuse rescore`."""

import argparse
import dataclasses
import json
import sys

from .. import lm
from .loading import add_model_arguments, add_text_arguments, load_model
from .tables import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "total = first-pass score + weight * (logprob - unigram-discount * logprob without context "
        "- unk-penalty * unknown words) + word-bonus * words"
    )
    add_model_arguments(parser)
    add = parser.add_argument
    add("nbest", metavar="NBEST", help="a table of utterance, rank, first-pass log score and text")
    add_text_arguments(parser)
    add(
        "--tune",
        metavar="REF",
        help="tune the weights that are not given on these references (utterance, text)",
    )
    add("--ref", metavar="REF", help="report the error rate on these references")
    add("--weight", type=float, help="of the model's log-probability (default: 0.3)")
    add("--word-bonus", type=float, help="added for each word (default: 0)")
    add(
        "--unk-penalty",
        type=float,
        help="nats taken off the log-probability for each unknown word, beyond its spelling (default: 0)",
    )
    add(
        "--unigram-discount",
        type=float,
        help="share forgiven of what the words cost without context (default: 0)",
    )
    add("--allow-unknown", action="store_true", help="go on although most words are unknown")
    add("--all", action="store_true", help="print every hypothesis, best first, not only the winners")
    add("--json", action="store_true", help="print one JSON object: weights, error rates and winners")
    add("--jsonl", action="store_true", help="JSON Lines in place of TSV")


def run(args: argparse.Namespace) -> None:
    from ..lm.infer.rescoring import CharacterErrorRates, Ranked

    if [args.nbest, args.tune, args.ref].count("-") > 1:
        raise ValueError("Standard input can be read only once. Give - for one of NBEST, --tune and --ref.")
    hypotheses = lm.read_nbest(args.nbest, column=args.column, encoding=args.encoding)
    paths = {name: path for name in ("tune", "ref") if (path := getattr(args, name))}
    references = {name: lm.read_references(path, encoding=args.encoding) for name, path in paths.items()}
    names = (spec.name for spec in dataclasses.fields(lm.Weights))
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    weights = lm.Weights(**given)
    rescorer = lm.Rescorer(load_model(args), hypotheses, allow_unknown=args.allow_unknown)
    if args.tune:
        weights = rescorer.tune(references["tune"], **given)
    rates = {name: rescorer.error_rates(texts, weights) for name, texts in references.items()}
    units = {
        name: "character" if type(rate) is CharacterErrorRates else "word" for name, rate in rates.items()
    }

    if args.json:
        report = {name: rate._asdict() | {"unit": units[name]} for name, rate in rates.items()}
        print(
            json.dumps(
                {**dataclasses.asdict(weights), **report, "best": rescorer.best(weights)}, ensure_ascii=False
            )
        )
    else:
        Table(Ranked, args.jsonl).write(rescorer.ranked(weights, None if args.all else 1))

    notes = [
        " ".join(
            f"--{name.replace('_', '-')} {value:.15g}" for name, value in dataclasses.asdict(weights).items()
        )
    ]
    for name, rate in rates.items():
        notes.append(
            f"{units[name][0].upper()}ER on {paths[name]}{' (tuned on)' * (name == 'tune')}: "
            f"before {rate.before:.2%}, after {rate.after:.2%}, oracle {rate.oracle:.2%}; "
            f"{rate.utterances:,} utterances, {rate.words:,} {units[name]}s"
        )
        if missing := len(references[name]) - rate.utterances:
            notes.append(f"  left out for want of an n-best list: {missing:,} of its lines")
    listed = {hypothesis.utterance for hypothesis in hypotheses}
    if len(rates) == 2 and (both := references["tune"].keys() & references["ref"].keys() & listed):
        notes.append(f"  {len(both):,} of these were also tuned on, which flatters the result")
    print(*notes, sep="\n", file=sys.stderr)
