"""Answers of known shapes, as they are written on the device. A step never waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arcring.data.augmentation import COLOURS
from arcring.data.tokenizer import Tokenizer
from arcring.inference.buckets import Shape
from arcring.inference.cache import Cache
from arcring.inference.packed import to_device
from arcring.inference.prompts import NO_CELL, BlankCells, colour_columns
from arcring.inference.uncached import Prefixes

# The answers' cells lie end to end after two spare ones. Finished rows write to the first. The second stands for
# NO_CELL, and keeps colour 0.
SCRATCH = 0
FIRST = 1 - NO_CELL


class Choices(NamedTuple):
    """For each cell, the two likeliest colours, the first's log-probability, and its lead over the second's."""

    colours: np.ndarray
    second_colours: np.ndarray
    scores: np.ndarray
    margins: np.ndarray


class DecodeState:
    def __init__(self, tokenizer: Tokenizer, rows: int, cells: int, device: torch.device) -> None:
        """Room for so many rows and cells in all. The tensors only ever change in place."""
        self._columns = to_device(np.array(colour_columns(tokenizer)), device)
        self._blanks = torch.zeros(FIRST + cells, len(tokenizer.offsets), dtype=torch.int32, device=device)
        self._sources = torch.zeros(FIRST + cells, len(self._columns), dtype=torch.int64, device=device)
        self._colours = torch.zeros(FIRST + cells, dtype=torch.int32, device=device)
        self._scores = torch.zeros(FIRST + cells, COLOURS, device=device)
        self._next, self._ends = torch.zeros(2, rows, dtype=torch.int64, device=device)
        self._position = torch.zeros(1, dtype=torch.int64, device=device)

    def load(self, cells: BlankCells, counts: Sequence[int], position: int) -> None:
        """Begin answers with so many cells each, whose first stands at `position` of the cache."""
        device, edges = self._position.device, to_device(np.cumsum([FIRST, *counts]), self._position.device)
        self._blanks[FIRST : FIRST + len(cells.tokens)] = to_device(cells.tokens, device)
        self._sources[FIRST : FIRST + len(cells.tokens)] = to_device(cells.sources, device) + FIRST
        self._blanks[SCRATCH], self._sources[SCRATCH] = self._blanks[FIRST], self._sources[FIRST]
        self._next[: len(counts)] = edges[:-1]
        self._ends.zero_()[: len(counts)] = edges[1:]
        self._position.fill_(position)

    def step(self, cache: Cache | Prefixes, shape: Shape) -> None:
        """Write the next cell of the first rows."""
        following = self._next[: shape.rows]
        cells = following * (following < self._ends[: shape.rows])  # Or else SCRATCH.
        logits = cache.step(self._tokens(cells), self._position, shape)
        scores = logits[:, :COLOURS].float().log_softmax(1)
        self._scores.index_copy_(0, cells, scores)
        self._colours.index_copy_(0, cells, scores.argmax(1).int())
        following += 1
        self._position += 1

    def _tokens(self, cells: Tensor) -> Tensor:
        earlier = self._colours.take(self._sources.index_select(0, cells))
        return self._blanks.index_select(0, cells).index_add_(1, self._columns, earlier)

    def choices(self, cells: int) -> Choices:
        """This waits for the device."""
        scores, colours = (each[FIRST : FIRST + cells] for each in (self._scores, self._colours))
        best = scores.amax(1)
        second_scores, second_colours = scores.scatter(1, colours[:, None].long(), -torch.inf).max(1)
        table = torch.stack([colours.float(), second_colours.float(), best, best - second_scores]).cpu().numpy()
        return Choices(table[0].astype(np.uint8), table[1].astype(np.uint8), table[2], table[3])
