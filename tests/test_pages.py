"""The examples of the pages that have no test of their own, and the links between all pages."""

import json
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from toy_models import command
from toy_text import flags, sentences

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
BRIEFLY = flags(hidden_size=8, batch_size=4, num_steps=5, max_steps=2, precision="float32", device="cpu")
MY_CELLS = """
import cellfuse as cf

class MyCell(cf.GRUCell):
    def __init__(self, input_size, num_units, leak):
        super().__init__(input_size, num_units)
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "models"),
    [
        ("README.md", {"mine"}),
        ("docs/training.md", {"good", "mine"}),
        ("docs/text.md", {"stories", "reviews", "code"}),
    ],
)
def test_examples_run(tmp_path, monkeypatch, capsys, page, models):
    monkeypatch.chdir(tmp_path)
    for folder in ("ptb", "stories", "src"):
        Path(folder).mkdir()
    Path("reviews.csv").write_text("body\n" + sentences(12), encoding="cp1252")
    for name in (
        "my",
        "sentences",
        "poems",
        "more",
        "stories/a",
        "src/a",
        "ptb/train",
        "ptb/valid",
        "ptb/test",
    ):
        Path(f"{name}.txt").write_text(sentences(12), encoding="utf-8")
    Path("my_cells.py").write_text(MY_CELLS)
    for code in blocks(ROOT / page, "python"):
        exec(code, {"__name__": "page"})
    for line in re.findall(r"(?m)^cellfuse (.*)", "".join(blocks(ROOT / page, "sh"))):
        words = shlex.split(line, comments=True)
        command(capsys, *words, *(BRIEFLY if words[0] == "train" else []))
    assert models <= {path.parent.name for path in Path("runs").glob("*/model.safetensors")}


def test_the_tensorflow_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ROOT / "tests/tf1/checkpoints.zip")
    Path("no_graph").rename("save")
    for file in Path("gru").rename("old").glob("model.ckpt.*"):
        file.rename(str(file).replace("ckpt", "ckpt-78"))
    Path("simple-examples/data").mkdir(parents=True)
    Path("simple-examples/data/ptb.train.txt").write_text("a b c d e f g h i j\n")
    characters = json.loads(Path("vocab.json").read_text())
    Path("chars_vocab.pkl").write_bytes(pickle.dumps((tuple(characters), {}), protocol=2))

    page, names = ROOT / "docs/tensorflow.md", {}
    commands, conversion = blocks(page, "sh")
    subprocess.run([sys.executable, *shlex.split(conversion)[1:]], check=True)
    printed = [command(capsys, *shlex.split(line, comments=True)[1:]).out for line in commands.splitlines()]
    assert "GRUCell" in printed[0] and "11 words" in printed[1] and "11 characters" in printed[2]
    assert printed[3] and set(printed[3]) <= set(characters)
    exec("".join(blocks(page, "python")), names)
    for name, value in (("forward", 0.25), ("backward", 0.5)):
        assert {w.unique().item() for w in names[name].parameters() if w.dim() == 2} == {value}


def test_the_performance_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_module.py").write_text("from cellfuse import GRUCell as MyCell")
    lines = re.findall(r"(?m)^cellfuse (.*)", "".join(blocks(ROOT / "docs/performance.md", "sh")))
    words = shlex.split(re.sub(r"\d+,\d+,\d+", "7,3,8", lines[0]), comments=True)
    assert "my_module:MyCell at" in command(capsys, *words, *flags(seconds=0, peers="loop", device="cpu")).out


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("page", ["loops.md", "guides/spiking.md", "guides/ppo.md"])
def test_loops_run(page):
    code = "".join(blocks(ROOT / "docs" / page, "python"))
    assert "assert " in code
    exec(code, {"__name__": "page"})


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
