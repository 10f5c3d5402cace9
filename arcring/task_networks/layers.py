"""What the analyses of one grid share: its layers of features, small helpers, and its connected regions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from arcring.data.augmentation import COLOURS
from arcring.models.grid.grids import NONE, Integers, Mask
from arcring.models.grid.objects import union_find
from arcring.tasks.task import Grid

UPWARDS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], Callable[[np.ndarray], np.ndarray]]] = {
    "up": (lambda x: x, lambda x: x),
    "down": (lambda x: x[::-1], lambda x: x[::-1]),
    "left": (lambda x: x.swapaxes(0, 1), lambda x: x.swapaxes(0, 1)),
    "right": (lambda x: x.swapaxes(0, 1)[::-1], lambda x: x[::-1].swapaxes(0, 1)),
}
"""For each direction, the transform that makes it point up, and the inverse."""
AXES = {"vertical": UPWARDS["up"], "horizontal": UPWARDS["left"]}


@dataclass
class Layers:
    """Features by name. A colour or a count has the grid's shape, or is one value for all cells.

    One that has a direction names it in its last word, so that `analysis.py` can rotate and reflect it.
    """

    colours: dict[str, np.ndarray | int] = field(default_factory=dict)
    counts: dict[str, np.ndarray | int] = field(default_factory=dict)
    crops: dict[str, Grid] = field(default_factory=dict)

    def add_by_colour(self, name: str, values: np.ndarray) -> None:
        """A count for each colour, along the last axis."""
        self.counts |= {f"colour_{colour}_{name}": values[..., colour] for colour in range(COLOURS)}


def background_of(grid: np.ndarray) -> int:
    """The commonest colour, but black if that has a fifth of the cells and no colour has half."""
    counts = np.bincount(grid.ravel(), minlength=COLOURS)[:COLOURS]
    return 0 if 5 * counts[0] >= counts.sum() >= 2 * counts.max() else int(counts.argmax())


def colour_counts(groups: Integers, colours: np.ndarray, count: int) -> Integers:
    """(count, COLOURS): how often each group has each colour. NONE is not counted."""
    keys = groups.astype(np.intp) * (NONE + 1) + colours
    return np.bincount(keys.ravel(), minlength=count * (NONE + 1)).reshape(count, NONE + 1)[:, :COLOURS]


def commonest(counts: np.ndarray) -> Integers:
    return np.where(counts.any(-1), counts.argmax(-1), NONE)


def rarest(counts: np.ndarray) -> Integers:
    return np.where(counts.any(-1), np.where(counts > 0, counts, np.inf).argmin(-1), NONE)


def without(counts: np.ndarray, colour: int | np.ndarray) -> np.ndarray:
    return counts * (np.arange(COLOURS) != np.asarray(colour)[..., None])


def one_hot(grid: np.ndarray) -> Mask:
    return grid[..., None] == np.arange(COLOURS)


def ranks(values: np.ndarray) -> Integers:
    """From 0 for the least. Equal values share a rank."""
    return np.unique(values, return_inverse=True)[1].reshape(values.shape)


def box_of(mask: Mask) -> tuple[slice, slice]:
    """The whole grid if the mask is empty."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if len(rows) else np.s_[:, :]


def read(grid: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """NONE outside the grid."""
    height, width = grid.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return np.where(inside, grid.ravel().take(rows * width + columns, mode="clip"), NONE)


def first_above(values: np.ndarray, wanted: Mask) -> np.ndarray:
    """The nearest wanted value before each place along the first axis, or NONE."""
    places = np.arange(1, len(values) + 1).reshape(-1, *[1] * (values.ndim - 1))
    last = np.maximum.accumulate(places * wanted)
    padded = np.concatenate([np.full_like(values[:1], NONE), values])
    return np.take_along_axis(padded, np.concatenate([np.zeros_like(last[:1]), last[:-1]]), 0)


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
    """The sets of adjacent cells with equal `keys`. Arrays have an entry for each region.

    An area is joined at edges and has one colour, the background included. A piece is joined at corners too, and has
    one foreground colour. An object is joined at corners too, and has any foreground colours.
    """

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
