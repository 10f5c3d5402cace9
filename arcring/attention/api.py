"""The public `ring_attention`, and the checks of its arguments."""

from math import inf
from numbers import Integral, Real

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.attention.blocks import Window
from arcring.attention.exchange import name_of
from arcring.attention.layout import Layout
from arcring.attention.operators import agreed_plan, attention_operator
from arcring.attention.ring import planned_attention

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Layout,
    keys: Layout,
    causal: bool = False,
    group: dist.ProcessGroup | None = None,
    *,
    scale: float | None = None,
    window: Window | None = None,
) -> Tensor:
    """Exact, differentiable softmax(scale q k^T) v, for sequences that are shared by a ring of ranks.

    `q` is (tokens, heads, head_dim) and holds the rows `queries.shard(stream, rank)` of the packed stream; `k` and `v`
    hold those of `keys`. They may have fewer heads, each shared by consecutive query heads. `scale` is by default
    1 / sqrt(head_dim).

    Sequence i of the queries attends to sequence i of the keys, and the two are aligned at their ends: query i of n
    stands at key position i + m - n of m. `causal` hides the keys after that position, and `window=(left, right)` those
    more than `left` before it or `right` after it. A side of None has no limit. A query that sees no key gets zeros.

    Every rank of `group` (by default, the world) must make the same calls, forward and backward, with the same
    layouts, even if it holds no tokens. If their arguments differ, all raise ValueError.
    A ring of one needs no group.
    """
    _check_tensors(q, k, v)
    for name, layout in ("queries", queries), ("keys", keys):
        if not isinstance(layout, Layout):
            raise ValueError(f"{name} must be a Layout, not {type(layout).__name__}.")
    scale, (left, right) = _check_scale(scale), _check_window(window)
    window = left, 0 if causal else right
    if scale is not None and scale <= 0:  # The kernels scale their masks too.
        q, scale = q * scale, 1.0
    if torch.compiler.is_compiling():
        return attention_operator(q, k, v, queries._code, keys._code, *window, scale, name_of(group))[0]
    with agreed_plan(q, k, v, queries, keys, window, scale, group) as plan:
        return planned_attention(q, k, v, plan, group, scale)


def _check_window(window: Window | None) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {window!r}. A causal one of n keys is (n - 1, 0).")
    for side in window:
        if side is not None and (not isinstance(side, Integral) or isinstance(side, bool) or side < 0):
            raise ValueError(f"Each side of window must be an integer from 0, or None for no limit, not {side!r}.")
    left, right = (None if side is None else int(side) for side in window)
    return left, right


def _check_scale(scale: float | None) -> float | None:
    if scale is not None and (not isinstance(scale, Real) or isinstance(scale, bool) or not -inf < scale < inf):
        raise ValueError(f"scale must be a finite number, or None for 1 / sqrt(head_dim), not {scale!r}.")
    return None if scale is None else float(scale)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in ("q", q), ("k", k), ("v", v):
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(x).__name__}.")
        if x.dim() != 3 or 0 in x.shape[1:]:
            raise ValueError(f"{name} must have the shape (tokens, heads, head_dim), not {tuple(x.shape)}.")
    if k.shape[1:] != v.shape[1:] or q.shape[2] != k.shape[2]:
        raise ValueError(
            "k and v must have the same heads, and the head_dim of q, but the shapes of q, k and v are "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"The heads of q ({q.shape[1]}) must be a multiple of the heads of k and v ({k.shape[1]}).")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise ValueError(f"q, k and v must have one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not on {q.device}, {k.device} and {v.device}.")
