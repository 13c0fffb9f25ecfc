"""The softmax temperature and the neural cache: one definition, which every way of scoring follows."""

import copy
import json
import math
import pickle
import random

import pytest
import torch
from toy_models import DEVICES, command, saved, toy_model
from toy_text import FAST, sentences

from cellfuse import lm
from cellfuse.lm.infer.runner import Stream

CACHE = {"cache_size": 20, "cache_sharpness": 4.0, "cache_gain": 0.5, "cache_bias": -2.0}
CACHE |= {"cache_fit": 3.0, "cache_surprise": 2.5, "cache_rise": 0.3, "cache_fade": 1.5}
LINES = [*sentences(12).splitlines(), "", sentences(40).replace("\n", " ").strip(), "the crow", "the crow"]


def cached_model(tokens="word", device="cpu"):
    return toy_model(tokens, device, softmax_temperature=1.2, **CACHE)


def close(value):
    return pytest.approx(value, rel=1e-4, abs=1e-4)


def unit(x):
    return x / x.norm()


@torch.no_grad()
def plain_loop(model, ids):
    """[len(ids), V]: the log-probabilities after each token."""
    network = copy.deepcopy(model.network).cpu().double()
    state, keys, rows = network.zero_state(1), [], []
    for at, token in enumerate(ids):
        (h,), state = network.cell(network.embed(torch.tensor([token])), state)
        p, votes = (
            ((network.output_weight @ h + network.output_bias) / 1.2).softmax(0),
            0 * network.output_bias,
        )
        for age, (key, following) in enumerate(zip(keys[::-1][:20], ids[at::-1], strict=False), 1):
            e, query = unit(network.output_weight[following]), unit(h)
            similar = 4 * query @ key + 3 * query @ e - 2.5 * key @ e
            votes[following] += math.exp(similar - 1.5 * age / 20) * age**0.3
        if keys:
            p = p.lerp(votes / votes.sum(), (0.5 * votes.sum().log() - 2).sigmoid())
        keys.append(unit(h))
        rows.append(p.log())
    return torch.stack(rows)


def closed(model, text):
    return [model.tokenizer.eos_id, *model.encode(text + "\n")]


def total(model, ids):
    return plain_loop(model, ids)[range(len(ids) - 1), ids[1:]].sum().item()


@pytest.mark.parametrize("device", DEVICES)
def test_lines_are_scored_each_with_its_own_cache(device):
    model = cached_model(device=device)
    want = [total(model, closed(model, line)) for line in LINES]
    assert model.score(LINES) == close(want) and [model.score(line) for line in LINES] == close(want)
    assert model.score(LINES * 3) == close(want * 3)  # enough for all blocks to be taken at once
    assert sum(model.score(LINES, context=True)) == close(total(model, closed(model, "\n".join(LINES))))
    log_p = plain_loop(model, closed(model, LINES[-3]))[:-1]
    entropies = [row.entropy_bits * math.log(2) for row in model.token_scores(LINES) if row.line == 14]
    assert entropies == close((-log_p.exp() * log_p).sum(1).tolist())
    assert pickle.loads(pickle.dumps(model)).score(LINES) == close(want)


def test_the_chance_that_a_word_starts_includes_the_cache():
    model = cached_model("bpe")
    ids = closed(model, LINES[-3])[:150]
    want = plain_loop(model, ids)[:-1, model.runner.word_starts].logsumexp(1)
    assert Stream(model.runner, ids[0]).read(ids[1:], details=True)[2].tolist() == close(want.tolist())


def test_adapting_starts_from_the_same_scores_however_the_text_is_cut():
    model = cached_model()
    assert model.score(LINES[:3], adapt=True) == close(model.score(LINES[:3]))
    rows = model.token_scores(LINES, adapt=True, context=True)
    assert [row.logprob for row in model.token_scores("\n".join(LINES), adapt=True)] == close(
        [row.logprob for row in rows]
    )


def test_a_stream_is_reported_with_and_without_the_cache(tmp_path, capsys):
    model, text = cached_model(), sentences(420)
    (tmp_path / "text").write_text(text, "utf-8")
    folder, ids = saved(model, tmp_path), model.encode(text)
    both = json.loads(command(capsys, "eval", folder, tmp_path / "text", "--json").out)
    plain = json.loads(command(capsys, "eval", folder, tmp_path / "text", "--json", "--no-cache").out)
    assert len(ids) > model.runner.window and both["loss"] == close(-total(model, ids) / (len(ids) - 1))
    assert both["perplexity"] != both["perplexity_without_cache"] == close(plain["perplexity"])


