"""The same command again continues the same run: at any size, from any place, and after damage."""

import json
import shutil

import pytest
import torch

from arcring.checkpoint import open_checkpoint
from arcring.checkpoint.record import RunRecord
from arcring.cli import main as arcring
from tests.runs.jobs import (
    assert_same_run,
    assert_same_tensors,
    contents,
    ending,
    launch,
    lines,
    read_json,
    refused,
    saved_steps,
    signal_in,
    steps,
    tensors,
    tiny_flags,
    write_tasks,
)
from tests.runs.test_released import TINY


def test_a_finished_run_does_nothing_until_it_is_extended(standard, finished, unbroken):
    before = contents(finished)
    out = launch(*standard, "--out-dir", finished).out
    assert "--steps" in out and "--out-dir" in out and contents(finished) == before
    out = launch("--out-dir", finished, "--epochs", 3, "--lr", 0.001).out
    assert f"{finished}/AtomicDirectory_checkpoint_6 (preset tiny) at step 7" in out
    assert "changed --lr from 0.003 to 0.001" in out
    assert ending(finished) == ("finished", 9) and steps(finished) == list(range(1, 10))
    assert lines(finished)[: len(lines(unbroken))] == lines(unbroken) and steps(finished, "evaluation") == [7, 9]
    assert (finished / "AtomicDirectory.latest_checkpoint").readlink() == (finished / "latest").resolve()


def test_extending_a_run_warns_if_that_lifts_a_decayed_rate(tiny, run):
    assert not launch(*tiny, "--out-dir", run, "--steps", 3, "--lr-schedule", "cosine").err
    assert "lifts the decayed learning rate" in launch("--out-dir", run, "--steps", 6).err


def test_a_run_that_is_shortened_in_an_accumulation_still_gets_its_final_evaluation(tiny, run):
    launch(*tiny, "--out-dir", run, "--grad-accum", 2, "--test-epochs", 9, hooks=[signal_in(4)])
    launch("--out-dir", run, "--steps", 2)
    assert ending(run) == ("finished", 2) and steps(run, "evaluation") == [2]


def test_two_ranks_then_three_then_four_then_one_see_the_same_episodes(tiny, tmp_path, run):
    flags = [*tiny, "--steps", 6, "--batch-size", 3, "--grad-accum", 2, "--out-dir"]
    launch(*flags, tmp_path / "unbroken")
    # The first and the third stop in the middle of a step, so their gradients are sharded anew too.
    launch(*flags, run, "--layout", "zigzag", ranks=2, hooks=[signal_in(3)])
    launch(*flags, run, "--layout", "contiguous", "--no-cpu-offload", ranks=3, hooks=[signal_in(3)])
    launch(*flags, run, "--ring-size", 2, "--time-limit", 1000, ranks=4, hooks=[signal_in(3)])
    assert ending(run) == ("preempted", 4)
    launch("--out-dir", run)
    for ours, theirs in zip(lines(run), lines(tmp_path / "unbroken"), strict=True):
        for name in ("kind", "step", "epoch", "target_tokens", "examples", "tokens"):
            assert ours[name] == theirs[name]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert ours.get("grad_norm", 0) == pytest.approx(theirs.get("grad_norm", 0), rel=1e-3)
    settings = read_json(run / "config.json")["settings"]
    assert [settings[name] for name in ("ring_size", "time_limit", "cpu_offload")] == [None, None, True]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--width 48 --heads 3", "--width 32, not 48; --heads 2, not 3"),
        ("--optimizer muon", "--optimizer adamw, not muon"),
        ("--holdout 2", "--holdout was 0.0 and is 2.0"),
        ("--eval-only --max-side 5", "--max-side 4, not 5"),
    ],
)
def test_a_change_that_cannot_be_honoured_is_refused_by_name(finished, change, named):
    before = contents(finished)
    assert named in refused("--out-dir", finished, "--steps", 9, *change.split())
    assert contents(finished) == before


def test_training_data_may_move_but_not_change(tmp_path, run):
    launch(*tiny_flags(tmp_path), "--out-dir", run, "--steps", 1)
    moved = (tmp_path / "train").rename(tmp_path / "moved")
    launch("--out-dir", run, "--steps", 2, "--train-data", moved)
    task = read_json(moved / "0-3.json")
    task["train"][0]["output"][0][0] ^= 1
    (moved / "0-3.json").write_text(json.dumps(task))
    assert f"the tasks in --train-data {moved} have changed" in refused("--out-dir", run, "--steps", 3)
    assert ending(run) == ("finished", 2)


