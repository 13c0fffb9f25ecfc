"""The training loop: epochs of steps, validation and checkpoints."""

import math
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.softmax_loss import token_log_probabilities
from ..data.corpus import Corpus, batch_rows
from ..data.holdout import StoredIds, count_overlap
from ..infer.evaluation import stream_loss, stream_losses
from .budget import Budget
from .calibration import MOST_TOKENS, calibrate, calibrated
from .checkpoint import Checkpoint, Progress
from .cuda_graph import capture
from .report import Report, describe_corpus, draw_curve, write_metrics
from .run_folder import RunFolder
from .schedule import LRSchedule
from .step import TrainStep

_STEPS_BETWEEN_READS = {"cpu": 1, "cuda": 50}  # reading the loss makes the host wait for the device
_WINDOWS_PER_UPLOAD = 250
_VALIDATION_TOKENS = 2048
_LARGEST_LOSS = 700  # nats a token, beyond which the perplexity is no longer a finite number


@dataclass
class Trainer:
    step: TrainStep
    corpus: Corpus
    progress: Progress
    folder: RunFolder
    checkpoint_seconds: float
    quiet: bool
    began: float  # by `perf_counter`

    def __post_init__(self) -> None:
        self.network, self.config, self.ranks = self.step.network, self.step.config, self.step.ranks
        self.rows = self._rows_of("train")
        self.epoch_steps = (self.rows.shape[1] - 1) // self.config.num_steps
        self.step_words = self.config.batch_size * self.config.num_steps
        self.schedule = LRSchedule(self.config, self.epoch_steps, self.progress.affordable)
        self.budget: Budget | None = None
        self.best_weights: Mapping[str, Tensor] = {}  # kept only if they are to be the run's model
        self.began -= self.progress.elapsed_s  # the time spent before a resume counts
        self.saved_at, self.saved_step = time.perf_counter(), self.progress.step

    @property
    def last_step(self) -> int:
        return self.schedule.last_step

    def claim_folder(self, trained: bool) -> None:
        """Begin a new run, which has to beat weights that are `trained`. Every process must call it."""
        if trained and self.progress.keep_best:
            self.progress.first_valid = self._validate()
            self._keep_if_best(self.progress.first_valid)
        checkpoint = self._checkpoint()
        if self.ranks.is_main:
            self.folder.claim(checkpoint)

    def run(self) -> list[dict[str, Any]]:
        """Train to the last step, test, and return the lines of metrics.jsonl."""
        progress, folder = self.progress, self.folder.path if self.ranks.is_main else None
        overlaps = count_overlap(self.corpus.ids, self.step.eos_id)
        self.report = Report(folder, self.quiet, progress.step, self.last_step, self.step_words)
        with closing(self.report):
            if not self.folder.holds_old_model:
                self.report.open_events()
            with _deferred_interrupts() as interrupt:
                self.report.say(f"{describe_corpus(self.corpus, overlaps)}\n{self._describe_model()}")
                if progress.step < self.last_step:
                    lines = self._train(interrupt)
                elif progress.step % self.epoch_steps:  # resumed where a limit had cut an epoch short
                    lines = self._finish_epoch()
                else:
                    self._save(lines := progress.epochs)
            if folder is None:
                return lines
            lines = [*lines, self._test() | {"test_lines_in_train": overlaps["test"].repeated}]
            write_metrics(folder, lines)
            draw_curve(folder, lines[:-1])
            which = (
                f", with the weights that gave valid {progress.best_valid:.2f}" if self.best_weights else ""
            )
            if self.best_weights and progress.best_valid == progress.first_valid:
                which += " before fine-tuning, as no epoch did better"
            if uncached := lines[-1].get("test_without_cache"):
                which = f" ({uncached:.2f} without the cache){which}"
            self.report.say(f"test perplexity {lines[-1]['test']:.2f}{which}; the model is in {folder}")
            return lines

    def _train(self, interrupt: threading.Event) -> list[dict[str, Any]]:
        progress, take_step = self.progress, capture(self.step)
        if self.config.minutes is not None and progress.affordable is None:
            self.budget = self._budget(60 * self.config.minutes)
        while progress.step < self.last_step:
            interrupted = self._train_epoch(take_step, interrupt)
            if interrupted and progress.step % self.epoch_steps:
                self._save(progress.epochs)
            else:
                lines = self._finish_epoch()
            if interrupted:
                with suppress(OSError):  # the terminal may be gone
                    self.report.say(f"Stopped and saved at step {progress.step:,}. Add --resume to go on.")
                raise KeyboardInterrupt
        return lines

    def _train_epoch(self, take_step: Callable[[], None], interrupt: threading.Event) -> bool:
        """Take steps to the end of the epoch under way, or to the last step. Returns whether interrupted."""
        progress, step, device = self.progress, self.step, self.ranks.device
        done, read_at = progress.step % self.epoch_steps, progress.step
        if done == 0:
            progress.epoch_loss = progress.epoch_seconds = 0.0
            step.restart()
        self.network.train()
        generator = (
            torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        )
        clock = time.perf_counter()
        for window in self._windows(done, self.epoch_steps):
            # Seeded afresh, so that a resumed run draws the same masks without any generator's state on disk.
            generator.manual_seed(
                zlib.crc32(f"{self.config.seed} {progress.step} {self.ranks.rank}".encode())
            )
            step.window.copy_(window)
            step.learning_rate.fill_(rate := self.schedule.rate(progress.step))
            take_step()
            progress.step, progress.rate, done = progress.step + 1, rate, done + 1
            over = done == self.epoch_steps or progress.step == self.last_step
            if done % _STEPS_BETWEEN_READS[device.type] and not over:
                continue

            # Summed with the loss, so that all processes save and stop at the same step.
            due = time.perf_counter() - self.saved_at >= self.checkpoint_seconds
            flags = step.loss.new_tensor([due, interrupt.is_set()])
            loss, due, interrupted = self.ranks.sum(torch.cat([step.loss[None], flags])).tolist()
            step.loss.zero_()
            progress.epoch_loss += loss
            progress.epoch_seconds += (seconds := time.perf_counter() - clock)
            planned = self._plan(progress.step - read_at, seconds)
            self.report.progress(progress.step, loss, rate, self._epoch_so_far())
            if interrupted or over or progress.step == self.last_step:  # which all save anyway
                break
            if due or planned:
                self._save(progress.epochs)
            clock, read_at = time.perf_counter(), progress.step
        return bool(interrupted)

    def _budget(self, seconds: float) -> Budget:
        valid, test = self.corpus.ids["valid"], self.corpus.ids["test"]

        def read() -> int:
            return stream_loss(self.network, valid[: 2 * _VALIDATION_TOKENS], eos_id=self.step.eos_id)[1]

        last = len(valid) + len(test)
        if self.config.calibrate:  # which reads a sample, and then makes the test slower
            last += 2 * min(MOST_TOKENS, 5 * len(valid)) + len(test) // 3
        return Budget(seconds, self.began, read, last, len(valid) / self.epoch_steps)

    def _plan(self, steps: int, seconds: float) -> bool:
        """Fit the run into its minutes, by the leading process's clock. Returns whether the plan changed."""
        if self.budget is None:
            return False
        progress = self.progress
        known = progress.affordable is not None
        length = self.budget.plan(progress.step, steps, seconds, self.schedule.length, known)
        if self.ranks.size > 1:
            length = int(self.ranks.gather(self.step.window.new_tensor([length or 0]))[0])
        if length:
            progress.affordable = length
            self.schedule = LRSchedule(self.config, self.epoch_steps, length)
            self.report.last_step = self.last_step
        return bool(length)

    def _windows(self, start: int, stop: int) -> Iterator[Tensor]:  # [T + 1, B]
        steps = self.config.num_steps
        for first in range(start, stop, _WINDOWS_PER_UPLOAD):
            last = min(first + _WINDOWS_PER_UPLOAD, stop)
            block = self._upload(self.rows[:, first * steps : last * steps + 1])
            yield from block.unfold(0, steps + 1, steps).transpose(1, 2)

    def _upload(self, rows: StoredIds) -> Tensor:  # [B, T] -> [T, B]
        return torch.from_numpy(rows.T.astype(np.int64, order="C")).to(self.ranks.device)

    def _rows_of(self, split: str) -> StoredIds:
        rows = batch_rows(self.corpus.ids[split], self.config.batch_size, self.config.num_steps)
        return rows[self.ranks.share(self.config.batch_size)]

    def _epoch_so_far(self) -> dict[str, Any]:
        epoch, done = divmod(self.progress.step - 1, self.epoch_steps)
        words = (done + 1) * self.step_words
        return {
            "epoch": epoch + 1,
            "lr": self.progress.rate or max(self.schedule.rate(self.progress.step - 1), 0.0),
            "train": self._perplexity(self.progress.epoch_loss, words),
            "valid": None,
            "words_per_s": round(words / self.progress.epoch_seconds),
        }

    def _finish_epoch(self) -> list[dict[str, Any]]:
        """Validate and save. A cut-short epoch gets a line too, which a resumed run replaces."""
        progress = self.progress
        line = self._epoch_so_far() | {"valid": self._validate(), "elapsed_s": self._elapsed()}
        lines = [*progress.epochs, line]
        if progress.step % self.epoch_steps == 0:
            progress.epochs = lines
        self._save(lines, self._keep_if_best(line["valid"]))
        self.report.epoch(progress.step, line)
        return lines

    def _keep_if_best(self, valid: float) -> bool:
        if improved := self.progress.best_valid is None or valid < self.progress.best_valid:
            self.progress.best_valid = valid
            if self.progress.keep_best:
                weights = self.network.state_dict()
                self.best_weights = {name: t.to("cpu", copy=True) for name, t in weights.items()}
        return improved

    @torch.no_grad()
    def _validate(self) -> float:
        """Perplexity in the tutorial's batches, or as one stream if the text is shorter than a batch."""
        network, rows = self.network.eval(), self._rows_of("valid")
        if rows.shape[1] < 2:
            return self._perplexity(*stream_loss(network, self.corpus.ids["valid"], eos_id=self.step.eos_id))
        # The state is carried on, so windows longer than the tutorial's give the same result.
        steps, state = max(1, _VALIDATION_TOKENS // len(rows)), None
        total = torch.zeros_like(self.step.loss)
        for start in range(0, rows.shape[1] - 1, steps):
            window = self._upload(rows[:, start : start + steps + 1])
            reset = window[:-1] == self.step.eos_id if self.config.context == "sentence" else None
            features, state = network(window[:-1], state, reset=reset)
            total -= token_log_probabilities(
                features.flatten(0, 1), network.output_weight, network.output_bias, window[1:].flatten()
            ).sum(dtype=total.dtype)
        return self._perplexity(self.ranks.sum(total).item(), (rows.shape[1] - 1) * self.config.batch_size)

    def _test(self) -> dict[str, Any]:
        """Of the run's model, once it is calibrated."""
        network, ids, eos_id = self.network, self.corpus.ids, self.step.eos_id
        if self.best_weights:
            network.load_state_dict(self.best_weights)
        fitted = calibrate(network.eval(), ids["valid"], eos_id) if self.config.calibrate else {}
        network.config = calibrated(self.config, fitted or self.progress.calibration)
        self.folder.save_config(network.config)
        clock = time.perf_counter()
        loss, words, uncached = stream_losses(network, ids["test"], eos_id)
        line = {"test": self._perplexity(loss, words)}
        if network.config.cache_size:
            line["test_without_cache"] = self._perplexity(uncached, words)
        return line | {
            "words_per_s": round(words / (time.perf_counter() - clock)),
            "elapsed_s": self._elapsed(),
        }

    def _perplexity(self, loss: float, words: int) -> float:
        if not loss / words < _LARGEST_LOSS:
            raise self._diverged()
        return math.exp(loss / words)

    def _diverged(self) -> FloatingPointError:
        if self.folder.holds_old_model:
            state = "still holds the old model. Try again"
        else:
            state = f"is intact as of step {self.saved_step:,}. Add --resume"
        return FloatingPointError(
            f"Training diverged by step {self.progress.step:,}: the loss is not finite. {self.folder.path} "
            f"{state} with a lower --learning-rate."
        )

    def _checkpoint(self) -> Checkpoint:
        weights, state = self.network.state_dict(), self.step.state_dict()
        return Checkpoint(
            self.config, self.corpus.tokenizer, self.progress, weights, self.best_weights, state
        )

    def _save(self, lines: list[dict[str, Any]], improved: bool = False) -> None:
        if not all(torch.stack(p.aminmax()).isfinite().all() for p in self.network.parameters()):
            raise self._diverged()
        self.progress.elapsed_s = self._elapsed()
        checkpoint = self._checkpoint()
        if self.ranks.is_main:
            self.folder.save(checkpoint, lines, improved)
            self.report.open_events()
        self.saved_at, self.saved_step = time.perf_counter(), self.progress.step

    def _elapsed(self) -> float:
        return round(time.perf_counter() - self.began, 2)

    def _describe_model(self) -> str:
        weights = sum(parameter.numel() for parameter in self.network.parameters())
        step, last = self.progress.step, self.last_step
        steps = f"steps {step:,} to {last:,}" if step <= last else f"already past step {last:,}, at {step:,}"
        return (
            f"{self.config.num_layers} × {self.config.cell}({self.config.hidden_size}), {weights:,} weights, "
            f"on {self.ranks.device}; {steps}"
        )


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Turn Ctrl-C, SIGTERM and SIGHUP into a flag, to be honoured between steps. A second acts at once."""
    flag, hangup = threading.Event(), getattr(signal, "SIGHUP", None)
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hangup and signal.getsignal(hangup) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(hangup)
    if threading.current_thread() is not threading.main_thread():
        numbers = []

    def handle(number: int, _: Any) -> None:
        if flag.is_set() and number != hangup:  # both the terminal and its shell send that
            raise KeyboardInterrupt
        flag.set()

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield flag
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if flag.is_set():
        raise KeyboardInterrupt
