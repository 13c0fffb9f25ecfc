"""cellfuse beside its fastest peer on the CPU, at shapes that are drawn at random from a seed.

    python benchmarks/random_shapes.py [narrow] [cells] [lstm] [step] [int8] [--seed N] [--count N]

Sizes are drawn uniformly in their logarithm. A ratio is the peer's median time over cellfuse's, in one run.
"""

import argparse
import math
import random
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from types import SimpleNamespace
from typing import NamedTuple

import torch
from narrow_cells import RECURRENCES

import cellfuse as cf
from cellfuse.bench import Case, matmul_ceiling, report, torch_peers
from cellfuse.bench.timing import interleave
from cellfuse.bench.workload import Workload

WARM_UP = 8  # calls; a pass is replayed natively once its shapes have recurred


class Race(NamedTuple):
    shape: str
    ours: Callable
    peer: Callable
    flops: int = 0  # of its matmuls, where those are most of the work


def narrow(draw, number):
    """States of 2 to 16 numbers, forward and backward, against JAX's jitted scan: steps, batch, size."""
    import jax
    import jax.numpy as jnp

    make, steps, batch, size = (
        RECURRENCES[number % len(RECURRENCES)],
        draw(100, 4000),
        draw(1, 256),
        draw(2, 16),
    )
    step, weights, inputs, state = make(size)
    x, state = torch.randn(steps, batch, inputs), tuple(s.expand(batch, *s.shape).clone() for s in state)
    cell = partial(step, torch, weights)
    gradient = torch.randn(steps, *cell(x[0], state)[0].shape)
    arrays = jax.tree.map(lambda t: jnp.asarray(t.numpy()), (x, weights, state, gradient))
    sources = [t.requires_grad_() for t in (x, *(weights[name] for name in sorted(weights)))]
    xp = SimpleNamespace(**vars(jnp), logsumexp=jax.nn.logsumexp)

    def ours():
        y, _ = cf.dynamic_rnn(cell, x, initial_state=state, time_major=True, backend="compiled")
        return y, *torch.autograd.grad(y, sources, gradient)

    @jax.jit
    def scan(x, weights, state, gradient):
        y, pull_back = jax.vjp(
            lambda x, w: jax.lax.scan(lambda state, x: step(xp, w, x, state)[::-1], state, x)[1], x, weights
        )
        return y, *jax.tree.leaves(pull_back(gradient))

    for mine, theirs in zip(ours(), map(torch.tensor, map(jax.device_get, scan(*arrays))), strict=True):
        assert (mine - theirs).norm() <= 0.01 * theirs.norm(), f"{make.__name__} differs from JAX's"
    return Race(
        f"{make.__name__} {steps}, {batch}, {size}", ours, lambda: jax.block_until_ready(scan(*arrays))
    )


def layer_shape(draw, most_flops):
    """With the arithmetic of an LSTM's training call. Larger ones take long, and are all matmul."""
    while True:
        steps, batch, units = draw(10, 400), draw(1, 256), draw(48, 768)
        if (flops := 48 * steps * batch * units**2) <= most_flops:
            return steps, batch, units, flops


def cells(draw, number):
    """Wide custom cells, forward and backward, against JAX's jitted scan: steps, batch, units."""
    from cellfuse.bench.jax_peer import scan

    name, (*shape, _) = ("layer-norm-lstm", "slstm", "mogrifier")[number % 3], layer_shape(draw, 3e10)
    work = Workload(Case(name, shape, device="cpu"))
    return Race(f"{name} {str(shape)[1:-1]}", next(torch_peers.ours(work)).call, next(scan(work)).call)


def lstm(draw, number):
    """cellfuse.nn.LSTM, forward and backward, against torch.nn.LSTM: steps, batch, units."""
    steps, batch, units, flops = layer_shape(draw, 1e11)
    x, gradient = torch.randn(steps, batch, units, requires_grad=True), torch.randn(steps, batch, units)

    def train(layer):
        return lambda: torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], gradient)

    ours, peer = (train(package.LSTM(units, units)) for package in (cf.nn, torch.nn))
    return Race(f"{steps}, {batch}, {units}", ours, peer, flops)


def step(draw, number):
    """One step of a frozen LSTM, against ONNX Runtime: steps, batch, units."""
    from onnx_lstm import contenders

    return Race(*contenders(1, draw(1, 8), draw(16, 512), "float32"))


def int8(draw, number):
    """A frozen LSTM in int8, against ONNX Runtime's dynamic quantisation: steps, batch, units."""
    from onnx_lstm import contenders

    return Race(*contenders(draw(10, 200), draw(1, 64), draw(64, 1024), "int8"))


WORK = {make.__name__: make for make in (narrow, cells, lstm, step, int8)}


def measure(make, args, ceiling):
    generator, ratios = random.Random(args.seed), []
    torch.manual_seed(args.seed)

    def draw(low, high):
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    yield ["Shape", "cellfuse, ms", "Peer, ms", "Ratio", "Share of the ceiling"]
    for number in range(args.count):
        race = make(draw, number)
        for call in [race.ours] * WARM_UP + [race.peer]:
            call()
        ours, peer = (t.median for t in interleave([race.ours, race.peer], args.seconds, torch.device("cpu")))
        ratios.append(peer / ours)
        share = f"{race.flops / ours / ceiling:.0%}" if race.flops else ""
        yield [race.shape, f"{ours * 1e3:.3g}", f"{peer * 1e3:.3g}", f"{ratios[-1]:.2f}×", share]
    yield ["Geometric mean", "", "", f"{geometric_mean(ratios):.2f}×", ""]
    yield ["Worst", "", "", f"{min(ratios):.2f}×", ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; all by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=24, help="of shapes for each kind of work")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each contender at each shape")
    args = parser.parse_args()
    if unknown := set(args.work) - set(WORK):
        parser.error(f"there is no work called {min(unknown)!r}")
    ceiling = matmul_ceiling(device="cpu")
    print(report.machine("cpu"), f"Matmul ceiling: {ceiling}", sep="\n")
    for name in args.work or WORK:
        print(f"\n{WORK[name].__doc__}\n")
        print(report.aligned([*measure(WORK[name], args, ceiling.flops_per_second)]), flush=True)


if __name__ == "__main__":
    main()