def test_copied_and_moved_folders_resume_from_their_own_files(standard, unbroken, run, tmp_path):
    launch(*standard, "--out-dir", run, hooks=[signal_in(4)])
    copy = shutil.copytree(run, tmp_path / "links followed")
    before = contents(run)
    launch(*standard, "--out-dir", copy)
    assert contents(run) == before
    moved = run.rename(tmp_path / "moved")
    launch(*standard, env={"CHECKPOINT_ARTIFACT_PATH": moved})
    for folder in (copy, moved):
        assert_same_run(folder, unbroken)
        assert (folder / "AtomicDirectory.latest_checkpoint").readlink().parent == folder


def flip_a_bit(checkpoint):
    content = bytearray((path := checkpoint / "__0_0.distcp").read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_damaged_and_vanished_checkpoints_are_named_and_their_steps_made_again(standard, finished, unbroken):
    flip_a_bit(finished / "AtomicDirectory_checkpoint_5")
    shutil.rmtree(finished / "AtomicDirectory_checkpoint_6")
    job = launch(*standard, "--out-dir", finished)
    assert "checkpoint_5 is damaged" in job.err and "checkpoint_6" in job.err and "at step 5" in job.out
    assert (finished / "damaged_AtomicDirectory_checkpoint_5").is_dir()
    assert_same_run(finished, unbroken)


def test_a_run_never_begins_again_in_silence(standard, finished):
    for checkpoint in finished.glob("AtomicDirectory_checkpoint_*"):
        flip_a_bit(checkpoint)
    before = contents(finished)
    assert "none is sound" in refused(*standard, "--out-dir", finished, ranks=2)
    assert contents(finished) == before
    for path in [*finished.glob("AtomicDirectory*"), finished / "latest"]:
        path.unlink() if path.is_symlink() else shutil.rmtree(path)
    assert "begins again at step 0" in launch(*standard, "--out-dir", finished, hooks=[signal_in(1)]).err


@pytest.mark.parametrize("exported", [False, True])
def test_init_from_starts_a_new_run_with_the_parents_model_and_weights(tiny, unbroken, run, tmp_path, exported):
    parent = tmp_path / "export" if exported else unbroken
    if exported:
        arcring(["export", str(unbroken), str(parent)])
    flags = ["--init-from", parent, "--out-dir", run, "--lr", 0, "--test-epochs", 0, *tiny[-4:]]
    launch(*flags, "--steps", 1, ranks=1 + exported)
    assert_same_tensors(tensors(run, "model."), tensors(unbroken, "model."))
    assert steps(run) == saved_steps(run) == [1]
    assert read_json(run / "config.json")["run_id"] != read_json(unbroken / "config.json")["run_id"]
    if exported:
        shutil.rmtree(parent)
        assert not launch(*flags, "--steps", 2).err and steps(run) == [1, 2]
    else:
        assert "--width 32, not 64" in refused(*flags, "--out-dir", tmp_path / "wider", "--width", 64)


def test_init_from_keeps_the_embeddings_of_the_tasks_that_the_parent_knew(tiny, run, tmp_path):
    launch(*tiny, "--out-dir", tmp_path / "parent", "--steps", 3, "--task-embedding")
    data = [write_tasks(tmp_path / "new", 2, 5), tiny[tiny.index("--train-data") + 1]]
    launch(*tiny, "--out-dir", run, "--steps", 1, "--lr", 0, "--init-from", tmp_path / "parent", "--train-data", *data)

    def embeddings(folder):
        keys = ["null", *read_json(folder / "latest/arcring_state.json")["task_keys"]]
        return dict(zip(keys, tensors(folder, "model.")["task_embedding"], strict=True))

    old, new = embeddings(tmp_path / "parent"), embeddings(run)
    assert len(new) == len(old) + 2 and all(torch.equal(row, old.get(key, old["null"])) for key, row in new.items())


def test_layouts_follow_the_models_width_and_older_runs_keep_theirs(tiny, run):
    launch(
        *tiny, "--width", 128, "--heads", 2, "--head-dim", 8, "--feed-forward-width", 32, "--steps", 1, "--out-dir", run
    )
    assert RunRecord.from_checkpoint(open_checkpoint(run)).token_work == (4 * 128 * 16 + 3 * 128 * 32) // (2 * 16)
    assert RunRecord.from_checkpoint(open_checkpoint(TINY / "run")).token_work == 400