@pytest.mark.parametrize("device", DEVICES)
def test_states_and_sampling_follow_it(device):
    model = cached_model(device=device)
    prompts = ["", LINES[-3], "the crow"]
    states = lm.States.concat([model.start(prompts[:1]), model.start(prompts[1:])])[[2, 0, 1]]
    paths = [closed(model, prompts[row])[:-1] for row in (2, 0, 1)]
    for token in (3, 4, 3):
        assert states.log_probs.cpu().double() == close(
            torch.stack([plain_loop(model, p)[-1] for p in paths])
        )
        states, paths = states.advance([token] * 3), [[*path, token] for path in paths]
    assert model.start([]).log_probs.shape == (0, len(model.tokenizer))
    ids = closed(model, "the crow")[:-1]
    for _ in range(8):
        ids.append(int(plain_loop(model, ids)[-1].argmax()))
    assert model.sample("the crow", length=8, temperature=0, unk=True) == model.decode(ids[1:])


def test_training_fits_a_cache_where_words_come_in_bursts(tmp_path):
    draw = random.Random(0)
    for split in ("train", "valid", "test"):
        topics = (draw.sample(range(300), 8) for _ in range(12))
        lines = (" ".join(f"w{n}" for n in draw.choices(topic, k=300)) for topic in topics)
        (tmp_path / f"{split}.txt").write_text("\n".join(lines))
    files = [tmp_path / f"{split}.txt" for split in ("train", "valid", "test")]
    last = lm.train(files, tmp_path / "run", **FAST | {"tokens": "word", "calibrate": True})[-1]
    for folder in ("run", "run/best"):
        result = lm.load(tmp_path / folder).evaluate(files[2], allow_unknown=True)
        assert (
            last["test"] == close(result.perplexity) and result.perplexity < 0.9 * last["test_without_cache"]
        )
    lm.train(
        files[0], tmp_path / "tuned", init_from=tmp_path / "run", max_steps=1, calibrate=False, quiet=True
    )
    assert lm.load(tmp_path / "tuned").config.cache_size == 0


@pytest.mark.parametrize(("context", "size"), [("stream", CACHE["cache_size"]), ("sentence", 0)])
def test_a_model_keeps_its_fit_until_there_is_a_new_one(tmp_path, monkeypatch, context, size):
    (text := tmp_path / "short.txt").write_text(sentences(60))
    run, options = tmp_path / "run", {"context": context, "batch_size": 2, "num_steps": 5, "quiet": True}

    def fits():
        configs = (lm.load(folder).config for folder in (run, run / "best"))
        return {(config.softmax_temperature, config.cache_size) for config in configs}

    def interrupted(*_):
        raise KeyboardInterrupt

    parent = saved(cached_model(), tmp_path / "parent")
    lm.train(text, run, "small", init_from=parent, max_steps=1, **options)
    assert fits() == {(1.2, size)}
    monkeypatch.setattr("cellfuse.lm.fitting.loop.calibrate", lambda *_: {"softmax_temperature": 0.8})
    lm.train(text, run, resume=True, calibrate=True, max_steps=2, **options)
    assert fits() == {(0.8, 0)}
    monkeypatch.setattr("cellfuse.lm.fitting.loop.calibrate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lm.train(text, run, resume=True, max_steps=3, **options)
    assert fits() == {(0.8, 0)}
    lm.train(text, run, resume=True, calibrate=False, max_steps=3, **options)
    assert fits() == {(1, 0)}


def test_an_onnx_graph_has_the_temperature_and_says_that_it_has_no_cache(tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), cached_model()
    with pytest.warns(UserWarning, match="no cache"):
        model.export(tmp_path / "a.onnx")
    ids = torch.tensor([model.encode(LINES[0])]).numpy()
    (nll,) = runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": ids, "x_lens": [ids.size]})
    assert -nll[0] == close(lm.load(saved(model, tmp_path), cache=False).score(LINES[0]))
