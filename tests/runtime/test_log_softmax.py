import math

import pytest
import torch

from cellfuse import ops
from cellfuse.ops.logits import picked_logits
from cellfuse.runtime.cpu import chunks
from cellfuse.runtime.cpu.log_softmax import picked_log_softmax


def layer(rows, vocab, dtype=torch.float32, operands=None):
    weight = ops.prepare(torch.randn(37, vocab, dtype=dtype), operands)
    return (
        torch.randn(rows, 37, dtype=dtype),
        weight,
        torch.randn(vocab, dtype=dtype),
        torch.randint(vocab, (rows,)),
    )


def expected(a, b, bias, picks):
    return ops.matmul(a, b, bias).double().log_softmax(1).gather(1, picks[:, None])[:, 0].to(a.dtype)


@pytest.mark.parametrize("vocab", [1, 70, 4321])
@pytest.mark.parametrize(
    ("dtype", "operands"), [(torch.float32, None), (torch.float64, None), (torch.float32, torch.int8)]
)
def test_rows_match_pytorch_alone_or_together(vocab, dtype, operands, threads, monkeypatch):
    threads(3)
    monkeypatch.setattr(chunks, "WORK_PER_LAUNCH", 1 << 23)
    a, b, bias, picks = layer(107, vocab, dtype, operands)
    picks[-2:] = torch.tensor([0, vocab - 1])
    found = picked_log_softmax(a, b, bias, picks)
    torch.testing.assert_close(found, expected(a, b, bias, picks))
    assert picked_log_softmax(a[-7:], b, bias, picks[-7:]).equal(found[-7:]) or operands is None
    assert picked_log_softmax(a[:0], b, bias, picks[:0]).shape == (0,)


@pytest.mark.parametrize("operands", [None, torch.bfloat16, torch.int8])
def test_single_logits_are_those_of_the_matmul(operands):
    (a, b, bias, _), picks = layer(9, 150, operands=operands), torch.randint(150, (9, 3))
    picks[0] = torch.tensor([0, 64, 149])
    torch.testing.assert_close(picked_logits(a, b, bias, picks), ops.matmul(a, b, bias).gather(1, picks))
    if operands != torch.int8:  # as a GPU has them
        b = torch.randn(37, 150).to(operands or a.dtype)
        want = a.to(b.dtype).float() @ b.float() + bias
        torch.testing.assert_close(picked_logits(a, b, bias, picks), want.gather(1, picks))


@pytest.mark.parametrize("operands", [None, torch.int8])
def test_extreme_logits(operands):
    a, b, bias, picks = layer(5, 3000, operands=operands)
    bias[:2000], bias[-1], a[3, 0] = -math.inf, 500, math.nan
    picks[:3] = torch.tensor([0, 2500, 2999])
    found = picked_log_softmax(a, b, bias, picks)
    torch.testing.assert_close(found, expected(a, b, bias, picks), equal_nan=True)
    assert found[0] == -math.inf and found[2] == 0 and found[3].isnan()


def test_operands_that_do_not_match_are_refused():
    a, b, bias, picks = layer(5, 9)
    for given in [(a[:, 1:], b, bias, picks), (a, b, bias[1:], picks), (a.double(), b, bias, picks)]:
        with pytest.raises(ValueError, match="do not match"):
            picked_log_softmax(*given)
