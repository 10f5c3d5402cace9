import json
import re
import signal
import subprocess
import sys
import time

import pytest

from arcring import Solver, UserError
from arcring.config.values import build
from arcring.inference import command
from arcring.inference.journal import Journal
from arcring.inference.loading import solving_settings
from arcring.inference.options import parse_options
from arcring.runtime import heartbeat
from arcring.runtime.stopping import StopSignal
from arcring.tasks.submission import read_submission
from tests import own_code
from tests.inference.trained import swap_task
from tests.ranks import run_ranks

TASKS = {f"new{n}": swap_task(1 + n % 2, 4, seed=60 + n, tests=1 + n % 2) for n in range(4)}
PLACEHOLDER = [[0, 0], [0, 0]]


@pytest.fixture
def flags(run, tmp_path):
    (tmp_path / "tasks.json").write_text(json.dumps(TASKS))
    paths = {"checkpoint": run, "tasks": tmp_path / "tasks.json", "submission": tmp_path / "out" / "submission.json"}
    return [f"--{name}={path}" for name, path in paths.items()] + ["--threads=1", "--device=cpu"]


def written(tmp_path):
    """The submission, which must be valid and complete."""
    path = tmp_path / "out" / "submission.json"
    assert {task: len(entries) for task, entries in read_submission(path).items()} == {
        name: len(task["test"]) for name, task in TASKS.items()
    }
    return json.loads(path.read_text())


def placeholders(submission):
    return [entry["attempt_1"] == PLACEHOLDER for entries in submission.values() for entry in entries]


def solve(argv, stop_after_lines=None):
    """The command, on a rank. Its time is up once the journal has so many lines."""
    options, changes = parse_options(argv)
    stop_signal = StopSignal()
    if stop_after_lines is not None:
        heartbeat.SECONDS_BETWEEN_ROUNDS, append = 0.0, Journal.append

        def append_and_count(journal, results):
            append(journal, results)
            if sum(len(path.read_bytes().splitlines()) for path in folder.iterdir()) >= stop_after_lines:
                stop_signal.time_limit = 0

        folder = options.submission.with_name("submission.json.progress")
        Journal.append = append_and_count
    try:
        command.run(options, changes, stop_signal)
    except UserError as error:
        return str(error)


def test_a_solve_that_is_cut_short_resumes_on_other_ranks_with_the_same_answers(run, flags, tmp_path):
    flags += ["--adapt-steps=6", "--views=4", "--rescore-views=2"]
    expected = Solver(run, device="cpu").solve(TASKS, adapt_steps=6, views=4, rescore_views=2)
    run_ranks(solve, 1, [*flags, "--time-limit=0.001"])
    assert all(placeholders(written(tmp_path)))
    run_ranks(solve, 1, flags, 2)  # The answers without adaptation, and then the first task's.
    partial = written(tmp_path)
    assert not any(placeholders(partial)) and partial["new0"] == expected["new0"] and partial != expected
    run_ranks(solve, 2, flags)
    assert written(tmp_path) == expected
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["submission.json"]


def test_a_signal_leaves_a_complete_submission_and_scores(flags, tmp_path):
    argv = [sys.executable, "-m", "arcring.solve", *flags, "--adapt-steps=1000000"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            deadline = time.monotonic() + 120
            while not any(path.stat().st_size for path in tmp_path.glob("out/*.progress/*")):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            written(tmp_path)
            process.send_signal(signal.SIGTERM)
            output = process.communicate(timeout=20)[0]
        finally:
            process.kill()
    assert process.returncode == 0 and "Stopped by a signal" in output and re.search(r"score 0\.\d+", output)
    assert "score by largest side" in output
    assert not any(placeholders(written(tmp_path)))


def test_only_named_flags_replace_the_runs_settings(flags):
    assert parse_options(flags)[1] == {}
    named = parse_options([*flags, "--views", "8", "--no-use-ema", "--context-pairs=2"])[1]
    assert named == {"views": 8, "use_ema": False, "context_pairs": 2}


def test_a_runs_own_code_is_needed_by_name_and_its_loss_only_to_adapt(flags):
    own = {"model_class": "tests.own_code:ForwardOnly", "augment": "tests.own_code:border", "loss": "absent:loss"}
    saved, named = build(own), [f"--model-class={own['model_class']}", f"--augment={own['augment']}"]
    with pytest.raises(UserError, match=" ".join(named).replace("=", " ") + "`"):
        solving_settings(saved, parse_options(flags)[1])
    changes = parse_options(flags + named)[1]
    assert solving_settings(saved, changes).model.model_class.target is own_code.ForwardOnly
    with pytest.raises(UserError, match="Add `--loss absent:loss`"):
        solving_settings(saved, changes, adapts=True)
    changes = parse_options([*flags, named[0], "--augment", "none", "--loss", "none"])[1]
    without = solving_settings(saved, changes, adapts=True)
    assert without.training.loss is without.episodes.augment is None


def test_only_one_rank_names_a_value_that_cannot_be_read(capsys):
    with pytest.raises(SystemExit):
        parse_options(["--checkpoint=a", "--tasks=b", "--submission=c", "--views=many"], quiet=True)
    assert capsys.readouterr() == ("", "")


def test_mistakes_are_refused_and_overwrite_nothing(flags, tmp_path):
    for flag, message in [
        (f"--submission={tmp_path / 'tasks.json'}", "would overwrite the tasks"),
        (f"--submission={tmp_path}", "is a folder"),
        ("--submission=/proc/nowhere/submission.json", "another path for --submission"),
        (f"--checkpoint={tmp_path / 'absent'}", "absent"),
    ]:
        others = [each for each in flags if each.split("=")[0] != flag.split("=")[0]]
        assert message in run_ranks(solve, 1, [*others, flag])[0]
    assert json.loads((tmp_path / "tasks.json").read_text()) == TASKS and not (tmp_path / "out").exists()
