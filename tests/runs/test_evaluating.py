"""--eval-only, and keeping an evaluation set's solutions away from training and from the answers."""

import json
import shutil
import signal
from functools import partial

import pytest

from arcring import fit
from arcring.cli import main as arcring
from arcring.config.settings import LaunchSettings
from arcring.errors import UserError
from arcring.training.evaluation import _named_checkpoint
from tests.puzzles import random_tasks, write_tasks
from tests.runs.jobs import (
    Before,
    Job,
    assert_same_tensors,
    contents,
    ending,
    launch,
    lines,
    read_json,
    saved_steps,
    signal_in,
    steps,
    tensors,
    tiny_flags,
    wait_until,
)


def assert_same_results(folder, run):
    assert read_json(folder / "eval/submission.json") == read_json(run / "results/eval/submission.json")
    ours, theirs = read_json(folder / "eval/scores.json"), read_json(run / "results/eval/scores.json")
    assert ours.pop("validation") == pytest.approx(theirs.pop("validation"), abs=1e-5)
    assert ours | {"eval_only": False} == theirs and ours["eval_only"]


def test_eval_only_at_another_world_size_gives_the_runs_results_and_changes_nothing_else(finished, unbroken):
    shutil.rmtree(finished / "results")
    before = contents(finished)
    launch("--eval-only", "--out-dir", finished, "--eval-freq", 0, "--test-epochs", 0, ranks=3)
    assert_same_results(finished / "results", unbroken)
    shutil.rmtree(finished / "results")
    assert contents(finished) == before


def test_eval_only_takes_an_export_or_an_earlier_checkpoint(unbroken, tiny, tmp_path):
    arcring(["export", str(unbroken), str(tmp_path / "export")])
    launch("--eval-only", "--checkpoint", "~/export", "--results-dir", tmp_path / "a", env={"HOME": tmp_path})
    assert_same_results(tmp_path / "a", unbroken)
    sets = ["--eval-data", f"held={tiny[-1]}", f"seen={tiny[-3]}", "--eval-max-tasks", 2]
    job = launch("--eval-only", "--checkpoint", unbroken / "AtomicDirectory_checkpoint_2", "--out-dir", tmp_path, *sets)
    held, seen = (read_json(tmp_path / f"results/{name}/scores.json") for name in ("held", "seen"))
    assert [(each["step"], each["tasks"], len(each["leaked_ids"])) for each in (held, seen)] == [(3, 2, 0), (3, 0, 2)]
    assert [each["protocol"]["test_inputs_trained_on"] for each in (held, seen)] == [0, 2] and "seen: " in job.err


def test_an_earlier_step_makes_the_runs_results_a_backup_and_fit_still_returns_them(finished, unbroken):
    results, own = finished / "results/eval", read_json(unbroken / "results/eval/scores.json")
    for _ in range(2):
        assert fit(eval_only=True, out_dir=finished, checkpoint=3, threads=1).scores["eval"]["step"] == 3
    assert list(results.glob("scores.json.*")) == [results / "scores.json.1"]
    assert fit(out_dir=finished).scores == {"eval": own} == {"eval": read_json(results / "scores.json.1")}
    assert fit(out_dir=finished, steps=9, test_every_steps=1, threads=1).scores["eval"]["step"] == 9
    assert [read_json(path)["step"] for path in sorted(results.glob("scores.json*"))] == [9, 7, 3]


def test_an_older_releases_results_are_returned_if_logged_and_never_overwritten(finished):
    path = finished / "results/eval/scores.json"
    older = {key: value for key, value in read_json(path).items() if key not in ("run_id", "eval_only", "fingerprint")}
    for content, expected in ((older | {"step": 3}, {}), (older, {"eval": older})):
        path.write_text(json.dumps(content))
        assert fit(out_dir=finished).scores == expected
    fit(out_dir=finished, steps=8, threads=1)
    assert read_json(path.with_name("scores.json.1")) == older


def test_a_step_or_best_names_a_checkpoint_of_the_run_before_a_path(finished, tmp_path, monkeypatch):
    def named(name):
        return _named_checkpoint(LaunchSettings(out_dir=str(finished), checkpoint=name)).resolve()

    monkeypatch.chdir(tmp_path)
    for name, message in (("60", "such as 7, 6"), ("best", "--keep-best")):
        with pytest.raises(UserError, match=message):
            named(name)
    for name in ("3", "60", "best"):
        (tmp_path / name).mkdir()
    (finished / "best").symlink_to(third := finished / "AtomicDirectory_checkpoint_2")
    assert named("3") == named("best") == third
    assert [named(name) for name in ("./3", "60", "./best")] == [tmp_path / name for name in ("3", "60", "best")]


def test_a_stopped_eval_only_keeps_the_answers_of_finished_sets(finished, tiny):
    flags = ["--eval-only", "--out-dir", finished, "--eval-data", f"a={tiny[-1]}", f"b={tiny[-3]}"]
    stop = Before("arcring.training.evaluation:Evaluator._validate", 2, signal.raise_signal, (signal.SIGTERM,))
    assert "validates from the start" in launch(*flags, hooks=[stop]).out
    assert (finished / "results/a/.eval-only").exists()
    assert "evaluation of b at step 7: no score" in launch(*flags).out.splitlines()[-1]
    assert not list(finished.glob("results/*/.eval-only"))


