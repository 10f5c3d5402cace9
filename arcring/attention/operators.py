"""What `ring_attention` does with its checked tensors: as it is, and as a custom operator for torch.compile.

The operator takes each layout as a tensor, so that a compiled graph does not depend on the lengths.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.attention.blocks import Window
from arcring.attention.check import check_kernels
from arcring.attention.exchange import Agreement, find_group, named_group, place_in, post_batch
from arcring.attention.kernels.segments import Gradients, accumulation_dtype
from arcring.attention.layout import Layout, decode_layout
from arcring.attention.plan import Plan, check_layouts, plan_attention
from arcring.attention.ring import check_rows, no_autocast, ring_backward, ring_forward

_cached_plan = lru_cache(maxsize=16)(partial(plan_attention, causal=False))


@contextmanager
def agreed_plan(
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
    if not dist.is_initialized():  # There is nobody to tell.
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
        check_layouts(queries, keys)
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
    with agreed_plan(q, k, v, *layouts, (left, right), scale, group, compiled=True) as plan, no_autocast(q):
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
