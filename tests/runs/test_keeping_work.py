"""A run destroys neither a user's files, nor another run's checkpoints, nor its own earlier work."""

import json
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from arcring.checkpoint import open_checkpoint, recover
from arcring.checkpoint.lease import HEARTBEAT_SECONDS
from arcring.checkpoint.reading import STATE
from arcring.checkpoint.recovery import list_checkpoints
from arcring.config.request import Request
from arcring.config.settings import LIMITS, LaunchSettings
from arcring.config.values import TYPES, build
from arcring.errors import UserError
from arcring.telemetry.records import read_records
from arcring.training.preflight import require_vacant, require_vacant_for
from arcring.training.setup import prepare
from tests.checkpoint.states import flip_bit, folder
from tests.checkpoint.test_recovery import forge
from tests.runs.jobs import (
    MICRO_BATCH,
    Before,
    allow_no_time_to_finish,
    assert_same_run,
    contents,
    ending,
    events,
    launch,
    lines,
    read_json,
    refused,
    saved_steps,
    signal_in,
    steps,
    write_tasks,
)
from tests.runs.test_dry_run import dry_run, short_trials

RELEASED = Path(__file__).parent / "fixtures/format-1/run/AtomicDirectory_checkpoint_1"
ALWAYS_USED = ["config.json", "status.json", "events.jsonl", "metrics.jsonl", "latest", "STOP", ".lock.0"]
SOMETIMES_USED = {
    "best": ["--keep-best", "loss"],
    "profile": ["--profile"],
    "profile/rank0.json": ["--profile"],
    "tensorboard.log": ["--tensorboard"],
    "wandb.log": ["--wandb-project", "p"],
    "wandb/sent.json": ["--wandb-project", "p"],
}


def put(path, text='{"mine": 1}\n'):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def setup_of(*flags, checkpoint=None):
    return prepare(Request.parse(list(map(str, flags))), checkpoint, None)


@pytest.mark.parametrize("name", ALWAYS_USED)
@pytest.mark.parametrize("text", ['{"format": 1}', "lr = 3"])
def test_a_users_file_with_a_name_that_runs_use_is_refused(run, name, text):
    path = put(run / name, text)
    with pytest.raises(UserError, match=re.escape(f"{path}, which no run")):
        require_vacant(run, LaunchSettings())


@pytest.mark.parametrize("name", SOMETIMES_USED)
def test_a_name_that_only_some_runs_use_stops_only_those(standard, run, name, monkeypatch):
    monkeypatch.setattr("arcring.training.setup.require_trackers", lambda **_: None)
    path = put(run / name)
    require_vacant(run, LaunchSettings())
    require_vacant_for(setup_of(*standard), run, 1)
    with pytest.raises(UserError, match=re.escape(str(path))):
        require_vacant_for(setup_of(*standard, *SOMETIMES_USED[name]), run, 1)


def test_a_runs_own_files_may_be_damaged_but_not_replaced(finished):
    for name in ("status.json", "metrics.jsonl", "STOP"):
        put(finished / name, "damaged")
    require_vacant(finished, LaunchSettings())
    with pytest.raises(UserError, match="which it reads as --config"):
        require_vacant(finished, LaunchSettings(config=str(finished / "status.json")))
    (finished / "best").symlink_to("my-model")
    put(finished / "config.json")
    with pytest.raises(UserError, match=r"config\.json, .*best"):
        require_vacant(finished, LaunchSettings())


def test_results_do_not_replace_a_source(tiny, run):
    task = next(write_tasks(run / "results/eval", 1, 5).iterdir())
    task.rename(task.with_name("scores.json"))
    with pytest.raises(UserError, match=r"scores\.json would overwrite an input"):
        require_vacant_for(setup_of(*tiny, "--out-dir", run, "--eval-data", task.parent), run, 1)


def test_a_refusal_changes_nothing_and_other_files_are_no_obstacle(standard, unbroken, tmp_path):
    data = shutil.copytree(standard[standard.index("--train-data") + 1], tmp_path / "data")
    flags = [*standard, "--train-data", data, "--out-dir", run := data / "run"]
    for name in ("config.json", "README.md", "best", ".notes.0123abcd.tmp", "earlier_1"):
        put(run / name)
    before = contents(run)
    assert str(run / "config.json") in refused(*flags) and contents(run) == before
    (run / "config.json").unlink()
    del before["config.json"]
    launch(*flags, "--steps", 3)
    launch(*flags, "--rewind", 2)
    assert before.items() < contents(run).items() and lines(run, "train") == lines(unbroken, "train")


def test_another_runs_checkpoints_are_neither_resumed_nor_pruned(standard, finished, caplog):
    shutil.rmtree(folder(finished, 0))
    theirs = [shutil.copytree(RELEASED, folder(finished, number)) for number in (0, 50)]
    assert open_checkpoint(finished).step == 7 and "checkpoint_50: it belongs to another run" in caplog.text
    assert [entry.name for entry in list_checkpoints(finished, False) if entry.status == "foreign"] == [
        path.name for path in theirs
    ]
    job = launch(*standard, "--out-dir", finished, "--steps", 8, "--keep-last", 2, "--test-epochs", 0)
    assert "another run" in job.err and steps(finished) == [*range(1, 9)] and saved_steps(finished) == [2, 2, 7, 8]
    assert all(contents(path) == contents(RELEASED) for path in theirs)

    shutil.copytree(RELEASED, folder(finished, 60))
    (finished / "config.json").unlink()
    assert recover(finished).step == 8
    (finished / "latest").unlink()
    with pytest.raises(UserError, match="checkpoints of 2 runs"):
        recover(finished)


