import json
import os
import shutil
import signal
import socket
import time
from contextlib import contextmanager

import pytest
import torch.distributed as dist

from arcring.checkpoint import Lease
from arcring.checkpoint import lease as lease_module
from arcring.errors import ArcringError, UserError
from tests.ranks import CONTEXT, run_ranks


def never():
    return False


def must_not_wait():
    raise AssertionError("the lease was not taken at once")


def hold(run_dir, pipe):
    lease = Lease(run_dir)
    pipe.send(lease.acquire(never))
    pipe.recv()
    try:
        pipe.send(lease.check())
    except ArcringError as error:
        lease.release()
        pipe.send(str(error))


@contextmanager
def holder(run_dir):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=hold, args=(run_dir, theirs))
    process.start()
    try:
        assert ours.poll(60) and ours.recv()
        yield process, ours
    finally:
        process.kill()
        process.join()


def take_and_release(run_dir, should_stop):
    lease = Lease(run_dir)
    assert lease.acquire(should_stop)
    lease.check()
    lease.release()
    assert not list(run_dir.iterdir())


def test_a_live_holder_is_named_and_a_dead_one_is_succeeded_at_once(tmp_path):
    run_dir = tmp_path / "run"
    with holder(run_dir) as (process, _):
        with pytest.raises(UserError, match=f"in use by process {process.pid} on {socket.gethostname()}"):
            Lease(run_dir).acquire(never)
        take_and_release(shutil.copytree(run_dir, tmp_path / "copy"), must_not_wait)
    take_and_release(run_dir, must_not_wait)


def test_a_frozen_holder_expires_and_finds_out_when_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setattr(lease_module, "EXPIRY_SECONDS", 0.5)
    with holder(tmp_path) as (process, pipe):
        os.kill(process.pid, signal.SIGSTOP)
        lease = Lease(tmp_path)
        assert not lease.acquire(lambda: True)
        assert lease.acquire(never)
        os.kill(process.pid, signal.SIGCONT)
        pipe.send("check")
        assert f"process {os.getpid()}" in pipe.recv()
        lease.check()
        lease.release()


@pytest.mark.parametrize("skew", [-86400, 86400])
def test_another_host_is_waited_for_whatever_its_clock_says(tmp_path, monkeypatch, skew):
    assert lease_module.EXPIRY_SECONDS < 60
    monkeypatch.setattr(lease_module, "EXPIRY_SECONDS", 0.3)
    lock = tmp_path / ".lock.3"
    lock.write_text(json.dumps({"token": "t", "host": "elsewhere", "machine": "elsewhere", "pid": 2**22 + 1}))
    os.utime(lock, (time.time() + skew,) * 2)
    started = time.monotonic()
    take_and_release(tmp_path, never)
    assert time.monotonic() - started > 0.3


def test_a_lock_file_cut_short_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lease_module, "HEARTBEAT_SECONDS", 0.05)
    (tmp_path / ".lock.0").touch()
    take_and_release(tmp_path, never)


def test_a_lock_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / ".lock.0").write_text('{"format": 2}')
    with pytest.raises(UserError, match="Upgrade arcring"):
        Lease(tmp_path).acquire(never)


def contend(run_dir):
    lease = Lease(run_dir)
    dist.barrier()
    try:
        won = lease.acquire(never)
    except UserError:
        won = False
    dist.barrier()
    if won:
        lease.check()
    return won


def test_one_of_several_successors_wins(tmp_path):
    with holder(tmp_path):
        pass
    assert sum(run_ranks(contend, 4, tmp_path)) == 1


def test_a_file_in_place_of_the_run_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--out-dir"):
        Lease(tmp_path / "file").acquire(never)
