"""What the analyses of one grid share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from arcring.data.augmentation import COLOURS
from arcring.data.grids import NONE, Integers, Mask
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
