import copy
import json

import pytest
from toy_models import command, line_log_prob, saved, toy_model
from toy_text import FAST, sentences

from cellfuse import lm

NBEST = """\
a\t1\t-1.0\tthe crow
a\t2\t-1.5\tthe crow sees rain
a\t3\t-9.0\t
b\t2\t-2.5\tthe otter likes snow
b\t1\t-2.0\tthe zebra snow
c\t1\t-3.0\tthe baker
"""
REFERENCES = {"a": "The crow sees rain", "b": "the otter likes snow", "c": "the baker hears"}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "nbest").write_text(NBEST)
    (tmp_path / "ref").write_text("".join(f"{name}\t{text}\n" for name, text in REFERENCES.items()))
    return saved(toy_model(), tmp_path), tmp_path / "nbest", tmp_path / "ref"


def test_totals_follow_the_formula(files):
    model = toy_model()
    rows = lm.Rescorer(model, lm.read_nbest(files[1])).ranked(lm.Weights(0.7, 0.2, 3.0))
    assert [row.utterance for row in rows] == list("aaabbc")
    for row in rows:
        penalised = line_log_prob(model, row.text) - 3.0 * ("zebra" in row.text)
        assert row.total == pytest.approx(row.score + 0.7 * penalised + 0.2 * len(row.text.split()), abs=1e-4)
    assert rows[0].total > rows[1].total > rows[2].total and rows[3].total > rows[4].total


@pytest.mark.parametrize("tokens", ["word", "bpe", "char"])
def test_the_discount_is_of_what_a_model_without_context_would_charge(tokens):
    model, texts = toy_model(tokens), ["the zebra sees xylophones", "the crow", "雪 snow", ""]
    network = copy.deepcopy(model.network)
    network.output_weight.detach().zero_()
    forgetful = lm.LanguageModel(network, model.tokenizer)
    rescorer = lm.Rescorer(model, [(text, 1, 0.0, text) for text in texts], allow_unknown=True)
    for row in rescorer.ranked(lm.Weights(1, unigram_discount=0.7)):
        assert row.total == pytest.approx(model.score(row.text) - 0.7 * forgetful.score(row.text), abs=1e-3)


def test_tuning_finds_the_discount():
    model, texts = toy_model(), ["the crow sees", "the xylophones sees"]
    gap = model.score(texts[0]) - model.score(texts[1])
    rescorer = lm.Rescorer(model, [("a", 1, 0.9 * gap, texts[1]), ("a", 2, 0.0, texts[0])])
    weights = rescorer.tune({"a": texts[1]}, weight=1)
    assert weights.unigram_discount > 0 and rescorer.best(weights) == {"a": texts[1]}


def test_error_rates_and_tuning(files):
    rescorer = lm.Rescorer(toy_model(), lm.read_nbest(files[1]))
    assert rescorer.error_rates(REFERENCES, lm.Weights(0, 0)) == (5 / 11, 5 / 11, 1 / 11, 3, 11)
    weights = rescorer.tune(REFERENCES, weight=0)
    assert weights.weight == 0 and weights.word_bonus > 0.5
    assert rescorer.error_rates(REFERENCES, weights).after == 1 / 11
    assert rescorer.best(weights) == {
        "a": "the crow sees rain",
        "b": "the otter likes snow",
        "c": "the baker",
    }
    assert rescorer.error_rates({"c": "the", "z": "no list"})[2:] == (1.0, 1, 1)
    with pytest.raises(ValueError, match="No reference belongs"):
        rescorer.tune({"z": "no list"})


def test_a_script_without_spaces_gets_a_character_error_rate(files, capsys):
    folder, nbest, ref = files
    nbest.write_text("a\t1\t-1\t春风吹白云山\nb\t1\t-1\t明月 照 高楼 上\n", "utf-8")
    ref.write_text("a\t春风吹白云里\nb\t明月照高楼中\n", "utf-8")
    said = command(capsys, "rescore", folder, nbest, "--ref", ref, "--allow-unknown").err
    assert "CER on" in said and "before 16.67%" in said and "12 characters" in said


