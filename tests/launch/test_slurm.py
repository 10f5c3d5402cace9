"""launch/slurm.sbatch on a real Slurm of one node, which the test starts on loopback."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from arcring.telemetry.records import read_records
from tests.launch.commands import ENV, ROOT, free_port, last_step, started
from tests.runs.jobs import events, read_json, saved_steps, steps, tiny_flags, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
ReturnToService=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeHostname={host} NodeAddr={address} CPUs=1
PartitionName=all Nodes=localhost Default=YES
"""


def own_address():
    """Slurm's daemons can be bound only to the address of the host's name."""
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return ""


@pytest.fixture
def slurm():
    """A function that runs one of Slurm's commands against the private cluster."""
    if missing := [
        name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name, path=ENV["PATH"])
    ]:
        pytest.skip(f"{missing[0]} is absent: install Debian's slurmctld, slurmd, slurm-client and munge")
    if not (address := own_address()).startswith("127."):
        pytest.skip("this host's name does not resolve to loopback, so Slurm cannot be kept off the network")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))  # Short, for sockets.
        ports = {"controller_port": free_port(), "node_port": free_port()}
        names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
        (config := home / "slurm.conf").write_text(CONFIG.format(home=home, address=address, **names, **ports))
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(64))
        env = {name: value for name, value in ENV.items() if not name.startswith(("SLURM", "SBATCH"))}

        def command(*words, **more):
            variables = env | {"SLURM_CONF": str(config)} | more
            return subprocess.check_output(list(map(str, words)), env=variables, text=True, timeout=120).strip()

        files = {"socket": "munge", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        munged = ["munged", "--foreground", "--force", *(f"--{flag}={home / name}" for flag, name in files.items())]
        stack.enter_context(started(munged, home / "log"))
        wait_until((home / "munge").exists, "munged")
        for daemon in (["slurmctld", "-D", "-c"], ["slurmd", "-D", "-N", "localhost"]):
            stack.enter_context(started(daemon, home / "log", SLURM_CONF=config))
        try:
            wait_until(lambda: command("sinfo", "--noheader", "--format=%t") == "idle", "the node")
            yield command
        finally:
            print((home / "log").read_text())
            command("scancel", "--name=arcring")  # A job would outlive the daemons.
            wait_until(lambda: not command("squeue", "--noheader"), "the jobs' end")


def test_a_warned_job_saves_requeues_and_resumes_and_a_cancelled_one_stays_ended(slurm, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    script = [ROOT / "launch/slurm.sbatch", run, *tiny_flags(tmp_path)]
    options = ["--parsable", "--time=60", f"--output={log}", f"--chdir={tmp_path}"]
    job = slurm("sbatch", *options, *script, N_PROC="1", MASTER_PORT=str(free_port()))

    def state():
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def wait_for(condition, what):
        wait_until(lambda: condition() or (log.exists() and "state is failed" in log.read_text()), what)
        assert condition(), log.read_text()

    wait_for(lambda: last_step(run), "a step")
    # Slurm sends the warning itself once the limit is this near. It looks every 30 s, which the worker sleeps out.
    worker = read_json(run / ".lock.0")["pid"]
    os.kill(worker, signal.SIGSTOP)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=3")
    wait_for(lambda: "time is nearly up" in log.read_text(), "the warning")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGCONT)
    wait_for(lambda: "resume" in events(run), "the requeue")
    _, warned, resumed = read_records(run / "events.jsonl")
    assert warned["step"] == resumed["step"] > 0
    wait_for(lambda: last_step(run) > resumed["step"], "more steps")
    slurm("scancel", job)
    wait_for(lambda: state() == "CANCELLED", "the end")
    assert events(run) == ["start", "preempted", "resume", "preempted"], log.read_text()
    assert steps(run) == list(range(1, saved_steps(run)[-1] + 1))
