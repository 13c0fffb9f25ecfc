import csv
import io
import itertools
import json
import math
import pickle
import random
import subprocess
import sys

import pytest
import torch
from toy_models import (
    DEVICES,
    command,
    line_log_prob,
    next_log_probs,
    saved,
    spelling,
    stream_log_probs,
    toy_model,
)
from toy_text import FAST, sentences

from cellfuse import lm
from cellfuse.lm import kenlm
from cellfuse.lm.infer import prefixes, scoring

LINES = [*sentences(12).splitlines(), "", "the", "the", "the zebra", "the <eos> crow", " ", "rain " * 30]


def close(want):
    return pytest.approx(want, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("eos", [True, False])
@pytest.mark.parametrize(
    ("tokens", "context"), [("word", "stream"), ("word", "sentence"), ("char", "stream"), ("bpe", "stream")]
)
def test_each_line_is_scored_as_if_alone(tokens, context, eos, device):
    model = toy_model(tokens, device, context=context)
    want = [line_log_prob(model, line, eos) for line in LINES]
    assert model.score(LINES, eos=eos) == close(want)
    assert [model.score(line + "\r\n", eos=eos) for line in LINES[-8:]] == close(want[-8:])


@pytest.mark.parametrize("round_cost", [0, 1000])
@pytest.mark.parametrize(("window", "characters"), [(1, 10**6), (5, 10**6), (4096, 10**6), (4096, 50)])
def test_any_tree_of_prefixes_in_any_batches(monkeypatch, window, characters, round_cost):
    monkeypatch.setattr(prefixes, "_TOKENS_PER_ROUND", round_cost)
    model, draw = toy_model(), random.Random(window)
    monkeypatch.setattr(model.runner, "window", window)
    monkeypatch.setattr(scoring, "_BATCH_WINDOWS", characters / window)
    lines = [
        " ".join(draw.choices(["the", "crow", "<eos>"], [5, 2, 1], k=draw.randrange(9))) for _ in range(60)
    ]
    assert model.score(lines) == close([line_log_prob(model, line) for line in lines])


def test_lists_of_any_length_meet_few_batch_sizes():
    """Each new one may be traced, which takes longer than scoring a short list."""
    model = lm.LanguageModel(toy_model().network, toy_model().tokenizer)
    lines = [" ".join(pair) for pair in itertools.product(model.tokenizer.tokens[2:8], repeat=2)]
    for count in range(2, 30):
        model.score(lines[:count])
    assert {batch for _, batch in model.runner.cell.kept[False].entries} == {2, 4, 8, 16, 32}


def test_a_shared_prefix_is_computed_once(monkeypatch):
    monkeypatch.setattr(prefixes, "_TOKENS_PER_ROUND", 0)
    monkeypatch.setattr(prefixes, "_rounded", int)
    model, rows = toy_model(), []
    predict = model.runner.predict
    monkeypatch.setattr(
        model.runner,
        "predict",
        lambda features, *rest: rows.append(len(features)) or predict(features, *rest),
    )
    scores = model.score(["the crow sees rain", "the crow sees snow", "the crow sees rain", "the otter"])
    assert sum(rows) == len(["<eos>", "the", "crow", "sees", "rain", "snow", "otter"])
    assert scores[0] == scores[2]


@pytest.mark.parametrize("eos", [True, False])
def test_context_carries_the_state_over_lines_and_batches(monkeypatch, eos):
    model = toy_model()
    monkeypatch.setattr(scoring, "_BATCH_WINDOWS", 100 / model.runner.window)
    stream = stream_log_probs(model, model.encode("\n" + "\n".join(LINES) + "\n"))
    lines = stream.split([len(model.encode(line)) + 1 for line in LINES])
    assert model.score(LINES, context=True, eos=eos) == close(
        [
            p[: None if eos else -1].sum().item() + spelling(model, text)
            for p, text in zip(lines, LINES, strict=True)
        ]
    )
    with pytest.raises(ValueError, match="trained with context 'sentence'"):
        toy_model(context="sentence").score(LINES, context=True)


def test_perplexity_is_per_scored_token():
    model = toy_model()
    assert model.perplexity(["the crow", ""]) == close(math.exp(-sum(model.score(["the crow", ""])) / 4))
    assert model.score([]) == []
    with pytest.raises(ValueError, match="no token"):
        model.perplexity("", eos=False)
    with pytest.raises(TypeError, match="got list"):
        model.score([["the", "crow"]])
    for call in model.score, model.start:
        with pytest.raises(TypeError, match="one column"):
            call({"text": ["the crow"]})


@pytest.mark.parametrize("device", DEVICES)
def test_token_scores_keep_the_spelling(device):
    model = toy_model("word", device, lowercase=True, split_punctuation=True)
    rows = model.token_scores(["the crow", "The CAFE\u0301, <unk> Zebra"])[3:]
    assert [row.token for row in rows] == ["The", "CAFE\u0301", ",", "<unk>", "Zebra", "<eos>"]
    assert [row.unknown for row in rows] == [False, False, True, False, True, False]
    assert [(row.line, row.position) for row in rows] == [(2, position) for position in range(1, 7)]
    ids = model.encode("\nthe café , <unk> zebra\n")
    log_p = next_log_probs(model, ids[:-1])
    spellings = torch.tensor([0, 0, spelling(model, ","), 0, spelling(model, "zebra"), 0])
    assert [row.logprob for row in rows] == close((stream_log_probs(model, ids) + spellings).tolist())
    assert [row.surprisal_bits for row in rows] == close([-row.logprob / math.log(2) for row in rows])
    assert [row.entropy_bits for row in rows] == close((-(log_p.exp() * log_p).sum(1) / math.log(2)).tolist())


@pytest.mark.parametrize("options", [{}, {"eos": False}, {"context": True}])
def test_a_word_of_subwords_pays_for_its_own_ending(options):
    model, line = toy_model("bpe"), "the bakers rake Zakes"
    starts = [token.startswith("▁") or token in ("<eos>", "<unk>") for token in model.tokenizer.tokens]

    def ended(text):  # the log-probability that a line starts with just these words
        ids = model.encode("\n" + text)
        return (
            stream_log_probs(model, ids).sum() + next_log_probs(model, ids)[-1, starts].logsumexp(0)
        ).item()

    words = model.token_scores([line, "rain"], **options)
    totals = itertools.accumulate(word.logprob for word in words[:4])
    assert list(totals) == close([ended(" ".join(line.split()[:count])) for count in range(1, 5)])
    pieces = model.token_scores([line, "rain"], subwords=True, **options)
    assert sum(piece.logprob for piece in pieces) == close(sum(model.score([line, "rain"], **options)))
    assert len(pieces) > len(words) and not any(word.unknown for word in words)
    if options.get("eos", True):
        assert sum(word.logprob for word in words) == close(sum(piece.logprob for piece in pieces))


@pytest.mark.parametrize("tokens", ["word", "char"])
def test_nonsense_and_other_scripts_lose_by_a_wide_margin(tokens):
    real, *others = toy_model(tokens).score(["the crow sees rain", "zxq qxzj jqx xxzq", "кот видит дождь"])
    assert max(others) < real - 100


def test_other_columns_pass_through(tmp_path, capsys):
    folder = saved(model := toy_model(), tmp_path)
    (tmp_path / "a.csv").write_text('line;Text;=note\n-1,5;"the\ncrow";@home\n7;-5;\n', "utf-16")
    header, *rows = csv.reader(
        io.StringIO(command(capsys, "score", folder, tmp_path / "a.csv").out), "excel-tab"
    )
    assert header[4:] == ["text", "input_line", "'=note"]
    assert [row[4:] for row in rows] == [["the\ncrow", "-1,5", "'@home"], ["'-5", "7", ""]]
    assert float(rows[0][1]) == close(model.score("the\ncrow"))
    (tmp_path / "b.jsonl").write_text(json.dumps({"id": [1, None], "text": " the crow\n"}))
    (tmp_path / "c.txt").write_text("rain")
    printed = command(capsys, "score", folder, "--jsonl", tmp_path / "b.jsonl", tmp_path / "c.txt").out
    first, second = map(json.loads, printed.splitlines())
    assert (first["text"], first["id"], first["logprob"]) == (
        " the crow\n",
        [1, None],
        close(model.score("the crow")),
    )
    assert (second["file"], second["line"]) == (str(tmp_path / "c.txt"), 1)


@pytest.mark.parametrize("tokens", ["word", "char"])
def test_text_survives_tsv_and_json_lines(tmp_path, capsys, tokens):
    model = toy_model(tokens)
    lines = ['"the crow', "", "a\tkite\\n", ' say "rain" ', "=1+1,%s", "雪\u2028\x0c"]
    (tmp_path / "text").write_text("\n".join(lines), encoding="utf-8")
    score = ["score", saved(model, tmp_path), tmp_path / "text"]
    table = list(csv.DictReader(io.StringIO(command(capsys, *score).out), delimiter="\t"))
    records = [json.loads(line) for line in command(capsys, *score, "--jsonl").out.split("\n")[:-1]]
    assert [row["text"] for row in records] == lines
    assert [row["text"] for row in table] == [line.replace("=", "'=") for line in lines]
    for rows in (table, records):
        assert [float(row["logprob"]) for row in rows] == close(model.score(lines))
    rows = csv.DictReader(io.StringIO(command(capsys, *score, "--per-token", "--no-eos").out), delimiter="\t")
    units = [unit for line in lines for unit in (line if tokens == "char" else line.split())]
    assert [row["token"] for row in rows] == ["'" * (unit[0] in "=+") + unit for unit in units]


def test_an_empty_file_gives_the_header_and_a_bad_line_stops_after_the_good(tmp_path, capsys):
    folder = saved(toy_model("verbatim"), tmp_path)
    (tmp_path / "text").write_bytes(b"")
    assert command(capsys, "score", folder, tmp_path / "text").out == "line\tlogprob\ttokens\toov\ttext\n"
    (tmp_path / "text").write_bytes(b"rain\nsnow\n\xff\n")
    printed = command(capsys, "score", folder, tmp_path / "text", status=1)
    assert printed.out.count("\n") == 3 and "line 3" in printed.err
    (tmp_path / "text").write_bytes(b"rain\nsnow!\n")
    assert "line 2: '!'" in command(capsys, "score", folder, tmp_path / "text", status=1).err


def test_standard_input_is_answered_line_by_line(tmp_path):
    model = toy_model()
    words = [sys.executable, "-m", "cellfuse", "score", saved(model, tmp_path), "--jsonl", "--device=cpu"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in ["the crow", "the café"]:
            print(line, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["logprob"] == close(model.score(line))
    assert process.returncode == 0


@pytest.mark.parametrize("tokens", ["word", "char", "bpe"])
def test_kenlm_scripts_get_log10_per_word(tmp_path, tokens):
    model, sentence = toy_model(tokens), "the crow ZZZ rain"
    adapter = kenlm.Model(saved(model, tmp_path))
    total = line_log_prob(model, sentence) / math.log(10)
    assert adapter.score(sentence) == adapter.score(sentence.encode()) == close(total)
    assert adapter.perplexity(sentence) == close(10 ** (-total / 5))
    scores, lengths, unknown = zip(*adapter.full_scores(sentence), strict=True)
    assert (sum(scores), lengths, unknown) == (
        close(total),
        (2, 3, 4, 5, 6),
        (False, False, tokens != "bpe", False, False),
    )
    assert sum(scores[:2]) == close(adapter.score("the crow", eos=False))
    fragment = [score for score, _, _ in adapter.full_scores(sentence, bos=False, eos=False)]
    assert len(fragment) == 4 and sum(fragment) == close(adapter.score(sentence, False, False))
    assert fragment[0] != scores[0]
    assert "crow" in adapter and ("ZZZ" in adapter) == (tokens == "bpe")
    assert "</s>" in adapter and "<s>" in adapter
    assert not any(word in adapter for word in ("the crow", "crow ", "", "<unk>"))
    assert adapter.score(sentence + " </s>", eos=False) == close(total)
    for odd in ("the\xa0crow sees".encode(), "the\u3000crow \u3000".encode(), b"the caf\xe9", b"a </s> kite"):
        scores = [score for score, _, _ in adapter.full_scores(odd)]
        assert len(scores) == len(odd.split()) + 1 and sum(scores) == close(adapter.score(odd))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("context", ["stream", "sentence"])
def test_states_fork_reorder_and_join(monkeypatch, context, device):
    model = toy_model("word", device, context=context)
    monkeypatch.setattr(model.runner, "window", 6)

    def check(states, texts):
        want = torch.stack([next_log_probs(model, model.encode("\n" + text))[-1] for text in texts])
        torch.testing.assert_close(states.log_probs.cpu(), want.float(), rtol=1e-5, atol=1e-5)

    prompts = ["", "the crow sees\nthe café", "the"]
    first = model.start(prompts)
    second = first[torch.tensor([2, 2, 1], device=device)].advance(model.encode("otter <eos> rain"))
    check(second, ["the otter", "the\n", prompts[1] + " rain"])
    check(first, prompts)
    uneven = [*prompts, "the crow sees rain " * 100, *prompts * 3]
    check(model.start(uneven), uneven)
    check(type(first).concat([second[-1], first[::-2]]), [prompts[1] + " rain", "the", ""])
    assert len(first[[]].advance([])) == len(model.start([])) == 0
    with pytest.raises(ValueError, match="Expected 3 token ids"):
        first.advance([1])
    with pytest.raises(ValueError, match="Token ids lie in"):
        first.advance([0, 1, len(model.tokenizer)])
    with pytest.raises(IndexError):
        first[[3]]


def test_columns_without_a_name_or_that_come_late_pass_through(tmp_path, capsys):
    folder = saved(toy_model(), tmp_path)
    (tmp_path / "a.csv").write_text("text,,,\n" + "rain,,,\n" * 9000 + "snow,,late,\n")
    header, *_, last = command(capsys, "score", folder, tmp_path / "a.csv").out.splitlines()
    assert header.endswith("\ttext\tcolumn_3") and last.endswith("\tsnow\tlate")


def test_a_kept_tab_ends_a_word(tmp_path):
    (tmp_path / "text.txt").write_text(sentences(150).replace(" sees ", "\tsees\t"), encoding="utf-8")
    lm.train(tmp_path / "text.txt", tmp_path / "run", **FAST | {"tokens": "bpe", "keep_whitespace": True})
    model, line = lm.load(tmp_path / "run"), "\tthe crow\t\tsees\train"
    rows = model.token_scores(line)
    assert [row.token for row in rows] == ["\tthe", "crow", "\t\tsees", "\train", "<eos>"]
    assert sum(row.logprob for row in rows) == close(model.score(line))
    assert rows[1].logprob == close(model.token_scores("\tthe crow sees")[1].logprob)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_narrow_weights_score_nearly_the_same_and_each_line_alone(tmp_path, capsys, precision):
    folder, lines = saved(model := toy_model(), tmp_path), sentences(12).splitlines()
    narrow = lm.load(folder, "cpu", precision=precision)
    scores, exact = narrow.score(lines), model.score(lines)
    assert scores == pytest.approx(exact, rel=0.01) and (precision != "int8" or scores != close(exact))
    assert [narrow.score(line) for line in lines] == close(scores)
    assert pickle.loads(pickle.dumps(narrow)).score(lines) == scores
    assert narrow.start(lines[0]).log_probs[0, model.tokenizer.eos_id].item() == pytest.approx(
        narrow.token_scores(lines[0])[-1].logprob, abs=1e-4
    )
    (tmp_path / "text").write_text(lines[0], "utf-8")
    words = ["score", folder, tmp_path / "text", "--device=cpu", "--precision", precision]
    assert json.loads(command(capsys, *words, "--jsonl").out)["logprob"] == close(scores[0])
    assert "Adapting needs float32" in command(capsys, *words, "--adapt", status=1).err
