import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from arcring.data.augmentation import draw_colours
from arcring.models.grid.features import TABLE, Kind
from arcring.models.grid.grids import NONE, Grids
from arcring.models.grid.objects import DIRECTIONS, describe
from arcring.tasks.draws import Draws

GRID = np.array(
    [
        [0, 0, 0, 0, 0],
        [0, 3, 0, 3, 0],
        [0, 3, 3, 3, 0],
        [0, 0, 0, 0, 7],
    ],
    np.uint8,
)


def described(grid):
    return describe(Grids.of([grid]))


def totals(grid):
    return tuple(int(each[0]) for each in described(grid).totals.values())


def crops(grid):
    return [crop.cells.reshape(crop.heights[0], crop.widths[0]).tolist() for crop in described(grid).crops.values()]


def test_a_cell_knows_what_it_sees_and_what_it_is_part_of():
    cells, gap, arm = described(GRID).cells, 1 * 5 + 2, 1 * 5 + 3

    def at(cell, names):
        return [cells[name][cell] for name in names.split()]

    assert [cells[f"seen_{name}"][gap] for name in DIRECTIONS] == [NONE, 3, 3, 3, NONE, NONE, 3, 3]
    assert at(gap, "commonest_colour second_colour rarest_colour") == [3, 7, 7]
    assert at(gap, "largest_component_colour smallest_component_colour") == [3, 7]
    assert at(gap, "column_commonest_colour row_commonest_colour") == [3, 3]
    assert at(gap, "box_flipped_vertically box_flipped_horizontally box_rotated_180 box_transposed") == [0, 3, 0, NONE]
    assert at(arm, "colour_cells colour_rank component_cells") == [5, 0, 5]
    assert at(arm, "component_rank_from_largest component_rank_from_smallest") == [0, 1]
    assert at(arm, "distance_up distance_left distance_right distance_down") == [NONE, 1, NONE, 0]
    assert at(arm, "foreground_colours foreground_cells foreground_components") == [2, 6, 2]
    assert at(arm, "column_foreground_cells row_foreground_cells column_colours row_colours") == [2, 2, 2, 2]
    assert at(arm, "component_height component_width on_edge_and_foreground") == [2, 3, 1]
    assert at(arm, "neighbours_of_same_colour mirror_symmetries") == [2, 0]


def test_the_crops_and_totals():
    assert crops(GRID) == [GRID[1:, 1:].tolist(), GRID[1:3, 1:4].tolist(), [[7]], GRID.tolist()]
    assert crops(GRID.repeat(2, 0).repeat(3, 1))[3] == GRID.tolist()
    assert totals(GRID) == (2, 6, 2, 5)


def test_the_colour_of_most_cells_is_the_background():
    assert totals(np.where(GRID, GRID, 8).astype(np.uint8)) == totals(GRID)
    assert totals(np.full((2, 3), 4, np.uint8)) == (0, 0, 0, 0)


def count_components(grid, foreground):
    left, count = {tuple(cell) for cell in np.argwhere(foreground)}, 0
    while left:
        count, edge = count + 1, [left.pop()]
        for row, column in edge:
            around = {(row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)}
            joined = {cell for cell in around & left if grid[cell] == grid[row, column]}
            left -= joined
            edge += joined
    return count


@given(st.integers(0, 9999), st.integers(1, 10))
def test_any_grid_is_described_alike_in_any_colours(seed, colours):
    rng = np.random.default_rng(seed)
    grid = rng.integers(0, colours, rng.integers(1, 13, 2), dtype=np.uint8)
    palette = np.array([*draw_colours(range(1, 10), Draws(seed)), NONE], np.uint8)
    seen, other = described(grid).cells, described(palette[grid]).cells
    for name, kind, _ in (feature for feature in TABLE if feature.name in seen):
        assert seen[name].shape == (grid.size,)
        assert np.array_equal(palette[seen[name]] if kind is Kind.COLOUR else seen[name], other[name]), name
    background = next((colour for colour in range(10) if 2 * (grid == colour).sum() > grid.size), 0)
    assert totals(grid)[2] == count_components(grid, grid != background)
