"""A length in minutes. Steps are timed by a clock of the test's, so that a busy machine changes nothing."""

import signal
from functools import partial
from types import SimpleNamespace

import pytest

from arcring.checkpoint import open_checkpoint
from arcring.training import run as run_module
from tests.runs.jobs import assert_same_tensors, ending, launch, lines, read_json, signal_in, tensors, wrap


def steps_take(seconds, rank):
    """On the last of two ranks a step takes `seconds`, and a launch's first takes 100 more."""
    clock = SimpleNamespace(now=0.0)
    run_module.time = SimpleNamespace(monotonic=lambda: clock.now)

    def update(original, *args):
        clock.now += seconds * (1 + rank) / 2 + 100 * (not clock.now)
        return original(*args)

    wrap("arcring.training.run:Run.update", update)


def train(*flags, seconds, hooks=(), ranks=1, **options):
    clock = partial(steps_take, seconds * 2 / ranks)
    return launch(*flags, "--save-every-minutes", 0, ranks=ranks, hooks=[clock, *hooks], **options)


@pytest.fixture
def flags(tiny, run):
    return [*tiny, "--lr-schedule", "wsd", "--lr-decay-share", 0.5, "--save-freq", 0, "--out-dir", run]


def test_the_slowest_rank_fixes_the_steps_and_the_run_is_that_of_so_many_steps(flags, run, tmp_path):
    out = train(*flags, "--train-minutes", 1, seconds=5, ranks=2).out
    assert ending(run) == ("finished", 12) and read_json(run / "config.json")["total_steps"] == 12
    assert out.count("is 12 steps") == 1 and "step 12/12" in out
    launch(*flags, "--steps", 12, "--out-dir", tmp_path / "counted", ranks=2)
    assert lines(run) == lines(tmp_path / "counted")
    assert_same_tensors(tensors(run), tensors(tmp_path / "counted"))


def test_the_steps_survive_a_kill_and_another_pace_until_the_minutes_change(flags, run):
    train(
        *flags,
        "--train-minutes",
        1,
        "--no-background-save",
        seconds=5,
        hooks=[signal_in(5, signal.SIGKILL)],
        status=None,
    )
    assert open_checkpoint(run).step == 3
    train(*flags, "--train-minutes", 1, seconds=1, ranks=2)
    assert ending(run) == ("finished", 12) and lines(run, "train")[-1]["lr"] == pytest.approx(3e-4)
    assert "has finished" in train("--out-dir", run, seconds=1).out
    train("--out-dir", run, "--train-minutes", 2, seconds=10)
    assert ending(run) == ("finished", 18)
    launch("--out-dir", run, "--epochs", 7)
    assert ending(run) == ("finished", 21)


def test_a_run_that_is_stopped_before_its_pace_is_known_goes_on_measuring(flags, run):
    train(*flags, "--train-minutes", 1, seconds=5, hooks=[signal_in(2)])
    assert ending(run) == ("preempted", 2)
    train("--out-dir", run, seconds=10)
    assert ending(run) == ("finished", 7)


def test_a_run_that_is_too_short_for_its_warm_up_ends_and_says_so(flags, run):
    job = launch(*flags, "--train-minutes", 1e-9, "--warmup-steps", 50, "--test-epochs", 9)
    assert ending(run) == ("finished", 3) and "inside its --warmup-steps 50" in job.err
    assert read_json(run / "results/eval/scores.json")["step"] == 3
