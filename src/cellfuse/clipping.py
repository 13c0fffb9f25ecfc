"""TensorFlow's gradient clipping, which does not wait for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor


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
