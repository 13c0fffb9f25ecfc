"""This process's place among those that `torchrun` started. Alone, every exchange does nothing."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from ..devices import pick_device


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that prints and writes."""
        return self.rank == 0

    @property
    def gpus(self) -> list[torch.device]:
        return [self.device] if self.device.type == "cuda" else []

    def share(self, batch_size: int) -> slice:
        """This process's rows of the global batch."""
        if batch_size % self.size:
            raise ValueError(
                f"batch_size {batch_size} counts the rows of all {self.size} processes together. "
                f"Choose a multiple of {self.size}."
            )
        rows = batch_size // self.size
        return slice(self.rank * rows, (self.rank + 1) * rows)

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up every process's `tensor`, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Every process's `tensor`, joined along the first axis."""
        if self.size == 1:
            return tensor
        joined = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(joined), tensor.contiguous())
        return joined.flatten(0, 1)

    def check_agreement(self, values: list[int], problem: str) -> None:
        """Raise in every process unless all hold the same `values`."""
        everyone = self.gather(torch.tensor([values], device=self.device))
        if (everyone != everyone[0]).any():
            raise ValueError(problem)


def is_main_process() -> bool:
    """`Ranks.is_main`, before the processes have joined."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ.get("RANK", 0)) == 0


@contextmanager
def join_ranks(device_name: str | torch.device) -> Iterator[Ranks]:
    """Pick this process's device and, under a launcher, join the others."""
    device = pick_device(device_name)
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if device.type == "cuda":
        if device.index is None:
            device = pick_device(f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}")
        torch.cuda.set_device(device)
    if launched:
        # DDP imports this, and its default arguments keep for good the group that exists by then. The group's
        # threads would outlive the interpreter, and now and then abort a process whose work is done.
        import_module("torch.distributed.nn")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if dist.is_available() and dist.is_initialized():
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    else:
        yield Ranks(device)
    if launched:  # kept for later runs: a second group would find the first one's addresses in the store
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
