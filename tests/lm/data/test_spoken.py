"""Prose read as transcripts."""

import json
import textwrap

import pytest
from toy_text import FAST, sentences

from cellfuse import lm
from cellfuse.lm.data.splitting import Splitter

PROSE = """CHAPTER I

“Don’t go!” said Mr. J. Brown, who was well-known in
St. Ives—and then he left. ‘So did I.’ It cost 1,000.50 shillings...


* * *
Was it _so_? 春风吹。明月照"""
SPOKEN = [
    "chapter i",
    "don't go said mister j brown who was well known in st ives and then he left",
    "so did i",
    "it cost 1,000.50 shillings",
    "was it so",
    "春风吹",
    "明月照",
]


def transcribe(blocks, kind="bpe"):
    text = "".join(Splitter(kind, lowercase=True, spoken=True).stream(blocks))
    return [line.strip() for line in text.strip().splitlines()]


@pytest.mark.parametrize("kind", ["word", "bpe"])
def test_prose_becomes_sentences_wherever_a_block_ends(kind):
    for cut in range(len(PROSE)):
        assert transcribe([PROSE[:cut], PROSE[cut:]], kind) == SPOKEN


@pytest.mark.parametrize("kind", ["word", "bpe"])
def test_invisible_characters_split_no_word(kind):
    joined = "ශ්\u200dරී می\u200cخواهم"
    text = f"co\xadop\u2060erate {joined} \u200frain\u200bsnow\u200e"
    assert transcribe([text], kind) == [f"cooperate {joined} rain snow"]


@pytest.mark.parametrize("title", ["Ms.", "Prof.", "CAPT.", "Gen.", "Mme.", "_Rev._", "Prof. I.", "J. I."])
def test_a_title_ends_no_sentence(title):
    spoken = title.lower().replace(".", "").strip("_")
    text = f"I saw {title} Smith and _Mr._ Holmes. So did I. Mr. I. Lee took 5 ms. It was the 21st. Go."
    rest = ["so did i", "mister i lee took 5 ms", "it was the 21st", "go"]
    assert transcribe([text]) == [f"i saw {spoken} smith and mister holmes", *rest]


def test_transcripts_keep_their_lines():
    assert transcribe(["\n".join(SPOKEN).upper()]) == SPOKEN
    lines = ["turn on the kitchen light", "turn off the bedroom lamp"] * 2
    for form in str.lower, str.capitalize:
        assert transcribe(["\n".join(map(form, lines)) + "?"]) == lines


@pytest.mark.parametrize("lengths", [[9], [3, 12, 7, 20, 5, 9, 14]])
@pytest.mark.parametrize("step", [1, 2, 5, 50])
def test_a_little_punctuation_joins_no_transcripts(lengths, step):
    lines = [" ".join(["rain"] * lengths[i % len(lengths)]) for i in range(300)]
    text = "".join(line + "?" * (i % step == 0) + "\n" for i, line in enumerate(lines))
    assert transcribe([text]) == lines
    assert transcribe([PROSE, "\n\n", text, "\n", PROSE]) == SPOKEN + lines + SPOKEN


@pytest.mark.parametrize(
    "pair",
    [
        "mr. brown came at 3.15 p.m. today. he sat. ",
        "他来了。他坐下!",
        "彼は来た。「座った？」",
        "वह घर आया। वह बैठ गया। ",
        "وہ گھر آیا۔ وہ بیٹھ گیا۔ ",
        "Նա եկավ։ Նա նստեց։ ",
        "እሱ መጣ። እሱ ተቀመጠ። ",
        "ის მოვიდა. ის დაჯდა. ",
        "Él vino. ¿Se sentó? ",
        "Er kam. „Wo warst du?“ fragte sie. ",
        "Il est venu ! « Il part ? » dit-elle. ",
        "Пришёл А. Блок. Он сел. ",
    ],
)
def test_sentences_end_in_any_script(pair):
    lines = transcribe([pair * 5])
    assert lines == lines[:2] * 5 and lines[0] != lines[1]


@pytest.mark.parametrize("width", [20, 30, 40, 72, 120])
@pytest.mark.parametrize("between", ["\n\n", "\n"])
def test_wrapping_changes_no_sentence(width, between):
    lines = [line.capitalize() + "." for line in sentences(120).splitlines()]
    for paragraphs in (
        [" ".join(lines[at : at + 4]) for at in range(0, 120, 4)],
        ["春风吹明月照山川。" * 40],
    ):
        wrapped = between.join(textwrap.fill(paragraph, width) for paragraph in paragraphs)
        assert transcribe([wrapped]) == transcribe(["\n\n".join(paragraphs)])


def test_a_spoken_model_reads_prose_as_it_was_trained(tmp_path):
    prose = " ".join(line.capitalize() + "!" for line in sentences(200).splitlines())
    (tmp_path / "prose.txt").write_text(prose, "utf-8")
    (tmp_path / "lines.txt").write_text(sentences(200), "utf-8")
    lm.train(tmp_path / "prose.txt", tmp_path / "run", **FAST | {"tokens": "bpe", "spoken": True})
    model = lm.load(tmp_path / "run")
    assert model.config.context == "sentence" and "!" not in model.tokenizer.index
    assert model.evaluate(tmp_path / "prose.txt") == model.evaluate(tmp_path / "lines.txt")
    rows = ["The crow sees. The rain sees the", "crow and the rain. The crow sees"] * 5
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
    (tmp_path / "apart.txt").write_text("\n\n".join(rows))
    assert model.evaluate(tmp_path / "rows.jsonl") == model.evaluate(tmp_path / "apart.txt")
    assert model.score("“The crow—sees, rain.”") == model.score("the crow sees rain")
    assert model.score("Mr. Crow, DR Rain") == model.score("mister crow doctor rain")
    assert [row.token for row in model.token_scores("The crow—sees , rain.", eos=False)] == [
        *("The", "crow", "sees", "rain.")
    ]
