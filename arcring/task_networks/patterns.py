"""Features of the whole grid: its symmetries, its panels between lines of one colour, and what lies around a cell."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from arcring.data.augmentation import COLOURS, dihedral_transform
from arcring.models.grid.grids import NONE, Integers, Mask
from arcring.task_networks.layers import (
    AXES,
    UPWARDS,
    Layers,
    background_of,
    box_of,
    commonest,
    first_above,
    one_hot,
    ranks,
    rarest,
    read,
    without,
)
from arcring.tasks.task import Grid

MOST_SYMMETRIES = 24
VOTERS = 12


class Overlays:
    """The grid against each dihedral transform of itself, at every shift. Arrays end in (8, shifts, shifts)."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.side = grid, max(grid.shape)
        self.colours, self.counts = np.unique(grid, return_counts=True)
        self.shifts = np.fft.fftfreq(2 * self.side, 1 / (2 * self.side)).round().astype(int)
        shape = (2 * self.side, 2 * self.side)
        turned = (dihedral_transform(grid, number) for number in range(8))
        spectra = np.stack([np.fft.rfft2(each == self.colours[:, None, None], shape) for each in turned], 1)
        whole = spectra.sum(0, keepdims=True)

        def correlate(each: np.ndarray) -> Integers:
            return np.fft.irfft2(each[:, :1] * each.conj(), shape).round().astype(np.int32)

        self.equal = correlate(spectra)
        """For each colour, the cells where both have it."""
        self.neither = correlate(whole - spectra)
        """For each colour, the cells that overlap and where neither has it."""
        self.overlap = correlate(whole)[0]
        self.all_equal = self.equal.sum(0)

    def image(self, values: np.ndarray, place: int) -> np.ndarray:
        """What the overlay at this flat index puts on each cell."""
        number, down, right = np.unravel_index(place, self.overlap.shape)
        rows, columns = np.indices(self.grid.shape)
        return read(dihedral_transform(values, int(number)), rows - self.shifts[down], columns - self.shifts[right])


def _best(scores: np.ndarray, count: int) -> list[int]:
    """The flat indices of the highest positive scores, without the identity."""
    places = 1 + np.flatnonzero(scores.ravel()[1:] > 0)
    return places[np.argsort(-scores.ravel()[places], kind="stable")[:count]].tolist()


def add_symmetries(grid: Grid, background: int, layers: Layers) -> None:
    overlays = Overlays(grid)
    plain = int(overlays.colours.searchsorted(background))
    agreeing = overlays.all_equal - overlays.equal[plain]
    fit = 2 * agreeing - overlays.neither[plain] + overlays.overlap / (2 * grid.size)  # The overlap breaks ties.
    number, down, right = np.ix_(np.arange(8), overlays.shifts, overlays.shifts)
    height, width = grid.shape
    kinds = {
        "mirror_horizontal": (number == 1) & (down == 0),
        "mirror_vertical": (number == 2) & (right == 0),
        "half_turn": number == 3,
        "mirror_diagonal": (number == 4) & (down == -right),
        "quarter_turn_anticlockwise": number == 5,
        "quarter_turn_clockwise": number == 6,
        "mirror_antidiagonal": (number == 7) & (down - right == height - width),
    }
    for name, kind in kinds.items():
        layers.colours[name] = overlays.image(grid, int(np.where(kind, fit, -np.inf).argmax()))

    voters = _best(2 * agreeing - (overlays.overlap - overlays.all_equal), VOTERS)
    votes = one_hot(np.stack([grid, *(overlays.image(grid, place) for place in voters)])).sum(0)
    layers.colours["symmetry_vote"] = commonest(2 * votes + one_hot(grid))

    hidden, completed = _complete(overlays)
    layers.colours["completed"] = completed
    layers.crops["completed_part"] = completed[box_of(grid == hidden)]
    for name, (turn, back) in AXES.items():
        layers.colours[f"continued_{name}"] = back(_continue_columns(turn(grid), background))


