"""The number formats that a device is fast at."""

import os

import torch

from arcring.config.settings import SpeedSettings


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
    else:
        # Tiny attention weights and moments become denormal as a model sharpens, and those take a slow path.
        torch.set_flush_denormal(True)
