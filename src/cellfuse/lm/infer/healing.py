"""Token healing: a prompt may stop inside what would have been one subword, or after its leading space.

Encoded as it stands, such a prompt ends in tokens that the model never saw in that place. So its end is
drawn again, from all the ways in which one more token can cover the rest of what was typed.
"""

from itertools import takewhile
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..data.splitting import UNK_SPELLINGS
from ..data.subwords import WORD_START
from ..data.tokenizer import Tokenizer
from .runner import Ids, Runner
from .states import States

_LONGEST_SUBWORD = 16  # characters, by SentencePiece's default


class Endings(NamedTuple):
    """The ways to end a prompt. Each feeds one of `ids` to one of the `rows` of `states`."""

    states: States
    rows: Ids
    ids: Ids
    log_probs: Tensor  # up to a constant
    texts: list[str]  # what each adds to the prompt


def heal(runner: Runner, tokenizer: Tokenizer, prompt: str, ids: Ids) -> Endings | None:
    """`ids` are <eos> and the prompt's. Returns None where they will do as they are."""
    splitter, subwords = tokenizer.splitter, tokenizer.subwords
    if not subwords or not (units := splitter.units(prompt)) or (word := units[-1]) == splitter.line_end:
        return None
    if splitter.normalize(prompt).endswith(" ") and not splitter.keep_whitespace:
        word = ""
    elif word in UNK_SPELLINGS or (splitter.spoken and not splitter.normalize(prompt).endswith(word)):
        return None
    else:
        ids = ids[: -len(tokenizer.lookup(word))]

    special = {*tokenizer.unk_ids, *subwords.byte_ids.values()}
    pieces = [(i, data) for i, data in enumerate(tokenizer.token_bytes) if i not in special]
    typed, endings = " " + word, []
    beginnings: list[list[int]] = []
    for cut in range(max(0, len(typed) - _LONGEST_SUBWORD), len(typed)):
        rest = typed[cut:].encode(errors="surrogateescape")
        if found := [(i, data[len(rest) :].decode()) for i, data in pieces if data.startswith(rest)]:
            endings += [(len(beginnings), *ending) for ending in found]
            before = subwords.encode(typed[1:cut]) if cut > 1 else [tokenizer.index[WORD_START]] * cut
            beginnings.append(before)
    if not endings:  # the last character has only bytes
        return None

    shared = [same[0] for same in takewhile(lambda ids: len(set(ids)) == 1, zip(*beginnings, strict=False))]
    start = States.after(runner, [np.array([*ids.tolist(), *shared], np.int64)])
    branches, totals = zip(*(_follow(start, before[len(shared) :]) for before in beginnings), strict=True)
    states, (rows, last, texts) = States.concat(branches), zip(*endings, strict=True)
    log_probs = states.log_probs + states.log_probs.new_tensor(totals)[:, None]
    return Endings(states, np.array(rows), np.array(last), log_probs[list(rows), list(last)], list(texts))


def _follow(states: States, ids: list[int]) -> tuple[States, float]:
    """The state after `ids`, and their log-probability."""
    total = 0.0
    for token in ids:
        total += states.log_probs[0, token].item()
        states = states.advance([token])
    return states, total
