import io
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import chdir, nullcontext, redirect_stdout

import pytest
import torch

from arcring import ArcringError, Solver, UserError
from arcring.checkpoint import open_checkpoint, write_export
from arcring.config.values import build
from arcring.inference import command
from arcring.inference.journal import Journal
from arcring.inference.loading import solving_settings
from arcring.inference.options import parse_options
from arcring.optim.optimizer import Optimizer
from arcring.runtime.stopping import StopSignal
from arcring.runtime.world import World
from arcring.tasks.submission import read_submission
from tests import own_code
from tests.inference.test_released import EXPORT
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
    """The command, on a rank. Its time is up once it has added so many lines to its journal. Returns any error."""
    stop_signal, append, lines = StopSignal(), Journal.append, []

    def append_and_count(journal, results):
        append(journal, results)
        lines.append(results)
        if len(lines) == stop_after_lines:
            stop_signal.time_limit = 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "append", append_and_count)
        try:
            command.run(*parse_options(argv), stop_signal)
        except UserError as error:
            return str(error)


def solve_here(*argv, stop_after_lines=None):
    """In this process, as a world of one rank. Returns what it printed, and then any error."""
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as out:
        patch.setattr(command, "join_world", lambda *_: nullcontext(World(torch.device("cpu"))))
        patch.setattr(command, "configure_logging", lambda _: None)
        package = logging.getLogger("arcring")
        patch.setattr(package, "handlers", [logging.StreamHandler(out)])
        level = package.level
        package.setLevel(logging.INFO)
        named = {str(each).partition("=")[0]: str(each) for each in argv}  # The last of a flag wins.
        try:
            error = solve(list(named.values()), stop_after_lines)
        finally:
            package.setLevel(level)
    return out.getvalue() + (error or "")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"submission.json"}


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


def test_mistakes_are_refused_and_overwrite_nothing(run, flags, tmp_path):
    run, export = shutil.copytree(run, tmp_path / "run", symlinks=True), tmp_path / "export"
    write_export(open_checkpoint(run), export)
    shutil.copytree(export, tmp_path / "damaged")
    (tmp_path / "damaged/model.safetensors").write_bytes(b"cut")
    (tmp_path / "link.json").symlink_to(run / "config.json")
    for name in ("mine.json.progress", "mine.py"):
        (tmp_path / name).write_text("the user's")
    shutil.copy(tmp_path / "tasks.json", tmp_path / "x_challenges.json")
    flags[0], path = f"--checkpoint={run}", tmp_path / "out/submission.json"
    solve_here(*flags, "--views=1")
    before, shard = files(tmp_path), next(run.glob("latest/*.distcp"))
    of_the_run = [
        run / "config.json",
        run / "metrics.jsonl",
        run / "latest/manifest.json",
        shard,
        tmp_path / "link.json",
    ]
    for *changes, message in [
        *((f"--{flag}={tmp_path / 'tasks.json'}", "would overwrite an input") for flag in ("submission", "candidates")),
        *(
            (f"--{flag}={file}", f"{file} would overwrite")
            for flag in ("submission", "candidates")
            for file in of_the_run
        ),
        (f"--checkpoint={run / 'latest'}", f"--submission={run / 'status.json'}", "would overwrite"),
        (f"--checkpoint={export}", f"--submission={export / 'config.json'}", "would overwrite"),
        (f"--checkpoint={export}", f"--candidates={export / 'model.safetensors'}", "would overwrite"),
        ("--augment=mine:flip", f"--submission={tmp_path / 'mine.py'}", "would overwrite"),
        (f"--candidates={path.parent}/../out/submission.json", "clashes"),
        (f"--candidates={path}.progress", "clashes"),
        (f"--submission={tmp_path / 'mine.json'}", "mine.json.progress is a file"),
        (f"--tasks={tmp_path}/x_challenges.json", f"--submission={tmp_path}/x_solutions.json", "be read as one"),
        (f"--submission={tmp_path}", "is a folder"),
        ("--submission=/proc/nowhere/submission.json", "another path for --submission"),
        (f"--checkpoint={tmp_path / 'absent'}", "absent"),
        ("--views=100000000", "--time-limit=10", "at most 100,000"),
        ("--threads=100000", "at most 1,024"),
        ("--adapt-steps=auto", "Add --time-limit"),
        ("--adapt-steps=9", "--adapt-lr=1e30", "diverged"),
    ]:
        with chdir(tmp_path):
            assert message in solve_here(*flags, *changes), changes
        assert {file: text for file, text in files(tmp_path).items() if file.suffix != ".journal"} == before, changes
    for other in (tmp_path / "damaged", tmp_path / "absent"):
        assert f"{other} cannot join the ensemble" in solve_here("--checkpoint", run, other, *flags[1:])
    assert "no member" in solve_here("--checkpoint", run, export, *flags[1:], "--model-class=tests.own_code:Everything")
    assert path.read_bytes() == before[path]
    for folder in (run, export):  # A new file beside theirs is the user's to write, also a second time.
        for _ in range(2):
            assert "Wrote" in solve_here(*flags, f"--checkpoint={folder}", f"--submission={folder}/s.json", "--views=1")


