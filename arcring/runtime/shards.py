"""Moving between FSDP's shards and whole tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from arcring.runtime.world import World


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
    torch.distributed.all_gather(list(everyone), ours)
    return {
        name: padded.flatten()[: tensor.numel()].view(tensor.shape)
        for (name, tensor), padded in zip(tensors.items(), everyone.split(sizes, dim=1), strict=True)
    }
