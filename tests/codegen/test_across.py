"""Narrow steps, vectorised across the batch, against the plain loop."""

import pytest
import torch
from plain_loop import assert_close, assert_compiles, plain_loop, with_gradients
from torch import nn
from user_cells import Formula

import cellfuse as cf
from cellfuse.calls import Call
from cellfuse.codegen.llvm import target
from cellfuse.passes import unrolling
from cellfuse.passes.plan import Buffer, FusedLoop, Place, Plan, Store, load
from cellfuse.runtime.cpu import chunks, loop
from cellfuse.runtime.devices import kernel_for
from cellfuse.runtime.program import program_for


class Kalman(cf.RNNCell):
    state_size = (3, torch.Size([3, 3]))

    def __init__(self):
        super().__init__()
        self.move, self.observe = nn.Linear(3, 3), nn.Linear(3, 1, bias=False)
        self.noise, self.scale = nn.Parameter(torch.rand(3)), nn.Parameter(torch.rand(2))

    def forward(self, z, state):
        move, row = self.move.weight, self.observe.weight[0]
        mean, cov = self.move(state[0]), move @ state[1] @ move.T + self.noise.diag()
        spread = cov @ row
        gain = spread / (self.observe(spread) + 1)
        mean = mean + gain * (z[:, :1] - self.observe(mean))
        return (mean, z * self.scale), (mean, cov - gain[:, :, None] * spread[:, None])


class Mixture(cf.RNNCell):
    """Reductions over either axis, a scan, states that swap, and streams wider than a vector."""

    state_size = (5, 5, 1)

    def __init__(self):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(5, 5))

    def forward(self, x, state):
        a, b, c = state
        paths = a[:, :, None] + self.transitions
        new = (paths.logsumexp(1) + paths.amax(2) * x[:, :1]).tanh()
        return torch.cat([paths.flatten(1), b.cumsum(1)], 1), (b, new, (c * x[:, 1:]).sin())


def test_wide_values_are_not_written_out():
    """The time to compile grows with the square of the stores."""
    state = Place(Buffer("row", 0, 2304))
    fill = FusedLoop(1, 2304, (Store(Place(Buffer("stream", 1, 2304)), load(2304, state)),))
    assert unrolling.unroll(Plan(arguments=[state.buffer, fill.stores[0].place.buffer]), [fill]) == [fill]


@pytest.fixture
def blocks(monkeypatch):
    """The rows that each launch took at a time."""
    found, launch = [], loop.Launcher.launch
    monkeypatch.setattr(
        loop.Launcher, "launch", lambda *given: found.append(given[0].block) or launch(*given)
    )
    return found


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-9)], ids=str)
@pytest.mark.parametrize("make", [Kalman, Mixture])
def test_any_batch_and_layout(make, dtype, tolerance, blocks, threads):
    threads(3)
    cell = make().to(dtype)
    for batch, steps in ((5, 3), (16, 37), (37, 18)):
        x, lengths = torch.randn(batch, steps, 2, dtype=dtype), torch.randint(steps + 1, (batch,))
        assert_compiles(cell, x, tolerance=tolerance)
        assert_compiles(cell, x, lengths, tolerance=tolerance)
        assert_compiles(cell, x, lengths, tolerance=tolerance, reverse=True)
        y, state = cf.dynamic_rnn(cell, x.transpose(0, 1).contiguous(), time_major=True, reverse=True)
        y = tuple(t.transpose(0, 1) for t in y) if make is Kalman else y.transpose(0, 1)
        got, want = (y, state), plain_loop(cell, x, reverse=True)
        sources = [x, *cell.parameters()]
        assert_close(with_gradients(got, sources), with_gradients(want, sources), tolerance)
    assert max(blocks) == target.current().vector_bytes // dtype.itemsize
    assert_compiles(cell, x[:1].detach(), tolerance=tolerance)


@pytest.mark.parametrize("most", [0, 60])
@pytest.mark.parametrize("make", [Kalman, Mixture])
def test_loops_that_stay_rolled(make, most, blocks, monkeypatch):
    monkeypatch.setattr(unrolling, "_MOST_INSTRUCTIONS", most)
    kernel_for.cache_clear(), program_for.cache_clear()
    assert_compiles(make().double(), torch.randn(9, 7, 2).double())
    kernel_for.cache_clear(), program_for.cache_clear()
    assert blocks[-1] > 1


@pytest.mark.parametrize("time_major", [False, True])
def test_every_width_is_transposed(time_major, blocks, monkeypatch):
    monkeypatch.setattr(loop, "rows_to_repay", lambda *_: 0)

    def step(xs, h):
        return [x + h for x in xs], h + 1

    xs = [torch.randn(19, 21, width) for width in (1, 2, 3, 4, 7, 8, 15, 16, 17)]
    ys, _ = cf.dynamic_rnn(step, xs, None, torch.zeros(19 + 2 * time_major, 1), time_major=time_major)
    time = torch.arange(19.0)[:, None, None] if time_major else torch.arange(21.0)[:, None]
    assert_close(list(ys), [x + time for x in xs], 1e-6)
    assert blocks[-1] > 1


@pytest.mark.parametrize("equation", ["...gk,gkn->...gn", "...gk,kn->...gn", "bsgk,gnk->bsgn"])
def test_small_blocks_are_multiplied_out(equation, blocks):
    cell = Formula(lambda m, x, h: torch.einsum(equation, h, m.weight).tanh() + x, torch.Size([3, 2, 2]))
    cell.weight = nn.Parameter(torch.randn([2] * (2 if ",kn" in equation else 3)))
    assert_compiles(cell.double(), torch.randn(9, 6, 3, 2, 2).double())
    assert blocks[-1] > 1


def test_parts_of_parameters_are_picked_in_the_kernel():
    def step(m, x, h):
        (first, second, *_), hidden = m.small.unbind(1), m.v.detach()[1]
        with torch.no_grad():
            fixed = m.small[3]
        gain = x[:, 1:] * m.v.exp()[4:8] * m.small.T[1, 2] + m.small.diagonal() + m.s.expand(4)
        return (h @ m.small.T * first + second * x[:, :1] + gain * hidden + fixed).tanh()

    cell, x = Formula(step, 4).double(), torch.randn(9, 6, 2).double()
    assert_compiles(cell, x)
    with torch.no_grad():
        cell.small.mul_(0.5)
    assert_compiles(cell, x)
    prologue = Call(cell, x).decide(insist=True).binding.step.prologue
    assert not {"unbind", "permute", "diagonal"} & {op.name for op in prologue}


def test_a_row_is_untouched_by_its_neighbours_and_by_cuts_between_launches(monkeypatch):
    cell, x = Kalman(), torch.randn(21, 40, 2)
    (whole, _), _ = cf.dynamic_rnn(cell, x, backend="compiled")
    x[::2] = torch.nan
    monkeypatch.setattr(chunks, "WORK_PER_LAUNCH", 1 << 20)
    (cut, _), _ = cf.dynamic_rnn(cell, x, backend="compiled")
    assert cut[1::2].equal(whole[1::2])
