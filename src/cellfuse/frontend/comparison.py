"""Whether a kernel's results and gradients differ from PyTorch's by more than rounding explains.

Most agree to a few units in the last place, and that settles it. Otherwise the step is interpreted in
float64, once as it is and twice with each operation rounded to a few bits fewer than its type has. How far
those runs drift apart is how far rounding can move this result. They also show the rows in which a
comparison, a maximum or a rounding is so close to a tie that it may fall either way. Those rows are left out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ir
from ..ir import Node
from ..runtime.arithmetic import Arithmetic
from ..runtime.stages import Run
from ..runtime.unrolled import unroll
from .binding import Binding
from .errors import NotCompilable

_BITS = {torch.float64: 53, torch.float32: 24, torch.float16: 11, torch.bfloat16: 8}
_TF32_BITS = 11
_ROUNDED_TO = {f"round_{str(dtype).removeprefix('torch.')}": bits for dtype, bits in _BITS.items()}
_SATURATING = ("tanh", "sigmoid", "expm1")  # their slopes come from the result, and cancel as it nears ±1
_EXACT = {"where", "maximum", "max", "neg", "abs", "detach", "cast", "straight_through", "tie", "const"}


def _from_whole(t: Tensor) -> Tensor:
    return t - t.round()


# For each operation with a jump in its value or its slope: how far its arguments are from that.
_MARGINS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys((*ir.COMPARISONS, "maximum"), lambda x, a, b: a.double() - b.double()),
    **dict.fromkeys(("abs", "sign", "elu", "celu"), lambda x, a: a),
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x, a: _from_whole(a)),
    "round": lambda x, a: _from_whole(a + 0.5),
    "fmod": lambda x, a, b: _from_whole(a / b),
    **dict.fromkeys(("hardsigmoid", "hardswish"), lambda x, a: a.abs() - 3),
    "max": lambda x, a: a - a.unflatten(1, (x.width, -1)).amax(2).repeat_interleave(a.shape[1] // x.width, 1),
}


class Case(NamedTuple):
    """A compiled call, and the tensors whose gradients are compared."""

    binding: Binding
    xs: list[Tensor]
    states: list[Tensor]
    run: Run
    noise: Sequence[Tensor]
    sources: list[Tensor]

    def results(self, execute: Callable | None = None) -> list[Tensor]:
        outputs, states = self.binding.run(self.xs, self.states, self.run, self.noise, execute)
        return [*outputs, *states]


def compare(case: Case, want: list[Tensor], ulps: int) -> list[tuple[float, bool]]:
    """For each result, then each gradient: its error over its largest value, and whether it is wrong.

    `want` are the results in PyTorch, on the same sources. An error within `ulps` needs no explanation.
    """
    got, arithmetic = case.results(), case.binding.program.arithmetic
    try:
        expected = _with_gradients(case, want)
    except (RuntimeError, IndexError) as failure:
        raise NotCompilable(f"PyTorch cannot differentiate all of its results ({failure})") from None
    pairs = list(zip(_with_gradients(case, got), expected, strict=True))
    bits = _fewest_bits(case.binding, want)
    slacks = [_slack(min(bits, _BITS.get(t.dtype, bits)), ulps) for t in (*want, *case.sources)]
    errors = [_distance(*pair, i >= len(want)) / max(_size(pair[1]), 1e-300) for i, pair in enumerate(pairs)]
    if all(error <= slack for error, slack in zip(errors, slacks, strict=True)):
        return [(error, False) for error in errors]

    runs = [_Interpretation(case, arithmetic, fewer) for fewer in (None, 0, 1)]
    keep = ~(runs[0].near_ties(runs[1:]) | runs[0].has_nan)
    # Around NaN, PyTorch's own gradients differ between its vector code and its scalar code.
    compared = len(want) if runs[0].has_nan.any() else len(errors)
    kept = keep if keep.any() else None
    got, want, exact, *rough = (
        _with_gradients(case, r, kept) for r in (got, want, *(r.results for r in runs))
    )
    limits = torch.finfo(arithmetic.dtype)
    verdicts, largest = [], max(map(_size, expected[len(errors) - len(case.sources) :]), default=0.0)
    for i, error in enumerate(errors):
        is_gradient = i >= len(errors) - len(case.sources)
        drift = max(_size(other[i] - exact[i]) for other in rough)
        # A gradient such as that of a bias under a softmax is zero, and all that shows of it is rounding.
        if is_noise := is_gradient and _size(exact[i]) < drift:
            error *= _size(pairs[i][1]) / max(largest, 1e-300)
        allowed = slacks[i] * _size(want[i]) + (64 if is_noise else 4) * drift
        flushed = limits.tiny / limits.eps * is_gradient
        verdicts.append(
            (error, i < compared and not _distance(got[i], want[i], is_gradient) <= allowed + flushed)
        )
    return verdicts


def _slack(bits: int, ulps: int) -> float:
    return (ulps if bits > _TF32_BITS else max(ulps // 64, 2)) * 2.0 ** (1 - bits)


def _with_gradients(case: Case, results: list[Tensor], keep: Tensor | None = None) -> list[Tensor]:
    """The results, then the gradients of a fixed random mix of them, from the sorted rows to `keep`."""
    layout, outputs = case.run.layout, len(results) - len(case.states)
    generator, ends, weights, values = torch.Generator().manual_seed(0), [], [], []
    for i, t in enumerate(results):
        weight = torch.randn(t.shape, generator=generator, device="cpu").to(t.device)
        value = t.detach().double()
        if keep is not None:
            mask = layout.unpack(layout.spread(keep[:, None]), ()) if i < outputs else layout.unsort(keep)
            mask = mask.reshape(*mask.shape, *[1] * (t.dim() - mask.dim()))
            weight, value = weight * mask, value.where(mask, 0)
        values.append(value)
        if t.requires_grad:
            ends.append(t)
            weights.append(weight.to(t.dtype))
    gradients: Sequence[Tensor | None] = [None] * len(case.sources)
    if ends and case.sources:
        # `grad` would import SymPy to check the weights' shapes.
        total = sum((t * weight).sum() for t, weight in zip(ends, weights, strict=True))
        gradients = torch.autograd.grad(total, case.sources, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]
    for source, g in zip(case.sources, gradients, strict=True):
        values.append(source.new_zeros(source.shape) if g is None else g.to_dense())
    return values


def _size(t: Tensor) -> float:
    return float(t.detach().nan_to_num(0, 0, 0).abs().max()) if t.numel() else 0.0


def _distance(got: Tensor, want: Tensor, is_gradient: bool) -> float:
    """Where PyTorch's own gradient is not a number, any will do."""
    if got.shape != want.shape:
        return math.inf
    finite = want.isfinite()
    if (got.isfinite() != finite)[finite if is_gradient else ...].any():
        return math.inf
    return _size(got - want)


