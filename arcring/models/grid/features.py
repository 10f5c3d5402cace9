"""Grid features: what a token is told about its place, beside its own colour. They are the same for every task.

Each is computed from the input grid, for a cell of that input or of its output. The only exception is the output's
cells that come before the token. The table's order is part of the checkpoint format.
"""

from enum import Enum
from typing import NamedTuple

import numpy as np

from arcring.config.settings import ModelSettings
from arcring.models.grid.grids import NONE, Grids, Integers, Lookup, Mask
from arcring.models.grid.objects import DIRECTIONS, Description, Values

OUTSIDE = NONE
ABSENT = NONE + 1
"""The value of a feature that this kind of token does not have."""

_AROUND = dict(sorted((DIRECTIONS | {"here": (0, 0)}).items(), key=lambda item: item[1]))  # In reading order.
INPUT_NEIGHBOURS = tuple(_AROUND.values())
OUTPUT_NEIGHBOURS = INPUT_NEIGHBOURS[:4]
_CROPS = ("foreground", "commonest_colour", "rarest_colour", "without_repeats")
_TOTALS = ("foreground_colours", "foreground_cells", "foreground_components", "commonest_colour_cells")


class Kind(Enum):
    COLOUR = "a colour from 0 to 9, or NONE"
    SIZE = "a likely height or width of the answer, or 0"
    COUNT = "a count from 0 to 9, or NONE for more"


class Feature(NamedTuple):
    name: str
    kind: Kind
    setting: str
    """The model's setting that turns it on."""


def _features(setting: str, kind: Kind, *names: str) -> list[Feature]:
    return [Feature(name, kind, setting) for name in names]


TABLE = (
    # The 3x3 input cells at the token's place, and the adjacent output cells that are already written.
    *_features("neighbours", Kind.COLOUR, *(f"input_{name}" for name in _AROUND)),
    *_features("neighbours", Kind.COLOUR, *(f"output_{name}" for name in list(_AROUND)[:4])),
    # The input, tiled under each dihedral transform, tiled from the other corners, and stretched to fit.
    *_features("reflections", Kind.COLOUR, *(f"tiled_dihedral_{number}" for number in range(8))),
    *_features("reflections", Kind.COLOUR, "tiled_from_top_right", "tiled_from_bottom_left", "tiled_from_bottom_right"),
    *_features("reflections", Kind.COLOUR, "stretched"),
    # The first foreground colour in each direction.
    *_features("objects", Kind.COLOUR, *(f"seen_{name}" for name in DIRECTIONS)),
    *_features("objects", Kind.COLOUR, "commonest_colour", "second_colour", "rarest_colour"),
    # The input with the foreground's bounding box transformed in place.
    *_features("objects", Kind.COLOUR, "box_flipped_vertically", "box_flipped_horizontally"),
    *_features("objects", Kind.COLOUR, "box_rotated_180", "box_transposed"),
    *_features("objects", Kind.COLOUR, "largest_component_colour", "smallest_component_colour"),
    *_features("objects", Kind.COLOUR, "column_commonest_colour", "row_commonest_colour"),
    *_features("objects", Kind.COLOUR, *(f"crop_{name}" for name in _CROPS)),
    # Only the two size tokens have these: the first has heights, and the second widths.
    *_features("objects", Kind.SIZE, "side", "other_side", "side_times_2", "side_times_3", "side_squared"),
    *_features("objects", Kind.SIZE, "side_times_colours", "side_over_2", "side_over_3"),
    *_features("objects", Kind.SIZE, *(f"side_of_crop_{name}" for name in _CROPS)),
    *_features("objects", Kind.SIZE, *(f"side_from_{name}" for name in _TOTALS)),
    *_features("reflections", Kind.COUNT, "tile_row", "tile_column"),
    *_features("objects", Kind.COUNT, "colour_cells", "colour_rank", "component_cells"),
    *_features("objects", Kind.COUNT, "component_rank_from_largest", "component_rank_from_smallest"),
    # The cells between this one and the first foreground cell that way.
    *_features("objects", Kind.COUNT, "distance_up", "distance_left", "distance_right", "distance_down"),
    *_features("objects", Kind.COUNT, *_TOTALS[:3]),
    *_features("objects", Kind.COUNT, "column_foreground_cells", "row_foreground_cells"),
    *_features("objects", Kind.COUNT, "column_colours", "row_colours", "component_height", "component_width"),
    *_features("objects", Kind.COUNT, "on_edge_and_foreground", "neighbours_of_same_colour", "mirror_symmetries"),
)


