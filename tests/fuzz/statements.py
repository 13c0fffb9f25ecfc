"""The kinds of statement in a random step. Each takes the body and a value, and names its result.

Functions are kept tame, and thresholds lie where no value gathers, so that rounding cannot decide a result.
"""

import math

import torch

from .body import BATCH, type_name

_OF_FLOATS = (
    *("{}.tanh()", "{}.sigmoid()", "{}.sin()", "F.silu({})", "F.gelu({})", "F.softplus({})", "F.elu({})"),
    *("(-{}.square()).exp()", "({}.square() + 1).log()", "({}.square() + 0.5).rsqrt()", "{}.detach()"),
    *("({} - 0.137).relu()", "{}.clamp(-0.71, 0.83)", "({} + 0.113).abs()", "1 - {}", "{} * 0.7", "{} / 3"),
    *("F.leaky_relu({} + 0.219, 0.2)", "({} * 0.93 + 0.417).floor()", "{} > 0.173", "{} * 0", "{}.clone()"),
)
_OF_INTEGERS = (
    *("{} + 1", "{} * 3", "-{}", "{} % 3", "{} // 2", "{} == 2", "{} > 1", "{} & 1", "{}.clamp(1, 3)"),
    *("{} * 100", "({} % 7) * 0.5", "{} != 2**40 + 1", "{}.abs()", "{} - 2"),
)
_OF_TRUTHS = ("~{}", "{}.long()", "{} * 2", "{}.to(uint8)", "{}.logical_not()")
_OF_TWO_FLOATS = (
    *("{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} / (1.5 + ({}) ** 2)", "{}.add({}, alpha=0.5)"),
    *("torch.maximum({} + 0.0713, {})", "{0}.lerp({1}, 0.3)", "{} + 0.0917 < {}", "{0}.addcmul({0}, {1})"),
)
_OF_TWO_OTHERS = ("{} + {}", "{} * {}", "{} == {}", "{} & {}", "{} | {}", "{} ^ {}", "torch.minimum({}, {})")
_ALONG_AN_AXIS = (
    *("{}.sum({})", "{}.sum({}, keepdim=True)", "{}.mean({}, keepdim=True)", "{}.amax({})", "{}.cumsum({})"),
    *("{}.softmax({})", "{}.log_softmax({})", "{}.logsumexp({})", "{}.var({}, correction=0)"),
    *("({} > 0.173).any({})", "({} > -0.713).all({})"),
    *("{}.cos().cumprod({})", "{}.cos().prod({})", "F.normalize({}.sigmoid(), dim={})"),
    *("{}.sigmoid().norm(dim={}, keepdim=True)", "F.glu({}, {})", "{}.amin({}, keepdim=True)"),
)
_WRITES = (
    *("{} = {}", "{} += {}", "{} *= {}", "{}.copy_({})", "{}.sub_({})", "{}.zero_()", "{} = 1", "{}.mul_(2)"),
    *("{}.tanh_()", "{}.clamp_(-0.71, 0.83)", "{}.neg_()"),
)
_ALIASES = (".detach()", ".contiguous()", ".flatten(1)", ".mT.contiguous()")  # or copies, by the strides
_MIXES = (
    *(
        "{0} - {0}.mean({1}, keepdim=True)",
        "{}.flip({})",
        "{}.roll(1, {})",
        "{}.cumsum({})",
        "{}.softmax({})",
    ),
    *("{0} + {0}.narrow({1}, 0, 1)", "{0} * {0}.mean()", "{0} * {0}.narrow({1}, -1, 1)"),
    *("{0}.flatten().roll(1).view({0}.shape)", "{0} if {0}.sum() > 0.173 else -{0}", "{0} / {0}.shape[{1}]"),
)

# With the batch first. A trace of these at one batch size says little about another.
_BY_POSITION = (
    *("torch.cat([{0}[:2], {0}[2:] * 2])", "torch.cat({0}.split(2))", "torch.cat({0}.chunk(2)[::-1])"),
    *("{0}.squeeze().view_as({0})", "{0}[torch.arange(len({0}))]", "torch.cat([{0}, -{0}]).chunk(2)[1]"),
    *("torch.stack([row * 2 for row in {0}])", "torch.cat([{0}[:1] * 0, {0}[1:]])", "{0}.tril()"),
    *("({0}.mT * torch.arange(len({0}))).mT", "({0} @ {0}.mT).diagonal()", "{0}.repeat(2, 1)[len({0}) :]"),
    *(
        "{0}.flatten().flip(0).view({0}.shape).flip(0)",
        "{0}.flip(0).tanh().flip(0)",
        "{0} * {0}.numel() / 99",
    ),
    *("{0}.squeeze(0).tanh().reshape({0}.shape)", "{0}.t().reshape({0}.shape)", "{0}[-3:].sum() * 0 + {0}"),
    *("torch.cat([{0}[:-1], {0}[-1:].detach()])", "{0} + torch.ones_like({0}).cumsum(0)"),
    *("{0} * torch.ones_like({0}).sum(0) / 8", "{0}[:200]", "{0}.flatten()[::2].sum() * 0 + {0}"),
)


