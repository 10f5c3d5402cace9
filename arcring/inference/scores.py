"""The scores of a runner's answers, and their wording. Evaluation and `arcring solve` share both."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

from arcring.inference.loading import LoadedModel
from arcring.inference.runner import Answers
from arcring.tasks.overlap import TrainedOn
from arcring.tasks.scoring import candidate_ceiling, describe_by_size, score_submission
from arcring.tasks.task import TaskSet
from arcring.tasks.values import count, some

logger = logging.getLogger(__name__)

CANNOT_TELL = (
    "these weights cannot tell whether they have seen these tasks, so the score may count leaked ones. They know "
    "nothing of what a pretrained model saw before, of generated tasks, or of an older run's data that was not found."
)


def leaked_tasks(members: Sequence[LoadedModel], tasks: TaskSet) -> list[str]:
    """The tasks with a test that any member was trained on. Warns of them, and of training data that is unknown."""
    is_scored = tasks.shapes[tasks.test_pairs, 2].any()  # If not, skip the search for an older run's training data.
    known = (each.record.found_pairs if is_scored else each.record.trained_on for each in members if each.record)
    trained_on = reduce(or_, filter(None, known), TrainedOn())
    if is_scored and not trained_on.can_tell(tasks):
        logger.warning("%s", CANNOT_TELL)
    if leaked := trained_on.exposure(tasks).leaked_ids:
        logger.warning(
            "leaked: the weights were trained on a test pair of %s, so leave them out of any score: %s.",
            *(count(len(leaked), "task"), some(leaked)),
        )
    return leaked


def score_answers(answers: Answers, tasks: TaskSet, leaked: Collection[str] = ()) -> dict[str, Any]:
    """The scores for scores.json, or {} if no task has solutions. Leaked tasks count only under the key `leaked`."""
    if not any(task.tests and all(pair.output is not None for pair in task.tests) for task in tasks):
        return {}
    scores = score_submission(answers.submission, tasks, leaked)
    scores |= {"pass_at_2": scores["score"], "ceiling": candidate_ceiling(answers.candidates, tasks, leaked)}
    if answers.by_solver:
        scores["by_solver"] = {
            solver: candidate_ceiling(Answers(ranked).submission, tasks, leaked)
            for solver, ranked in answers.by_solver.items()
        }
    return scores


def log_scores(scores: Mapping[str, Any], prefix: str = "") -> None:
    """The scores by size, and then the line of `describe_scores`."""
    if scores.get("by_size"):
        logger.info("%s", describe_by_size(scores["by_size"]))
    if scores:
        logger.info("%s%s", prefix, describe_scores(scores))


def describe_scores(scores: Mapping[str, Any]) -> str:
    """One line, which begins with the model's own score."""
    if scores["score"] is None:
        line = "no score, since the weights were trained on a test pair of every task"
    else:
        low, high = scores["score_interval"]
        line = (
            f"score {scores['score']:.4f} (95% interval {low:.4f} to {high:.4f})  pass_at_1 {scores['pass_at_1']:.4f}  "
            f"any_candidate {scores['ceiling']:.4f}  per_output {scores['per_output']:.4f}  "
            f"fully_solved {scores['fully_solved']:.4f}  tasks {scores['tasks']}"
        )
        if alone := scores.get("by_solver"):
            line = f"model {alone['model']:.4f}; task networks {alone['task_networks']:.4f}; together, {line}"
    if leaked := scores.get("leaked"):
        line += f"; leaked: {leaked['score']:.4f} on {count(leaked['tasks'], 'task')} with a test pair in training"
    return line
