"""Reasons to stop early, and the watcher through which all ranks learn of a stop or of one rank's failure.

This module imports no torch, so that signals are caught from a process's first moment.
"""

import contextvars
import ctypes
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from arcring.errors import ArcringError, UserError
from arcring.runtime.failures import explain

if TYPE_CHECKING:
    from arcring.runtime.world import World

PR_SET_PDEATHSIG = 1
SECONDS_TO_EXIT = 4.0
"""Time for the ranks to agree to stop, and for them and torchrun to exit, on a busy machine."""
SECONDS_BETWEEN_ROUNDS = 0.5
SECONDS_TO_FINISH = 5.0
"""How long work may go on after a stop. The rest of the 30 seconds that torchrun allows is for the save."""
WORK_THREAD = "arcring-work"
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
        self._wakeups: int | None = None

    def catch_signals(self) -> None:
        for number in SIGNALS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # As under nohup.
                signal.signal(number, self._on_signal)

    def listen_in_all_threads(self) -> None:
        """Python runs handlers only once the main thread is free, but it writes each signal to this pipe at once."""
        self._wakeups, writer = os.pipe()
        for end in (self._wakeups, writer):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        self.signalled = max(self.signalled, SIGNALS[signal.Signals(number)])

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def reason(self, ahead: float = 0.0) -> Reason:
        """`ahead` is the number of seconds until the caller's next chance to stop."""
        if self._wakeups is not None:
            with suppress(BlockingIOError):
                for number in SIGNALS.keys() & os.read(self._wakeups, 256):
                    self._on_signal(number, None)
        if self.stop_file is not None and self.stop_file.exists():
            return Reason.STOP_FILE
        out_of_time = self.time_limit is not None and self.elapsed + ahead + self.reserve >= self.time_limit
        if out_of_time and not self.signalled:
            return Reason.TIME_LIMIT
        return self.signalled


def _age_of_torchrun() -> float:
    """Seconds from the start of torchrun to that of this rank, which count towards the time limit. Else 0."""
    parent = Path(f"/proc/{os.getppid()}")
    try:
        words = (parent / "cmdline").read_bytes().split(b"\0")
        if not any(word.rpartition(b"/")[2] in (b"torchrun", b"torch.distributed.run") for word in words[:4]):
            return 0.0
        ours, its = (int((each / "stat").read_bytes().rpartition(b")")[2].split()[19]) for each in (SELF, parent))
    except OSError:
        return 0.0
    return max(0, ours - its) / os.sysconf("SC_CLK_TCK")


def die_with_parent() -> None:
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # It died just before that call.
            os.kill(os.getpid(), signal.SIGKILL)


class Background(threading.Thread, Generic[T]):
    """Runs `action` in a thread that, unlike an executor's, does not keep the process from exiting."""

    def __init__(self, action: Callable[[], T], name: str | None = None) -> None:
        super().__init__(name=name, daemon=True)
        self._action = action
        self._variables = contextvars.copy_context()  # torch keeps the compiler's settings in context variables.
        self._outcome: Future[T] = Future()
        self.start()

    def run(self) -> None:
        try:
            self._outcome.set_result(self._variables.run(self._action))
        except BaseException as error:
            self._outcome.set_exception(error)

    def result(self) -> T:
        return self._outcome.result()


