"""What a run shows: progress, results, TensorBoard scalars and the learning curve."""

import io
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...files import atomic
from .. import file_names, storage
from ..data.corpus import Corpus
from ..data.holdout import Overlap

_SECONDS_BETWEEN_LINES = 10
_STEPS_BETWEEN_SCALARS = 50


class _Bar(tqdm):
    monitor_interval = 0  # beside its thread no CUDA graph would be captured


class Report:
    """Results go to standard output and progress to standard error. With no folder, nothing is written."""

    def __init__(self, folder: Path | None, quiet: bool, first_step: int, last_step: int, words: int) -> None:
        self.folder, self.quiet, self.words = folder, quiet or folder is None, words  # words in a step
        self.last_step, self.printed = last_step, time.perf_counter()
        self.first: tuple[int, float] | None = None  # the step and time of the first report
        self.logged_step, self.unlogged_loss = first_step, 0.0
        self.bar: Any = None
        self.first_step = first_step
        self.events: Any = None
        self.unwritten: list[dict[str, Any]] = []  # TensorBoard's events, until `open_events`

    def open_events(self) -> None:
        """Start writing for TensorBoard, which has to wait until the folder holds no other run."""
        if self.folder is None or self.events is not None:
            return
        # The summary writer's thread would swallow a full disk, and then block its caller.
        from tensorboardX.event_file_writer import EventsWriter

        # It would take a relative path such as gs:1 for the address of a bucket.
        (folder := self.folder.absolute() / file_names.EVENTS).mkdir(exist_ok=True)
        self.events = EventsWriter(str(folder / "events"), f".{self.first_step}")
        # Makes TensorBoard forget what a killed run logged after its last checkpoint.
        self.unwritten.insert(0, {"step": self.first_step + 1, "session_log": {"status": "START"}})
        self._write_events()

    def say(self, line: str) -> None:
        if not self.quiet:
            self._close_bar()
            print(line, flush=True)

    def progress(self, step: int, new_loss: float, learning_rate: float, status: Mapping[str, Any]) -> None:
        """`new_loss` is the nats since the last call; `status` has the epoch's metrics so far."""
        self.unlogged_loss += new_loss
        if step - self.logged_step >= _STEPS_BETWEEN_SCALARS:
            self._log_training(step, learning_rate)
        if self.quiet:
            return
        now = time.perf_counter()
        if self.first is None:  # the pace is taken from here on, as the first steps compile
            self.first = step, now
            return
        left = (self.last_step - step) * (now - self.first[1]) / (step - self.first[0])
        text = (
            f"epoch {status['epoch']}  perplexity {status['train']:,.1f}  "
            f"{status['words_per_s']:,} words/s  {tqdm.format_interval(left)} left"
        )
        with suppress(OSError):  # a closed terminal must not end the run before it has saved
            self._show(step, text, now)

    def _show(self, step: int, text: str, now: float) -> None:
        if sys.stderr.isatty():
            if self.bar is None:
                layout = "{percentage:3.0f}%|{bar}| {desc}"
                self.bar = _Bar(None, text, self.last_step, leave=False, initial=step, bar_format=layout)
            self.bar.total = self.last_step  # a time budget moves it
            self.bar.set_description_str(text, refresh=False)
            self.bar.update(step - self.bar.n)
        elif now - self.printed >= _SECONDS_BETWEEN_LINES or step == self.last_step:
            print(f"step {step:,}/{self.last_step:,}  {text}", file=sys.stderr, flush=True)
            self.printed = now

    def epoch(self, step: int, line: Mapping[str, Any]) -> None:
        self._log_training(step, line["lr"])
        self._log(step, {"Validation Loss": math.log(line["valid"])})
        self.say(
            f"epoch {line['epoch']}  lr {line['lr']:.3g}  train {line['train']:.2f}  "
            f"valid {line['valid']:.2f}  {line['words_per_s']:,} words/s  "
            + tqdm.format_interval(line["elapsed_s"])
        )

    def _log_training(self, step: int, learning_rate: float) -> None:
        if step > self.logged_step:
            loss = self.unlogged_loss / ((step - self.logged_step) * self.words)
            self._log(step, {"Training Loss": loss, "Learning Rate": learning_rate})
            self.logged_step, self.unlogged_loss = step, 0.0

    def _log(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        if self.folder is not None:
            self.unwritten.append({"step": step, "summary": {"value": values}})
            self._write_events()

    def _write_events(self) -> None:
        if self.events is not None:
            from tensorboardX.proto.event_pb2 import Event

            for fields in self.unwritten:
                self.events.write_event(Event(wall_time=time.time(), **fields))
            self.unwritten.clear()
            self.events.flush()

    def _close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def close(self) -> None:
        self._close_bar()
        if self.events is not None:
            self.events.close()


def describe_corpus(corpus: Corpus, overlaps: Mapping[str, Overlap]) -> str:
    """The tokens that were chosen, and whatever would make a perplexity look better than it is."""
    sizes = ", ".join(f"{s} {len(ids):,} ({corpus.unknown[s]:,} unknown)" for s, ids in corpus.ids.items())
    reason = f", because {corpus.reason}" if corpus.reason else ""
    lines = [f"tokens: {corpus.tokenizer.kind}{reason}; {sizes}; vocabulary {len(corpus.tokenizer):,}"]
    if corpus.origin:
        lines.append(corpus.origin)
    if any(overlap.repeated for overlap in overlaps.values()):
        counts = ", ".join(
            f"{split} {repeated:,} of {total:,} ({share:.1%} of its tokens)"
            for split, (repeated, total, share) in overlaps.items()
        )
        lines.append(f"held-out lines that also occur in the training text: {counts}")
    if any(overlap.share > 0.1 for overlap in overlaps.values()):
        lines.append("warning: so many repeated lines make the perplexities too low for new text")
    if (share := corpus.unknown_share("test")) > 1 / 3:
        lines.append(
            f"warning: {share:.0%} of the test tokens are unknown, line ends aside, "
            "so the perplexity says little"
        )
    return "\n".join(lines)


def write_metrics(folder: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    storage.write_text(folder / file_names.METRICS, "".join(json.dumps(line) + "\n" for line in lines))


def draw_curve(folder: Path, epochs: Sequence[Mapping[str, Any]]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter, MaxNLocator

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="epoch", ylabel="perplexity", yscale="log")
    for split in ("train", "valid"):
        axes.plot([line["epoch"] for line in epochs], [line[split] for line in epochs], "o-", label=split)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    with atomic(folder / file_names.CURVE) as partial:
        partial.write_bytes(picture.getvalue())
