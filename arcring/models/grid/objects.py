"""Grids as objects on a background: what each cell sees, how large things are, and the crops that stand out.

The background is the colour of more than half of a grid's cells, or else black. The other cells are the foreground. A
component is a set of cells of one colour that are joined at their edges. Nothing here depends on which number a colour
other than black has: of colours that tie, the one that appears first wins.
"""

from typing import NamedTuple

import numpy as np

from arcring.data.augmentation import COLOURS
from arcring.models.grid.grids import NONE, Grids, Integers, Mask, Ranges

DIRECTIONS = {
    "up": (-1, 0),
    "left": (0, -1),
    "right": (0, 1),
    "down": (1, 0),
    "up_left": (-1, -1),
    "up_right": (-1, 1),
    "down_left": (1, -1),
    "down_right": (1, 1),
}
FAR = 1 << 30

Values = dict[str, np.ndarray]


class Description(NamedTuple):
    """Its names are those of the table in `features.py`."""

    cells: Values
    """Colours and counts, one for each cell."""
    totals: Values
    """Counts, one for each grid."""
    crops: dict[str, Grids]


class Palette(NamedTuple):
    """Each array is (grids, colours)."""

    counts: Integers
    first_cell: Integers
    in_foreground: Mask


def describe(grids: Grids) -> Description:
    keys = grids.owner * COLOURS + grids.cells
    palette = _palette(grids, keys)
    foreground = palette.in_foreground.take(keys)
    by_count, colour_rank = _rank_colours(palette)
    by_line, lines = _describe_lines(grids, palette)
    by_component, components = _describe_components(grids, foreground)

    counts = palette.counts * palette.in_foreground
    totals = {
        "foreground_colours": palette.in_foreground.sum(1),
        "foreground_cells": counts.sum(1),
        "foreground_components": components,
        "commonest_colour_cells": counts.max(1),
    }
    is_colour = np.eye(NONE + 1, COLOURS, dtype=bool)
    boxes = {
        "foreground": _box(lines, palette.in_foreground),
        "commonest_colour": _box(lines, is_colour[by_count["commonest_colour"]]),
        "rarest_colour": _box(lines, is_colour[by_count["rarest_colour"]]),
    }
    crops = {name: _crop(grids, box) for name, box in boxes.items()}
    crops["without_repeats"] = _without_repeats(grids, lines)
    cells = {name: grids.per_cell(values) for name, values in (by_count | totals).items()}
    cells |= {"colour_cells": palette.counts.take(keys), "colour_rank": colour_rank.take(keys)}
    cells |= by_line | by_component | _look_along(grids, foreground) | _mirrored(grids, boxes["foreground"])
    return Description(cells, totals, crops)


def _palette(grids: Grids, keys: Integers) -> Palette:
    counts = np.bincount(keys, minlength=len(grids) * COLOURS).reshape(-1, COLOURS)
    background = counts.argmax(1) * (2 * counts.max(1) > grids.sizes)
    first_cell = _least(keys, np.arange(len(keys)), counts.size).reshape(counts.shape)
    return Palette(counts, first_cell, (counts > 0) & (np.arange(COLOURS) != background[:, None]))


def _least(groups: Integers, values: Integers, count: int) -> Integers:
    """The least value in each of `count` groups, or FAR in an empty one."""
    least = np.full(count, FAR, values.dtype)
    np.minimum.at(least, groups, values)
    return least


def _rank_colours(palette: Palette) -> tuple[Values, Integers]:
    """Each grid's commonest, second and rarest foreground colour, and each colour's rank by its count."""
    counts = palette.counts * palette.in_foreground
    order = np.lexsort((palette.first_cell, -counts))
    ordered, every = np.take_along_axis(counts, order, 1), np.arange(len(counts))
    colours = np.where(ordered > 0, order, NONE)
    named = {
        "commonest_colour": colours[:, 0],
        "second_colour": colours[:, 1],
        "rarest_colour": colours[every, palette.in_foreground.sum(1) - 1],
    }
    rank = np.empty_like(order)
    np.put_along_axis(rank, order, (np.diff(ordered, prepend=ordered[:, :1]) != 0).cumsum(1), 1)
    return named, np.where(palette.in_foreground, rank, NONE)


