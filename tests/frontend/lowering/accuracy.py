"""Run samples through the compiler, and hold their errors against PyTorch's own."""

import math
import os
from contextlib import nullcontext

import optree
import torch

import cellfuse as cf
from cellfuse.frontend.binding import CheckFailed, bind
from cellfuse.frontend.compiled import CompiledStep
from cellfuse.frontend.draws import Draws
from cellfuse.frontend.errors import NotCompilable
from cellfuse.frontend.observation import observe
from cellfuse.runtime.layout import Layout
from cellfuse.runtime.stages import Run
from cellfuse.runtime.unrolled import unroll

EVERYTHING = os.environ.get("CELLFUSE_OPINFO") == "all"
TIMES_PYTORCH = 4
ULPS = 4
# PyTorch's own formulas for these subtract a saturated function from its limit, as in 1 - tanh(x)². Their
# errors go by the size of those terms: in the result, and in the gradient.
_CANCELLING = {
    **dict.fromkeys(("tanh", "expm1"), (None, torch.ones_like)),
    "sigmoid": (None, torch.sigmoid),
    **dict.fromkeys(("silu", "mish"), (None, lambda x: x.sigmoid() * x.abs().clamp(1, 40))),
    "gelu": (lambda x: x.abs().clamp(max=10), lambda x: x.abs().clamp(1, 10) ** 2),
    "special.ndtr": (torch.ones_like, None),
    "tanhshrink": (lambda x: x.tanh().abs(), torch.ones_like),
    "softsign": (None, lambda x: 1 / (1 + x.abs())),
}


def _leaves(tensors, dtype=None):
    return [t.detach().to(dtype or t.dtype).requires_grad_() if t.is_floating_point() else t for t in tensors]


def _returnable(t):
    """A large integer would fail its check."""
    return t if t.is_floating_point() or t.dtype == torch.bool else t.double()


class Cell:
    """Several samples side by side, in a batch of one. Those `in_loop` take their rows from the state."""

    def __init__(self, samples, in_loop):
        self.functions, self.in_loop = [sample.function for sample in samples], in_loop
        self.rows = [_leaves(sample.rows) for sample in samples]
        self.captures = [_leaves(sample.captures) for sample in samples]

    def arguments(self):
        """The input of one step, and the state."""
        rows, unused = [[t[None] for t in each] for each in self.rows], [[torch.zeros(1, 1)]]
        x, state = (unused, rows) if self.in_loop else (rows, unused)
        return optree.tree_map(lambda t: t[:, None], x), state

    def __call__(self, x, state):
        given = zip(self.functions, state if self.in_loop else x, self.captures, strict=True)
        results = [f(*[t[0] for t in rows], *captures) for f, rows, captures in given]
        return [[_returnable(t)[None] for t in each] for each in results], state

    def with_gradients(self, outputs):
        results = [[y[0, 0] for y in each] for each in outputs]
        return _with_gradients(results, [a + b for a, b in zip(self.rows, self.captures, strict=True)])


def lower(cell, x, state):
    """The step that the cell takes at the first of the inputs `x`, and what was seen of it."""
    seen = observe(cell, optree.tree_map(lambda t: t[:, 0], x), state, Draws(), nullcontext())[1]
    if seen.problem:
        raise NotCompilable(seen.problem)
    return CompiledStep(seen, None), seen


def interpret(cell, x, state):
    """The outputs of that step, from the IR's interpreter."""
    step, seen = lower(cell, x, state)
    xs, states = optree.tree_leaves(x), optree.tree_leaves(state)
    binding, layout = bind(step, seen.recorder.captures, []), Layout(1, len(xs[0]), False, xs[0].device)

    def execute(tensors):
        given = dict(zip(binding.program.sources, tensors, strict=True))
        results = unroll(binding.program.step, given, layout, False)
        if step.lowered.checked and (status := results[len(step.outputs)]).min() < 0:
            raise CheckFailed(status)
        return results

    return step.trees[0].unflatten(binding.run(xs, states, Run(layout, False), execute=execute)[0])


def interpreted(sample, in_loop):
    """The sample's results and gradients."""
    cell = Cell([sample], in_loop)
    return cell.with_gradients(interpret(cell, *cell.arguments()))[0]


def compiled(samples, in_loop):
    """The results and gradients of each sample, from one call's kernels."""
    cell = Cell(samples, in_loop)
    x, state = cell.arguments()
    return cell.with_gradients(cf.dynamic_rnn(cell, x, None, state, backend="compiled")[0])


def works_in_float64(sample):
    tensors = [*sample.rows, *sample.captures]
    return any(t.dtype == torch.float64 for t in (*tensors, *map(_returnable, sample.function(*tensors))))


