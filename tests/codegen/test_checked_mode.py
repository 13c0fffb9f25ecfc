"""`CELLFUSE_CHECKED=1` is read at import, so the overruns are planted in a process of their own."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
from unittest import mock
import torch
from cellfuse import ir
from cellfuse.codegen.llvm import emit, tiles
from cellfuse.ops import matmuls
from cellfuse.ops.rows import map_rows
from cellfuse.runtime.cpu import gemm, loop, threads, uniform
from cellfuse.runtime.cpu.bounds import OutOfBounds, address

torch.set_num_threads(3)
loop.rows_to_repay = lambda *_: torch.inf  # the messages are those of vectors along a row

def attempt(work):
    try:
        work()
    except OutOfBounds as error:
        print(work.__name__, error)
    else:
        print(work.__name__, "passed")

def double(width):
    x, rows, out = ir.leaf("input", 0, width), torch.rand(5, width), torch.empty(5, width)
    map_rows({x: rows}, {x + x: out})
    assert out.equal(rows * 2)

@attempt
def masked_lanes():
    double(37)
    uniform.fill(torch.empty(21))
    assert matmuls.matmul(torch.ones(33, 419).T, torch.ones(33, 65)).eq(33).all()

@attempt
def forgotten_mask():
    everything = lambda f, count, lanes: f.numbers(range(lanes)) < lanes
    with mock.patch.object(emit.Function, "first_lanes", everything):
        double(3)

@attempt
def too_many_random_numbers():
    memory = torch.full((64,), 7.0)
    try:
        threads.launch(uniform._task(torch.float32), 2, [address(memory[:20]), 21, 0])
    finally:
        assert memory[20:].eq(7).all()

@attempt
def short_result():
    with mock.patch.object(gemm, "_check"):
        matmuls.matmul(torch.ones(7, 4), torch.ones(4, 5), out=torch.empty(6, 5))

@attempt
def short_panels():
    with mock.patch.object(gemm.memory, "empty", lambda rows, size, *_: torch.empty(rows, size - 1)):
        matmuls.prepare(torch.ones(16, 64))

@attempt
def transposed_operand():
    # Release 0.2.0 left room for a block's rows, though a transposed operand is copied in whole squares.
    gemm.library_for.cache_clear(), gemm._job.cache_clear()
    with (
        mock.patch.object(tiles.Tiling, "a_copy_size", tiles.BLOCK_ROWS * tiles.A_PITCH),
        mock.patch.object(gemm, "_pieces", lambda s, *_: gemm.Pieces(1, s.inner, s.rows, s.columns)),
    ):
        a = torch.ones(64, tiles.BLOCK_ROWS).T
        matmuls.matmul(a.contiguous(), torch.ones(64, 64), operands=torch.float16)
        print("rows_in_order passed")
        matmuls.matmul(a, torch.ones(64, 64), operands=torch.float16)
"""


@pytest.fixture(scope="module")
def outcomes():
    environment = os.environ | {"CELLFUSE_CHECKED": "1"}
    lines = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True).splitlines()
    return dict(line.split(" ", 1) for line in lines)


def test_correct_code_passes(outcomes):
    assert outcomes["masked_lanes"] == outcomes["rows_in_order"] == "passed"


@pytest.mark.parametrize(
    ("overrun", "message"),
    [
        ("forgotten_mask", "reached byte 15 of a buffer of 12 bytes"),
        ("too_many_random_numbers", "reached byte 83 of a buffer of 80 bytes"),
        ("short_result", "of a buffer of 120 bytes"),
        ("short_panels", "reached byte"),
        ("transposed_operand", "reached byte"),
    ],
)
def test_a_planted_overrun_is_caught(outcomes, overrun, message):
    assert message in outcomes[overrun]
