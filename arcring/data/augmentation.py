"""Views of a task: a rotation or reflection, and a permutation of the colours."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arcring.tasks.draws import Draws
from arcring.tasks.task import Grid, Pair

COLOURS = 10
IDENTITY = tuple(range(COLOURS))
TURNS = {"none": 1, "mirror": 2, "dihedral": 8}
VIEW_KINDS = 16


class View(NamedTuple):
    turn: int = 0
    """Bit 0 mirrors left and right, bit 1 top and bottom, and bit 2 then transposes."""
    colours: tuple[int, ...] = IDENTITY

    @property
    def kind(self) -> int:
        """What a view embedding knows: the turn, and whether the colours changed."""
        return self.turn + 8 * (self.colours != IDENTITY)

    def apply(self, grid: Grid) -> Grid:
        return turned(np.array(self.colours, np.uint8)[grid], self.turn)

    def undo(self, grid: Grid) -> Grid:
        grid = turned(grid.T if self.turn & 4 else grid, self.turn & 3)
        return np.ascontiguousarray(np.argsort(self.colours).astype(np.uint8)[grid])


def turned(array: np.ndarray, turn: int) -> np.ndarray:
    array = array[:: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]
    return array.T if turn & 4 else array


def free_colours(demos: Sequence[Pair], task_embedding: bool) -> tuple[int, ...]:
    """The colours that a view may permute. Black, the usual background, never moves.

    A model that knows a task by its embedding cannot see how the colours were permuted. So the colours that may be part
    of the rule stay too: those that every input has, and those that an output adds to its input.
    """
    fixed = {0}
    if task_embedding and demos:
        inputs = [set(pair.input.tobytes()) for pair in demos]
        fixed |= set.intersection(*inputs)
        for pair, given in zip(demos, inputs, strict=True):
            if pair.output is not None:
                fixed |= set(pair.output.tobytes()) - given
    return tuple(colour for colour in IDENTITY if colour not in fixed)


def draw_colours(free: Sequence[int], draws: Draws) -> tuple[int, ...]:
    colours = list(IDENTITY)
    for colour, place in zip(free, draws.sample(len(free), len(free)), strict=True):
        colours[colour] = free[place]
    return tuple(colours)
