"""The decoder's keys and values for a batch of episodes, one row each, and the step that extends them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arcring.data.batches import Attend
from arcring.data.episodes import SIZE_TOKENS
from arcring.inference.buckets import Shape, aligned
from arcring.inference.packed import to_device
from arcring.inference.prompts import Prompts
from arcring.model.transformer import Transformer


@dataclass(frozen=True)
class KeyValues:
    """Those of one attention in all layers. Any first rows and first positions are a view that kernels can read."""

    keys: list[Tensor]  # By layer, since an allocator can reuse pieces of that size: (rows, heads, length, head_dim)
    values: list[Tensor]
    mask: Tensor  # (rows, 1, 1, length): 0 where a position is filled, and -inf elsewhere

    def clear(self) -> Self:
        for tensor in self.keys + self.values:
            tensor.zero_()
        self.mask.fill_(-torch.inf)
        return self

    def copy_rows(self, source: "KeyValues", rows: Tensor, length: int) -> Self:
        """Hold only the first `length` positions of these rows of `source`, which may share this one's memory."""
        for new, old in zip(self.keys + self.values, source.keys + source.values, strict=True):
            kept = old[rows, :, :length]
            new.zero_()[: len(rows), :, :length] = kept
        kept = source.mask[rows, :, :, :length]
        self.mask.fill_(-torch.inf)[: len(rows), :, :, :length] = kept
        self.mask[len(rows) :, :, :, :1].zero_()  # A row of padding then reads zeros, and not NaN.
        return self

    def fill(self, layer: int, rows: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        self.keys[layer][rows, :, positions] = k
        self.values[layer][rows, :, positions] = v

    def read(self, layer: int, length: int, q: Tensor) -> Tensor:
        """Attend from one token of each of the first rows, (rows, heads, head_dim), to the first `length` positions."""
        k, v = (each[layer][: len(q), :, :length] for each in (self.keys, self.values))
        q, mask = q[:, :, None], self.mask[: len(q), :, :, :length]
        if _uses_matmul(q):
            return (torch.add(mask, q @ k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1) @ v)[:, :, 0]
        return F.scaled_dot_product_attention(q, k, v, mask)[:, :, 0]


class KeyValueBuffer:
    """Memory for the `KeyValues` of so many tokens. A view of one shape always has the same addresses."""

    def __init__(self, model: Transformer, tokens: int) -> None:
        like, self._heads, self._head_dim = model.feature_embedding, model.settings.heads, model.settings.head_dim
        self._keys, self._values = (
            [like.new_empty(tokens, self._heads * self._head_dim) for _ in model.decoder] for _ in range(2)
        )
        self._mask = like.new_empty(tokens)

    def view(self, rows: int, length: int) -> KeyValues:
        tokens, shape = rows * length, (rows, self._heads, length, self._head_dim)
        if _uses_matmul(self._mask):  # One query is twice as fast on keys that lie channel by channel.
            keys = [each[:tokens].view(rows, self._heads, self._head_dim, length).mT for each in self._keys]
        else:
            keys = [each[:tokens].view(shape) for each in self._keys]
        values = [each[:tokens].view(shape) for each in self._values]
        return KeyValues(keys, values, self._mask[:tokens].view(rows, 1, 1, length))


@dataclass(frozen=True)
class Cache:
    """Prompts are padded on the left to end together, so that each step writes one position of all rows."""

    model: Transformer
    encoder: KeyValues
    decoder: KeyValues

    @classmethod
    def prefill(cls, model: Transformer, prompts: Prompts) -> Self:
        """Read the encoder's streams and the prompts, and leave room for the size tokens."""
        device, attention, rows = model.feature_embedding.device, prompts.attention, len(prompts.episodes)
        longest_prompt = max(prompts.decoder_lengths)
        encoder = _allocate(model, rows, max(prompts.encoder_lengths)).clear()
        decoder = _allocate(model, rows, longest_prompt + SIZE_TOKENS).clear()
        encoder_index = _unmask(encoder, prompts.encoder_lengths)
        decoder_index = _unmask(decoder, prompts.decoder_lengths, end=longest_prompt)
        encoder.mask[..., :1].zero_()  # An empty encoder stream then reads zeros, and not NaN.

        def attend_and_keep(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            decoder.fill(layer, *decoder_index, k, v)
            return attention.decoder(q, k, v)

        encoded = model.encode(to_device(prompts.encoder, device).int(), attention.encoder)
        x, positions = model.embed(to_device(prompts.decoder, device).int())
        for layer, block in enumerate(model.decoder):
            k, v = block.cross_kv(*encoded)  # type: ignore[operator]
            encoder.fill(layer, *encoder_index, k, v)
            if longest_prompt:
                x = block.decode(x, positions, partial(attend_and_keep, layer), partial(_read, attention.cross, k, v))  # type: ignore[operator]
        return cls(model, encoder, decoder)

    def select(
        self, rows: Sequence[int], filled: Shape, shape: Shape, buffers: Sequence[KeyValueBuffer] = ()
    ) -> "Cache":
        """The `filled` part of these rows in a cache of `shape`: in the encoder's and decoder's `buffers`, if given."""
        index, lengths = to_device(np.array(rows), self.decoder.mask.device), (shape.encoder, shape.decoder)
        encoder, decoder = [
            buffers[side].view(shape.rows, length) if buffers else _allocate(self.model, shape.rows, length)
            for side, length in enumerate(lengths)
        ]
        encoder.copy_rows(self.encoder, index, filled.encoder)
        return Cache(self.model, encoder, decoder.copy_rows(self.decoder, index, filled.decoder))

    def step(self, tokens: Tensor, position: Tensor, shape: Shape) -> Tensor:
        """Logits for the first rows, whose `tokens` stand at `position` (1,). Only the part `shape` is read."""
        self.decoder.mask[: shape.rows].index_fill_(3, position, 0)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.decoder.keys[layer][: shape.rows].index_copy_(2, position, k[:, :, None])
            self.decoder.values[layer][: shape.rows].index_copy_(2, position, v[:, :, None])
            return self.decoder.read(layer, shape.decoder, q)

        x, positions = self.model.embed(tokens)
        for layer, block in enumerate(self.model.decoder):
            x = block.decode(x, positions, partial(attend, layer), partial(self.encoder.read, layer, shape.encoder))  # type: ignore[operator]
        return self.model.logits(x, tokens)


def _allocate(model: Transformer, rows: int, length: int) -> KeyValues:
    return KeyValueBuffer(model, rows * aligned(length)).view(rows, aligned(length))


def _uses_matmul(like: Tensor) -> bool:
    """For a single query, the CPU's fused kernel is slower than two matrix products."""
    return like.is_cpu and like.dtype == torch.float32


def _read(attend: Attend, k: Tensor, v: Tensor, q: Tensor) -> Tensor:
    return attend(q, k, v)


def _unmask(target: KeyValues, lengths: Sequence[int], end: int | None = None) -> tuple[Tensor, Tensor]:
    """Open the row and the position of each packed token, and return both. Rows start at 0, or else stop at `end`."""
    counts, (_, _, _, length) = np.array(lengths), target.mask.shape
    rows = np.arange(len(counts)).repeat(counts)
    positions = np.arange(len(rows)) - counts.cumsum()[rows] + (counts[rows] if end is None else end)
    row_index, position_index = to_device(np.stack([rows, positions]), target.mask.device)
    target.mask.view(-1).index_fill_(0, row_index * length + position_index, 0)
    return row_index, position_index
