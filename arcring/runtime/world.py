"""The ranks of a job, and the small things that they tell each other."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from arcring.errors import ArcringError, UserError, describe_os_error
from arcring.runtime.device import choose_device
from arcring.runtime.failures import first_contact, small_shared_memory
from arcring.runtime.network import Route, choose_gloo_interface, require_interfaces
from arcring.runtime.rendezvous import meet, report_failure, require_agreement
from arcring.runtime.stopping import Reason, Stopped, StopSignal
from arcring.runtime.watchdog import Watchdog

logger = logging.getLogger(__name__)

T = TypeVar("T")

CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")
LONGEST_TIMEOUT = 2e6
"""Seconds. torch counts milliseconds in 32 bits, and hangs on more."""
SECONDS_TO_CONNECT = 30.0
SECONDS_TO_NOTICE_A_LOSS = 20.0
"""How long a rank gets to fail by itself, with its own message, once another node is lost."""


class Background(threading.Thread, Generic[T]):
    """Runs `action` in a thread that, unlike an executor's, does not keep the process from exiting."""

    def __init__(self, action: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._action = action
        self._outcome: Future[T] = Future()
        self.start()

    def run(self) -> None:
        try:
            self._outcome.set_result(self._action())
        except BaseException as error:
            self._outcome.set_exception(error)

    def result(self) -> T:
        return self._outcome.result()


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
        work = Background(action)
        while True:
            work.join(1)
            busy, reason = self.largest(work.is_alive(), stop_signal.reason())
            if not busy:
                return self.on_all(work.result)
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
    """Use the caller's process group, or join the ranks that torchrun started, or make a world of one."""
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    node_size = min(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    torch.set_num_threads(threads or default_threads(node_size))
    limit = timedelta(seconds=min(timeout, LONGEST_TIMEOUT))
    cleanup = ExitStack()
    with first_contact():
        if dist.is_initialized():
            chosen = _device_in_callers_group(device, size)
        else:
            chosen = _init_process_group(device, size, node_size, limit, stop_signal, cleanup)
        control = dist.new_group(backend="gloo", timeout=limit)
        if chosen.type == "cuda" and size > 1:
            if node_size > 1 and (warning := small_shared_memory()):
                logger.warning("%s", warning)
            dist.all_reduce(torch.zeros(1, device=chosen))  # NCCL connects at its first exchange.
            torch.cuda.synchronize(chosen)
    yield World(chosen, dist.get_rank(), size, node_size, limit, control)
    cleanup.close()  # Not after an error: a peer may be gone, and NCCL would wait for it.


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


def _init_process_group(
    wanted: str, size: int, node_size: int, timeout: timedelta, stop_signal: StopSignal | None, stack: ExitStack
) -> torch.device:
    try:
        device = choose_device(wanted, int(os.environ.get("LOCAL_RANK", 0)), node_size)
        require_interfaces(nccl=device.type == "cuda" and size > 1)
    except UserError as error:
        if size > 1:
            report_failure(str(error))
        raise
    store: dist.Store = dist.HashStore()
    rank, several_hosts = 0, False
    if size > 1:
        store, members = meet(device.type, timeout, stop_signal)
        rank = int(os.environ["RANK"])
        require_agreement(members)
        if size > node_size and stop_signal is not None and stop_signal.on_lost_rank is not None:
            watchdog = Watchdog(stop_signal.on_lost_rank, SECONDS_TO_NOTICE_A_LOSS)
            if rank == 0:
                watchdog.serve(store, size)
            else:
                watchdog.connect(store, os.environ["MASTER_ADDR"])
            stack.callback(watchdog.close)
        routes = [Route(*member.route) for member in members]
        if several_hosts := any(route.leaves_host for route in routes):
            choose_gloo_interface(routes, rank)
    # Offloaded gradients are CPU tensors, so a CUDA job needs gloo too.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    connect = partial(dist.init_process_group, backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if several_hosts:
        # All ranks are here, so this is quick. On an interface that leads nowhere gloo would wait several timeouts.
        connecting, seconds = Background(connect), SECONDS_TO_CONNECT + size / 10
        connecting.join(seconds)
        if connecting.is_alive():
            raise dist.DistNetworkError(f"gloo had not reached all ranks after {seconds:.0f} seconds")
        connecting.result()
    else:
        connect()
    stack.callback(dist.destroy_process_group)
    return device


def _device_in_callers_group(wanted: str, size: int) -> torch.device:
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    device = choose_device(wanted, int(os.environ.get("LOCAL_RANK", current)))
    backends = dist.get_backend_config()
    if size > 1 and (f"{device.type}:" not in backends or (device.type == "cuda" and "cuda:gloo" in backends)):
        raise UserError(
            f"the process group has the backends {backends}, which cannot train on {device.type}. "
            'Make it with "cpu:gloo,cuda:nccl", or leave that to arcring.'
        )
    return device
