"""However a run is told to stop, it loses no step and goes on bit for bit."""

import json
import os
import signal
import time
from functools import partial

import pytest

from arcring.runtime import rendezvous, stopping
from tests.runs.jobs import (
    MICRO_BATCH,
    Before,
    Job,
    allow_no_time_to_finish,
    assert_same_run,
    contents,
    ending,
    events,
    free_store,
    launch,
    lines,
    read_json,
    refused,
    saved_steps,
    signal_in,
    steps,
    tensors,
    wait_until,
    wrap,
)

DATA = "arcring.tasks.splits:Splits.load"
GENERATE = "arcring.models.decoder:SearchDecoder._finish"


def test_each_signal_to_one_rank_and_the_stop_file_lose_no_step(standard, unbroken_pair, run):
    flags = [*standard, "--save-every-steps", 0, "--save-freq", 0, "--out-dir", run]
    stops = [
        (signal_in(1, signal.SIGTERM, rank=1), "preempted", 1),
        (signal_in(1, signal.SIGINT, rank=0), "stopped", 2),
        (signal_in(2, signal.SIGUSR1, rank=1), "preempted", 4),
        (signal_in(1, signal.SIGHUP, rank=0), "preempted", 5),
        (Before(MICRO_BATCH, 1, (run / "STOP").touch), "stopped", 6),
    ]
    for hook, state, step in stops:
        job = launch(*flags, ranks=2, hooks=[hook])
        assert ending(run) == (state, step) and saved_steps(run)[-1] == step
        assert f"{state} by " in job.out and f"is saved in {run}" in job.out and not job.err
    assert not (run / "STOP").exists()
    launch(*flags, ranks=2)
    assert_same_run(run, unbroken_pair)
    assert events(run)[:4] == ["start", "preempted", "resume", "stopped"]


def test_an_epoch_long_accumulation_resumes_at_its_next_micro_batch(tiny, tmp_path, run):
    recipe = "--grad-accum epoch --epochs 2 --dropout 0.2 --optimizer normuon --ema-decay 0.9 --task-embedding"
    flags = [*tiny, *recipe.split(), "--optimizer-dtype", "bfloat16", "--out-dir"]
    launch(*flags, tmp_path / "unbroken", ranks=2)
    for micro_batches, step, cursor in [(2, 0, 8), (2, 1, 14)]:
        launch(*flags, run, ranks=2, hooks=[signal_in(micro_batches, rank=1)])
        assert ending(run) == ("preempted", step) and tensors(run, "grad.")
        assert read_json(run / "latest/arcring_state.json")["progress"]["cursor"] == cursor
    launch(*flags, run, ranks=2)
    assert_same_run(run, tmp_path / "unbroken")
    assert tensors(run, "ema.") and [line["examples"] for line in lines(run, "train")] == [10, 10]


def let_time_pass(seconds, _rank):
    """Each micro-batch puts this rank's clock forward, so that the machine's load decides nothing."""

    def accumulate(original, run, *args):
        run.stop_signal.started -= seconds
        run._batch_began -= seconds
        return original(run, *args)

    wrap(MICRO_BATCH, accumulate)


def test_the_time_limit_stops_before_a_micro_batch_that_would_overrun_it(standard, unbroken, run):
    launch(*standard, "--out-dir", run, "--time-limit", 3900, hooks=[partial(let_time_pass, 1000)])
    assert ending(run) == ("preempted", 3) and read_json(run / "status.json")["reason"] == "the time limit"
    launch("--out-dir", run, hooks=[partial(let_time_pass, 1000)])
    assert_same_run(run, unbroken)


def signal_and_hang():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3600)


def test_a_stop_in_start_up_does_not_wait_for_the_data(standard, run):
    launch(*standard, "--out-dir", run, ranks=2, hooks=[Before(DATA, 1, signal_and_hang, rank=1)])
    assert ending(run) == ("preempted", 0)
    (run / "STOP").touch()
    launch(*standard, "--out-dir", run)
    assert ending(run) == ("stopped", 0) and not (run / "STOP").exists()
    assert "saved" not in launch(*standard, "--out-dir", run, "--time-limit", 0.01).out
    assert ending(run) == ("preempted", 0) and saved_steps(run) == []


