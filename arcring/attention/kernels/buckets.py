"""Group small blocks of like shape, and lay each group out as one padded batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arcring.attention.blocks import MaskBlock

# Costs, in the time of one query-key pair.
BUCKET_COST = 2000
ROW_COST = 8
STRIP_HEIGHT = 40  # A causal bucket is cut into strips of about this many queries, which skip most of the future.
BUCKET_PAIRS = 1 << 16  # A larger bucket is cut into several, so that its scores stay in the cache.


@dataclass
class Bucket:
    height: int
    width: int
    members: list[int]  # Block numbers.


class Strip(NamedTuple):
    """Some padded queries of every member of a bucket, which see the first `width` of its keys."""

    rows: slice
    height: int
    width: int
    mask: Tensor  # Added to the scores.


class PaddedBucket(NamedTuple):
    """A bucket's place in the padded tensors. It has one matrix for each head of each member."""

    rows: slice  # Of the padded keys.
    matrices: int
    strips: list[Strip]  # The widest first.


class Padding(NamedTuple):
    """Indices between (tokens * heads, head_dim) rows and the padded rows of all buckets."""

    source: Tensor  # For each padded row, the row to copy. Filler repeats its own block's last row.
    real: Tensor  # The padded rows that are not filler, by block, token and head.
    filler: Tensor


def find_buckets(blocks: Sequence[MaskBlock]) -> list[Bucket]:
    """Greedy, largest shape first: each joins the bucket that it adds least cost to, unless a new one costs less."""
    shapes = defaultdict(list)
    for number, block in enumerate(blocks):
        shapes[block.height, block.width].append(number)
    buckets: list[Bucket] = []
    for (height, width), members in sorted(shapes.items(), key=lambda item: -_cost(*item[0])):
        least, best = BUCKET_COST + len(members) * _cost(height, width), None
        for bucket in buckets:
            grown = _cost(max(height, bucket.height), max(width, bucket.width))
            cost = grown * len(members) + (grown - _cost(bucket.height, bucket.width)) * len(bucket.members)
            if cost < least:
                least, best = cost, bucket
        if best is None:
            buckets.append(Bucket(height, width, members))
        else:
            best.height, best.width = max(height, best.height), max(width, best.width)
            best.members += members
    return [part for bucket in buckets for part in _cache_sized(bucket, blocks[0].causal)]


def lay_out(
    blocks: Sequence[MaskBlock], buckets: Sequence[Bucket], heads: int, dtype: torch.dtype
) -> tuple[list[PaddedBucket], Padding, Padding]:
    """The padded buckets, and the padding of the queries and of the keys."""
    spans = np.array([(*block.queries, *block.keys) for block in blocks])
    widths = torch.from_numpy(spans[:, 3] - spans[:, 2])
    queries, keys = (_Padder(part, heads, blocks[0].mirrored) for part in (spans[:, :2], spans[:, 2:]))
    longest = max(bucket.width for bucket in buckets)
    future = torch.full((longest + 1, longest), -torch.inf, dtype=dtype, device="cpu").triu_()  # Row n hides keys n on.
    padded = []
    for bucket in buckets:
        members, height, width = bucket.members, bucket.height, bucket.width
        if blocks[0].causal:
            strips = [
                Strip(queries.add(members, top, bottom), bottom - top, bottom, future[top + 1 : bottom + 1, :bottom])
                for top, bottom in _strip_edges(bucket)
            ]
        else:
            mask = future[:, :width].index_select(0, widths[members].repeat_interleave(heads)).unsqueeze(1)
            strips = [Strip(queries.add(members, 0, height), height, width, mask)]
        padded.append(PaddedBucket(keys.add(members, 0, width), len(members) * heads, strips))
    return padded, queries.finish(), keys.finish()


class _Padder:
    def __init__(self, spans: np.ndarray, heads: int, mirrored: bool) -> None:
        self.starts: np.ndarray = spans[:, 1] - 1 if mirrored else spans[:, 0]
        self.step = -1 if mirrored else 1
        self.sizes, self.heads = spans[:, 1] - spans[:, 0], heads
        self.pieces: list[tuple[int, int, int]] = []  # block, first position, positions
        self.rows = 0

    def add(self, members: list[int], start: int, stop: int) -> slice:
        """Append a (members, heads, positions) array of rows."""
        self.pieces += [(member, start, stop - start) for member in members]
        first, self.rows = self.rows, self.rows + len(members) * self.heads * (stop - start)
        return slice(first, self.rows)

    def finish(self) -> Padding:
        block, first, length = np.array(self.pieces).T
        piece_row = length.cumsum() - length
        block, first, length, piece_row = np.repeat([block, first, length, piece_row], length, axis=1)
        offset = np.arange(len(block)) - piece_row  # One entry for each padded token from here on.
        position, size, head = first + offset, self.sizes[block], np.arange(self.heads)
        padded = (piece_row * self.heads + offset)[:, None] + length[:, None] * head
        source = np.empty(self.rows, dtype=np.int64)
        source[padded] = (self.starts[block] + self.step * np.minimum(position, size - 1))[:, None] * self.heads + head
        is_real = position < size
        tokens = np.empty(self.sizes.sum(), dtype=np.int64)
        tokens[((self.sizes.cumsum() - self.sizes)[block] + position)[is_real]] = is_real.nonzero()[0]
        return Padding(*(torch.from_numpy(rows.ravel()) for rows in (source, padded[tokens], padded[~is_real])))


def _strip_edges(bucket: Bucket) -> list[tuple[int, int]]:
    # n strips cost n calls and (1 + 1 / n) / 2 of the square.
    worthwhile = (len(bucket.members) * bucket.height**2 / (2 * BUCKET_COST)) ** 0.5
    count = max(1, round(min(bucket.height / STRIP_HEIGHT, worthwhile)))
    height = -(-bucket.height // (8 * count)) * 8
    return [(top, min(top + height, bucket.height)) for top in reversed(range(0, bucket.height, height))]


def _cache_sized(bucket: Bucket, causal: bool) -> list[Bucket]:
    pairs = len(bucket.members) * bucket.width * (min(bucket.height, STRIP_HEIGHT) if causal else bucket.height)
    parts = min(-(-pairs // BUCKET_PAIRS), len(bucket.members))
    return [Bucket(bucket.height, bucket.width, bucket.members[part::parts]) for part in range(parts)]


def _cost(height: int, width: int) -> int:
    return height * width + ROW_COST * (height + width)