def _with_gradients(results, operands, seed=0):
    """For each sample, its results and the gradients of a fixed mix of them."""
    ends, weights = [], []
    for each in results:
        generator = torch.Generator().manual_seed(0)
        for t in each:
            weight = torch.randint(32, 256, t.shape, generator=generator) / 128  # exact in any type
            if t.requires_grad:
                ends.append(t)
                weights.append(_nudged(weight.to(t.dtype), seed))
    sources = [t for each in operands for t in each if t.requires_grad]
    found = torch.autograd.grad(ends, sources, weights, allow_unused=True) if ends else [None] * len(sources)
    gradients = iter(found)
    return [
        ([t.detach() for t in mine], [next(gradients) if t.requires_grad else None for t in given])
        for mine, given in zip(results, operands, strict=True)
    ]


def _nudged(t, seed):
    """Each number moved to a neighbour. Equal numbers stay equal, and whole numbers and halves stay put."""
    if not seed or not t.is_floating_point():
        return t
    up = (t.double().frexp()[0] * 1e4 * ((seed + 1) // 2)).sin() * (-1) ** seed > 0
    moved = t.nextafter(torch.where(up, math.inf, -math.inf).to(t.dtype))
    return t.where(((t * 2).frac() == 0) & (t.abs() <= 1000) | ~t.isfinite() | ~moved.isfinite(), moved)


def in_pytorch(sample, dtype=None, seed=0, **options):
    operands = _leaves([_nudged(t, seed) for t in (*sample.rows, *sample.captures)], dtype)
    return _with_gradients([list(map(_returnable, sample.function(*operands, **options)))], [operands], seed)[
        0
    ]


def faults(sample, found):
    """Where `found` lies further from float64's answer than a few times PyTorch's own error."""
    operands, want = [*sample.rows, *sample.captures], in_pytorch(sample)
    for kind, name in enumerate(("result", "gradient")):
        for i, (got, own) in enumerate(zip(found[kind], want[kind], strict=True)):
            if _form(got) != _form(own):
                yield f"{sample.label}: {name} {i} is {_form(got)}, not {_form(own)}"
            elif own is not None and (wrong := _wrong(sample, kind, i, got.to_dense(), want)).any():
                at = [t.expand(own.shape)[wrong][:4].tolist() for t in operands if t.shape in (own.shape, ())]
                numbers = [t.to_dense()[wrong][:4].tolist() for t in (got, own)]
                yield f"{sample.label}: {name} {i} is {numbers[0]}, not {numbers[1]}, at {at}"


def _form(t):
    return None if t is None else (t.dtype, t.shape)


def _wrong(sample, is_gradient, i, got, want):
    operands, own = [*sample.rows, *sample.captures], want[is_gradient][i].to_dense()
    wrong = (got != own) & ~(got.isnan() & own.isnan())
    if not wrong.any() or not own.is_floating_point():
        return wrong
    by_element = sample.elementwise and own.numel() == want[0][0].numel()
    limits = torch.finfo(own.dtype)
    least = limits.tiny * limits.eps
    if is_gradient:
        # Any gradient will do for what is not a number, and the backward pass may flush denormals.
        working = torch.finfo(torch.promote_types(own.dtype, torch.float32))
        least, flushed = max(least, working.tiny / working.eps), torch.tensor(False)
        for t in operands if by_element else ():
            flushed = flushed | ((t != 0) & (t.abs() < working.tiny / working.eps))
        ignored = (want[0][0].isnan() | flushed).view(own.shape) if by_element else ~operands[i].isfinite()
        if sample.elementwise and not by_element:  # a sum over what the operand was broadcast to
            ignored = ignored | want[0][0].isnan().any()
        wrong &= own.isfinite() & ~ignored

    # PyTorch's error is its largest at the operands and their neighbours. At one point it may be 0 by luck.
    exact = in_pytorch(sample, torch.float64, in_place=False)[is_gradient][i].to_dense()
    exact = exact.where(~exact.isnan(), own)
    near = [in_pytorch(sample, seed=seed)[is_gradient][i].to_dense() for seed in range(1, 5)]
    error = torch.stack([(t.double() - exact).abs() for t in (own, *near)]).nan_to_num(0, 0).amax(0)
    if own.dtype == torch.float64 and not by_element:  # nothing is wider, so scale its error in float32
        narrow = in_pytorch(sample, torch.float32)[is_gradient][i].to_dense()
        error += (narrow - exact).abs().nan_to_num(0, 0) * limits.eps / torch.finfo(torch.float32).eps
    size = exact.abs()
    if terms := _CANCELLING.get(sample.name, (None, None))[is_gradient]:
        size = size + terms(operands[0].double())
    allowed = TIMES_PYTORCH * error + ULPS * limits.eps * size.nan_to_num(0, 0) + least
    close = (got.double() - exact).abs() <= (allowed if by_element else allowed.max())
    return wrong & ~close & (got != exact.to(got.dtype))
