"""Weights know what they were trained on, and a setting of a finished run takes effect or is refused."""

import json
import shutil
from pathlib import Path

import pytest

import arcring
from arcring.cli import main
from arcring.config.request import Request
from arcring.errors import UserError
from arcring.training.setup import prepare
from tests.runs.jobs import contents, launch, read_json, write_tasks
from tests.tasks.samples import messages

RELEASED = Path(__file__).parent / "fixtures/format-1"


def uniform_tasks(path, colour, sides):
    """No rule gives these answers, so only a leak can score."""
    demos = [{"input": [[1]], "output": [[0]]}]
    tests = {f"side{side}": {"input": [[colour] * side] * side, "output": [[0] * (5 - side)]} for side in sides}
    path.write_text(json.dumps({name: {"train": demos, "test": [test]} for name, test in tests.items()}))
    return str(path)


def test_leaks_are_known_through_init_from_and_exports_without_the_data(tmp_path, capsys):
    scored, copy = uniform_tasks(tmp_path / "scored.json", 1, [2, 3]), uniform_tasks(tmp_path / "copy.json", 2, [2])
    common = {"config": "tiny", "steps": 1, "views": 1, "device": "cpu", "threads": 1, "test_epochs": 1}
    clean = arcring.fit(**common, train_data=[copy], eval_data=[scored], out_dir=tmp_path / "clean").scores["eval"]
    assert (clean["tasks"], clean["leaked_ids"], "leaked" in clean) == (2, [], False)

    arcring.fit(**common, train_data=[copy], eval_data=[], out_dir=tmp_path / "parent")
    Path(copy).unlink()
    main(["export", str(tmp_path / "parent"), str(tmp_path / "export")])
    common |= {"train_data": [uniform_tasks(tmp_path / "other.json", 1, [4])], "out_dir": tmp_path / "child"}
    child = arcring.fit(**common, eval_data=[scored], init_from=tmp_path / "export").scores["eval"]
    assert (child["tasks"], child["leaked_ids"], child["leaked"]["tasks"]) == (1, ["side2"], 1)
    assert (clean["validation"]["examples"], child["validation"]["examples"]) == (2, 1)

    for name in ("parent", "export"):
        shutil.rmtree(tmp_path / name)
    only_leaked = uniform_tasks(tmp_path / "leaked.json", 3, [2, 4])
    flags = {"eval_data": [only_leaked], "keep_best": "score", "tensorboard": True, "steps": 2}
    scores = arcring.fit(**common | flags).scores["eval"]
    assert (scores["score"], scores["leaked"]["tasks"], scores["protocol"]["test_inputs_trained_on"]) == (None, 2, 2)

    capsys.readouterr()
    members = [str(tmp_path / name) for name in ("clean", "child")]
    main(["solve", "--checkpoint", *members, "--tasks", scored, "--submission", str(tmp_path / "s.json")])
    last = capsys.readouterr().out.splitlines()[-1]
    assert "tasks 1; leaked: " in last and " on 1 task " in last
    unsolved = read_json(Path(scored))
    for task in unsolved.values():
        del task["test"][0]["output"]
    for tasks in (scored, unsolved):
        with messages() as lines:
            arcring.Solver(members[1]).solve(tasks)
        assert any(line.startswith("leaked: ") and line.endswith("side2.") for line in lines)


def test_older_weights_tell_only_while_their_data_can_be_found(tmp_path, monkeypatch):
    flags = {"eval_only": True, "checkpoint": RELEASED / "export", "device": "cpu", "views": 1, "out_dir": tmp_path}
    flags["eval_data"] = ["arc1:train@max_side=3"]
    scores = arcring.fit(**flags).scores["eval"]
    assert scores["leaked"]["tasks"] == len(scores["leaked_ids"]) <= scores["protocol"]["test_inputs_trained_on"]
    monkeypatch.setattr("arcring.checkpoint.record.RunRecord.find_corpus", lambda *_: None)
    with messages() as lines:
        scores = arcring.fit(**flags).scores["eval"]
    assert scores["protocol"]["test_inputs_trained_on"] is None and any("cannot tell" in line for line in lines)


def resume(run, *flags):
    return prepare(Request.parse([*map(str, flags), "--out-dir", str(run)]), run / "latest", None)


def test_a_finished_run_refuses_each_change_unless_it_is_extended(standard, finished, tmp_path):
    other = write_tasks(tmp_path / "other", 3, 2)
    for change in (["--lr", 1], ["--seed", 1], ["--views", 1], ["--eval-data", other], ["--steps", 3]):
        with pytest.raises(UserError, match=f"has finished, so {change[0]} .* cannot take effect"):
            resume(finished, *standard, *change)
        assert not resume(finished, *standard, *change, "--steps", 8).has_finished
    moved = [
        shutil.copytree(standard[standard.index(flag) + 1], tmp_path / flag) for flag in ("--train-data", "--eval-data")
    ]
    assert resume(finished, *standard, "--train-data", moved[0], "--eval-data", moved[1]).has_finished


def test_a_stopped_last_evaluation_takes_other_views_and_that_command_can_be_repeated(standard, finished):
    (finished / "status.json").unlink()
    with pytest.raises(UserError, match="no step left, so --lr"):
        resume(finished, "--lr", 1)
    launch("--out-dir", finished, "--views", 1)
    assert resume(finished, "--views", 1).has_finished and resume(finished).has_finished
    with pytest.raises(UserError, match="--views"):
        resume(finished, "--views", read_json(finished / "latest/arcring_state.json")["settings"]["views"])


def test_init_from_must_name_what_the_run_began_from(tiny, unbroken, run, tmp_path):
    parent = shutil.copytree(unbroken, tmp_path / "parent", symlinks=True)
    launch(*tiny, "--out-dir", run, "--init-from", parent, "--steps", 1)
    before = contents(run)
    assert (
        resume(run, "--init-from", parent).has_finished and resume(run, "--init-from", parent / "latest").has_finished
    )
    for folder, named in ((run, parent / "AtomicDirectory_checkpoint_0"), (run, run), (parent, run)):
        with pytest.raises(UserError, match=r"--init-from .* cannot take effect"):
            resume(folder, "--init-from", named)
    shutil.rmtree(parent)
    shutil.copytree(RELEASED / "export", parent)
    with pytest.raises(UserError, match="--init-from"):
        resume(run, "--init-from", parent)
    assert contents(run) == before
