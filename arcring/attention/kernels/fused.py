"""torch's fused kernels. Most are private and change between releases, so no other file calls a private operator."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from arcring.attention.kernels.segments import Gradients, Kernel, Segments, accumulation_dtype, repeat_heads, sum_heads

aten = torch.ops.aten

ALIGNMENT = 8  # CUDA kernels load this many elements at a time.
LSE_ALIGNMENT = 32  # The efficient kernel pads each block's lse to a multiple of this, with +inf.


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
        *_offsets(segments),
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
        *_offsets(segments),
        0.0,  # dropout
        segments.causal,
        *_flash_random_state(q.device),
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
        *_offsets(segments),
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
            inputs = *map(queries.take, (dout, q)), *map(keys.take, (k, v)), *map(queries.take, (out, lse))
            grads = _efficient_backward(*inputs, group, scale)
            queries.put(dq, grads[0])
            keys.put(dk, grads[1])
            keys.put(dv, grads[2])
        return dq, dk, dv
    length = segments.max_queries + -segments.max_queries % LSE_ALIGNMENT
    padded_lse = lse.new_full((len(segments.query_edges) - 1, heads, length), torch.inf)
    padded_lse.transpose(1, 2)[segments.places] = lse
    seed = torch.zeros((), dtype=torch.int64, device="cpu")  # Read only with dropout.
    dq, dk, dv, _ = aten._efficient_attention_backward(
        *(_aligned(x)[None] for x in (dout, q, repeat_heads(k, heads), repeat_heads(v, heads))),
        None,  # bias
        _aligned(out).contiguous()[None],
        *_offsets(segments),
        padded_lse,
        dropout_p=0.0,
        philox_seed=seed,
        philox_offset=seed,
        custom_mask_type=int(segments.causal),
        bias_requires_grad=False,
        scale=scale,
    )
    return dq[0, ..., :size], sum_heads(dk[0, ..., :size], k.shape[1]), sum_heads(dv[0, ..., :size], k.shape[1])


def _offsets(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    return segments.query_offsets, segments.key_offsets, segments.max_queries, segments.max_keys


def _aligned(x: Tensor) -> Tensor:
    """Zeros appended to every head change no score, and the output's extra columns are dropped."""
    if x.shape[2] % ALIGNMENT:
        return pad(x, (0, -x.shape[2] % ALIGNMENT)).contiguous()
    tokens, heads, last = x.stride()
    if last != 1 or not tokens or not heads or (tokens | heads | int(x.storage_offset())) % ALIGNMENT:
        return x.clone(memory_format=torch.contiguous_format)
    return x


@cache
def _flash_random_state(device: torch.device) -> tuple[Tensor, Tensor]:
    """Read only with dropout."""
    return torch.zeros(2, dtype=torch.uint64, device=device), torch.empty(0, device=device)


CPU_FLASH = Kernel("CPU flash", _cpu_forward, _cpu_backward)
CUDA_FLASH = Kernel("CUDA flash", _flash_forward, _flash_backward)
CUDA_EFFICIENT = Kernel("CUDA memory-efficient", _efficient_forward, _efficient_backward)
