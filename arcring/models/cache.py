"""Keys and values for decoding a batch of episodes, one row each.

Tokens meet only in a model's calls to attention. So the cache takes the place of those functions, keeps the keys and
values of each call in order, and serves any model through its own `forward`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from arcring.data.batches import Attend, Attention, to_device
from arcring.errors import UserError
from arcring.models.buckets import Shape, aligned

Forward = Callable[[Tensor, Tensor, Attention], Sequence[Tensor]]
"""A model's outputs, from its encoder tokens, its decoder tokens and their attention."""

# Not cuDNN's, which builds a plan for every new length.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def inference() -> Iterator[None]:
    with torch.no_grad(), sdpa_kernel(KERNELS):
        yield


@dataclass(frozen=True)
class KeyValues:
    """Those of all calls to one kind of attention. Any first rows and positions are a view that kernels can read."""

    tensors: list[Tensor]  # Each call's keys and then its values: (rows, heads, length, head_dim)
    mask: Tensor  # (rows, 1, 1, length): -inf at a row's padding, and 0 elsewhere

    def copy_rows(self, source: "KeyValues", rows: Tensor, length: int, beyond: float) -> Self:
        """Hold only the first `length` positions of these rows of `source`, which may share this one's memory."""
        for new, old in zip(self.tensors, source.tensors, strict=True):
            kept = old[rows, :, :length]
            new.zero_()[: len(rows), :, :length] = kept
        kept = source.mask[rows, :, :, :length]
        self.mask.fill_(beyond)[: len(rows), :, :, :length] = kept
        self.mask[len(rows) :, :, :, :1].zero_()  # A row of padding then reads zeros, and not NaN.
        return self


class KeyValueBuffer:
    """Memory for so many tokens of `KeyValues` with the heads of `like`. A view of one shape keeps its addresses."""

    def __init__(self, like: KeyValues, tokens: int) -> None:
        # A tensor for each call, since an allocator can reuse pieces of that size.
        self._tensors = [each.new_empty(tokens, each.shape[1], each.shape[3]) for each in like.tensors]
        self._mask = like.mask.new_empty(tokens)

    def view(self, rows: int, length: int) -> KeyValues:
        tensors = [each[: rows * length].view(rows, each.shape[1], length, each.shape[2]) for each in self._tensors]
        return KeyValues(tensors, self._mask[: rows * length].view(rows, 1, 1, length))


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

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        rows, length = self._shape
        for packed in (k, v):
            self._tensors.append(packed.new_zeros(rows, packed.shape[1], length, packed.shape[2]))
            self._tensors[-1][self._rows, :, self._positions] = packed
        return self._attend(q, k, v, **options)

    def recorded(self) -> KeyValues:
        (rows, length), dtype = self._shape, self._tensors[0].dtype if self._tensors else torch.float32
        mask = self._rows.new_full((rows, 1, 1, length), -torch.inf, dtype=dtype)
        mask.view(-1).index_fill_(0, self._rows * length + self._positions, 0)
        return KeyValues(self._tensors, mask)


class Places(NamedTuple):
    """Where the packed tokens of a step stand in a table that has the cache's rows."""

    rows: Tensor  # (tokens,)
    columns: Tensor  # (tokens,)
    slots: Tensor  # (rows, columns): the position in the cache


