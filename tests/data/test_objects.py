import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from arcring.data.augmentation import draw_colours
from arcring.data.objects import CELL_COLOURS, CELL_COUNTS, NONE, describe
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


def test_a_cell_knows_what_it_sees_and_what_it_is_part_of():
    seen = describe(GRID)
    gap, arm = 1 * 5 + 2, 1 * 5 + 3
    sights, ranked, mirrored, by_patch, by_line = np.split(seen.colours[gap], [8, 11, 15, 17])
    assert sights.tolist() == [NONE, 3, 3, 3, NONE, NONE, 3, 3]
    assert (ranked.tolist(), by_patch.tolist(), by_line.tolist()) == ([3, 7, 7], [3, 7], [3, 3])
    assert mirrored.tolist() == [0, 3, 0, NONE]
    size, distances, totals, lines, shape = np.split(seen.counts[arm], [5, 9, 12, 16])
    assert size.tolist() == [5, 0, 5, 0, 1]
    assert distances.tolist() == [NONE, 1, NONE, 0]
    assert (totals.tolist(), lines.tolist(), shape.tolist()) == ([2, 6, 2], [2, 2, 2, 2], [2, 3, 1, 2, 0])


def test_the_excerpts_and_totals():
    seen = describe(GRID)
    expected = [GRID[1:, 1:], GRID[1:3, 1:4], np.array([[7]]), GRID]
    assert [each.tolist() for each in seen.excerpts] == [each.tolist() for each in expected]
    assert describe(GRID.repeat(2, 0).repeat(3, 1)).excerpts[3].tolist() == GRID.tolist()
    assert seen.totals == (2, 6, 2, 5)


def test_the_colour_of_most_cells_is_the_background():
    assert describe(np.where(GRID, GRID, 8).astype(np.uint8)).totals == describe(GRID).totals
    assert describe(np.full((2, 3), 4, np.uint8)).totals == (0, 0, 0, 0)


def count_patches(grid, figure):
    left, count = {tuple(cell) for cell in np.argwhere(figure)}, 0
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
    seen, other = describe(grid), describe(palette[grid])
    assert (seen.colours.shape, seen.counts.shape) == ((grid.size, CELL_COLOURS), (grid.size, CELL_COUNTS))
    assert np.array_equal(palette[seen.colours], other.colours) and np.array_equal(seen.counts, other.counts)
    background = next((colour for colour in range(10) if 2 * (grid == colour).sum() > grid.size), 0)
    assert seen.totals[2] == count_patches(grid, grid != background)
