"""A grid as panels between lines of one colour."""

from typing import NamedTuple

import numpy as np

from arcring.data.augmentation import COLOURS
from arcring.data.grids import NONE, Integers, Mask
from arcring.data.structure.layers import (
    UPWARDS,
    Layers,
    background_of,
    commonest,
    first_above,
    one_hot,
    ranks,
    without,
)
from arcring.tasks.task import Grid


class Bands(NamedTuple):
    """The runs of rows, or of columns, between the lines."""

    starts: Integers
    sizes: Integers
    band: Integers  # (rows,)
    offset: Integers  # (rows,)

    @classmethod
    def between(cls, is_line: Mask) -> "Bands":
        edges = np.flatnonzero(np.diff(np.concatenate([[True], is_line, [True]])))
        starts, sizes, rows = edges[::2], edges[1::2] - edges[::2], np.arange(len(is_line))
        band = (starts.searchsorted(rows, "right") - 1).clip(0)
        return cls(starts, sizes, band, (rows - starts[band]).clip(0, sizes.max() - 1))


def _lines(grid: Grid, background: int) -> tuple[Mask, Mask]:
    """The rows and columns that divide the grid. Those of the background count only if no other colour has any."""
    planes = one_hot(grid)
    rows, columns = (planes.min(axis) & ~planes.min((0, 1)) for axis in (1, 0))
    runs = sum((each[1:] & ~each[:-1]).sum(0) for each in (rows, columns))
    colour = np.argmax(np.where(np.arange(COLOURS) == background, 0.5, runs))
    return rows[:, colour], columns[:, colour]


def add_panels(grid: Grid, background: int, layers: Layers) -> None:
    line_rows, line_columns = _lines(grid, background)
    rows, columns, on_line = Bands.between(line_rows), Bands.between(line_columns), line_rows[:, None] | line_columns
    place = (rows.band[:, None], columns.band, rows.offset[:, None], columns.offset)
    panels = np.full((len(rows.sizes), len(columns.sizes), rows.sizes.max(), columns.sizes.max()), NONE, np.uint8)
    panels[tuple(np.broadcast_to(each, grid.shape)[~on_line] for each in place)] = grid[~on_line]
    if not (panels == background).any():
        background = background_of(panels)

    def spread(values: np.ndarray) -> np.ndarray:
        """To the grid's cells, from a value for each panel or for each of their cells."""
        values = values[:, :, None, None] if values.ndim == 2 else values
        return np.where(on_line, NONE, np.broadcast_to(values, panels.shape)[place])

    def or_background(colours: np.ndarray) -> Grid:
        return np.where(colours == NONE, background, colours).astype(np.uint8)

    planes = without(one_hot(panels), background)
    by_panel, by_offset = planes.sum((2, 3)), planes.sum((0, 1))
    cells, colour, overlay = by_panel.sum(2), or_background(commonest(by_panel)), or_background(commonest(by_offset))
    flat = panels.reshape(cells.size, -1)
    _, pattern, repeats = np.unique(flat, axis=0, return_inverse=True, return_counts=True)
    copies = repeats[pattern].reshape(cells.shape)
    fullest = np.unravel_index(cells.argmax(), cells.shape)
    layers.colours |= {
        "panel_colour": spread(colour),
        "panels_overlaid": spread(overlay[None, None]),
        "panels_vote": spread(commonest(one_hot(panels).sum((0, 1)))[None, None]),
        "fullest_panel": spread(panels[fullest][None, None]),
    }
    layers.counts |= {
        "panel_cells": spread(cells),
        "panel_colours": spread((by_panel > 0).sum(2)),
        "panel_copies": spread(copies),
        "panel_rank_from_fullest": spread(ranks(-cells)),
        "panel_rank_from_emptiest": spread(ranks(cells)),
        "panels_filled_here": spread(by_offset.sum(2)[None, None]),
    }
    layers.add_by_colour("in_panel", np.where(on_line[..., None], 0, by_panel[place[:2]] > 0))
    for name, (turn, back) in UPWARDS.items():
        turned = turn(panels)
        layers.colours[f"panel_next_{name}"] = spread(back(first_above(turned, turned != NONE)))
        layers.colours[f"panel_seen_{name}"] = spread(back(first_above(turned, turn(planes.sum(4) > 0))))
        layers.counts[f"panels_{name}"] = spread(back(np.indices(turned.shape[:2])[0]))

    layers.crops |= {"panel_colours": colour, "panels_overlaid": overlay}
    choices = {"fullest": cells, "emptiest": -cells, "odd": -copies, "most_colours": (by_panel > 0).sum(2)}
    for name, scores in choices.items():
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        layers.crops[f"panel_{name}"] = panels[row, column, : rows.sizes[row], : columns.sizes[column]]
