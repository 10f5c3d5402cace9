"""Scores of generated answers. An answer is right only if its size and every cell are."""

import bisect
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from arcring.errors import UserError
from arcring.tasks.submission import Submission
from arcring.tasks.task import Grid, Task, TaskSet
from arcring.tasks.values import count, some

logger = logging.getLogger(__name__)

SIZE_LIMITS = (10, 15, 20, 30)  # `by_size` groups tasks by their largest side. Larger ones make a last group.

Candidates = Mapping[str, Sequence[Sequence[Grid]]]  # task id -> test input -> grids


def score_submission(submission: Submission, tasks: TaskSet, leaked: Collection[str] = ()) -> dict[str, Any]:
    """Score the tasks that have all their solutions and are not `leaked`. `tasks` and `test_inputs` count those.

    If there are none, each score is None. The leaked tasks have their own score under the key `leaked`.
    """
    clean, seen = _split(tasks, leaked)
    for warning in mismatches(submission, tasks):
        logger.warning("%s", warning)
    solved = _solved(submission, clean)
    score, test_inputs = _mean_share(solved), sum(map(len, solved))
    scores = {
        "score": score,
        "per_output": sum(map(sum, solved)) / test_inputs if solved else None,
        "fully_solved": sum(map(all, solved)) / len(solved) if solved else None,
        "tasks": len(solved),
        "pass_at_1": _mean_share(_solved(submission, clean, attempts=1)),
        "test_inputs": test_inputs,
        "score_interval": None if score is None else wilson_interval(score, len(solved)),
        "by_size": _by_size(clean, solved),
    }
    return scores | ({"leaked": {"tasks": len(seen), "score": _mean_share(_solved(submission, seen))}} if seen else {})


def task_scores(submission: Submission, tasks: TaskSet) -> list[dict[str, Any]]:
    """The id and score of each task that has all its solutions."""
    scored = _scorable(tasks)
    solved = _solved(submission, scored)
    return [{"id": task.id, "score": sum(tests) / len(tests)} for task, tests in zip(scored, solved, strict=True)]


def describe_by_size(by_size: Sequence[Mapping[str, Any]]) -> str:
    """The `by_size` of `score_submission` as one line for a log."""
    groups = [
        f"{size_label(group)} {group['score']:.4f} ({interval_text(group)}, {count(group['tasks'], 'task')})"
        for group in by_size
    ]
    return f"score by largest side (95% interval): {'; '.join(groups)}"


def interval_text(scores: Mapping[str, Any]) -> str:
    return "{:.4f} to {:.4f}".format(*scores["score_interval"])


def size_label(group: Mapping[str, Any]) -> str:
    low, high = group["min_side"], group["max_side"]
    return f"over {low - 1}" if high is None else f"{low}-{high}"


def candidate_ceiling(candidates: Candidates, tasks: TaskSet, leaked: Collection[str] = ()) -> float | None:
    """The `score` of always picking the right grid when it is among the candidates."""
    return _mean_share(_solved(candidates, _split(tasks, leaked)[0]))


def wilson_interval(share: float, tasks: int) -> list[float]:
    """Wilson's 95% interval with the task as the unit, since the test inputs of one task are not independent."""
    spread = NormalDist().inv_cdf(0.975) ** 2 / tasks
    centre = (share + spread / 2) / (1 + spread)
    radius = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return [0.0 if share == 0 else centre - radius, 1.0 if share == 1 else centre + radius]


def _split(tasks: TaskSet, leaked: Collection[str]) -> tuple[list[Task], list[Task]]:
    """The tasks that can be scored: those that are not leaked, and those that are."""
    scored, ids = _scorable(tasks), set(leaked)
    return [task for task in scored if task.id not in ids], [task for task in scored if task.id in ids]


def _scorable(tasks: TaskSet) -> list[Task]:
    scored = [task for task in tasks.select(np.flatnonzero(tasks.test_counts)) if task.has_solutions]
    if not scored:
        raise UserError(
            "the tasks have no solutions to score against. Give task files with test outputs, "
            "or put X_solutions.json beside X_challenges.json."
        )
    return scored


def _solved(answers: Candidates, tasks: Sequence[Task], attempts: int | None = None) -> list[list[bool]]:
    """For each task and test input, whether one of the first `attempts` grids is right."""
    solved = []
    for task in tasks:
        given = [*answers.get(task.id, ()), *[()] * len(task.tests)]
        solved.append(
            [
                any(pair.output is not None and np.array_equal(grid, pair.output) for grid in grids[:attempts])
                for pair, grids in zip(task.tests, given, strict=False)
            ]
        )
    return solved


def _by_size(tasks: Sequence[Task], solved: list[list[bool]]) -> list[dict[str, Any]]:
    """The score of each group of sizes that has tasks."""
    places = [bisect.bisect_left(SIZE_LIMITS, task.largest_side) for task in tasks]
    groups = []
    for place in sorted(set(places)):
        members = [task for task, own in zip(solved, places, strict=True) if own == place]
        score = _mean_share(members) or 0.0
        groups.append(
            {
                "min_side": (0, *SIZE_LIMITS)[place] + 1,
                "max_side": (*SIZE_LIMITS, None)[place],
                "tasks": len(members),
                "score": score,
                "score_interval": wilson_interval(score, len(members)),
            }
        )
    return groups


def _mean_share(solved: list[list[bool]]) -> float | None:
    return math.fsum(sum(task) / len(task) for task in solved) / len(solved) if solved else None


def mismatches(submission: Submission, tasks: TaskSet) -> Iterator[str]:
    """A warning for each way in which the submission does not fit the tasks."""
    known, scored = set(tasks.ids), _scorable(tasks)
    short = [task.id for task in scored if len(submission.get(task.id, ())) < len(task.tests)]
    for ids, message in (
        (known - {task.id for task in scored}, "The scores leave out {} without a full set of solutions: {}."),
        (submission.keys() - known, "The submission answers {} not in this set, which do not count: {}."),
        (short, "Answers are missing, and count as unsolved, in {}: {}."),
    ):
        if ids:
            yield message.format(count(len(ids), "task"), some(sorted(ids)))
