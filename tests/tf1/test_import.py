"""`cellfuse import-tf` and `cellfuse inspect`, against the losses that TensorFlow computed."""

import json
import subprocess
import sys

import numpy as np
import pytest

from cellfuse import lm
from cellfuse.cli import main
from cellfuse.lm import kenlm
from cellfuse.lm.convert import import_tf
from cellfuse.tf1 import summarize
from cellfuse.tf1.partitions import evident_strategy


@pytest.fixture
def imported(tmp_path):
    def run(checkpoint, *flags):
        assert main(["import-tf", checkpoint, "--out", tmp_path / "model", *flags]) == 0
        return lm.load(tmp_path / "model", device="cpu")

    return run


def loss_on(model, text, tmp_path):
    (tmp_path / "text.txt").write_bytes(text.encode())
    return model.evaluate(tmp_path / "text.txt").loss


FLAGS = {"no_graph": ["--forget-bias", 1], "tied": ["--forget-bias", 1], "renamed": [], "tied_mod": []}
FLAGS |= {"shared": [], "shared_gru": [], "shared_bare": ["--num-layers", 2]}
PLAIN = ["one_hot", "square", "projected", "block", "layer_norm", "partitioned", "partitioned_v1", "dropout"]


@pytest.mark.parametrize("name", [*FLAGS, *PLAIN, "cudnn_lstm", "cudnn_gru", "gru", "gru_block", "relu"])
def test_loss_is_tensorflows(saved, expected, imported, tmp_path, name):
    model = imported(saved / name, "--vocab", saved / "vocab.json", *FLAGS.get(name, []))
    text = (saved / "text.txt").read_text()[: expected[name]["predictions"] + 1]
    assert loss_on(model, text, tmp_path) == pytest.approx(expected[name]["loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["basic", "block", "legacy_names", "adam", "sharded", "v1"])
def test_the_tutorials_perplexity(shared, imported, name):
    folder = shared / "reference" / "ptb"
    tokens = ["--vocab", folder / "vocab.txt"] if name == "basic" else ["--data", folder]
    model = imported(folder / "checkpoints" / name, *tokens, "--forget-bias", 0)
    runs = json.loads((folder / "index.json").read_text())["runs"]
    want = runs["block_float32" if name == "block" else "basic_float32"]["test_perplexity"]
    assert model.evaluate(folder / "ptb.test.txt").perplexity == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("name", ["model0", "model1", "model2"])
def test_the_graph_gives_the_forget_bias(shared, imported, name):
    folder = shared / "reference" / "meta"
    want = json.loads((folder / "index.json").read_text())[name]["loss"]
    model = imported(folder / name, "--vocab", folder / "vocab.txt")
    assert model.evaluate(folder / "text.txt").loss == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "line_end", "want"),
    [("charrnn-shakespeare-v1", "\n", 1.2856), ("charrnn-lstmcell-kernel", "\r\n", 2.0217)],
)
def test_public_char_rnns(shared, imported, tmp_path, name, line_end, want):
    folder = shared / "data" / "tf1" / name
    model = imported(folder, "--vocab", folder / "vocab.json", "--forget-bias", 1)
    text = (shared / "data" / "text" / "tinyshakespeare.txt").read_text()[:2001].replace("\n", line_end)
    assert loss_on(model, text, tmp_path) == pytest.approx(want, abs=5e-5)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("no_graph", [], "tutorial uses 0, and char-rnn 1"),
        ("one_hot", ["--forget-bias", 0], "model.ckpt.meta has 1"),
        ("gru", ["--num-layers", 3], "the model has 2"),
        ("shared_bare", [], "Pass --num-layers, even if it is 1"),
        ("residual", [], "cell_0/add (Add)"),
        ("residual_dropout", [], "cell_0/add"),
        ("scaled", [], "also computes lm/mul (Mul)"),
        ("squashed", [], "also computes lm/Tanh"),
        ("rectified", [], "also computes Relu"),
        ("partitioned", ["--partition-strategy", "div"], "Drop --partition-strategy"),
        ("softsign", [], "(Softsign)"),
        ("types_v2", [], "one stack of cells"),
        (
            "gru_block",
            ["--ignore", "lm/softmax_w"],
            "Cannot tell them in: lm/embedding [11, 4], lm/softmax_b [11]",
        ),
        ("gru", ["--vocab", "chars_vocab.pkl"], "is a pickle"),
        ("gru", ["--vocab", "short.json"], "predicts 11 tokens, but short.json gives 2"),
    ],
)
def test_refusals_write_nothing(saved, tmp_path, monkeypatch, capsys, name, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.json").write_text(json.dumps(["\n", "a"]))
    assert main(["import-tf", saved / name, "--vocab", saved / "vocab.json", "--out", "model", *flags]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("name", "known", "asked"),
    [
        ("partitioned", ["--forget-bias", 1], ["--partition-strategy", "mod"]),
        ("partitioned_v1", ["--forget-bias", 0], ["--partition-strategy", "div"]),
        ("tied_mod", ["--num-layers", 1], ["--partition-strategy", "mod"]),
        ("square", ["--forget-bias", 0.25, "--num-layers", 1], ["--output-layout", "HV"]),
        ("shared", ["--forget-bias", 1], ["--num-layers", 3]),
        ("relu", [], ["--activation", "relu"]),
        ("renamed", ["--forget-bias", 1], ["--cell", "LSTMCell"]),
    ],
)
def test_what_only_the_graph_knew_is_asked_for(
    saved, copy_of, expected, imported, tmp_path, capsys, name, known, asked
):
    (folder := copy_of(name)).joinpath("model.ckpt.meta").unlink()
    flags = ["--vocab", saved / "vocab.json", *known]
    assert main(["import-tf", folder, "--out", tmp_path / "other", *flags]) == 1
    assert asked[0] in capsys.readouterr().err
    text = (saved / "text.txt").read_text()[: expected[name]["predictions"] + 1]
    loss = loss_on(imported(folder, *flags, *asked), text, tmp_path)
    assert loss == pytest.approx(expected[name]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "content"),
    [("model.h5", b"\x89HDF\r\n"), ("model.ckpt", b"\x89HDF\r\n"), ("model.keras", b"PK\3\4")],
)
def test_keras_files_are_refused_as_keras(saved, tmp_path, name, content):
    (tmp_path / name).write_bytes(content * 20)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(ValueError, match="holds a Keras model"):
            lm.import_checkpoint(path, tmp_path / "out", vocab=saved / "vocab.json")


