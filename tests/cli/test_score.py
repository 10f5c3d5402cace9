import json

import pytest

from arcring.cli import main
from arcring.tasks.sources import load_source
from tests.tasks.samples import EXAMPLES, challenges, example, examples, messages, solutions, write


@pytest.fixture
def submission(tmp_path):
    answer = {"attempt_1": [[0]], "attempt_2": example("frame")["test"][0]["output"]}
    return write(tmp_path / "submission.json", {"frame": [answer, answer]})


def test_scores_are_printed_as_json_or_as_a_table(submission, capsys):
    with messages():
        main(["score", submission, "--tasks", str(EXAMPLES), "--json"])
        scores = json.loads(capsys.readouterr().out)
        main(["score", submission, "--tasks", str(EXAMPLES)])
    assert [scores[name] for name in ("score", "per_output", "fully_solved", "tasks")] == [0.5 / 3, 0.25, 0, 3]
    assert scores["per_task"] == [{"id": "crop", "score": 0}, {"id": "fall", "score": 0}, {"id": "frame", "score": 0.5}]
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("score 0.1667 95% interval")
    side = lines[0].replace("score", "side 1-10") + ", on 3 tasks"
    assert lines[2:] == ["per_output 0.2500 1 of 4 test inputs", "fully_solved 0.0000 0 of 3 tasks", side]


def test_tasks_without_solutions_and_a_missing_file_give_status_2(submission, tmp_path, capsys):
    tasks = write(tmp_path / "x_challenges.json", challenges(examples()))
    for path, cause in ((submission, f"{tasks}: the tasks have no solutions"), ("gone.json", "gone.json: cannot be")):
        with pytest.raises(SystemExit, match="2"):
            main(["score", path, "--tasks", tasks])
        assert cause in capsys.readouterr().err


@pytest.fixture
def score(tmp_path, capsys):
    """The score of `{id: [grid or None, ...]}`, or the message that refuses it."""

    def score(grids, tasks):
        value = {id: [grid and {"attempt_1": grid, "attempt_2": [[0]]} for grid in each] for id, each in grids.items()}
        try:
            with messages():
                main(["score", write(tmp_path / "s.json", value), "--tasks", str(tasks), "--json"])
        except SystemExit as exit:
            assert exit.code == 2
            return capsys.readouterr().err
        return json.loads(capsys.readouterr().out)["score"]

    return score


def test_answers_to_kaggles_revision_are_refused_with_the_remedy(score):
    right = {task.id: [pair.output.tolist() for pair in task.tests] for task in load_source("arc2:eval")}
    assert score(right, "arc2:eval") == 1
    right["4a21e3da"].insert(0, [[1, 2]])  # Kaggle's copy has a further first test input in five tasks.
    message = score(right, "arc2:eval")
    assert "1 task: 4a21e3da" in message and "--tasks arc-agi_evaluation_challenges.json" in message


def test_answers_in_the_wrong_places_are_refused_but_incomplete_or_wrong_ones_are_scored(score):
    first, second = solutions(examples())["frame"]
    for answers in ([second, first], [second], [first, second, first]):
        assert "made for other tasks" in score({"frame": answers}, EXAMPLES)
    for answers in ([first], [first, first], [None, second], [first, None, None]):
        assert score({"frame": answers, "unknown": [first]}, EXAMPLES) == 0.5 / 3
    assert score({}, EXAMPLES) == 0


def test_a_model_that_copies_a_grid_of_the_task_is_not_taken_for_another_revision(score, tmp_path):
    left, right = [[1, 2, 3, 4, 5]] * 3, [[5, 4, 3, 2, 1]] * 3
    classes = [{"input": [[1]], "output": left}, {"input": [[2]], "output": right}]
    mirrors = [{"input": right, "output": left}, {"input": left, "output": right}]
    for train, test in ((classes, classes), ([{"input": [[1, 2]], "output": [[2, 1]]}], mirrors)):
        assert score({"a": [right, left]}, write(tmp_path / "a.json", {"train": train, "test": test})) == 0


def test_a_submission_that_answers_none_of_the_tasks_is_refused(score, tmp_path):
    assert f"answers none of the tasks of {EXAMPLES}. It answers other." in score({"other": [[[1]]]}, EXAMPLES)
    assert "gives them no ids" in score({"crop": [[[1]]]}, write(tmp_path / "list.json", [example("crop")]))
