"""From many views' answers to a ranking of distinct grids. Grids are text here, to be counted and stored."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from arcring.data.tasks import Grid

VOTE_WEIGHT = 1.0
_ZERO = ord("0")


class Ballot(NamedTuple):
    """One view's answer, as `Generated` describes it."""

    grid: str
    log_probability: float
    runner_up: str
    margin: float


def as_text(grid: Grid) -> str:
    return f"{grid.shape[1]}:{(grid + _ZERO).tobytes().decode()}"


def as_grid(text: str) -> Grid:
    width, _, cells = text.partition(":")
    return (np.frombuffer(cells.encode(), np.uint8) - np.uint8(_ZERO)).reshape(-1, int(width))


def merit(votes: int, log_probabilities: Sequence[float]) -> float:
    """How good a rescored grid is, from its votes and its log-probability under each view."""
    return VOTE_WEIGHT * math.log(votes) + math.fsum(log_probabilities) / len(log_probabilities)


def count_votes(ballots: Sequence[Ballot]) -> dict[str, int]:
    """Each grid's votes, most first. Of equals, the one that its views found likelier comes first."""
    scores: dict[str, list[float]] = {}
    for ballot in ballots:
        scores.setdefault(ballot.grid, []).append(ballot.log_probability)
    order = sorted(scores, key=lambda grid: (-len(scores[grid]), -sum(scores[grid])))
    return {grid: len(scores[grid]) for grid in order}


def rank(ballots: Sequence[Ballot], rescored: Mapping[str, Sequence[float]]) -> list[str]:
    """At least two distinct grids, best first, for any ballots at all. Rescored grids stay ahead of the rest."""
    votes = count_votes(ballots)
    if len(votes) == 1:
        return [*votes, min(ballots, key=lambda ballot: ballot.margin).runner_up]
    leaders = sorted((grid for grid in votes if grid in rescored), key=lambda grid: -merit(votes[grid], rescored[grid]))
    return leaders + [grid for grid in votes if grid not in rescored]
