"""Runs on generated tasks, and on tasks in memory."""

import json

import numpy as np
import pytest

import arcring
from arcring.cli import main
from arcring.errors import UserError
from arcring.telemetry.records import read_records
from tests.own_code import mirror_task
from tests.runs.jobs import assert_same_run, launch, signal_in, tensors
from tests.tasks.samples import messages

NAME = "tests.own_code:mirror_task"
QUICK = {"config": "tiny", "device": "cpu", "threads": 1, "views": 1, "max_side": 4, "batch_size": 2}


def tasks(seed):
    drawn = {f"t{number}": mirror_task(np.random.default_rng([seed, number]))["train"] for number in range(2)}
    return {name: {"train": pairs[1:], "test": pairs[:1]} for name, pairs in drawn.items()}


def as_file(path, content):
    path.write_text(json.dumps(content, default=np.ndarray.tolist))
    return str(path)


def by_source(run):
    return [line for line in read_records(run / "metrics.jsonl") if "by_source" in line]


def test_a_mixed_run_logs_each_source_and_resumes_inside_a_step_with_workers(tiny, tmp_path, run):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    data = ["--train-data", tiny[tiny.index("--train-data") + 1], f"{NAME}@weight=0.01"]
    flags = [*tiny, *data, "--train-on-eval-demos", "--task-embedding", "--grad-accum", 3, "--steps-per-epoch", 2]
    flags += ["--steps", 2, "--ring-size", 1, "--out-dir"]
    launch(*flags, tmp_path / "unbroken", ranks=2)
    launch(*flags, run, "--tensorboard", "--data-workers", 1, ranks=2, hooks=[signal_in(4)])
    assert tensors(run, "grad.")
    with pytest.raises(UserError, match=f"generator {NAME}, which a checkpoint never imports"):
        arcring.fit(out_dir=run)
    launch(*flags, run, ranks=2)
    assert_same_run(run, tmp_path / "unbroken")

    logged = by_source(run)
    assert [line["kind"] for line in logged] == ["train", "train", "epoch"]
    assert [line["by_source"] for line in logged] == [line["by_source"] for line in by_source(tmp_path / "unbroken")]
    assert logged[-1]["by_source"].keys() == {"train", NAME, "eval demonstrations"}
    for line in logged:
        shares, losses = ([each[key] for each in line["by_source"].values()] for key in ("share", "loss"))
        assert sum(shares) == pytest.approx(1) and min(losses) < line["loss"] < max(losses)
    shown = reader.EventAccumulator(str(run / "tensorboard/by_step")).Reload().Scalars(f"train/by_source/{NAME}/loss")
    assert [event.value for event in shown] == pytest.approx([line["by_source"][NAME]["loss"] for line in logged[:2]])
    main(["report", str(run)])
    assert (run / "report.html").exists()


def test_weights_from_a_generator_open_without_it_and_vouch_only_for_their_own_sets(tmp_path, run):
    own = as_file(tmp_path / "own.json", tasks(0))
    settings = QUICK | {"train_data": lambda rng: mirror_task(rng), "task_embedding": True, "out_dir": run}
    arcring.fit(**settings, eval_data=own, steps=1, test_epochs=0)
    with pytest.raises(UserError, match="training data differs"):
        arcring.fit(**settings | {"train_data": lambda rng: mirror_task(rng.spawn(1)[0])}, steps=2)
    assert arcring.fit(**settings, steps=2).step == 2
    main(["export", str(run), str(tmp_path / "export")])
    for source, seen in [(own, 0), (tasks(1), None)]:
        with messages() as lines:
            result = arcring.fit(eval_only=True, out_dir=run, eval_data=source, threads=1)
            arcring.Solver(tmp_path / "export", device="cpu").solve(source)
        assert result.scores["eval"]["protocol"]["test_inputs_trained_on"] == seen
        assert sum("cannot tell" in line for line in lines) == (2 if seen is None else 0)


def test_tasks_in_memory_are_given_again_or_as_a_file(tmp_path, run):
    settings = QUICK | {"train_data": [tasks(0)], "eval_data": tasks(1), "out_dir": run}
    assert arcring.fit(**settings, steps=1).scores["eval"]["tasks"] == 2
    with pytest.raises(UserError, match="training data differs"):
        arcring.fit(**settings | {"train_data": tasks(2)}, steps=2)
    with pytest.raises(UserError, match="its tasks have changed"):
        arcring.fit(**settings | {"eval_data": tasks(2)}, steps=1)
    assert arcring.fit(**settings, steps=2).step == 2
    for more in ({"steps": 3}, {"eval_only": True}):
        with pytest.raises(UserError, match="Pass them to `fit` again"):
            arcring.fit(out_dir=run, **more)

    train, held_out = (as_file(tmp_path / f"{seed}.json", tasks(seed)) for seed in (0, 1))
    main(["report", str(run)])
    assert "for a report with --tasks" in (run / "report.html").read_text()
    main(["report", str(run), "--tasks", held_out])
    assert "for a report with --tasks" not in (run / "report.html").read_text()
    assert arcring.fit(out_dir=run, train_data=train, eval_data=held_out, steps=3, threads=1).step == 3
