"""Views of a task: the user's own transform if there is one, a dihedral transform, and a permutation of the colours."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from arcring.config.plugins import load_plugin
from arcring.errors import UserError
from arcring.tasks.draws import Draws, derive_seed
from arcring.tasks.task import Grid, Pair

COLOURS = 10
IDENTITY = tuple(range(COLOURS))
DIHEDRAL_COUNTS = {"none": 1, "mirror": 2, "dihedral": 8}
VIEW_KINDS = 16


class UserTransform(NamedTuple):
    """One draw of --augment."""

    name: str
    forward: Callable[[Grid], Any]
    inverse: Callable[[Grid], Any]

    @classmethod
    def draw(cls, name: str, *seed: int | str) -> Self:
        drawn = load_plugin("augment", name)(np.random.default_rng(derive_seed("augment", *seed)))
        if not (isinstance(drawn, Sequence) and len(drawn) == 2 and all(map(callable, drawn))):
            raise UserError(f"--augment {name} must return two functions of a grid: a transform and its inverse.")
        return cls(name, *drawn)

    def apply(self, grid: Grid) -> Grid:
        changed = _as_grid(self.forward(grid.copy()))
        if changed is None:
            raise UserError(f"--augment {self.name} must give a non-empty 2-D array of whole numbers from 0 to 9.")
        return changed

    def undo(self, grid: Grid) -> Grid | None:
        """None for a generated grid that the transform cannot have made."""
        try:
            return _as_grid(self.inverse(grid.copy()))
        except (ValueError, IndexError):
            return None

    def check(self, grid: Grid) -> Grid:
        """As `apply`, having made sure that the inverse gives `grid` back."""
        changed = self.apply(grid)
        restored = self.undo(changed)
        if restored is None or not np.array_equal(restored, grid):
            raise UserError(
                f"the inverse of --augment {self.name} does not restore a grid of {grid.shape[0]}x{grid.shape[1]}, so "
                "voting could not undo it. Draw every random number before you define the two functions."
            )
        return changed


def _as_grid(value: Any) -> Grid | None:
    array = np.asarray(value)
    if array.ndim == 2 and array.size and array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < COLOURS:
        return np.ascontiguousarray(array, np.uint8)
    return None


class View(NamedTuple):
    dihedral: int = 0
    """Bit 0 mirrors left and right, bit 1 top and bottom, and bit 2 then transposes."""
    colours: tuple[int, ...] = IDENTITY
    transform: UserTransform | None = None
    """Applied before the other two."""

    @property
    def kind(self) -> int:
        """What a view embedding knows: the dihedral transform, and whether the colours changed."""
        return self.dihedral + 8 * (self.colours != IDENTITY)

    def apply(self, grid: Grid) -> Grid:
        grid = grid if self.transform is None else self.transform.apply(grid)
        return dihedral_transform(np.array(self.colours, np.uint8).take(grid), self.dihedral)

    def undo(self, grid: Grid) -> Grid | None:
        """None if the user's transform cannot be undone on this grid."""
        grid = undo_dihedral(grid, self.dihedral)
        grid = np.ascontiguousarray(np.argsort(self.colours).astype(np.uint8)[grid])
        return grid if self.transform is None else self.transform.undo(grid)


def dihedral_transform(grid: np.ndarray, number: int) -> np.ndarray:
    """Of the first two axes."""
    grid = grid[:: -1 if number & 2 else 1, :: -1 if number & 1 else 1]
    return grid.swapaxes(0, 1) if number & 4 else grid


def undo_dihedral(grid: np.ndarray, number: int) -> np.ndarray:
    return dihedral_transform(dihedral_transform(grid, number & 4), number & 3)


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
