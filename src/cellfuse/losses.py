"""TensorFlow's sequence loss and gradient clipping. Neither waits for the device."""

from collections.abc import Callable, Iterable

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


def clip_by_global_norm(
    t_list: Iterable[Tensor | None], clip_norm: float | Tensor, use_norm: float | Tensor | None = None
) -> tuple[list[Tensor | None], Tensor]:
    """Return new tensors `t · clip_norm / max(norm, clip_norm)`, and the norm of all of them together.

    `None` entries pass through, and an infinite norm makes every entry NaN. A sparse gradient is neither
    measured nor returned coalesced: like TensorFlow's, its norm counts a repeated row's parts separately.
    """
    if isinstance(t_list, Tensor):
        raise TypeError("t_list must be a list of tensors; got one tensor. Pass [tensor].")
    if not isinstance(clip_norm, Tensor) and not clip_norm > 0:
        raise ValueError(f"clip_norm must be positive; got {clip_norm}.")
    tensors = list(t_list)
    values = [t._values() if t.is_sparse else t for t in tensors if t is not None]
    if not values:
        return tensors, torch.zeros(())
    norm = global_norm(values) if use_norm is None else torch.as_tensor(use_norm).to(values[0])
    scale = (norm / clip_norm).clamp(min=1).reciprocal() + (norm - norm)  # ∞ − ∞ is the NaN
    scaled = iter(torch._foreach_mul(values, scale))
    return [None if t is None else _like(t, next(scaled)) for t in tensors], norm


def global_norm(values: list[Tensor]) -> Tensor:
    """The Euclidean norm of dense tensors, taken together."""
    if values[0].is_cpu:
        # Row by row: torch's CPU norm keeps running float32 sums, and is off by 4e-4 over 10⁷ values.
        return torch.stack([_sum_of_squares(t) for t in values]).sum().sqrt()
    return torch.nn.utils.get_total_norm(values)


def _sum_of_squares(t: Tensor) -> Tensor:
    rows = t if t.dim() > 1 else t.reshape(-1, 1)
    dtype = torch.promote_types(t.dtype, torch.float32)
    return torch.linalg.vector_norm(rows, dim=-1, dtype=dtype).square().sum()


def _like(t: Tensor, values: Tensor) -> Tensor:
    if not t.is_sparse:
        return values
    return torch.sparse_coo_tensor(
        t._indices(), values, t.shape, is_coalesced=t.is_coalesced(), check_invariants=False
    )
