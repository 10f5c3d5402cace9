"""The public `ring_attention`. It checks its arguments, and caches plans, kernel checks and groups' warm-ups."""

from functools import lru_cache
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.attention.check import check_kernels
from arcring.attention.layout import Layout
from arcring.attention.plan import check_layouts, plan_attention
from arcring.attention.ring import planned_attention, warm_up

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

_cached_plan = lru_cache(maxsize=16)(plan_attention)
_warm_groups: dict[str, WeakSet[dist.ProcessGroup]] = {}  # By device type.


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Layout,
    keys: Layout,
    causal: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Exact, differentiable softmax(q k^T / sqrt(head_dim)) v, for sequences that are shared by a ring of ranks.

    `q` is (tokens, heads, head_dim) and holds the rows `queries.indices(rank)` of the packed stream; `k` and `v` hold
    `keys.indices(rank)`. Sequence i of the queries attends to sequence i of the keys, and a query with no key gets
    zeros. Every rank of `group` (by default, the world) must make the same calls, forward and backward, with the same
    layouts, even if it holds no tokens. A ring of one needs no group.
    """
    if torch.compiler.is_compiling():  # Tracing would compile anew for every layout.
        return torch.compiler.disable(ring_attention)(q, k, v, queries, keys, causal, group)
    _check_tensors(q, k, v)
    check_layouts(queries, keys, causal)
    rank = 0
    if queries.ring_size > 1:
        group = _ring_group(group, queries.ring_size, q.device)
        rank = dist.get_rank(group)
    elif group is not None and dist.get_world_size(group) != 1:
        raise _wrong_size(1, dist.get_world_size(group))
    check_kernels(q.device, q.dtype, q.shape[2])
    return planned_attention(q, k, v, _cached_plan(queries, keys, causal=bool(causal), rank=rank), group)


def _ring_group(group: dist.ProcessGroup | None, ring_size: int, device: torch.device) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ValueError(
            f"A ring of {ring_size} needs a process group. Call torch.distributed.init_process_group first, "
            "or use layouts with ring_size=1."
        )
    if dist.get_rank(group) < 0:
        raise ValueError("This rank is not in the group. Pass the group that holds this rank's ring.")
    if dist.get_world_size(group) != ring_size:
        raise _wrong_size(ring_size, dist.get_world_size(group))
    group = group or dist.group.WORLD
    assert group is not None
    warm = _warm_groups.setdefault(device.type, WeakSet())
    if group not in warm:
        warm_up(group, device)
        warm.add(group)
    return group


def _wrong_size(ring_size: int, group_size: int) -> ValueError:
    return ValueError(
        f"The layouts are for a ring of {ring_size}, but the group has {group_size} ranks. "
        "Pass a group of that size, or change ring_size."
    )


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in ("q", q), ("k", k), ("v", v):
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(x).__name__}.")
        if x.dim() != 3 or 0 in x.shape[1:]:
            raise ValueError(f"{name} must have the shape (tokens, heads, head_dim), not {tuple(x.shape)}.")
    if k.shape != v.shape or q.shape[1:] != k.shape[1:]:
        raise ValueError(
            "q, k and v must have the same heads and head_dim, and k and v the same tokens, but their shapes are "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise ValueError(f"q, k and v must have one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not on {q.device}, {k.device} and {v.device}.")
