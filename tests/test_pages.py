"""The examples of the README and the training page, and the links between all pages."""

import re
import shlex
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
    ("page", "models"), [("README.md", {"mine"}), ("docs/training.md", {"good", "mine"})]
)
def test_examples_run(tmp_path, monkeypatch, capsys, page, models):
    monkeypatch.chdir(tmp_path)
    Path("ptb").mkdir()
    for name in ("my", "sentences", "poems", "more", "ptb/train", "ptb/valid", "ptb/test"):
        Path(f"{name}.txt").write_text(sentences(12), encoding="utf-8")
    Path("my_cells.py").write_text(MY_CELLS)
    for code in blocks(ROOT / page, "python"):
        exec(code, {"__name__": "page"})
    for line in re.findall(r"(?m)^cellfuse (.*)", "".join(blocks(ROOT / page, "sh"))):
        words = shlex.split(line, comments=True)
        command(capsys, *words, *(BRIEFLY if words[0] == "train" else []))
    assert models <= {path.parent.name for path in Path("runs").glob("*/model.safetensors")}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
