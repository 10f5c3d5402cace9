"""Episodes as tokens.

A stream is an int32 array with one row per token: three coordinates for the rotary positions, the task's row in the
task tables, and then features. Each feature is a row of one embedding table, and a token's vector is their sum.

An answer is its height, its width and then its cells. A decoder position holds the token before the one that it must
predict, and the coordinates of the one that it must predict.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.config.settings import ModelSettings
from arcring.data import features as cues
from arcring.data.augmentation import COLOURS, VIEW_KINDS
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.data.features import ABSENT, INPUT_NEIGHBOURS, OUTPUT_NEIGHBOURS
from arcring.data.objects import describe
from arcring.tasks.task import Grid

Stream = NDArray[np.int32]

ROW, COLUMN, SLOT, TASK, FEATURES = range(5)
NO_TARGET = -100


class Role(IntEnum):
    CONTEXT_INPUT = 0
    CONTEXT_OUTPUT = 1
    QUERY = 2
    HEIGHT = 3
    WIDTH = 4
    ANSWER = 5


class Column(IntEnum):
    """The features of a token. The cues that a model has follow: colours, then guesses at the size, then counts."""

    SYMBOL = FEATURES
    ROLE = FEATURES + 1
    VIEW = FEATURES + 2
    FROM_TOP = FEATURES + 3
    FROM_LEFT = FEATURES + 4
    FROM_BOTTOM = FEATURES + 5
    FROM_RIGHT = FEATURES + 6
    CUES = FEATURES + 7


class EpisodeTokens(NamedTuple):
    encoder: Stream
    decoder: Stream
    targets: NDArray[np.int32]
    """For each decoder token, the symbol to predict, or NO_TARGET in the prompt."""


def size_symbol(side: int) -> int:
    """Symbols are the 10 colours and then the sides from 1."""
    return COLOURS + side - 1


class Tokenizer:
    def __init__(self, model: ModelSettings) -> None:
        self.model = model
        self.symbols = COLOURS + model.max_side
        sizes = [self.symbols, len(Role), VIEW_KINDS, *[model.max_side] * 4]
        colours = model.neighbours * (len(INPUT_NEIGHBOURS) + len(OUTPUT_NEIGHBOURS))
        colours += model.reflections * cues.REFLECTION_COLOURS + model.objects * cues.OBJECT_COLOURS
        guesses = model.objects * cues.SIZE_GUESSES
        counts = model.reflections * cues.REFLECTION_COUNTS + model.objects * cues.OBJECT_COUNTS
        sizes += [ABSENT + 1] * colours + [model.max_side + 1] * guesses + [ABSENT + 1] * counts
        *starts, self.table_rows = accumulate(sizes, initial=0)
        self.offsets = np.array([0] * FEATURES + starts, np.int32)
        """What to add to each column's plain value to get its row of the embedding table."""
        self._guesses = slice(Column.CUES + colours, Column.CUES + colours + guesses)
        self.copyable = slice(Column.CUES, self._guesses.stop if model.copy_head else Column.CUES)
        """The columns whose symbol the output layer can copy."""
        self.scores = self.symbols + self.copyable.stop - self.copyable.start
        self.named_symbols = np.full(self.table_rows, self.symbols)
        """The symbol that each row of those columns names, or `symbols` for none."""
        for start in self.offsets[Column.CUES : self._guesses.start]:
            self.named_symbols[start : start + COLOURS] = range(COLOURS)
        for start in self.offsets[self._guesses]:
            self.named_symbols[start + 1 : start + 1 + model.max_side] = range(size_symbol(1), self.symbols)

    def __call__(self, episode: Episode) -> EpisodeTokens:
        """Without an answer, the decoder's stream is the prompt alone, which may be empty."""
        view = episode.view
        nothing = np.zeros((0, len(self.offsets)), np.int32)
        encoder, decoder = [nothing], [nothing]
        for pair, slot in zip(episode.context, episode.slots, strict=True):
            assert pair.output is not None
            given = view.apply(pair.input)
            encoder.append(self._cells(Role.CONTEXT_INPUT, slot, given))
            encoder.append(self._cells(Role.CONTEXT_OUTPUT, slot, given, view.apply(pair.output)))
        query = view.apply(episode.query)
        (encoder if self.model.query_in == "encoder" else decoder).append(self._cells(Role.QUERY, 0, query))
        targets = np.full(episode.lengths(self.model)[1], NO_TARGET, np.int32)
        if episode.answer is not None:
            answer = view.apply(episode.answer)
            symbols = np.concatenate([[size_symbol(side) for side in answer.shape], answer.ravel()])
            tokens = np.concatenate([self._sizes(query), self._cells(Role.ANSWER, 0, query, answer)])
            tokens[1:, Column.SYMBOL] = symbols[:-1]
            decoder.append(tokens)
            targets[-len(symbols) :] = symbols
        return EpisodeTokens(self._join(encoder, episode), self._join(decoder, episode), targets)

    def batch(self, episodes: Sequence[Episode]) -> list[EpisodeTokens]:
        return [self(episode) for episode in episodes]

    def _join(self, parts: list[Stream], episode: Episode) -> Stream:
        stream = np.concatenate(parts)
        stream[:, TASK] = episode.task_row * self.model.task_copies + episode.upright
        stream[:, Column.VIEW] = episode.view.kind if self.model.view_embedding else 0
        stream += self.offsets
        return stream

    def _sizes(self, query: Grid) -> Stream:
        # These two stand on the query's last cell, so their coordinates are the query's size and not the answer's.
        tokens = _blank(*query.shape, len(self.offsets))[[-1] * SIZE_TOKENS]
        tokens[:, Column.ROLE] = Role.HEIGHT, Role.WIDTH
        if self.model.objects:
            guesses = cues.size_guesses(describe(query), query.shape)
            tokens[:, self._guesses] = guesses * (guesses <= self.model.max_side)
        return tokens

    def _cells(self, role: Role, slot: int, given: Grid, output: Grid | None = None) -> Stream:
        """The cells of `output`, or else of the input grid `given`."""
        grid = given if output is None else output
        tokens = _blank(*grid.shape, len(self.offsets)).copy()
        tokens[:, SLOT] = slot
        tokens[:, Column.ROLE] = role
        tokens[:, Column.SYMBOL] = grid.ravel()
        nothing = np.zeros((grid.size, 0), np.uint8)
        colours, counts = [nothing], [nothing]
        if self.model.neighbours:
            colours.append(cues.look_around(given, grid.shape, INPUT_NEIGHBOURS))
            before = cues.look_around(grid, grid.shape, OUTPUT_NEIGHBOURS)
            colours.append(np.full_like(before, ABSENT) if output is None else before)
        pairs = [cues.reflections(given, grid.shape)] if self.model.reflections else []
        if self.model.objects:
            pairs.append(cues.objects(describe(given), given.shape, grid.shape))
        for more_colours, more_counts in pairs:
            colours.append(more_colours)
            counts.append(more_counts)
        tokens[:, Column.CUES : self._guesses.start] = np.concatenate(colours, axis=1)
        tokens[:, self._guesses] = 0
        tokens[:, self._guesses.stop :] = np.concatenate(counts, axis=1)
        return tokens


@lru_cache(maxsize=1024)
def _blank(height: int, width: int, columns: int) -> Stream:
    """The tokens of a grid with only their coordinates filled in."""
    row, column = np.divmod(np.arange(height * width), width)
    tokens = np.zeros((height * width, columns), np.int32)
    tokens[:, ROW] = tokens[:, Column.FROM_TOP] = row
    tokens[:, COLUMN] = tokens[:, Column.FROM_LEFT] = column
    tokens[:, Column.FROM_BOTTOM] = height - 1 - row
    tokens[:, Column.FROM_RIGHT] = width - 1 - column
    tokens[:, Column.CUES :] = ABSENT
    return tokens
