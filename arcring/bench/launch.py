"""Starting the ranks of a benchmark, and ending them."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from arcring.config.settings import LaunchSettings, flag
from arcring.errors import UserError
from arcring.runtime.stopping import SIGNALS


def refuse_flags_of_runs(launch: LaunchSettings) -> None:
    for name in ("eval_only", "checkpoint", "dry_run", "profile", "time_limit"):
        if getattr(launch, name):
            remedy = "Name trained weights with --init-from." if name == "checkpoint" else "Leave it out."
            raise UserError(f"{flag(name)} works only with `arcring train`. {remedy}")


def restore_signals() -> None:
    """A measurement has nothing to save, so a signal ends it at once."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def run_on_ranks(arguments: Sequence[str], ranks: int) -> int:
    """Run `arcring ARGUMENTS` on ranks of this machine. Unlike torchrun, this returns a failed rank's exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    environment["TORCHELASTIC_RUN_ID"] = "bench"  # A rank that sees this dies with its launcher.
    processes = []
    for rank in range(ranks):
        names = {name: str(value) for name, value in (environment | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        processes.append(subprocess.Popen([sys.executable, "-m", "arcring", *arguments], env=os.environ | names))
    try:
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                status = next(filter(None, statuses), 0)
                return status if status >= 0 else 128 - status
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
