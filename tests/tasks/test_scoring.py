import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcring.errors import UserError
from arcring.tasks.scoring import candidate_ceiling, describe_by_size, score_submission, wilson_interval
from arcring.tasks.sources import load_source, parse_tasks
from arcring.tasks.submission import as_json, read_submission, submission_text
from tests.tasks.samples import challenges, example, examples, messages, replace_somewhere, solutions, write, write_zip

TASKS = parse_tasks(examples(), "tasks")
RIGHT = {name: [np.uint8(grid) for grid in grids] for name, grids in solutions(examples()).items()}
WRONG = np.uint8([[0]])
# crop is solved at the second attempt, one of frame's two inputs at the first, and fall not at all.
MIXED = {
    "crop": [(WRONG, RIGHT["crop"][0])],
    "fall": [(RIGHT["fall"][0].T, RIGHT["fall"][0][:1])],
    "frame": [(RIGHT["frame"][0], WRONG), (RIGHT["frame"][0], WRONG)],
}


def test_the_scores_weigh_tasks_and_test_inputs_as_documented():
    with messages() as lines:
        scores = score_submission(MIXED, TASKS)
    assert scores == {
        "score": 1.5 / 3,
        "per_output": 2 / 4,
        "fully_solved": 1 / 3,
        "tasks": 3,
        "pass_at_1": 0.5 / 3,
        "test_inputs": 4,
        "score_interval": wilson_interval(0.5, 3),
        "by_size": [
            {"min_side": 1, "max_side": 10, "tasks": 3, "score": 0.5, "score_interval": wilson_interval(0.5, 3)}
        ],
    }
    assert lines == []
    frame_only = score_submission({"frame": [(grid, grid) for grid in RIGHT["frame"]]}, TASKS)
    assert (frame_only["score"], frame_only["per_output"]) == (1 / 3, 2 / 4)


def test_scores_by_size_group_tasks_by_their_largest_grid():
    def task(side):
        return {"train": [{"input": [[0] * side], "output": [[0]]}], "test": [{"input": [[0]], "output": [[0]]}]}

    tasks = parse_tasks({str(side): task(side) for side in (10, 11, 15, 30, 31)}, "tasks")
    groups = score_submission({name: [(WRONG, WRONG)] for name in ("10", "15")}, tasks)["by_size"]
    assert describe_by_size(groups) == (
        "score by largest side (95% interval): 1-10 1.0000 (0.2065 to 1.0000, 1 task); "
        "11-15 0.5000 (0.0945 to 0.9055, 2 tasks); 21-30 0.0000 (0.0000 to 0.7935, 1 task); "
        "over 30 0.0000 (0.0000 to 0.7935, 1 task)"
    )
    assert [group["tasks"] for group in score_submission({}, load_source("arc1:eval"))["by_size"]] == [77, 112, 93, 118]


def test_a_grid_that_only_broadcasts_to_the_answer_is_wrong():
    pair = {"input": [[1]], "output": [[0, 0], [0, 0]]}
    tasks = parse_tasks({"a": {"train": [pair], "test": [pair]}}, "tasks")
    assert score_submission({"a": [(WRONG, np.uint8([[0, 0, 0, 0]]))]}, tasks)["score"] == 0


def test_missing_answers_are_unsolved_and_extra_ones_are_reported():
    submission = {"crop": [(WRONG, WRONG), *MIXED["crop"]], "frame": MIXED["frame"][:1], "other": MIXED["crop"]}
    with messages() as lines:
        assert score_submission(submission, TASKS)["score"] == 0.5 / 3
    assert lines == [
        "The submission answers 1 task not in this set, which do not count: other.",
        "Answers are missing, and count as unsolved, in 2 tasks: fall, frame.",
    ]


def test_only_tasks_with_all_their_solutions_are_scored():
    values = {**examples(), "pairs": example("crop")["train"]}
    del values["frame"]["test"][1]["output"]
    with messages() as lines:
        scores = score_submission(MIXED, parse_tasks(values, "tasks"))
    assert (scores["score"], scores["tasks"], scores["test_inputs"]) == (0.5, 2, 2)
    assert lines == ["The scores leave out 2 tasks without a full set of solutions: frame, pairs."]
    with pytest.raises(UserError, match="no solutions"):
        score_submission(MIXED, parse_tasks(challenges(examples()), "tasks"))


