"""Where a cell lies among the objects, and what it would be if they were moved or copied."""

import numpy as np

from arcring.data.augmentation import dihedral_transform
from arcring.data.grids import NONE
from arcring.data.structure.layers import (
    Layers,
    rarest,
    read,
)
from arcring.data.structure.regions import Regions

MOST_COPIES = 16
"""A grid with more objects than this is not completed."""


def add_placements(pieces: Regions, objects: Regions, background: int, layers: Layers) -> None:
    _add_nearest(pieces, objects, layers)
    _add_slides(objects, background, layers)
    layers.colours["object_completed"] = _complete_objects(objects, background)


def _add_nearest(pieces: Regions, objects: Regions, layers: Layers) -> None:
    """Of the object whose box is nearest, and for a foreground cell, of the nearest other piece."""
    grid, places = objects.grid, np.indices(objects.grid.shape)

    def gaps(regions: Regions, least: np.ndarray, most: np.ndarray) -> np.ndarray:
        apart = np.maximum(regions.least - most[..., None], least[..., None] - regions.most).clip(0)
        return np.where(regions.in_foreground, apart.sum(-2), grid.size)

    cells = np.moveaxis(places, 0, -1)
    owner = np.where(objects.in_foreground[objects.label], objects.label, gaps(objects, cells, cells).argmin(2))
    least, most, whole = objects.least[:, owner], objects.most[:, owner], objects.best((objects.palette > 0).sum(1))
    beyond = {"up": least[0] - places[0], "left": least[1] - places[1]}
    beyond |= {"down": places[0] - most[0], "right": places[1] - most[1]}
    layers.counts |= {f"beyond_nearest_{side}": (each + 2).clip(0) for side, each in beyond.items()}
    layers.counts["nearest_cells"] = objects.cells[owner]
    layers.counts["nearest_rank_from_largest"] = objects.rank(-objects.cells)[owner]
    layers.colours["nearest_commonest_colour"] = objects.colour[owner]
    layers.colours["nearest_rarest_colour"] = rarest(objects.palette)[owner]
    centre = (objects.least[:, whole] + objects.most[:, whole])[:, None, None]
    model = np.where(objects.label == whole, grid, NONE)
    layers.colours["fullest_object_here"] = read(model, *(places + (centre - least - most) // 2))
    mirrored = np.where(places < least, 2 * least - 1 - places, np.where(places > most, 2 * most + 1 - places, places))
    layers.colours["nearest_mirrored"] = read(grid, *mirrored)
    layers.colours["nearest_repeated"] = read(grid, *(least + (places - least) % (most - least + 1)))

    apart = gaps(pieces, pieces.least.T, pieces.most.T)
    other = np.where(pieces.colour == pieces.colour[:, None], grid.size, apart)
    nearest = np.where(other.min(1) < grid.size, pieces.colour[other.argmin(1)], NONE)
    layers.colours["piece_nearest_colour"] = pieces.spread(nearest)


def _add_slides(objects: Regions, background: int, layers: Layers) -> None:
    """The grid with every object moved to the edge of the grid."""
    rows, columns = np.nonzero(objects.in_foreground[objects.label])
    owner, (height, width) = objects.label[rows, columns], objects.grid.shape
    (top, left), (bottom, right) = objects.least[:, owner], objects.most[:, owner]
    moves = {"up": (-top, 0), "down": (height - 1 - bottom, 0), "left": (0, -left), "right": (0, width - 1 - right)}
    for name, (down, across) in moves.items():
        moved = np.full_like(objects.grid, background)
        moved[rows + down, columns + across] = objects.grid[rows, columns]
        layers.colours[f"objects_moved_{name}"] = moved


def _complete_objects(objects: Regions, background: int) -> np.ndarray:
    """The grid with the fullest object laid over each smaller one that is a part of it, turned if need be."""
    grid, whole = objects.grid, objects.best((objects.palette > 0).sum(1))
    model = np.where(objects.label == whole, grid, NONE)[objects.box(whole)]
    completed, parts = grid.copy(), np.flatnonzero(objects.in_foreground & (objects.cells < objects.cells[whole]))
    turned = [dihedral_transform(model, number) for number in range(8)]
    for part in parts if len(parts) <= MOST_COPIES and model.size <= grid.size // 2 else ():
        rows, columns = np.nonzero(objects.label == part)
        colours, best = grid[rows, columns], None
        for number, each in enumerate(turned):
            down, right = np.nonzero(each == colours[0])
            down, right = rows[0] - down, columns[0] - right
            fits = (read(each, rows - down[:, None], columns - right[:, None]) == colours).all(1)
            if fits.any():
                ys, xs = np.nonzero(each != NONE)
                under = read(grid, ys + down[fits, None], xs + right[fits, None])
                agree = under == each[ys, xs]
                scores = agree.sum(1) - (~agree & (under != background)).sum(1)
                if best is None or scores.max() > best[0]:
                    best = scores.max(), number, down[fits][scores.argmax()], right[fits][scores.argmax()]
        if best is not None:
            row, column = np.indices(grid.shape)
            laid = read(turned[best[1]], row - best[2], column - best[3])
            completed = np.where((laid != NONE) & (completed == background), laid, completed)
    return completed
