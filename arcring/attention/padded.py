"""Many small blocks at once on the CPU, where batched matrix products beat the fused kernel and its cost per call.

Blocks of like shape share a bucket, which is laid out as one padded batch.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arcring.attention.blocks import MaskBlock
from arcring.attention.kernels import Gradients, accumulation_dtype, repeat_heads, softmax_backward_, sum_heads
from arcring.attention.rows import Rows

# Costs, in the time of one query-key pair.
BUCKET_COST = 2000
ROW_COST = 8
STRIP_HEIGHT = 40  # A causal bucket is cut into strips of about this many queries, which skip most of the future.
BUCKET_PAIRS = 1 << 16  # A larger bucket is cut into several, so that its scores stay in the cache.

LOG2_E = math.log2(math.e)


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
    rows = longest + 1 if blocks[0].causal else 1  # A block that is not causal may have one query and very many keys.
    future = torch.full((rows, longest), -torch.inf, dtype=dtype, device="cpu").triu_()  # Row n hides keys n on.
    columns = torch.arange(longest, device="cpu")
    padded = []
    for bucket in buckets:
        members, height, width = bucket.members, bucket.height, bucket.width
        if blocks[0].causal:
            strips = [
                Strip(queries.add(members, top, bottom), bottom - top, bottom, future[top + 1 : bottom + 1, :bottom])
                for top, bottom in _strip_edges(bucket)
            ]
        else:
            filler = columns[:width] >= widths[members].repeat_interleave(heads).view(-1, 1, 1)
            mask = future[0, :width].where(filler, 0)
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


class PaddedCall:
    """Small blocks of one kind that share no query.

    Blocks that are `complete` hold all the keys of their queries. Given a list, they need no lse and keep their
    probabilities in it for backward: a bounded number for each query, since the blocks are small.
    """

    def __init__(self, blocks: Sequence[MaskBlock], device: torch.device, *, merges: bool, complete: bool) -> None:
        self.queries = Rows([block.queries for block in blocks], device, blocks[0].mirrored)
        self.keys = Rows([block.keys for block in blocks], device, blocks[0].mirrored)
        self.merges, self.complete = merges, complete
        self.blocks, self._buckets = blocks, find_buckets(blocks)
        self._layouts: dict[tuple[int, torch.dtype], tuple[list[PaddedBucket], Padding, Padding]] = {}

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, kept: list[Tensor] | None
    ) -> tuple[Tensor, Tensor | None]:
        buckets, queries, keys = self._layout(q)
        dtype, heads, kept = q.dtype, q.shape[1], kept if self.complete else None
        q, k, v = _pad(q, queries), _pad(repeat_heads(k, heads), keys), _pad(repeat_heads(v, heads), keys)
        out, lse = torch.empty_like(q), q.new_empty(len(q))
        for bucket in buckets:
            for strip, k_part, v_part in _strips(bucket, k, v):
                scores = torch.baddbmm(strip.mask, _matrices(q, strip), k_part.mT, alpha=scale)
                if kept is not None:
                    kept.append(weights := torch.softmax(scores, 2, out=scores))
                else:
                    weights = scores.softmax(2)
                    torch.sub(scores.amax(2), weights.amax(2).log_(), out=lse[strip.rows].view(-1, strip.height))
                torch.bmm(weights, v_part, out=_matrices(out, strip))
        out = _unpad(out, queries, heads).to(dtype)
        return out, lse.index_select(0, queries.real).view(-1, heads) if kept is None else None

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        kept: Sequence[Tensor],
    ) -> Gradients:
        buckets, queries, keys = self._layout(q)
        dtype, heads, key_heads = q.dtype, q.shape[1], k.shape[1]
        dout = _pad(dout, queries).index_fill_(0, queries.filler, 0)
        q, k, v = _pad(q, queries), _pad(repeat_heads(k, heads), keys), _pad(repeat_heads(v, heads), keys)
        kept_weights = iter(kept) if self.complete and kept else None
        if kept_weights is None:
            lse, delta = _pad(lse[..., None], queries) * LOG2_E, (dout * _pad(out, queries)).sum(1, keepdim=True)
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        scratch = q.new_empty(max(b.matrices * strip.height * strip.width for b in buckets for strip in b.strips))
        for bucket in buckets:
            for strip, k_part, v_part in _strips(bucket, k, v):
                q_part, dout_part = _matrices(q, strip), _matrices(dout, strip)
                dscores = torch.bmm(dout_part, v_part.mT, out=_scores_in(scratch, bucket, strip))
                if kept_weights is not None:
                    weights = next(kept_weights)
                    softmax_backward_(dscores, weights)
                else:
                    weights = torch.baddbmm(strip.mask, q_part, k_part.mT, alpha=scale * LOG2_E)
                    weights.sub_(_matrices(lse, strip)).exp2_()
                    dscores.sub_(_matrices(delta, strip)).mul_(weights)
                _matrices(dq, strip).baddbmm_(dscores, k_part, beta=0, alpha=scale)
                if strip is bucket.strips[0]:
                    _columns(dk, bucket, strip).baddbmm_(dscores.mT, q_part, beta=0, alpha=scale)
                    torch.bmm(weights.mT, dout_part, out=_columns(dv, bucket, strip))
                else:  # A product written straight into a slice is not batched.
                    _columns(dk, bucket, strip).add_(torch.bmm(dscores.mT, q_part), alpha=scale)
                    _columns(dv, bucket, strip).add_(torch.bmm(weights.mT, dout_part))
        dk, dv = (sum_heads(_unpad(x, keys, heads), key_heads) for x in (dk, dv))
        return _unpad(dq, queries, heads).to(dtype), dk.to(dtype), dv.to(dtype)

    def _layout(self, q: Tensor) -> tuple[list[PaddedBucket], Padding, Padding]:
        key = q.shape[1], accumulation_dtype(q.dtype)
        if key not in self._layouts:
            self._layouts[key] = lay_out(self.blocks, self._buckets, *key)
        return self._layouts[key]


def _strips(bucket: PaddedBucket, k: Tensor, v: Tensor) -> Iterator[tuple[Strip, Tensor, Tensor]]:
    """Each strip with the keys and values that it sees."""
    for strip in bucket.strips:
        yield strip, _columns(k, bucket, strip), _columns(v, bucket, strip)


def _matrices(x: Tensor, strip: Strip) -> Tensor:
    size = x.shape[1]
    count = (strip.rows.stop - strip.rows.start) // strip.height
    return x.as_strided((count, strip.height, size), (strip.height * size, size, 1), strip.rows.start * size)


def _columns(x: Tensor, bucket: PaddedBucket, strip: Strip) -> Tensor:
    size = x.shape[1]
    return x.as_strided(
        (bucket.matrices, strip.width, size), (bucket.strips[0].width * size, size, 1), bucket.rows.start * size
    )


def _scores_in(scratch: Tensor, bucket: PaddedBucket, strip: Strip) -> Tensor:
    return scratch.as_strided(
        (bucket.matrices, strip.height, strip.width), (strip.height * strip.width, strip.width, 1)
    )


def _pad(x: Tensor, padding: Padding) -> Tensor:
    return x.contiguous().flatten(0, 1).index_select(0, padding.source).to(accumulation_dtype(x.dtype))


def _unpad(x: Tensor, padding: Padding, heads: int) -> Tensor:
    return x.index_select(0, padding.real).view(-1, heads, x.shape[1])