@pytest.mark.parametrize("count", [2, 3, 7])
def test_trained_weights_show_their_row_order(count):
    draw = np.random.default_rng(0).normal
    meanings = draw(size=(500, 4))
    embedding, output = (meanings @ draw(size=(4, width)) + draw(size=(500, width)) for width in (12, 20))
    stored = np.concatenate([embedding[first::count] for first in range(count)])
    assert evident_strategy(embedding, output, count) == "div"
    assert evident_strategy(stored, output, count) == "mod"
    assert evident_strategy(draw(size=(500, 12)), draw(size=(500, 20)), count) is None


@pytest.mark.parametrize("name", ["gru", "one_hot"])
def test_words_without_a_line_end_are_one_stream(saved, expected, imported, tmp_path, name):
    """As word-rnn reads them. Its vocabulary has no <eos>."""
    words = {c: f"w{i}" for i, c in enumerate(json.loads((saved / "vocab.json").read_text()))}
    (tmp_path / "words.txt").write_text("\n".join(words.values()))
    model = imported(saved / name, "--vocab", tmp_path / "words.txt")
    text = [words[c] for c in (saved / "text.txt").read_text()]
    lines = [" ".join(text[:7]), "", " ".join(text[7:]), ""]
    assert loss_on(model, "\n".join(lines), tmp_path) == pytest.approx(expected[name]["loss"], rel=1e-5)
    want = model.score(text[0]) - expected[name]["loss"] * (len(text) - 1)
    assert model.score(" ".join(text)) == pytest.approx(want, rel=1e-5)
    assert sum(model.score(lines, context=True)) == pytest.approx(want, rel=1e-5)
    assert sum(row.logprob for row in model.token_scores(" ".join(text))) == pytest.approx(want, rel=1e-5)
    assert kenlm.Model(tmp_path / "model").score(" ".join(text)) * np.log(10) == pytest.approx(want, rel=1e-5)
    assert model.score(lines, adapt=True)[1::2] == [0, 0]
    assert set(model.sample(length=200).split(" ")) <= set(words.values())
    with pytest.raises(ValueError, match="imported without a line end"):
        lm.train(tmp_path / "text.txt", tmp_path / "tuned", init_from=tmp_path / "model")


