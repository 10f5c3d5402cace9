"""Episodes as tokens.

A stream is an int32 array with one row per token: three coordinates for the rotary positions, the task's row in the
task embedding, and then features. Each feature is a row of one embedding table, and a token's vector is their sum.

An answer is its height, its width and then its cells. A decoder position holds the token before the one that it must
predict, and the coordinates of the one that it must predict.
"""

from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.config.settings import ModelSettings
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.data.tasks import Grid
from arcring.data.views import COLOURS, TURNS, VIEW_KINDS, turned

Stream = NDArray[np.int32]

ROW, COLUMN, SLOT, TASK, FEATURES = range(5)
NO_TARGET = -100
OUTSIDE = COLOURS  # A neighbour beyond the grid's edge.
ABSENT = COLOURS + 1  # A neighbour that this kind of token does not have.
INPUT_NEIGHBOURS = tuple((down, right) for down in (-1, 0, 1) for right in (-1, 0, 1))
OUTPUT_NEIGHBOURS = ((-1, -1), (-1, 0), (-1, 1), (0, -1))
REFLECTIONS = 9  # The input tiled in each of its 8 turns, and stretched.
TILE_NUMBERS = 2  # Down and across.


class Role(IntEnum):
    CONTEXT_INPUT = 0
    CONTEXT_OUTPUT = 1
    QUERY = 2
    HEIGHT = 3
    WIDTH = 4
    ANSWER = 5


class Column(IntEnum):
    """The features of a token. Then come the neighbours, inputs first, and the reflections, where a model has them."""

    SYMBOL = FEATURES
    ROLE = FEATURES + 1
    VIEW = FEATURES + 2
    FROM_TOP = FEATURES + 3
    FROM_LEFT = FEATURES + 4
    FROM_BOTTOM = FEATURES + 5
    FROM_RIGHT = FEATURES + 6
    NEIGHBOURS = FEATURES + 7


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
        if model.neighbours:
            sizes += [ABSENT + 1] * (len(INPUT_NEIGHBOURS) + len(OUTPUT_NEIGHBOURS))
        if model.reflections:
            sizes += [ABSENT + 1] * (REFLECTIONS + TILE_NUMBERS)
        *starts, self.table_rows = accumulate(sizes, initial=0)
        self.offsets = np.array([0] * FEATURES + starts, np.int32)
        """What to add to each column's plain value to get its row of the embedding table."""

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

    def _join(self, parts: list[Stream], episode: Episode) -> Stream:
        stream = np.concatenate(parts)
        stream[:, TASK] = episode.task_row
        stream[:, Column.VIEW] = episode.view.kind if self.model.view_embedding else 0
        stream += self.offsets
        return stream

    def _sizes(self, query: Grid) -> Stream:
        # These two stand on the query's last cell, so their coordinates are the query's size and not the answer's.
        tokens = _blank(*query.shape, len(self.offsets))[[-1] * SIZE_TOKENS]
        tokens[:, Column.ROLE] = Role.HEIGHT, Role.WIDTH
        return tokens

    def _cells(self, role: Role, slot: int, given: Grid, output: Grid | None = None) -> Stream:
        """The cells of `output`, or else of the input grid `given`."""
        grid = given if output is None else output
        tokens = _blank(*grid.shape, len(self.offsets)).copy()
        tokens[:, SLOT] = slot
        tokens[:, Column.ROLE] = role
        tokens[:, Column.SYMBOL] = grid.ravel()
        if self.model.neighbours:
            outputs_from = Column.NEIGHBOURS + len(INPUT_NEIGHBOURS)
            tokens[:, Column.NEIGHBOURS : outputs_from] = _look_around(given, grid.shape, INPUT_NEIGHBOURS)
            if output is not None:
                outputs_to = outputs_from + len(OUTPUT_NEIGHBOURS)
                tokens[:, outputs_from:outputs_to] = _look_around(output, grid.shape, OUTPUT_NEIGHBOURS)
        if self.model.reflections:
            places, tiles = _reflected_places(given.shape, grid.shape)
            tokens[:, -REFLECTIONS - TILE_NUMBERS : -TILE_NUMBERS] = given.take(places)
            tokens[:, -TILE_NUMBERS:] = tiles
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
    tokens[:, Column.NEIGHBOURS :] = ABSENT
    return tokens


def _look_around(grid: Grid, shape: tuple[int, ...], steps: tuple[tuple[int, int], ...]) -> NDArray[np.uint8]:
    """For each place of a grid of `shape`, the colours of `grid` at `steps` from it."""
    height, width = shape
    canvas = np.full((height + 2, width + 2), OUTSIDE, np.uint8)
    seen = grid[: height + 1, : width + 1]
    canvas[1 : 1 + seen.shape[0], 1 : 1 + seen.shape[1]] = seen
    return canvas.take(_canvas_places(height, width, steps))


@lru_cache(maxsize=1024)
def _canvas_places(height: int, width: int, steps: tuple[tuple[int, int], ...]) -> NDArray[np.int32]:
    row, column = np.divmod(np.arange(height * width, dtype=np.int32), width)
    return np.stack([(row + 1 + down) * (width + 2) + column + 1 + right for down, right in steps], axis=1)


@lru_cache(maxsize=1024)
def _reflected_places(given: tuple[int, int], shape: tuple[int, int]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """For each place of a grid of `shape`: the input cells that each reflection puts there, and which tile it is in."""
    (height, width), cells = given, np.arange(given[0] * given[1], dtype=np.int32).reshape(given)
    row, column = np.divmod(np.arange(shape[0] * shape[1], dtype=np.int32), shape[1])
    images = [turned(cells, turn) for turn in range(TURNS["dihedral"])]
    places = [image[row % image.shape[0], column % image.shape[1]] for image in images]
    places.append(cells[row * height // shape[0], column * width // shape[1]])
    return np.stack(places, axis=1), np.stack([row // height, column // width], axis=1).clip(max=ABSENT - 1)
