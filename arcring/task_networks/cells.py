"""A task as its networks see it: the size of an answer, and a row of features for each cell under each view."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.data.augmentation import COLOURS, dihedral_transform
from arcring.models.grid import features
from arcring.models.grid.features import size_guesses
from arcring.models.grid.grids import NONE, Grids, Integers
from arcring.models.grid.objects import describe
from arcring.task_networks.layers import (
    Layers,
    Regions,
    background_of,
    box_of,
    colour_counts,
    commonest,
    one_hot,
    read,
    without,
)
from arcring.task_networks.objects import add_placements, add_shapes
from arcring.task_networks.patterns import add_panels, add_surroundings, add_symmetries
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


Shape = tuple[int, int]

SCALINGS = np.array(
    [
        *((factor, 1, 0) for factor in range(1, 6)),
        *((1, divisor, 0) for divisor in range(2, 6)),
        *((1, 1, offset) for offset in (-2, 2, -1, 1)),
        *((2, 1, offset) for offset in (-1, 1)),
    ]
)
"""A factor, a divisor and an offset. The first changes nothing."""
# The prior weight of each kind of rule. The input's own size has 1.
SCALED_INPUT, CONSTANT, OTHER, SCALED_OTHER = 6e-3, 2e-3, 1e-3, 4e-8


def fit_sizes(demos: Sequence[Analysis], answers: Sequence[Shape], query: Analysis, largest: int) -> dict[Shape, float]:
    """The query's possible sizes with their probabilities, likeliest first.

    A rule is a constant, or a scaling of the size of the input, of a crop or of a count. It must give the size of every
    demonstration's answer. If none does, the height and the width may each have their own.
    """
    analyses = [*demos, query]
    grids = Grids.of([each.grid for each in analyses])
    crops = ([each.crops[name].shape for each in analyses] for name in query.crops)
    guesses = np.array([*size_guesses(grids, describe(grids)).values(), *crops])  # The first is the input's size.
    factor, divisor, offset = SCALINGS.T[..., None, None]
    sizes = (guesses[:, None] * factor / divisor + offset).reshape(-1, len(analyses), 2)
    sizes = np.concatenate([sizes, np.broadcast_to(answers[0], (1, len(analyses), 2))])
    priors = np.full((len(guesses), len(SCALINGS)), SCALED_OTHER)
    priors[0], priors[:, 0], priors[0, 0] = SCALED_INPUT, OTHER, 1.0
    weights, wanted = np.append(priors, CONSTANT), sizes[:, -1]

    fits = (sizes[:, :-1] == np.array(answers)).all(1) & (wanted >= 1) & (wanted <= largest) & (wanted % 1 == 0)
    totals: dict[Shape, float] = defaultdict(float)
    for rule in np.flatnonzero(fits.all(1)):
        totals[int(wanted[rule, 0]), int(wanted[rule, 1])] += float(weights[rule])
    if not totals and fits.any(0).all():
        height, width = wanted[(fits * weights[:, None]).argmax(0), [0, 1]]
        totals[int(height), int(width)] = 1.0
    return {size: totals[size] / sum(totals.values()) for size in sorted(totals, key=lambda size: -totals[size])}


DIHEDRALS = 8
OWN, BACKGROUND = 0, 1
"""The places of the colour of the input's cell, and of the input's background."""

WRITTEN = (*features.OUTPUT_NEIGHBOURS, (-2, 0), (0, -2))
"""The steps to the answer's earlier cells whose colours are the last colour features."""

_COLOURS, _COUNTS = (
    [each.name for each in features.TABLE if each.kind is kind and not each.name.startswith("output_")]
    for kind in (features.Kind.COLOUR, features.Kind.COUNT)
)


class Cells(NamedTuple):
    """Each array is (8, cells, features), with values up to NONE. A view's cells are in its own reading order."""

    colours: NDArray[np.uint8]
    counts: NDArray[np.uint8]

    def with_answer(self, answer: NDArray[np.uint8], sources: Integers) -> "Cells":
        """With the WRITTEN features of an answer of shape (8, cells). `sources` are its `written_sources`."""
        earlier = np.append(answer, np.uint8(NONE))[sources]
        return self._replace(colours=np.concatenate([self.colours[..., : -len(WRITTEN)], earlier], 2))


def written_sources(shape: tuple[int, int]) -> Integers:
    """(8, cells, WRITTEN): the place of each of those cells among all views' cells, or -1 outside the grid."""
    sources, size = [], shape[0] * shape[1]
    for number in range(DIHEDRALS):
        width = viewed_shape(shape, number)[1]
        row, column = (
            place[:, None] + steps
            for place, steps in zip(np.divmod(np.arange(size), width), np.array(WRITTEN).T, strict=True)
        )
        inside = (row >= 0) & (column >= 0) & (column < width)
        sources.append(np.where(inside, number * size + row * width + column, -1))
    return np.stack(sources)


def viewed_shape(shape: tuple[int, int], dihedral: int) -> tuple[int, int]:
    return (shape[1], shape[0]) if dihedral & 4 else shape


