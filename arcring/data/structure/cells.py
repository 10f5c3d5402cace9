"""One row of features for each cell of an answer, under each dihedral transform."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arcring.data import features
from arcring.data.augmentation import dihedral_transform
from arcring.data.grids import NONE, Grids, Integers
from arcring.data.objects import describe
from arcring.data.structure.analysis import Analysis
from arcring.data.structure.mappings import Planes, mapped, tiled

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
