"""How much memory a rank has and may still take, and whether a model can fit in it at all."""

import ctypes
import math
import os
import platform
import re
import resource
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from arcring.errors import UserError
from arcring.models.family import Family, family_of
from arcring.runtime.device import compute_dtype
from arcring.runtime.world import World
from arcring.telemetry.machine import read_machine

CGROUPS = Path("/sys/fs/cgroup")
USABLE_GPU_SHARE = 0.9
"""The rest goes to the allocator's split blocks, to NCCL and to kernels."""


class Bytes(NamedTuple):
    """One rank's device memory and host memory. Without a GPU the two are the same."""

    device: float
    host: float


def capacity(world: World) -> Bytes:
    """Collective. The most that a rank can hold in all, on the node that has least."""
    host = device = resident_bytes() + free_host_bytes(world.node_size)
    if world.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(world.device)
        device = USABLE_GPU_SHARE * (free + torch.cuda.memory_reserved(world.device))
    return Bytes(*map(min, zip(*world.gather((device, host)), strict=True)))


class WeightBytes(NamedTuple):
    """All of a rank's memory that follows from the model's size."""

    state: float
    """The trained weights, their average and the optimizer's moments. A save copies that much."""
    frozen: float
    gradients: float
    gathered: float
    """The whole weights and gradients of the FSDP units that are running, and the optimizer's own space."""
    building: float
    """A rank builds a grid model whole on its CPU, and a pretrained one a unit at a time. It keeps its shard."""
    unsharded: float
    """The weights and the model of an evaluation."""
    is_offloaded: bool

    @property
    def at_rest(self) -> float:
        """On the device, between steps."""
        return 0 if self.is_offloaded else self.state + self.frozen

    def in_step(self, accumulates: bool) -> float:
        """What a step adds on the device, apart from its activations."""
        return self.gathered + (0 if self.is_offloaded else self.gradients * (1 + accumulates))

    @property
    def offloaded(self) -> float:
        return self.state + self.frozen + self.gradients if self.is_offloaded else 0


def weight_bytes(family: Family, parameters: int, world: World) -> WeightBytes:
    settings, optim, (frozen, frozen_bytes) = family.settings, family.settings.optim, family.base_size()
    trained, itemsize = parameters - frozen, compute_dtype(settings.speed.precision, world.device).itemsize
    moments = (2 if optim.optimizer == "adamw" else 1) * getattr(torch, optim.optimizer_dtype).itemsize
    shard, unit = 4 * trained / world.size, min(parameters, settings.speed.fsdp_unit_size)
    reshards = settings.speed.reshard_after_forward
    whole = min(parameters, 3 * unit) if reshards else parameters
    return WeightBytes(
        state=trained * (4 + moments + 4 * bool(optim.ema_decay)) / world.size,
        frozen=reshards * frozen_bytes / world.size,
        gradients=shard,
        gathered=itemsize * whole + (itemsize + 8) * unit + 2 * shard * (optim.optimizer != "adamw"),
        building=4 * (parameters if family.base_folder is None else unit) + shard + frozen_bytes / world.size,
        unsharded=(4 + itemsize) * trained + frozen_bytes,
        is_offloaded=world.device.type == "cuda" and settings.launch.cpu_offload,
    )


def require_room(family: Family, task_rows: int, world: World) -> None:
    """Refuse a model whose weights alone cannot fit, before they are allocated. --dry-run also counts activations."""
    settings = family.settings
    on_host = world.device.type == "cpu" or settings.launch.cpu_offload

    def lack(parameters: int) -> str | None:
        weights = weight_bytes(family, parameters, world)
        trained = weights.state + weights.frozen + weights.gradients
        needs = [
            ("host", max(weights.building - weights.gradients, on_host * trained), free_host_bytes(world.node_size))
        ]
        if not on_host:
            needs.append(("GPU", trained, torch.cuda.get_device_properties(world.device).total_memory))
        for place, needed, room in needs:
            if needed > room:
                return (
                    f"the model has {parameters:,} parameters, so each rank needs at least {needed / 2**30:,.1f} GiB "
                    f"of {place} memory, and has {room / 2**30:,.1f}. Make the model smaller. With --dry-run arcring "
                    "finds flags that fit."
                )
        return None

    # Counting a user's parameters runs their constructor without storage, and it may cache those empty tensors. So do
    # that only if the stock model with the same settings does not fit.
    own = replace(settings.model, model_class=None, model_args=())
    stock = family if own == settings.model else family_of(replace(settings, model=own))
    if lack(stock.count_parameters(task_rows)) and (message := lack(family.count_parameters(task_rows))):
        raise UserError(message)


def resident_bytes() -> float:
    """What this process has in use, without the freed memory that glibc keeps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    sample = read_machine(torch.device("cpu"))
    return sample.get("memory_resident", sample["memory_peak"])


def in_use(world: World) -> Bytes:
    """Collective. The memory in use on the rank that uses most."""
    host = resident_bytes()
    device = torch.cuda.memory_allocated(world.device) if world.device.type == "cuda" else host
    return Bytes(*world.largest(int(device), int(host)))


def peak_in_use(world: World) -> int:
    """Collective. The `memory_peak` that a run logs, on the fullest rank."""
    return world.largest(int(read_machine(world.device)["memory_peak"]))[0]


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):  # Only Linux can reset the peak. Elsewhere an earlier peak inflates a forecast.
            Path("/proc/self/clear_refs").write_text("5")


def free_host_bytes(node_size: int) -> float:
    """A rank's share of what the machine and the job's cgroup have left, within `ulimit -v`."""
    available = 1024 * _number(Path("/proc/meminfo"), "MemAvailable:", math.inf)
    machine = min(available, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    mapped = 1024 * _number(Path("/proc/self/status"), "VmSize:", 0)
    own = math.inf if limit == resource.RLIM_INFINITY else limit - mapped
    return min(min(machine, _free_in_cgroup()) / node_size, own)


def _free_in_cgroup() -> float:
    """A container's limit is on the root, and Slurm's on a parent of our group. Cached files count as free."""
    folders = [CGROUPS, CGROUPS / "memory"]
    with suppress(OSError):
        for version_1, path in re.findall(r"^\d+:(memory|):/(.*)$", Path("/proc/self/cgroup").read_text(), re.M):
            folders += [CGROUPS / version_1 / each for each in (Path(path), *Path(path).parents)]
    return min(
        _number(folder / limit, "", math.inf) - _number(folder / "memory.stat", used, 0)
        for folder in folders
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))
    )


def _number(path: Path, label: str, default: float) -> float:
    with suppress(OSError):
        if found := re.search(rf"^{label}\s*(\d+)", path.read_text(errors="replace"), re.M):
            return int(found[1])
    return default
