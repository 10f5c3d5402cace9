"""Episodes as tokens.

A stream is an integer array with one row per token: three coordinates for the rotary positions, the task's row in the
task tables, and then features. Each feature is a row of one embedding table, and a token's vector is their sum.

An answer is its height, its width and then its cells. A decoder position holds the token before the one that it must
predict, and the coordinates of the one that it must predict. `OneShotTokenizer` hides the answer altogether.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.config.settings import ModelSettings
from arcring.data.augmentation import COLOURS, VIEW_KINDS
from arcring.data.batches import NO_TARGET, EpisodeTokens, Masks, Stream
from arcring.data.episodes import Episode
from arcring.models.grid import features
from arcring.models.grid.features import ABSENT, Kind, features_of
from arcring.models.grid.grids import Grids
from arcring.models.grid.objects import Values, describe
from arcring.tasks.task import Grid

ROW, COLUMN, SLOT, TASK, FEATURES = range(5)
SIZE_TOKENS = 2


class Role(IntEnum):
    CONTEXT_INPUT = 0
    CONTEXT_OUTPUT = 1
    QUERY = 2
    HEIGHT = 3
    WIDTH = 4
    ANSWER = 5


class Column(IntEnum):
    """The features that every model has. Those of `features.TABLE` that it turns on follow, from GRID_FEATURES."""

    SYMBOL = FEATURES
    ROLE = FEATURES + 1
    VIEW = FEATURES + 2
    FROM_TOP = FEATURES + 3
    FROM_LEFT = FEATURES + 4
    FROM_BOTTOM = FEATURES + 5
    FROM_RIGHT = FEATURES + 6
    GRID_FEATURES = FEATURES + 7


class Segment(NamedTuple):
    """A grid whose cells become consecutive tokens. The two size tokens count as a grid of their symbols' shape."""

    grid: Grid
    source: int
    """The input grid from which its features come."""
    role: Role
    slot: int
    task: int
    view: int


def size_symbol(side: int) -> int:
    """Symbols are the 10 colours and then the sides from 1."""
    return COLOURS + side - 1


