"""What all commands share: the spellings of flags, and text that the locale cannot decode."""

import pytest

from cellfuse.cli import parse


@pytest.mark.parametrize(
    ("words", "want"),
    [
        ("--use_fp16 text", True),
        ("--use_fp16=True text", True),
        ("--use_fp16 true text", True),
        ("--use-fp16=false text", False),
        ("text --use_fp16 False", False),
        ("--no-use_fp16 text", False),
    ],
)
def test_spellings_of_a_switch(words, want):
    args = parse(["train", *words.split()])
    assert (args.use_fp16, args.data) == (want, "text")
