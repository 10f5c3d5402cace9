import json

import pytest

from arcring.cli import main
from tests.tasks.samples import EXAMPLES, challenges, example, examples, messages, write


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
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("score 16.67% 95% interval")
    side = lines[0].replace("score", "side 1-10") + ", on 3 tasks"
    assert lines[2:] == ["per_output 25.00% 1 of 4 test inputs", "fully_solved 0.00% 0 of 3 tasks", side]


def test_tasks_without_solutions_and_a_missing_file_give_status_2(submission, tmp_path, capsys):
    tasks = write(tmp_path / "x_challenges.json", challenges(examples()))
    for path, cause in ((submission, f"{tasks}: the tasks have no solutions"), ("gone.json", "gone.json: cannot be")):
        with pytest.raises(SystemExit, match="2"):
            main(["score", path, "--tasks", tasks])
        assert cause in capsys.readouterr().err
