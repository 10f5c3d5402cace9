"""The attention kernels: torch's fused ones, and plain torch for every other device and dtype.

The fused operators are private and change between releases, so no other file of the ring calls one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from arcring.attention.blocks import MaskBlock
from arcring.attention.rows import Rows, expand, upload

Gradients = tuple[Tensor, Tensor, Tensor]  # dq, dk, dv

SPARE_ROWS = 16384  # This much padding costs the efficient kernel less than another call.

aten = torch.ops.aten

ALIGNMENT = 8  # CUDA kernels load this many elements at a time.
LSE_ALIGNMENT = 32  # The efficient kernel pads each block's lse to a multiple of this, with +inf.

CHUNK_SCORES = 1 << 22  # About this many scores are held at once by the plain kernel.


class Segments:
    """The sizes of some blocks of one kind. Causal ones are square on CUDA, whose kernels differ on other shapes."""

    def __init__(self, blocks: Sequence[MaskBlock], device: torch.device) -> None:
        self.blocks, self.device, self.causal = blocks, device, blocks[0].causal
        self.heights, widths = [block.height for block in blocks], [block.width for block in blocks]
        edges = [list(accumulate(sizes, initial=0)) for sizes in (self.heights, widths)]
        self.queries, self.keys = (list(pairwise(each)) for each in edges)  # Each block's rows.
        self.offsets = *(upload(np.array(each, np.int32), device) for each in edges), max(self.heights), max(widths)
        """What the CUDA kernels take: the edges of the queries and of the keys, and the most of each in a block."""

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each query's block, and its position in that block."""
        blocks = np.repeat(np.arange(len(self.heights)), self.heights)
        positions = expand([(0, height) for height in self.heights])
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
        return [
            (
                Rows([self.queries[number] for number in group], self.device),
                Rows([self.keys[number] for number in group], self.device),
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


@cache
def candidates(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[Kernel]:
    """The kernels for such tensors, best first. `check_kernels` removes those that fail from the cached list."""
    if device.type == "cpu":
        return [CPU_FLASH, PLAIN]
    if device.type != "cuda" or dtype == torch.float64:
        return [PLAIN]
    capability = torch.cuda.get_device_capability(device)
    has_flash = torch.backends.cuda.is_flash_attention_available() and capability >= (8, 0)
    # These GPUs have too little shared memory for flash's backward on heads of 193 to 224.
    small = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    if has_flash and dtype != torch.float32 and head_dim <= 256 and not (small and 192 < head_dim <= 224):
        return [CUDA_FLASH, CUDA_EFFICIENT, PLAIN]
    return [CUDA_EFFICIENT, PLAIN]


def kernel_for(q: Tensor) -> Kernel:
    return candidates(q.device, q.dtype, q.shape[2])[0]


def softmax_backward_(grad: Tensor, weights: Tensor) -> None:
    """Turn the gradient of a softmax's output into that of its input, in place."""
    torch._softmax_backward_data(grad, weights, -1, weights.dtype, grad_input=grad)


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, Tensor]:
    """One block, which must not be empty: that kills the process."""
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        *map(_heads_first, (q, k, v)), 0.0, segments.causal, scale=scale
    )
    return out[0].transpose(0, 1), lse[0].T


def _cpu_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, scale: float
) -> Gradients:
    dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *map(_heads_first, (dout, q, k, v, out)), lse.T[None], 0.0, segments.causal, scale=scale
    )
    return dq[0].transpose(0, 1), dk[0].transpose(0, 1), dv[0].transpose(0, 1)


def _heads_first(x: Tensor) -> Tensor:
    # The CPU kernel gives wrong numbers, and no error, unless the last stride is 1 and rows do not overlap.
    if x.stride(2) != 1 or x.stride(0) < x.shape[2]:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.transpose(0, 1)[None]


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, Tensor]:
    """From torch 2.14 on the public `varlen_attn` may choose cuDNN, which builds a slow plan for every new shape."""
    size = q.shape[2]
    out, lse, *_ = aten._flash_attention_forward(
        *map(_aligned, (q, k, v)),
        *segments.offsets,
        dropout_p=0.0,
        is_causal=segments.causal,
        return_debug_mask=False,
        scale=scale,
    )
    return out[..., :size], lse.T


