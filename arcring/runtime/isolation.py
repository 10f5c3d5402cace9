"""Putting back what a job changes in its process, for a caller that goes on afterwards."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


@contextmanager
def preserved_process() -> Iterator[None]:
    """Random generators are left to `run_job`, which knows the device. The denormal mode belongs to a thread."""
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
        # torch has an old switch for TF32, which also sets the new ones, and cannot be read once they disagree with it.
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
            if failed and "nccl" in dist.get_backend(group):  # It would wait for a peer that may be gone.
                distributed_c10d._abort_process_group(group)
            else:
                dist.destroy_process_group(group)
