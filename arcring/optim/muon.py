"""Orthogonalising sharded matrices: each goes whole to one rank, and its shards come back."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.attention.balance import spread
from arcring.runtime.world import World, shard_rows

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
"""The quintic of Jordan et al.'s Muon. Five rounds take all but the smallest singular values to about 1."""
ROUNDS = 5


def orthogonalise(matrices: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Whole matrices with their singular values near 1, computed in `dtype`. Equal shapes share their products."""
    wide = [matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in matrices]
    by_shape = defaultdict(list)
    for place, matrix in enumerate(wide):
        by_shape[matrix.shape].append(place)
    results = list(matrices)
    a, b, c = NEWTON_SCHULZ
    for places in by_shape.values():
        x = torch.stack([wide[place] for place in places])
        x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(dtype)
        for _ in range(ROUNDS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        for place, result in zip(places, x.to(matrices[0].dtype), strict=True):
            results[place] = result if result.shape == matrices[place].shape else result.T
    return results


class SharedOrthogonaliser:
    """Gives each shard what orthogonalising the whole matrix would, with the matrices shared out over the ranks."""

    def __init__(self, shapes: Sequence[torch.Size], world: World, dtype: torch.dtype) -> None:
        self._shapes, self._world, self._dtype = shapes, world, dtype
        owned = spread([min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes], world.size)
        self._order = [place for places in owned for place in places]
        self._ours = owned[world.rank]
        self._sent = [sum(self._size(place, world.rank) for place in places) for places in owned]
        self._pieces = [[self._size(place, rank) for place in self._ours] for rank in range(world.size)]

    def _size(self, place: int, rank: int) -> int:
        rows, columns = self._shapes[place]
        return len(shard_rows(rows, rank, self._world.size)) * columns

    def __call__(self, shards: Sequence[Tensor]) -> list[Tensor]:
        world, home = self._world, shards[0].device
        if world.size == 1 and home.type == world.device.type:
            return orthogonalise(shards, self._dtype)
        outgoing = torch.cat([shards[place].flatten() for place in self._order]).to(world.device)
        received = list(map(sum, self._pieces))
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(incoming, outgoing, received, self._sent, world.group)

        by_rank = [part.split(sizes) for part, sizes in zip(incoming.split(received), self._pieces, strict=True)]
        by_matrix = list(zip(*by_rank, strict=True))
        whole = [torch.cat(parts).view(self._shapes[place]) for place, parts in zip(self._ours, by_matrix, strict=True)]
        for parts, result in zip(by_matrix, orthogonalise(whole, self._dtype), strict=True):
            torch._foreach_copy_(parts, result.flatten().split([len(part) for part in parts]))

        dist.all_to_all_single(outgoing, incoming, self._sent, received, world.group)
        returned = outgoing.to(home).split([shards[place].numel() for place in self._order])
        by_place = dict(zip(self._order, returned, strict=True))
        return [by_place[place].view_as(shard) for place, shard in enumerate(shards)]
