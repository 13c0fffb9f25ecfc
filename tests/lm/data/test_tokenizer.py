"""The choice of tokens, lossless subwords, and the spelling of unknown words."""

import itertools
import math
import random

import pytest
from toy_text import numbered_sentences, sentences

from cellfuse.lm import Config, Tokenizer
from cellfuse.lm.data import vocabulary
from cellfuse.lm.data.corpus import read_corpus
from cellfuse.lm.data.spelling import SpellingModel

PROSE = sentences(60).replace("\n", ".\n")
SPOKEN = {"spoken": True, "lowercase": True, "context": "sentence"}
ODD_LINES = [
    "a▁b ▁ ▁▁c a▅b \0 ⁇ \ufffd",
    "<eos> <unk> <unk>, <s> <0x41>",
    "雪が\u3000降る 👩\u200d💻 \U0010ffff \u0301",
    "a\u2028b\x0c\x1c\x85\u2009c",
]
CODE = "def f(x):\n    if x:  # two\n\t\treturn\xa0x \n  \n\n \n"


def corpus_of(tmp_path, text, **fields):
    (tmp_path / "text").write_text(text, "utf-8")
    return read_corpus({"train": [tmp_path / "text"]}, Config(**{"tokens": "auto"} | fields))


@pytest.mark.parametrize(
    ("text", "fields", "kind"),
    [
        (PROSE, {}, "bpe"),
        ("बारिश हो रही है।\n" * 40, {}, "bpe"),
        ("春风吹白云里\n" * 40, {}, "bpe"),
        ("".join(f"name{n}\n" for n in range(99)), {}, "bpe"),
        ("once " + sentences(60), {}, "bpe"),
        ("once " + sentences(60).replace("\n", " :)\n"), {}, "bpe"),
        (sentences(60), {}, "word"),
        ("once " + PROSE.replace(".", " ."), {}, "word"),
        ("mr. <unk> does n't\n" + numbered_sentences(50), {}, "word"),
        (PROSE, {"split_punctuation": True}, "word"),
        (sentences(60), {"keep_whitespace": True}, "bpe"),
        ("Once. " + PROSE, SPOKEN, "word"),
        (PROSE, SPOKEN | {"vocab_size": 300}, "word"),
        ("".join(f"The name{n}.\n" for n in range(99)), SPOKEN, "bpe"),
        ("".join(f"The name{n % 400}.\n" for n in range(999)), SPOKEN | {"vocab_size": 300}, "bpe"),
        ("春风吹白云里。\n" * 40, SPOKEN, "bpe"),
    ],
    ids=itertools.count(),
)
def test_auto_keeps_words_only_where_the_text_is_cut_into_them(tmp_path, text, fields, kind):
    chosen, named = corpus_of(tmp_path, text, **fields), corpus_of(tmp_path, text, tokens=kind, **fields)
    assert chosen.reason and chosen.tokenizer.kind == kind and chosen.checksums == named.checksums


def test_a_vocabulary_of_spoken_words_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MOST_SPOKEN_WORDS", 10)
    assert len(corpus_of(tmp_path, PROSE, tokens="word", **SPOKEN).tokenizer) == 10
    assert len(corpus_of(tmp_path, PROSE, tokens="word", vocab_size=12, **SPOKEN).tokenizer) == 12


@pytest.mark.parametrize("times", [0, 1, 30])
def test_any_character_survives_however_rare(tmp_path, times):
    text = "\n".join([*ODD_LINES, ""]) * times
    read = corpus_of(tmp_path, PROSE + text + PROSE, tokens="bpe")
    tokenizer = read.tokenizer
    for line in ODD_LINES:
        ids, unknown = tokenizer.encode(line)
        assert tokenizer.decode(ids) == line and not unknown.any()
        assert [word.text for word in tokenizer.words(line)] == line.split(" ")
    stored = "".join(map(tokenizer.decode, read.ids.values()))
    assert sorted(stored.split("\n")) == sorted((PROSE + text + PROSE).split("\n"))


@pytest.mark.parametrize("tokens", ["bpe", "char"])
def test_kept_whitespace_survives(tmp_path, tokens):
    tokenizer = corpus_of(tmp_path, CODE * 30, tokens=tokens, keep_whitespace=True).tokenizer
    draw = random.Random(0)
    for text in [CODE, *("".join(draw.choices("x  \t\n", k=9)) for _ in range(200))]:
        ids = tokenizer.encode(text).ids.tolist()
        assert tokenizer.decode(ids) == text
        assert [i for word in tokenizer.words(text) for i in word.ids] == ids


def test_one_long_line_without_spaces_is_split_and_gains_none(tmp_path):
    text = "".join(random.Random(0).choices("春风吹白云里明月", k=5000))
    read = corpus_of(tmp_path, text)
    assert min(map(len, read.ids.values())) > 20
    assert sorted(read.tokenizer.decode([i for ids in read.ids.values() for i in ids])) == sorted(text + "\n")


def test_blank_lines_at_the_end_of_raw_text_change_nothing(tmp_path):
    assert corpus_of(tmp_path, PROSE + " \n\n").checksums == corpus_of(tmp_path, PROSE).checksums


@pytest.mark.parametrize("fields", [{}, {"split_punctuation": True}])
def test_kaldis_unk_is_not_a_word(tmp_path, fields):
    tokenizer = corpus_of(tmp_path, "THEY SHUT THE <UNK>\n" * 30, **fields).tokenizer
    assert "<UNK>" not in tokenizer.tokens and tokenizer.encode("<UNK>").ids.tolist() == [tokenizer.unk_id]
    own = Tokenizer(Config(), ["<eos>", "<UNK>"])
    assert own.encode("zebra <unk> <UNK>").ids.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("version", "want"), [(1, 2), (2, 1)])
def test_the_turkish_capital_i_becomes_a_plain_one(version, want):
    tokenizer = Tokenizer(Config(lowercase=True, tokenizer_version=version), ["<eos>", "iki", "i\u0307ki"])
    assert tokenizer.encode("İki I\u0307ki").ids.tolist() == [want, want]


def test_spellings_are_a_distribution_that_favours_words_like_the_vocabularys():
    model = SpellingModel(["ab", "ba", "abab"])
    for history in ("  ", " a", "ab", "zb", "zz"):
        known = sum(model._prob(history + character) for character in "ab ")
        assert known + (0x110000 - 3) * model._prob(history + "z") == pytest.approx(1)
    assert model.log_prob("ab") == pytest.approx(sum(math.log(model._prob(n)) for n in ("  a", " ab", "ab ")))
    assert model.log_prob("aba") > model.log_prob("bbb") > model.log_prob("zzz") + 30
