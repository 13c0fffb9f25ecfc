"""Prose read as transcripts."""

import pytest
from toy_text import FAST, sentences

from cellfuse import lm
from cellfuse.lm.data.splitting import Splitter

PROSE = """CHAPTER I

“Don’t go!” said Mr. J. Brown, who was well-known in
St. Ives—and then he left. ‘So did I.’ It cost 3 shillings...


* * *
Was it _so_? 春风吹。明月照"""
SPOKEN = [
    "chapter i",
    "don't go said mister j brown who was well known in st ives and then he left",
    "so did i",
    "it cost 3 shillings",
    "was it so",
    "春风吹",
    "明月照",
]


def transcribe(blocks, kind="bpe"):
    text = "".join(Splitter(kind, lowercase=True, spoken=True).stream(blocks))
    return [line.strip() for line in text.strip().splitlines()]


@pytest.mark.parametrize("kind", ["word", "bpe"])
def test_prose_becomes_sentences_wherever_a_block_ends(kind):
    for cut in range(25, len(PROSE)):
        assert transcribe([PROSE[:cut], PROSE[cut:]], kind) == SPOKEN


def test_transcripts_keep_their_lines():
    assert transcribe(["\n".join(SPOKEN).upper()]) == SPOKEN


def test_a_spoken_model_reads_prose_as_it_was_trained(tmp_path):
    prose = " ".join(line.capitalize() + "!" for line in sentences(200).splitlines())
    (tmp_path / "prose.txt").write_text(prose, "utf-8")
    (tmp_path / "lines.txt").write_text(sentences(200), "utf-8")
    lm.train(tmp_path / "prose.txt", tmp_path / "run", **FAST | {"tokens": "bpe", "spoken": True})
    model = lm.load(tmp_path / "run")
    assert model.config.context == "sentence" and "!" not in model.tokenizer.index
    assert model.evaluate(tmp_path / "prose.txt") == model.evaluate(tmp_path / "lines.txt")
    assert model.score("“The crow—sees, rain.”") == model.score("the crow sees rain")
    assert [row.token for row in model.token_scores("The crow—sees , rain.", eos=False)] == [
        *("The", "crow", "sees", "rain.")
    ]
