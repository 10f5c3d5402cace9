"""Features of a cell's own area, piece and object, of its place among the objects, and of those moved or copied."""

import numpy as np

from arcring.data.augmentation import dihedral_transform
from arcring.models.grid.grids import NONE
from arcring.task_networks.layers import (
    UPWARDS,
    Layers,
    Regions,
    box_of,
    colour_counts,
    commonest,
    ranks,
    rarest,
    read,
    without,
)
from arcring.tasks.task import Grid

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


def add_shapes(areas: Regions, pieces: Regions, objects: Regions, background: int, layers: Layers) -> None:
    _add_areas(areas, pieces, background, layers)
    for name, regions in (("piece", pieces), ("object", objects)):
        _add_outlines(name, regions, layers)
        _add_boxes(name, regions, layers)
    _add_objects(objects, layers)


def _add_areas(areas: Regions, pieces: Regions, background: int, layers: Layers) -> None:
    grid, label, touching = areas.grid, areas.label, areas.touching()
    is_inner = np.minimum(areas.least.T, np.subtract(grid.shape, 1) - areas.most.T).min(1) > 0
    around = pieces.label.ravel()[np.maximum(np.unique(label, return_index=True)[1] - grid.shape[1], 0)]
    is_hole = np.minimum(areas.least - pieces.least[:, around], pieces.most[:, around] - areas.most).min(0) > 0
    is_full, is_square = areas.cells == areas.sides.prod(0), areas.sides[0] == areas.sides[1]
    inside = colour_counts(around[is_hole], areas.colour[is_hole], pieces.count)
    by_colour = ranks(areas.colour * grid.size * 2 + areas.cells)
    same_colour = areas.colour[:, None] == np.arange(NONE)
    lowest = np.where(same_colour, by_colour[:, None], areas.count).min(0)[areas.colour]
    highest = np.where(same_colour, by_colour[:, None], 0).max(0)[areas.colour]
    foreign = without(touching, background)
    layers.colours |= {
        "area_border_colour": commonest(touching)[label],
        "area_commonest_neighbour": commonest(foreign)[label],
        "area_rarest_neighbour": rarest(foreign)[label],
        "enclosing_colour": np.where(is_hole, pieces.colour[around], NONE)[label],
        "enclosed_colour": pieces.spread(commonest(without(inside, background))),
    }
    layers.counts |= {
        "area_is_inner": is_inner[label],
        "area_is_rectangle": (is_full * (1 + is_square))[label],
        "area_parity": (areas.cells % 2)[label],
        "area_log_cells": np.log2(areas.cells).astype(int)[label],
        "area_neighbour_colours": (foreign > 0).sum(1)[label],
        "area_rank_in_colour_from_largest": (highest - by_colour)[label],
        "area_rank_in_colour_from_smallest": (by_colour - lowest)[label],
        "areas_of_colour": same_colour.sum(0)[grid],
        "piece_holes": pieces.spread(inside.sum(1)),
    }
    layers.add_by_colour("touches_area", (touching > 0)[label])
    inner, outer = (grid.ravel()[side] for side in areas.borders)
    contact = without(colour_counts(inner, outer, NONE), background)
    layers.colours["colour_neighbour"] = commonest(contact)[grid]
    largest = {"rectangle": areas.best(areas.cells * is_full), "hole": int((areas.cells * is_hole).argmax())}
    layers.crops |= {f"largest_{name}": grid[areas.box(region)] for name, region in largest.items()}


