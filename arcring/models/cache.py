"""Keys and values for decoding a batch of episodes, one row each.

Tokens meet only in a model's calls to attention. So the cache takes the place of those functions, keeps the keys and
values of each call in order, and serves any model through its own `forward`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arcring.data.batches import Attend, Attention, to_device
from arcring.errors import UserError
from arcring.models.buckets import Shape, aligned

Forward = Callable[[Tensor, Tensor, Attention], Sequence[Tensor]]
"""A model's outputs, from its encoder tokens, its decoder tokens and their attention."""


@dataclass(frozen=True)
class KeyValues:
    """Those of all calls to one kind of attention. Any first rows and positions are a view that kernels can read."""

    tensors: list[Tensor]  # Each call's keys and then its values: (rows, heads, length, head_dim)
    mask: Tensor  # (rows, 1, 1, length): 0 where a position is filled, and -inf elsewhere

    def copy_rows(self, source: "KeyValues", rows: Tensor, length: int) -> Self:
        """Hold only the first `length` positions of these rows of `source`, which may share this one's memory."""
        for new, old in zip(self.tensors, source.tensors, strict=True):
            kept = old[rows, :, :length]
            new.zero_()[: len(rows), :, :length] = kept
        kept = source.mask[rows, :, :, :length]
        self.mask.fill_(-torch.inf)[: len(rows), :, :, :length] = kept
        self.mask[len(rows) :, :, :, :1].zero_()  # A row of padding then reads zeros, and not NaN.
        return self


class KeyValueBuffer:
    """Memory for so many tokens of `KeyValues` with the heads of `like`. A view of one shape keeps its addresses."""

    def __init__(self, like: KeyValues, tokens: int) -> None:
        # A tensor for each call, since an allocator can reuse pieces of that size.
        self._tensors = [each.new_empty(tokens, each.shape[1], each.shape[3]) for each in like.tensors]
        self._mask = like.mask.new_empty(tokens)

    def view(self, rows: int, length: int) -> KeyValues:
        tensors = [_by_row(each, rows, length, is_keys=place % 2 == 0) for place, each in enumerate(self._tensors)]
        return KeyValues(tensors, self._mask[: rows * length].view(rows, 1, 1, length))


def _by_row(memory: Tensor, rows: int, length: int, is_keys: bool) -> Tensor:
    _, heads, head_dim = memory.shape
    if is_keys and _uses_matmul(memory):  # One query is twice as fast on keys that lie channel by channel.
        return memory[: rows * length].view(rows, heads, head_dim, length).mT
    return memory[: rows * length].view(rows, heads, length, head_dim)


def _uses_matmul(like: Tensor) -> bool:
    """For a single query, the CPU's fused kernel is slower than two matrix products."""
    return like.is_cpu and like.dtype == torch.float32


class _Recorder:
    """Attends within packed prompts, and keeps their keys and values in rows that start at 0 or else stop at `end`."""

    def __init__(
        self, attend: Attend, lengths: Sequence[int], room: int, device: torch.device, end: int | None = None
    ) -> None:
        counts, self._attend, self._shape = np.array(lengths), attend, (len(lengths), aligned(room))
        rows = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(rows)) - counts.cumsum()[rows] + (counts[rows] if end is None else end)
        self._rows, self._positions = to_device(np.stack([rows, positions]), device)
        self._tensors: list[Tensor] = []

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, length = self._shape
        for packed, is_keys in ((k, True), (v, False)):
            self._tensors.append(_by_row(packed.new_zeros(rows * length, *packed.shape[1:]), rows, length, is_keys))
            self._tensors[-1][self._rows, :, self._positions] = packed
        return self._attend(q, k, v)

    def recorded(self) -> KeyValues:
        (rows, length), dtype = self._shape, self._tensors[0].dtype if self._tensors else torch.float32
        mask = self._rows.new_full((rows, 1, 1, length), -torch.inf, dtype=dtype)
        mask.view(-1).index_fill_(0, self._rows * length + self._positions, 0)
        return KeyValues(self._tensors, mask)


