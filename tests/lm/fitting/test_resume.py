"""Runs that are stopped, killed, fail, or are spread over several processes."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import filelock
import pytest
import safetensors.numpy
import torch
from toy_text import FAST, TINY, assert_same_weights, flags, numbered_sentences, sentences, weights

from cellfuse import lm
from cellfuse.lm import storage
from cellfuse.lm.fitting import distributed as ranks
from cellfuse.lm.fitting.checkpoint import Checkpoint
from cellfuse.lm.fitting.report import Report
from cellfuse.lm.fitting.step import TrainStep

RECIPE = TINY | {"epochs": 3, "max_epoch": 1, "keep_prob": 0.7, "max_grad_norm": 0.5}  # 10 steps an epoch


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(sentences(40), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def unbroken(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    lm.train(text, folder, **RECIPE)
    return folder


def results(folder):
    keys = ("epoch", "lr", "train", "valid", "test")
    return [line[key] for line in storage.read_metrics(folder) for key in keys if key in line]


def assert_same_run(one, other):
    assert_same_weights(one, other)
    assert_same_weights(one / "best", other / "best")
    assert results(one) == results(other)


def at_call(monkeypatch, owner, name, number, action):
    """Run `action` on the arguments just before call `number` of a function."""
    original, calls = getattr(owner, name), count(1)

    def patched(*arguments):
        if next(calls) == number:
            action(*arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, patched)


def raising(error):
    def action(*_):
        raise error

    return action


@pytest.mark.parametrize("steps", [0, 4, 10, 30])
def test_resume_after_a_step_limit(text, unbroken, tmp_path, steps):
    lm.train(text, tmp_path, max_steps=steps, **RECIPE)
    cut_short = results(tmp_path)
    lm.train(text, tmp_path, resume=True, max_steps=steps)
    assert results(tmp_path) == cut_short
    lm.train(text, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("fields", [{"precision": "float16"}, {"tokens": "bpe", "vocab_size": 500}])
def test_resume_with_more_epochs(text, tmp_path, fields):
    lm.train(text, tmp_path / "whole", **RECIPE | fields)
    lm.train(text, tmp_path / "parts", **RECIPE | fields | {"epochs": 1})
    lm.train(text, tmp_path / "parts", resume=True, **RECIPE | fields)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("fields", [{}, {"precision": "float16", "tie_embeddings": False, "cell": "gru"}])
def test_the_fast_recipe_resumes(tmp_path, fields):
    (text := tmp_path / "text.txt").write_text(numbered_sentences(130), encoding="utf-8")
    recipe = FAST | fields | {"epochs": 2}
    lm.train(text, tmp_path / "whole", **recipe)
    lm.train(text, tmp_path / "parts", max_steps=14, **recipe)
    assert "sampler.phases" in Checkpoint.read(tmp_path / "parts").step_state
    lm.train(text, tmp_path / "parts", resume=True, **recipe)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_run_on_the_cpu_resumes_there_beside_a_gpu(text, unbroken, tmp_path, monkeypatch):
    lm.train(text, tmp_path, max_steps=4, **RECIPE)
    monkeypatch.setattr(ranks, "pick_device", lambda name: torch.device("cuda" if name == "auto" else name))
    lm.train(text, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("names", [["SIGINT"], ["SIGTERM"], ["SIGHUP", "SIGHUP"]])
def test_a_signal_saves_at_once(text, unbroken, tmp_path, monkeypatch, request, names):
    def close_terminal(_):
        monkeypatch.setattr(Report, "_show", raising(OSError(errno.EIO, "Input/output error")))
        for name in names:
            signal.raise_signal(getattr(signal, name))

    hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, hangup))
    handler = signal.getsignal(signal.SIGINT)
    at_call(monkeypatch, TrainStep, "__call__", 14, close_terminal)
    with pytest.raises(KeyboardInterrupt):
        lm.train(text, tmp_path, **RECIPE)
    assert Checkpoint.read(tmp_path).progress.step == 14
    assert signal.getsignal(signal.SIGINT) is handler
    lm.train(text, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("rename", range(1, 13))
def test_dying_before_any_rename_loses_nothing(text, unbroken, tmp_path, monkeypatch, rename):
    at_call(monkeypatch, Path, "replace", rename, raising(Killed))
    with pytest.raises(Killed):
        lm.train(text, tmp_path, **RECIPE)
    lm.train(text, tmp_path, resume=True, **RECIPE)
    assert_same_run(tmp_path, unbroken)


def test_kill_9(text, unbroken, tmp_path):
    command = [sys.executable, "-m", "cellfuse", "train", text, "--out", tmp_path, "--checkpoint-seconds=0"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen([*command, *flags(**RECIPE)], env=environment) as process:
        while not (tmp_path / "best").exists() and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    storage.read(tmp_path)
    lm.train(text, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


def test_a_full_disk_leaves_the_last_good_files(text, unbroken, tmp_path, monkeypatch):
    def fill_up(_tensors, path, _metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    at_call(monkeypatch, safetensors.numpy, "save_file", 5, fill_up)
    with pytest.raises(OSError, match=r"No space left on device.*intact"):
        lm.train(text, tmp_path, **RECIPE)
    assert not list(tmp_path.rglob("*.partial"))
    assert_same_weights(tmp_path, tmp_path / "best")
    lm.train(text, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    "poison",
    [lambda step: step.state[0].fill_(torch.nan), lambda step: step.learning_rate.fill_(torch.inf)],
    ids=["loss", "update"],
)
def test_a_non_finite_step_reaches_no_file(text, unbroken, tmp_path, monkeypatch, poison):
    at_call(monkeypatch, TrainStep, "__call__", 14, poison)
    with pytest.raises(FloatingPointError, match=r"by step 14.*as of step 13"):
        lm.train(text, tmp_path, checkpoint_seconds=0, **RECIPE)
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())
    lm.train(text, tmp_path, resume=True)
    assert_same_run(tmp_path, unbroken)


def test_a_run_that_diverged_at_once_does_not_block_its_folder(text, unbroken, tmp_path):
    with pytest.raises(FloatingPointError):
        lm.train(text, tmp_path, learning_rate=1e30, **RECIPE)
    lm.train(text, tmp_path, **RECIPE)
    assert_same_run(tmp_path, unbroken)


def test_resume_refuses_another_text_model_or_writer(text, unbroken, tmp_path):
    (tmp_path / "other.txt").write_text(sentences(40, seed=1), encoding="utf-8")
    with pytest.raises(ValueError, match="not the text"):
        lm.train(tmp_path / "other.txt", unbroken, resume=True)
    with pytest.raises(ValueError, match="cannot change batch_size from 4 to 2"):
        lm.train(text, unbroken, resume=True, batch_size=2)
    with pytest.raises(ValueError, match="cannot resume as medium"):
        lm.train(text, unbroken, "medium", resume=True)
    with filelock.FileLock(unbroken / ".lock"), pytest.raises(FileExistsError, match="Another run"):
        lm.train(text, unbroken, resume=True)


def test_resume_reads_as_the_run_did_and_refuses_another_validation_text(tmp_path):
    for seed, split in enumerate(["train", "valid", "test"]):
        (tmp_path / f"{split}.csv").write_text("Body\n" + sentences(20, seed), encoding="cp1252")
    lm.train(tmp_path, tmp_path / "run", column="body", encoding="cp1252", max_steps=1, **TINY)
    lm.train(tmp_path, tmp_path / "run", resume=True, tokens="auto", max_steps=2)
    (tmp_path / "valid.csv").write_text("Body\nthe crow\n")
    with pytest.raises(ValueError, match="not the text that the run was validated on"):
        lm.train(tmp_path, tmp_path / "run", resume=True)


RANKS_SCRIPT = """
import atexit, json, sys, weakref
from pathlib import Path
import torch.distributed as dist
from cellfuse import lm
from cellfuse.lm.fitting import loop

