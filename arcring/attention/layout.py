"""Which rank holds which tokens of a packed stream. `shard` and `gather` are custom operators, for torch.compile."""

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, islice, pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from arcring.attention.balance import TOKEN_WORK, choose_ranks
from arcring.attention.exchange import Agreement, digest, find_group, name_of, named_group, place_in, post_batch
from arcring.attention.rows import Holding, Span, expand, intersect, upload

KINDS = ("contiguous", "zigzag", "balanced")


def split_ranges(length: int, parts: int) -> list[range]:
    """Cut `range(length)` in order. Each part takes ceil(tokens left / parts left), so the last may be empty."""
    length, parts = _integer("length", length, 0), _integer("parts", parts, 1)
    return [range(*_part(length, parts, part)) for part in range(parts)]


class Layout:
    """The tokens that each rank of a ring holds, for sequences packed end to end. Immutable and hashable.

    `contiguous` gives each rank one part of every sequence. `zigzag` gives it an early and a late part, which evens
    out causal work. `balanced` keeps sequences whole where it can, and zigzags the rest over as few ranks as it can.
    """

    def __init__(self, lengths: Iterable[int], ring_size: int, kind: str = "zigzag") -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
        self._lengths = _lengths("lengths", lengths)
        self._ring_size = _integer("ring_size", ring_size, 1)
        self._kind = kind
        self._holdings: dict[int, Holding] = {}
        self._place(None)

    @classmethod
    def from_padding_mask(cls, mask: Tensor, ring_size: int, kind: str = "zigzag") -> Self:
        """The layout of `batch[mask]`, for a (batch, length) mask that is true or 1 at real tokens."""
        mask = torch.as_tensor(mask)
        if mask.dim() != 2:
            raise ValueError(f"mask must have the shape (batch, length), not {tuple(mask.shape)}.")
        if not ((mask == 0) | (mask == 1)).all():
            raise ValueError("mask must be true or 1 at real tokens and false or 0 at padding, but has other values.")
        return cls(mask.bool().sum(1).tolist(), ring_size, kind)

    @property
    def lengths(self) -> tuple[int, ...]:
        return self._lengths

    @property
    def ring_size(self) -> int:
        return self._ring_size

    @property
    def kind(self) -> str:
        return self._kind

    def indices(self, rank: int) -> Tensor:
        """The positions in the packed stream that `rank` holds, ascending, as an int64 tensor."""
        starts = list(accumulate(self.lengths, initial=0))
        spans = [(starts[n] + a, starts[n] + b) for n, held in self._holding(rank).items() for a, b in held]
        return torch.from_numpy(expand(spans))

    def shard(self, stream: Tensor, rank: int) -> Tensor:
        """The rows of a packed stream that `rank` holds. Differentiable."""
        _check_has_rows("stream", stream)
        if torch.compiler.is_compiling():
            return stream.index_select(0, _rows_operator(self._code, rank, stream.shape[0], stream.device))
        return stream.index_select(0, _rows(self, rank, len(stream), stream.device))

    def gather(self, x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """The whole stream on every rank of `group` (by default, the world), from each rank's rows `x`.

        Backward adds up the gradients of all ranks, so the job's loss is the sum of the ranks' losses.
        """
        _check_has_rows("x", x)
        return _gather_operator(x, self._code, name_of(group))

    def _split(self, parts: Sequence[Sequence[int]]) -> "Layout":
        """For planning: the same tokens on the same ranks, with each sequence cut into ones of the lengths `parts`."""
        finer = Layout([length for lengths in parts for length in lengths], self.ring_size, self.kind)
        firsts = list(accumulate(map(len, parts), initial=0))
        for rank in range(self.ring_size):
            finer._holdings[rank] = {
                number: [(first - start, last - start) for first, last in held]
                for sequence, spans in self._holding(rank).items()
                for number, (start, stop) in enumerate(
                    pairwise(accumulate(parts[sequence], initial=0)), firsts[sequence]
                )
                if (held := intersect(spans, [(start, stop)]))
            }
        return finer

    def _place(self, holders: Iterable[Sequence[int]] | None) -> None:
        """Fix the ranks that share each sequence, unless the kind decides, and encode the layout as a tensor.

        torch.compile takes the tensor as an input, where it would compile anew for every tuple of lengths.
        """
        if torch.compiler.is_dynamo_compiling():  # `is_compiling` is also true while another thread compiles.
            return torch.compiler.disable(self._place)(holders)
        self._given = None if holders is None else tuple(map(tuple, holders))
        numbers = [self.ring_size, KINDS.index(self.kind), len(self.lengths), *self.lengths]
        numbers += [number for ranks in self._given or () for number in (len(ranks), *ranks)]
        with torch.inference_mode(False):
            self._code = torch.from_numpy(np.array(numbers, dtype=np.int64))
        # What torch._dynamo.maybe_mark_dynamic does, without seconds of imports.
        vars(self._code).update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)

    @cached_property
    def _digest(self) -> int:
        return digest(self._identity())

    @cached_property
    def _holders(self) -> tuple[Sequence[int], ...]:
        """The ranks that share each sequence."""
        if self.kind != "balanced":
            return (range(self.ring_size),) * len(self.lengths)
        return self._given or tuple(map(tuple, choose_ranks(self.lengths, [0] * len(self.lengths), self.ring_size)))

    def _holding(self, rank: int) -> Holding:
        rank = _integer("rank", rank, 0)
        if rank >= self.ring_size:
            raise ValueError(f"rank must be below the ring size, {self.ring_size}, not {rank}.")
        if rank not in self._holdings:
            self._holdings[rank] = {
                sequence: spans
                for sequence, (length, ranks) in enumerate(zip(self.lengths, self._holders, strict=True))
                if rank in ranks and (spans := self._share(length, len(ranks), ranks.index(rank)))
            }
        return self._holdings[rank]

    def _share(self, length: int, holders: int, place: int) -> list[Span]:
        if self.kind == "contiguous" or holders == 1:
            spans = [_part(length, holders, place)]
        else:
            early, late = _part(length, 2 * holders, place), _part(length, 2 * holders, 2 * holders - 1 - place)
            spans = [(early[0], late[1])] if early[1] == late[0] else [early, late]
        return [span for span in spans if span[0] < span[1]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        return _decode, (self._code.numpy().tobytes(),)

    def __repr__(self) -> str:
        return f"Layout({list(self.lengths)}, ring_size={self.ring_size}, kind={self.kind!r})"

    def _identity(self) -> tuple[object, ...]:
        return self.lengths, self.ring_size, self.kind, self._holders


def plan_layouts(
    encoder_lengths: Iterable[int],
    decoder_lengths: Iterable[int],
    ring_size: int,
    kind: str = "balanced",
    *,
    token_work: int = TOKEN_WORK,
) -> tuple[Layout, Layout]:
    """The (encoder, decoder) layouts of a batch. With `balanced`, an episode's two halves are on the same ranks.

    `token_work` is a token's cost outside attention, in query-key pairs: a layer's weights / (2 * heads * head_dim).
    """
    encoder = Layout(_lengths("encoder_lengths", encoder_lengths), ring_size, kind)
    decoder = Layout(_lengths("decoder_lengths", decoder_lengths), ring_size, kind)
    if len(encoder.lengths) != len(decoder.lengths):
        raise ValueError(
            f"There are {len(encoder.lengths)} encoder lengths and {len(decoder.lengths)} decoder lengths. "
            "Give one of each for every episode, with 0 for a half that is absent."
        )
    if kind == "balanced":
        ranks = choose_ranks(encoder.lengths, decoder.lengths, encoder.ring_size, _integer("token_work", token_work, 0))
        encoder._place(ranks)
        decoder._place(ranks)
    return encoder, decoder


def decode_layout(code: Tensor) -> Layout:
    """The layout whose `_code` this is."""
    return _decode(code.numpy().tobytes())


@lru_cache(maxsize=32)
def _decode(code: bytes) -> Layout:
    numbers = iter(np.frombuffer(code, dtype=np.int64).tolist())
    ring_size, kind, count = islice(numbers, 3)
    layout = Layout(islice(numbers, count), ring_size, KINDS[kind])
    layout._place([list(islice(numbers, holders)) for holders in numbers])
    return layout


def _part(length: int, parts: int, part: int) -> Span:
    size, longer = divmod(length, parts)
    start = part * size + min(part, longer)
    return start, start + size + (part < longer)


def _integer(name: str, value: int, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def _lengths(name: str, values: Iterable[int]) -> tuple[int, ...]:
    if isinstance(values, Tensor):
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list with one length for each sequence, not {values!r}.")
    return tuple(_integer(f"{name}[{place}]", value, 0) for place, value in enumerate(values))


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
