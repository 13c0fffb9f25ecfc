"""Which loops run parallel over time. `test_without_gpu.py` runs them, in Triton's interpreter."""

from unittest import mock

import pytest
import torch
from runtime.cuda.linear_cases import Gated

from cellfuse import ir
from cellfuse.passes import linear
from cellfuse.passes.partition import Loop
from cellfuse.runtime.arithmetic import Arithmetic
from cellfuse.runtime.layout import Layout

pytest.importorskip("triton")

from runtime.cuda.ahead_of_time import CHIPS, compile_text, kernels

from cellfuse.runtime.cuda import loop, parallel

CPU = torch.device("cpu")
h, g, x = ir.leaf("state", 0, 4), ir.leaf("state", 1, 4), ir.leaf("input", 0, 4)


def loop_of(*updates):
    return Loop(ir.Step((h, g)[: len(updates)], updates, (ir.apply("tanh", updates[0]),)), (x,), ())


@pytest.mark.parametrize(
    ("updates", "levels"),
    [
        ([h + (x - h) * ir.apply("sigmoid", x)], 1),
        ([-ir.where(x < 0, 1, h) / x], 1),
        ([ir.apply("lerp", x, h.detach(), x)], 1),
        ([h * x, g * ir.apply("exp", h)], 2),
        ([ir.concat([ir.apply("sin", ir.part(h, 1, 3)), ir.part(x, 0, 1)])], 1),
        ([h * h], None),
        ([x / h], None),
        ([ir.where(h < 0, x, h)], None),
        ([ir.apply("lerp", x, x, h)], None),
        ([ir.apply("round_bfloat16", h * x)], None),
        ([ir.gather(h, [1, 2, 3, 0]) + x], None),
        ([h + ir.repeat(ir.reduce("sum", h), 4)], None),
        ([ir.node("matmul", [h], 4, ir.Weight(0, 0, 4))], None),
        ([h + g, g - h], None),
    ],
)
def test_recurrences_are_recognised_by_their_structure(updates, levels):
    found = linear.in_chunks(loop_of(*updates), torch.float32)
    assert (found and len(found.levels)) == levels


@pytest.mark.parametrize(
    ("update", "steps", "batch", "chosen"),
    [(h * x, 10**6, 1, True), (h * x, 100, 1, False), (h * x, 10**4, 1000, False), (h * h, 10**6, 1, False)],
)
def test_only_few_long_sequences_are_cut_into_chunks(update, steps, batch, chosen):
    with mock.patch.object(loop, "chip_of", lambda device: CHIPS[90]):
        kernel = parallel.ParallelKernel(loop_of(update), Arithmetic(CPU, torch.float32))
    assert (kernel.suited_to(Layout(steps, batch, True, CPU)) is kernel) == chosen


@pytest.mark.parametrize(("capability", "direction"), [(80, 0), (90, 1)])
def test_all_passes_compile(capability, direction):
    whole = kernels(capability, Gated(50), 2)[direction]
    (level,), last, *_ = linear.in_chunks(whole.loop, torch.float32)
    with mock.patch.object(loop, "chip_of", lambda device: CHIPS[capability]):
        first, second = (loop.Kernel(each, whole.arithmetic, chunked=True) for each in (level.loop, last))
        check = loop.Kernel(linear.mismatch(50, torch.float32), whole.arithmetic)
    for text in (first._in_registers.rendered.text, second.render(8).text, check.render(8).text):
        assert compile_text(first, text, first.options, capability).asm["cubin"]
