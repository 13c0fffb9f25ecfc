"""Statements that use PyTorch's layers, linear algebra, complex numbers, and operators that have no rule."""

import torch

from .body import type_name
from .statements import fitted

_SYSTEMS = (  # of a well-conditioned matrix, a positive definite one, and a vector
    *("torch.linalg.solve({0}, {2}[..., None])", "{0}.inverse()", "{0}.det()", "{0}.slogdet()[1]"),
    *("torch.linalg.cholesky({1})", "{2}[..., None].cholesky_solve(torch.linalg.cholesky({1}))"),
    *("torch.linalg.solve_triangular({1}, {0}, upper=True, left=False)", "torch.linalg.eigvalsh({1})"),
)
_OF_COMPLEX = (  # a value, and a weight
    *("({0} * {1}).real", "({0} - {1}.conj()).imag", "({0}.exp() + 5).abs()", "({1} / ({0} + 3)).real"),
    *("torch.view_as_real({0} * 1j)", "({0}[:, None] @ {1}[:, None]).imag", "({0} * {1}).tanh().real"),
    "torch.fft.ifft({0} * {1}).imag",
)
_WITHOUT_A_RULE = (  # a value of shape [B, 2, 4], and filters
    *(
        "F.conv_transpose1d({0}, {1})",
        "F.avg_pool1d(F.conv_transpose1d({0}, {1}), 2)",
        "{0}.logcumsumexp(-1)",
    ),
    *("({0} + 2).lgamma()", "torch.fft.rfft({0}).imag", "F.interpolate({0}, 6, mode='linear')"),
    "torch.linalg.matrix_exp({0} @ {0}.mT / 4)",
)
_OVER_THE_BATCH = (
    *("{0} - {0}.mean(0)", "{0} / (1 + {0}.norm())", "{0} * {0}.amax()", "{0} * {0}.logsumexp(0)"),
    *("{0} / ({0}.var(0, correction=0) + 1)", "{0} * ({0} > 0.973).any()", "({0} @ {0}.T) @ {0} / len({0})"),
)


def _tame(b, a, shape):
    """Between -1 and 1, in a type that all these operators take."""
    dtype = torch.float64 if b[a].dtype == torch.float64 else b.scope["float32"]
    return b.let(f"{fitted(b, a, shape, dtype)}.tanh()"), dtype


def recurrent_layer(b, a):
    rng, steps, layers = b.rng, b.rng.choice([1, 1, 2]), b.rng.choice([1, 2])
    (name, gates), both = rng.choice([("lstm", 4), ("gru", 3), ("rnn_tanh", 1)]), rng.random() < 0.3
    x, dtype = _tame(b, a, (steps, 3))
    h = b.let(f"{fitted(b, b.pick(), (layers * (1 + both), 2), dtype)}.tanh().transpose(0, 1).contiguous()")
    widths = [width for width in (3, 2 + 2 * both)[:layers] for _ in range(1 + both)]
    shapes = [(2 * gates, *rest) for width in widths for rest in ((width,), (2,), (), ())]
    weights = ", ".join(b.weight(shape, dtype) for shape in shapes)
    state = f"({h}, -{h})" if name == "lstm" else h
    call = f"torch.{name}({x}, {state}, [{weights}], True, {layers}, 0.0, True, {both}, True)"
    return b.let(f"{call}[{rng.choice([0, -1])}]")


def masked_attention(b, a):
    q, dtype = _tame(b, a, (2, 3, 2))
    k = b.let(f"{fitted(b, b.pick(), (2, 3, 2), dtype)}.tanh()")
    masks = ["is_causal=True", f"({k} > 0.173)[..., :1].mT", f"{q}[..., :1] * {k}[..., :1].mT"]
    return b.let(f"F.scaled_dot_product_attention({q}, {k}, {k}, {b.rng.choice(masks)})")


def linear_system(b, a):
    size = b.rng.choice([1, 2, 3, 4])
    m, dtype = _tame(b, a, (size, size))
    eye = f"torch.eye({size}, dtype={type_name(dtype)})"
    general = b.let(f"{m} + {size + 1} * {eye}.roll({b.rng.randrange(size)}, 0)")
    positive = b.let(f"{m} @ {m}.mT + (9 * {eye}.cumsum(0).sum(0)).diag()")  # its eigenvalues lie apart
    return b.let(b.rng.choice(_SYSTEMS).format(general, positive, f"{m}[:, 0]"))


def complex_arithmetic(b, a):
    x, dtype = _tame(b, a, (2, 3))
    z = b.rng.choice([f"torch.complex(*{x}.unbind(1))", f"torch.polar({x}[:, 0] + 1, {x}[:, 1])"])
    weight = f"torch.view_as_complex({b.weight((3, 2), dtype)}).sgn()"
    return b.let(b.rng.choice(_OF_COMPLEX).format(z, f"({weight} / 2)"))


def without_a_rule(b, a):
    x, dtype = _tame(b, a, (2, 4))
    return b.let(b.rng.choice(_WITHOUT_A_RULE).format(x, b.weight((2, 3, 2), dtype)))


def over_the_batch(b, a):
    result = b.let(b.rng.choice(_OVER_THE_BATCH).format(_tame(b, a, (3,))[0]))
    b.mixes_rows = True
    return result


SHARES = dict.fromkeys(
    (recurrent_layer, masked_attention, linear_system, complex_arithmetic, without_a_rule, over_the_batch), 1
)
