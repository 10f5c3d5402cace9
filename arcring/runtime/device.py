"""A rank's device: choosing it, setting up its arithmetic, and putting torch's switches back afterwards."""

import ctypes
import gc
import logging
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from arcring.config.settings import SpeedSettings
from arcring.errors import UserError

logger = logging.getLogger(__name__)

GET_TORCH = "Run launch/install.sh, or see pytorch.org/get-started for a build of torch that suits it"
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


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
    """Why torch finds no GPU, and the remedy. None if the machine has none, or the user has hidden it."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1", "NoDevFiles"):
            gpu = subprocess.check_output(query, text=True, timeout=10, stderr=subprocess.DEVNULL).splitlines()[0]
            cause = f"for CUDA {torch.version.cuda}, and the driver is too old for that or does not work"
            return (
                f"torch {torch.__version__} cannot use this machine's GPU ({gpu.replace(', ', ', driver ', 1)}): "
                f"it was built {cause if torch.version.cuda else 'without CUDA'}. {GET_TORCH}."
            )
    return None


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
    # A CPU is slow at denormal numbers, which attention weights and the optimizer's moments can become.
    torch.set_flush_denormal(True)
    keep_freed_memory()


def keep_freed_memory(largest_block: int = 32 << 20) -> None:
    """By default glibc returns large blocks to the kernel, and every step then faults the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, largest_block)
        libc.mallopt(M_TRIM_THRESHOLD, 32 * largest_block)
        libc.mallopt(M_TOP_PAD, 2 * largest_block)  # The heaps of threads other than the main one need this too.


@contextmanager
def preserved_process() -> Iterator[None]:
    """Put back what a job changes in its process, except the random generators, which `run_job` puts back."""
    with ExitStack() as stack:
        stack.callback(gc.collect)  # A sharded model is full of cycles, and holds memory and sockets until they go.
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # Each new process group wraps it.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(preserved_arithmetic())
        stack.enter_context(_preserved_groups())
        yield


@contextmanager
def preserved_arithmetic() -> Iterator[None]:
    """Inside, the default dtype and the precision of matrix products are those of a new process."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            stack.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
        stack.callback(_restore_determinism, *_determinism())
        # torch has an old and a new switch for TF32. Reading the old one raises if the two disagree.
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _restore_determinism(enabled: bool, warn_only: bool) -> None:
    if _determinism() != (enabled, warn_only):  # Setting it imports the compiler, which takes seconds.
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved.items() - os.environ.items())


@contextmanager
def _preserved_groups() -> Iterator[None]:
    """End the process groups that were made inside. torch has no public list of them."""
    groups = distributed_c10d._world.pg_map
    before, failed = set(groups), True
    try:
        yield
        failed = False
    finally:
        for group in reversed([each for each in groups if each not in before]):
            if failed and "nccl" in dist.get_backend(group):  # Destroying it could wait for a lost peer.
                distributed_c10d._abort_process_group(group)
            else:
                dist.destroy_process_group(group)
