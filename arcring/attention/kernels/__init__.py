"""All that is particular to a device. This module chooses a kernel, and `calls` packs a plan's blocks for it."""

from functools import cache

import torch
from torch import Tensor

from arcring.attention.kernels.fused import CPU_FLASH, CUDA_EFFICIENT, CUDA_FLASH
from arcring.attention.kernels.plain import PLAIN
from arcring.attention.kernels.segments import Kernel


@cache
def candidates(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[Kernel]:
    """The kernels for such tensors, best first. `check_kernels` removes those that fail from the cached list."""
    if device.type == "cpu":
        return [CPU_FLASH, PLAIN]
    if device.type != "cuda" or dtype == torch.float64:
        return [PLAIN]
    capability = torch.cuda.get_device_capability(device)
    has_flash = torch.backends.cuda.is_flash_attention_available() and capability >= (8, 0)
    # These GPUs have too little shared memory for flash's backward on heads of 193 to 224.
    small = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    if has_flash and dtype != torch.float32 and head_dim <= 256 and not (small and 192 < head_dim <= 224):
        return [CUDA_FLASH, CUDA_EFFICIENT, PLAIN]
    return [CUDA_EFFICIENT, PLAIN]


def kernel_for(q: Tensor) -> Kernel:
    return candidates(q.device, q.dtype, q.shape[2])[0]
