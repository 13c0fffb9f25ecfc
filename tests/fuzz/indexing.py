"""Statements with indices that the step computes, and with assignments through a mask."""

from .body import BATCH, type_name
from .statements import floating


def _matrix(b, a):
    """`a` as floats of shape [B, n]."""
    a = floating(b, a)
    if b[a].shape[b.batch_axis(a)] != BATCH:
        raise ValueError(a)
    return b.let(f"{a}.movedim({b.batch_axis(a)}, 0).reshape(B, -1)")


def _untied(b, a):
    """Whole numbers, so that rounding cannot change their order. Some are equal."""
    return f"({a}.detach().tanh() * 2.93 + 0.417).floor()"


def _index(b, size, count):
    """Of shape [B, count]. Now and then it leaves the range."""
    source = _matrix(b, b.pick())
    whole = b.let(f"{_untied(b, source)}.long().repeat(1, {count})[:, :{count}]")
    return b.let(f"({whole} * 5 + 1) % {size + (b.rng.random() < 0.05)}")


def ranked(b, a):
    a = floating(b, a)
    forms = (
        "{}.argmax({})",
        "{}.argmin({}, keepdim=True)",
        "{}.max({})[1]",
        "{}.sort(dim={}, stable=True)[1]",
    )
    return b.let(b.rng.choice(forms).format(_untied(b, a), b.axis(a)))


def looked_up(b, a):
    size, dtype = b.rng.randint(1, 6), b[floating(b, a)].dtype
    index, table = _index(b, size, b.rng.randint(1, 3)), b.weight((size, b.rng.randint(1, 4)), dtype)
    forms = [
        *(f"F.embedding({index}, {table}, padding_idx=0)", f"{table}[{index} - {size}]"),
        *(f"F.one_hot({index}, {size})", f"{table}.T[0, {index}]"),
        f"{b.weight((BATCH, size, 2), dtype)}[torch.arange(B), {index}[:, 0]]",
    ]
    return b.let(b.rng.choice(forms))


def gathered(b, a):
    a = _matrix(b, a)
    index = _index(b, b[a].shape[1], b.rng.randint(1, 6))
    forms = ("{0}.gather(1, {1})", "{0}[torch.arange(B), {1}[:, 0]]", "{0}.T[{1}, torch.arange(B)[:, None]]")
    return b.let(b.rng.choice(forms).format(a, index))


def scattered(b, a):
    a, count = _matrix(b, a), b.rng.choice([1, 1, 2, 6])
    index = _index(b, b[a].shape[1], count)
    values = b.let(f"{_matrix(b, b.pick())}.repeat(1, {count})[:, :{count}].to({type_name(b[a].dtype)})")
    forms = (
        *(
            "{0}.scatter(1, {1}[:, :1], {2}[:, :1])",
            "{0}.scatter(1, {1}, 0.5)",
            "{0}.scatter_add(1, {1}, {2})",
        ),
        "{0}.index_put((torch.arange(B), {1}[:, 0]), {2}[:, 0])",
    )
    return b.let(b.rng.choice(forms).format(a, index, values))


def assigned(b, a):
    a = _matrix(b, a)
    mask, target = b.let(f"{a}{b.rng.choice(['', '[:, 0]'])} > 0.173"), b.let(f"{a}.cos() * 1")
    weight = b.weight(b[a].shape[1:] if b[mask].dim() == 1 else (), b[a].dtype)
    forms = (
        "{0}[{1}] = {2}[{1}]",
        "{0}[{1}] *= {3}",
        "{0}[{1}] = {3}",
        "{0}[{1}] += ({2}[{1}] * {3}).tanh()",
    )
    b.do(b.rng.choice(forms).format(target, mask, a, weight))
    return target


SHARES = {ranked: 2, looked_up: 2, gathered: 2, scattered: 2, assigned: 2}