def _flash_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, scale: float
) -> Gradients:
    size = q.shape[2]
    dq, dk, dv = aten._flash_attention_backward(
        *map(_aligned, (dout, q, k, v, out)),
        lse.T.contiguous(),
        *segments.offsets,
        0.0,  # dropout
        segments.causal,
        q.new_empty(2, dtype=torch.uint64),  # The random state, which is read only with dropout.
        q.new_empty(0),
        scale=scale,
    )
    return dq[..., :size], dk[..., :size], dv[..., :size]


def _efficient_forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, Tensor]:
    _, heads, size = q.shape
    if groups := segments.by_length:
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=accumulation_dtype(q.dtype))
        for queries, keys, group in groups:
            results = _efficient_forward(queries.take(q), keys.take(k), keys.take(v), group, scale)
            queries.put(out, results[0])
            queries.put(lse, results[1])
        return out, lse
    out, lse, *_ = aten._efficient_attention_forward(
        *(_aligned(x)[None] for x in (q, repeat_heads(k, heads), repeat_heads(v, heads))),
        None,  # bias
        *segments.offsets,
        dropout_p=0.0,
        custom_mask_type=int(segments.causal),
        compute_log_sumexp=True,
        scale=scale,
    )
    return out[0, ..., :size], lse.transpose(1, 2)[segments.places]


def _efficient_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, scale: float
) -> Gradients:
    _, heads, size = q.shape
    if groups := segments.by_length:
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        for queries, keys, group in groups:
            dout_part, q_part, out_part, lse_part = map(queries.take, (dout, q, out, lse))
            grads = _efficient_backward(dout_part, q_part, keys.take(k), keys.take(v), out_part, lse_part, group, scale)
            queries.put(dq, grads[0])
            keys.put(dk, grads[1])
            keys.put(dv, grads[2])
        return dq, dk, dv
    highest = max(segments.heights)
    padded_lse = lse.new_full((len(segments.heights), heads, highest + -highest % LSE_ALIGNMENT), torch.inf)
    padded_lse.transpose(1, 2)[segments.places] = lse
    seed = torch.zeros((), dtype=torch.int64, device="cpu")  # Read only with dropout.
    dq, dk, dv, _ = aten._efficient_attention_backward(
        *(_aligned(x)[None] for x in (dout, q, repeat_heads(k, heads), repeat_heads(v, heads))),
        None,  # bias
        _aligned(out).contiguous()[None],
        *segments.offsets,
        padded_lse,
        dropout_p=0.0,
        philox_seed=seed,
        philox_offset=seed,
        custom_mask_type=int(segments.causal),
        bias_requires_grad=False,
        scale=scale,
    )
    return dq[0, ..., :size], sum_heads(dk[0, ..., :size], k.shape[1]), sum_heads(dv[0, ..., :size], k.shape[1])


def _aligned(x: Tensor) -> Tensor:
    """Zeros appended to every head change no score, and the output's extra columns are dropped."""
    if x.shape[2] % ALIGNMENT:
        return pad(x, (0, -x.shape[2] % ALIGNMENT)).contiguous()
    tokens, heads, last = x.stride()
    if last != 1 or not tokens or not heads or (tokens | heads | int(x.storage_offset())) % ALIGNMENT:
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> tuple[Tensor, Tensor]:
    """A chunk of queries at a time."""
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
    for (first, last), (left, right) in zip(segments.queries, segments.keys, strict=True):
        height = max(1, CHUNK_SCORES // (heads * (right - left)))
        for top in range(first, last, height):
            rows = slice(top, min(top + height, last))
            columns = slice(left, min(right, left + rows.stop - first) if segments.causal else right)
            scores = (q[:, rows] * scale) @ k[:, columns].mT
            if segments.causal:
                future = torch.ones_like(scores[0], dtype=torch.bool).triu_(top - first + 1)
                scores.masked_fill_(future, -torch.inf)
            yield rows, columns, scores


CPU_FLASH = Kernel("CPU flash", _cpu_forward, _cpu_backward)
CUDA_FLASH = Kernel("CUDA flash", _flash_forward, _flash_backward)
CUDA_EFFICIENT = Kernel("CUDA memory-efficient", _efficient_forward, _efficient_backward)
PLAIN = Kernel("plain torch", _plain_forward, _plain_backward)
