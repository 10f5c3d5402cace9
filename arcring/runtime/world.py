"""The ranks of a job, and the small things that they tell each other."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from arcring.errors import ArcringError, UserError, describe_os_error
from arcring.runtime.stopping import Reason, Stopped, StopSignal

T = TypeVar("T")

CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")
LONGEST_TIMEOUT = 2e6
"""Seconds. torch counts milliseconds in 32 bits, and hangs on more."""
SECONDS_FOR_LATE_RANKS = 8.0
"""How long a rank that has been told to stop still waits for the others to start."""


@dataclass(frozen=True)
class World:
    """A world of one rank needs no process group."""

    device: torch.device
    rank: int = 0
    size: int = 1
    node_size: int = 1
    timeout: timedelta = timedelta(minutes=10)
    control: dist.ProcessGroup | None = None
    """A gloo group for decisions and objects, which never waits for a GPU."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def largest(self, *numbers: int) -> list[int]:
        """The largest of each number over the ranks."""
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.control)
        return values.tolist()

    def stop_if_asked(self, stop_signal: StopSignal) -> None:
        """Raise Stopped on every rank if any has a reason to stop."""
        if reason := self.largest(stop_signal.reason())[0]:
            raise Stopped(Reason(reason))

    def on_all(self, action: Callable[[], T]) -> T:
        """Run `action` on each rank. If it raises an ArcringError on any, every rank raises that error."""
        result, error = _attempt(action)
        for failure in self.gather(error):
            if failure is not None:
                raise failure
        return result

    def on_all_unless_stopped(self, action: Callable[[], T], stop_signal: StopSignal) -> T:
        """As `on_all`, for a long action that changes nothing and so can be abandoned when the ranks agree to stop."""
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while True:
            wait([outcome], timeout=1)
            busy, reason = self.largest(not outcome.done(), stop_signal.reason())
            if not busy:
                return self.on_all(outcome.result)
            if reason:
                raise Stopped(Reason(reason))

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give every rank its result or its ArcringError."""
        outcome: list[tuple[Any, ArcringError | None]] = [_attempt(action) if self.is_main else (None, None)]
        if self.size > 1:
            dist.broadcast_object_list(outcome, src=0, group=self.control)
        result, error = outcome[0]
        if error is not None:
            raise error
        return result


def _attempt(action: Callable[[], Any]) -> tuple[Any, ArcringError | None]:
    try:
        return action(), None
    except ArcringError as error:
        return None, error
    except OSError as error:
        return None, describe_os_error(error)


@contextmanager
def join_world(
    device: str = "auto", timeout: float = 600, threads: int | None = None, stop_signal: StopSignal | None = None
) -> Iterator[World]:
    """Join the ranks that torchrun started, or make a world of one."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    chosen = choose_device(device, int(os.environ.get("LOCAL_RANK", 0)), node_size)
    torch.set_num_threads(threads or default_threads(node_size))
    patience = timedelta(seconds=min(timeout, LONGEST_TIMEOUT))
    ours = not dist.is_initialized()
    if ours:
        _init_process_group(chosen, size, patience, stop_signal)
    yield World(chosen, dist.get_rank(), size, node_size, patience, dist.new_group(backend="gloo", timeout=patience))
    if ours:  # Not after an error: a peer may be gone, and NCCL would wait for it.
        dist.destroy_process_group()


def default_threads(node_size: int) -> int:
    """OMP_NUM_THREADS if the user set it, or else a rank's share of the cores that the job may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # For several ranks torchrun sets it to 1, which would starve an offloaded optimizer.
    if asked.isdecimal() and int(asked) > (node_size > 1):
        return int(asked)
    return cores_per_rank(node_size)


def cores_per_rank(node_size: int) -> int:
    """A rank's share of the cores that the job's affinity and its container allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # No container, or one without a limit.
        quota, period = map(int, CPU_LIMIT.read_text().split())
        cores = min(cores, quota // period)
    return max(1, cores // node_size)


def choose_device(wanted: str, local_rank: int = 0, node_size: int = 1) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("--device is cuda, but torch finds no GPU. Use --device cpu, or install a CUDA build of torch.")
    if (gpus := torch.cuda.device_count()) < node_size:
        raise UserError(
            f"this node runs {node_size} ranks on {gpus} GPUs, but each rank needs its own. "
            f"Use --nproc-per-node {gpus}, or --device cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _init_process_group(device: torch.device, size: int, timeout: timedelta, stop_signal: StopSignal | None) -> None:
    store: dist.Store = dist.HashStore()
    rank = 0
    if size > 1:
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise UserError(f"WORLD_SIZE is {size}, but {missing[0]} is not set. Use torchrun, or unset WORLD_SIZE.")
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(
            _roll_call(dist.PrefixStore("arcring", store), rank, size, timeout, stop_signal), store
        )
    # Offloaded gradients are CPU tensors, so a CUDA job needs gloo too.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _roll_call(store: dist.Store, rank: int, size: int, timeout: timedelta, stop_signal: StopSignal | None) -> str:
    """Wait for all ranks, and agree on a name for this attempt.

    After an elastic restart the launcher's store still holds the addresses of the attempt before, and nodes count
    restarts differently. So each rank leaves a new name, under which rank 0 answers with its own.
    """
    name, attempt, present = uuid.uuid4().hex, None, 0
    answered: set[str] = set()
    store.append("callers", f"{name} ")  # type: ignore[attr-defined]  # torch's stubs lack it.
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        for caller in set(store.get("callers").decode().split()) - answered if rank == 0 else ():
            store.set(f"answer/{caller}", name)
            answered.add(caller)
        if attempt is not None:
            present = store.add(f"present/{attempt}", 0)
        elif store.check([f"answer/{name}"]):
            attempt = store.get(f"answer/{name}").decode()
            present = store.add(f"present/{attempt}", 1)
        if attempt is not None and present == size:
            return attempt
        if stop_signal is not None and stop_signal.signalled:
            deadline = min(deadline, time.monotonic() + SECONDS_FOR_LATE_RANKS)
        if time.monotonic() > deadline:
            limit = "before a signal came" if stop_signal is not None and stop_signal.signalled else "within --timeout"
            raise ArcringError(f"not all {size} ranks started {limit}. Nothing was lost; run the same command again.")
        time.sleep(0.02)
