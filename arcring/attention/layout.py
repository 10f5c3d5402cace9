"""Which rank holds which tokens of a packed stream."""

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, islice, pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import arcring.attention  # Its `sharding` imports this module.
from arcring.attention.balance import TOKEN_WORK, choose_ranks
from arcring.attention.exchange import digest
from arcring.attention.spans import Holding, Span, expand, intersect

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
        return arcring.attention.sharding.shard(self, stream, rank)

    def gather(self, x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """The whole stream on every rank of `group` (by default, the world), from each rank's rows `x`.

        Backward adds up the gradients of all ranks, so the job's loss is the sum of the ranks' losses.
        """
        return arcring.attention.sharding.gather(self, x, group)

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
        if torch.compiler.is_compiling():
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
