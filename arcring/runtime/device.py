"""Choosing a rank's device, and saying why torch cannot use a GPU that is there."""

import logging
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from arcring.errors import UserError

logger = logging.getLogger(__name__)

GET_TORCH = "Run launch/install.sh, or see pytorch.org/get-started for a build of torch that suits it"


def choose_device(wanted: str, local_rank: int = 0, node_size: int = 1) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        problem = _unusable_gpu()
        if wanted == "cuda":
            problem = problem or "torch finds no GPU. Use --device cpu, or install a CUDA build of torch."
            raise UserError(f"--device is cuda, but {problem}")
        if problem:
            logger.warning("running on the CPU, since %s --device cpu hides this warning.", problem)
        return torch.device("cpu")
    if (gpus := torch.cuda.device_count()) < node_size:
        raise UserError(
            f"this node runs {node_size} ranks on {gpus} GPUs, but each rank needs its own. "
            f"Use --nproc-per-node {gpus}, or --device cpu."
        )
    _require_kernels(local_rank)
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _unusable_gpu() -> str | None:
    """Where torch finds no GPU: the cause and remedy, if the machine has one that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not (gpu := _describe_gpu()):
        return None
    if torch.version.cuda is None:
        cause = "it was built without CUDA"
    else:
        cause = f"it was built for CUDA {torch.version.cuda}, and the driver is too old for that or does not work"
    return f"torch {torch.__version__} cannot use this machine's GPU ({gpu}): {cause}. {GET_TORCH}."


def _describe_gpu() -> str | None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        if lines := subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines():
            return lines[0].replace(", ", ", driver ", 1)
    return next(map(str, Path("/dev").glob("nvidia[0-9]*")), None)


def _require_kernels(index: int) -> None:
    """torch calls a GPU available even if it has dropped its architecture, and then fails at the first kernel."""
    gpu = torch.cuda.get_device_capability(index)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # Empty on ROCm.
    # Machine code (sm) runs within its major version. PTX (compute) runs on any later GPU.
    if builds and not any(
        (int(major), int(minor)) <= gpu and (kind == "compute" or int(major) == gpu[0]) for kind, major, minor in builds
    ):
        raise UserError(
            f"torch {torch.__version__} has no kernels for this machine's GPU ({torch.cuda.get_device_name(index)}, "
            f"compute capability {gpu[0]}.{gpu[1]}). {GET_TORCH}, or use --device cpu."
        )
