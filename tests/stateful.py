"""Compare a cell that may keep state for itself with a twin in the loop that a user would write."""

import copy

import optree
import torch
from plain_loop import assert_close, plain_loop

import cellfuse as cf
from cellfuse.frontend import running


def _gradients(results, cell, x):
    generator = torch.Generator().manual_seed(0)
    ends = [t for t in optree.tree_leaves(results) if t.requires_grad]
    total = sum((t * torch.randn(t.shape, generator=generator, dtype=t.dtype)).sum() for t in ends)
    sources = [t for t in (*optree.tree_leaves(x), *cell.parameters()) if t.requires_grad]
    return torch.autograd.grad(total, sources, allow_unused=True, retain_graph=True) if ends else ()


def assert_like_loop(cell, inputs, state, kept=lambda cell: (), before=lambda cell: None, **options):
    """Each of the `inputs` is one call. Returns how many steps of each a kernel took."""
    twin, counts, extend = copy.deepcopy(cell), [], running.PlainLoop.advance
    lengths = options.pop("lengths", None)

    def advance(loop, *stepper, **options):
        counts[-1] -= 1
        extend(loop, *stepper, **options)

    for x in inputs:
        before(cell), before(twin)
        given, also = (optree.tree_map(torch.clone, state) for _ in range(2))
        same = optree.tree_map(lambda t: t if t.requires_grad else t.clone(), x)
        counts.append(optree.tree_leaves(x)[0].shape[1])
        running.PlainLoop.advance = advance
        try:
            got = cf.dynamic_rnn(cell, x, lengths, given, backend="compiled", **options), kept(cell), given, x
        finally:
            running.PlainLoop.advance = extend
        want = plain_loop(twin, same, lengths, also, **options), kept(twin), also, same
        assert_close((got, _gradients(got, cell, x)), (want, _gradients(want, twin, x)))
    return counts
