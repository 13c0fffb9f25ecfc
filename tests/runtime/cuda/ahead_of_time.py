"""Compile a cell's forward and backward kernels for a GPU that need not be there."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from cellfuse import ir
from cellfuse.calls import Call
from cellfuse.codegen.triton.geometry import Chip
from cellfuse.codegen.triton.render import SIZES
from cellfuse.passes.partition import Loop, partition
from cellfuse.runtime import program, schedule, stages
from cellfuse.runtime.arithmetic import Arithmetic
from cellfuse.runtime.cuda import launching, loop

CHIPS = {80: Chip(108, 163 << 10), 90: Chip(132, 227 << 10)}
_POINTERS = {torch.float32: "*fp32", torch.float64: "*fp64", torch.bfloat16: "*bf16", torch.float16: "*fp16"}


def kernels(capability, cell, input_size, dtype=torch.float32, operands=None, tf32=False):
    step = (
        Call(cell.to(dtype), torch.zeros(2, 2, input_size, dtype=dtype))
        .decide(insist=True)
        .binding.program.step
    )
    with (
        mock.patch.object(loop, "chip_of", lambda device: CHIPS[capability]),
        mock.patch.object(stages, "kernel_for", loop.Kernel),
        mock.patch.object(schedule, "partition", lambda step, hoist, fuse: partition(step, hoist)),
    ):
        whole = program.Program(step, Arithmetic(torch.device("cpu"), dtype, operands, tf32))
        needs = tuple(getattr(source, "op", None) not in ("noise", "fixed") for source in whole.sources)
        forward = whole.training(needs).forward
        backward = whole.gradient(needs, (True,) * (len(step.outputs) + len(step.states))).schedule
        return forward.kernels + backward.kernels


def compile_rows(outputs, dtype):
    """The kernel that computes these expressions for each row of their inputs."""
    inputs = tuple(x for x in ir.walk(outputs) if x.op == "input")
    rows = Loop(ir.Step((), (), tuple(dict.fromkeys(outputs))), inputs, ())
    with mock.patch.object(loop, "chip_of", lambda device: CHIPS[90]):
        kernel = loop.Kernel(rows, Arithmetic(torch.device("cpu"), dtype))
    return compile_text(kernel, kernel.render(8).text, kernel.options, 90)


def compile_for(kernel, capability):
    """The persistent kernel, then those of the stepped loop."""
    stepped = kernel._stepped
    texts = [(kernel.render(kernel.geometry.most_rows).text, kernel.options)]
    for text, options in texts + [(text, stepped.options) for text in stepped.sources if text]:
        yield compile_text(kernel, text, options, capability)


def compile_text(kernel, text, options, capability):
    function, working = launching.define(text), _POINTERS[kernel.arithmetic.dtype]
    known = {
        "indices": "*i64",
        "table": "*i64",
        "counters": "*i32",
        **dict.fromkeys(("t", "chunk_steps", *SIZES), "i32"),
    }
    types = {
        n: known.get(n, _POINTERS[kernel.operand] if n[0] == "w" else working) for n in function.arg_names
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.values()) if kind[0] == "*"}
    source = triton.compiler.ASTSource(function, types, attrs=aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
