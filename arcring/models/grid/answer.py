"""The answer of a grid model that writes token by token. Only sizes can stand first and only colours after."""

from collections.abc import Sequence

import numpy as np

from arcring.data.augmentation import COLOURS
from arcring.data.batches import Stream
from arcring.data.episodes import Episode
from arcring.models.grid.features import OUTPUT_NEIGHBOURS
from arcring.models.grid.tokenizer import COLUMN, ROW, SIZE_TOKENS, Column, Tokenizer, size_symbol
from arcring.models.search import likely_grids
from arcring.tasks.task import Grid

GridShape = tuple[int, ...]


def with_blank_answer(episode: Episode, shape: GridShape) -> Episode:
    return episode.viewed()._replace(answer=np.zeros(shape, np.uint8))


def grid_answers(tokenizer: Tokenizer, episodes: Sequence[Episode]) -> list["GridAnswer"]:
    """Tokenising is far quicker for many episodes at once, so each gets the tokens of its likeliest shape now."""
    shapes = [likely_grids(each)[0].shape for each in episodes]
    blanks = list(map(with_blank_answer, episodes, shapes))
    ends = np.cumsum([tokenizer.lengths(each) for each in blanks], axis=0)[:-1]
    streams = map(np.split, tokenizer.packed(blanks)[:2], ends.T)
    return [GridAnswer(tokenizer, *each) for each in zip(blanks, *streams, strict=True)]


class GridAnswer:
    """One episode's `search.Answer`.

    It keeps the tokens of an answer whose cells all have colour 0. Adding the colours of earlier cells to some of their
    columns gives the tokens of any other answer of that shape.
    """

    def __init__(self, tokenizer: Tokenizer, blank: Episode, encoder: Stream, decoder: Stream) -> None:
        assert blank.answer is not None
        self._tokenizer, self._episode = tokenizer, blank._replace(context=(), slots=())
        self.encoder, self.decoder = encoder, decoder[: -SIZE_TOKENS - blank.answer.size]
        self._colour_columns = [
            Column.SYMBOL,
            *(n for name, n in tokenizer.columns.items() if name.startswith("output_")),
        ]
        self._take_blank(blank.answer.shape, decoder)

    def _take_blank(self, shape: GridShape, decoder: Stream) -> None:
        self._shape, self._blank = shape, decoder[len(self.decoder) :]
        row, column = self._blank[:, [ROW, COLUMN]].T.astype(np.int64)
        place, width = np.arange(len(row)), shape[1]
        sources = [place - 1]
        for down, right in OUTPUT_NEIGHBOURS if self._tokenizer.model.neighbours else ():
            inside = (row + down >= 0) & (column + right >= 0) & (column + right < width)
            sources.append(np.where(inside, place + down * width + right, 0))
        self._sources = np.stack(sources, axis=1)
        """For each token and colour column, the place of the cell that it shows. A size token's place means none."""
        self._sources[: SIZE_TOKENS + 1] = 0

    def tokens(self, grid: Grid) -> list[int]:
        return [*map(size_symbol, grid.shape), *grid.ravel().tolist()]

    def grid(self, tokens: Sequence[int]) -> Grid:
        return np.array(tokens[SIZE_TOKENS:], np.uint8).reshape(self.shape(tokens))

    def shape(self, tokens: Sequence[int]) -> GridShape:
        return tuple([token - size_symbol(0) for token in tokens[:SIZE_TOKENS]])

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        if len(tokens) < SIZE_TOKENS:
            return range(COLOURS, self._tokenizer.symbols)
        cells = (tokens[0] - COLOURS + 1) * (tokens[1] - COLOURS + 1)
        return range(COLOURS if len(tokens) < SIZE_TOKENS + cells else 0)

    def row_above(self, tokens: Sequence[int]) -> Sequence[int]:
        if len(tokens) <= SIZE_TOKENS:
            return ()
        width = self.shape(tokens)[1]
        return tokens[-width:] if len(tokens) >= SIZE_TOKENS + width else tokens[-1:]

    def stream(self, tokens: Sequence[int], start: int) -> Stream:
        shape = self.shape(tokens)
        if len(shape) == SIZE_TOKENS and shape != self._shape:
            self._take_blank(shape, self._tokenizer.packed([with_blank_answer(self._episode, shape)]).decoder)
        places, colours = slice(start, len(tokens) + 1), np.zeros(len(tokens) + 1, self._blank.dtype)
        colours[SIZE_TOKENS:-1] = tokens[SIZE_TOKENS:]
        stream = self._blank[places].copy()
        stream[:, self._colour_columns] += colours[self._sources[places]]
        if len(shape) == 1:  # The token that asks for the width shows the height.
            stream[-1, Column.SYMBOL] += shape[0] - self._shape[0]
        return stream
