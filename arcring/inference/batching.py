"""Episodes in batches of similar length. The batches depend on the device's kind and size, never on the ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

from arcring.config.settings import ModelSettings
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.inference.buckets import Buckets
from arcring.model.building import supports_cache
from arcring.tasks.task import Grid, Task

CPU_BATCH_BYTES = 256 << 20
GPU_BATCH_SHARE = 1 / 8


class Row(NamedTuple):
    """An episode in a batch, with the key of its result and the tokens that it is expected to have."""

    key: str
    episode: Episode
    encoder: int
    decoder: int
    grids: Sequence[str] = ()
    """The candidates to rescore."""

    @property
    def tokens(self) -> int:
        return self.encoder + self.decoder


def batches(rows: Sequence[Row], buckets: Buckets) -> Iterator[list[Row]]:
    """Longest first, and as many in each as a cache holds when they are padded to the first."""
    capacity: Callable[[int, int], int] = cache(buckets.capacity)

    def order(row: Row) -> tuple[int, ...]:
        # A bucket's rows all take as many steps as its longest answer.
        return (capacity(row.encoder, row.decoder), -row.decoder, -row.encoder) if buckets.shapes else (-row.tokens,)

    rest = iter(sorted(rows, key=order))
    for first in rest:
        yield [first, *islice(rest, capacity(first.encoder, first.decoder) - 1)]


def uses_buckets(model: nn.Module) -> bool:
    return next(model.parameters()).is_cuda and supports_cache(model)


def buckets_for(rows: Sequence[Row], settings: ModelSettings, tokens: int) -> Buckets:
    longest = max(row.episode.lengths(settings)[1] for row in rows) + SIZE_TOKENS + settings.max_side**2
    return Buckets.for_lengths(tokens, [(row.encoder, row.decoder) for row in rows], longest)


def expected_cells(task: Task, query: Grid, max_side: int) -> int:
    """A guess at the answer's size, from the demonstrations. It decides only which episodes share a batch."""
    sizes = [(pair.input.size, pair.output.size) for pair in task.demos if pair.output is not None]
    if len({output for _, output in sizes}) == 1 and any(given != output for given, output in sizes):
        return min(sizes[0][1], max_side**2)
    return min(round(query.size * max((output / given for given, output in sizes), default=1)), max_side**2)


def default_tokens(model: nn.Module, settings: ModelSettings) -> int:
    weight, room = next(model.parameters()), CPU_BATCH_BYTES
    if weight.is_cuda:  # Of all its memory: what is free varies, and the batches must not.
        room = int(GPU_BATCH_SHARE * torch.cuda.get_device_properties(weight.device).total_memory)
    cached = 2 * settings.decoder_layers * settings.heads * settings.head_dim
    activations = 4 * settings.width + 3 * settings.feed_forward_width
    return room // ((cached + activations) * weight.element_size())