loop.draw_curve = lambda *_: None
atexit.register(lambda: Path(f"group-{rank}").write_text("alive" if group() else "gone"))
for out, options in json.loads(sys.argv[2]):
    lm.train(options.pop("text", sys.argv[1]), out, quiet=True, **options)
    dist.barrier()
rank, group = dist.get_rank(), weakref.ref(dist.group.WORLD)
"""


def test_two_ranks_train_as_one_process_does(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = RECIPE | {"keep_prob": 1.0, "max_grad_norm": 0.05}  # every step is clipped, so the norm counts
    tied = plain | {"tie_embeddings": True, "context": "sentence"}
    Path("wide.txt").write_text(numbered_sentences(130), encoding="utf-8")
    fast = FAST | {"keep_prob": 1.0, "precision": "float32"}
    runs = [
        ("fast", fast | {"text": "wide.txt"}),
        ("timed", fast | {"text": "wide.txt", "minutes": 0.001, "epochs": 40}),
        ("plain", plain),
        ("tied", tied),
        ("handed-over", plain | {"max_steps": 14}),
        ("whole", RECIPE),
        ("parts", RECIPE | {"max_steps": 14}),
        ("parts", {"resume": True, "device": "cpu"}),
    ]
    Path("ranks.py").write_text(RANKS_SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", "ranks.py", text, json.dumps(runs)], check=True, timeout=200
    )

    assert [Path(f"group-{rank}").read_text() for rank in (0, 1)] == ["gone", "gone"]  # with its threads
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    lm.train(text, "handed-over", resume=True, device="cpu")
    lm.train("wide.txt", "fast-alone", **fast)
    assert_same_weights(tmp_path / "fast", tmp_path / "fast-alone", 1e-5)
    assert Checkpoint.read(tmp_path / "timed").progress.affordable == 2
    lm.train(text, "plain-alone", **plain)
    lm.train(text, "tied-alone", **tied)
    for both, alone in [("plain", "plain-alone"), ("handed-over", "plain-alone"), ("tied", "tied-alone")]:
        assert_same_weights(tmp_path / both, tmp_path / alone, 1e-6)
        assert results(both) == pytest.approx(results(alone), rel=1e-5)
