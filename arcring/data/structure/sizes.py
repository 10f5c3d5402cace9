"""The size of an answer, fitted to the demonstrations."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from arcring.data.features import size_guesses
from arcring.data.grids import Grids
from arcring.data.objects import describe
from arcring.data.structure.analysis import Analysis

Shape = tuple[int, int]

SCALINGS = np.array(
    [
        *((factor, 1, 0) for factor in range(1, 6)),
        *((1, divisor, 0) for divisor in range(2, 6)),
        *((1, 1, offset) for offset in (-2, 2, -1, 1)),
        *((2, 1, offset) for offset in (-1, 1)),
    ]
)
"""A factor, a divisor and an offset. The first changes nothing."""
# The prior weight of each kind of rule. The input's own size has 1.
SCALED_INPUT, CONSTANT, OTHER, SCALED_OTHER = 6e-3, 2e-3, 1e-3, 4e-8


def fit_sizes(demos: Sequence[Analysis], answers: Sequence[Shape], query: Analysis, largest: int) -> dict[Shape, float]:
    """The query's possible sizes with their probabilities, likeliest first.

    A rule is a constant, or a scaling of the size of the input, of a crop or of a count. It must give the size of every
    demonstration's answer. If none does, the height and the width may each have their own.
    """
    analyses = [*demos, query]
    grids = Grids.of([each.grid for each in analyses])
    crops = ([each.crops[name].shape for each in analyses] for name in query.crops)
    guesses = np.array([*size_guesses(grids, describe(grids)).values(), *crops])  # The first is the input's size.
    factor, divisor, offset = SCALINGS.T[..., None, None]
    sizes = (guesses[:, None] * factor / divisor + offset).reshape(-1, len(analyses), 2)
    sizes = np.concatenate([sizes, np.broadcast_to(answers[0], (1, len(analyses), 2))])
    priors = np.full((len(guesses), len(SCALINGS)), SCALED_OTHER)
    priors[0], priors[:, 0], priors[0, 0] = SCALED_INPUT, OTHER, 1.0
    weights, wanted = np.append(priors, CONSTANT), sizes[:, -1]

    fits = (sizes[:, :-1] == np.array(answers)).all(1) & (wanted >= 1) & (wanted <= largest) & (wanted % 1 == 0)
    totals: dict[Shape, float] = defaultdict(float)
    for rule in np.flatnonzero(fits.all(1)):
        totals[int(wanted[rule, 0]), int(wanted[rule, 1])] += float(weights[rule])
    if not totals and fits.any(0).all():
        height, width = wanted[(fits * weights[:, None]).argmax(0), [0, 1]]
        totals[int(height), int(width)] = 1.0
    return {size: totals[size] / sum(totals.values()) for size in sorted(totals, key=lambda size: -totals[size])}