class Tokenizer:
    """`columns` has the number of each column by name, and `offsets` each column's start in the embedding table."""

    masks = Masks()

    def __init__(self, model: ModelSettings) -> None:
        self.model = model
        self.symbols = COLOURS + model.max_side
        self._features = features_of(model)
        names = ["row", "column", "slot", "task", *(column.name.lower() for column in list(Column)[:-1])]
        self.columns = {name: place for place, name in enumerate(names + [each.name for each in self._features])}
        sizes = [self.symbols, len(Role), VIEW_KINDS, *[model.max_side] * 4]
        sizes += [model.max_side + 1 if each.kind is Kind.SIZE else ABSENT + 1 for each in self._features]
        *starts, self.table_rows = accumulate(sizes, initial=0)
        self.offsets = np.array([0] * FEATURES + starts, np.int32)

        copied = [each for each in self._features if model.copy_head and each.kind is not Kind.COUNT]
        self.copyable = slice(Column.GRID_FEATURES, Column.GRID_FEATURES + len(copied))
        """The columns whose symbol the copy head can choose."""
        self.scores = self.symbols + len(copied)
        self.named_symbols = np.full(self.table_rows, self.symbols)
        """The symbol that each row of the embedding table names, or `symbols` for none."""
        for feature in copied:
            start = self.offsets[self.columns[feature.name]]
            if feature.kind is Kind.COLOUR:
                self.named_symbols[start : start + COLOURS] = range(COLOURS)
            else:
                self.named_symbols[start + 1 : start + 1 + model.max_side] = range(size_symbol(1), self.symbols)

    def lengths(self, episode: Episode) -> tuple[int, int]:
        """Tokens in the encoder and in the decoder. Without an answer the decoder has its prompt alone, if any."""
        episode = episode.resized()
        context = sum(grid.size for pair in episode.context for grid in pair if grid is not None)
        return context + episode.query.size - self._prompt(episode), sum(self.decoder_sequences(episode))

    def decoder_sequences(self, episode: Episode) -> tuple[int, ...]:
        episode = episode.resized()
        return (self._prompt(episode) + (0 if episode.answer is None else SIZE_TOKENS + episode.answer.size),)

    def context_that_fits(self, episode: Episode) -> int:
        return len(episode.context)

    def answer_length(self, episode: Episode) -> int:
        return sum(self.decoder_sequences(episode))  # The prompt has no targets.

    def _prompt(self, episode: Episode) -> int:
        return episode.query.size if self.model.query_in == "decoder" else 0

    def packed(self, episodes: Sequence[Episode]) -> EpisodeTokens:
        """All episodes' tokens end to end. The streams are int16 where that holds them, which halves their transfer."""
        inputs, encoder, decoder = self._segments(episodes)
        if not inputs:
            nothing = np.zeros((0, len(self.offsets)), np.int16)
            return EpisodeTokens(nothing, nothing, np.zeros(0, np.int32))
        tokens, targets = self._tokens(Grids.of(inputs), encoder + decoder)
        read = sum(segment.grid.size for segment in encoder)
        return EpisodeTokens(tokens[:read], tokens[read:], targets[read:])

    def _segments(self, episodes: Sequence[Episode]) -> tuple[list[Grid], list[Segment], list[Segment]]:
        """The input grids, and the segments of the encoder and of the decoder."""
        inputs: list[Grid] = []
        encoder: list[Segment] = []
        decoder: list[Segment] = []
        for episode in map(Episode.viewed, episodes):
            task = episode.task_row * self.model.task_copies + episode.upright
            view = episode.view_kind if self.model.view_embedding else 0
            for pair, slot in zip(episode.context, episode.slots, strict=True):
                assert pair.output is not None
                encoder.append(Segment(pair.input, len(inputs), Role.CONTEXT_INPUT, slot, task, view))
                encoder.append(Segment(pair.output, len(inputs), Role.CONTEXT_OUTPUT, slot, task, view))
                inputs.append(pair.input)
            query = Segment(episode.query, len(inputs), Role.QUERY, 0, task, view)
            (encoder if self.model.query_in == "encoder" else decoder).append(query)
            inputs.append(episode.query)
            if episode.answer is not None:
                decoder.append(query._replace(grid=_SIZE_SEGMENT, role=Role.HEIGHT))
                if not self.masks.causal and self.model.query_in == "decoder":
                    decoder.append(query)
                decoder.append(query._replace(grid=episode.answer, role=Role.ANSWER))
        return inputs, encoder, decoder

    def _tokens(self, inputs: Grids, segments: list[Segment]) -> tuple[Stream, NDArray[np.int32]]:
        grids = Grids.of([segment.grid for segment in segments])
        sources, roles, slots, tasks, views = np.array([segment[1:] for segment in segments]).T
        dtype = np.int16 if max(self.table_rows, tasks.max()) <= np.iinfo(np.int16).max else np.int32
        table = np.zeros((len(self.offsets), len(grids.cells)), dtype)  # Filled a column at a time, so transposed.
        row, column = grids.coordinates
        table[[ROW, Column.FROM_TOP]], table[[COLUMN, Column.FROM_LEFT]] = row, column
        table[[SLOT, TASK, Column.ROLE, Column.VIEW]] = grids.per_cell(np.array([slots, tasks, roles, views], dtype))
        table[Column.FROM_BOTTOM] = grids.per_cell(grids.heights - 1) - row
        table[Column.FROM_RIGHT] = grids.per_cell(grids.widths - 1) - column

        lookup = inputs.facing(grids, sources)
        values: Values = {}
        if self.model.neighbours:
            shows_output = (roles == Role.CONTEXT_OUTPUT) | ((roles == Role.ANSWER) & self.masks.causal)
            values |= features.neighbours(grids, lookup, shows_output)
        if self.model.reflections:
            values |= features.reflections(grids, lookup)
        if self.model.objects:
            seen = describe(inputs)
            values |= features.objects(grids, lookup, sources, seen)
            values |= features.size_guesses(inputs, seen)

        asking = np.flatnonzero(roles == Role.HEIGHT)  # The segments of size tokens.
        sized, queries = grids.starts[asking, None] + np.arange(SIZE_TOKENS), sources[asking]
        for place, feature in enumerate(self._features, Column.GRID_FEATURES):
            if feature.kind is Kind.SIZE:
                guess = values[feature.name][queries]
                table[place, sized] = guess * (guess <= self.model.max_side)
            else:
                table[place] = values[feature.name]
                table[place, sized] = ABSENT
        # The size tokens stand on the query's last cell, so their coordinates tell nothing of the answer's size.
        table[ROW, sized] = table[Column.FROM_TOP, sized] = inputs.heights[queries, None] - 1
        table[COLUMN, sized] = table[Column.FROM_LEFT, sized] = inputs.widths[queries, None] - 1
        table[Column.FROM_RIGHT, sized], table[Column.ROLE, sized] = 0, (Role.HEIGHT, Role.WIDTH)

        symbols = grids.cells.astype(np.int32)
        symbols[sized] = np.stack([grids.heights, grids.widths], axis=1)[roles == Role.ANSWER] + size_symbol(0)
        is_target = table[Column.ROLE] >= Role.HEIGHT
        shown = np.roll(symbols, 1) if self.masks.causal else lookup.at(row % lookup.height, column % lookup.width)
        table[Column.SYMBOL] = np.where(is_target, shown, symbols)
        table[Column.SYMBOL, sized[:, 0] if self.masks.causal else sized] = 0
        table += self.offsets.astype(dtype)[:, None]
        return np.ascontiguousarray(table.T), np.where(is_target, symbols, np.int32(NO_TARGET))


class OneShotTokenizer(Tokenizer):
    """For a model that writes all cells at once. A cell's token holds the colour of the tiled query at its place.

    The decoder attends both ways. The size tokens would see how many cells there are, so they are a sequence of their
    own, and each of the two sequences has the prompt.
    """

    masks = Masks(causal=False)

    def decoder_sequences(self, episode: Episode) -> tuple[int, ...]:
        episode = episode.resized()
        prompt = self._prompt(episode)
        return (prompt,) if episode.answer is None else (prompt + SIZE_TOKENS, prompt + episode.answer.size)


_SIZE_SEGMENT = np.zeros((1, SIZE_TOKENS), np.uint8)
