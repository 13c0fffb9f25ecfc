"""Where rounding explains a difference, a right kernel is not taken for a wrong one."""

import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_compiles, plain_loop

import cellfuse as cf


@pytest.mark.parametrize("other", [torch.float32, torch.float64])
def test_a_value_that_cancels_exactly(other):
    def step(x, h):
        return F.layer_norm(x, (1,), eps=0.1), h.tanh()

    x, h = torch.randn(8, 3, 1), torch.randn(8, 2, dtype=other)
    got, _ = cf.dynamic_rnn(step, x, None, h, backend="compiled")
    torch.testing.assert_close(got, plain_loop(step, x, None, h)[0])


def test_a_gradient_that_cancels_exactly():
    class Uniform(torch.nn.Module):
        def forward(self, x, h):
            y = (0.1 * h.log_softmax(1).sum(1, keepdim=True)).tanh() + x
            return y, y.expand(-1, 5)

    x, h = torch.randn(8, 3, 1, dtype=torch.float64), torch.randn(8, 5, dtype=torch.float64)
    assert_compiles(Uniform(), x, None, h)


def test_a_gradient_of_a_narrower_type_than_the_results():
    def step(x, h):
        return h, (h + x[:, [0, 0, 0, 1]].float()).tanh()

    x, h = torch.randn(8, 1, 2).half().requires_grad_(), torch.randn(8, 4)
    got = cf.dynamic_rnn(step, x, None, h, backend="compiled")
    torch.testing.assert_close(got, plain_loop(step, x, None, h))


def test_a_gradient_through_saturation():
    def step(x, h):
        return (x + 7).tanh(), h.sin()

    x, h = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 3, 19), (2, 1)))
    cell = torch.nn.Module()
    cell.forward = step
    assert_compiles(cell, x / 8, None, h)


def test_a_gradient_that_saturates_to_zero_in_a_narrow_type():
    def step(x, h):
        return (x + 5).tanh(), h.sin()

    x, h = (torch.rand(2, 3, 19).half().requires_grad_()), torch.randn(2, 1)
    torch.testing.assert_close(
        cf.dynamic_rnn(step, x, None, h, backend="compiled"), plain_loop(step, x, None, h)
    )


def test_gelu_far_in_its_tail_beside_a_wider_type():
    weight = torch.ones(1, requires_grad=True)

    def step(x, h):
        return torch.nn.functional.gelu(x.float()) * weight, h.sin()

    x, h = torch.full((1, 3, 1), -4.9, dtype=torch.float64), torch.ones(1, 1, dtype=torch.float64)
    got = cf.dynamic_rnn(step, x, None, h, backend="compiled")
    torch.testing.assert_close(got, plain_loop(step, x, None, h))


def test_a_gradient_that_is_zero_but_for_rounding():
    score, memory = torch.nn.Linear(4, 1), torch.randn(3, 5, 4)

    def step(x, h):
        h = (score((memory + h[:, None]).tanh()).softmax(1) * memory).sum(1) + x
        return h, h

    assert max(cf.check(step, torch.randn(3, 6, 4), None, torch.zeros(3, 4)).values()) < 1e-5
