"""In a loop of one floating type, integers are proved or checked exact, and each float keeps its width."""

import itertools

import pytest
import torch
from plain_loop import plain_loop

import cellfuse as cf
from cellfuse import ir
from cellfuse.ir import Step
from cellfuse.ir.interpreter import interpret
from cellfuse.passes.integers import InexactInteger, requirements
from cellfuse.passes.legalize import legalize, working_type

CPU = torch.device("cpu")
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
STATE, IDS = ir.leaf("state", 0, 4), ir.leaf("input", 0, 4, torch.int64)
BITS = (STATE > 0).to(torch.int64)


def assert_same_bits(output, state=STATE, value=None):
    """The legal step, with all its values held in the working type, computes what the typed one does."""
    value = torch.randn(500, 4) * 3 if value is None else value
    step = Step((state,), (state,), (output,))
    legal, working = ir.verify(legalize(step), "legalize"), working_type(step)
    assert {x.dtype for x in legal.nodes()} <= {working, torch.bool}
    (result,) = legal.outputs
    got = interpret([result], {legal.states[0]: value.to(working)}, CPU)[result]
    assert got.double().equal(interpret([output], {state: value}, CPU)[output].double())


SMALL = {
    "arithmetic": BITS * 3 - 1,
    "the largest exact": BITS * 2**24,
    "a sum": ir.reduce("sum", BITS * 1000),
    "a running sum": ir.scan("cumsum", -BITS),
    "a running product": ir.scan("cumprod", BITS * 2 - 1),
    "a choice": ir.where(STATE > 1, BITS + 5, -BITS),
    "the ends of int8": ir.where(STATE > 0, ir.const(127, 4, torch.int8), -128),
    "rounded to bfloat16": (BITS * 257).to(torch.bfloat16),
    "the whole part of a choice": ir.where(STATE > 0, ir.const(2.5, 4), -2.5).to(torch.int32),
}
LARGE = {
    "past float32": BITS * 2**24 + 1,
    "a sum past float32": ir.reduce("sum", BITS * 2**23 - 1),
    "a running product": ir.scan("cumprod", BITS * 1000),
    "past int8": BITS.to(torch.int8) * 100 + 100,
    "below uint8": BITS.to(torch.uint8) - 1,
    "narrowed": (BITS * 300).to(torch.int8),
    "from a float": STATE.to(torch.int64),
    "the state with an input": BITS + IDS,
}


@pytest.mark.parametrize("name", SMALL)
def test_small_integers_are_exact_in_the_loop(name):
    assert not requirements([SMALL[name]])
    assert_same_bits(SMALL[name])


@pytest.mark.parametrize("name", LARGE)
def test_integers_that_may_be_large_are_exact_where_their_checks_pass(name):
    x, value = LARGE[name], torch.randn(500, 4) * 10.0 ** torch.randint(9, (500, 1))
    ids = torch.randint(-4, 4, (500, 4)) * 2 ** torch.randint(26, (500, 1)) + 1
    result, *checks = legalize(Step((STATE,), (STATE,), (x, *requirements([x])))).outputs
    found = interpret([result, *checks], {STATE: value, ir.leaf("input", 0, 4): ids.float()}, CPU)
    passed = torch.cat([found[check] for check in checks], 1).all(1)
    assert 0 < passed.sum() < 500
    assert found[result][passed].long().equal(interpret([x], {STATE: value, IDS: ids}, CPU)[x][passed].long())


def test_arithmetic_with_a_large_constant_is_refused():
    with pytest.raises(InexactInteger):
        legalize(Step((STATE,), (STATE,), (BITS * (2**24 + 1) - 5,)))


def test_an_integer_has_no_negative_zero():
    assert_same_bits(1 / (-BITS).to(torch.float32))


def test_what_reads_an_integer_input_is_computed_before_the_loop():
    hit = (IDS + 1).eq(2**40 + 1)
    (leaf,) = legalize(Step((), (), (hit,))).outputs
    assert (leaf.op, leaf.attr, leaf.dtype) == ("input", hit, torch.bool)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_a_cast_rounds_as_in_pytorch(source, target):
    state = ir.leaf("state", 0, 4, source)
    value = (torch.randn(500, 4, dtype=torch.float64) * 10.0 ** torch.randint(-9, 9, (500, 4))).to(source)
    assert_same_bits(state.to(target), state, value)


def test_float32_arithmetic_is_rounded_beside_float64():
    narrow = (STATE * 0.1 + 1e4) / 3 - STATE
    assert_same_bits(narrow.to(torch.float64) * 0.1)


def test_a_step_of_one_type_gains_no_rounding():
    step = Step((STATE,), (ir.apply("tanh", STATE * 0.1),), (STATE,))
    assert legalize(step) == step


def both(cell, inputs, state):
    return cf.dynamic_rnn(cell, inputs, None, state, backend="compiled"), plain_loop(
        cell, inputs, None, state
    )


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_sentinel_is_found_in_its_own_type(dtype):
    def cell(inputs, total):
        reading, weight = inputs
        return reading == -999.9, total + weight * (reading != -999.9)

    readings = torch.tensor([[[2.0], [3.0], [-999.9], [1.0]]], dtype=dtype)
    inputs, state = (readings, torch.ones(1, 4, 1).double()), torch.zeros(1, 1).double()
    (missing, total), _ = both(cell, inputs, state)
    assert missing.flatten().tolist() == [False, False, True, False] and total.item() == 3


@pytest.mark.parametrize(
    ("values", "dtype", "function"),
    [
        ([2**53, 2**53 + 1, 2**53 + 2], torch.int64, lambda t: torch.ne(t, other=2**53 + 1)),
        ([2**24, 2**24 + 1, 2**24 + 2], torch.int32, lambda t: t - 2**24),
        ([0, 1, 255], torch.uint8, lambda t: t == -1),
        ([0, 1, 255], torch.uint8, lambda t: t + 1),
        ([0, 1, 255], torch.uint8, lambda t: t.minimum(t * 0 + 7)),
        ([-128, 0, 127], torch.int8, lambda t: t.minimum(t * 0 + 7)),
    ],
)
def test_integer_inputs_compute_in_their_own_type(values, dtype, function):
    inputs = torch.tensor(values, dtype=dtype).view(1, 3, 1)
    got, want = both(lambda x, h: (h + function(x), h), inputs, torch.zeros(1, 1))
    assert got[0].equal(want[0])
