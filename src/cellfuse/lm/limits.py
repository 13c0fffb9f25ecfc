"""Refusing a model that cannot fit, before any of it is allocated."""

import contextlib
from pathlib import Path

import psutil
import torch

from .config import Config


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # outside a container there is no limit to read
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def check_memory(config: Config, device: torch.device, training: bool = False) -> None:
    """Raise if the weights, and for training their gradients and a step's activations, exceed free memory."""
    vocab, units, width = config.vocab_size or 0, config.hidden_size, config.embedding_width
    gates = 4 if "LSTM" in config.cell else 3 if "GRU" in config.cell else 1
    rows = (width or vocab) + (2 * config.num_layers - 1) * units
    weights = vocab * (width + units * (not config.tie_embeddings)) + gates * units * rows
    values = weights
    if training:
        values = 3 * weights + 2 * (gates + 1) * rows * config.batch_size * config.num_steps
    if 4 * values > (free := free_memory(device)):
        raise MemoryError(
            f"{'Training a' if training else 'A'} model of {weights / 1e6:,.0f} million weights needs about "
            f"{4 * values / 1e9:,.1f} GB of memory, but {free / 1e9:,.1f} GB are free on {device}. "
            + ("Lower hidden_size, vocab_size, batch_size or num_steps." if training else "Free some memory.")
        )