def _add_outlines(name: str, regions: Regions, layers: Layers) -> None:
    shapes, spread = regions.shapes, regions.spread
    outline = ranks(shapes.min(0) * regions.in_foreground)
    alike = colour_counts(outline, regions.colour, regions.count)[outline]
    mirrored = (regions.patterns[[1, 2]] == regions.patterns[0]).sum(0)
    layers.colours[f"{name}_twin_colour"] = spread(commonest(without(alike, regions.colour)))
    layers.counts |= {
        f"{name}_cells": spread(regions.cells),
        f"{name}_copies": spread(regions.copies(shapes[0])),
        f"{name}_turned_copies": spread(regions.copies(shapes.min(0))),
        f"{name}_rank_from_largest": spread(regions.rank(-regions.cells)),
        f"{name}_rank_from_smallest": spread(regions.rank(regions.cells)),
        f"{name}_mirror_symmetries": spread(mirrored),
    }
    choices = {
        "largest": regions.cells,
        "smallest": -regions.cells,
        "widest": regions.sides.prod(0),
        "odd": -regions.copies(regions.patterns[0]),
        "commonest": regions.copies(regions.patterns[0]),
    }
    if name == "object":
        choices |= {
            "symmetric": mirrored,
            "asymmetric": -mirrored,
            "most_colours": (regions.palette > 0).sum(1),
            "most_marked": regions.cells - regions.palette.max(1),
            "least_marked": regions.palette.max(1) - regions.cells,
            "with_rarest": regions.palette.take(_rarest_colour(regions), 1, mode="clip"),
        }
    for choice, scores in choices.items():
        region = regions.best(scores)
        layers.crops[f"{name}_{choice}"] = regions.grid[regions.box(region)]
        if name == "piece":
            layers.colours[f"{name}_{choice}_colour"] = int(regions.colour[region])


def _add_boxes(name: str, regions: Regions, layers: Layers) -> None:
    """A cell belongs to the smallest bounding box that holds it."""
    grid, owner = regions.grid, np.full(regions.grid.shape, -1)
    for region in np.argsort(-regions.sides.prod(0), kind="stable"):
        if regions.in_foreground[region] and regions.cells[region] > 1:
            owner[regions.box(region)] = region
    row, column = np.mgrid[: len(grid), : len(grid.T)]
    (top, left), (bottom, right) = regions.least[:, owner], regions.most[:, owner]

    def boxed(values: np.ndarray) -> np.ndarray:
        return np.where(owner < 0, NONE, values)

    margins = {"up": row - top, "down": bottom - row, "left": column - left, "right": right - column}
    layers.colours[f"{name}_box_colour"] = boxed(regions.colour[owner])
    layers.counts[f"{name}_box_depth"] = boxed(np.minimum.reduce(list(margins.values())))
    if name == "object":
        layers.colours["object_flipped_vertical"] = boxed(read(grid, top + bottom - row, column))
        layers.colours["object_flipped_horizontal"] = boxed(read(grid, row, left + right - column))
        layers.counts |= {f"box_margin_{side}": boxed(margins[side]) for side in UPWARDS}
        layers.counts["box_half_vertical"] = boxed(np.abs(margins["up"] - margins["down"]) // 2)
        layers.counts["box_half_horizontal"] = boxed(np.abs(margins["left"] - margins["right"]) // 2)


def _add_objects(objects: Regions, layers: Layers) -> None:
    palette, marks = objects.palette, objects.cells - objects.palette.max(1)
    layers.colours |= {
        "object_commonest_colour": objects.spread(objects.colour),
        "object_rarest_colour": objects.spread(rarest(palette)),
    }
    layers.counts |= {
        "object_colours": objects.spread((palette > 0).sum(1)),
        "object_marks": objects.spread(marks),
        "object_rank_by_marks": objects.spread(objects.rank(-marks)),
    }
    layers.add_by_colour("in_object", (palette * objects.in_foreground[:, None] > 0)[objects.label])
    is_pair = ((palette > 0).sum(1) == 2) & objects.in_foreground
    together = (palette[is_pair].T > 0) / objects.cells[is_pair] @ (palette[is_pair] > 0)
    layers.colours["colour_partner"] = commonest(without(together, np.arange(NONE)))[objects.grid]
    layers.crops["object_widest_inside"] = _inside(objects.grid[objects.box(objects.best(objects.sides.prod(0)))])
    layers.crops["rarest_colour_inside"] = _inside(objects.grid[box_of(objects.grid == _rarest_colour(objects))])


def _rarest_colour(regions: Regions) -> int:
    return int(rarest(regions.palette[regions.in_foreground].sum(0)))


def _inside(grid: Grid) -> Grid:
    return grid[1:-1, 1:-1] if min(grid.shape) > 2 else grid
