"""The tokens of generation, prepared on the host while the device works on earlier batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arcring.data.batches import Attention
from arcring.data.episodes import SIZE_TOKENS, Episode
from arcring.data.features import OUTPUT_NEIGHBOURS
from arcring.data.tokenizer import COLUMN, ROW, Column, Stream, Tokenizer
from arcring.inference.packed import CancelCheck, packed_attention

NO_CELL = -1


class Prompts(NamedTuple):
    """All that a batch's episodes read before they answer, packed."""

    episodes: Sequence[Episode]
    encoder: Stream
    encoder_lengths: list[int]
    decoder: Stream
    """The queries, if the model has them in its decoder."""
    decoder_lengths: list[int]
    attention: Attention
    sizes: Stream
    """(2, episodes, columns): the tokens that ask for the height and the width. The second has a height of 1."""


class BlankCells(NamedTuple):
    """The tokens of answers whose cells all have colour 0, packed.

    Adding the colours of the cells `sources` to the `colour_columns` of a token gives that of any other answer.
    """

    tokens: Stream
    sources: np.ndarray  # (cells, colour columns), with NO_CELL beyond a grid's edge


def tokenize_prompts(tokenizer: Tokenizer, check_cancel: CancelCheck, episodes: Sequence[Episode]) -> Prompts:
    viewed = [episode.viewed() for episode in episodes]
    read, prompts = map(list, zip(*(episode.lengths(tokenizer.model) for episode in viewed), strict=True))
    one_cell = np.zeros((1, 1), np.uint8)
    encoder, decoder, _ = tokenizer.packed([episode._replace(answer=one_cell) for episode in viewed])
    answers = np.cumsum(np.add(prompts, SIZE_TOKENS + 1)) + np.arange(-SIZE_TOKENS - 1, 0)[:, None]
    attention = packed_attention(read, prompts, check_cancel)
    sizes = decoder[answers[:SIZE_TOKENS]]
    return Prompts(episodes, encoder, read, np.delete(decoder, answers.ravel(), axis=0), prompts, attention, sizes)


def tokenize_cells(tokenizer: Tokenizer, episodes: Sequence[Episode], shapes: Sequence[tuple[int, int]]) -> BlankCells:
    """`shapes` are those of the answers under their views."""
    blanks = [
        episode._replace(context=(), slots=()).viewed()._replace(answer=np.zeros(shape, np.uint8))
        for episode, shape in zip(episodes, shapes, strict=True)
    ]
    decoder = tokenizer.packed(blanks).decoder
    tokens = decoder[decoder[:, Column.ROLE] == decoder[-1, Column.ROLE]]
    heights, widths = np.array(shapes).T
    cell, width = np.arange(len(tokens)), widths.repeat(heights * widths)
    row, column = tokens[:, ROW], tokens[:, COLUMN]
    sources = [np.where((row > 0) | (column > 0), cell - 1, NO_CELL)]
    for down, right in OUTPUT_NEIGHBOURS if tokenizer.model.neighbours else ():
        inside = (row + down >= 0) & (column + right >= 0) & (column + right < width)
        sources.append(np.where(inside, cell + down * width + right, NO_CELL))
    return BlankCells(tokens, np.stack(sources, axis=1))


def colour_columns(tokenizer: Tokenizer) -> list[int]:
    """The columns that hold the colour of an earlier cell of the answer: the one before, and its neighbours."""
    return [int(Column.SYMBOL), *(column for name, column in tokenizer.columns.items() if name.startswith("output_"))]