def features_of(model: ModelSettings) -> list[Feature]:
    return [feature for feature in TABLE if getattr(model, feature.setting)]


def neighbours(grids: Grids, inputs: Lookup, is_output: Mask) -> Values:
    """For the cells of `grids`, each of which reads its own input grid. `is_output` is by grid."""
    around = inputs.padded.take(inputs.around(*grids.coordinates, INPUT_NEIGHBOURS))
    before = grids.padded.take(grids.facing(grids).around(*grids.coordinates, OUTPUT_NEIGHBOURS))
    before = np.where(grids.per_cell(is_output), before, np.uint8(ABSENT))
    values = {f"input_{name}": colours for name, colours in zip(_AROUND, around, strict=True)}
    return values | {f"output_{name}": colours for name, colours in zip(_AROUND, before, strict=False)}


def reflections(grids: Grids, inputs: Lookup) -> Values:
    (row, column), height, width = grids.coordinates, inputs.height, inputs.width
    own_height, own_width = grids.per_cell(grids.heights), grids.per_cell(grids.widths)
    (tile_row, down), (tile_column, across) = np.divmod(row, height), np.divmod(column, width)
    from_bottom, from_right = (row - own_height) % height, (column - own_width) % width
    values = {
        "tiled_from_top_right": inputs.at(down, from_right),
        "tiled_from_bottom_left": inputs.at(from_bottom, across),
        "tiled_from_bottom_right": inputs.at(from_bottom, from_right),
        "stretched": inputs.at(row * height // own_height, column * width // own_width),
        "tile_row": np.minimum(tile_row, NONE),
        "tile_column": np.minimum(tile_column, NONE),
    }
    for transposed, (y, x) in enumerate([(down, across), (column % height, row % width)]):
        for flips in range(4):
            place = height - 1 - y if flips & 2 else y, width - 1 - x if flips & 1 else x
            values[f"tiled_dihedral_{4 * transposed + flips}"] = inputs.at(*place)
    return values


def objects(grids: Grids, inputs: Lookup, sources: Integers, seen: Description) -> Values:
    """The description of the input's cells, and its crops. Each is tiled to reach every cell of `grids`."""
    row, column = grids.coordinates
    places = inputs.flat(row % inputs.height, column % inputs.width).astype(np.intp)
    values = {name: np.minimum(each, NONE).astype(np.uint8).take(places) for name, each in seen.cells.items()}
    for name, crops in seen.crops.items():
        crop = crops.facing(grids, sources)
        values[f"crop_{name}"] = crop.at(row % crop.height, column % crop.width)
    return values


def size_guesses(inputs: Grids, seen: Description) -> Values:
    """Each is (grids, 2): a height and a width that answers often have."""
    side = np.stack([inputs.heights, inputs.widths], axis=1)
    values = {
        "side": side,
        "other_side": side[:, ::-1],
        "side_times_2": 2 * side,
        "side_times_3": 3 * side,
        "side_squared": side * side,
        "side_times_colours": side * seen.totals["foreground_colours"][:, None],
        "side_over_2": side // 2,
        "side_over_3": side // 3,
    }
    values |= {f"side_of_crop_{name}": np.stack([crop.heights, crop.widths], 1) for name, crop in seen.crops.items()}
    return values | {f"side_from_{name}": np.stack([total, total], 1) for name, total in seen.totals.items()}
