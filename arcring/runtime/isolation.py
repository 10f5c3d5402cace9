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
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        # torch has an old switch for TF32, which also sets the new ones, and cannot be read once they disagree with it.
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.enter_context(_preserved_groups())
        yield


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
