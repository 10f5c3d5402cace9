"""A ring's process group, and the exchanges between its ranks."""

from collections.abc import Callable
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], None]
Post = Callable[[dict[int, Tensor], dict[int, Tensor]], Wait]  # Start sends and receives, each by rank in the ring.

NOT_A_MEMBER = "This rank is not in the group, or that is no process group. Pass the group of this rank's ring."

_warm_groups: dict[str, WeakSet[dist.ProcessGroup]] = {}  # By device type.


def find_group(group: dist.ProcessGroup | None, ring_size: int, device: torch.device) -> dist.ProcessGroup | None:
    """The group, ready for use. A ring of one may have none."""
    if ring_size == 1 and group is None:
        return None
    if not dist.is_initialized():
        raise ValueError(
            f"A ring of {ring_size} needs a process group. Call torch.distributed.init_process_group first, "
            "or use layouts with ring_size=1."
        )
    if group is not None and not isinstance(group, dist.ProcessGroup):  # torch gives an outsider a number.
        raise ValueError(NOT_A_MEMBER)
    group = group or dist.group.WORLD
    assert group is not None
    warm = _warm_groups.setdefault(device.type, WeakSet())
    if group not in warm:
        warm_up(group, device)
        warm.add(group)
    return group


def name_of(group: dist.ProcessGroup | None) -> str | None:
    """An operator cannot take a group, so it takes its name."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(NOT_A_MEMBER)
    return None if group is None else group.group_name


def named_group(name: str | None) -> dist.ProcessGroup | None:
    return None if name is None else dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def place_in(group: dist.ProcessGroup | None) -> int:
    """This rank's place in a group from `find_group`."""
    return 0 if group is None else group.rank()


def check_ring_size(group: dist.ProcessGroup | None, ring_size: int) -> None:
    if group is not None and group.size() != ring_size:
        raise ValueError(
            f"The layouts are for a ring of {ring_size}, but the group has {group.size()} ranks. "
            "Pass a group of that size, or change ring_size."
        )


def warm_up(group: dist.ProcessGroup | None, device: torch.device | str) -> None:
    """Exchange a number with every other rank. NCCL hangs if some rank is absent from a group's first exchange."""
    if not dist.is_initialized():
        return
    peers = [peer for peer in range(dist.get_world_size(group)) if peer != dist.get_rank(group)]
    sends, receives = ({peer: torch.zeros(1, device=device) for peer in peers} for _ in range(2))
    post_batch(group, sends, receives)()


def post_batch(group: dist.ProcessGroup | None, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Wait:
    """Post sends and receives as one batch: NCCL deadlocks if two ranks each queue a send before their receive."""
    operations = [
        dist.P2POp(function, tensor, group=group, group_peer=peer)
        for function, tensors in ((dist.irecv, receives), (dist.isend, sends))
        for peer, tensor in tensors.items()
    ]
    requests = dist.batch_isend_irecv(operations) if operations else []

    def wait() -> None:
        for request in requests:
            request.wait()
        requests.clear()
        operations.clear()  # They kept the tensors alive.

    return wait
