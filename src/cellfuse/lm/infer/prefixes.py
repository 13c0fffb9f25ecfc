"""Many lines from a zero state, each shared prefix computed once.

Sorted, the lines form a tree. A round runs, for each group of lines that are still alike, the stretch up
to where the group parts; the next round starts from copies of the states that this one ends in.
"""

from typing import Any

import numpy as np
import optree
import torch

from .runner import Floats, Ids, Runner, empty_scores


def score_lines(runner: Runner, inputs: Ids, targets: Ids, lengths: Ids, details: bool = False) -> Floats:
    """`Runner.predict` for lines laid end to end, none of them empty."""
    scores = empty_scores(len(inputs), details)
    # Every token's features, if a cache needs them.
    kept = runner.weight.new_empty(len(inputs) if runner.cache else 0, runner.weight.shape[1])
    restarts = _runs(lengths)[1] == 0 if runner.cache else None
    starts, lengths, shared = _sorted_lines(inputs, lengths)
    done = np.zeros_like(starts)  # for each unfinished line: the tokens scored,
    row = np.zeros_like(starts)  # and its row of `state`
    state = runner.zero_state(1)
    while len(starts):
        leads = shared <= done  # the first line of a group stands for all of it
        leaders, group, at = np.flatnonzero(leads), leads.cumsum() - 1, starts + done
        steps = np.minimum.reduceat(np.where(leads, lengths, shared) - done, leaders)
        steps = np.minimum(steps, max(1, 2 * runner.window // _rounded(len(leaders))))
        leader, step = _runs(steps)
        places = at[leaders][leader] + step
        features, state = _run_stretches(runner, inputs[places], steps, state, row[leaders])
        found = runner.predict(features, targets[places], details)

        first, steps = (steps.cumsum() - steps)[group], steps[group]
        line, step = _runs(steps)
        scores[:, at[line] + step] = found[:, first[line] + step]
        if runner.cache:
            kept[runner.tensor(at[line] + step)] = features[runner.tensor(first[line] + step)]

        # Where a group parts, a line's target is not its leader's. The two share a normaliser.
        last, node = at + steps - 1, first + steps - 1
        if len(odd := np.flatnonzero(targets[last] != targets[places[node]])):
            last, node = last[odd], node[odd]
            shared_features = features[runner.tensor(node)]
            if runner.precision == "float32":
                own, led = runner.tensor(targets[last]), runner.tensor(targets[places[node]])
                gap = torch.linalg.vecdot(shared_features, runner.weight[own] - runner.weight[led])
                scores[0, last] += (gap + runner.bias[own] - runner.bias[led]).cpu().numpy()
            else:  # only the output layer itself rounds as it does for a line alone
                scores[:1, last] = runner.predict(shared_features, targets[last], details=False)

        done = done + steps
        live = done < lengths
        starts, lengths, shared, done, row = (part[live] for part in (starts, lengths, shared, done, group))
    runner.mix_cache(scores, kept, targets, restarts=restarts)
    return scores


def _run_stretches(runner: Runner, ids: Ids, lengths: Ids, state: Any, rows: Ids) -> tuple[torch.Tensor, Any]:
    """Tokens `[N]`, laid end to end, to features `[N, H]`. Each stretch starts from its row of `state`."""
    batch, (column, step) = _rounded(len(lengths)), _runs(lengths)
    padded, spare = np.zeros((lengths.max(), batch), np.int64), np.zeros(batch - len(lengths), np.int64)
    padded[step, column] = ids
    state = take_rows(state, runner.tensor(np.append(rows, spare)))
    features, state = runner.run(padded, state, np.append(lengths, spare), resets=False)
    return features.flatten(0, 1).index_select(0, runner.tensor(step * batch + column)), state


def _rounded(batch: int) -> int:
    """A frozen cell is traced anew for each batch size, while rows of length 0 cost next to nothing."""
    return max(8, 1 << (batch - 1).bit_length())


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
