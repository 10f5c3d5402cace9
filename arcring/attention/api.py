"""The public `ring_attention`: its checks, its cache of plans, and its custom operator for torch.compile.

The operator takes each layout as a tensor, so that a compiled graph does not depend on the lengths.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from math import inf
from numbers import Integral, Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.attention.blocks import Window
from arcring.attention.check import check_kernels
from arcring.attention.exchange import Agreement, find_group, name_of, named_group, place_in, post_batch
from arcring.attention.kernels import Gradients, accumulation_dtype
from arcring.attention.layout import Layout, decode_layout
from arcring.attention.plan import Plan, check_layouts, plan_attention
from arcring.attention.ring import check_rows, no_autocast, planned_attention, ring_backward, ring_forward

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

_cached_plan = lru_cache(maxsize=16)(partial(plan_attention, causal=False))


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
    with _agreed_plan(q, k, v, queries, keys, window, scale, group) as plan:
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


@contextmanager
def _agreed_plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Layout,
    keys: Layout,
    window: Window,
    scale: float | None,
    group: dist.ProcessGroup | None,
    compiled: bool = False,
) -> Iterator[Plan]:
    """This rank's plan. If the ranks' calls differ, each raises ValueError and none sends a key."""
    if not dist.is_initialized():  # Otherwise the missing group would be blamed.
        check_layouts(queries, keys)
    agreement = Agreement(
        group,
        max(queries.ring_size, keys.ring_size),
        layouts=(queries._digest, keys._digest),
        options=(window, scale),
        tensors=(q.shape[1:], k.shape[1:], q.dtype),
        compiled=compiled,
    )
    with agreement.checking(q.device):
        plan_for = partial(_cached_plan, queries, keys, rank=place_in(agreement.group), window=window)
        plan = plan_for(may_keep=not compiled)
        check_rows(q, k, v, plan)
    check_kernels(q.device, q.dtype, q.shape[2])
    plan = plan.to(q.device)
    if any(stage.exchanges for stage in plan.device_stages):  # Otherwise this rank need not wait to begin.
        agreement.wait()
        if agreement.any_compiled:
            plan = plan_for(may_keep=False).to(q.device)
    yield plan
    agreement.wait()


@torch.library.custom_op("arcring::ring_attention", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def attention_operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    left: int | None,
    right: int | None,
    scale: float | None,
    group_name: str | None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. An operator has a fixed number of results, so it keeps no keys or weights."""
    group, layouts = named_group(group_name), (decode_layout(queries), decode_layout(keys))
    with _agreed_plan(q, k, v, *layouts, (left, right), scale, group, compiled=True) as plan, no_autocast(q):
        out, (lse,) = ring_forward(q, k, v, plan, partial(post_batch, group), scale, keep=False)
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("arcring::ring_attention_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _backward_operator(
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    left: int | None,
    right: int | None,
    scale: float | None,
    group_name: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    group, layouts = named_group(group_name), (decode_layout(queries), decode_layout(keys))
    rank = place_in(find_group(group, layouts[0].ring_size))
    plan = _cached_plan(*layouts, rank=rank, window=(left, right), may_keep=False).to(q.device)
    with no_autocast(q):
        dq, dk, dv = ring_backward(dout, q, k, v, out, [lse], plan, partial(post_batch, group), scale)
    # An operator's results must not share storage, and dk and dv may be the halves of one received buffer.
    dk, dv = (each.clone(memory_format=torch.contiguous_format) for each in (dk, dv))
    return dq.contiguous(), dk, dv


@attention_operator.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=accumulation_dtype(q.dtype))


@_backward_operator.register_fake
def _(dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Gradients:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, dout: Tensor, _dlse: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_operator(dout, *ctx.saved_tensors, *ctx.options), *[None] * 6


attention_operator.register_autograd(_backward, setup_context=_save)
# On a rank without tokens the results are unused, and the compiler would drop the exchange.
torch.fx.has_side_effect(torch.ops.arcring.ring_attention.default)
torch.fx.has_side_effect(torch.ops.arcring.ring_attention_backward.default)