class CachedAttend:
    """One kind of attention in one step, from the tokens at `places` to the first `length` positions of their rows.

    If it `is_causal`, the tokens' keys and values are stored, and each token sees only the positions up to its own.
    Otherwise keys and values are ignored.
    """

    def __init__(self, cached: KeyValues, places: Places, length: int, is_causal: bool) -> None:
        self._unread, self._mask = cached.tensors[::-1], cached.mask[:, :, :, :length]
        self._places, self._length, self._slots = places, length, None
        if is_causal:
            self._slots = places.slots[places.rows, places.columns]
            self._distances = torch.arange(length, device=places.slots.device) - places.slots[:, None, :, None]
            self._mask = self._mask.where(self._distances <= 0, -torch.inf)

    def __call__(
        self, q: Tensor, *new: Tensor, scale: float | None = None, window: int | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if not self._unread:
            raise _changing_calls()
        cached, mask, (rows, columns, slots) = [self._unread.pop() for _ in "kv"], self._mask, self._places
        if self._slots is not None:
            for stored, each in zip(cached, new, strict=True):
                stored.transpose(1, 2)[rows, self._slots] = each
        if window:
            mask = mask.where(self._distances > -window, -torch.inf)
        if bias is not None:
            reach = bias.shape[1] // 2
            mask = mask + bias[:, self._distances[:, 0].clamp(-reach, reach) + reach].transpose(0, 1)
        k, v = (each[:, :, : self._length] for each in cached)
        table = q.new_zeros(len(slots), q.shape[1], slots.shape[1], q.shape[2])  # (rows, heads, columns, head_dim)
        table.transpose(1, 2)[rows, columns] = q
        if (group := q.shape[1] // k.shape[1]) > 1 and mask.shape[2] > 1:
            mask = mask.repeat(1, 1, group, 1)
        # Heads that share their keys stand where further queries would.
        out = F.scaled_dot_product_attention(
            table.view(*k.shape[:2], -1, q.shape[2]), k, v, mask.to(q.dtype), scale=scale
        )
        return out.reshape(*table.shape[:3], -1).transpose(1, 2)[rows, columns]

    def require_all_read(self) -> None:
        if self._unread:
            raise _changing_calls()


def _changing_calls() -> UserError:
    return UserError("the model's number of calls to attention changes with its tokens. Make the same calls each time.")


def _attend_to_nothing(q: Tensor, k: Tensor, v: Tensor, **_options: object) -> Tensor:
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
    """Prompts are padded on the left to end together, so that the answers start at one position in all rows."""

    forward: Forward
    encoder: KeyValues
    decoder: KeyValues

    @property
    def room(self) -> int:
        """The decoder's positions."""
        return self.decoder.mask.shape[3]

    @classmethod
    def prefill(cls, forward: Forward, prompts: Prompts, room: int, device: torch.device) -> Self:
        """With `room` for so many tokens after the prompts."""
        attention, read, written = prompts.attention, prompts.encoder_lengths, prompts.decoder_lengths
        encoder = _Recorder(attention.cross, read, max(read), device)
        decoder = _Recorder(attention.decoder, written, max(written) + room, device, end=max(written))
        streams = [to_device(stream, device).int() for stream in (prompts.encoder, prompts.decoder)]
        forward(streams[0], streams[1], Attention(attention.encoder, decoder, encoder))
        cache = cls(forward, encoder.recorded(), decoder.recorded())
        cache.encoder.mask[..., :1].zero_()  # An empty encoder stream then reads zeros, and not NaN.
        cache.decoder.mask[..., max(written) :].zero_()
        return cache

    def select(
        self, rows: Sequence[int], filled: Shape, shape: Shape, buffers: Sequence[KeyValueBuffer] = ()
    ) -> "Cache":
        """The `filled` part of these rows in a cache of `shape`: in the encoder's and decoder's `buffers`, if given."""
        index, sides = to_device(np.array(rows), self.decoder.mask.device), []
        for side, old in enumerate((self.encoder, self.decoder)):
            length = aligned(shape[1 + side])
            buffer = buffers[side] if buffers else KeyValueBuffer(old, shape.rows * length)
            sides.append(
                buffer.view(shape.rows, length).copy_rows(old, index, filled[1 + side], 0 if side else -torch.inf)
            )
        return Cache(self.forward, *sides)

    def step(self, tokens: Tensor, places: Places, shape: Shape) -> Tensor:
        """The logits of `tokens`. Only the positions within `shape` are read."""
        cross = CachedAttend(self.encoder, places, shape.encoder, is_causal=False)
        decoder = CachedAttend(self.decoder, places, shape.decoder, is_causal=True)
        # The encoder's results are cached, so it gets one token of no consequence.
        logits = self.forward(tokens[:1], tokens, Attention(_attend_to_nothing, decoder, cross))[-1]
        cross.require_all_read()
        decoder.require_all_read()
        return logits
