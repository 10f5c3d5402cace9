"""A ring's process group, and the exchanges between its ranks."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from arcring.attention.kernels.rows import upload

Wait = Callable[[], None]
Post = Callable[[dict[int, Tensor], dict[int, Tensor]], Wait]  # Start sends and receives, each by rank in the ring.

_warm_groups: dict[str, WeakSet[dist.ProcessGroup]] = {}  # By device type.


def find_ring(
    group: dist.ProcessGroup | None, ring_size: int, device: torch.device
) -> tuple[dist.ProcessGroup | None, int]:
    """The group, ready for use, and this rank's place in it."""
    if ring_size == 1 and group is None:
        return None, 0
    if not dist.is_initialized():
        raise ValueError(
            f"A ring of {ring_size} needs a process group. Call torch.distributed.init_process_group first, "
            "or use layouts with ring_size=1."
        )
    if dist.get_rank(group) < 0:
        raise ValueError("This rank is not in the group. Pass the group that holds this rank's ring.")
    if dist.get_world_size(group) != ring_size:
        raise ValueError(
            f"The layouts are for a ring of {ring_size}, but the group has {dist.get_world_size(group)} ranks. "
            "Pass a group of that size, or change ring_size."
        )
    group = group or dist.group.WORLD
    assert group is not None
    warm = _warm_groups.setdefault(device.type, WeakSet())
    if group not in warm:
        warm_up(group, device)
        warm.add(group)
    return group, dist.get_rank(group)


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


class GatherRows(torch.autograd.Function):
    """Every rank's rows in one stream. `rows` has each rank's positions in it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Sequence[Tensor], rank: int, group: dist.ProcessGroup | None) -> Tensor:
        ctx.sizes, ctx.rank, ctx.group = [len(each) for each in rows], rank, group
        ctx.order = upload(torch.cat(list(rows)).numpy(), x.device)
        by_rank = x.new_empty((len(ctx.order), *x.shape[1:]))
        parts = by_rank.split(ctx.sizes)
        _exchange(group, rank, [parts[rank].copy_(x)] * len(parts), parts)
        return torch.empty_like(by_rank).index_copy_(0, ctx.order, by_rank)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = grad.index_select(0, ctx.order).contiguous().split(ctx.sizes)
        shares = grad.new_empty((len(parts), *parts[ctx.rank].shape))
        shares[ctx.rank] = parts[ctx.rank]
        _exchange(ctx.group, ctx.rank, parts, shares.unbind())
        return shares.sum(0), None, None, None


def _exchange(group: dist.ProcessGroup | None, rank: int, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
    """All to all, of the tensors that are not empty."""
    wanted = ({peer: x for peer, x in enumerate(each) if peer != rank and x.numel()} for each in (sends, receives))
    post_batch(group, *wanted)()