class Watcher:
    """Watches one piece of work from another thread, so that no long computation or exchange hides a stop or a failure.

    Twice a second the ranks' watchers exchange their state over `world.control`, which the work must not use. If the
    work fails on one rank, it is abandoned on the others and all raise. After a stop it has `grace` seconds to end by
    itself, and is then abandoned too. Abandoned work gets an exception at its next line of Python, as after Ctrl-C.
    """

    def __init__(
        self,
        world: "World",
        stop_signal: StopSignal | None,
        report: Callable[[int], None] = lambda done: None,
        grace: float | None = None,
    ) -> None:
        self.world, self.stop_signal, self._report = world, stop_signal or StopSignal(), report
        self._grace = SECONDS_TO_FINISH if grace is None else grace
        self.done = 0
        """This rank's finished units of work. `report` gets their sum over the ranks after each round."""
        self.reason = Reason.NONE
        """The reason to stop that the ranks have agreed on so far."""
        self.abandoned = False
        self.thread: threading.Thread | None = None
        self._result: object = None
        self._error: BaseException | None = None
        self._report_error: BaseException | None = None
        self._ended, self._is_last_round, self._has_stopped = threading.Event(), False, False
        self._worker: int | None = None
        self._worker_lock = threading.Lock()
        self._section_lock, self._passed_sections, self._open_sections = threading.RLock(), 0, 0

    def run(self, work: Callable[[], T]) -> T:
        """Collective. Do `work` in this thread. All ranks return their results, or all raise."""
        self._tell(0)
        watching = Background(self._watch)
        self._do(work)
        watching.join()
        return cast(T, watching.result())

    def run_in_thread(self, work: Callable[[], T], rescue: Callable[[], None] = lambda: None) -> T:
        """Like `run`, but `work` gets a new thread, so this one can raise while `work` is inside a long call.

        If a stop abandons the work, all ranks first call `rescue`, while none is in an `uninterrupted` section.
        """

        def prepared() -> T:
            self.world.prepare_thread()
            return work()

        self.thread = Background(lambda: self._do(prepared), WORK_THREAD)
        try:
            return cast(T, self._watch(rescue))
        finally:
            if self._ended.is_set():
                self.thread.join()

    def check_cancel(self) -> None:
        """Raise `Stopped` on this rank alone. That is safe only in work that does not communicate."""
        if reason := self.reason or self.stop_signal.reason():
            raise Stopped(reason)

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """A stop abandons the work only once all ranks have passed the same number of these sections."""
        with self._section_lock:
            if self.abandoned:
                raise SystemExit
            self._open_sections += 1
            yield  # A section that raises stays open, so that what it has half changed is never rescued.
            self._open_sections -= 1
            self._passed_sections += 1

    def _do(self, work: Callable[[], object]) -> None:
        try:
            try:
                self._worker = threading.get_ident()
                self._result = None if self.abandoned else work()
            finally:
                with self._worker_lock:
                    self._worker = None
        except BaseException as error:
            self._error = error
        self._ended.set()

    def _watch(self, rescue: Callable[[], None] = lambda: None) -> object:
        deadline, complete = math.inf, False
        while not complete:
            with ExitStack() as stack:
                try:
                    self._ended.wait(SECONDS_BETWEEN_ROUNDS)
                    # Holding the lock keeps the work out of its next section until the round is over.
                    if paused := time.monotonic() >= deadline and self._section_lock.acquire(blocking=False):
                        stack.callback(self._section_lock.release)
                    complete = self._round(paused and not self._open_sections, rescue)
                except BaseException:
                    self._abandon()
                    raise
            if self.reason:
                # The time limit has been brought forward only by the time to save and exit, so it allows less.
                grace = min(self._grace, 1.0) if self.reason == Reason.TIME_LIMIT else self._grace
                deadline = min(deadline, time.monotonic() + grace)
        if self._has_stopped:
            raise Stopped(self.reason)
        return self._result

    def _round(self, paused: bool, rescue: Callable[[], None]) -> bool:
        """Returns whether the work has ended on all ranks. Every rank sees the same numbers, and so acts alike."""
        ended = self._ended.is_set()
        error = self._report_error or (self._error if ended else None)
        stop = error.reason if isinstance(error, Stopped) else Reason.NONE
        ours = [ended, error is not None and not stop, stop, self.stop_signal.reason(), self.done]
        ours.append(self._passed_sections if paused else -1)
        all_ended, failed, stops, reasons, done, sections = self.world.gather_numbers(ours)
        if any(failed):
            self._raise_failure(None if stop else error)
        self.reason = Reason(max(self.reason, *stops, *reasons))
        self._has_stopped = any(stops)
        if self._is_last_round:
            return True
        self._tell(sum(done))
        self._is_last_round = all(all_ended)  # One more round follows, in case that last report has raised.
        if not self._is_last_round and min(sections) == max(sections) >= 0:
            rescue()
            raise Stopped(self.reason)
        return False

    def _tell(self, done: int) -> None:
        try:
            self._report(done)
        except BaseException as error:
            self._report_error = error

    def _raise_failure(self, ours: BaseException | None) -> None:
        """A rank raises its own error, with its traceback, or else the first of the others'."""
        errors = self.world.gather(None if ours is None else _for_other_ranks(ours, self.world.rank))
        if isinstance(ours, OSError):
            raise errors[self.world.rank] or ours from ours
        raise next(error for error in (ours, *errors) if error is not None)

    def _abandon(self) -> None:
        self.abandoned = True
        with self._worker_lock:
            if self._worker is not None:  # `except Exception` does not catch SystemExit, and it prints nothing.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._worker), ctypes.py_object(SystemExit))


def _for_other_ranks(error: BaseException, rank: int) -> ArcringError:
    known = explain(error) or ArcringError(f"rank {rank} failed with {error!r}. Its traceback says where.")
    try:
        pickle.dumps(known)
    except Exception:  # A user's subclass may be local to a function.
        return (UserError if isinstance(known, UserError) else ArcringError)(str(known))
    return known
