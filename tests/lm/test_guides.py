"""The guides' and manuals' examples, run as written on made-up files, with training cut to a few steps."""

import gzip
import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
from toy_models import command, saved, toy_model
from toy_text import flags, sentences

DOCS = Path(__file__).parents[2] / "docs"
BRIEFLY = flags(hidden_size=8, embedding_size=8, batch_size=4, num_steps=5, max_steps=2, precision="float32")
TEXT = sentences(120)
NBEST = "".join(f"{name}-0\t1\t-1\tTHE CROW\n{name}-0\t2\t-1.2\tTHE CROW SEES\n" for name in (116, 1585))
REFERENCES = "116-0\tTHE CROW SEES\n1585-0\tTHE CROW SEES\n"
FILES = {
    **{
        f"data/wikitext-2/wiki.{split}.tokens.gz": TEXT.replace("\n", " . ")
        for split in ("train", "valid", "test")
    },
    "data/eval/dev_other.nbest.tsv": NBEST,
    "data/eval/dev_other.ref.tsv": REFERENCES,
    "data/eval/regular_plural_subject_verb_agreement_1.jsonl": json.dumps(
        {"sentence_good": "A", "sentence_bad": "a"}
    ),
    "data/novels/one.txt": TEXT.replace("\n", ".\n"),
    "data/text/zh_tang_poems.txt": "春风吹绿水，\n" * 200,
    "nbest.tsv": NBEST.lower(),
    **dict.fromkeys(["dev.ref", "test.ref"], REFERENCES),
    **dict.fromkeys(["test.txt", "sentences.txt"], TEXT),
}


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("guides/rescoring.md", "WER on test.ref: before 33.33%, after 0.00%"),
        ("guides/surprisal.md", "right 0 wrong 0 tied 1"),
        ("guides/generating.md", "She opened the win"),
        ("using-models.md", "surprisal_bits"),
        ("export.md", "Wrote steps.onnx"),
    ],
)
def test_examples_run(tmp_path, monkeypatch, capsys, page, expected):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    saved(toy_model(), Path("runs")).rename("runs/small")
    names, printed = {}, []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL):
        if language == "python" and ("pyctcdecode" not in code or find_spec("pyctcdecode")):
            exec(code, names)
            printed += capsys.readouterr()
        for line in (
            re.findall(r"(?m)^cellfuse ([^>\n]*)", code.replace("\\\n", "")) if language == "sh" else []
        ):
            printed += command(capsys, *shlex.split(line), *(BRIEFLY if line.startswith("train") else []))
    assert expected in "".join(printed)
