"""`Layout.shard` and `Layout.gather`. They are custom operators, so torch.compile passes through them too."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arcring.attention.exchange import Agreement, find_group, name_of, named_group, place_in, post_batch
from arcring.attention.kernels.rows import upload
from arcring.attention.layout import Layout, decode_layout


def shard(layout: Layout, stream: Tensor, rank: int) -> Tensor:
    _check_has_rows("stream", stream)
    if torch.compiler.is_compiling():
        return stream.index_select(0, _rows_operator(layout._code, rank, stream.shape[0], stream.device))
    return stream.index_select(0, _rows(layout, rank, len(stream), stream.device))


def gather(layout: Layout, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    _check_has_rows("x", x)
    return _gather_operator(x, layout._code, name_of(group))


def _check_has_rows(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dim() == 0:
        found = "a scalar" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be a tensor with a row for each token, not {found}.")


def _rows(layout: Layout, rank: int, tokens: int, device: torch.device) -> Tensor:
    if tokens != sum(layout.lengths):
        raise ValueError(f"The layout has {sum(layout.lengths)} tokens, but the stream has {tokens} rows.")
    return upload(layout.indices(rank).numpy(), device)


@torch.library.custom_op("arcring::rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _rows_operator(code: Tensor, rank: int, tokens: int, device: torch.device) -> Tensor:
    return _rows(decode_layout(code), rank, tokens, device)


@torch.library.custom_op("arcring::gather", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _gather_operator(x: Tensor, code: Tensor, group_name: str | None) -> Tensor:
    layout, group = decode_layout(code), named_group(group_name)
    agreement = Agreement(
        group, layout.ring_size, layouts=layout._digest, options="gather", tensors=(x.shape[1:], x.dtype)
    )
    with agreement.checking(x.device):
        (order, sizes), rank = _by_rank(layout, x.device), place_in(agreement.group)
        if len(x) != sizes[rank]:
            raise ValueError(f"Rank {rank} of the ring holds {sizes[rank]} tokens, but x has {len(x)} rows.")
    agreement.wait()
    received = x.new_empty((len(order), *x.shape[1:]))
    parts = received.split(sizes)
    _all_to_all(agreement.group, [parts[rank].copy_(x)] * len(parts), parts)
    return torch.empty_like(received).index_copy_(0, order, received)


@torch.library.custom_op("arcring::gather_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _gather_backward_operator(grad: Tensor, code: Tensor, group_name: str | None, rows: int) -> Tensor:
    """This rank's `rows` of the sum of all ranks' gradients."""
    layout = decode_layout(code)
    group = find_group(named_group(group_name), layout.ring_size)
    (order, sizes), rank = _by_rank(layout, grad.device), place_in(group)
    parts = grad.index_select(0, order).contiguous().split(sizes)
    shares = grad.new_empty((len(parts), rows, *grad.shape[1:]))
    shares[rank] = parts[rank]
    _all_to_all(group, parts, shares.unbind())
    return shares.sum(0)


def _by_rank(layout: Layout, device: torch.device) -> tuple[Tensor, list[int]]:
    """The stream's positions, rank after rank, and how many each rank holds."""
    rows = [layout.indices(rank) for rank in range(layout.ring_size)]
    return upload(torch.cat(rows).numpy(), device), [len(each) for each in rows]


def _all_to_all(group: dist.ProcessGroup | None, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
    rank = place_in(group)
    wanted = ({peer: x for peer, x in enumerate(each) if peer != rank and x.numel()} for each in (sends, receives))
    post_batch(group, *wanted)()


@_rows_operator.register_fake
def _(code: Tensor, rank: int, tokens: int, device: torch.device) -> Tensor:
    return torch.empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64, device=device)


@_gather_operator.register_fake
def _(x: Tensor, code: Tensor, group_name: str | None) -> Tensor:
    return x.new_empty((torch.library.get_ctx().new_dynamic_size(), *x.shape[1:]))


@_gather_backward_operator.register_fake
def _(grad: Tensor, code: Tensor, group_name: str | None, rows: int) -> Tensor:
    return grad.new_empty((rows, *grad.shape[1:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, code, ctx.group_name = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(code)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gather_backward_operator(grad, *ctx.saved_tensors, ctx.group_name, ctx.rows), None, None


_gather_operator.register_autograd(_backward, setup_context=_save)
# On a rank without tokens the results may be unused, and the compiler would drop the exchange.
torch.fx.has_side_effect(torch.ops.arcring.gather.default)
torch.fx.has_side_effect(torch.ops.arcring.gather_backward.default)