def test_a_damaged_id_is_damage(finished):
    flip_bit(folder(finished, 6) / STATE, (folder(finished, 6) / STATE).read_text().index("run_id") + 12)
    assert recover(finished).step == 6 and list(finished.glob("damaged_*"))


def test_a_checkpoint_takes_over_a_folder_without_one(unbroken, run):
    shutil.copytree(RELEASED, run / RELEASED.name)
    for name in ("config.json", "metrics.jsonl"):
        shutil.copy(unbroken / name, run)
    flags = ["--steps", 3, "--keep-last", 1, "--eval-freq", 0, "--test-epochs", 0]
    assert "of another run" in launch("--out-dir", run, "--device", "cpu", *flags).err
    assert steps(run) == [3] and lines(run / "earlier_1") == lines(unbroken) and saved_steps(run) == [3]


def test_the_best_of_other_tasks_or_of_another_metric_is_kept_aside(tiny, run, tmp_path):
    tasks = write_tasks(tmp_path / "tasks", 3, 1)
    flags = [*tiny, "--out-dir", run, "--eval-data", tasks, "--eval-every-steps", 1, "--keep-last", 1]
    launch(*flags, "--keep-best", "loss", "--steps", 2)
    first = (run / "best").resolve()

    state = read_json(run / "latest" / STATE)  # Make it a checkpoint of 0.1.0, with a best that cannot be beaten.
    fingerprint = state["progress"].pop("best_on")
    del state["progress"]["best_method"]
    state["progress"]["best"] = {"eval/loss": 0.0}
    forge((run / "latest").resolve(), STATE, json.dumps(state).encode())

    def is_same_set(*changes):
        setup = setup_of(*flags, *changes, "--steps", 3, checkpoint=run / "latest")
        return setup.position.best_on == setup.eval_sets[0].tasks.fingerprint

    other = write_tasks(tmp_path / "other", 3, 2)
    assert is_same_set() and is_same_set("--eval-max-tasks", 3) and is_same_set("--eval-data", tasks, other)
    assert is_same_set("--eval-data", shutil.copytree(tasks, tmp_path / "moved"))
    assert not is_same_set("--eval-max-tasks", 2) and not is_same_set("--eval-data", other)
    assert not launch(*flags, "--steps", 3).err and (run / "best").resolve() == first

    shutil.rmtree(tasks)
    other.rename(tasks)
    assert "earlier_best_1" in launch(*flags, "--steps", 4).err
    assert "earlier_best_2" in launch(*flags, "--steps", 6, "--keep-best", "top1").err
    assert (run / "earlier_best_1").resolve() == first and open_checkpoint(first).step <= 2
    second = open_checkpoint(run / "earlier_best_2")
    assert second.step == 4 and second.state["progress"]["best_on"] != fingerprint
    assert open_checkpoint(run / "best").state["progress"]["best"].keys() == {"eval/top1"}


def test_a_run_that_was_ruined_from_its_first_step_begins_again_once(standard, unbroken, run):
    launch(*standard, "--out-dir", run, "--lr", 1e6, "--keep-last", 2, hooks=[signal_in(2)])
    flags = ["--config", "tiny", "--device", "cpu", "--out-dir", run, "--max-bad-steps", 1, "--steps", 50]
    assert "--rewind STEP" in launch(*flags, status=1).err
    flags += ["--rewind", 0, "--lr", 0.003, "--steps", 7]
    ruined, log = saved_steps(run), (run / "metrics.jsonl").read_bytes()
    launch(*flags, hooks=[signal_in(1, signal.SIGKILL)], status=-signal.SIGKILL)
    launch(*flags, hooks=[signal_in(3)])
    launch(*flags)
    assert events(run)[-4:] == ["start", "preempted", "resume", "finished"]
    assert_same_run(run, unbroken)
    assert saved_steps(run / "earlier_1") == ruined and (run / "earlier_1/metrics.jsonl").read_bytes() == log


def test_the_last_sound_checkpoint_outlives_ruined_ones_and_can_be_gone_back_to_twice(standard, finished, unbroken):
    flags = [*standard, "--out-dir", finished, "--keep-last", 1, "--test-epochs", 0, "--eval-freq", 0]
    job = launch(*flags, "--steps", 50, "--lr", 1e6, ranks=2, status=1)
    assert "have diverged by step 8" in job.err and 7 in saved_steps(finished)
    flags += ["--rewind", 7, "--lr", 0.003, "--steps", 9]
    assert "overflowed" in launch(*flags, "--weight-decay", 1e38, status=1).err
    launch(*flags, "--rewind", "7:2", "--weight-decay", 0.01)
    assert ending(finished) == ("finished", 9) and lines(finished, "train")[:7] == lines(unbroken, "train")
    assert max(line["loss"] for line in lines(finished, "train")) < 5
    assert [read_records(finished / f"earlier_{n}/metrics.jsonl")[0]["step"] for n in (1, 2)] == [8, 8]
    assert "such as 0, 9" in refused(*flags, "--rewind", 3)


