"""The choice of a kernel, and the one in plain torch that is always there."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from arcring.attention.fused import CPU_FLASH, CUDA_EFFICIENT, CUDA_FLASH
from arcring.attention.segments import Gradients, Kernel, Segments, wide

CHUNK_SCORES = 1 << 22  # The plain kernel holds about this many scores at once.
FLASH_HEAD_DIM = 192  # Above this, flash has no backward on some GPUs.


@cache
def candidates(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[Kernel]:
    """The kernels for such tensors, best first. The start-up check removes those that fail from this very list."""
    if device.type == "cpu":
        return [CPU_FLASH, PLAIN]
    if device.type != "cuda" or dtype == torch.float64:
        return [PLAIN]
    has_flash = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8
    if has_flash and dtype != torch.float32 and head_dim <= FLASH_HEAD_DIM:
        return [CUDA_FLASH, CUDA_EFFICIENT, PLAIN]
    return [CUDA_EFFICIENT, PLAIN]


def kernel_for(q: Tensor) -> Kernel:
    return candidates(q.device, q.dtype, q.shape[2])[0]


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=wide(q.dtype))
    q, k, v = (x.to(lse.dtype).transpose(0, 1) for x in (q, k, v))  # (heads, tokens, head_dim)
    for rows, columns, scores in _score_chunks(q, k, segments):
        lse[rows] = scores.logsumexp(2).T
        out[rows] = (scores.softmax(2) @ v[:, columns]).transpose(0, 1)
    return out, lse


def _plain_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments
) -> Gradients:
    dtype = q.dtype
    dout, q, k, v, out = (x.to(lse.dtype).transpose(0, 1) for x in (dout, q, k, v, out))
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    delta = (dout * out).sum(2, keepdim=True)
    for rows, columns, scores in _score_chunks(q, k, segments):
        probabilities = scores.sub_(lse[rows].T[..., None]).exp_()
        dscores = (dout[:, rows] @ v[:, columns].mT).sub_(delta[:, rows]).mul_(probabilities).mul_(q.shape[2] ** -0.5)
        dq[:, rows] = dscores @ k[:, columns]
        dk[:, columns] += dscores.mT @ q[:, rows]
        dv[:, columns] += probabilities.mT @ dout[:, rows]
    return dq.transpose(0, 1).to(dtype), dk.transpose(0, 1).to(dtype), dv.transpose(0, 1).to(dtype)


def _score_chunks(q: Tensor, k: Tensor, segments: Segments) -> Iterator[tuple[slice, slice, Tensor]]:
    heads, _, head_dim = q.shape
    for queries, keys in segments:
        height = max(1, CHUNK_SCORES // (heads * (keys.stop - keys.start)))
        for top in range(queries.start, queries.stop, height):
            rows, columns = slice(top, min(top + height, queries.stop)), keys
            if segments.causal:
                columns = slice(keys.start, min(keys.stop, keys.start + rows.stop - queries.start))
            scores = (q[:, rows] * head_dim**-0.5) @ k[:, columns].mT
            if segments.causal:
                future = torch.ones_like(scores[0], dtype=torch.bool).triu_(top - queries.start + 1)
                scores.masked_fill_(future, -torch.inf)
            yield rows, columns, scores


PLAIN = Kernel("plain torch", _plain_forward, _plain_backward)
