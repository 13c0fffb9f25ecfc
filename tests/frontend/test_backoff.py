"""A step whose numbers change before every call is not observed for ever."""

import pytest
import torch

import cellfuse as cf
from cellfuse.frontend import learning


@pytest.fixture
def observed(monkeypatch):
    """Has an entry for each call that observes its step."""
    calls, observe = [], learning.Learner._observe
    monkeypatch.setattr(learning.Learner, "_observe", lambda self: calls.append(self) or observe(self))
    return calls


def masked_sums(lengths, steps=4, noise=False):
    def step(h, x):
        h = (h + x * (torch.arange(3) < torch.tensor(lengths)[:, None])) * 1
        return h, torch.rand_like(h) if noise else h

    got = cf.scan(step, torch.zeros(2, 3), torch.ones(steps, 2, 3))[0]
    assert got.sum(1).tolist() == [steps * min(n, 3) for n in lengths]


def test_short_calls_go_to_the_plain_loop_and_come_back(observed):
    for n in range(15):
        masked_sums([n, 2])
    assert len(observed) <= 7
    for _ in range(3):
        masked_sums([99, 2])
    before = len(observed)
    for n in range(100, 103):
        masked_sums([n, 2])
    assert len(observed) == before + 3


@pytest.mark.parametrize("options", [{"steps": 80}, {"noise": True}])
def test_long_calls_and_steps_that_draw_stay_compiled(observed, options):
    masked_sums([1, 1], **options), masked_sums([1, 1], **options)
    observed.clear()
    for n in range(200, 208):
        masked_sums([n, 2], **options)
    assert len(observed) == 8


@pytest.mark.filterwarnings("ignore:.*plain loop")
def test_a_refusal_is_not_found_again_at_every_call_unless_the_caller_insists(observed):
    def run(gain, backend="auto"):
        return cf.scan(lambda h, x: (h + gain * x.item(), h), torch.zeros(()), torch.ones(5), backend=backend)

    assert [run(gain)[0] for gain in range(15)] == [5 * gain for gain in range(15)]
    assert len(observed) <= 7
    with pytest.raises(cf.NotCompilable):
        run(20), run(21, "compiled")
