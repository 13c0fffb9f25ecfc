import math

import pytest
import torch
from torch.testing import assert_close

import cellfuse as cf

NO_AVERAGE = {"average_across_timesteps": False, "average_across_batch": False}


@pytest.mark.parametrize(
    ("args", "want"),
    [
        ({}, 2 / 1.5),
        ({"average_across_batch": False}, [2 / 1.5, 0]),
        ({"average_across_timesteps": False}, [1, 2, 0]),
        (NO_AVERAGE, [[1, 1, 0], [0, 0, 0]]),
        ({**NO_AVERAGE, "sum_over_timesteps": True}, [1, 0]),
        ({**NO_AVERAGE, "sum_over_batch": True}, [1, 1, 0]),
    ],
)
def test_sequence_loss_in_bits(args, want):
    logits = torch.tensor([0.5, 0.25, 0.25]).log().repeat(2, 3, 1).requires_grad_()
    loss = cf.sequence_loss(logits, [[0, 1, 2]] * 2, [[1, 0.5, 0], [0, 0, 0]], **args)
    assert_close(loss, torch.tensor(want) * math.log(2))
    loss.sum().backward()
    assert logits.grad[0, 0].all() and not logits.grad[1].any()


def test_sequence_loss_takes_another_loss():
    def own(labels, logits):
        return labels + logits[:, 0]

    assert cf.sequence_loss(torch.ones(1, 2, 3), [[0, 2]], [[True, True]], softmax_loss_function=own) == 2


def test_sequence_loss_names_mistakes():
    logits, ones = torch.zeros(2, 3, 4), torch.ones(2, 3)
    with pytest.raises(ValueError, match=r"got \[2, 3, 4\], \[3, 2\]"):
        cf.sequence_loss(logits, ones.long().T, ones)
    with pytest.raises(TypeError, match="integers"):
        cf.sequence_loss(logits, ones, ones)
    with pytest.raises(ValueError, match="cannot be mixed"):
        cf.sequence_loss(logits, ones.long(), ones, sum_over_batch=True)


def test_clipping_scales_together_and_leaves_its_input():
    tensors = [torch.tensor(3.0), None, torch.tensor([[4.0]])]
    assert_close(
        cf.clip_by_global_norm(tensors, 2.5), ([tensors[0] / 2, None, tensors[2] / 2], torch.tensor(5.0))
    )
    assert_close(cf.clip_by_global_norm(iter(tensors), math.inf)[0], tensors, rtol=0, atol=0)
    assert cf.clip_by_global_norm(tensors, 1, use_norm=4)[0][2] == 1
    assert cf.clip_by_global_norm([None], 1) == ([None], 0)


def test_repeated_sparse_rows_count_separately():
    rows = torch.sparse_coo_tensor([[1, 1]], [[3.0], [4.0]], (2, 1), check_invariants=True)
    (clipped,), norm = cf.clip_by_global_norm([rows], 2.5)
    assert norm == 5 and clipped._values().tolist() == [[1.5], [2]] and not clipped.is_coalesced()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    rows = torch.sparse_coo_tensor([[1, 1]], [[3.0], [4.0]], (2, 1), check_invariants=True)
    tensors = [torch.randn(30, 7), torch.randn(7), rows]
    got = cf.clip_by_global_norm([t.cuda() for t in tensors], 2.0)
    assert_close(got, cf.clip_by_global_norm(tensors, 2.0), check_device=False)
    logits, rest = torch.randn(1, 2, 3), ([[0, 2]], [[1, 0.5]])
    assert_close(cf.sequence_loss(logits.cuda(), *rest).cpu(), cf.sequence_loss(logits, *rest))


def test_an_infinite_norm_spoils_everything():
    clipped, norm = cf.clip_by_global_norm([torch.tensor([math.inf]), torch.ones(2)], 1)
    assert norm.isinf() and clipped[1].isnan().all()


def test_the_norm_of_many_values_is_accurate():
    t = torch.randn(4000, 1000)
    assert cf.clip_by_global_norm([t], 1)[1].item() == pytest.approx(t.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize("target", [-100, -1, 3])
def test_only_padding_may_hold_a_target_that_is_no_class(target):
    logits, targets = torch.zeros(1, 2, 3), torch.tensor([[0, target]])
    assert cf.sequence_loss(logits, targets, torch.tensor([[1.0, 0.0]])).item() == pytest.approx(math.log(3))
    with pytest.raises(IndexError, match=f"Target {target} is out of bounds"):
        cf.sequence_loss(logits, targets, torch.ones(1, 2))