def test_a_line_end_under_another_name(saved, expected, imported, tmp_path, capsys):
    words = [f"w{i}" for i in range(10)]
    (tmp_path / "marked.json").write_text(json.dumps(["</s>", *words]))
    assert (
        main(["import-tf", saved / "gru", "--vocab", tmp_path / "marked.json", "--out", tmp_path / "x"]) == 1
    )
    assert "rename it to <eos>" in capsys.readouterr().err
    (tmp_path / "words.json").write_text(json.dumps(["\n", *words]))
    assert imported(saved / "gru", "--vocab", tmp_path / "words.json").encode("w0\nw1") == [1, 0, 2]


def test_a_diverged_model_is_refused(saved, tmp_path, monkeypatch):
    variables = list(import_tf.read_variables(saved / "gru" / "model.ckpt"))
    variables[0].value[0, 0] = np.nan
    monkeypatch.setattr(import_tf, "read_variables", lambda _: variables)
    with pytest.raises(ValueError, match="lm/embedding holds NaN"):
        lm.import_checkpoint(saved / "gru", tmp_path, vocab=saved / "vocab.json")


def test_a_model_is_replaced_only_on_request(saved, imported, tmp_path, capsys):
    vocab = ["--vocab", saved / "vocab.json"]
    imported(saved / "gru", *vocab)
    assert main(["import-tf", saved / "relu", "--out", tmp_path / "model", *vocab]) == 1
    assert main(["inspect", tmp_path / "model"]) == 0
    assert ["cell", "GRUCell"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert imported(saved / "relu", *vocab, "--overwrite").network.config.cell == "BasicRNNCell"


def test_importing_needs_no_torch(saved, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from cellfuse.cli import main; sys.exit(main())"
    flags = ["import-tf", saved / "gru", "--vocab", saved / "vocab.json", "--out", tmp_path]
    assert subprocess.run([sys.executable, "-c", code, *flags]).returncode == 0


def test_inspect_lists_variables_cells_and_slots(saved, capsys):
    assert main(["inspect", saved / "one_hot"]) == 0
    _, variables, cells, slots = capsys.readouterr().out.split("\n\n")
    assert "cell_0/basic_lstm_cell/kernel  float32  [16, 20]" in variables and "Adam" not in variables
    assert "BasicLSTMCell(11, 5, forget_bias=1.0)" in cells and "BasicLSTMCell(5, 5," in cells
    assert slots.startswith("Optimiser slots, ignored: 14") and "beta1_power" in slots
    assert summarize(saved / "residual_dropout").count("ResidualWrapper(GRUCell(4, 4))") == 2
    assert "forget_bias is unknown" in summarize(saved / "no_graph")


def test_inspect_shows_results(saved, imported, tmp_path, capsys):
    imported(saved / "gru", "--vocab", saved / "vocab.json")
    (tmp_path / "model" / "metrics.jsonl").write_text('{"epoch": 1, "valid": 130.25}\n{"test": 115.5}\n')
    assert main(["inspect", tmp_path / "model"]) == 0
    assert capsys.readouterr().out.endswith("epoch 1  valid 130.25\n  test 115.5\n")
