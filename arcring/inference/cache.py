"""The decoder's keys and values for a batch of episodes, one row each, and the step that extends them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from arcring.data.batches import Attend
from arcring.data.episodes import SIZE_TOKENS
from arcring.data.tokenizer import Stream
from arcring.inference.packed import CancelCheck, pack, packed_attention
from arcring.model.transformer import Transformer

ALIGNMENT = 16  # CUDA's kernel copies a mask whose rows are not aligned.


@dataclass(frozen=True)
class Store:
    """Keys and values of all layers. Any leading rows and leading places of it are a view that kernels can read."""

    keys: list[Tensor]  # (rows, heads, places, head_dim)
    """By layer, since an allocator reuses pieces of that size, and has to map one large tensor afresh."""
    values: list[Tensor]
    mask: Tensor  # (rows, 1, 1, places): 0 where a place is filled, and -inf elsewhere

    @classmethod
    def empty(cls, model: Transformer, rows: int, places: int) -> "Store":
        settings, like = model.settings, model.feature_embedding
        places = -(-max(places, 1) // ALIGNMENT) * ALIGNMENT
        layers, heads, size = range(settings.decoder_layers), settings.heads, settings.head_dim
        values = [like.new_zeros(rows, heads, places, size) for _ in layers]
        if _by_products(like):  # One query is twice as fast on keys that lie channel by channel.
            keys = [like.new_zeros(rows, heads, size, places).mT for _ in layers]
        else:
            keys = list(map(torch.zeros_like, values))
        return cls(keys, values, like.new_full((rows, 1, 1, places), -torch.inf))

    def select(self, model: Transformer, rows: Tensor, filled: int, places: int) -> "Store":
        """The first `filled` places of these rows, in a store with room for `places`."""
        store = Store.empty(model, len(rows), places)
        for new, old in zip(store.keys + store.values, self.keys + self.values, strict=True):
            new[:, :, :filled] = old[rows, :, :filled]
        store.mask[..., :filled] = self.mask[rows, :, :, :filled]
        return store

    def fill(self, layer: int, rows: Tensor, places: Tensor, k: Tensor, v: Tensor) -> None:
        self.keys[layer][rows, :, places] = k
        self.values[layer][rows, :, places] = v
        self.mask[rows, 0, 0, places] = 0

    def read(self, layer: int, places: int, q: Tensor) -> Tensor:
        """Attend from one token of each of the first rows, (rows, heads, head_dim), to the first `places`."""
        k, v = (each[layer][: len(q), :, :places] for each in (self.keys, self.values))
        q, mask = q[:, :, None], self.mask[: len(q), :, :, :places]
        if _by_products(q):
            return (torch.add(mask, q @ k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1) @ v)[:, :, 0]
        return F.scaled_dot_product_attention(q, k, v, mask)[:, :, 0]


@dataclass(frozen=True)
class Cache:
    model: Transformer
    memory: Store
    memory_lengths: Sequence[int]
    own: Store
    prompt: int
    """Prompts end together at this place, so that each step writes one place of all rows."""

    @classmethod
    def prefill(
        cls, model: Transformer, encoder: Sequence[Stream], prompts: Sequence[Stream], check_cancel: CancelCheck
    ) -> "Cache":
        """Read the encoder's streams and the prompts, packed, and leave room for the size tokens."""
        device = model.feature_embedding.device
        lengths, prompt_lengths = [len(stream) for stream in encoder], [len(stream) for stream in prompts]
        prompt = max(prompt_lengths)
        memory = Store.empty(model, len(encoder), max(lengths))
        memory.mask[..., 0] = 0  # An empty memory then reads zeros, and not NaN.
        own = Store.empty(model, len(encoder), prompt + SIZE_TOKENS)
        encoded = model.encode(pack(encoder, device), packed_attention(lengths, lengths, check_cancel))
        memory_places = _places(lengths, device)
        prompt_places = _places(prompt_lengths, device, end=prompt)
        attend = packed_attention(prompt_lengths, prompt_lengths, check_cancel, causal=True)
        cross = packed_attention(prompt_lengths, lengths, check_cancel)

        def attend_and_keep(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            own.fill(layer, *prompt_places, k, v)
            return attend(q, k, v)

        x, positions = model.embed(pack(prompts, device))
        for layer, block in enumerate(model.decoder):
            k, v = block.cross_kv(*encoded)  # type: ignore[operator]
            memory.fill(layer, *memory_places, k, v)
            if prompt:
                x = block.decode(x, positions, partial(attend_and_keep, layer), partial(_read, cross, k, v))  # type: ignore[operator]
        return cls(model, memory, lengths, own, prompt)

    def select(self, rows: Sequence[int], cells: int) -> "Cache":
        """These rows in this order, with room for so many cells."""
        index = torch.tensor(rows, device=self.own.mask.device)
        lengths, filled = [self.memory_lengths[row] for row in rows], self.prompt + SIZE_TOKENS
        read = max(1, *lengths)
        memory, own = (
            self.memory.select(self.model, index, read, read),
            self.own.select(self.model, index, filled, filled + cells),
        )
        return replace(self, memory=memory, memory_lengths=lengths, own=own)

    def step(self, tokens: Tensor, position: Tensor, window: int) -> Tensor:
        """Logits for the first rows, whose `tokens` stand at `position` (1,) of answers that so far fit `window`."""
        rows, place = len(tokens), position + self.prompt
        self.own.mask[:rows].index_fill_(3, place, 0)
        memory_places = max(1, *self.memory_lengths[:rows])

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.own.keys[layer][:rows].index_copy_(2, place, k[:, :, None])
            self.own.values[layer][:rows].index_copy_(2, place, v[:, :, None])
            return self.own.read(layer, self.prompt + window, q)

        x, positions = self.model.embed(tokens)
        for layer, block in enumerate(self.model.decoder):
            x = block.decode(x, positions, partial(attend, layer), partial(self.memory.read, layer, memory_places))  # type: ignore[operator]
        return self.model.logits(x, tokens)


def _by_products(like: Tensor) -> bool:
    """For a single query, the CPU's fused kernel is slower than two matrix products."""
    return like.is_cpu and like.dtype == torch.float32


def _read(attend: Attend, k: Tensor, v: Tensor, q: Tensor) -> Tensor:
    return attend(q, k, v)


def _places(lengths: Sequence[int], device: torch.device, end: int | None = None) -> tuple[Tensor, Tensor]:
    """The row and the place of each packed token. Sequences start at 0, or else stop at `end`."""
    counts = torch.tensor(lengths)
    rows = torch.repeat_interleave(counts)
    places = torch.arange(len(rows)) - counts.cumsum(0)[rows] + (counts[rows] if end is None else end)
    return rows.to(device), places.to(device)
