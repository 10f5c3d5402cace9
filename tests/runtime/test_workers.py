import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from arcring.errors import ArcringError
from arcring.runtime.workers import map_in_workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def pid_after(seconds):
    time.sleep(seconds)
    return os.getpid()


def pid_after_a_signal(number):
    os.kill(os.getpid(), number)
    return os.getpid()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_every_item_is_done_once_by_workers_that_outlast_the_jobs_signals_and_then_end():
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, 0]
    done, pids = zip(*map_in_workers(pid_after_a_signal, numbers, 2, lambda: None), strict=True)
    assert sorted(done) == sorted(numbers)
    assert len(set(pids)) == 2 and not any(map(is_running, pids))


def test_a_stop_ends_a_busy_worker_at_once():
    pids, start = [], time.monotonic()

    def check_cancel():
        if pids:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for _, pid in map_in_workers(pid_after, [0, 600], 1, check_cancel):
            pids.append(pid)
    assert time.monotonic() - start < 60 and not is_running(pids[0])


def test_a_dead_worker_is_an_error_and_not_a_hang():
    with pytest.raises(ArcringError, match="a worker process has died"):
        list(map_in_workers(pid_after_a_signal, [0, signal.SIGKILL, 0], 2, lambda: None))


def test_a_script_needs_no_main_guard_and_its_workers_die_with_it(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import pathlib, sys\n"
        "sys.path.append(pathlib.Path('lib'))\n"
        "from arcring.runtime.workers import map_in_workers\n"
        "from tests.runtime.test_workers import pid_after\n"
        "for _, pid in map_in_workers(pid_after, [0, 600], 1, lambda: None):\n"
        "    print(pid, flush=True)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment) as parent:
        pid = int(parent.stdout.readline())
        time.sleep(0.5)
        parent.kill()
    deadline = time.monotonic() + 10
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(pid)
