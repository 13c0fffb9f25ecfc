"""One training step: forward, backward, gradient norm and update.

Its shapes never change and it reads nothing back from the device, so a GPU can replay it as one graph.
"""

from collections.abc import Mapping
from typing import Any

import optree
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..losses import _global_norm
from .loss import loss_and_gradients
from .model import Network
from .ranks import Ranks

_FIRST_LOSS_SCALE, _STEPS_TO_GROW = 2.0**12, 2000


class _Recurrence(nn.Module):
    """The part of a network that autograd differentiates, and so the part that DDP wraps."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.cell, self.recur = network.cell, network.recur

    def forward(self, x: Tensor, state: Any, reset: Tensor | None) -> tuple[Tensor, Any]:
        return self.recur(x, state, reset=reset)


class Step:
    """Trains `network` on the tokens in `window`. All that varies between calls is a tensor, set in place."""

    def __init__(self, network: Network, eos_id: int, ranks: Ranks) -> None:
        self.network, self.config, self.eos_id, self.ranks = network, network.config, eos_id, ranks
        self.rows = self.config.batch_size // ranks.size
        self.operands = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(self.config.precision)
        self.scales_loss = self.operands is torch.float16
        self.recurrence: nn.Module = _Recurrence(network)
        if ranks.size > 1:
            self.recurrence = nn.parallel.DistributedDataParallel(
                self.recurrence, find_unused_parameters=self.config.imports_code
            )

        like = network.output_bias
        self.window = like.new_zeros(self.config.num_steps + 1, self.rows, dtype=torch.int64)  # [T + 1, B]
        self.state, self.state_layout = optree.tree_flatten(network.zero_state(self.rows))
        self.state = [leaf.detach().clone() for leaf in self.state]
        self.learning_rate = like.new_zeros(())
        self.loss = like.new_zeros(
            (), dtype=torch.float64
        )  # nats since it was last zeroed; NaN once diverged
        self.norm = like.new_zeros(())  # of the last gradient, before clipping
        self.loss_scale = like.new_full((), _FIRST_LOSS_SCALE if self.scales_loss else 1.0)
        self.steps_since_overflow = like.new_zeros(())
        self._weight_gradient = torch.empty_like(network.output_weight)

    def __call__(self) -> None:
        dense, tokens, rows = self._gradients()
        self._update(dense, tokens, rows)

    def _gradients(self) -> tuple[dict[Tensor, Tensor], Tensor, Tensor | None]:
        """The scaled gradients of the tutorial's cost: the loss summed over time and averaged over rows.

        The embedding's comes apart from the others, as the looked-up tokens and one row for each.
        """
        network, ranks = self.network, self.ranks
        inputs, targets = self.window[:-1], self.window[1:]
        with torch.no_grad():
            x = network.embed(inputs)
        x.requires_grad_(network.embedding is not None)
        reset = inputs == self.eos_id if self.config.context == "sentence" else None
        # Weights cast once and cached would go stale in a replayed graph.
        with torch.autocast(x.device.type, self.operands, self.operands is not None, cache_enabled=False):
            features, state = self.recurrence(x, self.state_layout.unflatten(self.state), reset)

        weight, bias = network.output_weight, network.output_bias
        scale = self.loss_scale / self.config.batch_size
        output = loss_and_gradients(
            features.flatten(0, 1),
            weight,
            bias,
            targets.flatten(),
            scale,
            self.operands,
            self._weight_gradient,
        )
        dense = {weight: output.weight, bias: output.bias}
        d_features, exchanges = output.features.view_as(features), []
        if ranks.size > 1:
            # The output layer's gradients travel while the cells' are computed.
            exchanges = [dist.all_reduce(gradient, async_op=True) for gradient in dense.values()]
            d_features *= ranks.size  # DDP averages, where the cost has already divided by all rows
        features.backward(d_features)
        for exchange in exchanges:
            exchange.wait()
        for parameter in network.cell.parameters():
            if parameter.grad is not None:
                dense[parameter], parameter.grad = parameter.grad, None

        with torch.no_grad():
            self.loss += output.loss
            torch._foreach_copy_(self.state, [leaf.clone() for leaf in optree.tree_leaves(state)])
        tokens, rows = inputs.flatten(), None if x.grad is None else x.grad.flatten(0, 1)
        if rows is not None and ranks.size > 1:
            # Gathered, not summed: the tutorial's norm keeps the rows of a repeated word apart.
            tokens, rows = ranks.gather(tokens), ranks.gather(rows / ranks.size)
        if rows is not None and self.config.tie_embeddings:
            _add_rows(output.weight, tokens, rows)
            rows = None
        return dense, tokens, rows

    @torch.no_grad()
    def _update(self, dense: dict[Tensor, Tensor], tokens: Tensor, rows: Tensor | None) -> None:
        """Gradient descent. Clipping and unscaling are part of its factor, not passes of their own."""
        gradients = [*dense.values()] if rows is None else [*dense.values(), rows]
        torch.div(_global_norm(gradients), self.loss_scale, out=self.norm)
        limit = self.config.max_grad_norm
        factor = self.learning_rate * -limit / (self.norm.clamp(min=limit) * self.loss_scale)
        healthy = self.norm.isfinite()
        if self.scales_loss:
            # An overflow skips the step. It counts as divergence only when no scaling is left to give up.
            factor = factor.where(healthy, 0)
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)
            healthy = self._adapt_loss_scale(healthy)
        self.loss.masked_fill_(~healthy, torch.nan)
        for parameter, gradient in dense.items():
            parameter.addcmul_(gradient, factor)
        if rows is not None and self.network.embedding is not None:
            _add_rows(self.network.embedding, tokens, rows.mul_(factor))

    def _adapt_loss_scale(self, finite: Tensor) -> Tensor:
        self.steps_since_overflow.add_(1).mul_(finite)
        grows = self.steps_since_overflow.remainder(_STEPS_TO_GROW) == 0
        self.loss_scale *= torch.where(finite, torch.where(grows, 2.0, 1.0), 0.5)
        return self.loss_scale >= 2.0**-8

    def restart(self) -> None:
        """Begin an epoch from the zero state."""
        with torch.no_grad():
            torch._foreach_copy_(self.state, optree.tree_leaves(self.network.zero_state(self.rows)))

    def state_dict(self) -> dict[str, Tensor]:
        """What the next step needs besides the weights, for the whole batch. Every process must call it."""
        tensors = {f"state.{i}": self.ranks.gather(leaf) for i, leaf in enumerate(self.state)}
        if self.scales_loss:
            tensors |= {"loss_scale": self.loss_scale, "steps_since_overflow": self.steps_since_overflow}
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for i, leaf in enumerate(self.state):
            leaf.copy_(tensors[f"state.{i}"][self.ranks.share(self.config.batch_size)])
        if self.scales_loss and "loss_scale" in tensors:
            self.loss_scale.copy_(tensors["loss_scale"])
            self.steps_since_overflow.copy_(tensors["steps_since_overflow"])


def _add_rows(table: Tensor, tokens: Tensor, rows: Tensor) -> None:
    if table.is_cuda:
        # `index_add_` adds repeated rows atomically, in an order that no resumed run could repeat.
        table.index_put_((tokens,), rows, accumulate=True)
    else:
        table.index_add_(0, tokens, rows)