def _fewest_bits(binding: Binding, results: list[Tensor]) -> int:
    program = binding.program
    bits = [_ROUNDED_TO.get(x.op, 53) for x in program.step.nodes()] + [
        _BITS.get(t.dtype, 53) for t in results
    ]
    return min(*bits, _matmul_bits(program.arithmetic))


def _matmul_bits(arithmetic: Arithmetic) -> int:
    tf32 = arithmetic.tf32 and arithmetic.dtype == torch.float32
    return (
        _BITS[arithmetic.operands] if arithmetic.operands else _TF32_BITS if tf32 else _BITS[arithmetic.dtype]
    )


def _rounded(t: Tensor, bits: int) -> Tensor:
    mantissa, exponent = torch.frexp(t)
    rough = torch.ldexp((mantissa * 2.0**bits).round() / 2.0**bits, exponent.double())
    return rough.where(rough.isfinite(), t)


class _Rough(torch.autograd.Function):
    """Round a value, where it was not `exact`. Dither its gradient, or equal terms would cancel."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, exact: Tensor, bits: int, generator: torch.Generator) -> Tensor:
        ctx.bits, ctx.generator = bits, generator
        return t.where(exact, _rounded(t, bits))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None, None]:
        dither = 2 * torch.rand(g.shape, generator=ctx.generator, dtype=g.dtype, device="cpu") - 1
        return g * (1 + dither.to(g.device) * 2.0 ** -(ctx.bits + 1)), None, None, None


class _Interpretation:
    """The case in float64. Unless `fewer` is None, it rounds worse than the real types do."""

    def __init__(self, case: Case, arithmetic: Arithmetic, fewer: int | None) -> None:
        self.arithmetic, self.fewer = arithmetic, fewer
        self.margins: list[Tensor] = []
        self.has_nan = torch.zeros(
            case.run.layout.batch, dtype=torch.bool, device=arithmetic.device
        )  # by row
        program, (layout, reverse, *_) = case.binding.program, case.run
        self.generator = torch.Generator().manual_seed(fewer or 0)
        self.bits: dict[Node, int] = {}  # of the nodes whose type is narrower than the working one
        for x in reversed(program.step.nodes()):
            if x.op in _ROUNDED_TO:
                self.bits[x.args[0]] = min(_ROUNDED_TO[x.op], self.bits.get(x, 53))

        def execute(tensors: list[Tensor]) -> list[Tensor]:
            given = {
                x: t.double() if t.is_floating_point() else t
                for x, t in zip(program.sources, tensors, strict=True)
            }
            return unroll(program.step, given, layout, reverse, self._adjust)

        self.results = case.results(execute)

    def _adjust(self, x: Node, t: Tensor, args: list[Tensor]) -> Tensor:
        if x.op in _MARGINS:
            self.margins.append(_MARGINS[x.op](x, *(arg.detach() for arg in args)))
        if x.dtype == torch.bool:
            return t
        t = t.double()
        self.has_nan[: len(t)] |= t.isnan().any(1)
        if self.fewer is None or x.op in _EXACT or ir.OPS[x.op].kind == "movement":
            return t
        bits = _matmul_bits(self.arithmetic) if x.op in ("matmul", "mul") else _BITS[self.arithmetic.dtype]
        bits = _ROUNDED_TO.get(x.op, bits)
        own = self.bits.get(x, _BITS[self.arithmetic.dtype])
        if x.op == "sub":  # where this cancels exactly, PyTorch's order of the same operations may not
            t = t + args[0].where(t == 0, 0) * 2.0 ** -self._fewer(max(own, _BITS[torch.float32]))
        if x.op == "gelu":  # PyTorch's `1 + erf` cancels for negative arguments
            t = t + args[0] * 2.0 ** -self._fewer(own)
        if x.op in _SATURATING:
            slope = t.detach().clamp(-1, 1) * 2.0 ** -self._fewer(own)
            t = t + (args[0] - args[0].detach()).nan_to_num(0.0) * slope
        exact = t == (args[0] if x.op in _ROUNDED_TO else t.float())
        return _Rough.apply(t, exact, self._fewer(bits), self.generator)

    def _fewer(self, bits: int) -> int:
        return bits - (self.fewer or 0) - (4 if bits > _TF32_BITS else 1)

    def near_ties(self, others: Sequence["_Interpretation"]) -> Tensor:
        """By sorted row."""
        near = torch.zeros_like(self.has_nan)
        for margin, *moved in zip(self.margins, *(other.margins for other in others), strict=True):
            drift = torch.stack([(other - margin).abs() for other in moved]).amax(0)
            close = ((margin.abs() <= drift) & (drift > 0) & drift.isfinite()).any(1)
            near[: len(close)] |= close
        return near
