"""The reflections, rotations and translations that map a grid onto itself, wholly or nearly."""

import numpy as np

from arcring.data.augmentation import dihedral_transform
from arcring.data.grids import NONE, Integers
from arcring.data.structure.layers import AXES, Layers, box_of, commonest, one_hot, read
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
