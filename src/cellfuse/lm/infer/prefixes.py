"""Many lines from a zero state, each shared prefix computed once.

Sorted, the lines form a tree. A round takes some groups of lines that are still alike, and runs for each the
stretch up to where it parts. Each of its lines then gets a copy of the state that the stretch ends in.
"""

from typing import Any

import numpy as np
import optree
import torch

from .runner import Floats, Ids, Runner, empty_scores

_TOKENS_PER_ROUND = 24  # that take as long as a further round, which each depth of a fork can cost
_LEAST_STEPS = 32  # of a long stretch in a round, which repay the copies of its state


def score_lines(runner: Runner, inputs: Ids, targets: Ids, lengths: Ids, details: bool = False) -> Floats:
    """`Runner.predict` for lines laid end to end, none of them empty."""
    scores = empty_scores(len(inputs), details)
    # Every token's features, if a cache needs them.
    kept = runner.weight.new_empty(len(inputs) if runner.cache else 0, runner.weight.shape[1])
    restarts = _runs(lengths)[1] == 0 if runner.cache else None
    starts, lengths, shared = _sorted_lines(inputs, lengths)
    done = np.zeros_like(starts)  # for each unfinished line: the tokens scored,
    row = np.arange(len(starts))  # and its row of `states`
    states = optree.tree_map(lambda t: t.detach().clone(), runner.zero_state(len(starts)))
    while len(starts):
        leads = shared <= done  # the first line of a group stands for all of it
        leaders, group, at = np.flatnonzero(leads), leads.cumsum() - 1, starts + done
        stretches = np.minimum.reduceat(np.where(leads, lengths, shared) - done, leaders)
        chosen, steps = _next_round(stretches, 2 * runner.window)
        counts = np.searchsorted(-steps, -np.arange(steps[0]))
        counts[0] = _rounded(len(chosen))  # the spare rows repeat the last for one step
        step, column = _runs(counts)
        leader, firsts = leaders[chosen].take(column, mode="clip"), counts.cumsum() - counts
        places, state = at[leader] + step, take_rows(states, runner.tensor(row[leader[: counts[0]]]))
        features, state = runner.run_packed(inputs[places], counts, state)
        found = runner.predict(features, targets[places], details)

        columns = np.full(len(leaders), -1)
        columns[chosen] = np.arange(len(chosen))
        lines = np.flatnonzero(columns[group] >= 0)
        column = columns[group[lines]]
        at, steps = at[lines], steps[column]
        line, step = _runs(steps)
        scores[:, at[line] + step] = found[:, nodes := firsts[step] + column[line]]
        if runner.cache:
            kept.index_copy_(
                0, runner.tensor(at[line] + step), features.index_select(0, runner.tensor(nodes))
            )

        # Where a group parts, a line's target is not its leader's. The two share a normaliser.
        last, node = at + steps - 1, firsts[steps - 1] + column
        if len(odd := np.flatnonzero(targets[last] != targets[places[node]])):
            last, node = last[odd], node[odd]
            both = np.stack([targets[last], targets[places[node]]], 1)
            own, led = runner.picked_logits(features.index_select(0, runner.tensor(node)), both).T
            scores[0, last] += own - led

        done[lines] += steps
        live = done < lengths
        _put_rows(states, runner.tensor(row[lines[live[lines]]]), state, runner.tensor(column[live[lines]]))
        starts, lengths, shared, done, row = (part[live] for part in (starts, lengths, shared, done, row))
    runner.mix_cache(scores, kept, targets, restarts=restarts)
    return scores


def _next_round(stretches: Ids, tokens: int) -> tuple[Ids, Ids]:
    """The groups with the fewest steps, up to so many tokens, and those steps, in falling order."""
    steps = np.minimum(stretches, max(tokens // len(stretches), min(_LEAST_STEPS, tokens)))
    order = steps.argsort(kind="stable")
    chosen = order[steps[order].cumsum() <= tokens][::-1]
    return chosen, steps[chosen]


def _rounded(batch: int) -> int:
    """2, 4, 8, 16, 32, 64, 96, 128, 192... A cell that reads its batch size is traced anew for each."""
    power = max(1 << (batch - 1).bit_length(), 2)
    return batch + -batch % max(power // 4, min(power, 32))


def _put_rows(states: Any, places: torch.Tensor, state: Any, rows: torch.Tensor) -> None:
    for whole, part in zip(*map(optree.tree_leaves, (states, state)), strict=True):
        whole.index_copy_(0, places, part.index_select(0, rows).to(whole.dtype))


def take_rows(state: Any, rows: torch.Tensor) -> Any:
    return optree.tree_map(lambda part: part.index_select(0, rows), state)


def _sorted_lines(ids: Ids, lengths: Ids) -> tuple[Ids, Ids, Ids]:
    """In sorted order, each line's start and length, and the tokens it shares with the line before."""
    starts, shared = lengths.cumsum() - lengths, np.zeros_like(lengths)
    if len(lengths) > 1:
        text = ids.astype(np.int32).tobytes()
        keys = [
            text[a:b] for a, b in zip((4 * starts).tolist(), (4 * (starts + lengths)).tolist(), strict=True)
        ]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        starts, lengths = starts[order], lengths[order]
        overlap = np.minimum(lengths[:-1], lengths[1:])
        pair, step = _runs(overlap)
        same = ids[starts[pair] + step] == ids[starts[pair + 1] + step]
        shared[1:] = np.minimum.reduceat(np.where(same, overlap[pair], step), overlap.cumsum() - overlap)
        if shared.sum() < _TOKENS_PER_ROUND * (len(np.unique(shared)) - 1):  # then only equal lines share
            shared[1:] *= shared[1:] == np.maximum(lengths[:-1], lengths[1:])
    return starts, lengths, shared


def _runs(sizes: Ids) -> tuple[Ids, Ids]:
    """For runs laid end to end, each element's run and its place in it: [2, 1] gives [0, 0, 1], [0, 1, 0]."""
    run = np.repeat(np.arange(len(sizes)), sizes)
    return run, np.arange(len(run)) - (sizes.cumsum() - sizes)[run]
