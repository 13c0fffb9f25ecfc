"""Drawing text from a model."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from ..data.tokenizer import Detokenizer, Tokenizer
from ..limits import free_memory
from .healing import heal
from .runner import Floats, Ids, Runner
from .states import States


@dataclass(frozen=True)
class Sampler:
    """How tokens are drawn: temperature first, then top-k, then top-p of what is left."""

    length: int = 100  # tokens, at most
    lines: int | None = None  # stop sooner, at this many line ends
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    unk: bool = False  # whether <unk> may be drawn
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, least in {"length": 0, "lines": 1, "temperature": 0, "top_k": 1, "seed": 0}.items():
            if (value := getattr(self, name)) is not None and not least <= value < math.inf:
                raise ValueError(f"{name} must be a number from {least} up; got {value}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(
                f"top_p is the share of probability to keep, above 0 and up to 1; got {self.top_p}."
            )

    def generate(self, runner: Runner, tokenizer: Tokenizer, prompt: str, count: int) -> Iterator[list[str]]:
        """What each step adds to each of `count` continuations of `prompt`; "" after a text's end."""
        ids = np.append(tokenizer.eos_id, tokenizer.encode(prompt, "the prompt").ids)
        cached = min(len(ids) + self.length, runner.cache.size) if runner.cache else 0
        needed = count * (24 * len(tokenizer) + 12 * cached * runner.weight.shape[1])
        if count < 1 or (count > 1 and needed > free_memory(torch.device("cpu"))):
            raise ValueError(
                f"count must be at least 1, and few enough samples to fit in memory; got {count:,}."
            )
        return self._steps(runner, tokenizer, prompt, ids, count)

    def _steps(
        self, runner: Runner, tokenizer: Tokenizer, prompt: str, ids: Ids, count: int
    ) -> Iterator[list[str]]:
        random, length, after_space = np.random.default_rng(self.seed), self.length, not prompt[-1:].strip()
        if length and (endings := heal(runner, tokenizer, prompt, ids)):
            chosen = self.choose(endings.log_probs.repeat(count, 1), random)
            states = endings.states[endings.rows[chosen]].advance(endings.ids[chosen])
            yield [endings.texts[choice] for choice in chosen]
            length, after_space = length - after_space, False  # finishing a token is not drawing one
        else:
            states = States.after(runner, [ids])[np.zeros(count, np.int64)]

        rows, lines_left = list(range(count)), np.full(count, self.lines or 0)
        detokenizers = [Detokenizer(tokenizer, after_space) for _ in rows]
        banned = runner.tensor(np.array(self._banned(tokenizer), np.int64))
        for step in range(length):
            ids, added = self.choose(states.logits().index_fill_(1, banned, -math.inf), random), [""] * count
            for row, token in zip(rows, ids.tolist(), strict=True):
                added[row] = detokenizers[row](token)
            yield added
            if self.lines and tokenizer.eos_id in ids:
                lines_left -= ids == tokenizer.eos_id
                live = np.flatnonzero(lines_left)
                states, ids, lines_left = states[live], ids[live], lines_left[live]
                rows = [rows[i] for i in live]
            if not rows or step + 1 == length:
                return
            states = states.advance(ids)

    def _banned(self, tokenizer: Tokenizer) -> list[int]:
        """<unk>, and the bytes of control characters and spaces, which could upset a terminal or a line."""
        byte_ids = tokenizer.subwords.byte_ids if tokenizer.subwords else {}
        controls = {*range(ord(" ") + 1), 0x7F} - (
            {ord("\t")} if tokenizer.splitter.keep_whitespace else set()
        )
        return [byte_ids[byte] for byte in controls & byte_ids.keys()] + tokenizer.unk_ids * (not self.unk)

    def choose(self, logits: Tensor, random: np.random.Generator) -> Ids:
        """A token for each row of `logits`, which is overwritten."""
        if self.temperature < 1e-6 or self.top_k == 1:
            return logits.cpu().numpy().argmax(1)
        if self.temperature != 1:
            logits /= self.temperature
        p = torch.softmax(logits, 1, out=logits).cpu().numpy()
        if self.top_k or self.top_p < 1:
            p *= p >= self._least_kept(p)
        # One uniform number for each row, where torch.multinomial draws one for each token.
        return np.array(_first_to_reach(p, (1 - u for u in random.random(len(p)).tolist())))

    def _least_kept(self, p: Floats) -> Floats:
        """`[B, 1]`. NumPy sorts values many times faster than anything sorts indices."""
        if self.top_k and self.top_k < p.shape[1]:
            p = np.partition(p, -self.top_k, 1)[:, -self.top_k :]
        falling = -np.sort(-p, 1)
        if self.top_p == 1:
            return falling[:, -1:]
        return falling[np.arange(len(p)), _first_to_reach(falling, repeat(self.top_p)), None]


def _first_to_reach(p: Floats, shares: Iterable[float]) -> list[int]:
    """In each row, the place where the running sum reaches its share of the whole."""
    places = []
    for running, share in zip(
        torch.from_numpy(p).cumsum(1, dtype=torch.float64).numpy(), shares, strict=False
    ):
        if not math.isfinite(total := running.item(-1)):
            raise ArithmeticError("The model's probabilities are not finite, so its weights are broken.")
        places.append(running.searchsorted(share * total))
    return places
