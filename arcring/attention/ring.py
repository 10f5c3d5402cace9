"""Run a plan. The next stage's keys and values are sent while this one computes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from arcring.attention.exchange import Post, post_batch
from arcring.attention.kernels import Gradients, accumulation_dtype
from arcring.attention.plan import DeviceStage, Plan
from arcring.attention.rows import Rows

WaitForGradients = Callable[[], list[tuple[Rows, Tensor]]]  # Gives rows of this rank's keys, with their gradients.


def planned_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    group: dist.ProcessGroup | None,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Differentiable attention on this rank's (tokens, heads, head_dim) tensors. `warm_up` a new group first.

    A plan with a `bias_reach` of R takes a `bias` of (heads, 2R + 1). The scaled score of the query at position i and
    the key at position j gets `bias[head, clamp(j - i, -R, R) + R]`. Its gradient is that of this rank's queries.
    """
    if torch.compiler.is_dynamo_compiling():  # Tracing would compile anew for every plan.
        return torch.compiler.disable(planned_attention)(q, k, v, plan, group, scale, bias)
    check_rows(q, k, v, plan)
    _check_bias(q, k, plan, bias)
    bias = None if bias is None else bias.to(accumulation_dtype(q.dtype))
    return RingAttention.apply(q, k, v, plan.to(q.device), partial(post_batch, group), scale, bias)


def _check_bias(q: Tensor, k: Tensor, plan: Plan, bias: Tensor | None) -> None:
    expected = None if plan.bias is None else (q.shape[1], 2 * plan.bias.reach + 1)
    if (shape := None if bias is None else tuple(bias.shape)) != expected:
        raise ValueError(
            f"The plan takes a position bias of shape {expected}, not {shape}. "
            "Give a bias of (heads, 2 * bias_reach + 1) to a plan that has a bias_reach, and none to any other."
        )
    if bias is not None and k.shape[1] != q.shape[1]:
        raise ValueError(
            f"With a position bias, k and v need the {q.shape[1]} heads of q, not {k.shape[1]}. Repeat their heads."
        )


def check_rows(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> None:
    if len(q) != plan.query_count or not len(k) == len(v) == plan.key_count:
        raise ValueError(
            f"Rank {plan.rank} of the ring holds {plan.query_count} queries and {plan.key_count} keys, but q has "
            f"{len(q)} rows, k has {len(k)} and v has {len(v)}. Select each tensor's rows with its layout.shard."
        )


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        plan: Plan,
        post: Post,
        scale: float | None,
        bias: Tensor | None = None,
    ) -> Tensor:
        with no_autocast(q):
            out, kept = ring_forward(q, k, v, plan, post, scale, bias=bias)
        ctx.save_for_backward(q, k, v, out, *kept)
        ctx.plan, ctx.post, ctx.scale = plan, post, scale
        ctx.bias_shape = None if bias is None else bias.shape
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, *kept = ctx.saved_tensors
        dbias = None if ctx.bias_shape is None else q.new_zeros(ctx.bias_shape, dtype=accumulation_dtype(q.dtype))
        with no_autocast(q):
            grads = ring_backward(dout, q, k, v, out, kept, ctx.plan, ctx.post, ctx.scale, dbias)
        return *grads, None, None, None, dbias


