"""Real commands, kept on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from arcring.telemetry.records import read_records

ROOT = Path(__file__).parents[2]
ENV = os.environ | {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(command, log, **env):
    """A command in a process group of its own, which does not outlive the block. None unsets a variable."""
    with log.open("a") as file:
        env = {name: str(value) for name, value in (ENV | env).items() if value is not None}
        process = subprocess.Popen(list(map(str, command)), env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def process_states():
    """Each process's state and parent, by id."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            found[int(path.parent.name)] = state, int(parent)
    return found


def children(pid):
    return [child for child, (state, parent) in process_states().items() if parent == pid and state != "Z"]


def is_running(pid):
    return process_states().get(pid, "Z")[0] != "Z"


def last_step(run):
    return max((line["step"] for line in read_records(run / "metrics.jsonl")), default=0)
