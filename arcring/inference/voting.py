"""From many views' answers to a ranking of distinct grids. Grids are text here, to be counted and stored."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from arcring.tasks.task import Grid

TRUSTED_AGREEMENT = 0.6
_ZERO = ord("0")


class Vote(NamedTuple):
    """One view's answer, as `Generated` describes it. `runner_up` equals `grid` if there is none."""

    grid: str
    log_probability: float
    runner_up: str
    margin: float


class NetworkVote(NamedTuple):
    """One task network's answer."""

    grid: str
    log_probability: float
    size_probability: float


class Ranking(NamedTuple):
    grids: list[str]
    agreement: float
    """The first grid's share of the votes."""


class Candidate(NamedTuple):
    grid: Grid
    votes: int
    log_probability: float | None
    """The mean under the views that voted for it."""
    rescored_log_probability: float | None
    """The mean under the rescoring views."""
    network_votes: int = 0
    network_log_probability: float | None = None
    """The mean under the task networks that voted for it."""


def as_text(grid: Grid) -> str:
    return f"{grid.shape[1]}:{(grid + _ZERO).tobytes().decode()}"


def as_grid(text: str) -> Grid:
    width, _, cells = text.partition(":")
    return (np.frombuffer(cells.encode(), np.uint8) - np.uint8(_ZERO)).reshape(-1, int(width))


def count_votes(votes: Sequence[Vote]) -> dict[str, int]:
    """Each grid's number of votes, most first. The total log-probability breaks a tie."""
    scores: dict[str, list[float]] = {}
    for vote in votes:
        scores.setdefault(vote.grid, []).append(vote.log_probability)
    order = sorted(scores, key=lambda grid: (-len(scores[grid]), -sum(scores[grid])))
    return {grid: len(scores[grid]) for grid in order}


def rank(votes: Sequence[Vote], rescored: Mapping[str, Sequence[float]], as_nvarc: bool = False) -> list[str]:
    """Distinct grids, best first. Those in `rescored`, which has their log-probability under each view, come first.

    To the mean of those, NVARC adds the number of votes, and otherwise its logarithm is added. If all views agree, the
    second grid is the closest runner-up.
    """
    counts = count_votes(votes)
    if len(counts) == 1:
        by_margin = sorted(votes, key=lambda vote: vote.margin)
        return [*counts, *[vote.runner_up for vote in by_margin if vote.runner_up not in counts][:1]]

    def score(grid: str) -> float:
        return (counts[grid] if as_nvarc else math.log(counts[grid])) + math.fsum(rescored[grid]) / len(rescored[grid])

    leaders = sorted((grid for grid in counts if grid in rescored), key=score, reverse=True)
    return leaders + [grid for grid in counts if grid not in rescored]


def ranked_candidates(
    copies: Sequence[tuple[Sequence[Vote], Sequence[Mapping[str, float]]]], as_nvarc: bool = False
) -> list[Candidate]:
    """One test input's grids, best first, from each copy's votes and the scores of its rescoring views."""
    rankings = []
    voted: dict[str, list[float]] = {}
    rescored: dict[str, list[float]] = {}
    for votes, scores in copies:
        shared = set.intersection(*map(set, scores)) if scores else set()
        by_grid = {grid: [view[grid] for view in scores] for grid in shared}
        grids = rank(votes, by_grid, as_nvarc)
        rankings.append(Ranking(grids, sum(vote.grid == grids[0] for vote in votes) / max(1, len(votes))))
        for vote in votes:
            voted.setdefault(vote.grid, []).append(vote.log_probability)
        for grid, values in by_grid.items():
            rescored.setdefault(grid, []).extend(values)
    return [
        Candidate(as_grid(grid), len(voted.get(grid, ())), _mean(voted.get(grid)), _mean(rescored.get(grid)))
        for grid in merge(rankings)
    ]


def with_network_votes(
    candidates: Sequence[Candidate], votes: Sequence[NetworkVote], model_weight: float
) -> list[Candidate]:
    """The model's candidates and the task networks' grids, best first. A network weighs less the less certain it is."""
    if not votes:
        return list(candidates)
    by_grid = {as_text(each.grid): each for each in candidates}
    # Rescoring and merging may have ranked the grids out of vote order. Sorting the counts preserves that ranking.
    counts = sorted((each.votes for each in candidates), reverse=True)
    weights = defaultdict(
        float, zip(by_grid, (model_weight * each / max(1, sum(counts)) for each in counts), strict=True)
    )
    networks = sum(vote.size_probability for vote in votes)
    for vote in votes:
        weights[vote.grid] += vote.size_probability / (1 - vote.log_probability) / networks
    voted = {grid: [vote.log_probability for vote in votes if vote.grid == grid] for grid in weights}
    return [
        (by_grid.get(grid) or Candidate(as_grid(grid), 0, None, None))._replace(
            network_votes=len(voted[grid]), network_log_probability=_mean(voted[grid])
        )
        for grid in sorted(weights, key=lambda grid: -weights[grid])
    ]


def _mean(values: Sequence[float] | None) -> float | None:
    """None if there are no values, or if the mean is not finite, which JSON cannot hold."""
    return sum(values) / len(values) if values and math.isfinite(sum(values)) else None


def merge(rankings: Sequence[Ranking]) -> list[str]:
    """Alternate between the augmented copy's grids and the upright copy's, if there is one, so each has an attempt.

    Where rotated and reflected views disagree, the rule probably depends on direction, and the upright copy leads.
    """
    if rankings and rankings[0].agreement < TRUSTED_AGREEMENT:
        rankings = rankings[::-1]
    alternating = chain.from_iterable(zip_longest(*(ranking.grids for ranking in rankings)))
    return [grid for grid in dict.fromkeys(alternating) if grid is not None]