def _complete(overlays: Overlays) -> tuple[int, Grid]:
    """The colour without which the grid has most exact symmetries, and the grid with that colour filled in by them."""
    best, hidden, symmetries = 0, NONE, []
    for index, colour in enumerate(overlays.colours):
        others = np.where(overlays.colours == colour, 0, overlays.counts)
        agreeing = overlays.all_equal - overlays.equal[index]
        evidence = agreeing - overlays.equal[others.argmax()]  # The commonest colour agrees by chance.
        is_exact = (agreeing == overlays.neither[index]) & (evidence >= max(3, (others.sum() - others.max()) / 8))
        places = _best(evidence * is_exact, MOST_SYMMETRIES)
        if (support := evidence.ravel()[places].sum()) > best:
            best, hidden, symmetries = support, int(colour), places
    completed = np.where(overlays.grid == hidden, NONE, overlays.grid)
    unknown = completed.size
    while 0 < (now := int(np.count_nonzero(completed == NONE))) < unknown:
        unknown = now
        for place in symmetries:
            completed = np.where(completed == NONE, overlays.image(completed, place), completed)
    return hidden, np.where(completed == NONE, overlays.grid, completed).astype(np.uint8)


def _continue_columns(grid: Grid, background: int) -> Grid:
    """Each column's stretch from its first to its last foreground cell, repeated at its shortest period."""
    foreground, rows = grid != background, np.arange(len(grid))[:, None]
    first, end = foreground.argmax(0), len(grid) - foreground[::-1].argmax(0)
    period = end - first
    for step in range(len(grid) - 1, 0, -1):
        differs = (grid[step:] != grid[:-step]) & (rows[:-step] >= first) & (rows[step:] < end)
        period = np.where(~differs.any(0) & (step < end - first), step, period)
    return np.take_along_axis(grid, first + (rows - first) % period, 0)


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


def add_surroundings(grid: Grid, background: int, layers: Layers) -> None:
    _add_lines(grid, background, layers)
    _add_nearest(grid, background, layers)
    planes = one_hot(grid)
    near = sliding_window_view(np.pad(planes, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1)).sum((3, 4))
    layers.colours["local_vote"] = commonest(2 * near + planes)
    layers.counts["foreground_neighbours"] = without(near - planes, background).sum(2)
    layers.counts["largest_square"] = _largest_square(grid)
    layers.add_by_colour("adjacent", near > planes)
    boxes = np.zeros_like(planes)
    for colour in np.unique(grid):
        boxes[(*box_of(grid == colour), colour)] = True
    layers.add_by_colour("box", boxes)
    layers.colours["colour_box"] = rarest(boxes * without(planes.sum((0, 1)), background))


