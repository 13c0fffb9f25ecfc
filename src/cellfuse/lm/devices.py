"""What `--device` means."""

import torch


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`; `auto` is the GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"The device must be auto, cpu or cuda; got {name!r}.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"The device {name} was asked for, but PyTorch sees {torch.cuda.device_count()} CUDA devices. "
            "Use --device cpu, or install a CUDA build of PyTorch."
        )
    return device
