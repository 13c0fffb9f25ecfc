"""The loop that a user would write, and a comparison with it that shares no code with the drivers."""

import optree
import torch

import cellfuse as cf
from cellfuse.cells.base import as_cell


def plain_loop(cell, inputs, lengths=None, state=None, reverse=False, reset=None):
    cell = as_cell(cell)
    batch, steps = optree.tree_leaves(inputs)[0].shape[:2]
    state = cell.zero_state(batch) if state is None else state

    def where(mask, a, b):
        return optree.tree_map(lambda p, q: torch.where(mask.view(-1, *[1] * (p.dim() - 1)), p, q), a, b)

    outputs = {}
    for t in range(steps)[:: -1 if reverse else 1]:
        start = state if reset is None else where(reset[:, t], cell.zero_state(batch), state)
        output, new = cell(optree.tree_map(lambda x, t=t: x[:, t], inputs), start)
        if lengths is not None:
            live = t < torch.as_tensor(lengths)
            output, new = (
                where(live, output, optree.tree_map(torch.zeros_like, output)),
                where(live, new, state),
            )
        outputs[t], state = output, new
    return optree.tree_map(lambda *ys: torch.stack(ys, 1), *(outputs[t] for t in range(steps))), state


def with_gradients(results, sources):
    """The results, and the gradients of a fixed random mix of them."""
    generator = torch.Generator().manual_seed(0)
    ends = [t for t in optree.tree_leaves(results) if t.is_floating_point()]
    total = sum((t * torch.randn(t.shape, generator=generator, dtype=t.dtype)).sum() for t in ends)
    total = total + torch.zeros((), requires_grad=True)  # even if nothing else needs a gradient
    return results, torch.autograd.grad(total, sources, materialize_grads=True, retain_graph=True)


def assert_close(got, want, tolerance=1e-9):
    (got, got_tree), (want, want_tree) = map(optree.tree_flatten, (got, want))
    assert got_tree == want_tree
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_compiles(cell, inputs, lengths=None, state=None, also=(), tolerance=1e-9, **options):
    given = [t for t in optree.tree_leaves((inputs, state)) if t.is_floating_point()]
    sources = (
        [t.requires_grad_() for t in given] + [p for p in cell.parameters() if p.requires_grad] + [*also]
    )
    got = cf.dynamic_rnn(cell, inputs, lengths, state, backend="compiled", **options)
    want = plain_loop(cell, inputs, lengths, state, **options)
    assert_close(with_gradients(got, sources), with_gradients(want, sources), tolerance)