def answer_cells(analysis: Analysis, shape: tuple[int, int]) -> Cells:
    """The features of the transformer's tokens, of `analysis` and of the answer's shape. The WRITTEN ones are NONE."""
    inputs = Grids.of([dihedral_transform(analysis.grid, number) for number in range(DIHEDRALS)])
    answers = Grids.of([np.zeros(viewed_shape(shape, number), np.uint8) for number in range(DIHEDRALS)])
    lookup = inputs.facing(answers)
    values = features.neighbours(answers, lookup, np.zeros(DIHEDRALS, bool)) | features.reflections(answers, lookup)
    values |= features.objects(answers, lookup, np.arange(DIHEDRALS), describe(inputs))
    values["background"] = np.full(len(answers.cells), analysis.background)

    def of_tokens(names: list[str]) -> np.ndarray:
        return np.stack([values[name].astype(np.uint8) for name in names], 1).reshape(DIHEDRALS, -1, len(names))

    first = ["input_here", "background"]
    colours, counts = zip(*(_view(analysis, shape, number) for number in range(DIHEDRALS)), strict=True)
    unwritten = np.full((DIHEDRALS, shape[0] * shape[1], len(WRITTEN)), NONE, np.uint8)
    return Cells(
        np.concatenate([of_tokens(first + [name for name in _COLOURS if name not in first]), colours, unwritten], 2),
        np.concatenate([of_tokens(_COUNTS), counts], 2),
    )


def _view(analysis: Analysis, shape: tuple[int, int], dihedral: int) -> tuple[np.ndarray, np.ndarray]:
    shape, layers = viewed_shape(shape, dihedral), analysis.viewed(dihedral)
    completed = layers[..., analysis.colour_names.index("completed")]
    colours, counts = mapped(dihedral_transform(analysis.grid, dihedral), completed, analysis.background, shape)
    for name, crop in analysis.crops.items():
        colours[f"crop_{name}"] = tiled(dihedral_transform(crop, dihedral), shape)

    def joined(own: np.ndarray, planes: Planes) -> np.ndarray:
        stacked = np.empty((*shape, len(planes)), np.uint8)
        for place, plane in enumerate(planes.values()):
            stacked[..., place] = np.minimum(plane, NONE)
        return np.concatenate([own, stacked], 2).reshape(shape[0] * shape[1], -1)

    own_colours, own_counts = np.split(tiled(layers, shape), [len(analysis.colour_names)], 2)
    return joined(own_colours, colours), joined(own_counts, counts)


VALUES = NONE + 1
# The cost of reading a feature, as a multiple of the usual one.
LITERAL_COST = 3.0
"""A rule that names a colour carries over to new colours less often than one that compares colours."""
OWN_COST, WRITTEN_COST = 0.3, 0.5


def _values(cells: Cells) -> NDArray[np.int16]:
    """Each colour as it is, each as compared with the cell's own and the background, and the counts."""
    colours = cells.colours
    is_own, is_background = ((colours == colours[..., [place]]).view(np.uint8) for place in (OWN, BACKGROUND))
    relations = (1 + is_background + 2 * is_own) * (colours != NONE)
    values = np.concatenate([colours, relations, cells.counts], -1, dtype=np.int16)
    return values + VALUES * np.arange(values.shape[-1], dtype=np.int16)


class Encoding:
    """Input 0 is a bias, and a group of its own. Each feature that varies in `demos` is a group of inputs."""

    def __init__(self, demos: Cells) -> None:
        values, self.copyable = _values(demos), demos.colours.shape[-1]
        self._counts = demos.counts.shape[-1]
        seen = np.zeros((values.shape[-1], VALUES), bool)
        seen.ravel()[values] = True
        self._varying = np.flatnonzero(seen.sum(1) > 1)
        seen[seen.sum(1) == 1] = False
        self.inputs = 1 + int(seen.sum())
        self._input_of = np.where(seen.ravel(), seen.cumsum(), self.inputs).astype(np.int16)
        self.groups = np.arange(1 + len(self._varying)).repeat([1, *seen.sum(1)[self._varying]])

    def costs(self, is_causal: bool) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Of each group, and of each score of the head. Only a causal network can afford the WRITTEN features."""
        colours = np.ones(self.copyable, np.float32)
        colours[OWN], colours[-len(WRITTEN) :] = OWN_COST, WRITTEN_COST if is_causal else np.inf
        literals = np.where(np.arange(self.copyable) == OWN, colours, LITERAL_COST * colours)
        features = np.concatenate([literals, colours, np.ones(self._counts, np.float32)])
        return np.pad(features[self._varying], (1, 0)), np.pad(colours, (0, COLOURS), constant_values=1)

    def __call__(self, cells: Cells) -> NDArray[np.int16]:
        """Each cell's inputs that are 1. A value that the demonstrations lack becomes `inputs`."""
        active = self._input_of.take(_values(cells).take(self._varying, -1))
        return np.concatenate([np.zeros((*active.shape[:-1], 1), np.int16), active], -1)