def test_the_ceiling_counts_any_candidate():
    candidates = {"crop": [[WRONG, WRONG, RIGHT["crop"][0]]], "frame": [[], [RIGHT["frame"][1]]]}
    assert candidate_ceiling(candidates, TASKS) == 1.5 / 3


def test_the_interval_is_wilsons_and_has_width_at_both_ends():
    assert wilson_interval(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)
    assert wilson_interval(0.0, 20) == [0.0, pytest.approx(0.1611, abs=1e-4)]
    assert wilson_interval(1.0, 20) == [pytest.approx(0.8389, abs=1e-4), 1.0]


def test_a_submission_is_written_in_kaggles_form_and_read_back(tmp_path):
    path = tmp_path / "results" / "submission.json"
    write(path, submission_text(MIXED).encode())
    value = json.loads(path.read_text())
    assert value["crop"] == [{"attempt_1": [[0]], "attempt_2": [[0, 7, 0], [7, 5, 7]]}]
    write(tmp_path / "results" / "scores.json", {"score": 0.5})
    saved = json.dumps(value, indent=1).replace("attempt_", "Attempt ").replace(" 7", " 7.0").encode("utf-16")
    zipped = write_zip(tmp_path / "s.zip", {"answers.json": value})
    for other in (path, path.parent, zipped, write(tmp_path / "saved.json", saved)):
        assert as_json(read_submission(other)) == value


def test_a_task_may_be_named_test(tmp_path):
    (tmp_path / "s.json").write_text(submission_text({"test": MIXED["crop"]}))
    assert list(read_submission(tmp_path / "s.json")) == ["test"]


def test_a_missing_or_third_attempt_is_reported(tmp_path):
    value = {"a": [{"attempt_1": [[1]]}], "b": [{"attempt_1": [[1]], "attempt_2": [[2]], "attempt_3": [[3]]}]}
    with messages() as lines:
        read = as_json(read_submission(write(tmp_path / "s.json", value)))
    assert (read["a"][0]["attempt_2"], read["b"]) == ([[1]], [{"attempt_1": [[1]], "attempt_2": [[2]]}])
    assert 'no "attempt_2"' in lines[0] and "beyond the two that count: b[0]" in lines[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("output_id,output\na,|1|", 'line 2: the output_id is the text "a"'),
        ("output_id,output\na_0,|1|\na_0,|2|", "line 3: 'a_0' has a row already"),
        ("output_id,output\na_0,|1|,|2|", "line 2 has 3 columns"),
        ("output_id,output\na_999999999,|1|", "skips over 100"),
        ("output_id,answer\n", "begins with 'output_id,answer'"),
        ("output_id,output\n", "holds no answers"),
        ({"a": [{"attempt_0": [[1]], "attempt_1": [[1]]}]}, "attempts are numbered from 1"),
        ({"a": [{"answer": [[1]]}]}, 'has no "attempt_1"'),
        ({"a": {"attempt_1": [[1]], "attempt_2": [[1]]}}, "one for each test input"),
        (solutions(examples()), "[0] is a list, but an answer is"),
        (examples(), "holds tasks"),
        (example("crop"), "holds tasks"),
        ([], "holds a list"),
        ('{"a": [], "a": []}', "'a' twice"),
        ('{"a": []}\n{"b": []}', "holds JSON Lines"),
        ('{"a": [{"attempt_1": [[', "cut short"),
    ],
)
def test_a_broken_submission_is_refused_with_the_place(tmp_path, content, cause):
    with pytest.raises(UserError, match=r"s\.json.*" + re.escape(cause)):
        read_submission(write(tmp_path / "s.json", content))


@given(st.data())
def test_any_json_in_a_submission_is_scored_or_refused_by_name(tmp_path_factory, data):
    path = write(tmp_path_factory.getbasetemp() / "fuzzed.json", json.dumps(replace_somewhere(data, as_json(MIXED))))
    try:
        submission = read_submission(path)
    except UserError as error:
        assert str(error).startswith(path)
    else:
        assert 0 <= score_submission(submission, TASKS)["score"] <= 0.5
