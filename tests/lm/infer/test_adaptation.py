"""Dynamic evaluation: `eval --adapt` and `score --adapt`."""

import copy
import json

import numpy as np
import optree
import pytest
import torch
from toy_models import DEVICES, command, saved, toy_model
from toy_text import sentences

from cellfuse import lm
from cellfuse.lm.infer.adaptation import _OUTPUT_RATE, SEGMENT, AdaptingStream, _RMSprop

LINES = [*sentences(20, seed=3).splitlines(), "", "a zebra", "rain " * 50]
MODELS = [
    {},
    {"context": "sentence", "tie_embeddings": True},
    {"tokens": "char", "embedding_size": 0, "cell": "gru"},
]


class PlainRMSprop(_RMSprop):
    def _update_output(self, weight, features, d_logits):
        gradient, weight.grad = weight.grad, None
        rate = _OUTPUT_RATE / (features.shape[-1] * features.square().mean().sqrt() + 1e-6)
        weight -= rate * gradient / self._sizes(weight, gradient.square().mean(1))[:, None]


def plain_scores(model, ids):
    """The same descent, on gradients from autograd over the plain loop."""
    network, scores = copy.deepcopy(model.network).cpu(), []
    network.rnn_mode, state, optimizer = "basic", None, PlainRMSprop(network)
    for at in range(0, len(ids) - 1, SEGMENT):
        window = torch.tensor(ids[at : at + SEGMENT + 1])[:, None]
        reset = (window[:-1] == model.tokenizer.eos_id) & (model.config.context == "sentence")
        features, state = network.recur(network.embed(window[:-1]).detach(), state, reset=reset)
        logits = features[:, 0] @ network.output_weight.T + network.output_bias
        scores.append(logits.log_softmax(1).gather(1, window[1:])[:, 0])
        (-scores[-1].sum()).backward()
        optimizer.update(features, None)
        state = optree.tree_map(torch.Tensor.detach, state)
    return torch.cat(scores).tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fields", MODELS)
def test_scores_match_the_plain_loop_however_the_text_is_cut(device, fields):
    model = toy_model(device=device, **fields)
    ids = np.array(model.encode("\n".join(LINES)))[:140]
    want = plain_scores(model, ids)
    for cuts in ([], [1, 2, 2, SEGMENT, SEGMENT + 5, 3 * SEGMENT + 1]):
        stream = AdaptingStream(model.runner, ids[0])
        got = np.concatenate([stream.read(piece)[0] for piece in np.split(ids[1:], cuts)])
        assert got == pytest.approx(want, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("context", [False, True])
def test_a_token_is_scored_before_it_is_learnt(context):
    model = toy_model()
    static, adapted = (model.token_scores(LINES, context=context, adapt=adapt) for adapt in (False, True))
    same = [a[2:5] == pytest.approx(b[2:5], abs=1e-5) for a, b in zip(static, adapted, strict=True)]
    assert same == [True] * SEGMENT + [False] * (len(same) - SEGMENT)
    scores = model.score(LINES, context=context, adapt=True)
    assert scores[:9] == pytest.approx(model.score([*LINES[:9], "snow"], context=context, adapt=True)[:9])


def test_line_ends_are_learnt_even_if_they_are_not_scored():
    model = toy_model()
    closed, open_ = (model.token_scores(LINES, eos=eos, adapt=True) for eos in (True, False))
    assert open_ == [row for row in closed if row.token != "<eos>"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_helps_and_leaves_the_model_alone(mode):
    model, lines = toy_model(), sentences(200).splitlines()
    before, static = copy.deepcopy(model.network.state_dict()), model.perplexity(lines)
    with mode():
        adapted = model.perplexity(lines, adapt=True)
    assert adapted < 0.7 * static
    assert (model.perplexity(lines), model.perplexity(lines, adapt=True)) == (static, adapted)
    torch.testing.assert_close(model.network.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.network.parameters())


def test_a_surprise_after_a_calm_takes_a_step_of_the_usual_size():
    network = copy.deepcopy(toy_model().network)
    optimizer, bias, moves = _RMSprop(network), network.output_bias, []
    for size in [1.0, *[1e-4] * 800, 1.0]:
        before, bias.grad = bias.detach().clone(), torch.full_like(bias, size)
        optimizer.update(torch.ones(1, network.output_weight.shape[1]), torch.zeros(1, len(bias)))
        moves.append((bias - before).abs().max().item())
    assert moves[-1] < 2 * moves[0]


def test_it_helps_an_imported_model_with_large_weights(shared, tmp_path):
    old = shared / "data/tf1/charrnn-lstmcell-kernel"
    lm.import_checkpoint(old, tmp_path / "model", vocab=old / "vocab.json", forget_bias=1.0)
    text = (shared / "data/text/tinyshakespeare.txt").read_text("utf-8")[:4000]
    (tmp_path / "text.txt").write_bytes(text.replace("\n", "\r\n").encode())
    model = lm.load(tmp_path / "model")
    static, adapted = (model.evaluate(tmp_path / "text.txt", adapt=adapt).loss for adapt in (False, True))
    assert adapted < static - 0.1


def test_the_commands_label_their_figures_and_store_nothing(tmp_path, capsys):
    model, text = toy_model(), tmp_path / "text.txt"
    folder = saved(model, tmp_path)
    text.write_text("\n".join(LINES), encoding="utf-8")
    files = {path: path.read_bytes() for path in folder.iterdir()}

    result = json.loads(command(capsys, "eval", folder, text, "--json", "--adapt").out)
    want = plain_scores(model, model.encode("\n".join(LINES) + "\n"))
    assert (result["adapted"], result["tokens"]) == (True, len(want))
    assert result["loss"] == pytest.approx(-np.mean(want), rel=1e-5)
    assert "adapted" in command(capsys, "eval", folder, text, "--adapt").out
    assert "adapted" not in command(capsys, "eval", folder, text, "--json").out

    header, *rows = (
        row.split("\t") for row in command(capsys, "score", folder, text, "--adapt").out.splitlines()
    )
    assert header == ["line", "logprob", "tokens", "oov", "adapted", "text"]
    assert [float(row[1]) for row in rows] == pytest.approx(model.score(LINES, adapt=True), abs=1e-5)
    first = command(capsys, "score", folder, text, "--adapt", "--per-token", "--jsonl").out.splitlines()[0]
    assert json.loads(first)["adapted"] is True
    assert files == {path: path.read_bytes() for path in folder.iterdir()}
