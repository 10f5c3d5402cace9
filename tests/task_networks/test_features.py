import numpy as np
import pytest

from arcring.data.augmentation import dihedral_transform
from arcring.models.grid.grids import NONE
from arcring.task_networks.cells import (
    BACKGROUND,
    OWN,
    WRITTEN,
    Analysis,
    Encoding,
    answer_cells,
    fit_sizes,
    mapped,
    written_sources,
)


def grid(text):
    return np.array([[int(cell) for cell in row] for row in text.split()], np.uint8)


def planes(cells, dihedral=0):
    analysis = Analysis(cells)
    names = analysis.colour_names + analysis.count_names
    return dict(zip(names, np.moveaxis(analysis.viewed(dihedral), 2, 0), strict=True))


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("fallen_down", "102 000 030", "000 000 132"),
        ("objects_moved_right", "1100 1000 0000", "0011 0010 0000"),
        ("continued_horizontal", "0121000 0000000", "2121212 0000000"),
        ("between_horizontal", "20002 30004", "x222x xxxxx"),
        ("enclosing_colour", "000000 044400 040400 044400", "xxxxxx xxxxxx xx4xxx xxxxxx"),
        ("piece_holes", "000000 044400 040401 044400", "xxxxxx x111xx x1x1x0 x111xx"),
        ("piece_twin_colour", "11022 00000 30000", "22x11 xxxxx xxxxx"),
        ("largest_square", "110 110 002", "221 221 111"),
        ("steps_to_nearest", "0000 0300", "2123 1x12"),
        ("panels_overlaid", "10500 00502", "10x10 02x02"),
        ("panel_colour", "10500 00502", "11x22 11x22"),
        ("object_completed", "120000 300000 000120 000000", "120000 300000 000120 000300"),
    ],
)
def test_features_of_small_grids(name, given, expected):
    found = ["".join("x" if cell >= 8 else str(cell) for cell in row) for row in planes(grid(given))[name]]
    assert found == expected.split()


@pytest.mark.parametrize("kind", ["mirrors", "periods"])
def test_a_hidden_part_is_completed_from_the_grid_itself(kind):
    part = np.random.default_rng(0).integers(1, 8, (8, 8) if kind == "mirrors" else (3, 5), np.uint8)
    whole = np.pad(part, (0, 6), "symmetric") if kind == "mirrors" else np.tile(part, (5, 3))
    damaged = whole.copy()
    damaged[3:6, 9:13] = 9
    assert np.array_equal(planes(damaged)["completed"], whole)
    assert np.array_equal(Analysis(damaged).crops["completed_part"], whole[3:6, 9:13])


@pytest.mark.parametrize("dihedral", range(1, 8))
def test_a_view_has_the_directions_of_the_transformed_grid(dihedral):
    cells = np.random.default_rng(1).integers(0, 4, (7, 9), np.uint8) * (np.arange(63).reshape(7, 9) % 5 < 2)
    viewed, direct = planes(cells, dihedral), planes(np.ascontiguousarray(dihedral_transform(cells, dihedral)))
    directions = ("_up", "_down", "_left", "_right", "_vertical", "_horizontal", "diagonal")
    # These choose among equals by reading order.
    names = [name for name in viewed if name.endswith(directions)]
    names = [name for name in names if not name.startswith(("mirror_", "beyond_nearest", "objects_moved"))]
    assert len(names) > 100
    assert [name for name in names if not np.array_equal(viewed[name], direct[name])] == []


def test_every_grid_has_the_same_features_and_all_are_in_range():
    random, widths = np.random.default_rng(2), set()
    for shape in [(1, 1), (1, 7), (2, 2), (5, 1), (6, 9), (30, 30)]:
        for colours in (1, 2, 10):
            cells = random.integers(10 - colours, 10, shape, np.uint8)
            answer = tuple(random.integers(1, 31, 2).tolist())
            table = answer_cells(Analysis(cells), answer)
            assert table.colours.shape[:2] == table.counts.shape[:2] == (8, answer[0] * answer[1])
            assert max(table.colours.max(), table.counts.max()) <= NONE
            widths.add((table.colours.shape[2], table.counts.shape[2]))
    assert len(widths) == 1


def test_the_first_colours_are_the_cell_and_the_background():
    cells = grid("8818 8828")
    table = answer_cells(Analysis(cells), cells.shape)
    for view in range(8):
        assert table.colours[view, :, OWN].tolist() == dihedral_transform(cells, view).ravel().tolist()
    assert (table.colours[..., BACKGROUND] == 8).all()


def test_an_answer_reaches_only_the_features_of_its_later_cells():
    sources = written_sources((3, 5))
    place = np.arange(8 * 15).reshape(8, 15, 1)
    assert ((sources < place) & ((sources == -1) | (sources // 15 == place // 15))).all()
    assert sources[0, 12].tolist() == [6, 7, 8, 11, 2, 10]
    blank = answer_cells(Analysis(grid("123")), (3, 5))
    filled = blank.with_answer(np.ones((8, 15), np.uint8), sources)
    assert np.array_equal(filled.colours[..., : -len(WRITTEN)], blank.colours[..., : -len(WRITTEN)])
    assert np.array_equal(filled.colours[..., -len(WRITTEN) :], np.where(sources < 0, NONE, 1))


def test_tiles_are_found_with_a_line_between_them():
    cells = grid("1050250 0050053")[:, :5]
    colours, counts = mapped(cells, cells, 0, (2, 2))
    assert colours["tile_1"].tolist() == [[0, 2], [0, 0]]
    assert counts["tiles_filled"].tolist() == [[1, 1], [0, 0]]


def test_a_value_that_no_demonstration_has_is_no_input():
    demos, new = (answer_cells(Analysis(grid(text)), (1, 3)) for text in ("120", "170"))
    encoding = Encoding(demos)
    assert np.unique(encoding(demos)).tolist() == list(range(encoding.inputs))
    assert encoding(new).max() == encoding.inputs == len(encoding.groups)
    assert (encoding.groups[encoding(demos)] == np.arange(encoding.groups[-1] + 1)).all()


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([(3, 4), (4, 6)], (5, 5)),
        ([(6, 8), (8, 12)], (10, 10)),
        ([(7, 1), (7, 1)], (7, 1)),
        ([(1, 2), (2, 2)], (3, 1)),
        ([(3, 9), (4, 9)], (5, 9)),
        ([(29, 23), (17, 19)], None),
    ],
)
def test_the_size_is_fitted_to_the_demonstrations(answers, expected):
    *demos, query = (
        Analysis(grid(text))
        for text in ("0000 0110 0000", "000000 011000 010000 000000", "00000 00100 00100 00100 00000")
    )
    assert next(iter(fit_sizes(demos, answers, query, 30)), None) == expected
