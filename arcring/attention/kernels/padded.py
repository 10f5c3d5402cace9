"""Many small blocks at once on the CPU, where batched matrix products beat the fused kernel and its cost per call."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from arcring.attention.blocks import MaskBlock
from arcring.attention.kernels.buckets import PaddedBucket, Padding, Strip, find_buckets, lay_out
from arcring.attention.kernels.fused import softmax_backward_
from arcring.attention.kernels.rows import Rows
from arcring.attention.kernels.segments import Gradients, accumulation_dtype, repeat_heads, sum_heads

LOG2_E = math.log2(math.e)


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
