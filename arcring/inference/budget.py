"""How long each group of tasks is adapted: a number of steps, or under `--adapt-steps auto` a share of the time."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from arcring.inference.batching import expected_cells
from arcring.tasks.task import TaskSet

FEWEST_STEPS = 10
"""With less time than these take, it is better to adapt some tasks and leave the others."""
STEP_OVERHEAD_TOKENS = 1000
ANSWER_OVERHEAD_CELLS = 20
SPARE_SECONDS = 1.0


class Steps:
    """A length in optimizer steps."""

    def __init__(self, total: int) -> None:
        self.total = total

    def schedule(self) -> Iterator[int]:
        """For each optimizer step, its place in a learning-rate schedule from 1 to `total`."""
        return iter(range(1, self.total + 1))


class Seconds:
    """A length in time. The learning-rate schedule follows the clock, so it ends on time at any pace."""

    total = 1000

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.steps, self.spent = 0, 0.0

    def schedule(self) -> Iterator[int]:
        start, share = time.monotonic(), 0.0
        while share < 1:
            expected_end = self.spent + self.spent / max(1, self.steps)
            self.steps += 1
            share = min(expected_end / self._seconds if expected_end < self._seconds else 1, self.steps / FEWEST_STEPS)
            yield max(1, math.ceil(share * self.total))
            self.spent = time.monotonic() - start


Length = Steps | Seconds


class Cost(NamedTuple):
    """A group's estimated costs. Only their ratios to those of other groups matter."""

    training: float
    answering: float


def mean_cells(tasks: TaskSet) -> float:
    """Of a pair."""
    return tasks.shapes[:, ::2].astype(float).ravel() @ tasks.shapes[:, 1::2].ravel() / len(tasks.shapes)


def estimate_cost(group: TaskSet, batch_size: int, context_pairs: int, max_side: int) -> Cost:
    """That of training is for as many steps as the group has tasks."""
    pairs = 1 + min(context_pairs, max(0.0, float(group.demo_counts.mean()) - 1))
    cells = [expected_cells(task, pair.input, max_side) for task in group for pair in task.tests]
    step = STEP_OVERHEAD_TOKENS + batch_size * pairs * mean_cells(group)
    return Cost(len(group) * step, sum(cells) + ANSWER_OVERHEAD_CELLS * len(cells))


class TimeBudget:
    """Shares one rank's time among its groups, so that all get about as many steps. Each share is worked out when it
    is due, so later groups make up for an estimate that was wrong."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        self._costs = costs
        self._training_left = list(accumulate(cost.training for cost in reversed(costs)))[::-1]
        self._answering_left = list(accumulate(cost.answering for cost in reversed(costs)))[::-1]
        self._paces: list[float] = []

    def note_answering(self, group: int, seconds: float) -> None:
        """`seconds` is all that the group took apart from its training steps."""
        self._paces.append(seconds / self._costs[group].answering)

    def training_seconds(self, group: int, seconds_left: float) -> float:
        # Nothing can make up for the last group, so it gets twice the expected time to answer.
        answering = median(self._paces[-5:]) * (self._answering_left[group] + self._costs[-1].answering)
        spare = max(0.0, seconds_left - answering - SPARE_SECONDS)
        return spare * self._costs[group].training / self._training_left[group]