def test_earlier_files_stay_until_there_is_an_answer_and_then_have_one_backup(flags, tmp_path, monkeypatch):
    paths = [tmp_path / "a/out.json", tmp_path / "b/out.json"]
    flags += [f"--submission={paths[0]}", f"--candidates={paths[1]}"]
    solve_here(*flags, "--views=3")
    # Release e98f83d left a record beside each file, and earlier files among the progress.
    (tmp_path / "a/out.json.progress").mkdir()
    for name in ("a/.out.json.work", f"a/out.json.progress/{'0' * 16}.earlier-1234.json"):
        (tmp_path / name).write_text("{}")
    before = files(tmp_path)
    printed = solve_here(*flags, "--views=3", "--time-limit=0.001")
    assert "stays as it was, with its earlier answers" in printed and "score" not in printed
    solve_here(*flags, "--views=3")
    assert files(tmp_path) == before

    flags += ["--views=8", "--generate-tokens=100"]
    assert f"{paths[1]} is now {paths[1]}.1" in solve_here(*flags, stop_after_lines=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(command, "_finish", lambda *_: 1 / 0)  # As after a kill, the journal is ahead of the last draft.
        solve_here(*flags, stop_after_lines=1)
    assert "is now" not in solve_here(*flags)
    backups = {path.with_name("out.json.1"): before[path] for path in paths}
    assert files(tmp_path) == before | backups | {path: path.read_bytes() for path in paths}


def test_placeholders_go_only_where_no_file_is_and_get_no_score_and_no_backup(flags, tmp_path):
    path = tmp_path / "out/submission.json"
    for _ in range(2):
        printed = solve_here(*flags, "--time-limit=0.001")
        assert "only placeholders, and there is no score" in printed and "0.0000" not in printed
        assert all(placeholders(written(tmp_path)))
    solve_here(*flags, "--views=1")
    assert list(path.parent.iterdir()) == [path]
    path.write_text("notes")
    with pytest.raises(ArcringError, match="stays as it was, and it is not a submission"):
        solve_here(*flags, "--time-limit=0.001")
    assert files(path.parent) == {path: b"notes"}
    assert f"{path} is now {path}.1" in solve_here(*flags, "--views=1")
    assert not any(placeholders(written(tmp_path))) and path.with_name("submission.json.1").read_text() == "notes"


def test_a_pipe_gets_the_answers_once_and_its_progress_is_in_the_working_folder(flags, tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    monkeypatch.setattr(command, "SECONDS_BETWEEN_DRAFTS", 0.0)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    flags += [f"--submission={pipe}", "--views=8"]
    assert "nothing reads from" in solve_here(*flags)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    for lines, left in ((1, ["pipe.progress"]), (None, [])):
        solve_here(*flags, stop_after_lines=lines)
        assert json.loads(os.read(reader, 1 << 16)).keys() == TASKS.keys()
        assert [path.name for path in here.iterdir()] == left and pipe.is_fifo()
    os.close(reader)


def test_the_last_line_scores_the_model_alone_and_leaked_tasks_apart(run, flags, tmp_path):
    (tmp_path / "tasks.json").write_text(json.dumps({"new": TASKS["new0"], "seen": swap_task(1, 2, seed=0)}))
    last = solve_here(*flags, "--views=1", "--task-networks=1").splitlines()[-1]
    assert last.startswith("model 0.0000") and "tasks 1; leaked: 1.0000 on 1 task" in last


def test_a_long_solve_resumes_after_a_short_one_has_finished_in_its_place(flags, tmp_path):
    solve_here(*flags, "--views=8", stop_after_lines=1)
    assert "Stopped" not in solve_here(*flags, "--views=1")
    assert "Resuming after 6 of 48" in solve_here(*flags, "--views=8")
    assert not list(tmp_path.glob("out/*.progress"))


def test_a_stop_while_the_model_is_read_leaves_placeholders_or_the_earlier_submission(flags, tmp_path, monkeypatch):
    def slow_disk(*_):
        released.wait(60)

    released = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr("arcring.inference.loading.open_checkpoint", slow_disk)
        assert "while the model was being read" in solve_here(*flags, "--time-limit=0.001")
        assert all(placeholders(written(tmp_path)))
        patch.undo()
        solve_here(*flags, "--views=1")
        patch.setattr("arcring.inference.loading.open_checkpoint", slow_disk)
        assert "stays as it was" in solve_here(*flags, "--views=1", "--time-limit=0.001")
    released.set()
    assert not any(placeholders(written(tmp_path)))


def test_an_ensemble_adapts_stops_and_resumes_and_writes_its_candidates(run, flags, tmp_path):
    candidates, settings = tmp_path / "candidates.jsonl", {"views": 2, "rescore_views": 1, "adapt_steps": 2}
    argv = ["--checkpoint", str(run), str(EXPORT), *flags[1:], f"--candidates={candidates}", "--adapt-batch-size=2"]
    argv += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert "Adapted 1 of 4 tasks, with 2 steps each" in solve_here(*argv, stop_after_lines=3)
    assert run_ranks(solve, 2, argv) == [None, None]
    submission = written(tmp_path)
    assert submission == Solver([run, EXPORT], device="cpu").solve(TASKS, adapt_batch_size=2, **settings)
    lines = [json.loads(line) for line in candidates.read_text().splitlines()]
    assert [(line["task"], line["test"]) for line in lines] == [
        (name, test) for name, task in TASKS.items() for test in range(len(task["test"]))
    ]
    for line in lines:
        assert [each["grid"] for each in line["candidates"][:2]] == [*submission[line["task"]][line["test"]].values()]
        assert sum(each["votes"] for each in line["candidates"]) == 4
        assert all(each["log_probability"] <= 0 for each in line["candidates"] if each["votes"])
    assert any(each["rescored_log_probability"] for line in lines for each in line["candidates"])


class StepClock:
    """Time that passes only in optimizer steps, 0.1 seconds each."""

    now = 0.0

    @classmethod
    def monotonic(cls):
        return cls.now


def solve_on_the_step_clock(argv, stop_after_lines=None):
    step = Optimizer.step

    def timed_step(*arguments, **keywords):
        StepClock.now += 0.1
        return step(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as out:
        patch.setattr(Optimizer, "step", timed_step)
        for module in ("runtime.stopping", "inference.runner", "inference.adaptation"):
            patch.setattr(f"arcring.{module}.time", StepClock)
        assert solve(argv, stop_after_lines) is None
    return out.getvalue(), StepClock.now


def test_auto_adapts_the_tasks_that_the_time_allows_and_goes_on_with_the_rest_on_other_ranks(flags, tmp_path):
    flags += ["--adapt-steps=auto", "--views=1", "--adapt-batch-size=2"]
    [(output, seconds)] = run_ranks(solve_on_the_step_clock, 1, [*flags, "--time-limit=5.5"])
    assert "Adapted 1 of 4 tasks, with 10 steps each" in output
    assert seconds < 2 and not any(placeholders(written(tmp_path)))
    (output, seconds), (_, other_seconds) = run_ranks(solve_on_the_step_clock, 2, [*flags, "--time-limit=8"])
    assert "Resuming after" in output and re.search(r"Adapted 4 of 4 tasks, with 10 to 3\d steps each", output)
    assert 2.8 < seconds < 3.3 and 2.8 < other_seconds < 3.3 and not list(tmp_path.glob("out/*.progress"))
