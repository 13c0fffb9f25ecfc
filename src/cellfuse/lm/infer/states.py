"""Incremental states for decoders."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from .cache import History
from .prefixes import take_rows
from .runner import Ids, Runner


class States:
    """A batch of histories. It never changes, so a search may keep, fork and reorder it freely.

    `states[rows]` picks rows, repeats allowed; `states.advance(ids)` appends a token to each.
    """

    def __init__(self, runner: Runner, state: Any, features: Tensor, history: History | None) -> None:
        self._runner, self._state, self._features, self._history = runner, state, features, history

    @classmethod
    def after(cls, runner: Runner, histories: Sequence[Ids]) -> "States":
        """The states that `histories`, none of them empty, leave when read from a zero state."""
        count, lengths = len(histories), np.array([len(ids) for ids in histories], np.int64)
        if count * lengths.max(initial=0) > 4 * lengths.sum() + runner.window:  # mostly padding
            long = lengths > 2 * lengths.mean()
            groups = [np.flatnonzero(~long), np.flatnonzero(long)]
            parts = [cls.after(runner, [histories[row] for row in rows.tolist()]) for rows in groups]
            return cls.concat(parts)[np.concatenate(groups).argsort()]
        state, last = runner.zero_state(count), runner.weight.new_empty(count, runner.weight.shape[1])
        window = max(1, runner.window // max(count, 1))
        cache = runner.cache
        remembered = [History.empty(last[:1])] * count if cache else []
        for at in range(0, lengths.max(initial=0), window):
            steps = (lengths - at).clip(0, window)
            ids, live = np.zeros((steps.max(), count), np.int64), np.flatnonzero(steps)
            for row in live.tolist():
                ids[: steps[row], row] = histories[row][at : at + window]
            features, state = runner.run(ids, state, steps)
            rows = runner.tensor(live)
            last[rows] = features[runner.tensor(steps[live] - 1), rows]
            for row in live.tolist() if cache else ():
                following = runner.tensor(histories[row][at + 1 : at + window + 1])[None]
                keys = features[None, : following.shape[1], row]
                remembered[row] = cache.extended(remembered[row], keys, following)  # type: ignore[union-attr]
        return cls(
            runner, state, last, History.concat(remembered or [History.empty(last)]) if cache else None
        )

    @classmethod
    def concat(cls, batches: Sequence["States"]) -> "States":
        """The rows of several batches of one model, as one batch."""
        if not batches or any(batch._runner is not batches[0]._runner for batch in batches):
            raise ValueError("concat needs one or more batches of states, all from the same loaded model.")
        state = optree.tree_map(lambda *parts: torch.cat(parts), *(batch._state for batch in batches))
        features, histories = (
            torch.cat([b._features for b in batches]),
            [b._history for b in batches if b._history],
        )
        return cls(batches[0]._runner, state, features, History.concat(histories) if histories else None)

    def __len__(self) -> int:
        return len(self._features)

    def __getitem__(self, rows: Any) -> "States":
        # Checked on the host, because an index out of range on a GPU ends the process.
        picked = self._runner.tensor(np.atleast_1d(np.arange(len(self))[_on_host(rows)]).copy())
        return States(self._runner, *take_rows((self._state, self._features, self._history), picked))

    def logits(self) -> Tensor:
        """`[B, V]`: `log_probs` before normalising, in a new tensor."""
        logits, cache = self._runner.logits(self._features), self._runner.cache
        return cache.mixed(logits, self._features, self._history) if cache and self._history else logits

    @cached_property
    def log_probs(self) -> Tensor:
        """`[B, V]`: the log-probability of each next token, in nats, on the model's device."""
        logits = self.logits()
        return torch.log_softmax(logits, 1, out=logits)

    def advance(self, ids: Any) -> "States":
        """The states after one more token in each row."""
        ids, vocab = np.array(_on_host(ids), ndmin=1), len(self._runner.bias)
        if ids.shape != (len(self),) or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(
                f"Expected {len(self)} token ids, one per row; got {ids.dtype} {list(ids.shape)}. "
                "To fork a row, repeat it first: states[[0, 0]]. model.encode(text) gives ids."
            )
        if not ids.size:
            return self
        if min(listed := ids.tolist()) < 0 or max(listed) >= vocab:
            raise ValueError(f"Token ids lie in 0..{vocab - 1}; got {ids.min()}..{ids.max()}.")
        runner, ids, history = self._runner, ids.astype(np.int64, copy=False), self._history
        features, state = runner.run(ids[None], self._state)
        if runner.cache and history:
            history = runner.cache.extended(history, self._features[:, None], runner.tensor(ids[:, None]))
        return States(runner, state, features[0], history)


def _on_host(values: Any) -> Any:
    return values.cpu().numpy() if isinstance(values, Tensor) else values
