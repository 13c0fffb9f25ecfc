import importlib
import json
import os
import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from toy_models import command, line_log_prob, next_log_probs, saved, spelling, toy_model
from toy_text import sentences

import cellfuse as cf
from cellfuse import lm

ROOT = Path(__file__).parents[2]
LINES = [*sentences(3).splitlines(), "", "the", "rain " * 20, "the crow\n\nthe otter\n the"]


class Primed(cf.RNNCell):
    """Three parts of a state that does not start at zero."""

    def __init__(self, input_size, num_units):
        super().__init__()
        self.mix = torch.nn.Linear(input_size + num_units, num_units)
        self.first = torch.nn.Parameter(torch.randn(num_units))

    def zero_state(self, batch_size, dtype=None):
        first = self.first.expand(batch_size, -1)
        return first, first * 0, first.new_ones(batch_size, 1)

    def forward(self, x, state):
        h, total, count = state
        h = self.mix(torch.cat([x, h], -1)).tanh()
        return (total + h) / count, (h, total + h, count + 1)


MODELS = [
    {},
    {"tokens": "verbatim", "embedding_size": 0, "cell": "gru"},
    {"context": "sentence", "tie_embeddings": True},
    {"cell": f"{__name__}:Primed", "num_layers": 1},
    {"cell": "MogrifierLSTMCell", "num_layers": 1, "tie_embeddings": True, "recency": True},
]


def nll(path, model, lines):
    rows = [model.encode(line) for line in lines]
    x = np.full((len(rows), max(map(len, rows))), -7777)  # padding may hold anything
    for padded, row in zip(x, rows, strict=True):
        padded[: len(row)] = row
    return onnxruntime.InferenceSession(path).run(
        ["nll"], {"x": x, "x_lens": np.array([len(row) for row in rows])}
    )[0]


@pytest.mark.parametrize("fields", MODELS)
def test_whole_sentences(tmp_path, fields):
    model = toy_model(**fields)
    model.export(tmp_path / "lm.onnx")
    for lines in (LINES, [""]):
        assert -nll(tmp_path / "lm.onnx", model, lines) == pytest.approx(
            [line_log_prob(model, line) for line in lines], rel=1e-5
        )
    nothing = {"x": np.zeros((0, 3), np.int64), "x_lens": np.zeros(0, np.int64)}
    assert onnxruntime.InferenceSession(tmp_path / "lm.onnx").run(None, nothing)[0].shape == (0,)