def test_each_list_counts_its_bonus_in_the_units_of_its_script():
    hypotheses = [("a", 1, -1.0, "春风吹白云山"), ("b", 1, -1.0, "the crow")]
    rows = lm.Rescorer(toy_model("word"), hypotheses, allow_unknown=True).ranked(lm.Weights(0.0, 1.0))
    assert [row.total for row in rows] == [5, 1]


def test_punctuation_that_a_spoken_model_skips_earns_no_bonus():
    model = toy_model("word", spoken=True, lowercase=True, context="sentence")
    rows = lm.Rescorer(model, [("a", 1, -1.0, "the , crow .")]).ranked(lm.Weights(0.0, 1.0))
    assert rows[0].total == 1


def test_names_and_texts_stay_text(files, capsys):
    files[1].write_text("-a1\t1\t-1\t=the crow sees\n")
    cells = command(capsys, "rescore", *files[:2]).out.splitlines()[1].split("\t")
    assert (cells[0], cells[2], cells[-1]) == ("'-a1", "-1.000000", "'=the crow sees")
    row = json.loads(command(capsys, "rescore", *files[:2], "--jsonl").out)
    assert (row["utterance"], row["text"]) == ("-a1", "=the crow sees")


def test_lists_may_be_any_table(files, tmp_path):
    clean = lm.read_nbest(files[1])
    (tmp_path / "a.csv").write_text("Utterance;Rank;Score;Words\n" + NBEST.replace("\t", ";"), "utf-16")
    (tmp_path / "b.csv").write_text(NBEST.replace("\t", ","))
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps(one._asdict()) for one in clean))
    assert lm.read_nbest(tmp_path / "a.csv", column="words") == clean
    assert lm.read_nbest(tmp_path / "b.csv") == lm.read_nbest(tmp_path / "c.jsonl") == clean


@pytest.mark.parametrize("key", ["id", "utt_id", "Utterance"])
def test_json_lines_may_name_the_utterance_as_tables_do(tmp_path, key):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({key: "u", "rank": 1, "score": -1, "text": "a b"}))
    assert lm.read_nbest(path) == [("u", 1, -1.0, "a b")]
    assert lm.read_references(path) == {"u": "a b"}


def test_no_reference_is_taken_for_a_title_or_a_header(files):
    files[2].write_text("utt\tthe crow\nid\ttext\nb snow\n")
    assert lm.read_references(files[2]) == {"utt": "the crow", "id": "text", "b": "snow"}


@pytest.mark.parametrize(
    ("text", "truth", "rate"),
    [
        ("iyi ışık", "İYİ IŞIK", 0),
        ("Işık It", "ışık it", 0),
        ("sık I", "sik i", 0.5),
        ("I'll", "i’ll", 0),
        ("straße maße", "STRASSE masse", 0.5),
    ],
)
def test_the_case_of_any_i_and_the_shape_of_an_apostrophe_are_ignored(text, truth, rate):
    rescorer = lm.Rescorer(toy_model(), [("a", 1, 0.0, text)], allow_unknown=True)
    assert rescorer.error_rates({"a": truth}).before == rate


def test_pieces_are_not_compared_with_words():
    rescorer = lm.Rescorer(toy_model(), [("a", 1, 0.0, "▁the ▁cr ow")], allow_unknown=True)
    assert rescorer.error_rates({"a": "▁the ▁cr ow"}).before == 0
    with pytest.raises(ValueError, match="Decode them"):
        rescorer.error_rates({"a": "the crow"})


def test_standard_input_is_read_once(files, capsys):
    assert "only once" in command(capsys, "rescore", *files[:2], "--tune=-", "--ref=-", status=1).err


def test_json_output_has_no_infinity(files, tmp_path, capsys):
    (path := tmp_path / "a.jsonl").write_text('{"text": "the crow", "odds": [1, Infinity]}')
    assert json.loads(command(capsys, "score", files[0], path, "--jsonl").out)["odds"] == [1, None]


