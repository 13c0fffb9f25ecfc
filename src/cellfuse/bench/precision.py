"""What a precision means, the same for every contender."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

NARROW = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def float32_products(precision: str, device: torch.device) -> Iterator[None]:
    """Give cuDNN and cuBLAS one TF32 setting. By default only cuDNN uses it, and cellfuse follows cuBLAS."""
    if device.type != "cuda":
        if precision == "tf32":
            raise ValueError("tf32 exists only on NVIDIA GPUs. Use --device cuda or --precision float32.")
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = precision == "tf32"
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def is_native(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether PyTorch has fast kernels of this type here. Its emulated ones can take minutes."""
    if device.type == "cuda" or dtype == torch.float32:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()
