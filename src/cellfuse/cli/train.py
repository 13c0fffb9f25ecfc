"""`cellfuse train`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data")


def run(args: argparse.Namespace) -> None:
    raise RuntimeError("Training is not available yet.")