def floating(b, a):
    """`a` as a float of moderate size."""
    t = b[a]
    if t.is_floating_point():
        return a
    return b.let(f"({a if t.dtype == torch.bool or t.abs().max() < 8 else f'{a} % 5'}).to({b.floats[0]})")


def _weights_only(b, shape, dtype):
    """An expression in weights alone."""
    if not dtype.is_floating_point or b.rng.random() < 0.6:
        return b.weight(shape, dtype)
    forms = [
        lambda: f"{b.weight(shape, dtype)}.{b.rng.choice(['tanh()', 'detach()', 'softmax(-1)', 'flip(-1)'])}",
        lambda: f"({b.weight(shape, dtype)} * {b.weight(shape[-1:], dtype)})",
        lambda: f"{b.weight(shape[::-1], dtype)}.permute({tuple(range(len(shape)))[::-1]})",
        lambda: f"{b.weight((2, *shape), dtype)}[1]",
        lambda: f"{b.weight(shape[-1:], dtype)}.expand({b.sizes(shape)})",
        lambda: f"{b.weight(shape, dtype)}.clone().mul_(0.5)",
        lambda: f"torch.full({b.sizes(shape)}, 0.25, dtype={type_name(dtype)})",
    ]
    return b.rng.choice(forms)()


def _partner(b, t, same_type=False):
    """Something that broadcasts to `t`."""

    def fits(other):
        sizes = zip(other.shape[::-1], t.shape[::-1], strict=False)
        alike = other.dtype == t.dtype if same_type else other.is_floating_point() == t.is_floating_point()
        return alike and other.dim() <= t.dim() and all(n in (1, m) for n, m in sizes)

    if b.rng.random() < 0.7 and sum(fits(b[name]) for name in b.pool) > 1:
        return b.pick(fits)
    by_row = b.rng.random() < 0.15
    shape = [n if (by_row if n % BATCH == 0 else b.rng.random() < 0.8) else 1 for n in t.shape]
    while shape[:1] == [1] and b.rng.random() < 0.8:
        del shape[0]
    return _weights_only(b, tuple(shape), t.dtype)


def unary(b, a):
    dtype = b[a].dtype
    forms = _OF_FLOATS if dtype.is_floating_point else _OF_TRUTHS if dtype == torch.bool else _OF_INTEGERS
    return b.let(b.rng.choice(forms).format(a))


def binary(b, a):
    forms = _OF_TWO_FLOATS if b[a].is_floating_point() else _OF_TWO_OTHERS
    return b.let(b.rng.choice(forms).format(a, _partner(b, b[a])))


def masked(b, a):
    mask = b.pick(lambda t: t.dtype == torch.bool) if b.rng.random() < 0.5 else f"({a} > 0.173)"
    forms = ("torch.where({1}, {0}, {2})", "{0}.masked_fill({1}, 1)", "{0} * {1}", "torch.where({1}, 0, {0})")
    return b.let(b.rng.choice(forms).format(a, mask, _partner(b, b[a])))


def cast(b, a):
    if b.rng.random() < 0.8:
        return b.let(f"{floating(b, a)}.to({b.rng.choice(b.floats)})")
    whole = f"({a}.tanh() * 2.3 + 2.6)" if b[a].is_floating_point() else a
    return b.let(f"{whole}.to({b.rng.choice(['int8', 'uint8', 'int32', 'int64', 'torch.bool'])})")


def lookup(b, a):
    ids = b.pick(lambda t: t.dtype == torch.int64 and t.min() >= 0 and t.max() < 5)
    table = b.weight((5, b.rng.randint(1, 4)), getattr(torch, b.floats[0]))
    return b.let(b.rng.choice([f"F.embedding({ids}, {table})", f"{table}[{ids}]", f"F.one_hot({ids}, 5)"]))


def _slice(b, a, axis):
    size = b[a].shape[axis]
    start = b.rng.randrange(size)
    key = b.rng.choice([f"{start}", f"{start}:", f":{start + 1}", f"{start}::2", f"{start}:{start + 2}"])
    return f"{a}[{':, ' * (axis % b[a].dim())}{key}]"


