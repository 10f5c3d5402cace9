"""Processes that prepare batches change nothing, and never outlive their rank."""

import multiprocessing
import os
import signal

from tests.launch.commands import is_running
from tests.runs.jobs import MICRO_BATCH, Before, assert_same_run, ending, launch, wait_until


def signal_family(number, rank_too):
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, number)
    if rank_too:
        signal.raise_signal(number)


def name_workers_and_die(path):
    path.write_text(" ".join(str(worker.pid) for worker in multiprocessing.active_children()))
    signal.raise_signal(signal.SIGKILL)


def test_a_run_with_workers_that_are_signalled_too_is_the_same_run(standard, unbroken_pair, run):
    flags = [*standard, "--out-dir", run, "--data-workers"]
    job = launch(*flags, 2, ranks=2, hooks=[Before(MICRO_BATCH, 2, signal_family, (signal.SIGTERM, True))])
    assert ending(run) == ("preempted", 2) and not job.err
    launch(*flags, 3, ranks=2)
    assert_same_run(run, unbroken_pair)


def test_a_dead_worker_fails_the_run_with_a_message(tiny, run):
    kill = Before(MICRO_BATCH, 1, signal_family, (signal.SIGKILL, False))
    job = launch(*tiny, "--out-dir", run, "--data-workers", 1, hooks=[kill], status=1)
    assert "a data worker has died" in job.err and "Traceback" not in job.err
    assert ending(run)[0] == "failed"


def test_workers_end_when_their_rank_is_killed(tiny, run, tmp_path):
    die = Before(MICRO_BATCH, 1, name_workers_and_die, (tmp_path / "workers",))
    launch(*tiny, "--out-dir", run, "--data-workers", 2, hooks=[die], status=-signal.SIGKILL)
    workers = list(map(int, (tmp_path / "workers").read_text().split()))
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)), "the workers to end")
