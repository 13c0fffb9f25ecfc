"""A call whose shapes recur is one native call each way, with the bits of the first."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plain_loop import assert_close, plain_loop, with_gradients
from user_cells import I, make, random_state

import cellfuse as cf
from cellfuse.runtime.cpu import gemm, loop, tape

pytestmark = pytest.mark.skipif(tape.target.CHECKED, reason="checked code is never replayed")
WARM = 8


def forbid_launches(monkeypatch):
    for module in (gemm, loop):
        monkeypatch.setattr(module, "launch", None)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["lstm", "stack", "torch_gru", "layer_norm_lstm", "wide"])
def test_a_replay_gives_the_same_bits_from_new_tensors(name, count, threads, monkeypatch):
    threads(count)
    cell, batch = (cf.GRUCell(I, 333), 1) if name == "wide" else (make(name).eval(), 3)
    cases = [(torch.randn(batch, 9, I, requires_grad=True), random_state(cell, batch)) for _ in range(2)]

    def run(x, state, driver=cf.dynamic_rnn):
        return with_gradients(driver(cell, x, None, state), [x, *cell.parameters()])

    want = run(*cases[0])
    for _ in range(WARM):
        other = run(*cases[1])
    forbid_launches(monkeypatch)
    assert_close([run(*case) for case in cases], [want, other], 0)
    for p in cell.parameters():
        p.data = p.data * 0.5
    assert_close(run(*cases[0]), run(*cases[0], plain_loop), 1e-4)


def test_tensors_that_shared_memory_in_the_recording_need_not_later(monkeypatch):
    cell, x = make("lstm"), torch.randn(2, 3, I)
    state = random_state(cell, 2)
    with torch.inference_mode():
        for _ in range(WARM):
            cf.dynamic_rnn(cell, x, None, type(state)(state[0], state[0]))
        forbid_launches(monkeypatch)
        assert_close(cf.dynamic_rnn(cell, x, None, state), plain_loop(cell, x, None, state), 1e-5)


def test_other_strides_are_not_taken_for_the_recorded_ones():
    cell = make("lstm").double()
    for x in [torch.randn(2, 3, I).double()] * WARM + [torch.randn(2, 3, 2 * I).double()[..., ::2]] * WARM:
        for loss in (torch.sum, torch.norm):
            got, want = (
                torch.autograd.grad(loss(f(cell, x)[0]), cell.kernel) for f in (cf.dynamic_rnn, plain_loop)
            )
            assert_close(got, want)


def test_threads_share_a_tape():
    cell, xs = make("stack").eval(), torch.randn(4, 2, 30, I)

    want = [plain_loop(cell, x) for x in xs]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: [cf.dynamic_rnn(cell, x) for _ in range(20)][-1], xs))
    assert_close(got, want, 1e-5)


@pytest.mark.parametrize(
    ("function", "has_tape"),
    [
        (lambda a, b: [torch.cat([a, b.flip(0)], 1)], False),
        (lambda a, b: [a * torch.tensor([2.0])], False),
        (lambda a, b: [a if a[0, 0] > 0 else b], False),
        (lambda a, b: [torch.cat([a, b[:, ::2]], 1), a, None, (a / b[0]).T], True),
        (
            lambda a, b: [
                *(a - b).split(20, 1),
                torch.zeros(3, 2),
                a.T.contiguous() + torch.full((1, 3), 2.0),
            ],
            True,
        ),
    ],
)
def test_an_operator_is_replayed_exactly_or_spoils_the_tape(function, has_tape):
    first, second = torch.randn(2, 2, 3, 37)
    results, found = tape.record(lambda given: function(*given), list(first))
    assert (found is not None) == has_tape
    torch.testing.assert_close(results, function(*first), rtol=0, atol=0)
    if found:
        torch.testing.assert_close(found.play(list(second)), function(*second), rtol=0, atol=0)
