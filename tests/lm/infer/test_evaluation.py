import gzip
import json
import math
import unicodedata

import numpy as np
import pytest
from toy_models import DEVICES, command, saved, spelling, stream_log_probs, toy_model
from toy_text import sentences

from cellfuse import lm
from cellfuse.lm.infer.evaluation import stream_loss

TEXT = sentences(9, seed=3) + "\nthe zebra sees <unk>\n"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("context", ["stream", "sentence"])
@pytest.mark.parametrize("tokens", ["word", "char", "bpe"])
def test_a_file_is_one_stream_with_no_tail_dropped(tmp_path, monkeypatch, tokens, context, device):
    model = toy_model(tokens, device, context=context)
    monkeypatch.setattr(model.runner, "window", 7)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    want = -stream_log_probs(model, model.encode(TEXT))
    got = model.evaluate(tmp_path / "text")
    assert got.tokens == len(want)
    assert got.loss == pytest.approx(want.mean().item(), rel=1e-5)
    assert got.perplexity == pytest.approx(math.exp(got.loss))
    ids = np.array(model.encode(TEXT), np.int32)
    assert stream_loss(model.network, ids, eos_id=model.tokenizer.eos_id) == pytest.approx(
        (want.sum().item(), len(want)), rel=1e-5
    )


def test_bits_per_character_and_unknown_words(tmp_path):
    (tmp_path / "text").write_text("the zebra sees <unk>\n")
    words, characters = toy_model().evaluate(tmp_path / "text"), toy_model("char").evaluate(tmp_path / "text")
    assert (words.tokens, words.oov, words.characters) == (4, 1, len(" zebra sees <unk>\n"))
    assert words.bits_per_character == pytest.approx(
        (4 * words.loss - spelling(toy_model(), "zebra")) / math.log(2) / 18
    )
    nats = characters.loss + characters.oov * math.log(0x110000) / characters.tokens
    assert characters.oov and characters.bits_per_character == pytest.approx(nats / math.log(2))
    (tmp_path / "text").write_text(" the  zebra \n \n" + "rain " * 20_000)
    assert toy_model().evaluate(tmp_path / "text").characters == len(" zebra\n\n") + 100_000


@pytest.mark.parametrize("tokens", ["word", "char"])
def test_how_the_file_was_saved_changes_nothing(tmp_path, capsys, tokens):
    folder = saved(toy_model(tokens), tmp_path)
    (tmp_path / "clean").write_bytes(TEXT.encode())
    typed = unicodedata.normalize("NFD", TEXT).rstrip("\n").replace("\n", "\r\n").replace(" ", "\t")
    (tmp_path / "typed.gz").write_bytes(gzip.compress(typed.encode("utf-8-sig")))
    clean, other = (
        json.loads(command(capsys, "eval", folder, tmp_path / name, "--json").out)
        for name in ("clean", "typed.gz")
    )
    assert clean == other
    assert f"{clean['perplexity']:.3f}" in command(capsys, "eval", folder, tmp_path / "clean").out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no text to predict"),
        (b" \n\n", "no text to predict"),
        (b"the\ncaf\xe9\n", "line 2"),
        (None, "No such file"),
    ],
)
def test_bad_files_are_named(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    error = command(capsys, "eval", saved(toy_model(), tmp_path), tmp_path / "bad.txt", status=1).err
    assert "bad.txt" in error and message in error


def test_several_files_and_tables_are_one_stream(tmp_path):
    first, *others = TEXT.splitlines()
    (tmp_path / "whole").write_text(TEXT, "utf-8")
    (parts := tmp_path / "parts").mkdir()
    (parts / "1.txt").write_text(first, "utf-16")
    (parts / "2.jsonl").write_text("".join(json.dumps({"body": line}) + "\n" for line in others))
    assert toy_model().evaluate(parts, column="body") == toy_model().evaluate(tmp_path / "whole")


def test_upper_case_text_gets_a_hint_that_works(tmp_path, capsys):
    folder = saved(toy_model(), tmp_path)
    (tmp_path / "upper").write_text(sentences(3).upper(), encoding="utf-8")
    assert "--lowercase" in command(capsys, "eval", folder, tmp_path / "upper", status=1).err
    assert "over a third" in command(capsys, "eval", folder, tmp_path / "upper", "--allow-unknown").err
    assert (
        json.loads(command(capsys, "eval", folder, tmp_path / "upper", "--lowercase", "--json").out)["oov"]
        == 0
    )


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_verbatim_model_reads_files_and_tables_alike(tmp_path, end):
    tokens = sorted(set("rain snow" + end))
    config = lm.Config(tokens="verbatim", hidden_size=4, vocab_size=len(tokens))
    model = lm.LanguageModel(lm.Network(config).initialize(), lm.Tokenizer(config, tokens))
    files = {
        "whole": f"rain{end}snow{end}",
        "a": "rain",
        "b": "snow\r\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    want = model.evaluate(tmp_path / "whole")
    assert model.evaluate([tmp_path / "a", tmp_path / "b"]) == want
    assert list(lm.read_lines(tmp_path / "b", verbatim=True)) == ["snow\r"]
    assert [row.text for row in model.line_scores([f"rain{end}"])] == ["rain"]
    # However a table ends its rows, that is no part of a cell.
    (tmp_path / "c.csv").write_bytes(f"text{end}rain{end}snow{end}".encode())
    (tmp_path / "cells").write_bytes(b"rain\nsnow\n")
    assert list(lm.read_lines(tmp_path / "c.csv", verbatim=True)) == ["rain", "snow"]
    assert model.evaluate(tmp_path / "c.csv") == model.evaluate(tmp_path / "cells")
