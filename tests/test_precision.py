"""Matmuls by int8 and bfloat16 weights."""

from itertools import product

import optree
import pytest
import torch
from plain_loop import assert_close, plain_loop

import cellfuse as cf
from cellfuse import ops
from cellfuse.codegen.llvm import quantized, target
from cellfuse.runtime.cpu import gemm, native

HOST = target.current()
# Each instruction that this processor can run, and none.
SUBSETS = [[], ["avx", "avx2"], ["avx", "avx2", "avxvnni"], ["avx", "avx2", "avx512f", "avx512bw"]]
TARGETS = [HOST] + [
    HOST._replace(cpu="x86-64", features=",".join(f"+{name}" for name in names))
    for names in SUBSETS
    if HOST.is_x86 and all(map(HOST.has, names))
]


W = 74


class Heads(cf.RNNCell):
    """Block-diagonal weights, before the loop and in it."""

    state_size = W

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(2, 2, W // 2, W // 2) / 10)

    def forward(self, x, h):
        a, b = (
            torch.einsum("bgi,gio->bgo", t.view(-1, 2, W // 2), w)
            for t, w in zip((x, h), self.weights, strict=True)
        )
        h = torch.tanh(a + b).flatten(1)
        return h, h


CELLS = {
    "lstm": lambda: cf.LSTMCell(W, 37),
    "stack": lambda: cf.MultiRNNCell([cf.GRUCell(W, 37), cf.GRUCell(37, 37)]),
    "heads": Heads,
}


def whole_numbers(rows, inner):
    """Rows that quantise exactly, each with a scale of its own."""
    t = torch.randint(-127, 128, (rows, inner)).float()
    t[:, 0] = 127
    t[0] = -127  # whose products would saturate a pair's sum
    return t * 2.0 ** torch.randint(-3, 3, (rows, 1))


@pytest.mark.parametrize("chosen", TARGETS, ids=lambda t: f"{quantized._instruction(t)}{t.vector_bytes}")
def test_int8_sums_are_exact_with_every_instruction(chosen, monkeypatch, threads):
    threads(2)
    monkeypatch.setattr(target, "current", lambda: chosen)
    code = gemm.library_for.__wrapped__(torch.float32, torch.int8)
    monkeypatch.undo()
    monkeypatch.setattr(gemm, "library_for", lambda *_: code)
    for rows, inner, columns in [(1, 1, 1), (2, 37, 70), (7, 64, 64), (5, 203, 19), (431, 700, 131)]:
        a, b = whole_numbers(rows, inner), whole_numbers(columns, inner).T
        want, bias = (a.double() @ b.double()).float(), torch.randn(columns)
        for left, addend in product((a, a.T.contiguous().T), (None, bias)):
            got = ops.matmul(left, ops.prepare(b, torch.int8), addend)
            assert got.equal(want if addend is None else want + addend)


@pytest.mark.parametrize(("features", "instruction"), [("+neon", "portable"), ("+neon,+dotprod", "sdot")])
def test_int8_code_is_generated_for_arm(features, instruction):
    arm = target.NAMED["neon"]._replace(features=features)
    source = str(quantized.quantized_library(arm, quantized.QuantizedTiling.for_target(arm)))
    assert ("sdot" in source) == (instruction == "sdot") and native.object_code(source, arm)


def test_a_value_that_is_not_finite_spoils_only_its_row_or_column():
    a, b = torch.randn(5, 20), torch.randn(20, 4)
    a[0, 3], a[1, 19], a[2], b[5, 3] = torch.nan, torch.inf, 0, torch.nan
    got = ops.matmul(a, b, operands=torch.int8)
    assert got[:2].isnan().all() and got[:, 3].isnan().all() and not got[2, :3].any()
    assert_close(got[3:, :3], a[3:] @ b[:, :3], 0.15)


def test_a_matrix_that_int8_cannot_take_stays_exact():
    for a in (torch.ones(2, quantized.LONGEST * 3), torch.randn(2, 9).double()):
        assert_close(ops.matmul(a, ops.prepare(a.T, torch.int8)), a @ a.T)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("name", CELLS)
def test_a_narrow_frozen_cell_is_close_and_its_rows_stand_alone(name, precision):
    cell, x = CELLS[name]().eval(), torch.randn(9, 6, W)
    x[0] *= 1000
    frozen = cf.freeze(cell, precision)
    with torch.no_grad():
        got, want = cf.dynamic_rnn(frozen, x, backend="compiled")[0], plain_loop(cell, x)[0]
    assert 1e-5 < (got - want)[1:].norm() / want[1:].norm() < 0.02
    assert_close(cf.dynamic_rnn(frozen, x[3:4])[0], got[3:4], 0 if precision == "int8" else 1e-2)
    state = cell.zero_state(9)
    for t in range(6):
        y, state = frozen(x[:, t], state)
        assert_close(y, got[:, t], 0 if precision == "int8" else 1e-2)
    x = x[1:].requires_grad_()
    assert_close(*(optree.tree_leaves(f(frozen, x)) for f in (cf.dynamic_rnn, plain_loop)), 1e-5)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match='"int8", not'):
        cf.freeze(CELLS["lstm"](), "int4")
