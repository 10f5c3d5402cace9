"""A task's cells as the inputs of its networks: one for each value of a feature that its demonstrations have."""

import numpy as np
from numpy.typing import NDArray

from arcring.data.augmentation import COLOURS
from arcring.data.grids import NONE
from arcring.data.structure.cells import BACKGROUND, OWN, WRITTEN, Cells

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
