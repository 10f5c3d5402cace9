"""Reasons to stop early. This module imports no torch, so that signals are caught from a process's first moment."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import IntEnum
from pathlib import Path
from types import FrameType
from typing import Generic, TypeVar

PR_SET_PDEATHSIG = 1
SECONDS_TO_EXIT = 4.0
"""Time for the ranks to agree to stop, and for them and torchrun to exit, on a busy machine."""
SELF = Path("/proc/self")
T = TypeVar("T")


class Reason(IntEnum):
    """Why a job stops early. If ranks have different reasons, the largest wins."""

    NONE = 0
    TIME_LIMIT = 1
    PREEMPTION = 2
    INTERRUPT = 3
    STOP_FILE = 4

    @property
    def state(self) -> str:
        """A preempted run should be started again. A stopped one was ended by its user."""
        return "stopped" if self >= Reason.INTERRUPT else "preempted" if self else "finished"

    def __str__(self) -> str:
        return ("no reason", "the time limit", "a signal", "an interrupt", "the STOP file")[self]


SIGNALS = {
    signal.SIGTERM: Reason.PREEMPTION,
    signal.SIGUSR1: Reason.PREEMPTION,
    signal.SIGHUP: Reason.PREEMPTION,
    signal.SIGINT: Reason.INTERRUPT,
}


class Stopped(Exception):
    """Raised on every rank once they have agreed to stop."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


class StopSignal:
    """Whether this rank has been asked to stop: by a signal, the time limit or the STOP file."""

    def __init__(self, on_lost_rank: Callable[[str], None] | None = None) -> None:
        self.on_lost_rank = on_lost_rank
        """Ends the process when another node is lost. Without it, this rank waits until its exchange times out."""
        self.started = time.monotonic() - _age_of_torchrun()
        self.time_limit: float | None = None
        self.reserve = 0.0
        """Seconds that stopping will take. The time limit is brought forward by as much."""
        self.stop_file: Path | None = None
        self.signalled = Reason.NONE

    def catch_signals(self) -> None:
        for number in SIGNALS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # As under nohup.
                signal.signal(number, self._on_signal)

    def stop_catching(self) -> None:
        """For work that has nothing to save: from now on a signal ends the process, as does one already caught."""
        for number in SIGNALS:
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL)
        if self.signalled:
            signal.raise_signal(signal.SIGTERM)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        self.signalled = max(self.signalled, SIGNALS[signal.Signals(number)])

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def reason(self) -> Reason:
        if self.stop_file is not None and self.stop_file.exists():
            return Reason.STOP_FILE
        if not self.signalled and self.time_limit is not None and self.elapsed + self.reserve >= self.time_limit:
            return Reason.TIME_LIMIT
        return self.signalled


def _age_of_torchrun() -> float:
    """Seconds since the torchrun that started this worker began, if any: its start and restarts are wall time too."""
    parent = Path(f"/proc/{os.getppid()}")
    try:
        words = (parent / "cmdline").read_bytes().split(b"\0")
        if not any(word.rpartition(b"/")[2] in (b"torchrun", b"torch.distributed.run") for word in words[:4]):
            return 0.0
        ours, its = (int((each / "stat").read_bytes().rpartition(b")")[2].split()[19]) for each in (SELF, parent))
    except OSError:
        return 0.0
    return max(0, ours - its) / os.sysconf("SC_CLK_TCK")


def die_with_launcher() -> None:
    """A rank would otherwise go on running when torchrun dies."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()


def die_with_parent() -> None:
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)


class Background(threading.Thread, Generic[T]):
    """Runs `action` in a thread that, unlike an executor's, does not keep the process from exiting."""

    def __init__(self, action: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._action = action
        self._outcome: Future[T] = Future()
        self.start()

    def run(self) -> None:
        try:
            self._outcome.set_result(self._action())
        except BaseException as error:
            self._outcome.set_exception(error)

    def result(self) -> T:
        return self._outcome.result()
