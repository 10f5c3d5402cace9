"""Features that depend on the answer's shape: ways to lay the input over it, and a cell's place in it."""

import numpy as np

from arcring.data.grids import NONE, Integers
from arcring.data.structure.layers import box_of, colour_counts, commonest, one_hot, read, without
from arcring.tasks.task import Grid

Planes = dict[str, np.ndarray]

REACH = 3
NEAR = [(down, right) for down in range(-2, 3) for right in range(-2, 3) if down or right]
NEAR += [(-REACH, 0), (0, -REACH), (0, REACH), (REACH, 0)]


def tiled(values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return values[np.arange(shape[0]) % values.shape[0]][:, np.arange(shape[1]) % values.shape[1]]


def mapped(grid: Grid, completed: Grid, background: int, shape: tuple[int, int]) -> tuple[Planes, Planes]:
    """Colours and counts, each of which broadcasts to `shape`."""
    (height, width), (rows, columns), (row, column) = grid.shape, shape, np.indices(shape)
    foreground = grid[box_of(grid != background)]
    frequencies = without(np.bincount(grid.ravel(), minlength=NONE), background)
    by_frequency = np.argsort(-frequencies, kind="stable")
    ranked = np.append(np.where(frequencies[by_frequency] > 0, by_frequency, NONE), NONE)
    colours: Planes = {
        "periodic": tiled(completed[: _period(completed), : _period(completed.T)], shape),
        "centred": grid[_centred(row, rows, height), _centred(column, columns, width)],
        "mirror_tiled": _mirror_tiled(grid, row, column),
        "tile_place": read(grid, row // height, column // width),
        "nearest_corner": grid[(2 * row >= rows) * (height - 1), (2 * column >= columns) * (width - 1)],
        "foreground_stretched": foreground[row * len(foreground) // rows, column * foreground.shape[1] // columns],
        "foreground_flipped_vertically": tiled(foreground[::-1], shape),
        "foreground_flipped_horizontally": tiled(foreground[:, ::-1], shape),
        "foreground_mirror_tiled": _mirror_tiled(foreground, row, column),
        "colour_ranked_by_row": ranked.take(row, mode="clip"),
        "colour_ranked_by_column": ranked.take(column, mode="clip"),
        "top_left": grid[0, 0],
        "top_right": grid[0, -1],
        "bottom_left": grid[-1, 0],
        "bottom_right": grid[-1, -1],
        "centre": grid[height // 2, width // 2],
    }
    canvas = np.pad(tiled(grid, shape), REACH, constant_values=NONE)
    for down, right in NEAR:
        if max(abs(down), abs(right)) > 1:
            colours[f"near_{down}_{right}"] = canvas[REACH + down :, REACH + right :][:rows, :columns]
        else:  # Unless the input is tiled, these would repeat the input's own neighbours.
            is_tiled = rows > height or columns > width
            near = canvas[REACH + down :, REACH + right :][:rows, :columns]
            colours[f"near_{down}_{right}"] = near if is_tiled else np.array(NONE)

    # The input as tiles of the answer's shape, and as one block for each of the answer's cells.
    tops, lefts = np.meshgrid(_tile_starts(height, rows), _tile_starts(width, columns), indexing="ij")
    tiles = read(grid, tops.reshape(-1, 1, 1) + row, lefts.reshape(-1, 1, 1) + column)
    in_tiles = without(one_hot(tiles).sum(0), background)
    block = (np.arange(height) * rows // height)[:, None] * columns + np.arange(width) * columns // width
    in_block = colour_counts(block, grid, rows * columns).reshape(rows, columns, -1)
    colours |= {f"tile_{number}": tiles[number] if number < len(tiles) else np.array(NONE) for number in (1, 2, 3)}
    colours["tiles_overlaid"] = commonest(in_tiles)
    colours["block_colour"], colours["block_vote"] = commonest(without(in_block, background)), commonest(in_block)
    margins = {"top": row, "left": column, "bottom": rows - 1 - row, "right": columns - 1 - column}
    counts: Planes = {f"from_{side}": margin for side, margin in margins.items()} | {
        "from_edge": np.minimum.reduce(list(margins.values())),
        "tiles_filled": in_tiles.sum(2),
        "block_filled": without(in_block, background).sum(2),
        "row_parity": row % 2,
        "column_parity": column % 2,
        "row_third": row % 3,
        "column_third": column % 3,
        "chequer": (row + column) % 2,
        "on_diagonals": (row == column) + 2 * (row + column == columns - 1),
        "on_centre_lines": (2 * row == rows - 1) + 2 * (2 * column == columns - 1),
        "vertical_half": 1 + np.sign(2 * row - rows + 1),
        "horizontal_half": 1 + np.sign(2 * column - columns + 1),
        "input_is_tall": 1 + np.sign(height - width),
    }
    return colours, counts


def _period(grid: Grid) -> int:
    return next((step for step in range(1, len(grid)) if np.array_equal(grid[step:], grid[:-step])), len(grid))


def _centred(place: Integers, answer_side: int, input_side: int) -> Integers:
    return (place - (answer_side - input_side) // 2).clip(0, input_side - 1)


def _mirror_tiled(grid: Grid, row: Integers, column: Integers) -> Grid:
    down, right = (place % (2 * side) for place, side in zip((row, column), grid.shape, strict=True))
    return grid[np.minimum(down, 2 * len(grid) - 1 - down), np.minimum(right, 2 * grid.shape[1] - 1 - right)]


def _tile_starts(whole: int, part: int) -> Integers:
    """Of the parts that make up the whole, with or without a line between them. Otherwise there is one."""
    step = next((part + gap for gap in (0, 1) if (whole + gap) % (part + gap) == 0), whole)
    return np.arange(0, whole, step)
