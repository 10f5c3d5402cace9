"""How a job's ranks are grouped: rings share sequences, and different rings are data parallel."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from arcring.attention.exchange import warm_up
from arcring.errors import UserError
from arcring.runtime.failures import first_contact
from arcring.runtime.world import World


@dataclass(frozen=True)
class Topology:
    """A data x ring mesh in which neighbouring ranks share a ring. The default is one rank alone."""

    rings: int = 1
    ring_size: int = 1
    rank: int = 0
    layout: str = "balanced"
    group: dist.ProcessGroup | None = None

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
