"""Many grids of different shapes as flat arrays, so that one numpy call serves a whole batch."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from arcring.data.augmentation import COLOURS
from arcring.tasks.task import Grid

Integers = NDArray[np.integer]
Mask = NDArray[np.bool_]

NONE = COLOURS
"""No colour, as outside a grid, or a count above 9."""


class Ranges(NamedTuple):
    """Items that belong to consecutive groups, such as the cells or the rows of each grid."""

    starts: Integers  # (groups,)
    owner: Integers  # (items,): the group
    number: Integers  # (items,): the place in the group

    @classmethod
    def of(cls, sizes: Integers) -> Self:
        starts = (sizes.cumsum() - sizes).astype(np.int32)
        owner = np.arange(len(sizes)).repeat(sizes)
        return cls(starts, owner, np.arange(len(owner), dtype=np.int32) - starts.repeat(sizes))


class Grids:
    """The cells of all grids in reading order. Arrays have one entry for each grid or for each cell."""

    def __init__(self, cells: NDArray[np.uint8], heights: Integers, widths: Integers) -> None:
        self.heights, self.widths = heights.astype(np.int32), widths.astype(np.int32)
        self.sizes = self.heights * self.widths
        self.starts = self.sizes.cumsum(dtype=np.int32) - self.sizes
        self.padded = np.append(cells, np.uint8(NONE))
        """The cells, and then NONE, to which the index -1 leads."""
        self.cells = self.padded[:-1]

    @classmethod
    def of(cls, grids: Sequence[Grid]) -> Self:
        heights, widths = np.array([grid.shape for grid in grids]).T
        return cls(np.concatenate(grids, axis=None), heights, widths)

    def __len__(self) -> int:
        return len(self.sizes)

    def per_cell(self, values: np.ndarray) -> np.ndarray:
        """Each grid's value, repeated for its cells."""
        return values.repeat(self.sizes, axis=-1)

    @cached_property
    def owner(self) -> Integers:
        return self.per_cell(np.arange(len(self)))

    @cached_property
    def coordinates(self) -> tuple[Integers, Integers]:
        """Each cell's row and column."""
        return np.divmod(Ranges.of(self.sizes).number, self.per_cell(self.widths))

    def facing(self, targets: "Grids", sources: Integers | slice = slice(None)) -> "Lookup":
        """These grids as the cells of `targets` see them. Target n sees grid `sources[n]`."""
        bounds = targets.per_cell(np.stack([self.starts[sources], self.heights[sources], self.widths[sources]]))
        return Lookup(self.padded, *bounds)


class Lookup(NamedTuple):
    """For each of some cells, a grid to read from."""

    padded: NDArray[np.uint8]
    start: Integers
    height: Integers
    width: Integers

    def flat(self, row: Integers, column: Integers) -> Integers:
        return self.start + row * self.width + column

    def at(self, row: Integers, column: Integers) -> NDArray[np.uint8]:
        """The colours at coordinates that lie inside the grids."""
        return self.padded.take(self.flat(row, column))

    def around(self, row: Integers, column: Integers, steps: Sequence[tuple[int, int]]) -> Integers:
        """(steps, cells): the indices at these steps down and right, or -1 outside the grid."""
        rows_inside = {down: (row + down >= 0) & (row + down < self.height) for down in (-1, 0, 1)}
        columns_inside = {right: (column + right >= 0) & (column + right < self.width) for right in (-1, 0, 1)}
        after = self.flat(row, column) + 1
        return np.stack(
            [
                (after + down * self.width + right) * (rows_inside[down] & columns_inside[right]) - 1
                for down, right in steps
            ]
        )
