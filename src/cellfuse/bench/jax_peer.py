"""The built-in cells as a JAX user writes them: one jitted scan, with the input product taken out of it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax.nn import log_sigmoid, sigmoid

from .workload import Contender, Workload

Weights = dict[str, Any]


class Equations(NamedTuple):
    """`step(weights, x, *state)` returns the next state, whose last part is the output.

    It gets `x · weights["input"] + weights["bias"]` in place of x, as far as there are such weights.
    """

    weights: Weights
    step: Callable[..., tuple]
    states: int


def _lstm_update(gates: Any, c: Any, forget_bias: float) -> tuple:
    i, j, f, o = jnp.split(gates, 4, -1)
    c = sigmoid(f + forget_bias) * c + sigmoid(i) * jnp.tanh(j)
    return c, sigmoid(o) * jnp.tanh(c)


def _lstm(cell: Any) -> Equations:
    def step(w: Weights, x: Any, c: Any, h: Any) -> tuple:
        return _lstm_update(x + h @ w["state"], c, cell.forget_bias)

    inputs, state = cell.kernel.chunk(2)
    return Equations({"input": inputs, "bias": cell.bias, "state": state}, step, 2)


def _gru(cell: Any) -> Equations:
    def step(w: Weights, x: Any, h: Any) -> tuple:
        (xr, xu, xn), (hr, hu, hn) = jnp.split(x, 3, -1), jnp.split(h @ w["state"], 3, -1)
        n = jnp.tanh(xn + sigmoid(xr + hr) * (hn + w["state_bias"]))
        return (n + sigmoid(xu + hu) * (h - n),)

    (inputs, state), (from_x, from_h) = cell.gates.kernel.chunk(2), cell.candidate.values()
    weights = {
        "input": torch.cat([inputs, from_x.kernel], 1),
        "bias": torch.cat([cell.gates.bias, from_x.bias]),
        "state": torch.cat([state, from_h.kernel], 1),
        "state_bias": from_h.bias,
    }
    return Equations(weights, step, 1)


def _tf_gru(cell: Any) -> Equations:
    def step(w: Weights, x: Any, h: Any) -> tuple:
        gates, candidate = jnp.split(x, [2 * cell.num_units], -1)
        r, u = jnp.split(sigmoid(gates + h @ w["gates"]), 2, -1)
        n = jnp.tanh(candidate + (r * h) @ w["candidate"])
        return (n + u * (h - n),)

    (x_gates, gates), (x_candidate, candidate) = cell.gates.kernel.chunk(2), cell.candidate.kernel.chunk(2)
    weights = {
        "input": torch.cat([x_gates, x_candidate], 1),
        "bias": torch.cat([cell.gates.bias, cell.candidate.bias]),
        "gates": gates,
        "candidate": candidate,
    }
    return Equations(weights, step, 1)


def _layer_norm_lstm(cell: Any) -> Equations:
    def norm(t: Any, gain: Any, shift: Any) -> Any:
        centred = t - t.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(t.var(-1, keepdims=True) + 1e-12) * gain + shift

    def step(w: Weights, x: Any, c: Any, h: Any) -> tuple:
        gates = jnp.split(x + h @ w["state"], 4, -1)
        i, j, f, o = (norm(gate, *scale) for gate, scale in zip(gates, w["norms"], strict=False))
        c = norm(sigmoid(f + cell.forget_bias) * c + sigmoid(i) * jnp.tanh(j), *w["norms"][4])
        return c, sigmoid(o) * jnp.tanh(c)

    inputs, state = cell.kernel.chunk(2)
    norms = [(norm.weight, norm.bias) for norm in cell.norms.values()]
    return Equations({"input": inputs, "state": state, "norms": norms}, step, 2)


def _slstm(cell: Any) -> Equations:
    def step(w: Weights, x: Any, c: Any, n: Any, m: Any, h: Any) -> tuple:
        i, j, f, o = jnp.split(x + h @ w["state"], 4, -1)
        log_f = log_sigmoid(f + cell.forget_bias) + m
        m = jnp.where(n == 0, i, jnp.maximum(i, log_f))
        i, f = jnp.exp(i - m), jnp.exp(jnp.where(log_f > m, 0, log_f - m))
        c, n = f * c + i * jnp.tanh(j), f * n + i
        return c, n, m, sigmoid(o) * c / n

    (state,) = cell.recurrent_kernel
    return Equations({"input": cell.input.kernel, "bias": cell.input.bias, "state": state}, step, 4)


def _mogrifier(cell: Any) -> Equations:
    """The state gates the input first, so no product can leave the loop."""

    def step(w: Weights, x: Any, c: Any, h: Any) -> tuple:
        for turn, (kernel, bias) in enumerate(w["rounds"]):
            if turn % 2 == 0:
                x = 2 * sigmoid(h @ kernel + bias) * x
            else:
                h = 2 * sigmoid(x @ kernel + bias) * h
        return _lstm_update(jnp.concatenate([x, h], -1) @ w["kernel"] + w["gate_bias"], c, cell.forget_bias)

    rounds = [(product.kernel, product.bias) for product in cell.rounds]
    return Equations({"rounds": rounds, "kernel": cell.kernel, "gate_bias": cell.bias}, step, 2)


_EQUATIONS = {
    "lstm": _lstm,
    "gru": _gru,
    "tf-gru": _tf_gru,
    "layer-norm-lstm": _layer_norm_lstm,
    "slstm": _slstm,
    "mogrifier": _mogrifier,
}


def scan(work: Workload) -> Iterator[Contender]:
    steps, batch, units = work.case.shape
    weights, step, states = _EQUATIONS[work.case.name](work.cell)

    def forward(w: Weights, x: Any, lengths: Any) -> Any:
        def body(state: tuple, at: tuple) -> tuple:
            x, live = at
            new = step(w, x, *state)
            if live is None:
                return new, new[-1]
            return tuple(jnp.where(live, *pair) for pair in zip(new, state, strict=True)), new[-1] * live

        if "input" in w:
            x = (x.reshape(-1, units) @ w["input"] + w.get("bias", 0)).reshape(steps, batch, -1)
        live = None if lengths is None else (jnp.arange(steps)[:, None] < lengths)[..., None]
        return jax.lax.scan(body, (jnp.zeros((batch, units), x.dtype),) * states, (x, live))[1]

    @jax.jit
    def run(w: Weights, x: Any, lengths: Any, cotangent: Any) -> tuple:
        if cotangent is None:
            return (forward(w, x, lengths),)
        y, pull_back = jax.vjp(lambda x, w: forward(w, x, lengths), x, w)
        return y, *jax.tree.leaves(pull_back(cotangent))

    cotangent = None if work.case.inference else work.cotangent(work.x.shape)
    arguments = jax.tree.map(
        lambda t: jax.device_put(t.detach().contiguous().numpy(), jax.devices("cpu")[0]),
        (weights, work.x, work.lengths, cotangent),
    )
    yield Contender("JAX", "peer", lambda: jax.block_until_ready(run(*arguments)))
