import pytest

from arcring.inference.runner import Answers
from arcring.inference.scores import describe_scores, score_answers
from arcring.inference.voting import Candidate
from arcring.tasks.sources import parse_tasks

PAIR = {"input": [[1]], "output": [[2]]}
TASKS = parse_tasks({name: {"train": [PAIR], "test": [PAIR]} for name in "abcd"}, "tasks")


def solving(ids):
    right = [Candidate(TASKS[0].tests[0].output, 1, None, None)]
    return {task: [right if task in ids else []] for task in TASKS.ids}


ANSWERS = Answers(solving("abd"), {"model": solving("d"), "task_networks": solving("ab")})


def test_leaked_tasks_count_in_no_score_but_their_own():
    scores = score_answers(ANSWERS, TASKS, leaked=["d"])
    assert [scores[name] for name in ("score", "pass_at_1", "ceiling", "per_output")] == pytest.approx([2 / 3] * 4)
    assert scores["by_solver"] == {"model": 0, "task_networks": 2 / 3}
    assert (scores["tasks"], scores["leaked"]) == (3, {"tasks": 1, "score": 1})
    assert describe_scores(scores).startswith("model 0.0000; task networks 0.6667; together, score 0.6667 (")
    assert not score_answers(Answers(ANSWERS.ranked), TASKS).keys() & {"leaked", "by_solver"}


def test_there_is_no_score_if_every_task_is_leaked():
    scores = score_answers(ANSWERS, TASKS, leaked=list("abcd"))
    assert {scores[name] for name in ("score", "pass_at_1", "ceiling", "per_output", "score_interval")} == {None}
    assert scores["by_solver"] == {"model": None, "task_networks": None}
    assert describe_scores(scores).startswith("no score") and "leaked: 0.7500 on 4 tasks" in describe_scores(scores)
