"""Other ways to compute attention: torch's own ring, with its CPU kernel or with an explicit softmax, and one rank.

torch's ring is private. It is imported on use, so that a release which moves it breaks only these baselines.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from arcring.data.batches import Attend
from arcring.runtime.world import Topology

# The score of a masked key. The ring's merge gives NaN for -inf, and loses its precision on anything much larger.
MASKED = -60.0


class BlockKernel(NamedTuple):
    """On (episodes, heads, places, head_dim) tensors, with the argument names of torch's ring."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]


def _explicit_scores(query: Tensor, key: Tensor, attn_mask: Tensor) -> Tensor:
    return ((query * query.shape[3] ** -0.5) @ key.mT).float().masked_fill_(attn_mask, MASKED)


def _explicit_forward(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    scores = _explicit_scores(query, key, attn_mask)
    top = scores.amax(3, keepdim=True)
    weights = scores.sub_(top).exp_()
    total = weights.sum(3, keepdim=True)
    return (weights.to(value.dtype) @ value).div_(total), (top + total.log())[..., 0]


def _explicit_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, **rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    weights = _explicit_scores(query, key, rest["attn_mask"]).sub_(logsumexp[..., None]).exp_().to(value.dtype)
    dscores = (grad_out @ value.mT).sub_((grad_out * out).sum(3, keepdim=True)).mul_(weights)
    scale = query.shape[3] ** -0.5
    return dscores @ key * scale, dscores.mT @ query * scale, weights.mT @ grad_out


EXPLICIT = BlockKernel(_explicit_forward, _explicit_backward)
"""Its mask is true where a key is hidden. It recomputes the scores in backward, as a ring must to save memory."""
CPU_FUSED = BlockKernel(
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
"""Its mask is added to the scores."""


class TorchRing(torch.autograd.Function):
    """`masks` has a chunk for each hop. Without it attention is causal, and the places are shared out in zigzag."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernel: BlockKernel, masks: list[Tensor] | None, group: Any
    ) -> Tensor:
        ctx.kernel, ctx.masks, ctx.group = kernel, masks, group
        out, lse, *_ = _torch_ring(masks is None)._templated_ring_attention(
            group, 2, _by_hop(kernel.forward, masks), q, k, v, is_causal=masks is None
        )
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        causal, operation = ctx.masks is None, _by_hop(ctx.kernel.backward, ctx.masks)
        grads = _torch_ring(causal)._templated_ring_attention_backward(
            ctx.group, 2, operation, dout, "grad_out", *ctx.saved_tensors, is_causal=causal
        )
        return *grads[:3], None, None, None


def _torch_ring(load_balance: bool) -> Any:
    from torch.distributed.tensor.experimental._context_parallel import _attention

    _attention._cp_options.enable_load_balance = load_balance
    return _attention


def _by_hop(operation: Callable[..., Any], masks: list[Tensor] | None) -> Callable[..., Any]:
    chunks = iter(masks or ())
    return lambda *args, **kwargs: operation(*args, **kwargs, dropout_p=0.0, attn_mask=next(chunks, None))


def hop_sources(topology: Topology) -> Iterator[int]:
    """Whose keys this rank holds at each hop of torch's ring."""
    return ((topology.ring_rank - hop) % topology.ring_size for hop in range(topology.ring_size))


def own_places(places: int, topology: Topology, zigzag: bool = False) -> Tensor:
    """This rank's places of every padded row."""
    if not zigzag:
        return torch.arange(places).chunk(topology.ring_size)[topology.ring_rank]
    parts = torch.arange(places).chunk(2 * topology.ring_size)
    return torch.cat([parts[topology.ring_rank], parts[-1 - topology.ring_rank]])


def whole_world(layout: str) -> Topology:
    """One ring of all ranks, on the default group."""
    return Topology(1, dist.get_world_size(), dist.get_rank(), layout, dist.group.WORLD)


def sdpa_by_sequence(queries: Sequence[int], keys: Sequence[int], causal: bool) -> Attend:
    """One SDPA call for each packed sequence."""

    def one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not len(k):
            return 0 * (q + k.sum() + v.sum())
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)[0].transpose(0, 1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if len(queries) == 1:
            return one(q, k, v)
        return torch.cat(list(map(one, q.split(list(queries)), k.split(list(keys)), v.split(list(keys)))))

    return attend


def sdpa_in_window(tokens: int, left: int, device: torch.device) -> Attend:
    """One causal sequence under a dense mask."""
    mask = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril_().triu_(-left)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)

    return attend


def torch_varlen(queries: Sequence[int], keys: Sequence[int], causal: bool, device: torch.device) -> Attend:
    """torch's variable-length flash attention: CUDA and 16 bits only. The public `varlen_attn` may be cuDNN."""
    offsets = [
        torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32, device=device)
        for lengths in (queries, keys)
    ]
    longest = max(queries), max(keys)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(
            q, k, v, *offsets, *longest, dropout_p=0.0, is_causal=causal, return_debug_mask=False
        )[0]

    return attend
