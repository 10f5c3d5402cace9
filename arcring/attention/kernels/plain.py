"""Attention in plain torch, a chunk of queries at a time. It runs on every device and in every dtype."""

from collections.abc import Iterator

import torch
from torch import Tensor

from arcring.attention.kernels.segments import Gradients, Kernel, Segments, accumulation_dtype, repeat_heads, sum_heads

CHUNK_SCORES = 1 << 22  # About this many scores are held at once.


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=accumulation_dtype(q.dtype))
    k, v = (repeat_heads(x, q.shape[1]) for x in (k, v))
    q, k, v = (x.to(lse.dtype).transpose(0, 1) for x in (q, k, v))  # (heads, tokens, head_dim)
    for rows, columns, scores in _score_chunks(q, k, segments, scale):
        lse[rows] = scores.logsumexp(2).T
        out[rows] = (scores.softmax(2) @ v[:, columns]).transpose(0, 1)
    return out, lse


def _plain_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, scale: float
) -> Gradients:
    dtype, key_heads = q.dtype, k.shape[1]
    k, v = (repeat_heads(x, q.shape[1]) for x in (k, v))
    dout, q, k, v, out = (x.to(lse.dtype).transpose(0, 1) for x in (dout, q, k, v, out))
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    delta = (dout * out).sum(2, keepdim=True)
    for rows, columns, scores in _score_chunks(q, k, segments, scale):
        probabilities = scores.sub_(lse[rows].T[..., None]).exp_()
        dscores = (dout[:, rows] @ v[:, columns].mT).sub_(delta[:, rows]).mul_(probabilities).mul_(scale)
        dq[:, rows] = dscores @ k[:, columns]
        dk[:, columns] += dscores.mT @ q[:, rows]
        dv[:, columns] += probabilities.mT @ dout[:, rows]
    dk, dv = (sum_heads(x.transpose(0, 1), key_heads) for x in (dk, dv))
    return dq.transpose(0, 1).to(dtype), dk.to(dtype), dv.to(dtype)


def _score_chunks(q: Tensor, k: Tensor, segments: Segments, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    heads = len(q)
    for queries, keys in segments:
        height = max(1, CHUNK_SCORES // (heads * (keys.stop - keys.start)))
        for top in range(queries.start, queries.stop, height):
            rows, columns = slice(top, min(top + height, queries.stop)), keys
            if segments.causal:
                columns = slice(keys.start, min(keys.stop, keys.start + rows.stop - queries.start))
            scores = (q[:, rows] * scale) @ k[:, columns].mT
            if segments.causal:
                future = torch.ones_like(scores[0], dtype=torch.bool).triu_(top - queries.start + 1)
                scores.masked_fill_(future, -torch.inf)
            yield rows, columns, scores


PLAIN = Kernel("plain torch", _plain_forward, _plain_backward)