@pytest.mark.parametrize("fields", MODELS)
def test_stepping_as_sherpa_onnx_does(tmp_path, fields):
    """It takes sizes from the metadata, starts from zeros, and passes values by position."""
    model = toy_model(**fields)
    model.export(tmp_path / "lm.onnx", stateful=True)
    session = onnxruntime.InferenceSession(tmp_path / "lm.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert [value.name for value in session.get_inputs()] == ["x", "h0", "c0"]
    assert json.loads(metadata["tokens"]) == model.tokenizer.tokens
    assert "score --no-cache" in metadata["comment"]
    ids = [int(metadata["sos_id"]), *model.encode("the crow\nthe otter")]
    zeros = np.zeros((int(metadata["num_layers"]), 1, int(metadata["hidden_size"])), np.float32)
    h, c, want = zeros, zeros, next_log_probs(model, ids).numpy()
    for token, row in zip(ids, want, strict=True):
        log_probs, h, c = session.run(None, {"x": np.array([[token]]), "h0": h, "c0": c})
        assert log_probs[0] == pytest.approx(row, rel=1e-5, abs=1e-5)
    at_once = {"x": np.array([ids] * 2), "h0": zeros.repeat(2, 1), "c0": zeros.repeat(2, 1)}
    for got, stepped in zip(session.run(None, at_once), (log_probs, h, c), strict=True):
        assert got == pytest.approx(stepped.repeat(2, -2), rel=1e-5, abs=1e-5)

    unmoved = session.run(None, {"x": np.zeros((1, 0), np.int64), "h0": h, "c0": c})
    hidden = "Primed" in model.config.cell or model.config.recency  # their output is no part of their state
    for got, before in zip(unmoved, (log_probs * np.nan if hidden else log_probs, h, c), strict=True):
        assert got == pytest.approx(before, abs=1e-6, nan_ok=True)
    no_rows = session.run(None, {"x": np.zeros((0, 2), np.int64), "h0": h[:, :0], "c0": c[:, :0]})
    assert [part.shape for part in no_rows] == [(0, len(model.tokenizer)), h[:, :0].shape, c[:, :0].shape]


def test_the_command_and_int8(tmp_path, capsys):
    model = toy_model(hidden_size=64, init_scale=0.3)
    export = ["export", saved(model, tmp_path), "--out"]
    assert "differs from the model by" in command(capsys, *export, tmp_path / "new" / "lm.onnx").out
    assert "--overwrite" in command(capsys, *export, tmp_path / "new" / "lm.onnx", status=1).err
    command(capsys, *export, tmp_path / "int8.onnx", "--int8")
    command(capsys, *export, tmp_path / "steps.onnx", "--int8", "--stateful")
    assert 3 * (tmp_path / "int8.onnx").stat().st_size < (tmp_path / "new" / "lm.onnx").stat().st_size
    assert -nll(tmp_path / "int8.onnx", model, LINES) == pytest.approx(
        [line_log_prob(model, line) for line in LINES], rel=0.01
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"lowercase": True, "split_punctuation": True},
        {"line_ends": False, "num_layers": 1},
        {"tokens": "char", "lowercase": True},
        {"tokens": "char", "keep_whitespace": True},
        {"tokens": "verbatim"},
        {"tokens": "bpe"},
        {"tokens": "bpe", "lowercase": True, "split_punctuation": True},
        {"tokens": "bpe", "keep_whitespace": True},
        None,  # subwords without bytes, in a folder of format 1
    ],
)
def test_the_file_alone_tokenizes_and_agrees_with_score(tmp_path, fields):
    model = lm.load(ROOT / "tests/lm/format_1/model") if fields is None else toy_model(**fields)
    model.export(tmp_path / "lm.onnx")
    code = next(
        b for b in (ROOT / "docs/export.md").read_text("utf-8").split("```python") if "def make_" in b
    )
    exec(code.partition("\nprint(")[0], names := {})
    encode = names["make_encoder"](onnxruntime.InferenceSession(tmp_path / "lm.onnx"))
    parts = ["the", "crow", " ", "  ", "\n"]
    if not model.tokenizer.verbatim:
        parts += [
            *"\t\r\xa0\ufeff\x1c\x85\u3000\0▁▅,.'İ春🙂",
            "The",
            "e\u0301",
            "3.14",
            "<unk>",
            "<UNK>",
            "<eos>",
        ]
    draw = random.Random(0)
    for text in ("".join(draw.choices(parts, k=draw.randrange(9))) for _ in range(300)):
        text = text.rstrip("\r\n")
        assert encode(text) == encode(text + "\n") == model.encode(text), text
        assert model.tokenizer.verbatim or encode(text + "\r\n") == encode(text), text
    scores = [model.score(line) - spelling(model, line) for line in LINES]
    assert -nll(tmp_path / "lm.onnx", model, LINES) == pytest.approx(scores, rel=1e-5)


def test_a_models_own_files_are_never_replaced(tmp_path, capsys):
    folder = saved(toy_model(), tmp_path)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    (tmp_path / "link").symlink_to(folder / "vocab.json")
    for out in (*(folder / name for name in [*before, "checkpoint.safetensors"]), tmp_path / "link"):
        assert (
            "model's own file" in command(capsys, "export", folder, "--out", out, "--overwrite", status=1).err
        )
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
    assert "spelling" in command(capsys, "export", folder, "--out", folder / "model.onnx").out


def test_a_tied_embedding_is_stored_once(tmp_path):
    model = toy_model(tie_embeddings=True)
    model.export(tmp_path / "lm.onnx")
    shapes = [sorted(tensor.dims) for tensor in onnx.load(tmp_path / "lm.onnx").graph.initializer]
    assert shapes.count(sorted(model.network.embedding.shape)) == 1


@pytest.mark.skipif(os.name == "nt", reason="needs pipes and links in the file system")
def test_a_pipe_or_a_link_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="is a pipe or a device"):
        toy_model().export(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("lm.onnx")
    toy_model().export(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "lm.onnx").stat().st_size


def test_onnx_runtime_is_told_not_to_report(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    importlib.reload(importlib.import_module("cellfuse.onnx"))
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
