"""All features of one input grid, computed once and then rotated or reflected for each view."""

from functools import cache

import numpy as np

from arcring.data.augmentation import dihedral_transform
from arcring.data.grids import NONE
from arcring.data.structure.layers import Layers, background_of
from arcring.data.structure.panels import add_panels
from arcring.data.structure.placement import add_placements
from arcring.data.structure.regions import Regions
from arcring.data.structure.shapes import add_shapes
from arcring.data.structure.surroundings import add_surroundings
from arcring.data.structure.symmetry import add_symmetries
from arcring.tasks.task import Grid

_HANDED = ("clockwise", "anticlockwise")
SWAPS = {
    4: [("up", "left"), ("down", "right"), ("vertical", "horizontal"), _HANDED],
    2: [("up", "down"), ("diagonal", "antidiagonal"), _HANDED],
    1: [("left", "right"), ("diagonal", "antidiagonal"), _HANDED],
}
"""The directions that each bit of a dihedral transform exchanges, in the order of undoing it."""


class Analysis:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.background, layers = grid, background_of(grid), Layers()
        areas, pieces = (Regions(grid, grid, corners, self.background) for corners in (False, True))
        objects = Regions(grid, grid != self.background, True, self.background)
        for add in (add_symmetries, add_panels, add_surroundings):
            add(grid, self.background, layers)
        add_shapes(areas, pieces, objects, self.background, layers)
        add_placements(pieces, objects, self.background, layers)
        self.colour_names, self.count_names, self.crops = tuple(layers.colours), tuple(layers.counts), layers.crops
        self._values = np.empty((len(layers.colours) + len(layers.counts), *grid.shape), np.uint8)
        for plane, values in zip(self._values, [*layers.colours.values(), *layers.counts.values()], strict=True):
            plane[:] = np.minimum(values, NONE)

    def viewed(self, dihedral: int) -> np.ndarray:
        """(rows, columns, features): the colours and then the counts, as the transformed grid would have them."""
        order = _order(self.colour_names + self.count_names, dihedral)
        return dihedral_transform(np.moveaxis(self._values[order], 0, 2), dihedral)


@cache
def _order(names: tuple[str, ...], dihedral: int) -> list[int]:
    """For each feature of the transformed grid, the place of the original's feature that it equals."""

    def original(name: str) -> str:
        *stem, direction = name.split("_")
        for bit, pairs in SWAPS.items():
            if dihedral & bit:
                direction = dict([*pairs, *(pair[::-1] for pair in pairs)]).get(direction, direction)
        return "_".join([*stem, direction])

    return [names.index(original(name)) for name in names]
