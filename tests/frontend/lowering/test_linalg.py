"""Small linear systems are fused, and large ones cost a call."""

import re
from pathlib import Path

import pytest
import torch
from plain_loop import assert_close, assert_compiles, plain_loop
from torch import linalg, nn

import cellfuse as cf

B = 3


@pytest.fixture(autouse=True)
def _double():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class System(nn.Module):
    def __init__(self, function, size):
        super().__init__()
        self.function, self.W = function, nn.Parameter(torch.randn(size, size) + 2 * torch.eye(size))

    def forward(self, x, h):
        y = self.function(x + h[:, None] * h[:, :, None], h, self.W).reshape(len(h), -1)
        return y, torch.tanh(h * 0.9 + y.mean(1, keepdim=True) / 5) * torch.sigmoid(h + x[:, 0])


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1]) + 0.1 * a  # not symmetric, as only one triangle is read


SYSTEMS = {
    "solve": lambda a, h, w: linalg.solve(a, h) + linalg.solve(a, w[:2], left=False)[:, 0],
    "solve by a weight": lambda a, h, w: linalg.solve(w, h.T).T,
    "inverse": lambda a, h, w: linalg.inv(a),
    "determinants": lambda a, h, w: linalg.det(a) + torch.stack(linalg.slogdet(a)).prod(0),
    "cholesky": lambda a, h, w: torch.cholesky_solve(h[..., None], linalg.cholesky(positive(a))),
    "upper": lambda a, h, w: torch.cholesky_inverse(linalg.cholesky(positive(a), upper=True), upper=True),
    "triangular": lambda a, h, w: (
        linalg.solve_triangular(a, w, upper=True)
        + linalg.solve_triangular(w, a, upper=True, left=False, unitriangular=True)
    ),
}


def calls(cell, x, h):
    return "call[" in str(cf.explain(cell, x, initial_state=h))


@pytest.mark.parametrize(("name", "size"), [*((name, 3) for name in SYSTEMS), ("inverse", 1), ("upper", 1)])
def test_small_system_is_fused(name, size):
    cell, x, h = System(SYSTEMS[name], size), torch.randn(B + 1, 3, size, size), torch.randn(B + 1, size)
    assert_compiles(cell, x, [3, 1, 0, 2], h, tolerance=1e-8)
    assert not calls(cell, x, h)


def test_large_system_is_a_call():
    cell, x, h = System(lambda a, h, w: linalg.solve(a, h), 12), torch.randn(B, 3, 12, 12), torch.randn(B, 12)
    assert_compiles(cell, x, None, h, tolerance=1e-8)
    assert calls(cell, x, h)


def test_a_zero_on_the_diagonal_needs_a_pivot():
    def step(x, h):
        return linalg.solve(x, h), h * 2

    x, h = torch.eye(3).roll(1, 0).expand(B, 4, 3, 3), torch.randn(B, 3)
    assert_close(cf.dynamic_rnn(step, x, None, h, backend="compiled"), plain_loop(step, x, None, h))


@pytest.mark.parametrize("size", [2, 12])
@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky])
def test_a_singular_matrix_raises_as_in_the_loop(function, size):
    cell = System(lambda a, h, w: function(a), size)
    x, h = 5 * torch.eye(size).repeat(B, 5, 1, 1), torch.zeros(B, size)
    cell.forward = lambda x, h, step=cell.forward: step(x, h * 0)
    cf.dynamic_rnn(cell, x, None, h, backend="compiled")
    x[1, 3] = 1
    with pytest.raises(linalg.LinAlgError):
        cf.dynamic_rnn(cell, x, None, h, backend="compiled")


def test_the_kalman_guide_runs():
    page, names = Path(__file__).parents[3] / "docs/guides/kalman.md", {}
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    assert names["losses"].mean() < 0.7 * names["first"]
