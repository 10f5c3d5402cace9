"""From many views' answers to a ranking of distinct grids. Grids are text here, to be counted and stored."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from arcring.tasks.task import Grid

VOTE_WEIGHT = 1.0
TRUSTED_AGREEMENT = 0.6
_ZERO = ord("0")


class Ballot(NamedTuple):
    """One view's answer, as `Generated` describes it."""

    grid: str
    log_probability: float
    runner_up: str
    margin: float


class Ranking(NamedTuple):
    grids: list[str]
    agreement: float
    """The first grid's share of the votes."""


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


def merge(rankings: Sequence[Ranking]) -> list[str]:
    """The turned copy's grids and the upright copy's, if there is one, in turn. So each has one of the two attempts.

    Turned views that disagree are the sign of a rule that depends on direction, and then the upright copy leads.
    """
    if rankings and rankings[0].agreement < TRUSTED_AGREEMENT:
        rankings = rankings[::-1]
    in_turn = chain.from_iterable(zip_longest(*(ranking.grids for ranking in rankings)))
    return [grid for grid in dict.fromkeys(in_turn) if grid is not None]
