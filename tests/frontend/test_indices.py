"""Integers, computed indices and draws inside a loop: the plain loop's results, or its errors."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_close, assert_compiles, plain_loop, with_gradients
from torch import distributions, nn

import cellfuse as cf
from cellfuse.runtime.program import program_for

B, T, H, V = 5, 7, 6, 11


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.gru, self.out = step, nn.GRUCell(H, H), nn.Linear(H, V)
        self.embed, self.transitions = nn.Embedding(V, H), nn.Parameter(torch.randn(H, H))
        self.memory, self.automaton = nn.Parameter(torch.randn(B, T, H)), torch.randint(V, (V, 2))
        self.double()

    def forward(self, x, state):
        return self.step(self, x, *state)


def greedy(m, x, h, token):
    h = m.gru(m.embed(token) + x, h)
    scores = m.out(h).log_softmax(1)
    best, token = scores.max(1)
    return (token, best), (h, token)


def tied_weights(m, x, h, token):
    h = m.gru(m.embed.weight[token] + x + m.embed.weight.mean(0), h)
    return h, (h, (h @ m.embed.weight.T).topk(1)[1].squeeze(1))


def viterbi(m, x, scores, count):
    scores, before = (scores[:, :, None] + m.transitions).max(1)
    return before, (scores + x, count + 1)


def seasonal(m, x, seasons, t):
    rows, slot = torch.arange(len(x)), t % H
    old, seasons = seasons[rows, slot], seasons.clone()
    seasons[rows, slot] = torch.lerp(old, x[:, 0], m.transitions[0, 0].sigmoid())
    return old, (seasons, t + 1)


def pointer(m, x, h, position):
    h = m.gru(x + m.memory[torch.arange(len(x)), position.clamp(max=T - 1)], h)
    return h, (h, position + (h[:, 0] > 0))


def automaton(m, x, h, node):
    node = m.automaton[node, (x[:, 0] + h[:, 0] > 0).long()]
    return node, (m.gru(m.embed(node), h), node)


def restarting(m, x, h, age):
    h, age, done = m.gru(x, h), age + 1, x[:, 0] > 0.5
    h = h.clone()
    h[done] = m.gru(x[done], h[done] * m.transitions[0])
    age[done] = 0
    return h * age[:, None], (h, age)


def arguments(start=None):
    start = torch.randint(V, (B,)) if start is None else torch.tensor(start)
    return torch.randn(B, T, H).double(), (torch.randn(B, H).double(), start)


@pytest.mark.parametrize("step", [greedy, tied_weights, viterbi, seasonal, pointer, automaton, restarting])
def test_a_model_with_integer_state_compiles(step):
    model, (x, state) = Model(step), arguments()
    assert_compiles(model, x, None, state)
    assert_compiles(model, x, [7, 0, 3, 7, 1], state, reverse=True)


def ring(m, x, buffer, t):
    buffer = buffer.clone()
    oldest = buffer[:, t % H].clone() * m.embed.weight[t].sum() + m.memory[:, t - T, 0]
    buffer[:, t % H] = x[:, 0]
    buffer[:, (t - 1) % H] *= oldest
    return buffer.select(1, t // 2), (buffer, t + 1)


def tally(m, x, h, t):
    grid = (h[:, :, None] * m.transitions).permute(1, 2, 0).clone()
    grid[t % H][t // 2, 1:] += x[1:, 0].sum() * 0 + 1
    grid[t // 2, t % 2] = x[:, 1]
    return grid[t % 3, 2], (grid.mean(0).T, t + 1)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + ctx.saved_tensors[0] ** 2)


def delayed(m, x, buffer, t):
    buffer = buffer.clone()
    buffer[:, t % H] = x[:, 0]
    return Spike.apply(buffer[:, (t - 2) % H]), (buffer, t + 1)


@pytest.mark.parametrize("step", [ring, tally, delayed])
def test_a_counter_that_all_rows_share_is_a_subscript(step):
    x, state = arguments(0)
    assert_compiles(Model(step), x, None, state)


def test_an_index_that_is_the_same_everywhere_reaches_the_backward_pass():
    def step(m, x, h, n):
        ones = Spike.apply((h * 1).fill_(1)).long()
        return m.embed(ones[:, 0] * 3) * h, (h + x, n)

    x, state = arguments()
    assert_compiles(Model(step), x, None, state)


def test_a_subscript_stays_a_view():
    def step(x, state):
        buffer, t = state[0].clone(), state[1]
        view = buffer[:, t % H]
        buffer += x
        return view * 1, (buffer, t + 1)

    x, state = arguments(0)
    with pytest.warns(UserWarning, match="computed index"):
        assert_close(cf.dynamic_rnn(step, x, None, state), plain_loop(step, x, None, state))


@pytest.mark.parametrize(
    ("dtype", "start"),
    [(torch.int64, 2**24 - 4), (torch.int64, 2**53 + 1), (torch.uint8, 252), (torch.int8, 124)],
)
def test_a_counter_stays_exact_and_overflows_as_its_type_does(dtype, start):
    def step(x, count):
        return count % 5 * x, count + 1

    x = torch.randn(2, T)
    for first in (0, start):  # the second call meets a known kernel
        for lengths in (None, [T, 0]):
            count = torch.tensor([0, first], dtype=dtype)
            assert_close(cf.dynamic_rnn(step, x, lengths, count), plain_loop(step, x, lengths, count), 0)


def test_new_labels_for_each_sequence_need_no_new_kernel():
    model = Model(
        lambda m, x, h, n: (h.gather(1, m.labels) * h[torch.arange(B), m.labels[:, 0], None], (h + x, n))
    )
    programs = []
    for _ in range(3):
        model.labels, (x, state) = torch.randint(H, (B, 5)), arguments()
        assert_compiles(model, x, None, state)
        programs.append(program_for.cache_info().misses)
    assert programs[0] == programs[-1]


FAULTY = {
    "embedding": lambda m, h, n: m.embed(n),
    "one_hot": lambda m, h, n: F.one_hot(n, V)[:, :H] * h,
    "gather": lambda m, h, n: h.gather(1, n[:, None]),
    "an index whose value is not used": lambda m, h, n: (h[torch.arange(B), -n], h)[1],
    "scatter": lambda m, h, n: h.scatter(1, n[:, None], 1.0),
    "division": lambda m, h, n: h * (7 // (n - 13))[:, None],
    "multinomial": lambda m, h, n: h * (torch.multinomial(h * 0 + 12 - n[:, None], 1) >= 0),
    "bernoulli": lambda m, h, n: h * (torch.bernoulli(n / 12) >= 0)[:, None],
    "normal": lambda m, h, n: h * (torch.normal(0.0, 12.0 - n) < 1e9)[:, None],
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_bad_argument_at_a_late_step_raises_pytorchs_error(name):
    model = Model(lambda m, x, h, n: (FAULTY[name](m, h, n), (h + x, n + (x[:, 0] > 9) * 12)))
    x, state = arguments([1] * B)
    cf.dynamic_rnn(model, x, None, state, backend="compiled")
    x[3, 4, 0] = 10
    with pytest.raises((IndexError, RuntimeError)) as want:
        plain_loop(model, x, None, state)
    with pytest.raises(want.type) as got:
        cf.dynamic_rnn(model, x, None, state)
    assert str(got.value) == str(want.value)


@pytest.mark.parametrize(
    "tied",
    [
        lambda h, n: h.clamp(max=4).topk(2)[1],
        lambda h, n: h.scatter(1, torch.stack([n * 0, (h[:, 0] < 4).long()], 1), h[:, 2:4]),
    ],
)
def test_ties_and_repeated_indices_fall_as_in_pytorch(tied):
    model, (x, state) = Model(lambda m, x, h, n: (tied(h, n), (x, n))), arguments()
    assert_compiles(model, x, None, state)
    x.detach()[2, 3] = 5
    got, want = (run(model, x, None, state) for run in (cf.dynamic_rnn, plain_loop))
    assert_close(with_gradients(got, [x]), with_gradients(want, [x]))


@pytest.mark.parametrize(
    "use",
    [
        lambda h, chosen: h + len(chosen),
        lambda h, chosen: h + chosen.sum(0),
        lambda h, chosen: h + torch.ones_like(chosen).sum(),
        lambda h, chosen: h + torch.ones(1, H).expand_as(chosen).sum(),
    ],
)
def test_a_step_that_counts_a_selection_is_not_mistaken_for_a_fixed_one(use):
    model, (x, state) = Model(lambda m, x, h, n: (use(h, h[x[:, 0] > 0]), (h + x, n))), arguments()
    x[:, :4, 0] = torch.tensor([1, -1, -1, -1, -1])[:, None]
    with pytest.warns(UserWarning, match="select"):
        assert_close(cf.dynamic_rnn(model, x, None, state), plain_loop(model, x, None, state))


LOGITS = torch.tensor([0.5, -torch.inf, 2.0, -1.0, 0.0])
DRAWS = {  # a sampler of classes, and their probabilities
    "multinomial": (lambda z: torch.multinomial(z.exp(), 2, True), LOGITS.softmax(0)),
    "gumbel": (lambda z: F.gumbel_softmax(z, hard=True).argmax(1), LOGITS.softmax(0)),
    "randint": (lambda z: torch.randint(1, 4, z.shape), torch.tensor([0, 1, 1, 1, 0]) / 3),
    "categorical": (
        lambda z: distributions.Categorical(logits=z).sample(),
        LOGITS.softmax(0),
    ),
    "bernoulli": (
        lambda z: distributions.Bernoulli(logits=z[:, 0]).sample().long(),
        torch.tensor([-0.5, 0.5, -torch.inf, -torch.inf, -torch.inf]).sigmoid(),
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_their_distribution(name):
    sampler, want = DRAWS[name]
    z = LOGITS.expand(200, -1)
    drawn, _ = cf.dynamic_rnn(
        lambda x, z: (sampler(z), z), torch.zeros(200, 200), None, z, backend="compiled"
    )
    got = drawn.flatten().bincount(minlength=5) / drawn.numel()
    assert ((got - want).abs() <= 5 * (want * (1 - want) / drawn.numel()).sqrt()).all()


@pytest.mark.parametrize("lengths", [None, [7, 2, 6, 7, 1]])
def test_a_distribution_checks_its_arguments_inside_the_kernel(lengths):
    model = Model(
        lambda m, x, h, n: (distributions.Normal(h, x, validate_args=True).log_prob(h + 1), (h + x, n))
    )
    x, state = arguments()
    assert_compiles(model, x := x.abs(), lengths, state)
    assert "batch_max" not in cf.explain(model, x, initial_state=state)
    x.detach()[2, 5, 1] = -1
    with pytest.raises(ValueError, match="parameter scale"):
        cf.dynamic_rnn(model, x, lengths, state)


def test_a_world_model_has_the_gradients_of_its_own_draws():
    def step(m, x, h, z, given=None):
        h = m.gru(x + z, h)
        prior = distributions.OneHotCategoricalStraightThrough(logits=(h @ m.transitions).view(-1, 2, 3))
        z = prior.rsample() if given is None else given + (prior.probs - prior.probs.detach())
        return (z, prior.log_prob(z.detach()), prior.entropy()), (h, z.flatten(1))

    model, x, state = Model(step), torch.randn(B, T, H).double(), tuple(torch.randn(2, B, H).double())
    got = cf.dynamic_rnn(model, x, None, state, backend="compiled")
    want = plain_loop(lambda x, s: step(model, x[0], *s, x[1]), (x, got[0][0].detach()), None, state)
    assert_close(*(with_gradients(results, list(model.parameters())) for results in (got, want)))


@pytest.mark.filterwarnings("error")  # as a fallback would warn
@pytest.mark.parametrize("guide", ["decoder", "world-model"])
def test_the_guide_runs_compiled(guide):
    page, names = Path(__file__).parents[2] / f"docs/guides/{guide}.md", {}
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    assert all(weight.grad.abs().sum() > 0 for weight in names["optimizer"].param_groups[0]["params"])


def test_a_sparse_gradient_stays_sparse():
    table, linear = torch.nn.Embedding(5, 5, sparse=True), torch.nn.Linear(5, 5)

    def step(x, h):
        return (h := (linear(x + table(x.argmax(-1))) + h).tanh()), h

    with pytest.warns(match="sparse gradient"):
        cf.dynamic_rnn(step, torch.randn(3, 7, 5, requires_grad=True), None, torch.zeros(3, 5))[
            0
        ].sum().backward()
    assert table.weight.grad.is_sparse