class Lines(NamedTuple):
    """All rows, or all columns."""

    ranges: Ranges
    of_cell: Integers
    counts: Integers  # (lines, colours)


def _describe_lines(grids: Grids, palette: Palette) -> tuple[Values, list[Lines]]:
    values, both = {}, []
    # A tie goes to black, and then to the colour that appears first.
    precedence = np.where(np.arange(COLOURS) == 0, FAR, FAR - 1 - palette.first_cell)
    for name, sides, number in zip(("row", "column"), (grids.heights, grids.widths), grids.coordinates, strict=True):
        ranges = Ranges.of(sides)
        line = (grids.per_cell(ranges.starts) + number).astype(np.intp)
        counts = np.bincount(line * COLOURS + grids.cells, minlength=sides.sum() * COLOURS).reshape(-1, COLOURS)
        of_foreground = counts * palette.in_foreground[ranges.owner]
        total = of_foreground.sum(1)
        commonest = (of_foreground * 2 * FAR + precedence[ranges.owner]).argmax(1)
        values[f"{name}_commonest_colour"] = np.where(total, commonest, NONE).take(line)
        values[f"{name}_foreground_cells"] = total.take(line)
        values[f"{name}_colours"] = (counts > 0).sum(1).take(line)
        both.append(Lines(ranges, line, counts))
    return values, both


def union_find(count: int, lower: Integers, upper: Integers) -> Integers:
    """For each of `count` nodes, the least node that the edges from `lower` to `upper` join it to."""
    root = np.arange(count)
    while len(lower):
        np.minimum.at(root, np.maximum(lower, upper), np.minimum(lower, upper))
        while not np.array_equal(root, parent := root[root]):
            root = parent
        lower, upper = root[lower], root[upper]
        lower, upper = lower[lower != upper], upper[lower != upper]
    return root


def connected_components(grids: Grids) -> tuple[Integers, Integers]:
    """Each cell's component, and each component's first cell. Components are numbered in the order of those."""
    cells, (row, column) = grids.cells, grids.coordinates
    begins_run = (column == 0) | (cells != np.roll(cells, 1))
    run = begins_run.cumsum() - 1
    above = np.arange(len(cells)) - grids.per_cell(grids.widths)
    # Two runs that touch are joined once, at the first column that they share.
    joined = np.flatnonzero((row > 0) & (cells == cells[above]) & (begins_run | begins_run[above]))
    root = union_find(run[-1] + 1, run[joined], run[above[joined]])
    is_root = root == np.arange(len(root))
    return (is_root.cumsum() - 1)[root][run], np.flatnonzero(begins_run)[is_root]


def _describe_components(grids: Grids, foreground: Mask) -> tuple[Values, Integers]:
    """Values for each cell, and each grid's number of foreground components."""
    component, first = connected_components(grids)
    owner, in_foreground, count = grids.owner[first], foreground[first], len(first)
    sizes, (row, column) = np.bincount(component), grids.coordinates
    top, left = row[first], _least(component, column, count)
    bottom, right = (-_least(component, -number, count) for number in (row, column))
    on_edge = (top == 0) | (left == 0) | (bottom == grids.heights[owner] - 1) | (right == grids.widths[owner] - 1)

    keys = owner * FAR + sizes
    distinct = np.unique(keys[in_foreground])
    edges, place = distinct.searchsorted(np.arange(len(grids) + 1) * FAR), distinct.searchsorted(keys)
    ranks = {"largest": edges[owner + 1] - 1 - place, "smallest": place - edges[owner]}
    values = {
        "component_cells": sizes,
        "component_height": bottom - top + 1,
        "component_width": right - left + 1,
        "on_edge_and_foreground": 2 * on_edge + in_foreground,
    }
    for name, rank in ranks.items():
        values[f"component_rank_from_{name}"] = np.where(in_foreground, rank, NONE)
        leaders = in_foreground & (rank == 0)
        leader = _least(owner[leaders], first[leaders], len(grids))
        values[f"{name}_component_colour"] = grids.padded.take(leader, mode="clip")[owner]
    of_cells = {name: each.take(component) for name, each in values.items()}
    return of_cells, np.bincount(owner[in_foreground], minlength=len(grids))


