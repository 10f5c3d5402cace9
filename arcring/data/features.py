"""What a token is told about its place beside its own colour. Each cue is the same function of every grid.

A function here takes the input grid and the shape of the grid whose cells are the tokens, which is the input itself or
an output. It gives one row per cell. A value is a colour or a count from 0 to 9, or OUTSIDE for none or more.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from arcring.data.augmentation import TURNS, turned
from arcring.data.objects import CELL_COLOURS, CELL_COUNTS, EXCERPTS, NONE, TOTALS, Description
from arcring.tasks.task import Grid

Cues = NDArray[np.uint8]
Shape = tuple[int, ...]

OUTSIDE = NONE
ABSENT = NONE + 1  # A cue that this kind of token does not have.
INPUT_NEIGHBOURS = tuple((down, right) for down in (-1, 0, 1) for right in (-1, 0, 1))
OUTPUT_NEIGHBOURS = ((-1, -1), (-1, 0), (-1, 1), (0, -1))
REFLECTION_COLOURS, REFLECTION_COUNTS = 12, 2
OBJECT_COLOURS, OBJECT_COUNTS = CELL_COLOURS + EXCERPTS, CELL_COUNTS
SIZE_GUESSES = 8 + EXCERPTS + TOTALS


def look_around(grid: Grid, shape: Shape, steps: tuple[tuple[int, int], ...]) -> Cues:
    """The colours of `grid` at `steps` from each place."""
    height, width = shape
    canvas = np.full((height + 2, width + 2), OUTSIDE, np.uint8)
    seen = grid[: height + 1, : width + 1]
    canvas[1 : 1 + seen.shape[0], 1 : 1 + seen.shape[1]] = seen
    return canvas.take(_canvas_places(height, width, steps))


def reflections(given: Grid, shape: Shape) -> tuple[Cues, Cues]:
    """Colours: the input tiled in each of its 8 turns, tiled from the other 3 corners, and stretched.

    Counts: the tile's number down and across.
    """
    places, tiles = _reflected_places(given.shape, shape)
    return given.take(places), tiles


def objects(seen: Description, given: Shape, shape: Shape) -> tuple[Cues, Cues]:
    """The description of the input's cells, and its excerpts. Each is tiled to reach every place."""
    places = _tiled_places(given, shape)
    excerpts = [excerpt.take(_tiled_places(excerpt.shape, shape)) for excerpt in seen.excerpts]
    return np.column_stack([seen.colours[places], *excerpts]), seen.counts[places]


def size_guesses(seen: Description, given: Shape) -> NDArray[np.int64]:
    """(2, SIZE_GUESSES): heights and widths that answers often have."""
    guesses = []
    for axis, side in enumerate(given):
        scaled = (side, given[1 - axis], 2 * side, 3 * side, side * side, side * seen.totals[0], side // 2, side // 3)
        guesses.append([*scaled, *(excerpt.shape[axis] for excerpt in seen.excerpts), *seen.totals])
    return np.array(guesses)


@lru_cache(maxsize=1024)
def _canvas_places(height: int, width: int, steps: tuple[tuple[int, int], ...]) -> NDArray[np.int32]:
    row, column = np.divmod(np.arange(height * width, dtype=np.int32), width)
    return np.stack([(row + 1 + down) * (width + 2) + column + 1 + right for down, right in steps], axis=1)


@lru_cache(maxsize=4096)
def _tiled_places(given: Shape, shape: Shape) -> NDArray[np.int32]:
    row, column = np.divmod(np.arange(shape[0] * shape[1], dtype=np.int32), shape[1])
    return row % given[0] * given[1] + column % given[1]


@lru_cache(maxsize=1024)
def _reflected_places(given: Shape, shape: Shape) -> tuple[NDArray[np.int32], Cues]:
    (height, width), cells = given, np.arange(given[0] * given[1], dtype=np.int32).reshape(given)
    row, column = np.divmod(np.arange(shape[0] * shape[1], dtype=np.int32), shape[1])
    images = [turned(cells, turn) for turn in range(TURNS["dihedral"])]
    places = [image[row % image.shape[0], column % image.shape[1]] for image in images]
    corners = ((0, shape[1]), (shape[0], 0), shape)
    places += [cells[(row - down) % height, (column - right) % width] for down, right in corners]
    places.append(cells[row * height // shape[0], column * width // shape[1]])
    tiles = np.stack([row // height, column // width], axis=1).clip(max=OUTSIDE)
    return np.stack(places, axis=1), tiles.astype(np.uint8)