def lose_the_lock(run):
    put(run / ".lock.9", json.dumps({"token": "theirs", "host": "other", "pid": 1}))
    time.sleep(HEARTBEAT_SECONDS)


def test_a_frozen_job_that_wakes_adds_nothing_to_its_successors_log(tiny, run):
    job = launch(*tiny, "--out-dir", run, "--steps", 3, hooks=[Before(MICRO_BATCH, 2, lose_the_lock, (run,))], status=1)
    assert "took it over" in job.err and steps(run) == [1]


def test_a_refused_launch_leaves_no_new_folder(tiny, run):
    assert "--task-embedding" in refused(*tiny, "--out-dir", run / "deeper", "--sparse-task-updates")
    assert not run.exists()


def test_every_count_has_a_limit_that_a_stored_run_is_not_held_to():
    for name in (name for name, hint in TYPES.items() if re.search(r"\bint\b", str(hint)) and name != "seed"):
        with pytest.raises(UserError, match=f"--{name.replace('_', '-')} is"):
            _ = Request({name: LIMITS.get(name, 10**100) + 1}, {}).launch
    assert Request(LIMITS, {}).launch.threads == 1024 and build({"views": 10**8}).inference.views == 10**8


def test_the_largest_counts_cost_nothing(tiny, run):
    names = "epochs steps-per-epoch batch-size grad-accum max-bad-steps warmup-steps lr-step-epochs eval-max-tasks"
    names += " keep-last keep-every save-freq token-budget fsdp-unit-size log-every-steps eval-freq rescore-candidates"
    flags = [*tiny, "--out-dir", run, *(word for name in names.split() for word in (f"--{name}", 10**100))]
    launch(*flags, "--log-every-steps", 1, "--lr-schedule", "cosine", hooks=[signal_in(2)])
    assert ending(run) == ("preempted", 2)
    assert "training time" in launch(*flags, "--dry-run", hooks=[short_trials]).out


def stop_and_go_on_for_ever():
    signal.raise_signal(signal.SIGTERM)
    while True:
        torch.zeros(1)


@pytest.mark.parametrize(
    ("work", "ranks", "flags"),
    [
        ("arcring.models.grid.family:GridFamily._check", 2, []),
        ("arcring.checkpoint.reading:Sharded._fill", 2, []),
        ("arcring.checkpoint.reading:Sharded._fill", 2, ["--eval-only"]),
    ],
)
def test_a_stop_does_not_wait_for_the_model_to_be_built_or_loaded(standard, finished, work, ranks, flags):
    hooks = [allow_no_time_to_finish, Before(work, 1, stop_and_go_on_for_ever)]
    job = launch(*standard, "--out-dir", finished, "--steps", 9, *flags, hooks=hooks, ranks=ranks)
    assert "preempted by a signal" in job.out and not job.err
    assert ending(finished) == ("finished" if flags else "preempted", 7) and saved_steps(finished) == [*range(1, 8)]


def test_pruning_spares_what_a_user_has_put_in_a_checkpoint(standard, finished):
    for name in ("latest/answers.json", "latest/model/config.json", f"{folder(finished, 0).name}/.DS_Store"):
        put(finished / name)
    job = launch(*standard, "--out-dir", finished, "--steps", 8, "--keep-last", 1, "--test-epochs", 0)
    assert saved_steps(finished) == [8] and "earlier_1: answers.json, model" in job.err
    assert contents(finished / "earlier_1").keys() == {"answers.json", "model/config.json"}
    assert not (finished / "earlier_2").exists()


@pytest.mark.parametrize("name", ["results", "results/eval", "results/eval/scores.json"])
def test_a_file_in_the_way_of_the_results_is_refused_before_anything_is_written(standard, unbroken, run, name):
    path = put(run / name)
    for flags in ([], ["--eval-only", "--checkpoint", unbroken]):
        assert str(path) in refused(*standard, "--out-dir", run, *flags) and contents(run).keys() == {name}


def test_a_dry_run_plans_from_the_rewound_step_and_eval_only_says_that_it_does_not_rewind(standard, finished):
    flags, before = [*standard, "--out-dir", finished], contents(finished)
    assert [dry_run(*flags, "--rewind", step)[0]["steps_done"] for step in (0, 4)] == [0, 4]
    assert "no checkpoint of step 4" in refused(*flags, "--dry-run", "--rewind", 4, "--out-dir", finished / "new")
    assert contents(finished) == before
    assert "--rewind 4 is not used" in launch(*flags, "--eval-only", "--rewind", 4).err


def test_a_dry_run_heeds_its_time_limit(tiny):
    job = launch(*tiny, "--dry-run", "--time-limit", 0.01)
    assert "by the time limit" in job.err and "training time" not in job.out