def _add_lines(grid: Grid, background: int, layers: Layers) -> None:
    runs, seen = {}, {}
    for name, (turn, back) in UPWARDS.items():
        turned = turn(grid)
        rows, foreground = np.arange(len(turned))[:, None], turned != background
        changes = np.concatenate([np.ones_like(foreground[:1]), turned[1:] != turned[:-1]])
        start = np.maximum.accumulate(rows * changes)
        runs[name], seen[name] = back(rows - start), back(first_above(turned, foreground))
        beyond = np.take_along_axis(first_above(turned, foreground), start, 0)
        fallen = np.take_along_axis(turned, np.argsort(~foreground, 0, kind="stable"), 0)
        farthest = np.take_along_axis(turned, foreground.argmax(0)[None], 0)
        layers.colours |= {
            f"beyond_{name}": back(beyond),
            f"fallen_{name}": back(fallen),
            f"edge_{name}": back(np.broadcast_to(turned[:1], turned.shape)),
            f"farthest_{name}": back(np.broadcast_to(farthest, turned.shape)),
        }
        layers.add_by_colour(f"lies_{name}", back(one_hot(turned).cumsum(0) > one_hot(turned)))
        gap = rows - np.maximum.accumulate(rows * foreground)
        layers.counts[f"gap_parity_{name}"] = back(np.where(foreground.cumsum(0), gap % 2, NONE))
        layers.colours[f"reflected_{name}"] = back(read(turned, 2 * start - 1 - rows, np.arange(turned.shape[1])))
        layers.counts[f"run_{name}"] = runs[name]
        layers.counts[f"run_parity_{name}"] = runs[name] % 2
        layers.counts[f"crossings_{name}"] = back((changes & foreground).cumsum(0))
    for (name, (turn, back)), (one, other) in zip(AXES.items(), [("up", "down"), ("left", "right")], strict=True):
        turned = turn(grid)
        counts = one_hot(turned).sum(0, keepdims=True)
        layers.colours[f"between_{name}"] = np.where(seen[one] == seen[other], seen[one], NONE)
        layers.colours[f"line_vote_{name}"] = back(np.broadcast_to(commonest(counts), turned.shape))
        layers.colours[f"line_rarest_{name}"] = back(np.broadcast_to(rarest(without(counts, background)), turned.shape))
        layers.add_by_colour(f"in_line_{name}", back(np.broadcast_to(counts > 0, (*turned.shape, NONE))))
        filled = without(counts, background).sum(2)
        for order, sign in (("fullest", -1), ("emptiest", 1)):
            rank = np.where(filled > 0, ranks(np.where(filled > 0, sign * filled, np.inf)), NONE)
            layers.counts[f"line_rank_from_{order}_{name}"] = back(np.broadcast_to(rank, turned.shape))
        lean = runs[one] - runs[other]
        layers.counts[f"run_centre_{name}"] = np.abs(lean) // 2
        layers.counts[f"run_length_{name}"] = runs[one] + runs[other] + 1
    for name, step in (("diagonal", 1), ("antidiagonal", -1)):
        row, column = np.indices(grid.shape)
        line = (column - row + len(grid) - 1) if step == 1 else (column + row)
        sheared = np.full((len(grid), sum(grid.shape) - 1), background, np.uint8)
        sheared[row, line] = grid
        before, after = (first_above(sheared[::way], sheared[::way] != background)[::way] for way in (1, -1))
        layers.colours[f"between_{name}"] = np.where(before == after, before, NONE)[row, line]
        layers.colours[f"line_colour_{name}"] = commonest(without(one_hot(sheared).sum(0), background))[line]


def _add_nearest(grid: Grid, background: int, layers: Layers) -> None:
    """The nearest cell of each other foreground colour, by steps along rows and columns and by a king's moves."""
    planes, far = without(one_hot(grid), background).astype(bool), np.int16(2 * max(grid.shape))
    down, across = (np.abs(np.subtract.outer(*[np.arange(side, dtype=np.int16)] * 2)) for side in grid.shape)
    in_column = np.where(planes[None], down[:, :, None, None], far).min(1)[:, None]  # (rows, 1, columns, colours)
    steps, moves = (join(in_column, across[None, :, :, None]).min(2) for join in (np.add, np.maximum))
    steps, moves = (np.where(one_hot(grid), far, each) for each in (steps, moves))
    least = steps.min(2, keepdims=True)
    is_alone = ((steps == least).sum(2) == 1) & (least[..., 0] < far)
    layers.colours["nearest_colour"] = np.where(is_alone, steps.argmin(2), NONE)
    layers.counts |= {
        "steps_to_nearest": least[..., 0],
        "moves_to_nearest": moves.min(2),
        "moves_to_nearest_parity": moves.min(2) % 2,
    }
    layers.add_by_colour("moves", np.minimum(moves, 4))
    scarce = rarest(planes.sum((0, 1)))
    layers.counts["moves_to_rarest"] = NONE if scarce == NONE else np.where(grid == scarce, 0, moves[..., scarce])


def _largest_square(grid: Grid) -> np.ndarray:
    """The side of the largest square of one colour that holds the cell."""
    largest, corners = np.ones(grid.shape, np.uint8), grid
    for side in range(2, min(*grid.shape, NONE) + 1):
        first = corners[:-1, :-1]
        same = (first == corners[1:, :-1]) & (first == corners[:-1, 1:]) & (first == corners[1:, 1:])
        corners = np.where(same, first, NONE)
        if (corners == NONE).all():
            break
        covered = np.pad(corners != NONE, side - 1)
        for axis in (0, 1):
            covered = sliding_window_view(covered, side, axis).max(-1)
        largest[covered] = side
    return largest
