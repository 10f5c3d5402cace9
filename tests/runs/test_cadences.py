"""What a run saves, keeps, logs and traces, and when."""

import signal
from functools import partial
from types import SimpleNamespace

import pytest

from arcring.telemetry import trackers
from arcring.telemetry.records import read_records
from arcring.training import run as run_module
from tests.runs.jobs import (
    MICRO_BATCH,
    Before,
    contents,
    launch,
    lines,
    read_json,
    saved_steps,
    signal_in,
    steps,
    wait_until,
    wrap,
)


def test_the_run_folder_holds_what_is_documented(unbroken):
    assert str((unbroken / "latest").readlink()) == "AtomicDirectory_checkpoint_6"
    assert {"format", "step", "epoch", "files"} <= read_json(unbroken / "latest/manifest.json").keys()
    config = read_json(unbroken / "config.json")
    assert config["settings"]["steps"] == 7 and "torch" in config["versions"] and config["parameters"] < 50_000
    figures = {"kind", "step", "epoch", "loss", "top1", "top2", "target_tokens", "solved", "examples"}
    scores = {"name", "step", "score", "per_output", "fully_solved", "tasks"}
    wanted = {"train": figures | {"grad_norm", "lr", "tokens_per_s"}, "epoch": figures, "evaluation": scores}
    wanted["validation"] = figures | {"name"}
    records = read_records(unbroken / "metrics.jsonl")
    assert {line["kind"] for line in records} == wanted.keys()
    assert all(wanted[line["kind"]] <= line.keys() for line in records)
    assert scores | {"validation"} <= read_json(unbroken / "results/eval/scores.json").keys()
    assert [line["examples"] for line in lines(unbroken, "train")] == [4, 4, 2, 4, 4, 2, 4]
    epoch, parts = lines(unbroken, "epoch")[0], lines(unbroken, "train")[:3]
    total = sum(line["loss"] * line["target_tokens"] for line in parts)
    assert epoch["loss"] == pytest.approx(total / sum(line["target_tokens"] for line in parts))


@pytest.mark.parametrize(
    ("flags", "saved", "validated", "evaluated", "logged"),
    [
        ("--save-freq 2 --eval-freq 1 --test-epochs 2 --log-every-steps 4", [6, 7], [3, 6, 7], [6, 7], [4, 7]),
        (
            "--save-freq 0 --save-every-steps 2 --eval-every-steps 4 --test-every-steps 5 --log-every-steps 3",
            *([2, 4, 6, 7], [4, 7], [5, 7], [3, 6, 7]),
        ),
        ("--save-freq 0 --no-background-save --log-every-steps 9", [7], [], [], [7]),
        ("--steps-per-epoch 2 --eval-freq 2 --test-epochs end --log-every-steps 9", [2, 4, 6, 7], [4, 7], [7], [7]),
    ],
)
def test_each_cadence_is_kept_and_the_last_step_closes_it(tiny, run, flags, saved, validated, evaluated, logged):
    launch(*tiny, "--out-dir", run, "--steps", 7, "--keep-last", -1, *flags.split())
    assert saved_steps(run) == saved
    assert [steps(run, kind) for kind in ("validation", "evaluation", "train")] == [validated, evaluated, logged]


def slow_machine(stop_in_evaluation, rank):
    """A step takes an hour, a validation 0.25, and generation 0.6. Rank 1's clock would decide otherwise."""
    clock = SimpleNamespace(now=0.0)
    run_module.time = SimpleNamespace(monotonic=lambda: clock.now)

    def taking(hours, original, *args, **kwargs):
        clock.now += 3600 * hours
        return original(*args, **kwargs)

    def evaluate(original, *args, **kwargs):
        if stop_in_evaluation:
            signal.raise_signal(signal.SIGTERM)
        return taking(0.6, original, *args, **kwargs)

    wrap("arcring.training.run:Run.update", partial(taking, 1))
    wrap("arcring.training.evaluation:validate", partial(taking, 0.25 + 9 * rank))
    wrap("arcring.inference.runner:Runner.run", evaluate)


def test_by_default_measurements_are_spaced_by_their_time_on_all_ranks_and_over_a_stop(tiny, run):
    flags = [*tiny, "--out-dir", run, "--steps", 100, "--batch-size", 10, "--views", 1, "--save-every-minutes", 0]
    flags += ["--eval-freq", "auto", "--test-epochs", "auto", "--save-freq", 0]
    launch(*flags, ranks=2, hooks=[partial(slow_machine, True)])
    assert saved_steps(run) == [15] and not steps(run, "evaluation")
    out = launch(*flags, hooks=[partial(slow_machine, False)]).out
    # An evaluation takes 0.85 steps, so 17 steps must lie between two, and it is due every 5.
    assert steps(run, "evaluation") == [15, 35, 55, 75, 100]
    assert steps(run, "validation") == [*range(6, 96, 5), 100]
    assert "about 4.5 days in total" in out and "--config demo" in out  # The steps alone take 4.2.
    assert f"run folder: {run}" in out and "length: 100 steps" in out and f"training on {tiny[-3]}" in out


