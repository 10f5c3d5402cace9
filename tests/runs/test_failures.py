"""A failure ends every rank promptly, says why, and leaves a run that resumes."""

import errno
import math
import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from arcring import UserError
from tests.runs.jobs import (
    MICRO_BATCH,
    Before,
    Job,
    assert_same_run,
    assert_same_tensors,
    ending,
    launch,
    lines,
    read_json,
    saved_steps,
    signal_in,
    tensors,
    wait_until,
    wrap,
)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    "hook",
    [
        Before("arcring.checkpoint.writing:flush_file", 3, fill_the_disk, rank=1),
        Before("arcring.telemetry.records:_append", 7, fill_the_disk),
        Before("arcring.training.evaluation:write_outputs", 1, fill_the_disk),
    ],
    ids=["checkpoint", "log", "results"],
)
def test_a_full_disk_ends_all_ranks_and_the_run_resumes(standard, unbroken_pair, run, hook):
    job = launch(*standard, "--out-dir", run, ranks=2, hooks=[hook], status=1)
    assert job.err.count("arcring: error") == 1 and "No space left" in job.err
    assert ending(run)[0] == "failed" and "No space left" in read_json(run / "status.json")["error"]
    assert saved_steps(run)[:2] == [1, 2]
    launch(*standard, "--out-dir", run, ranks=2)
    assert_same_run(run, unbroken_pair)


def refuse():
    raise UserError("my loss cannot use this batch")


def test_a_user_error_on_one_rank_reaches_the_console_and_the_status(standard, run):
    job = launch(
        *standard, "--out-dir", run, ranks=3, hooks=[Before("torch:Tensor.backward", 3, refuse, rank=1)], status=2
    )
    assert job.err == "arcring: error: my loss cannot use this batch\n"
    assert ending(run) == ("failed", 2) and read_json(run / "status.json")["error"] == "my loss cannot use this batch"


def poison(micro_batches, victim, rank):
    """Put a NaN into one rank's shard of the gradient."""
    calls = 0

    def accumulate(original, run, *args):
        nonlocal calls
        original(run, *args)
        calls += 1
        if rank == victim and calls in micro_batches:
            run.trainer.optimizer.gradients()[0].view(-1)[0] = math.nan

    wrap(MICRO_BATCH, accumulate)


def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(standard, run):
    flags = [*standard, "--out-dir", run, "--max-bad-steps", 2, "--ema-decay", 0.9, "--test-epochs", 0]
    job = launch(*flags, ranks=2, hooks=[partial(poison, (2, 7), 1)])
    assert [line["step"] for line in lines(run, "train") if line["skipped"]] == [2, 7] and "skipped step 2" in job.err
    assert saved_steps(run) == [1, 3, 4, 5, 6, 7]
    assert_same_tensors(tensors(run), tensors(run / "AtomicDirectory_checkpoint_4"))
    assert all(tensor.isfinite().all() for tensor in tensors(run).values())


def test_a_run_that_has_skipped_a_step_resumes_bit_for_bit(tiny, run, tmp_path):
    flags, skip = [*tiny, "--steps", 5, "--ema-decay", 0.9, "--out-dir"], partial(poison, (2,), 0)
    launch(*flags, tmp_path / "unbroken", hooks=[skip])
    launch(*flags, run, hooks=[skip, signal_in(3)])
    assert [line["skipped"] for line in lines(run, "train")] == [False, True, False]
    launch(*flags, run)
    assert_same_run(run, tmp_path / "unbroken")


def test_several_bad_steps_in_a_row_fail_the_run_and_are_not_saved(standard, unbroken, run):
    job = launch(*standard, "--out-dir", run, "--max-bad-steps", 3, hooks=[partial(poison, (3, 4, 5), 0)], status=1)
    assert "not finite in 3 steps in a row" in job.err
    assert ending(run) == ("failed", 5) and saved_steps(run) == [1, 2]
    launch(*standard, "--out-dir", run)
    assert_same_run(run, unbroken)


def test_a_stop_does_not_save_a_poisoned_accumulation(tiny, run):
    flags = [*tiny, "--out-dir", run, "--grad-accum", "epoch", "--epochs", 2]
    launch(*flags, hooks=[partial(poison, (4,), 0), signal_in(5)])
    assert ending(run) == ("preempted", 1) and not tensors(run, "grad.")
    launch(*flags)
    assert [(line["skipped"], line["examples"]) for line in lines(run, "train")] == [(False, 10)] * 2


def test_weights_that_overflow_are_not_saved(standard, run):
    assert "--lr" in launch(*standard, "--out-dir", run, "--lr", 1e38, status=1).err
    assert ending(run)[0] == "failed" and saved_steps(run) == []


def test_a_dead_rank_ends_the_job_without_waiting_for_the_timeout(standard, run):
    job = launch(*standard, "--out-dir", run, ranks=2, hooks=[signal_in(3, signal.SIGKILL, rank=1)], status=None)
    assert job.statuses == [1, -signal.SIGKILL] and "died" in job.err and ending(run)[0] == "failed"


def shorten_timeouts():
    """From here on only: on a busy machine, ranks may need more than a second to start."""
    for group in dist.distributed_c10d._world.pg_map:
        assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=123)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)


def test_a_hung_rank_ends_the_job_after_the_timeout(standard, run):
    hooks = [Before(MICRO_BATCH, 3, time.sleep, (3600,), rank=1), Before(MICRO_BATCH, 3, shorten_timeouts)]
    with Job([*standard, "--out-dir", run, "--timeout", 123], 2, hooks) as job:
        started = time.monotonic()
        wait_until(lambda: not job.ranks[0].is_alive(), "rank 0 to give up")
    assert time.monotonic() - started < 123
    assert job.ranks[0].exitcode == 1 and "--timeout" in job.err and "Traceback" not in job.err
    assert ending(run) == ("failed", 2)


def test_a_timeout_that_means_never_works(tiny, run):
    launch(*tiny, "--out-dir", run, "--steps", 1, "--timeout", 1e18, ranks=2)
    assert ending(run) == ("finished", 1)


def run_out_of_memory():
    raise torch.OutOfMemoryError("tried to allocate 1 PiB")


def test_running_out_of_memory_in_start_up_is_a_failure_with_a_remedy(standard, finished):
    hook = Before("arcring.training.trainer:parallelize", 1, run_out_of_memory)
    assert "--token-budget" in launch(*standard, "--out-dir", finished, "--steps", 9, hooks=[hook], status=1).err
    assert ending(finished) == ("failed", 7)


def test_a_failure_in_the_final_evaluation_does_not_cut_short_the_final_save(tiny, run):
    slow_disk = Before("arcring.checkpoint.writing:flush_file", 1, time.sleep, (1,))
    hooks = [slow_disk, Before("arcring.inference.runner:Runner.run", 1, run_out_of_memory)]
    launch(*tiny, "--out-dir", run, "--steps", 2, "--test-epochs", 9, hooks=hooks, status=1)
    assert ending(run) == ("failed", 2) and saved_steps(run) == [2]
