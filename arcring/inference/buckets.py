"""The shapes in which decoding runs. A CUDA graph has fixed shapes, so on a GPU every step is padded to a bucket."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

ALIGNMENT = 16  # CUDA's attention kernel copies a mask whose rows are not aligned.
ROW_COST = 64  # A row's matrix products take about as long as reading this many cached tokens.

# Each bucket's share of a batch's tokens, and its encoder and decoder lengths as shares of the longest expected ones.
# A search found these to pad least on the grid sizes of ARC's training sets.
BUCKETS = (
    (1, 5 / 8, 1),
    (1, 5 / 8, 3 / 4),
    (1, 3 / 8, 3 / 8),
    (1, 3 / 16, 3 / 8),
    (1, 1 / 8, 1 / 8),
    (3 / 4, 1, 3 / 8),
    (3 / 4, 1 / 2, 3 / 8),
    (1 / 2, 3 / 4, 3 / 4),
    (1 / 2, 3 / 8, 1 / 4),
    (3 / 8, 1, 1),
    (1 / 16, 1, 1),
)


class Shape(NamedTuple):
    """The size of a cache: its rows, and the encoder and decoder tokens in each."""

    rows: int
    encoder: int
    decoder: int

    def holds(self, other: "Shape") -> bool:
        return self.rows >= other.rows and self.encoder >= other.encoder and self.decoder >= other.decoder


class Buckets(NamedTuple):
    """They are fixed before any work is shared out, so an episode is padded, and so rounded, alike on every rank."""

    tokens: int
    """The most that a cache holds."""
    shapes: Sequence[Shape] = ()
    """Cheapest first. What none of them holds is decoded without padding."""

    @classmethod
    def for_lengths(cls, tokens: int, expected: Sequence[tuple[int, int]], longest_decoder: int) -> Self:
        """Buckets for episodes with these `expected` encoder and decoder lengths, and one for the largest answer."""
        encoder, decoder = zip(*expected, strict=True)
        ratio = sum(encoder) / sum(decoder)
        longest = max(max(decoder), max(encoder) / ratio if ratio else 0)
        shapes = set()
        for share, encoder_share, decoder_share in (*BUCKETS, (1, 2, math.inf)):
            read = aligned(min(encoder_share * longest * ratio, max(encoder)))
            written = aligned(min(decoder_share * longest, longest_decoder))
            if rows := min(int(share * tokens) // (read + written), len(expected)):
                shapes.add(Shape(rows, read, written))
        return cls(tokens, sorted(shapes, key=lambda shape: (cost(shape), shape)))

    def smallest(self, needed: Shape) -> Shape | None:
        return next((shape for shape in self.shapes if shape.holds(needed)), None)

    def capacity(self, encoder: int, decoder: int) -> int:
        """How many rows of these lengths a batch can have."""
        rows = (shape.rows for shape in self.shapes if shape.encoder >= encoder and shape.decoder >= decoder)
        return max(rows, default=0) or max(1, self.tokens // (encoder + decoder))

    def groups(self, cells: Sequence[int], encoder: int, start: int) -> Iterator[list[int]]:
        """Split a batch whose answers have so many cells, after `start` decoder tokens, into rows that fit a cache."""
        rest = sorted(range(len(cells)), key=lambda row: -cells[row])
        while rest:
            count = self.capacity(encoder, start + cells[rest[0]])
            yield rest[:count]
            rest = rest[count:]


def step_shapes(cells: Sequence[int], encoder_lengths: Sequence[int], start: int) -> list[Shape]:
    """What each step of a group reads of the cache. Longest answers are first, so finished rows drop off the end."""
    unfinished = np.searchsorted(np.negative(cells), -np.arange(cells[0]))
    longest = np.maximum.accumulate(encoder_lengths).clip(1)[unfinished - 1]
    return list(map(Shape, unfinished.tolist(), longest.tolist(), range(start + 1, start + 1 + cells[0])))


def cost(shape: Shape) -> int:
    """The work of one step, in cached tokens."""
    return shape.rows * (shape.encoder + shape.decoder + ROW_COST)


def aligned(length: float) -> int:
    return math.ceil(max(length, 1) / ALIGNMENT) * ALIGNMENT
