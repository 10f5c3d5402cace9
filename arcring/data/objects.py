"""A grid as figures on a background: what each cell sees, how large things are, and the parts that stand out.

The background is the colour of more than half of the cells, or else black. A patch is cells of one colour that are
joined at their edges. Nothing here depends on which number a colour other than black has.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.data.augmentation import COLOURS
from arcring.tasks.task import Grid

NONE = COLOURS
"""No colour, or a count above 9."""
DIRECTIONS = ((-1, 0), (0, -1), (0, 1), (1, 0), (-1, -1), (-1, 1), (1, -1), (1, 1))
CELL_COLOURS, CELL_COUNTS, EXCERPTS, TOTALS = 19, 21, 4, 4

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Description(NamedTuple):
    colours: NDArray[np.uint8]  # (cells, CELL_COLOURS)
    counts: NDArray[np.uint8]  # (cells, CELL_COUNTS)
    excerpts: tuple[Grid, ...]
    """The grid cropped to all figures, to the commonest colour and to the rarest, and without repeated lines."""
    totals: tuple[int, ...]
    """The figures' colours, cells and patches, and the cells of the commonest colour."""


def describe(grid: Grid) -> Description:
    # With colours renumbered as they appear, all recolourings of a grid share one entry of the cache.
    seen = bytes(dict.fromkeys(b"\0" + grid.tobytes()))
    renumbered = grid.tobytes().translate(bytes.maketrans(seen, bytes(range(len(seen)))))
    palette = np.frombuffer(seen.ljust(NONE + 1, bytes([NONE])), np.uint8)
    colours, counts, excerpts, totals = _describe(renumbered, grid.shape)
    return Description(palette.take(colours), counts, tuple(map(palette.take, excerpts)), totals)


@lru_cache(maxsize=16384)
def _describe(content: bytes, shape: tuple[int, int]) -> Description:
    grid = np.frombuffer(content, np.uint8).reshape(shape)
    tally = np.bincount(grid.ravel(), minlength=COLOURS)
    figure = grid != (tally.argmax() if 2 * tally.max() > grid.size else 0)
    present = sorted(dict.fromkeys(grid[figure].tolist()), key=lambda colour: -tally[colour])
    commonest, second, rarest = [*present, NONE][0], [*present, NONE, NONE][1], [NONE, *present][-1]
    patches = _patches(grid)
    sizes = np.bincount(patches.ravel())[patches]
    largest, smallest = (_rank(sign * sizes, figure) for sign in (-1, 1))
    sights, distances = _look_along(grid, figure)
    totals = (len(present), int(figure.sum()), len(np.unique(patches[figure])), int((grid == commonest).sum()))
    lines = [(grid[:, :, None] == np.arange(COLOURS)).sum(axis, keepdims=True) for axis in (0, 1)]
    in_figures = np.isin(np.arange(COLOURS), present)

    colours = [*sights, commonest, second, rarest, *_mirrored(grid, figure)]
    colours += [[*grid[rank == 0][:1], NONE][0] for rank in (largest, smallest)]
    colours += [np.where((line * in_figures).any(2), (line * in_figures).argmax(2), NONE) for line in lines]
    counts = [tally[grid], _rank(-tally[grid], figure), sizes, largest, smallest, *distances[:4], *totals[:3]]
    counts += [line @ in_figures for line in lines] + [(line > 0).sum(2) for line in lines]
    counts += _extents(patches)
    counts.append(2 * np.isin(patches, [*patches[[0, -1]].ravel(), *patches[:, [0, -1]].ravel()]) + figure)
    counts.append((np.append(grid, np.uint8(NONE))[_ray_places(*shape)[..., 0]] == grid).sum(0))
    counts.append(np.array_equal(grid, grid[::-1]) + 2 * np.array_equal(grid, grid[:, ::-1]))
    crops = [grid[_box(part)] for part in (figure, grid == commonest, grid == rarest)]
    return Description(_columns(colours), _columns(counts), (*crops, _without_repeats(grid)), totals)


def _columns(values: list[Numbers | int]) -> NDArray[np.uint8]:
    stacked = np.stack(np.broadcast_arrays(*values), axis=-1)
    return stacked.reshape(-1, len(values)).clip(max=NONE).astype(np.uint8)


def _rank(values: Numbers, among: Mask) -> Numbers:
    """How many distinct values of the cells `among` are lower. Other cells have no rank."""
    return np.where(among, np.unique(values[among]).searchsorted(values), NONE)


def _patches(grid: Grid) -> Numbers:
    """For each cell, the first cell of its patch."""
    cells, width = grid.ravel().tolist(), grid.shape[1]
    first = list(range(len(cells)))

    def root(cell: int) -> int:
        while first[cell] != cell:
            cell = first[cell]
        return cell

    for cell, colour in enumerate(cells):
        for other in (cell - 1 if cell % width else -1, cell - width):
            if other >= 0 and cells[other] == colour:
                roots = root(cell), root(other)
                first[cell] = first[max(roots)] = min(roots)
    return np.array([root(cell) for cell in range(len(cells))]).reshape(grid.shape)


def _extents(patches: Numbers) -> list[Numbers]:
    """The height and the width of each cell's patch."""
    extents = []
    for line in np.indices(patches.shape):
        lines_of_patches = np.unique(patches * patches.size + line) // patches.size
        extents.append(np.bincount(lines_of_patches)[patches])
    return extents


def _look_along(grid: Grid, figure: Mask) -> tuple[NDArray[np.uint8], Numbers]:
    """(directions, height, width): the colour of the first figure cell that way, and the cells before it."""
    rays = np.append(np.where(figure, grid, NONE), np.uint8(NONE))[_ray_places(*grid.shape)]
    distances = (rays != NONE).argmax(-1)
    sights = np.take_along_axis(rays, distances[..., None], -1)[..., 0]
    return sights, np.where(sights == NONE, NONE, distances.clip(max=NONE - 1))


@lru_cache(maxsize=128)
def _ray_places(height: int, width: int) -> NDArray[np.int32]:
    """(directions, height, width, distances): the cells on the way to the edge, and -1 beyond it."""
    steps = np.array(DIRECTIONS, np.int32).T[:, :, None, None, None] * np.arange(1, max(height, width) + 1)
    row, column = np.indices((height, width))[:, None, :, :, None] + steps
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return np.where(inside, row * width + column, -1).astype(np.int32)


def _box(part: Mask) -> tuple[slice, ...]:
    """The bounds of `part`, or of the whole grid if it is empty."""
    return tuple(slice(lines.min(), lines.max() + 1) if len(lines) else slice(None) for lines in part.nonzero())


def _mirrored(grid: Grid, figure: Mask) -> NDArray[np.uint8]:
    """The grid with the figures' box flipped each way, and transposed if it is square."""
    images, box = np.repeat(grid[None], 4, axis=0), _box(figure)
    part = grid[box]
    transposed = part.T if part.shape == part.T.shape else np.full_like(part, NONE)
    for image, turned in zip(images, (part[::-1], part[:, ::-1], part[::-1, ::-1], transposed), strict=True):
        image[box] = turned
    return images


def _without_repeats(grid: Grid) -> Grid:
    for _ in range(2):
        grid = grid[np.append(True, (grid[1:] != grid[:-1]).any(1))].T
    return grid
