"""The presets `fast`, `good` and `best`: sampled softmax, optimizer, schedule, sizing and time budget."""

import copy
import math
import subprocess
import sys
import time

import pytest
import torch
from torch.nn import functional as F
from toy_models import line_log_prob
from toy_text import FAST, assert_same_weights, numbered_sentences, sentences

from cellfuse import lm
from cellfuse.cli import main
from cellfuse.lm import config, storage
from cellfuse.lm.fitting import presets
from cellfuse.lm.fitting.checkpoint import Checkpoint
from cellfuse.lm.fitting.distributed import Ranks
from cellfuse.lm.fitting.optimizers import Gradient, Muon, orthogonalize
from cellfuse.lm.fitting.options import for_new_run
from cellfuse.lm.fitting.sampled_softmax import NegativeSampler, estimate_full
from cellfuse.lm.fitting.schedule import LRSchedule
from cellfuse.lm.fitting.step import TrainStep

CPU = torch.device("cpu")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(numbered_sentences(200), encoding="utf-8")
    return tmp_path / "text.txt"


def network_of(**fields):
    sizes = {"vocab_size": 60, "hidden_size": 5, "num_layers": 1, "batch_size": 3, "num_steps": 4}
    return lm.Network(lm.Config(**sizes | fields)).initialize().double()


def test_the_draw_stands_for_the_whole_vocabulary_whatever_the_text_holds():
    counts, topic = 5000.0 / torch.arange(1, 501), torch.arange(490, 500)
    sampler, stood_for = NegativeSampler(counts, 100, seed=0), torch.zeros(500)
    for tokens in torch.multinomial(counts + 1, 2000 * 30, True).view(2000, 30):
        ids, drawn, inclusion, places = sampler(tokens := torch.cat([tokens, topic]))
        assert len(ids.unique()) == 100 and torch.equal(ids[places[tokens]], tokens)
        stood_for[ids] += drawn / inclusion / 2000
    torch.testing.assert_close(stood_for.view(10, 50).mean(1), torch.ones(10), rtol=0.04, atol=0)
    assert stood_for[topic].mean() == pytest.approx(1, rel=0.04)


def test_the_estimate_counts_the_target_once():
    logits, inclusion = torch.tensor([1.0, 0.5, -1.0]), torch.tensor([0.1, 0.5, 0.25])
    estimate = estimate_full((logits - inclusion.log()).log_softmax(0)[0], inclusion[0])
    assert estimate.exp() == pytest.approx(math.e / (math.e + 2 * math.exp(0.5) + 4 / math.e))


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
@pytest.mark.parametrize("fields", [{}, {"tie_embeddings": True, "recency": True}, {"embedding_size": 0}])
def test_sampled_gradients_match_plain_autograd(optimizer, fields):
    network = network_of(softmax_samples=5, optimizer=optimizer, **fields)
    network.rnn_mode = "basic"
    step = TrainStep(network, 0, Ranks(CPU), torch.arange(60))
    step.window.copy_(window := torch.randint(12, (5, 3)))
    ids, drawn, inclusion, places = copy.deepcopy(step.sampler)(window.flatten())
    gradients = step._gradients()

    logits = F.linear(network(window[:-1])[0], network.output_weight, network.output_bias)
    logits = logits.flatten(0, 1)[:, ids] - inclusion.log()
    targets = places[window[1:].flatten()]
    competes = drawn | F.one_hot(targets, len(ids)).bool()
    (F.cross_entropy(logits.where(competes, -math.inf), targets, reduction="sum") / 3).backward()
    assert not drawn.all()
    for weight in network.parameters():
        values, rows = gradients[weight]
        dense = values if rows is None else torch.zeros_like(weight).index_add(0, rows, values)
        torch.testing.assert_close(dense, weight.grad)