def age_the_last_save(rank):
    def accumulate(original, run, *args):
        run._saved_at -= 2500 * rank
        return original(run, *args)

    wrap(MICRO_BATCH, accumulate)


def test_ranks_whose_clocks_differ_agree_on_a_timed_save(tiny, run):
    flags = ["--steps", 5, "--save-freq", 0, "--save-every-minutes", 60]
    launch(*tiny, "--out-dir", run, *flags, ranks=2, hooks=[age_the_last_save])
    assert saved_steps(run) == [2, 4, 5]


def test_retention_keeps_the_last_and_every_mth_and_what_is_not_ours(tiny, run):
    (run / "notes").mkdir(parents=True)
    launch(*tiny, "--out-dir", run, "--steps", 8, "--save-every-steps", 1, "--keep-last", 2, "--keep-every", 3)
    names = sorted(path.name.removeprefix("AtomicDirectory_checkpoint_") for path in run.glob("AtomicDirectory_*"))
    assert names == ["2_force", "5_force", "6", "7"] and (run / "notes").exists()


def test_the_best_checkpoint_outlives_pruning_and_a_resume(tiny, run):
    flags = [*tiny, "--out-dir", run, "--eval-every-steps", 1, "--keep-best", "loss", "--keep-last", 1]
    launch(*flags, "--steps", 4)
    launch(*flags, "--steps", 7, "--lr", 1, ranks=2)
    best = min(lines(run, "validation"), key=lambda line: line["loss"])["step"]
    assert read_json(run / "best/manifest.json")["step"] == best < 7
    assert saved_steps(run) == [best, 7] and (run / "best").readlink().name.endswith("_force")


def test_a_best_step_has_one_checkpoint_and_displaces_no_other(tiny, run):
    launch(*tiny, "--out-dir", run, "--steps", 4, "--save-every-steps", 1, "--eval-freq", "end", "--keep-best", "loss")
    assert saved_steps(run) == [2, 3, 4] and (run / "best").resolve() == (run / "latest").resolve()


def test_training_goes_on_while_a_checkpoint_is_written(tiny, run, tmp_path):
    trained = tmp_path / "trained"
    hooks = [
        Before(MICRO_BATCH, 5, trained.touch),
        Before("arcring.checkpoint.writing:flush_file", 1, wait_until, (trained.exists, "the next step")),
    ]
    launch(*tiny, "--out-dir", run, "--steps", 5, hooks=hooks)
    assert saved_steps(run) == [3, 5]


def test_a_dry_run_prints_the_plan_once_and_writes_nothing(standard, finished, tmp_path):
    out = launch(*standard, "--out-dir", tmp_path / "new", "--dry-run", ranks=2).out
    assert out.count("7 (0 done), 3 an epoch") == 1 and "rank 1, next batch" in out and not (tmp_path / "new").exists()
    before = contents(finished)
    assert "9 (7 done)" in launch("--out-dir", finished, "--dry-run", "--steps", 9).out
    assert contents(finished) == before


def test_the_profiler_traces_each_rank_and_changes_no_figure(standard, unbroken_pair, run):
    launch(*standard, "--out-dir", run, "--profile", ranks=2, hooks=[signal_in(3)])
    assert lines(run, "train") == lines(unbroken_pair, "train")[:3]
    for rank in range(2):
        assert "aten::mm" in {event["name"] for event in read_json(run / f"profile/rank{rank}.json")["traceEvents"]}


def wait_for_trackers(seconds, _rank):
    trackers.CLOSE_SECONDS = seconds


def test_tensorboard_continues_over_a_resume(standard, run):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    patient = partial(wait_for_trackers, 120)
    launch(*standard, "--out-dir", run, "--tensorboard", hooks=[patient, signal_in(4)])
    launch("--out-dir", run, hooks=[patient])
    shown = reader.EventAccumulator(str(run / "tensorboard/by_step")).Reload().Scalars("train/loss")
    assert [event.step for event in shown] == list(range(1, 8))
    assert [event.value for event in shown] == pytest.approx([line["loss"] for line in lines(run, "train")])