def test_uneven_lists_are_judged_each_by_itself():
    hypotheses = [("unjudged", rank, -rank, "rain") for rank in range(300)]
    hypotheses += [("tied", 1, -1.0, "the crow"), ("tied", 2, -1.0, "the otter"), ("one", 1, -9.0, "snow")]
    hypotheses += [("late", 1, -3.0, "rain"), ("late", 2, -2.0, "snow"), ("late", 3, -4.0, "the baker")]
    rescorer, first_pass = lm.Rescorer(toy_model(), hypotheses), lm.Weights(0, 0)
    assert [row.rank for row in rescorer.ranked(first_pass, keep=2)] == [0, 1, 1, 2, 1, 2, 1]
    references = {"late": "snow", "one": "rain", "tied": "the otter"}
    assert rescorer.error_rates(references, first_pass) == (3 / 4, 2 / 4, 1 / 4, 3, 4)


def test_tuning_finds_the_model_useful_on_any_scale_of_scores():
    model = toy_model()
    texts = ["the crow", "the otter"]
    worse, better = sorted(texts, key=model.score)
    for scale in (0.01, 100):
        gap = scale * min(1, model.score(better) - model.score(worse))
        rescorer = lm.Rescorer(model, [("a", 1, 0.0, worse), ("a", 2, -gap, better)])
        assert rescorer.best(rescorer.tune({"a": better})) == {"a": better}


@pytest.mark.parametrize("unknown", ["zebra", "<unk>", "<UNK>"])
def test_an_unknown_word_gains_nothing_from_a_frequent_unk(unknown):
    model = toy_model.__wrapped__()
    model.network.softmax_b.data[model.tokenizer.unk_id] += 8
    model = lm.LanguageModel(model.network, model.tokenizer)
    assert (model.score(f"the {unknown} sees") > model.score("the crow sees")) == (unknown != "zebra")
    rescorer = lm.Rescorer(model, [("a", 1, 0.0, f"the {unknown} sees"), ("a", 2, 0.0, "the crow sees")])
    assert rescorer.best() == {"a": "the crow sees"}


def test_the_command_reports_and_keeps_the_lists_spelling(files, capsys):
    folder, nbest, ref = files
    nbest.write_text(NBEST.replace("the", "THE").replace("crow", "CROW").replace("baker", "BAKER"))
    assert "Pass --lowercase" in command(capsys, "rescore", folder, nbest, status=1).err
    printed = command(capsys, "rescore", folder, nbest, "--lowercase", "--tune", ref, "--ref", ref)
    assert printed.out.splitlines()[1].endswith("\tTHE CROW sees rain")
    assert "before 45.45%, after 9.09%, oracle 9.09%" in printed.err and "also tuned on" in printed.err
    report = json.loads(
        command(capsys, "rescore", folder, nbest, "--lowercase", "--weight=0", "--ref", ref, "--json").out
    )
    assert (report["weight"], report["ref"]["after"], report["best"]["a"]) == (0, 5 / 11, "THE CROW")
    assert command(capsys, "rescore", folder, nbest, "--allow-unknown", "--all").out.count("\n") == 7


def test_upper_case_is_noticed_by_a_character_model():
    with pytest.raises(ValueError, match="Pass --lowercase"):
        lm.Rescorer(toy_model("char"), [("a", 1, 0.0, "A CROW SEES A KITE")])


@pytest.mark.parametrize("tokens", ["char", "bpe"])
def test_capitals_are_noticed_by_a_model_that_can_spell_them(tmp_path, tokens):
    (tmp_path / "text.txt").write_text(2 * "A CROW SEES A KITE\n" + sentences(150), encoding="utf-8")
    lm.train(tmp_path / "text.txt", tmp_path / "run", **FAST | {"tokens": tokens, "precision": "float32"})
    hypotheses = [("a", 1, 0.0, "THE CROW SEES RAIN")]
    with pytest.raises(ValueError, match=r"in capitals.*Pass --lowercase"):
        lm.Rescorer(lm.load(tmp_path / "run"), hypotheses)
    with pytest.raises(ValueError, match="in capitals"):
        lm.Rescorer(lm.load(tmp_path / "run"), [("a", 1, 0.0, "THE CROW SEES RAIN THE OTTER SEES [noise]")])
    assert lm.Rescorer(lm.load(tmp_path / "run", lowercase=True), hypotheses).best() == {
        "a": hypotheses[0][3]
    }