def test_a_window_that_starts_a_line_starts_from_a_zero_state():
    network, window = network_of(line_resets=True), torch.randint(1, 12, (5, 3))
    network.rnn_mode, window[0, 1], window[2, 2] = "basic", 0, 0
    step = TrainStep(network, 0, Ranks(CPU))
    step.window.copy_(window)
    start = [leaf.normal_() * torch.tensor([[1], [0], [1]]) for leaf in step.state]
    _, (want,) = network(window[:-1], step.state_layout.unflatten(start))
    step()
    torch.testing.assert_close(step.state, list(want))


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_orthogonalizing_keeps_the_directions_and_evens_their_sizes(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = u.T @ orthogonalize(u * torch.logspace(-3, -4.3, 16) @ v) @ v.T
    torch.testing.assert_close(result, result.diag().diag(), rtol=0, atol=1e-4)
    assert result.diag().min() > 0.6 and result.diag().max() < 1.3
    assert not orthogonalize(torch.zeros(shape)).any()


def test_vectors_follow_adamw_and_listed_rows_follow_whole_tables():
    networks = [network_of(optimizer="muon")]
    networks.append(copy.deepcopy(networks[0]))
    listed, whole = (Muon(network, None) for network in networks)
    bias = networks[0].cell.cells[0].bias.detach().clone()
    adamw = torch.optim.AdamW([bias], 0.375, betas=(0.9, 0.998), weight_decay=0)
    for _ in range(4):
        rows, values = torch.randperm(60)[:20], torch.randn(20, 5).double()
        bias.grad = torch.randn_like(bias)
        table = Gradient(torch.zeros(60, 5).double().index_add(0, rows, values))
        for muon, network, gradient in zip(
            (listed, whole), networks, (Gradient(values, rows), table), strict=True
        ):
            gradients = {network.embedding: gradient, network.cell.cells[0].bias: Gradient(bias.grad * 2)}
            with torch.no_grad():
                muon.update(gradients, torch.tensor(0.25).double(), torch.tensor(0.5).double())
        adamw.step()
    torch.testing.assert_close(networks[0].cell.cells[0].bias.detach(), bias)
    torch.testing.assert_close(networks[0].state_dict(), networks[1].state_dict())


def test_a_row_takes_the_decay_of_the_steps_that_it_missed():
    network = network_of(optimizer="muon", weight_decay=0.1)
    muon, table = Muon(network, None), network.embedding.requires_grad_(False)
    before, rate = table.clone(), torch.tensor(0.5).double()
    for rows in ([0, 1], [0], [0], [0, 1, 2]):
        muon.update({table: Gradient(table.new_zeros(len(rows), 5), torch.tensor(rows))}, rate, rate)
    torch.testing.assert_close(table[:3], before[:3] * math.exp(-4 * 0.5 * 1.5 * 0.1))
    assert torch.equal(table[3:], before[3:])


def test_schedules_fit_the_steps_that_are_affordable_but_ignore_a_step_limit():
    linear = LRSchedule(lm.Config(schedule="linear", max_max_epoch=9, max_steps=10), 500, affordable=1000)
    assert [linear.rate(step) for step in (0, 29, 200, 600, 999)] == pytest.approx(
        [1 / 30, 1, 1, 0.5, 1 / 800]
    )
    assert (linear.length, linear.last_step) == (1000, 10)
    tutorial = LRSchedule(lm.Config(), 500, affordable=130)
    assert [tutorial.rate(step) for step in (39, 40, 129)] == [1, 0.5, 0.5**9]


def sized(tokens, vocab_size, /, preset="fast", **asked):
    recipe = lm.Config(**config.PRESETS[preset] | {"tokens": "word"} | asked, vocab_size=vocab_size)
    return presets.fit(preset, recipe, asked, tokens, CPU)


def test_sizes_follow_the_text_and_the_time():
    note, book, library = sized(10_000, 800), sized(1_000_000, 10_000), sized(100_000_000, 50_000)
    assert note.max_max_epoch > book.max_max_epoch == library.max_max_epoch == 1
    assert note.keep_prob < book.keep_prob == 1
    assert note.hidden_size <= book.hidden_size < library.hidden_size
    assert (book.num_layers, sized(1_000_000, 70, tokens="char").num_layers) == (1, 2)
    brief, long = (sized(1_000_000, 10_000, "good", max_max_epoch=epochs) for epochs in (6, 24))
    assert long.weight_decay < brief.weight_decay and long.learning_rate < brief.learning_rate
    assert library.learning_rate < book.learning_rate / 10 == note.learning_rate / 10
    patient = sized(1_000_000, 10_000, minutes=10.0)
    assert patient.hidden_size > book.hidden_size and patient.max_max_epoch > 1 and patient.keep_prob < 1


def test_good_and_best_are_larger_and_longer_and_yield_to_what_was_asked_for():
    fast, good, best = (sized(1_000_000, 10_000, preset) for preset in ("fast", "good", "best"))
    for less, more in ((fast, good), (good, best)):
        assert more.hidden_size > less.hidden_size and more.max_max_epoch > less.max_max_epoch
        assert more.keep_prob < less.keep_prob and more.state_keep_prob < less.state_keep_prob
    assert (good.cell, good.recency, fast.cell, fast.recency) == (
        "MogrifierLSTMCell",
        True,
        "BasicLSTMCell",
        False,
    )
    for asked in (
        {"cell": "gru"},
        {"num_layers": 2},
        {"embedding_size": 9},
        {"tie_embeddings": False},
        {"rnn_mode": "basic"},
        {"tokens": "char"},
    ):
        recipe = sized(10_000, 80, "good", **asked)
        lm.Network(recipe)
        assert (recipe.cell == good.cell) == (recipe.state_keep_prob < 1) == ("cell" not in asked)
    with pytest.raises(ValueError, match="only a plain LSTM"):
        sized(10_000, 80, "good", rnn_mode="cudnn")


@pytest.mark.parametrize("recency", [False, True])
def test_state_dropout_spares_the_memory_and_keeps_one_mask_for_a_window(recency):
    network = network_of(state_keep_prob=0.5, tie_embeddings=True, recency=recency)
    network.rnn_mode, ids = "basic", torch.randint(60, (4, 3))
    got, (end,) = network(ids)
    mask = 2 * ((end.cell if recency else end).h != 0)
    assert mask.any() and not mask.all()
    (state,) = network.zero_state(3)
    for x, y in zip(network.embed(ids), got, strict=True):
        want, state = network.cell.cells[0](x, state)
        torch.testing.assert_close(y, want)
        lstm = state.cell if recency else state
        lstm = lstm._replace(h=lstm.h * mask)
        state = state._replace(cell=lstm) if recency else lstm
    assert torch.equal(network.eval()(ids)[0], network(ids)[0])
    with pytest.raises(ValueError, match="state_keep_prob needs"):
        network_of(state_keep_prob=0.5, cell="gru")


def test_good_resumes_bit_for_bit_and_scores_like_the_plain_loop(text, tmp_path):
    options = FAST | {"preset": "good", "keep_prob": 0.8, "precision": "float32", "epochs": 4}
    options["cell_args"] = {"rank": 3}
    *_, last = lm.train(text, tmp_path / "whole", **options)
    lm.train(text, tmp_path / "parts", max_steps=25, **options)
    lm.train(text, tmp_path / "parts", resume=True, **options)
    assert storage.read_config(tmp_path / "parts").cell_args == {"rounds": 4, "rank": 3}
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")
    model, lines = lm.load(tmp_path / "whole"), ["3 the crow sees snow", "3 the crow", ""]
    assert model.score(lines) == pytest.approx([line_log_prob(model, line) for line in lines], rel=1e-5)
    assert last["test"] < 20  # unigrams give 31


def test_gradient_descent_on_goods_cell_is_clipped_harder(text, tmp_path):
    brief = {"hidden_size": 8, "max_steps": 1, "rnn_mode": "basic"}
    lm.train(text, tmp_path / "new", "good", optimizer="sgd", **brief)
    lm.train(text, tmp_path / "tuned", "small", init_from=tmp_path / "new", **brief)
    assert [storage.read_config(tmp_path / name).max_grad_norm for name in ("new", "tuned")] == [1, 1]


def test_steps_of_one_token(text, tmp_path):
    first, second, _ = lm.train(
        text, tmp_path / "run", **FAST | {"num_steps": 1, "batch_size": 50, "epochs": 2}
    )
    assert second["train"] < first["train"]


def test_sizing_leaves_what_was_asked_for():
    asked = {"hidden_size": 7, "embedding_size": 3, "batch_size": 5, "keep_prob": 1.0, "precision": "float16"}
    recipe = sized(10_000, 800, **asked)
    assert {name: getattr(recipe, name) for name in asked} == asked and not recipe.tie_embeddings
    assert not sized(10_000, 800, cell="LSTMCell", cell_args={"num_proj": 4}).tie_embeddings
    assert sized(10_000, 80, tokens="char", tie_embeddings=True).embedding_size is None


def test_another_optimizer_brings_its_own_rate():
    assert for_new_run("small", {"optimizer": "muon"}).learning_rate == 0.03
    plain = for_new_run("fast", {"optimizer": "sgd"})
    assert (plain.learning_rate, presets.fit("fast", plain, (), 10_000, CPU).weight_decay) == (1, 0)


def test_bfloat16_only_where_the_processor_has_it(monkeypatch):
    from cellfuse.codegen.llvm import target

    monkeypatch.setattr(target, "current", lambda: target.NAMED["avx2"])
    assert sized(10_000, 800).precision == "float32"


@pytest.mark.parametrize("cell", config.BUILT_IN_CELLS)
def test_every_cell_learns(tmp_path, cell):
    (tmp_path / "text.txt").write_text(sentences(200), encoding="utf-8")
    options = FAST | {"cell": cell, "rnn_mode": "basic", "epochs": 2}
    assert lm.train(tmp_path / "text.txt", tmp_path / "run", **options)[-1]["test"] < 5  # unigrams give 17


def test_a_short_text_needs_no_options_and_no_torch_compiler(tmp_path):
    (tmp_path / "text.txt").write_text(sentences(12), encoding="utf-8")
    code = "import sys, cellfuse.lm as lm; lm.train('text.txt', 'run')"
    code += "; print('torch._dynamo' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.endswith("False\n")


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in steps, each of `pace` seconds."""
    state, take_step = {"now": 0.0, "pace": lambda _now: 0.1}, TrainStep.__call__

    def timed(step):
        state["now"] += state["pace"](state["now"])
        take_step(step)

    monkeypatch.setattr(time, "perf_counter", lambda: state.update(now=state["now"] + 1e-6) or state["now"])
    monkeypatch.setattr(TrainStep, "__call__", timed)
    return state


@pytest.mark.parametrize("preset", ["fast", "small"])
@pytest.mark.parametrize("later_pace", [0.1, 0.3])
def test_minutes_fit_the_run_and_its_schedule(text, tmp_path, clock, preset, later_pace):
    clock["pace"] = lambda now: 0.1 if now < 6 else later_pace
    options = FAST | {"preset": preset, "epochs": 13, "minutes": 0.2}
    *epochs, last = lm.train(text, tmp_path / "run", **options)
    assert 9 < last["elapsed_s"] <= 12
    assert epochs[-1]["lr"] < storage.read_config(tmp_path / "run").learning_rate / 20


def test_a_long_run_that_slows_a_little_still_ends_in_time(text, tmp_path, clock):
    clock["pace"] = lambda now: 4.0 if now < 200 else 4.16
    *_, last = lm.train(text, tmp_path / "run", **FAST | {"epochs": 40, "minutes": 10})
    assert 590 < last["elapsed_s"] <= 600


def test_a_resumed_run_keeps_what_the_clock_decided(text, tmp_path, clock):
    options = FAST | {"epochs": 13, "minutes": 0.2}
    lm.train(text, tmp_path / "whole", **options)
    lm.train(text, tmp_path / "parts", max_steps=40, **options)
    clock["pace"] = lambda _now: 0.01
    lm.train(text, tmp_path / "parts", resume=True, **options)
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")
    with pytest.raises(ValueError, match="Raise --minutes too"):
        lm.train(text, tmp_path / "parts", resume=True, epochs=20)
    lm.train(text, tmp_path / "parts", resume=True, minutes=0.3)
    steps = [Checkpoint.read(tmp_path / name).progress.step for name in ("whole", "parts")]
    assert steps[1] > steps[0] + 100


def test_minutes_that_are_over_at_once_still_give_a_model(text, tmp_path):
    assert main(["train", text, "--out", tmp_path / "run", "--preset=fast", "--minutes=0.0001"]) == 0
    assert lm.load(tmp_path / "run").evaluate(text).perplexity < 100


def test_fine_tuning_is_sized_for_the_new_text(text, tmp_path):
    base = {"batch_size": 50, "epochs": 40, "max_steps": 30, "learning_rate": 0.03}
    lm.train(text, tmp_path / "base", **FAST | base)
    (more := tmp_path / "more.txt").write_text("the crow sees snow\n" * 40)
    *_, last = lm.train(more, tmp_path / "tuned", init_from=tmp_path / "base")
    recipe = storage.read_config(tmp_path / "tuned")
    assert (recipe.hidden_size, recipe.batch_size, recipe.max_max_epoch) == (8, 4, 12)
    assert recipe.learning_rate == 0.003
    assert last["test"] < lm.load(tmp_path / "base").evaluate(more).perplexity / 2


def test_fine_tuning_leaves_no_worse_a_model(text, tmp_path, capsys):
    lm.train(text, tmp_path / "base", **FAST | {"epochs": 3, "keep_prob": 1.0})
    lm.train(
        text, tmp_path / "tuned", init_from=tmp_path / "base", learning_rate=5.0, epochs=40, max_steps=20
    )
    assert "no epoch did better" in capsys.readouterr().out
    base, tuned = (lm.load(tmp_path / name) for name in ("base", "tuned"))
    assert tuned.score("the crow") == base.score("the crow") and tuned.config.keep_prob >= 0.75


def test_a_shorter_schedule_rewrites_no_past_rate(text, tmp_path):
    before = lm.train(text, tmp_path / "run", **FAST | {"epochs": 13, "max_steps": 101})
    after = lm.train(text, tmp_path / "run", resume=True, epochs=1, quiet=True)
    assert after[-2]["lr"] == before[-2]["lr"] > 0
