"""The ranks of a job: how they are grouped, and their exchanges of values, errors and shards."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from arcring.attention.balance import TOKEN_WORK
from arcring.attention.exchange import warm_up
from arcring.errors import ArcringError, UserError, describe_os_error
from arcring.runtime.failures import MORE_SHARED_MEMORY, first_contact
from arcring.runtime.rendezvous import device_in_callers_group, init_process_group
from arcring.runtime.stopping import Background, Reason, Stopped, StopSignal, Watcher

logger = logging.getLogger(__name__)

T = TypeVar("T")

CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")
SHARED_MEMORY = Path("/dev/shm")
LONGEST_TIMEOUT = 2e6
"""In seconds. torch counts milliseconds in 32 bits, and hangs with a longer timeout."""
UNUSED_TAG = 1 << 30
SECONDS_TO_ABORT = 3.0


@dataclass(frozen=True)
class World:
    """All ranks of a job, as one of them sees them. The default is a single rank, which needs no process group."""

    device: torch.device
    rank: int = 0
    size: int = 1
    node_size: int = 1
    timeout: timedelta = timedelta(minutes=10)
    control: dist.ProcessGroup | None = None
    """A gloo group for decisions and objects, which never waits for a GPU."""
    group: dist.ProcessGroup | None = None
    """The group for weights and gradients. Unlike the default group, which may be the caller's, it can be aborted."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def with_own_control(self) -> "World":
        """Collective. The same ranks for another thread, whose exchanges must not mix with this one's."""
        return replace(self, control=dist.new_group(backend="gloo", timeout=self.timeout), group=None)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """For each of `numbers`, every rank's value. This takes one exchange, and pickles nothing."""
        if self.size == 1:
            return [[int(number)] for number in numbers]
        values = torch.zeros(len(numbers), self.size, dtype=torch.int64)
        values[:, self.rank] = torch.tensor(numbers)
        return add_up(values, self).tolist()

    def largest(self, *numbers: int) -> list[int]:
        """The largest of each number over the ranks."""
        return [max(values) for values in self.gather_numbers(numbers)]

    def stop_if_asked(self, stop_signal: StopSignal) -> None:
        """Raise Stopped on every rank if any has a reason to stop."""
        if reason := self.largest(stop_signal.reason())[0]:
            raise Stopped(Reason(reason))

    def on_all(self, action: Callable[[], T]) -> T:
        """Run `action` on each rank. If it raises an ArcringError on any, every rank raises that error."""
        result, error = _attempt(action)
        for failure in filter(None, self.gather(error)):
            raise failure
        return result

    def on_all_unless_stopped(self, action: Callable[[], T], stop_signal: StopSignal | None) -> T:
        """Like `on_all`, for a long action that does not communicate. It has no timeout, and a stop abandons it."""
        return Watcher(self, stop_signal, grace=0).run_in_thread(action)

    def on_main_unless_stopped(self, action: Callable[[], T], stop_signal: StopSignal | None) -> T:
        """Like `on_main`, but with no timeout, and a stop abandons the action."""
        results = self.on_all_unless_stopped(lambda: [action()] if self.is_main else [], stop_signal)
        return self.on_main(results.pop)

    def prepare_thread(self) -> None:
        """Call this in a new thread, which inherits neither the current GPU nor torch's number of threads."""
        torch.init_num_threads()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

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
    """The result, or else an error that can be sent to other ranks."""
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
    torch.set_flush_denormal(True)  # It must be set early, since torch's threads keep the mode that they began in.
    limit = timedelta(seconds=min(timeout, LONGEST_TIMEOUT))
    cleanup = ExitStack()
    with first_contact():
        if dist.is_initialized():
            chosen = device_in_callers_group(device, size)
        else:
            chosen = init_process_group(device, size, node_size, limit, stop_signal, cleanup)
        control = dist.new_group(backend="gloo", timeout=limit)
        group = dist.new_group(timeout=limit)
        if chosen.type == "cuda" and size > 1:
            if node_size > 1 and SHARED_MEMORY.is_dir() and (total := shutil.disk_usage(SHARED_MEMORY).total) < 1 << 30:
                logger.warning("%s holds only %d MiB. %s", SHARED_MEMORY, total >> 20, MORE_SHARED_MEMORY)
            dist.all_reduce(torch.zeros(1, device=chosen), group=group)  # NCCL connects at its first exchange.
            torch.cuda.synchronize(chosen)
    yield World(chosen, dist.get_rank(), size, node_size, limit, control, group)
    cleanup.close()  # This is skipped after an error, since NCCL would wait for a peer that may be gone.


