"""Each lowering rule against PyTorch, on the samples of its OpInfo database and on extremes.

All samples run in the IR's interpreter, and a seeded share of them in kernels too. By default an operator
gets a few samples in three types. `make test-opinfo` sets CELLFUSE_OPINFO=all for many, in all types.
"""

import random
import re
from contextlib import suppress

import pytest
import torch
from frontend.lowering import accuracy, opinfo
from frontend.lowering.accuracy import EVERYTHING
from frontend.lowering.operators import GROUPS
from frontend.lowering.spellings import SPELLINGS, Spelt

from cellfuse.frontend.binding import CheckFailed
from cellfuse.frontend.errors import NotCompilable
from cellfuse.frontend.lowering import (
    DISTRIBUTIONS,
    contractions,
    indexing,
    losses,
    movement,
    pointwise,
    ranking,
    reductions,
    rules,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
OTHERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SAMPLES_PER_STEP = 16

# The only refusals that pass: for any type, and then for integers alone.
REFUSALS = [
    r"a norm of order (?!(1|2|inf)(\.0)?,)",
    r"`(native_batch_norm|lerp_|copy_|embedding_renorm_)` updates (a buffer|its statistics) in place",
    r"`embedding`: the argument `scale_grad_by_freq`",
    r"`one_hot`: without num_classes",
    r"`index_put_?`: several values for one element",
    r"`topk`: many results|`sort`: an axis of more|`searchsorted`: (a number|the argument `sorter`)",
    r"`scatter\w*`: a source that is larger|`nll_loss(2d_forward`|_forward`: the argument `weight`)",
    r"`binary_cross_entropy_with_logits`: the argument `pos_weight`|what a mask has selected",
    r"reading a tensor's value",  # a size that is given as a tensor
]
INTEGER_REFUSALS = [
    r"no rule for it on torch\.u?int",
    r"arithmetic with a constant beyond",
    r"`(bitwise_\w+|nan_to_num_?)`: the compiler has no rule",
]


def samples_of(name):
    chooser = random.Random(name)
    dtypes = FLOATS + OTHERS if EVERYTHING else [FLOATS[0], *map(chooser.choice, (FLOATS[1:], OTHERS))]
    for dtype in dtypes:
        torch.default_generator.manual_seed(0)
        count = (8 if dtype in FLOATS[:2] else 2) if EVERYTHING else 1
        yield from opinfo.samples(name, dtype, count)


def may_be_state(sample):
    return all(t.is_floating_point() or t.double().abs().max() < 2**24 for t in sample.rows)


def is_expected(refusal, sample):
    integers = not all(t.is_floating_point() for t in (*sample.rows, *sample.captures))
    if isinstance(refusal, CheckFailed):  # for ties, boundaries out of order, repeats, or overflow
        return sample.name in ("topk", "bucketize", "searchsorted") or integers
    return any(re.search(pattern, str(refusal)) for pattern in REFUSALS + INTEGER_REFUSALS * integers)


@pytest.mark.parametrize("group", GROUPS)
def test_operators_are_as_accurate_as_pytorchs(group):
    faults, lowered, chooser = [], [], random.Random(group)
    for name in GROUPS[group]:
        samples = list(samples_of(name))
        assert samples, name
        for sample in samples:
            in_loop = may_be_state(sample) and chooser.random() < 0.5
            try:
                faults += accuracy.faults(sample, accuracy.interpreted(sample, in_loop))
                lowered.append((sample, in_loop))
            except NotCompilable as refusal:
                faults += [] if is_expected(refusal, sample) else [f"{sample.label}: {refusal}"]

    chosen = chooser.sample(lowered, len(lowered) // 12 if EVERYTHING else SAMPLES_PER_STEP)
    if EVERYTHING:  # the interpreter runs a composite's reference, where a kernel runs its expansion
        extreme = [pair for pair in lowered if pair[0].elementwise and "extremes" in pair[0].label]
        chosen += {
            (s.name, s.rows[0].dtype): (s, loop) for s, loop in extreme if s.rows[0].dtype in FLOATS
        }.values()
    # One float64 value makes a whole step work in float64, so those samples get steps of their own.
    steps = {}
    for sample, in_loop in chosen:
        steps.setdefault((in_loop, accuracy.works_in_float64(sample)), []).append(sample)
    for (in_loop, _), samples in steps.items():
        for start in range(0, len(samples), SAMPLES_PER_STEP):
            faults += kernel_faults(samples[start : start + SAMPLES_PER_STEP], in_loop)
    assert not faults, "\n".join(faults)


def kernel_faults(samples, in_loop):
    try:
        found = accuracy.compiled(samples, in_loop)
    except NotCompilable as refusal:
        alone = [fault for sample in samples if samples[1:] for fault in kernel_faults([sample], in_loop)]
        return alone or [f"{[sample.label for sample in samples]}: {refusal}"]
    return [
        f"kernel of {fault}" for pair in zip(samples, found, strict=True) for fault in accuracy.faults(*pair)
    ]


def cells_to_cover():
    for name in (name for names in GROUPS.values() for name in names):
        dtype = torch.bool if "bitwise" in name else torch.float32
        for sample in opinfo.samples(name, dtype, 1):
            cell = accuracy.Cell([sample], in_loop=False)
            yield cell, *cell.arguments()
    for group in (
        "contractions",
        "movement",
        "ids",
        "indices",
        "draws",
    ):  # the database lacks some, such as fused cells
        for spelling in SPELLINGS[group]:
            yield Spelt([spelling]), *Spelt.arguments(2, 1)


def test_every_rule_is_reached_by_a_sample_that_compiles():
    aten, reached = torch.ops.aten, set()
    for arguments in cells_to_cover():
        with suppress(NotCompilable):
            ops = [op.func for op in accuracy.lower(*arguments)[1].trace.ops if op.on_rows]
            funcs = [*ops, *map(rules.functional, ops)]
            reached.update(funcs, (getattr(func, "overloadpacket", func) for func in funcs))
    tables = [
        *(
            pointwise.ARITHMETIC,
            pointwise.SELECTIONS,
            pointwise.COMPARISONS,
            pointwise.LOGIC,
            pointwise.BITWISE,
        ),
        *(reductions.RULES, reductions.TRUTHS, contractions.RULES, movement.VIEWS, movement.COPIES),
        *(indexing.RULES, ranking.RULES, losses.RULES),
        *(rules.WHOLE, DISTRIBUTIONS, [aten.convolution, aten.embedding]),
    ]
    # Two occur only on CUDA, and function modes are told of `@` as `matmul`.
    elsewhere = {aten.cudnn_batch_norm, aten._fused_rms_norm, torch.Tensor.__matmul__}
    assert sorted(map(str, {rule for table in tables for rule in table} - reached - elsewhere)) == []