def test_files_as_people_save_them(files):
    _, nbest, ref = files
    clean = lm.read_nbest(nbest)
    lines = ["\t".join(f'"{field}"' for field in line.split("\t")) + "\t" for line in NBEST.splitlines()]
    nbest.write_bytes("\r\n\t\t\t\r\n".join(["id\trank\tscore\ttext", *lines]).encode("utf-8-sig"))
    assert lm.read_nbest(nbest) == clean
    nbest.write_text('a\t1\t0\t"rain\na\t2\t0\na\t3\t0\t"a kite"\n')
    assert [hypothesis.text for hypothesis in lm.read_nbest(nbest)] == ['"rain', "", '"a kite"']
    ref.write_text("a the crow \n\nb\n")
    assert lm.read_references(ref) == {"a": "the crow", "b": ""}
    ref.write_text("a\tthe crow\tchecked\n")
    with pytest.raises(ValueError, match="line 1 has more than two columns"):
        lm.read_references(ref)


def test_several_tabs_may_align_the_text(files):
    _, nbest, ref = files
    nbest.write_text("a\t1\t-1\t\tthe crow\t\na\t2\t-10.25\train\na\t3\t-11\t\t\n")
    assert [hypothesis.text for hypothesis in lm.read_nbest(nbest)] == ["the crow", "rain", ""]
    ref.write_text("a\t\tthe crow\nlonger-name\train\n")
    assert lm.read_references(ref) == {"a": "the crow", "longer-name": "rain"}


def test_a_header_names_the_columns(files, capsys):
    model, nbest, ref = files
    clean = lm.read_nbest(nbest)
    nbest.write_text(command(capsys, "rescore", model, nbest, "--all").out)
    assert sorted(lm.read_nbest(nbest)) == sorted(clean)
    nbest.write_text('Text\tScore\tRank\tUtterance\tNote\n"a\tkite"\t2\t1\tb\t\n')
    assert lm.read_nbest(nbest) == [("b", 1, 2.0, "a\tkite")]
    nbest.write_text("utterance\tscore\trank\ttext\nb\t2\t1\ta\tkite\n")
    with pytest.raises(ValueError, match="line 2 has more columns than the header"):
        lm.read_nbest(nbest)
    for text in ("utterance\ttext\na the crow\n", "note\ttext\tutterance\nchecked\tthe crow\ta\n"):
        ref.write_text(text)
        assert lm.read_references(ref) == {"a": "the crow"}


@pytest.mark.parametrize(("listed", "referenced"), [("zo\xe9", "zoe\u0301"), ("zoe\u0301", "zo\xe9")])
def test_names_match_however_their_accents_are_stored(listed, referenced):
    rescorer = lm.Rescorer(toy_model(), [(listed, 1, 0.0, "the crow"), ("b", 1, 0.0, "rain")])
    assert rescorer.error_rates({referenced: "the otter", "b": "rain"}) == (1 / 3, 1 / 3, 1 / 3, 2, 3)
    assert list(rescorer.best()) == [listed, "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no hypotheses"),
        ("a\t1\t-2\n", "no hypotheses with text"),
        ("a 1 -2 the crow\n", "line 1 has too few columns"),
        ("a\t1\t-2,500\tthe crow\n", "line 1: the score"),
        ("a\t1\t0\tthe\na\t2\tnan\tthe crow\n", "line 2: the score"),
        ("a\t-2.5\t1\tthe crow\n", "line 1: the rank"),
        ("a\t1\t0\tthe\na\t1\t0\tcrow\n", "line 2: utterance a already"),
        ("a\t1\t0\t-7.5\tthe crow\n", "more than four columns"),
        ("".join(f"{name}\t1\t5\tthe\n{name}\t2\t6\tcrow\n" for name in "abc"), "look like costs"),
        ("a\t1\t5\tthe\na\t2\t6\tcrow\nb\t1\t5\tthe\nc\t1\t5\tthe\n", "look like costs"),
    ],
)
def test_bad_lists_get_the_cause(files, capsys, content, message):
    files[1].write_text(content)
    assert message in command(capsys, "rescore", *files[:2], status=1).err
