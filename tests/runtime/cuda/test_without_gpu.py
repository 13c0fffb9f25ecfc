"""What can be shown of the CUDA backend with no GPU: Triton's interpreter, and its compiler."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from codegen import operations
from torch.utils._python_dispatch import TorchDispatchMode
from user_cells import I, make

import cellfuse as cf
from cellfuse import ir

pytest.importorskip("triton")

from runtime.cuda.ahead_of_time import CHIPS, compile_for, compile_rows, compile_text, kernels

ALONE = ["lstm", "gru+", "nested+", "statistics", "shuffled", "group_norm", "mathematics", "very_wide_indrnn"]
TOGETHER = [
    "wide_norm+:thread_group",
    "wide_lstm:thread_group",
    "slstm+:thread_group",
    "mogrifier:streamed",
    "stack+:streamed",
]
TOGETHER += ["wide_norm:stepped", "gru:stepped", "torch_gru:stepped", "variational:stepped"]
ALONE += ["indexed+", "recency", "softmax", "operations", "advantages", "state_space"]
IN_REGISTERS = [
    "wide_norm+",
    "gru+",
    "one_head",
    "nested+",
    "statistics+",
    "shuffled",
    "group_norm",
    "mogrifier",
    "recency",
    "indexed",
    "extremes",
    "gated",
    "advantages",
]


@pytest.mark.parametrize(
    "cases",
    [[f"{name}:in_registers" for name in IN_REGISTERS], [f"{name}:alone" for name in ALONE], TOGETHER],
    ids=["in_registers", "alone", "together"],
)
def test_interpreted_kernels_match_the_plain_loop(cases):
    script = Path(__file__).with_name("simulate.py")
    settings = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(
        [sys.executable, script, *cases], env=settings, capture_output=True, text=True, timeout=300
    )
    assert run.stdout.splitlines() == [f"{case} agrees" for case in cases], run.stderr[-3000:]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("cell", "precision", "resident", "thread_group"),
    [
        (lambda: make("mathematics"), {}, True, False),
        (lambda: cf.GRUCell(I, 20), {"dtype": torch.float64}, True, False),
        (lambda: cf.LayerNormBasicLSTMCell(I, 650), {"operands": torch.bfloat16}, True, True),
        (lambda: cf.BasicLSTMCell(I, 1500), {"tf32": True}, False, True),
    ],
    ids=["float32", "float64", "bfloat16", "tf32"],
)
def test_kernels_compile_and_fit_the_chip(cell, precision, resident, thread_group, capability):
    forward, backward = kernels(capability, cell(), I, **precision)
    assert (forward.geometry.resident, forward.geometry.group_size > 1) == (resident, thread_group)
    for kernel in (forward, backward):
        for compiled in compile_for(kernel, capability):
            assert compiled.asm["cubin"]
            assert compiled.metadata.shared <= CHIPS[capability].shared_bytes


@pytest.mark.parametrize("dtype", operations.DTYPES, ids=str)
def test_every_operation_compiles(dtype):
    leaves = [ir.leaf("input", i, 20) for i in range(3)]
    outputs = [ir.node(name, leaves[: operations.ARITY.get(name, 1)], 20) for name in operations.PRIMITIVES]
    for shape in ((3, 7), (1, 20), (1, 4100), (2, 4100)):
        outputs += operations.scan_outputs(*shape)[1]
    outputs += [ir.take(leaves[0], ir.part(leaves[1], 0, n), ir.Blocks(20 // n // 2, 2)) for n in (1, 2)]
    outputs += [ir.take(leaves[0], ir.part(leaves[1], 0, 1), ir.Blocks(20))]
    assert compile_rows(outputs, dtype).asm["cubin"]


def test_arithmetic_is_exact():
    """After a fused multiply-add in one of two kernels, no value would equal a saved maximum."""
    x, y, z = (ir.leaf("input", i, 20) for i in range(3))
    ptx = compile_rows([ir.apply("sqrt", x * y + z) / (z - x * x)], torch.float32).asm["ptx"]
    found = set(re.findall(r"\b(?:add|sub|fma|div|sqrt)[.\w]*\.f32", ptx))
    assert found == {"add.rn.f32", "sub.rn.f32", "div.rn.f32", "sqrt.rn.f32"}


def test_a_repeated_run_takes_no_tensor_from_the_host(monkeypatch):
    """A CUDA graph cannot capture that copy."""

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **kwargs or {})

    cell, x, seen = make("shuffled_outside"), torch.randn(2, 3, I, requires_grad=True), set()
    cf.dynamic_rnn(cell, x, backend="compiled")[0].sum().backward()
    loss = cf.dynamic_rnn(cell, x, backend="compiled")[0].sum()
    monkeypatch.setattr("cellfuse.runtime.program.is_transformed", lambda: False)  # run the real schedule
    with Operations():
        loss.backward()
    assert torch.ops.aten.index.Tensor in seen and torch.ops.aten.lift_fresh.default not in seen


def test_all_threads_fetch_the_first_inputs_before_any_overwrites_them():
    forward, _ = kernels(90, cf.BasicLSTMCell(I, 50), I)
    assert "tl.debug_barrier()\n    for n in range(length):" in forward._in_registers.rendered.text


@pytest.mark.parametrize("capability", [80, 90])
def test_a_small_cell_keeps_its_weights_in_registers(capability):
    for kernel in kernels(capability, cf.LayerNormBasicLSTMCell(I, 50), I):
        in_registers = kernel._in_registers
        compiled = compile_text(kernel, in_registers.rendered.text, in_registers.options, capability)
        assert compiled.asm["cubin"]
        # Triton chooses the layouts. With a row of the matrix to a thread there would be over a thousand.
        assert compiled.asm["ptx"].count("shfl.sync") < 100