class CachedAttend:
    """One kind of attention in one step: from a token of each of the first rows to the first `length` positions.

    With a `position`, the step's keys and values are stored there. Without one they are ignored, and may be left out.
    """

    def __init__(self, cached: KeyValues, rows: int, length: int, position: Tensor | None = None) -> None:
        self._unread, self._mask = cached.tensors[::-1], cached.mask[:rows, :, :, :length]
        self._length, self._position = length, position
        if position is not None:
            cached.mask[:rows].index_fill_(3, position, 0)

    def __call__(self, q: Tensor, *keys_and_values: Tensor) -> Tensor:
        if not self._unread:
            raise _changing_calls()
        cached = [self._unread.pop()[: len(q)] for _ in "kv"]
        if self._position is not None:
            for stored, new in zip(cached, keys_and_values, strict=True):
                stored.index_copy_(2, self._position, new[:, :, None])
        k, v = (each[:, :, : self._length] for each in cached)
        q = q.unflatten(1, (k.shape[1], -1))  # Heads that share their keys stand where further queries would.
        if _uses_matmul(q):
            return (torch.add(self._mask, q @ k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1) @ v).flatten(1, 2)
        return F.scaled_dot_product_attention(q, k, v, self._mask.to(q.dtype)).flatten(1, 2)

    def require_all_read(self) -> None:
        if self._unread:
            raise _changing_calls()


def _changing_calls() -> UserError:
    return UserError("the model's number of calls to attention changes with its tokens. Make the same calls each time.")


def _attend_to_nothing(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.new_zeros(*q.shape[:2], v.shape[2])


class Prompts(NamedTuple):
    """All that a batch's episodes read before their first choice, packed."""

    encoder: np.ndarray
    encoder_lengths: list[int]
    decoder: np.ndarray
    decoder_lengths: list[int]
    attention: Attention


@dataclass(frozen=True)
class Cache:
    """Prompts are padded on the left to end together, so that each step writes one position of all rows."""

    forward: Forward
    encoder: KeyValues
    decoder: KeyValues

    @classmethod
    def prefill(cls, forward: Forward, prompts: Prompts, device: torch.device) -> tuple[Self, Tensor]:
        """A cache with room for one more token, and the logits at the end of each prompt."""
        attention, read, written = prompts.attention, prompts.encoder_lengths, prompts.decoder_lengths
        encoder = _Recorder(attention.cross, read, max(read), device)
        decoder = _Recorder(attention.decoder, written, max(written) + 1, device, end=max(written))
        streams = [to_device(stream, device).int() for stream in (prompts.encoder, prompts.decoder)]
        logits = forward(streams[0], streams[1], Attention(attention.encoder, decoder, encoder))[-1]
        cache = cls(forward, encoder.recorded(), decoder.recorded())
        cache.encoder.mask[..., :1].zero_()  # An empty encoder stream then reads zeros, and not NaN.
        return cache, logits[to_device(np.cumsum(written) - 1, device)]

    def select(
        self, rows: Sequence[int], filled: Shape, shape: Shape, buffers: Sequence[KeyValueBuffer] = ()
    ) -> "Cache":
        """The `filled` part of these rows in a cache of `shape`: in the encoder's and decoder's `buffers`, if given."""
        index, sides = to_device(np.array(rows), self.decoder.mask.device), []
        for side, old in enumerate((self.encoder, self.decoder)):
            length = aligned(shape[1 + side])
            buffer = buffers[side] if buffers else KeyValueBuffer(old, shape.rows * length)
            sides.append(buffer.view(shape.rows, length).copy_rows(old, index, filled[1 + side]))
        return Cache(self.forward, *sides)

    def step(self, tokens: Tensor, position: Tensor, shape: Shape) -> Tensor:
        """Logits for the first rows, whose `tokens` stand at `position` (1,). Only the part `shape` is read."""
        cross = CachedAttend(self.encoder, shape.rows, shape.encoder)
        decoder = CachedAttend(self.decoder, shape.rows, shape.decoder, position)
        # The encoder's results are cached, so it gets one token of no consequence.
        logits = self.forward(tokens[:1], tokens, Attention(_attend_to_nothing, decoder, cross))[-1]
        cross.require_all_read()
        decoder.require_all_read()
        return logits
