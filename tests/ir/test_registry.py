"""The parts of each registry entry agree: its reference, its gradient, its expansion and its code."""

import itertools
import math

import pytest
import torch

from cellfuse import ir
from cellfuse.codegen.llvm import functions as llvm_functions
from cellfuse.codegen.triton import functions as triton_functions
from cellfuse.ir import OPS, Partial, Weight
from cellfuse.ir.calls import across
from cellfuse.ir.interpreter import interpret

CPU, DOUBLE = torch.device("cpu"), torch.float64
POINTS = [0.0, 1e-9, 0.3, 0.5, 1.0, 1.7, 2.0, 3.0, 7.5, 17.0, 30.0]
POINTS += [-point for point in POINTS[1:]]
WHOLE = [sign * n for n in (1, 2, 3, 7, 97, 2**24 - 1, 2**24) for sign in (1, -1)]
SPECIAL = [math.inf, -math.inf, math.nan]
PARAMETERS = {
    "cast": [(DOUBLE,)],
    "power": [(n,) for n in (0.0, 2.0, 3.0, 4.0, 5.0, 1.5, -1.0, -2.0, -3.0)],
    "elu": [(1.0, 1.0, 1.0), (0.5, 2.0, 3.0)],
    "celu": [(1.0,), (0.8,)],
    "softplus": [(1.0, 20.0), (2.0, 6.0)],
}
PARAMETERS["custom"] = []  # its gradient is traced from a custom Function, and is tested with those
POINTWISE = [(name, attr) for name in sorted(ir.POINTWISE) for attr in PARAMETERS.get(name, [None])]


def leaf(number, width, dtype=DOUBLE):
    return ir.leaf("input", number, width, dtype)


def on_grid(name, attr, points):
    """The operation, and its leaves' values: all combinations of the points, one in each row."""
    grid = torch.tensor(list(itertools.product(points, repeat=OPS[name].arity[0])), dtype=DOUBLE)
    columns = list(grid.split(1, 1))
    columns[0] = columns[0] > 0 if name == "where" else columns[0]
    values = {leaf(i, 1, t.dtype): t.clone() for i, t in enumerate(columns)}
    return ir.node(name, list(values), 1, attr), values


def assert_gradient_is_autograds(x, values):
    inputs = [values[arg].requires_grad_() for arg in x.args if arg.dtype.is_floating_point]
    result = interpret([x], values, CPU)[x]
    g = leaf("gradient", x.width)
    values[g] = torch.rand_like(result) + 0.5
    wanted = iter(torch.autograd.grad(result, inputs, values[g], materialize_grads=True))
    for arg, share in zip(x.args, OPS[x.op].gradient(x, g, x, *x.args), strict=True):
        if not arg.dtype.is_floating_point:
            assert share is None
            continue
        want = next(wanted)
        got = torch.zeros_like(want)
        if share is not None:
            columns, share = share if isinstance(share, Partial) else (0, share)
            columns = range(columns, columns + share.width) if isinstance(columns, int) else columns
            found = interpret([share], values, CPU)[share].expand(len(want), -1)
            got.index_add_(1, torch.tensor(columns), found.detach())
        known = want.isfinite()
        assert known.any()
        unfused = 2.0**-52 * (x.op == "tanh")  # PyTorch computes 1 - y² with one rounding
        torch.testing.assert_close(got[known], want[known], rtol=1e-12, atol=unfused)


@pytest.mark.parametrize(("name", "attr"), [case for case in POINTWISE if OPS[case[0]].gradient], ids=str)
def test_pointwise_gradient_is_that_of_the_reference(name, attr):
    assert_gradient_is_autograds(*on_grid(name, attr, POINTS))


@pytest.mark.parametrize(("name", "attr"), [case for case in POINTWISE if not OPS[case[0]].gradient], ids=str)
def test_without_a_gradient_the_reference_has_none(name, attr):
    x, values = on_grid(name, attr, POINTS)
    for t in values.values():
        t.requires_grad_()
    assert not interpret([x], values, CPU)[x].requires_grad


A, B = leaf(0, 6), leaf(1, 4)
ON_ROWS = [
    *(across(kind, A) for kind in ("sum", "max")),
    ir.part(A, 1, 3),
    ir.concat([A, B]),
    ir.repeat(A, 3),
    ir.gather(A, [5, 0, 0, 2]),
    *(ir.reduce(name, A, runs) for name in sorted(ir.REDUCTIONS) for runs in (1, 2)),
    *(ir.scan(name, A, runs) for name in sorted(ir.SCANS) for runs in (1, 2)),
    *(
        ir.take(A, leaf(2, count, torch.int64), blocks)
        for count, blocks in [(1, ir.Blocks(6)), (2, ir.Blocks(3)), (2, ir.Blocks(3, 2)), (10, ir.Blocks(3))]
    ),
    ir.node("matmul", [A], 4, Weight(0, 1, 7)),
    ir.node("matmul", [A, B], 4, Weight(0, 0, 6)),
    ir.node("matmul", [A], 8, Weight(0, 0, 3, groups=2, shared=True)),
    ir.node("matmul", [A], 8, Weight(1, 0, 3, groups=2)),
]


@pytest.mark.parametrize("x", ON_ROWS, ids=repr)
def test_gradient_along_rows_is_that_of_the_reference(x):
    """Small whole numbers make ties for a maximum, and any number of zeros for a product."""
    values = {arg: torch.randint(-2, 3, (200, arg.width)).double() for arg in (A, B)}
    if x.op == "take":
        values[x.args[1]] = torch.randint(x.attr.size, (200, x.args[1].width))
    values |= {0: torch.rand(7, 4, dtype=DOUBLE), 1: torch.rand(2, 3, 4, dtype=DOUBLE)}
    assert_gradient_is_autograds(x, values)


def test_every_gradient_is_tested():
    assert {name for name, op in OPS.items() if op.gradient} <= ir.POINTWISE | {x.op for x in ON_ROWS}


@pytest.mark.parametrize(("name", "attr"), [case for case in POINTWISE if OPS[case[0]].expansion], ids=str)
def test_composite_expands_to_its_reference(name, attr):
    points = POINTS + SPECIAL * (name not in ("lerp", "gelu"))
    x, values = on_grid(name, attr, WHOLE if name in ("floor_divide", "modulo") else points)
    expanded = OPS[name].expansion(x, *x.args)
    assert {y.op for y in ir.walk([expanded]) if y.args} <= ir.PRIMITIVES | {"cast"}
    interpret([x, expanded], values, CPU)
    cancelled = 1e-14 * (name in ("lerp", "gelu"))  # as in PyTorch's own formulas
    torch.testing.assert_close(values[expanded], values[x], rtol=1e-14, atol=cancelled, equal_nan=True)


def test_each_primitive_has_a_line_in_both_code_generators():
    assert set(llvm_functions.POINTWISE) == set(triton_functions.POINTWISE) == ir.PRIMITIVES
