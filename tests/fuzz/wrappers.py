"""Other ways to drive a cell over a dense batch. Each stands for `plain_loop(cell, inputs, None, state)`."""

import optree
import torch

import cellfuse as cf


def _swapped(tree, least):
    """The first two axes, of the tensors that have at least so many."""
    return optree.tree_map(lambda t: t.transpose(0, 1) if t.dim() >= least else t, tree)


def _layered(cell, inputs, state, reverse, stop):
    """With the state as [layers, batch, width], beside a counter that all rows share."""

    def step(x, carry):
        output, new = cell(x, _swapped(carry[0], 3))
        return output, (_swapped(new, 3), carry[1] + 1)

    outputs, (state, count) = cf.dynamic_rnn(
        step, inputs, None, (_swapped(state, 3), torch.tensor(0)), reverse=reverse
    )
    assert count == optree.tree_leaves(inputs)[0].shape[1]
    return outputs, _swapped(state, 3)


def _scan(cell, inputs, state, reverse, stop):
    def step(carry, x):
        output, new = cell(x, carry[0])
        return (new, carry[1] + 1), output

    until = None if stop is None else lambda carry: carry[1] >= stop
    (state, _), outputs = cf.scan(step, (state, 0), _swapped(inputs, 2), reverse=reverse, until=until)
    return _swapped(outputs, 2), state


WRAPPERS = {"layered": _layered, "scan": _scan, "until": _scan}


def steps_taken(call):
    """None if it is all of them."""
    return 1 + call.seed % call.steps if call.wrapper == "until" else None
