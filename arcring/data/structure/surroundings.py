"""What lies near a cell, and along its row, its column and its diagonals."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from arcring.data.grids import NONE
from arcring.data.structure.layers import (
    AXES,
    UPWARDS,
    Layers,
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