def view(b, a):
    t, rng = b[a], b.rng
    new = rng.randint(0, t.dim())
    forms = [
        lambda: f"{a}.transpose({rng.randrange(t.dim())}, {rng.randrange(t.dim())})",
        lambda: f"{a}.permute({rng.sample(range(t.dim()), t.dim())})",
        lambda: f"{a}.movedim({b.batch_axis(a)}, 0)",
        lambda: f"{a}.unsqueeze({new})",
        lambda: f"{a}.unsqueeze({new}).expand({[-1] * new + [rng.randint(2, 3)] + [-1] * (t.dim() - new)})",
        lambda: f"{a}.squeeze({b.axis(a)})",
        lambda: f"{a}.unflatten({b.axis(a)}, {rng.choice([(2, -1), (-1, 2), (3, -1)])})",
        lambda: f"{a}.movedim({b.batch_axis(a)}, 0).flatten(1)",
        lambda: f"{a}.{rng.choice(['chunk', 'split'])}(2, {b.axis(a)})[{rng.choice([0, -1])}]",
        lambda: f"{a}.unbind({b.axis(a)})[-1]",
        lambda: f"{a}.unfold({b.axis(a)}, 2, {rng.randint(1, 2)})",
        lambda: f"{a}.diagonal(0, {b.axis(a)}, {b.axis(a)})",
        *[lambda: _slice(b, a, b.axis(a))] * 3,
    ]
    return b.let(rng.choice(forms)())


def copy(b, a):
    t, rng, axis = b[a], b.rng, b.axis(a)
    index = [rng.randrange(t.shape[axis]) for _ in range(rng.randint(1, 4))]
    padding = (0, 0) * (t.dim() - 1 - axis % t.dim()) + (rng.randint(-1, 2), rng.randint(0, 2))

    def parts():
        other = rng.choice([f"{_partner(b, t)}.expand_as({a})", f"torch.ones_like({a})", unary(b, a)])
        return ", ".join(rng.sample([a, other], 2))

    forms = [
        *[lambda: f"torch.cat([{parts()}], {axis})"] * 2,
        lambda: f"torch.stack([{parts()}], {rng.randint(0, t.dim())})",
        lambda: f"F.pad({a}, {padding}, value={rng.choice([0, 1])})",
        lambda: f"{a}[{':, ' * (axis % t.dim())}{index}]",
        lambda: f"{a}.index_select({axis}, torch.tensor({index}))",
        lambda: rng.choice([f"{a}.flip({axis})", f"{a}.roll(1, {axis})", f"{a}.contiguous()"]),
        lambda: f"{a}.repeat_interleave(2, {axis})",
        lambda: f"{a}.repeat({[1 + (i == axis % t.dim()) for i in range(t.dim())]})",
    ]
    return b.let(rng.choice(forms)())


def along_axis(b, a):
    return b.let(b.rng.choice(_ALONG_AN_AXIS).format(a, b.axis(a)))


def _features_last(b, a):
    a = floating(b, a)
    return a if b[a].shape[-1] % BATCH else b.let(f"{a}.unsqueeze(-1)" if b[a].dim() == 1 else f"{a}.mT")


def norm(b, a):
    a = _features_last(b, a)
    shape, dtype = tuple(b[a].shape[-1:]), b[a].dtype
    gain = b.rng.choice([lambda: None, lambda: _weights_only(b, shape, dtype)])()
    return b.let(f"F.{b.rng.choice(['layer_norm', 'rms_norm'])}({a}, {shape}, {gain}, eps=0.1)")


def with_weight(b, a):
    a, width = _features_last(b, a), b.rng.choice([1, 2, 3, 4, 6, 17])
    *others, size = b[a].shape

    def weight(*shape):
        return _weights_only(b, shape, b[a].dtype)

    forms = [
        lambda: f"{a} @ {weight(size, width)}",
        lambda: f"F.linear({a}, {weight(width, size)}, {weight(width)})",
        lambda: f"{a} @ {weight(size)}",
        lambda: f"({weight(width, size)} @ {a}.mT).mT",
        lambda: f"torch.einsum('...gk,gkn->...gn', {a}, {weight(others[-1], size, width)})",
        lambda: f"torch.addmm({weight(width)}, {a}, {weight(size, width)}, alpha=0.5)",
        lambda: f"{a} @ (w := {weight(size, width)}) @ w.T",
    ]
    return b.let(b.rng.choice(forms)())


def between_activations(b, a):
    a = _features_last(b, a)
    other = b.pick(lambda t: t.dtype == b[a].dtype and t.shape[-1] == b[a].shape[-1])
    forms = ["torch.einsum('...i,...j->...ij', {}, {})", "torch.einsum('...i,...i->...', {}, {})"]
    if b[other].shape == b[a].shape and b.batch_axis(a) < b[a].dim() - 2:
        forms += ["{} @ {}.mT", "{}.mT @ {}", "F.scaled_dot_product_attention({0}, {1}, {1})"]
    return b.let(b.rng.choice(forms).format(a, other) + ".tanh()")