def let_the_run_prune(run, gate):
    gate.touch()
    wait_until(lambda: saved_steps(run) == [2], "the next save")


def test_eval_only_beside_a_live_run_takes_the_next_checkpoint_if_its_own_is_pruned(tiny, run, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    gates = [
        Before("arcring.training.run:Run.accumulate", call, partial(wait_until, gate.exists, "the evaluation"))
        for call, gate in ((2, first), (3, second))
    ]
    with Job([*tiny, "--out-dir", run, "--steps", 3, "--save-every-steps", 1, "--keep-last", 1], hooks=gates) as live:
        wait_until((run / "latest").exists, "a save")
        hook = Before("arcring.checkpoint.reading:Checkpoint.weights", 1, let_the_run_prune, (run, first))
        assert "was pruned" in launch("--eval-only", "--out-dir", run, ranks=2, hooks=[hook]).out
        assert read_json(run / "results/eval/scores.json")["step"] == 2 and ending(run)[0] == "running"
        second.touch()
        assert live.wait().statuses == [0]
    assert steps(run) == [1, 2, 3] and not lines(run, "evaluation")


def test_averaged_weights_are_evaluated_unless_told_otherwise(tiny, run):
    launch(*tiny, "--out-dir", run, "--steps", 4, "--ema-decay", 0.9, "--eval-freq", 9)
    losses = {}
    for flag in ("--use-ema", "--no-use-ema"):
        launch("--eval-only", "--out-dir", run, flag)
        scores = read_json(run / "results/eval/scores.json")
        losses[scores["protocol"]["weights"]] = scores["validation"]["loss"]
    assert losses["ema"] == pytest.approx(lines(run, "validation")[0]["loss"], abs=1e-6) != losses["raw"]


def test_an_export_holds_the_weights_that_its_run_evaluates(tiny, run, tmp_path):
    launch(
        *tiny, "--out-dir", run, "--steps", 4, "--ema-decay", 0.9, "--no-use-ema", "--eval-freq", 9, "--test-epochs", 9
    )
    arcring(["export", str(run), str(tmp_path / "export")])
    launch("--eval-only", "--checkpoint", tmp_path / "export", "--results-dir", tmp_path / "results")
    assert_same_results(tmp_path / "results", run)
    arcring(["export", str(run), str(tmp_path / "averaged"), "--use-ema"])
    arcring(["export", str(tmp_path / "averaged"), str(tmp_path / "again")])
    assert_same_tensors(tensors(tmp_path / "again", "model."), tensors(run, "ema."))


def test_the_model_learns_a_rule_and_generates_right_answers_for_unseen_inputs(tmp_path, run):
    rule = {"largest": 3, "rule": lambda grid: (grid + 1) % 10}
    seen = write_tasks(random_tasks(64, seed=0, **rule), tmp_path / "seen")
    unseen = write_tasks(random_tasks(20, seed=1, **rule), tmp_path / "unseen")
    recipe = "--config tiny --max-side 3 --context-pairs 0 --recolour-rate 0 --device cpu --batch-size 32 --steps 150"
    recipe += " --lr 1e-2 --lr-schedule cosine --warmup-steps 10 --save-freq 0 --eval-freq 0 --test-epochs 999"
    launch(*recipe.split(), "--train-data", seen, "--eval-data", unseen, "--out-dir", run)
    scores = read_json(run / "results/eval/scores.json")
    assert scores["protocol"]["test_inputs_trained_on"] == scores["protocol"]["demonstrations_trained_on"] == 0
    assert scores["tasks"] == 20 and scores["pass_at_1"] == 1


def test_other_solutions_or_none_change_no_weight_and_no_answer(tmp_path):
    recipe = "--steps 5 --train-on-eval-demos --task-embedding --eval-freq 1 --test-epochs 1 --rescore-views 2"
    flags = [*tiny_flags(tmp_path), *recipe.split(), "--out-dir"]
    launch(*flags, tmp_path / "true")
    for name, solution in {"other": {"output": [[9, 8, 7]]}, "none": {}}.items():
        for path in (tmp_path / "eval").iterdir():
            task = read_json(path)
            path.write_text(json.dumps(task | {"test": [{"input": task["test"][0]["input"], **solution}]}))
        launch(*flags, tmp_path / name)
        assert_same_tensors(tensors(tmp_path / name), tensors(tmp_path / "true"))
        ours, theirs = (read_json(tmp_path / each / "results/eval/submission.json") for each in (name, "true"))
        assert ours == theirs and len(ours) == 3
        assert lines(tmp_path / name, "validation") != lines(tmp_path / "true", "validation")
    assert not (tmp_path / "none/results/eval/scores.json").exists()


def test_a_run_keeps_leaked_pairs_out_for_life(tmp_path, run):
    flags = [*tiny_flags(tmp_path), "--steps", 6, "--out-dir"]
    for number in range(3):
        task = read_json(path := tmp_path / f"train/0-{number}.json")
        task["train"] += read_json(tmp_path / f"eval/1-{number}.json")["test"]
        path.write_text(json.dumps(task))
    assert "left out 3 training pairs" in launch(*flags, tmp_path / "unbroken").out
    launch(*flags, run, hooks=[signal_in(1)])
    assert "left out 3 training pairs" in launch(*flags, run, "--eval-data").out
    assert_same_tensors(tensors(run), tensors(tmp_path / "unbroken"))
