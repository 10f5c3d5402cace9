"""What a kernel is given: blocks laid end to end, as variable-length kernels expect."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arcring.attention.blocks import MaskBlock
from arcring.attention.kernels.rows import Rows, upload

Gradients = tuple[Tensor, Tensor, Tensor]  # dq, dk, dv

SPARE_ROWS = 16384  # This much padding costs the efficient kernel less than another call.


class Segments:
    """The sizes of some blocks of one kind. Causal ones are square on CUDA, whose kernels differ on other shapes."""

    def __init__(self, blocks: Sequence[MaskBlock], device: torch.device) -> None:
        self.blocks, self.device, self.causal = blocks, device, blocks[0].causal
        self.max_queries = max(block.height for block in blocks)
        self.max_keys = max(block.width for block in blocks)
        self.query_edges = list(accumulate((block.height for block in blocks), initial=0))
        self.key_edges = list(accumulate((block.width for block in blocks), initial=0))
        self.query_offsets = upload(np.array(self.query_edges, dtype=np.int32), device)
        self.key_offsets = upload(np.array(self.key_edges, dtype=np.int32), device)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        for queries, keys in zip(pairwise(self.query_edges), pairwise(self.key_edges), strict=True):
            yield slice(*queries), slice(*keys)

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each query's block, and its position in that block."""
        sizes = np.diff(self.query_edges)
        blocks = np.repeat(np.arange(len(sizes)), sizes)
        positions = np.arange(len(blocks)) - np.array(self.query_edges)[blocks]
        return upload(blocks, self.device), upload(positions, self.device)

    @cached_property
    def by_length(self) -> list[tuple[Rows, Rows, "Segments"]]:
        """The queries, keys and segments of groups of blocks of like height, or nothing if one group holds them all.

        The efficient kernel's workspace pads every block to the highest. In a group that at most doubles the queries.
        """
        groups: list[list[int]] = []
        room = highest = 0
        for number, block in sorted(enumerate(self.blocks), key=lambda item: -item[1].height):
            if not groups or room + 2 * block.height < highest:
                groups.append([])
                room, highest = SPARE_ROWS, block.height
            groups[-1].append(number)
            room += 2 * block.height - highest
        queries, keys = list(pairwise(self.query_edges)), list(pairwise(self.key_edges))
        return [
            (
                Rows([queries[number] for number in group], self.device),
                Rows([keys[number] for number in group], self.device),
                Segments([self.blocks[number] for number in group], self.device),
            )
            for group in (map(sorted, groups) if len(groups) > 1 else ())
        ]


class Kernel(NamedTuple):
    """Attention within segments, on (tokens, heads, head_dim) tensors. `lse` is (tokens, heads).

    k and v may have fewer heads than q. The last argument is the scale of the scores, which is positive.
    Given the `out` and `lse` of the whole attention, `backward` gives these blocks' exact share of its gradients.
    """

    name: str
    forward: Callable[[Tensor, Tensor, Tensor, Segments, float], tuple[Tensor, Tensor]]  # q, k, v -> out, lse
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Segments, float], Gradients]
    """Takes dout, q, k, v, out and lse."""


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values with a copy of each head for every query head that shares it."""
    return (
        x if x.shape[1] == heads else x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2).contiguous()
    )


def sum_heads(grad: Tensor, heads: int) -> Tensor:
    """The gradient of `repeat_heads`, for keys or values that have `heads` heads."""
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept."""
    return dtype if dtype == torch.float64 else torch.float32
