"""Connected regions of a grid, with their boxes and hashes of their shapes.

An area is joined at edges and has one colour, the background included. A piece is joined at corners too, and has one
foreground colour. An object is joined at corners too, and has any foreground colours.
"""

from functools import cache

import numpy as np

from arcring.data.grids import NONE, Integers, Mask
from arcring.data.objects import union_find
from arcring.data.structure.layers import (
    colour_counts,
    ranks,
)
from arcring.tasks.task import Grid


@cache
def _adjacent(height: int, width: int, corners: bool) -> tuple[Integers, Integers]:
    cell = np.arange(height * width).reshape(height, width)
    pairs = [(cell[:-1], cell[1:]), (cell[:, :-1], cell[:, 1:])]
    pairs += [(cell[:-1, :-1], cell[1:, 1:]), (cell[:-1, 1:], cell[1:, :-1])] * corners
    first, second = (np.concatenate(side, axis=None) for side in zip(*pairs, strict=True))
    return first, second


def _scramble(values: np.ndarray) -> np.ndarray:
    """A hash of each, whose sums tell sets apart."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)


class Regions:
    """The sets of adjacent cells with equal `keys`. Arrays have an entry for each region."""

    def __init__(self, grid: Grid, keys: np.ndarray, corners: bool, background: int) -> None:
        self.grid, flat = grid, keys.ravel()
        first, second = _adjacent(*grid.shape, corners)
        joined = flat[first] == flat[second]
        roots, label = np.unique(union_find(grid.size, first[joined], second[joined]), return_inverse=True)
        self.label, self.count = label.reshape(grid.shape), len(roots)
        self.borders = np.append(first[~joined], second[~joined]), np.append(second[~joined], first[~joined])
        """Each pair of adjacent cells in different regions, both ways round."""
        self.palette = colour_counts(self.label, grid, self.count)
        self.cells, self.colour = self.palette.sum(1), self.palette.argmax(1)
        self.in_foreground: Mask = self.colour != background

        order, starts = label.argsort(kind="stable"), self.cells.cumsum() - self.cells
        places = np.stack(np.divmod(order, grid.shape[1]))
        self.least, self.most = np.minimum.reduceat(places, starts, 1), np.maximum.reduceat(places, starts, 1)
        self.sides = self.most - self.least + 1
        (down, right), (up, left) = places - self.least[:, label[order]], self.most[:, label[order]] - places
        turned = [(y, x) for y in (down, up) for x in (right, left)]
        codes = np.stack([y * 1024 + x for y, x in turned] + [x * 1024 + y for y, x in turned])
        self.shapes = np.add.reduceat(_scramble(codes), starts, 1)
        """(8, regions): a hash of the outline under each dihedral transform."""
        self.patterns = np.add.reduceat(_scramble(codes * 16 + grid.ravel()[order]), starts, 1)
        """Likewise, with the colours."""

    def copies(self, hashes: np.ndarray) -> Integers:
        _, kind, counts = np.unique(hashes * self.in_foreground, return_inverse=True, return_counts=True)
        return counts[kind]

    def box(self, region: int) -> tuple[slice, slice]:
        (top, left), (bottom, right) = self.least[:, region], self.most[:, region] + 1
        return np.s_[top:bottom, left:right]

    def best(self, scores: np.ndarray) -> int:
        """The foreground region with the highest score. The larger wins a tie."""
        return int(np.lexsort((self.cells, scores, self.in_foreground))[-1])

    def rank(self, scores: np.ndarray) -> Integers:
        return ranks(np.where(self.in_foreground, scores, np.inf))

    def spread(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.in_foreground, values, NONE)[self.label]

    def touching(self) -> Integers:
        """(regions, COLOURS): the cells of each colour along its border."""
        inner, outer = self.borders
        return colour_counts(self.label.ravel()[inner], self.grid.ravel()[outer], self.count)