def ring_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    post: Post,
    scale: float | None = None,
    *,
    keep: bool = True,
    bias: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The output, and what backward needs.

    That is the log-sum-exp of each query's scores, the received keys and values if the plan keeps them, and whatever
    the calls `keep`, which starts with the `bias` if there is one.
    """
    scale = scale or q.shape[2] ** -0.5
    kept = [] if bias is None else [bias]
    calls = [call for stage in plan.device_stages for call in stage.calls]
    if len(plan.device_stages) == len(calls) == 1 and calls[0].queries.covers(len(q)):
        out, lse = calls[0].forward(q, k, v, scale, kept if keep else None)
        return out, [q.new_empty(0) if lse is None else lse, *kept]
    out = q.new_zeros(q.shape, dtype=accumulation_dtype(q.dtype) if any(call.merges for call in calls) else q.dtype)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=accumulation_dtype(q.dtype))
    received: list[Tensor] = []
    for stage, keys, values in _circulate(k, v, plan.device_stages, post):
        if plan.keeps_keys and stage.exchanges:
            received += keys, values
        for call in stage.calls:
            new_out, new_lse = call.forward(q, keys, values, scale, kept if keep else None)
            if call.merges:
                assert new_lse is not None
                _merge(out, lse, call.queries, new_out, new_lse)
                continue
            call.queries.put(out, new_out)
            if new_lse is not None:
                call.queries.put(lse, new_lse)
    return out.to(q.dtype), [lse, *received, *kept]


def ring_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    saved: Sequence[Tensor],
    plan: Plan,
    post: Post,
    scale: float | None = None,
    dbias: Tensor | None = None,
) -> Gradients:
    """dq, dk and dv, given what `ring_forward` returned. The gradient of its bias is added to `dbias`."""
    scale = scale or q.shape[2] ** -0.5
    count = 2 * plan.keeps_keys * sum(stage.exchanges for stage in plan.device_stages)
    lse, received, kept = saved[0], saved[1 : 1 + count], saved[1 + count :]
    stages = (
        _recall(k, v, plan.backward_stages, received)
        if plan.keeps_keys
        else _circulate(k, v, plan.backward_stages, post)
    )
    dq, dk, dv = _GradientSum(q), _GradientSum(k), _GradientSum(v)
    wait_for_gradients: WaitForGradients = list
    for stage, keys, values in stages:
        dkeys, dvalues = (_GradientSum(keys), _GradientSum(values)) if stage.exchanges else (dk, dv)
        for call in stage.calls:
            grads: Sequence[Tensor] = call.backward(dout, q, keys, values, out, lse, scale, kept)
            dq.add(call.queries, grads[0])
            dkeys.add(call.keys, grads[1])
            dvalues.add(call.keys, grads[2])
            if dbias is not None:
                dbias += grads[3]
        for rows, returned in wait_for_gradients():
            dk.add(rows, returned[:, 0])
            dv.add(rows, returned[:, 1])
        wait_for_gradients = list
        if stage.exchanges:
            wait_for_gradients = _return_gradients(torch.stack((dkeys.total(), dvalues.total()), 1), stage, post)
    return dq.total(), dk.total(), dv.total()


def _merge(out: Tensor, lse: Tensor, rows: Rows, new_out: Tensor, new_lse: Tensor) -> None:
    """Every row of a block sees a key, so `new_lse` is finite even where `lse` is still -inf."""
    old_out, old_lse = rows.take(out), rows.take(lse)
    old_out.lerp_(new_out.to(out.dtype), (new_lse - old_lse).sigmoid_().unsqueeze(2))
    torch.logaddexp(old_lse, new_lse, out=old_lse)
    if rows.index is not None:  # The rows were copies, not views.
        rows.put(out, old_out)
        rows.put(lse, old_lse)


def _circulate(
    k: Tensor, v: Tensor, stages: Sequence[DeviceStage], post: Post
) -> Iterator[tuple[DeviceStage, Tensor, Tensor]]:
    """Each stage with its keys and values. The next stage's exchange is started before each is yielded."""
    own = torch.stack((k, v), 1) if any(stage.sends for stage in stages) else None  # (tokens, 2, heads, head_dim)

    def start(stage: DeviceStage) -> Callable[[], Sequence[Tensor]]:
        if not stage.exchanges:
            return lambda: (k, v)
        buffer = k.new_empty((stage.order.count, 2, *k.shape[1:]))
        sends = {} if own is None else {peer: rows.take(own) for peer, rows in stage.sends.items()}
        wait = post(sends, _by_sender(buffer, stage))

        def finish() -> Sequence[Tensor]:
            wait()
            return stage.order.take(buffer).unbind(1)

        return finish

    arriving = start(stages[0])
    for number, stage in enumerate(stages, 1):
        keys, values = arriving()
        if number < len(stages):
            arriving = start(stages[number])
        yield stage, keys, values


def _recall(
    k: Tensor, v: Tensor, stages: Sequence[DeviceStage], received: Sequence[Tensor]
) -> Iterator[tuple[DeviceStage, Tensor, Tensor]]:
    """As `_circulate` in backward, from the keys and values that forward kept."""
    pairs = list(zip(received[::2], received[1::2], strict=True))
    for stage in stages:
        yield stage, *(pairs.pop() if stage.exchanges else (k, v))


def _return_gradients(grads: Tensor, stage: DeviceStage, post: Post) -> WaitForGradients:
    """Start sending the gradients of received keys and values to their owners, and receiving this rank's own."""
    if stage.order.index is not None:
        grads = torch.empty_like(grads).index_copy_(0, stage.order.index, grads)
    returned = {peer: grads.new_empty((rows.count, *grads.shape[1:])) for peer, rows in stage.sends.items()}
    wait = post(_by_sender(grads, stage), returned)

    def finish() -> list[tuple[Rows, Tensor]]:
        wait()
        return [(rows, returned[peer]) for peer, rows in stage.sends.items()]

    return finish


def _by_sender(buffer: Tensor, stage: DeviceStage) -> dict[int, Tensor]:
    return dict(zip(stage.receives, buffer.split(list(stage.receives.values())), strict=True))


class _GradientSum:
    """A gradient that arrives in parts. One that arrives whole is never copied."""

    def __init__(self, like: Tensor) -> None:
        self.like = like
        self.value: Tensor | None = None

    def add(self, rows: Rows, part: Tensor) -> None:
        if self.value is None and rows.covers(len(self.like)):
            self.value = part
            return
        dtype = accumulation_dtype(self.like.dtype)
        self.value = self.like.new_zeros(self.like.shape, dtype=dtype) if self.value is None else self.value.to(dtype)
        rows.add(self.value, part)

    def total(self) -> Tensor:
        return self.like.new_zeros(self.like.shape) if self.value is None else self.value.to(self.like.dtype)


def no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    kind = x.device.type
    active = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()
