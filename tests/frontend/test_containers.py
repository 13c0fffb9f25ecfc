"""Steps that look at, or change, the objects that hold their inputs and state."""

import pytest
import torch
from plain_loop import assert_close
from stateful import assert_like_loop

import cellfuse as cf


def run(step, x, state, backend="compiled"):
    return cf.dynamic_rnn(step, x, initial_state=state, backend=backend)


def test_the_order_of_a_dict_counts():
    def step(x, state):
        h = torch.tanh(torch.cat(list(x.values()), 1) + torch.cat(list(state.values()), 1))
        return h, dict(zip(state, h.chunk(2, 1), strict=True))

    x, state = ({key: torch.randn(*shape) for key in "ab"} for shape in ((3, 5, 2), (3, 2)))
    for given in ((x, state), (dict(reversed(x.items())), state), (x, dict(reversed(state.items())))):
        assert_close(run(step, *given), run(step, *given, "reference"), 1e-6)


@pytest.mark.filterwarnings("ignore:.*plain loop")
@pytest.mark.parametrize("branches", [False, True])
def test_a_container_that_the_step_returns_is_left_holding_the_final_state(branches):
    def step(x, state):
        state[0]["h"] = torch.tanh(x + state[0]["h"] * (x.max().item() if branches else 1))
        return state[0]["h"], state

    x, found = torch.randn(3, 6, 4), {}
    for backend in ("auto", "reference"):
        state = [{"h": torch.zeros(3, 4)}]
        inner = state[0]
        found[backend] = [run(step, x, state, backend)[0] for _ in range(3)], state
        assert run(step, x, state, backend)[1][0] is state[0] is inner
    assert_close(*found.values(), 1e-6)


@pytest.mark.parametrize(
    "same", [lambda a, b, first: a is first, lambda a, b, first: a is b, lambda a, b, first: id(a) == id(b)]
)
def test_a_step_that_asks_for_a_tensors_identity_falls_back(same):
    first, x = torch.ones(3, 4), torch.randn(3, 5, 4)

    def step(x, state):
        h = torch.tanh(x if same(*state, first) else x + state[0])
        return h, (h, h)

    with pytest.warns(UserWarning, match="identity"):
        got = run(step, x, (first, first.clone()), "auto")
    assert_close(got, run(step, x, (first, first.clone()), "reference"), 0)


@pytest.mark.parametrize("last", [-100.0, float("nan")])
def test_nan_in_an_unused_final_state_reaches_no_gradient(last):
    weight, x = torch.ones(4, requires_grad=True), torch.ones(3, 5, 4)
    x[:, -1] = last
    outputs = [
        run(lambda x, h: (2 * h, (h * weight + x).sqrt()), x, torch.ones(3, 4), backend)[0]
        for backend in ("compiled", "reference")
    ]
    got, want = (torch.autograd.grad(y.sum(), weight)[0] for y in outputs)
    assert want.isfinite().all()
    assert_close(got, want, 1e-5)


@pytest.mark.filterwarnings("ignore:.*plain loop")
@pytest.mark.parametrize("use", ["twice in the state", "copied", "held", "an output"])
def test_a_written_list_that_is_also_used_otherwise(use):
    def step(x, state):
        for layer in state:
            x = layer[0] = torch.tanh(x + layer[0])
        y = {"held": held[0] * 2, "an output": state[0]}.get(use, x)
        return y, [list(layer) for layer in state] if use == "copied" else state

    x, found, held = torch.randn(3, 6, 4), {}, [torch.zeros(3, 4)]
    for backend in ("auto", "reference"):
        run(step, x, [[torch.ones(3, 4)], [torch.ones(3, 4)]], backend)
        held[0] = torch.zeros(3, 4)
        state = [held if use == "held" else [torch.zeros(3, 4)], [torch.ones(3, 4)]]
        state = state[:1] * 2 if use == "twice in the state" else state
        found[backend] = [run(step, x, state, backend)[0] for _ in range(2)], state[0][0]
    assert_close(*found.values(), 1e-6)


class Restarter(torch.nn.Module):
    """Writes to the dict that it is given, and returns a new one."""

    def __init__(self, always, shows_state):
        super().__init__()
        self.always, self.shows_state, self.linear = always, shows_state, torch.nn.Linear(4, 4).double()

    def forward(self, x, state):
        if self.always or x[0, 0] > 0:
            state["h"] = state["h"] * x.sigmoid()
        new = {"h": torch.tanh(x + self.linear(state["h"]))}
        return new if self.shows_state else new["h"], new


@pytest.mark.parametrize("always", [False, True])
def test_a_step_that_writes_to_a_dict_and_returns_another(always):
    xs, state = torch.randn(5, 3, 8, 4).double(), {"h": torch.ones(3, 4).double()}
    assert assert_like_loop(Restarter(always, False), xs, state)[-1] == 7


@pytest.mark.filterwarnings("ignore:.*plain loop")
@pytest.mark.parametrize("always", [False, True])
def test_such_a_write_reaches_the_output_of_the_step_before(always):
    cell = Restarter(always, True)
    for x in torch.randn(3, 3, 8, 4).double():
        found = [run(cell, x, {"h": torch.ones(3, 4).double()}, backend) for backend in ("auto", "reference")]
        assert_close(*found)


def test_a_dict_that_the_step_reorders():
    def step(state, x):
        state["a"] = state.pop("a") + state["b"] + x
        return state, x * 2

    for _ in range(3):
        cf.scan(step, state := {"a": torch.zeros(2, 3), "b": torch.ones(2, 3)}, torch.ones(7, 2, 3))
        assert list(state) == ["b", "a"]