def _look_along(grids: Grids, foreground: Mask) -> Values:
    """In each direction, the colour of the first foreground cell, and how many cells lie before it."""
    row, column = grids.coordinates
    steps = grids.facing(grids).around(row, column, list(DIRECTIONS.values())).astype(np.intp)
    values = {"neighbours_of_same_colour": (grids.padded.take(steps) == grids.cells).sum(0, dtype=np.uint8)}
    itself, doublings = np.arange(len(foreground)), int(max(grids.heights.max(), grids.widths.max())).bit_length()
    for (name, (down, right)), step in zip(DIRECTIONS.items(), steps, strict=True):
        reached = np.append(np.where(foreground, itself, step), -1)
        for _ in range(doublings):  # Each round doubles the distance that is searched.
            reached = reached.take(reached)
        seen = reached.take(step)
        values[f"seen_{name}"] = grids.padded.take(seen)
        if not (down and right):
            number = row if down else column
            between = np.minimum(np.abs(number.take(seen) - number) - 1, NONE - 1)
            values[f"distance_{name}"] = np.where(seen < 0, NONE, between)
    return values


def _box(both: list[Lines], colours: Mask) -> Integers:
    """(4, grids): the first row and column that have one of a grid's `colours`, and the last. All if none has."""
    firsts, lasts = [], []
    for ranges, _, counts in both:
        has = (counts * colours[ranges.owner]).any(1) | (colours.sum(1) == 0)[ranges.owner]
        firsts.append(np.minimum.reduceat(np.where(has, ranges.number, FAR), ranges.starts))
        lasts.append(np.maximum.reduceat(ranges.number * has, ranges.starts))
    return np.stack(firsts + lasts)


def _inside(grids: Grids, box: Integers) -> Mask:
    (row, column), (top, left, bottom, right) = grids.coordinates, grids.per_cell(box)
    return (row >= top) & (row <= bottom) & (column >= left) & (column <= right)


def _crop(grids: Grids, box: Integers) -> Grids:
    return Grids(grids.cells[_inside(grids, box)], *(box[2:] - box[:2] + 1))


def _without_repeats(grids: Grids, both: list[Lines]) -> Grids:
    """Without each row and each column that equals the one before it."""
    kept, sides, itself = np.ones(len(grids.cells), bool), [], np.arange(len(grids.cells))
    for (ranges, line, _), before in zip(both, (itself - grids.per_cell(grids.widths), itself - 1), strict=True):
        is_new = ranges.number == 0
        is_new[line[grids.cells != grids.cells[before]]] = True
        kept &= is_new[line]
        sides.append(np.add.reduceat(is_new, ranges.starts, dtype=np.int32))
    return Grids(grids.cells[kept], *sides)


def _mirrored(grids: Grids, box: Integers) -> Values:
    """The grid with the foreground's box flipped each way, and transposed if it is square; and its own symmetry."""
    (row, column), (top, left, bottom, right) = grids.coordinates, grids.per_cell(box)
    lookup, inside, square = grids.facing(grids), _inside(grids, box), bottom - top == right - left
    other_row, other_column = np.where(inside, top + bottom - row, row), np.where(inside, left + right - column, column)
    shift = (inside & square) * (column - left - row + top)
    flipped = lookup.at(lookup.height - 1 - row, column), lookup.at(row, lookup.width - 1 - column)
    vertical, horizontal = (np.logical_and.reduceat(each == grids.cells, grids.starts) for each in flipped)
    return {
        "box_flipped_vertically": lookup.at(other_row, column),
        "box_flipped_horizontally": lookup.at(row, other_column),
        "box_rotated_180": lookup.at(other_row, other_column),
        "box_transposed": np.where(inside & ~square, NONE, lookup.at(row + shift, column - shift)),
        "mirror_symmetries": grids.per_cell(vertical + 2 * horizontal),
    }
