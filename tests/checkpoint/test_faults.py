"""A crash or a full disk at each operation that a save makes on the file system."""

import errno
import itertools
import os
import resource
import shutil
import stat
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from arcring.checkpoint import Lease, open_checkpoint, recover, writing
from arcring.errors import ArcringError
from tests.checkpoint.states import assert_holds, folder, make_saver, numbers, one_rank, save, save_steps, sharded_state
from tests.ranks import run_ranks

LINKS = ("latest", "AtomicDirectory.latest_checkpoint", "best")
CHANGES = ("os.mkdir", "os.rename", "os.symlink", "os.remove", "os.rmdir")


class Saboteur:
    """Calls `action` before the n-th change that this process makes to the file system, once armed."""

    def __init__(self):
        self.action, self.left = None, 0
        sys.addaudithook(self._audit)
        self._fsync, os.fsync = os.fsync, self._flush

    def arm(self, n, action):
        self.left, self.action = n, action

    def _audit(self, event, arguments):
        if event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT):
            self._count()

    def _flush(self, descriptor):
        if self.action and self.left == 0 and stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)  # What was not flushed may be lost.
        self._count()
        self._fsync(descriptor)

    def _count(self):
        self.left -= 1
        if self.action and self.left < 0:
            action, self.action = self.action, None
            action()


def copy_of(template, name):
    run_dir = shutil.copytree(template, template.with_name(name), symlinks=True)
    recover(run_dir)
    return run_dir


def assert_links_are_sound(run_dir):
    for name in LINKS:
        checkpoint = open_checkpoint(run_dir / (run_dir / name).readlink())
        assert checkpoint.path.parent == run_dir
        assert_holds(checkpoint, checkpoint.step)


def assert_resumes(run_dir):
    """The save of step 2 was cut short. It counts if its folder got its name. Returns the step resumed from."""
    assert_links_are_sound(run_dir)
    step = 2 if "1_force" in numbers(run_dir) else 1
    assert_holds(recover(run_dir), step)
    assert [open_checkpoint(run_dir / name).step for name in LINKS] == [step] * 3
    assert not [*run_dir.glob("*.tmp"), *run_dir.glob("damaged*")]
    save_steps(run_dir, [3], best=[3], keep_last=1)
    assert numbers(run_dir) == [f"{step}_force"]
    return step


def crash_in_a_save(run_dir, victim, n):
    def crash():
        (run_dir.parent / f"{run_dir.name}.crashed").touch()
        os._exit(9)

    saver, saboteur = make_saver(run_dir, keep_last=1), Saboteur()
    if dist.get_rank() == victim:
        saboteur.arm(n, crash)
    save(saver, 2, best=True)
    saver.wait()
    saboteur.arm(0, None)


@pytest.mark.parametrize(("victim", "outcomes"), [(0, {1, 2}), (1, {1})])
def test_a_crash_at_any_stage_leaves_sound_links_and_a_run_that_resumes(tmp_path, victim, outcomes):
    save_steps(tmp_path / "template", [1], best=[1])
    resumed = []
    for n in itertools.count():
        run_dir = copy_of(tmp_path / "template", f"run{n}")
        try:
            run_ranks(crash_in_a_save, 2, run_dir, victim, n, timeout=60)
            break
        except AssertionError:
            if not (tmp_path / f"run{n}.crashed").exists():
                raise
        resumed.append(assert_resumes(run_dir))
    assert resumed == sorted(resumed) and set(resumed) == outcomes
    assert len(resumed) >= (20 if victim == 0 else 3)