def abort_groups(groups: Iterable[dist.ProcessGroup | None]) -> None:
    """Make the exchanges that are under way in these groups fail, and all later ones."""
    # NCCL can deadlock when groups are aborted one after another.
    for aborting in [Background(partial(_abort, group)) for group in groups if group is not None]:
        aborting.join(SECONDS_TO_ABORT)


def _abort(group: dist.ProcessGroup) -> None:
    group.abort()
    # gloo ignores `abort`, but it closes all of a group's connections when a receive times out.
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.zeros(1)], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))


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


@dataclass(frozen=True)
class Topology:
    """A data x ring mesh in which neighbouring ranks share a ring. The default is one rank alone."""

    rings: int = 1
    ring_size: int = 1
    rank: int = 0
    layout: str = "balanced"
    group: dist.ProcessGroup | None = None
    token_work: int = TOKEN_WORK

    @property
    def ring(self) -> int:
        return self.rank // self.ring_size

    @property
    def ring_rank(self) -> int:
        return self.rank % self.ring_size

    @classmethod
    def connect(cls, world: World, ring_size: int | None, layout: str) -> "Topology":
        ring_size = ring_size or world.node_size
        if world.size % ring_size:
            fitting = ", ".join(str(size) for size in range(1, world.size + 1) if world.size % size == 0)
            raise UserError(f"--ring-size {ring_size} does not divide the job's {world.size} ranks. Use {fitting}.")
        group = None
        if ring_size > 1:
            # A group of its own, so that a ring's sends do not queue behind FSDP's collectives.
            with first_contact():
                group, _ = dist.new_subgroups(ring_size, timeout=world.timeout)
                warm_up(group, world.device)
        return cls(world.size // ring_size, ring_size, world.rank, layout, group)


def add_up(values: torch.Tensor, world: World) -> torch.Tensor:
    """The sum over the ranks, on the host."""
    values = values.cpu()
    if world.size > 1:
        dist.all_reduce(values, group=world.control)
    return values


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, or all of a plain tensor. Call it without grad."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_rows(rows: int, rank: int, ranks: int) -> range:
    """The rows that FSDP gives a rank."""
    most = -(-rows // ranks)
    return range(min(rank * most, rows), min((rank + 1) * most, rows))


@torch.no_grad()
def gather(tensors: Mapping[str, Tensor], world: World) -> dict[str, Tensor]:
    """Whole tensors on every rank's device, from one collective."""
    shards = [local(tensor).to(world.device) for tensor in tensors.values()]
    if world.size == 1:
        return {name: piece.clone() for name, piece in zip(tensors, shards, strict=True)}
    sizes = [len(shard_rows(len(each), 0, world.size)) * each.shape[1:].numel() for each in tensors.values()]
    ours = shards[0].new_zeros(sum(sizes))
    for place, piece in zip(ours.split(sizes), shards, strict=True):
        place[: piece.numel()] = piece.flatten()
    everyone = ours.new_empty(world.size, len(ours))
    dist.all_gather(list(everyone), ours, world.group)
    return {
        name: padded.flatten()[: tensor.numel()].view(tensor.shape)
        for (name, tensor), padded in zip(tensors.items(), everyone.split(sizes, dim=1), strict=True)
    }
