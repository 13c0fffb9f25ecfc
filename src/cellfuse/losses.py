"""TensorFlow's sequence loss, which does not wait for the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def sequence_loss(
    logits: Tensor,  # [B, T, V]
    targets: Tensor,  # [B, T]
    weights: Tensor,  # [B, T]
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Weighted cross-entropy in nats: a scalar, [B], [T] or [B, T], as the reduced axes leave it.

    An average divides by the sum of the weights, a "sum" by the count of those that are not zero, and
    either is 0 where all weights are. `softmax_loss_function(labels=[N], logits=[N, V])` returns [N].
    """
    targets, weights = (torch.as_tensor(t, device=logits.device) for t in (targets, weights))
    if logits.dim() != 3 or not logits.shape[:2] == targets.shape == weights.shape:
        raise ValueError(
            "Expected logits [batch, time, classes] with targets and weights [batch, time]; "
            f"got {list(logits.shape)}, {list(targets.shape)} and {list(weights.shape)}."
        )
    if targets.is_floating_point():
        raise TypeError(f"targets are class numbers, so they must be integers; got {targets.dtype}.")
    average, total = average_across_timesteps or average_across_batch, sum_over_timesteps or sum_over_batch
    if average and total:
        raise ValueError(
            "Averaging and summing cannot be mixed. With sum_over_timesteps or sum_over_batch, "
            "pass average_across_timesteps=False and average_across_batch=False."
        )

    flat, labels = logits.flatten(0, 1), targets.flatten().long()
    if softmax_loss_function is None:
        # Padding may hold any number. Elsewhere -100 is as wrong as any, though torch would skip it.
        labels = labels.where(weights.flatten() != 0, labels.clamp(0, flat.shape[1] - 1))
        loss = F.cross_entropy(flat, labels, reduction="none", ignore_index=torch.iinfo(torch.int64).min)
    else:
        loss = softmax_loss_function(labels=labels, logits=flat)
    weights = weights.to(loss.dtype)
    loss = loss.view(targets.shape) * weights

    reduced = (average_across_batch or sum_over_batch, average_across_timesteps or sum_over_timesteps)
    axes = [axis for axis in (0, 1) if reduced[axis]]
    if not axes:
        return loss
    size = (weights if average else weights != 0).sum(axes)
    # The inner where keeps 0/0 out of the gradient too.
    return torch.where(size == 0, 0, loss.sum(axes) / torch.where(size == 0, 1, size))