def fill_the_disk_at_each_stage(template, victim):
    def refuse():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    saboteur, messages = Saboteur(), []
    for n in itertools.count():
        run_dir = copy_of(template, f"run{n}") if dist.get_rank() == 0 else template.with_name(f"run{n}")
        saver = make_saver(run_dir, keep_last=1)
        if dist.get_rank() == victim:
            saboteur.arm(n, refuse)
        save(saver, 2, best=True)
        try:
            saver.close()
            messages.append(None)
        except ArcringError as error:
            messages.append(str(error))
        unspent = [saboteur.action is not None]
        saboteur.arm(0, None)
        dist.broadcast_object_list(unspent, victim)
        if unspent[0]:
            return messages[:-1]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_full_disk_at_any_stage_is_the_same_error_on_every_rank(tmp_path, victim):
    save_steps(tmp_path / "template", [1], best=[1])
    messages, others = run_ranks(fill_the_disk_at_each_stage, 2, tmp_path / "template", victim, timeout=60)
    assert messages == others and sum(map(bool, messages)) >= (15 if victim == 0 else 2)
    for n, message in enumerate(messages):
        assert not list((tmp_path / f"run{n}").glob(".saving*"))
        step = assert_resumes(tmp_path / f"run{n}")
        assert f"No space left on device on rank {victim}" in message if message else step == 2


def save_beyond_the_file_size_limit(run_dir):
    """The kernel refuses a write in the middle of a file, as on a full disk. Then there is room again."""
    saver, messages = make_saver(run_dir, background=False), []
    tensors = sharded_state(1) | {"large": torch.ones(100_000)}
    for limit in (100, 5000, 200_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(ArcringError) as caught:
            save(saver, 1, tensors=tensors)
        messages.append(str(caught.value))
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    save(saver, 2)
    return messages


def test_a_write_that_fails_part_way_names_its_cause(tmp_path):
    messages, others = run_ranks(save_beyond_the_file_size_limit, 2, tmp_path)
    assert messages == others and all("File too large on rank 0" in message for message in messages), messages
    assert_holds(recover(tmp_path), 2)


def save_a_tensor_on_one_rank_only(run_dir):
    saver = make_saver(run_dir, background=False)
    save(saver, 1)
    with pytest.raises(ArcringError, match="different tensors"):
        save(saver, 2, tensors=sharded_state(2) | ({"extra": torch.ones(1)} if dist.get_rank() else {}))
    save(saver, 3)


def test_ranks_that_save_different_tensors_get_an_error(tmp_path):
    run_ranks(save_a_tensor_on_one_rank_only, 2, tmp_path)
    assert numbers(tmp_path) == ["0", "1"]
    assert_holds(recover(tmp_path), 3)


def test_a_job_that_lost_its_lease_neither_publishes_nor_prunes(tmp_path):
    save_steps(tmp_path, [0, 1])
    lease, successor = Lease(tmp_path), Lease(tmp_path)
    lease.acquire(lambda: False)
    next(tmp_path.glob(".lock.*")).unlink()
    successor.acquire(lambda: False)
    with one_rank():
        saver = make_saver(tmp_path, lease, keep_last=1)
        save(saver, 2)
        deadline = time.monotonic() + 30
        while not saver.failed:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        with pytest.raises(ArcringError, match="took it over"):
            save(saver, 3)
        saver.close()
    lease.release()
    successor.check()
    successor.release()
    assert numbers(tmp_path) == ["0", "1"] and not list(tmp_path.glob(".*"))


def save_to_a_folder_each(root):
    writing.LAG_SECONDS = 0.1
    saver = make_saver(root / str(dist.get_rank()), background=False)
    with pytest.raises(ArcringError, match="all nodes share"):
        save(saver, 1)


def test_a_run_folder_that_nodes_do_not_share_is_found_out(tmp_path):
    run_ranks(save_to_a_folder_each, 2, tmp_path)
    assert not folder(tmp_path / "0", 0).exists()


def save_without_rank_1(run_dir):
    saver = make_saver(run_dir, timeout=timedelta(seconds=2))
    if dist.get_rank() == 0:
        with pytest.raises(ArcringError, match="did not answer"):
            saver.save({}, {}, step=1, epoch=0)
            saver.wait()
    dist.barrier()


def test_a_rank_that_never_saves_ends_the_wait_at_the_timeout(tmp_path):
    run_ranks(save_without_rank_1, 2, tmp_path)
    assert not list(tmp_path.iterdir())
