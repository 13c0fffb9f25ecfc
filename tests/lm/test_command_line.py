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


def test_a_prompt_is_utf8_whatever_the_locale(capsys):
    under_ascii = "café 春".encode().decode("ascii", "surrogateescape")
    for word in ("café 春", under_ascii):
        assert parse(["sample", "model", "--prompt", word]).prompt == "café 春"
    with pytest.raises(SystemExit):
        parse(["sample", "model", "--prompt", "caf\udce9"])
    assert "invalid utf8_text value" in capsys.readouterr().err
