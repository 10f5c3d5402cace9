"""The number formats that a device is fast at, and process-wide switches for speed."""

import ctypes
import os
import platform

import torch

from arcring.config.settings import SpeedSettings

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        fast = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if fast else torch.float32
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def configure_arithmetic(settings: SpeedSettings, device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = settings.tf32
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    # Tiny attention weights and moments become denormal, and a CPU is slow at those. Offload puts the moments there.
    torch.set_flush_denormal(True)
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """By default glibc returns large blocks to the kernel, and every step then faults the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