def test_a_stop_saves_the_last_finished_step_while_a_pass_never_ends(standard, run, tmp_path):
    """The model counts its forward passes in a buffer, so a save that took in the abandoned pass would differ."""
    own = ["--model-class", "tests.own_code:Everything", "--grad-accum", 2, "--batch-size", 2, "--optimizer", "muon"]
    flags = [*standard, *own, "--save-every-steps", 0, "--save-freq", 0, "--out-dir"]
    launch(*flags, tmp_path / "unbroken", ranks=2)
    hangs = [
        (Before("torch:Tensor.backward", 1, signal_and_hang, rank=0), 0, []),
        (Before("torch:Tensor.backward", 4, signal_and_hang, rank=1), 1, [1]),
        (Before("arcring.training.evaluation:validate", 1, signal_and_hang, rank=1), 3, [3]),
        (Before(GENERATE, 1, signal_and_hang, rank=0), 7, [7]),
    ]
    for hook, step, newest in hangs:
        job = launch(*flags, run, ranks=2, hooks=[allow_no_time_to_finish, hook])
        assert (ending(run), saved_steps(run)[-1:]) == (("preempted", step), newest) and not job.err
        assert (f"is saved in {run}" in job.out) == bool(newest) and not list(run.glob(".lock*"))
    launch(*flags, run, ranks=2)
    assert_same_run(run, tmp_path / "unbroken")


def be_impatient(_rank):
    rendezvous.SECONDS_FOR_LATE_RANKS = 0.1


def test_a_rank_that_never_starts_holds_the_others_only_until_a_signal_or_the_timeout(standard, run):
    hooks = [be_impatient, Before("arcring.training.job:join_world", 1, signal.raise_signal, (signal.SIGTERM,))]
    assert "before a signal" in launch(*standard, "--out-dir", run, ranks=2, absent=[1], hooks=hooks, status=1).err
    assert "--timeout" in launch(*standard, "--out-dir", run, "--timeout", 1, ranks=2, absent=[1], status=1).err


def test_ranks_meet_in_the_store_of_an_earlier_attempt_whatever_they_count_as_restarts(standard, run):
    store = free_store()
    launch(*standard, "--out-dir", run, ranks=2, store=store, hooks=[signal_in(1)])
    launch(*standard, "--out-dir", run, ranks=2, store=store, hooks=[signal_in(1), count_restarts_by_rank])
    assert ending(run) == ("preempted", 2)


def count_restarts_by_rank(rank):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)


def note_generation(path, _rank):
    def generate(original, decoder, rows, *args):
        original(decoder, rows, *args)
        with path.open("a") as file:
            file.write("." * len(rows))

    wrap(GENERATE, generate)


def test_a_stop_in_validation_or_evaluation_saves_and_no_answer_is_generated_twice(standard, unbroken, run, tmp_path):
    flags = [*standard, "--out-dir", run, "--save-every-steps", 0, "--save-freq", 0]
    stop, generated = (signal.raise_signal, (signal.SIGTERM,)), tmp_path / "generated"
    launch(*flags, hooks=[Before("arcring.training.evaluation:validate", 1, *stop)])
    assert (ending(run), saved_steps(run), steps(run, "validation")) == (("preempted", 3), [3], [])
    launch(*flags, hooks=[partial(note_generation, generated), Before(GENERATE, 2, *stop)])
    assert (ending(run), steps(run, "evaluation"), len(generated.read_text())) == (("preempted", 7), [], 3)
    launch(*flags, hooks=[partial(note_generation, generated)])
    assert len(generated.read_text()) == 3 * 2  # Tasks times views.
    assert_same_run(run, unbroken)
    assert sorted(contents(run / "results")) == ["eval/scores.json", "eval/submission.json"]


def test_a_second_job_is_kept_out_until_the_first_is_killed(standard, unbroken, run):
    with Job([*standard, "--out-dir", run], hooks=[Before(MICRO_BATCH, 4, time.sleep, (3600,))]) as first:
        wait_until(lambda: 3 in saved_steps(run), "a save")
        assert f"in use by process {first.ranks[0].pid}" in refused(*standard, "--out-dir", run, ranks=2)
        assert ending(run) == ("running", 0)
    assert list(run.glob(".lock*"))
    launch(*standard, "--out-dir", run)
    assert_same_run(run, unbroken)


def test_any_rank_can_stop_a_job_that_waits_for_the_lock_of_a_vanished_node(standard, finished):
    (finished / ".lock.0").write_text(json.dumps({"format": 1, "token": "x", "host": "gone", "pid": 1}))
    before = contents(finished)
    hook = Before("arcring.training.job:Job.train", 1, signal.raise_signal, (signal.SIGTERM,), rank=1)
    assert "waiting for the lock" in launch(*standard, "--out-dir", finished, ranks=2, hooks=[hook]).out
    assert contents(finished) == before


def ignore_hang_ups(_rank):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_a_run_under_nohup_ignores_a_hang_up(tiny, run):
    launch(*tiny, "--out-dir", run, "--steps", 2, hooks=[ignore_hang_ups, signal_in(1, signal.SIGHUP)])
    assert ending(run) == ("finished", 2)


@pytest.mark.parametrize("reason", list(stopping.Reason)[1:])
def test_only_a_stop_that_the_user_did_not_choose_asks_for_a_requeue(reason):
    assert reason.state == ("stopped" if reason.name in ("INTERRUPT", "STOP_FILE") else "preempted")