def merged(b, a):
    """Work on a tensor whose batch shares an axis with features, inside them or outside."""
    axis, outer = b.batch_axis(a), b.rng.random() < 0.5
    first = axis if outer else axis - 1
    if first < 0:
        a, first = b.let(f"{a}.transpose(0, 1)"), 0
    size = b[a].shape[first + outer]
    inner = b.rng.choice([unary, binary, with_weight, along_axis, norm, copy, write])
    a = inner(b, b.let(f"{a}.flatten({first}, {first + 1})"))
    if b[a].shape[b.batch_axis(a)] != size * BATCH:
        raise ValueError(a)
    return b.let(f"{a}.unflatten({b.batch_axis(a)}, {(-1, size) if outer else (size, -1)})")


def _memory(t):
    return t.untyped_storage().data_ptr()


def _overlaps(t):
    """If so, the order of writes to its elements would matter."""
    places = torch.arange(t.untyped_storage().nbytes()).as_strided(t.shape, t.stride())
    return len(places.unique()) < t.numel()


def write(b, a):
    """A change in place. The value that it returns shares memory with what was changed."""
    rng, shape = b.rng, b.sizes(b[a].shape)
    fresh = [f"{a}.clone()", f"{a} * 2", f"torch.zeros_like({a})", f"{a}.new_ones({shape})"]
    fresh.append(f"{b.weight(b[a].shape[-1:], b[a].dtype)}.expand({shape}).clone()")
    fresh.append(f"torch.zeros({shape}, dtype={type_name(b[a].dtype)})")
    given = {_memory(b[name]) for name in b.pool if not name.startswith("v")}
    if _memory(b[a]) in given or rng.random() < 0.7:
        a = b.let(rng.choice(fresh))
    aliases = [a]
    for _ in range(rng.randint(0, 2)):
        other = rng.choice(aliases)
        aliases.append(view(b, other) if rng.random() < 0.7 else b.let(other + rng.choice(_ALIASES)))
    for _ in range(rng.randint(1, 3)):
        target = rng.choice(aliases)
        target = view(b, target) if rng.random() < 0.6 else target
        if _overlaps(b[target]):
            raise ValueError(target)
        manner = rng.choices(["{}", "{}.detach()", "no_grad"], [8, 1, 1])[0]
        place = manner.format(target) if "{}" in manner else target
        value = _partner(b, b[target], same_type=rng.random() < 0.7)
        form = rng.choice([*_WRITES, f"{{}}.masked_fill_({target} > 0.173, 0)"])
        value = rng.choice([value, f"{value}.clone()", f"{target} * 2"])
        if value in b.scope and _memory(b[value]) == _memory(b[target]):
            raise ValueError(value)
        statement = form.format(place if form.startswith("{}.") else f"{place}[...]", value)
        b.do(f"with torch.no_grad(): {statement}" if manner == "no_grad" else statement)
        if rng.random() < 0.3:
            b.pool.append(b.let(f"{rng.choice(aliases)}.clone()"))
    return rng.choice(aliases)


def mix_rows(b, a):
    a = floating(b, a)
    forms = _BY_POSITION if not b.batch_axis(a) and b.rng.random() < 0.7 else _MIXES
    result = b.let(b.rng.choice(forms).format(a, b.batch_axis(a)))
    b.mixes_rows = True
    return result


def fitted(b, a, shape, dtype):
    """`a` made into a tensor of this shape and type, with the batch first."""
    if b.batch_axis(a):
        a = b.let(f"{a}.movedim({b.batch_axis(a)}, 0)")
    if b[a].shape[1:] != shape:
        a = b.let(f"{a}.flatten(1)" if b[a].dim() > 1 else f"{a}[:, None]")
        have, width = b[a].shape[1], math.prod(shape)
        if b.rng.random() < 0.5:
            a = floating(b, a)
            a = b.let(f"{a} @ {b.weight((have, width), b[a].dtype)}")
        else:
            a = b.let(
                f"{a}[:, -{width}:]" if have >= width else f"{a}[:, {[i % have for i in range(width)]}]"
            )
        a = b.let(f"{a}.reshape({(-1, *shape)})")
    if dtype.is_floating_point:
        a = b.let(f"{floating(b, a)}.tanh()") if b.rng.random() < 0.8 else floating(b, a)
    elif b[a].is_floating_point():
        a = b.let(f"{a} > 0.173")
    return a if b[a].dtype == dtype else b.let(f"{a}.to({type_name(dtype)})")


SHARES = {
    **{unary: 12, binary: 16, masked: 4, cast: 3, lookup: 3, view: 14, copy: 10, along_axis: 8, norm: 3},
    **{with_weight: 9, between_activations: 4, merged: 6, write: 12, mix_rows: 2},
}
