"""All that is particular to a device. This module chooses a kernel, and `calls` packs a plan's blocks for it."""

from functools import cache

import torch
from torch import Tensor

from arcring.attention.kernels.fused import CPU_FLASH, CUDA_EFFICIENT, CUDA_FLASH, CUDA_VARLEN
from arcring.attention.kernels.plain import PLAIN
from arcring.attention.kernels.segments import Kernel

FLASH_HEAD_DIM = 192  # Above this, flash has no backward on some GPUs.


@cache
def candidates(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[Kernel]:
    """The kernels for such tensors, best first. `check_kernels` removes those that fail from the cached list."""
    if device.type == "cpu":
        return [CPU_FLASH, PLAIN]
    if device.type != "cuda" or dtype == torch.float64:
        return [PLAIN]
    has_flash = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8
    if has_flash and dtype != torch.float32 and head_dim <= FLASH_HEAD_DIM:
        return [CUDA_VARLEN, CUDA_FLASH, CUDA_EFFICIENT, PLAIN]
    return [CUDA_EFFICIENT, PLAIN]


def kernel_for(q: Tensor) -> Kernel:
    return candidates(q.device, q.dtype, q.shape[2])[0]
