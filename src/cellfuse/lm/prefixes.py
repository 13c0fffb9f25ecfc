"""Many lines from a zero state, each shared prefix computed once.

Sorted, the lines form a tree. A round runs, for each group of lines that are still alike, the stretch up
to where the group parts; the next round starts from copies of the states that this one ends in.
"""

from typing import Any

import numpy as np
import optree
import torch

from .runner import Floats, Ids, Runner


def score_lines(runner: Runner, inputs: Ids, targets: Ids, lengths: Ids, entropy: bool = False) -> Floats:
    """`Runner.predict` for lines laid end to end, none of them empty."""
    scores = np.empty((1 + entropy, len(inputs)), np.float32)
    starts, lengths, shared = _sorted_lines(inputs, lengths)
    done = np.zeros_like(starts)  # for each unfinished line: the tokens scored,
    row = np.zeros_like(starts)  # and its row of `state`
    state = runner.zero_state(1)
    while len(starts):
        leads = shared <= done  # the first line of a group stands for all of it
        leaders = np.flatnonzero(leads)
        steps = np.minimum.reduceat(np.where(leads, lengths, shared) - done, leaders)
        steps = np.minimum(steps, max(1, runner.window // len(leaders)))

        # Packing wants the longest stretch first.
        order = np.argsort(-steps, kind="stable")
        leaders, group = leaders[order], np.argsort(order)[leads.cumsum() - 1]
        steps = steps[order]
        batch_sizes = np.bincount(steps)[:0:-1].cumsum()[::-1].copy()
        step, column = _runs(batch_sizes)
        at = starts + done
        packed = at[leaders][column] + step
        features, state = runner.run_packed(
            inputs[packed], batch_sizes, take_rows(state, runner.tensor(row[leaders]))
        )
        found = runner.predict(features, targets[packed], entropy)

        step_starts, steps = batch_sizes.cumsum() - batch_sizes, steps[group]
        line, step = _runs(steps)
        scores[:, at[line] + step] = found[:, step_starts[step] + group[line]]

        # Where a group parts, a line's target is not its leader's. The two share a normaliser.
        last, node = at + steps - 1, step_starts[steps - 1] + group
        if len(odd := np.flatnonzero(targets[last] != targets[packed[node]])):
            last, node = last[odd], node[odd]
            own, led = runner.tensor(targets[last]), runner.tensor(targets[packed[node]])
            gap = torch.linalg.vecdot(features[runner.tensor(node)], runner.weight[own] - runner.weight[led])
            scores[0, last] += (gap + runner.bias[own] - runner.bias[led]).cpu().numpy()

        done = done + steps
        live = done < lengths
        starts, lengths, shared, done, row = (part[live] for part in (starts, lengths, shared, done, group))
    return scores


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
    return starts, lengths, shared


def _runs(sizes: Ids) -> tuple[Ids, Ids]:
    """For runs laid end to end, each element's run and its place in it: [2, 1] gives [0, 0, 1], [0, 1, 0]."""
    run = np.repeat(np.arange(len(sizes)), sizes)
    return run, np.arange(len(run)) - (sizes.cumsum() - sizes)[run]
