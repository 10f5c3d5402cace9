"""`arcring.fit`: the program `arcring.train` as a function."""

import logging
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch.distributed as dist

from arcring.config.request import Request
from arcring.errors import UserError
from arcring.runtime.device import preserved_process
from arcring.runtime.failures import explain
from arcring.runtime.program import is_main_process
from arcring.runtime.stopping import SIGNALS, Background, Reason, StopSignal
from arcring.telemetry.console import configure_logging
from arcring.training.job import Result, run_job

SECONDS_BETWEEN_INTERRUPTS = 2.0
"""Two that come closer are one Ctrl-C: torchrun passes on what the terminal has already sent."""

_one_at_a_time = threading.Lock()  # The default process group and torch's settings belong to the whole process.


def fit(**settings: Any) -> Result:
    """Train or resume a run, and say how it ended. The keywords are the keys of a settings file, and `config`.

    Under torchrun, or in a process group, every rank must call it. Ctrl-C and SIGTERM save the run and return, so check
    the result's `state`. Raises `UserError` for what cannot be used, and `ArcringError` for a failure.
    """
    if isinstance(threading.current_thread(), Background):  # It would wait for the job that has called it.
        raise UserError(
            "arcring.fit was called by code that a job had imported or called, such as the module of its model_class. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    stop_signal = StopSignal()
    stop_signal.started = time.monotonic()  # The time limit is this call's, however old torchrun is.
    with _stop_on_signals(stop_signal):
        # In a thread of its own, the job neither sees nor changes the caller's grad mode, autocast or denormal mode.
        job = Background(lambda: _run(settings, stop_signal))
        while job.is_alive():
            job.join(0.1)  # Python runs signal handlers in between.
    return job.result()


def _run(settings: dict[str, Any], stop_signal: StopSignal) -> Result:
    with _one_at_a_time, preserved_process(), _console_logging():
        try:
            return run_job(Request.from_values(settings, "fit"), stop_signal)
        except Exception as error:
            if (known := explain(error)) is None:
                raise
            # The traceback would hold the model's memory, and keep open the sockets on which other ranks wait.
            traceback.clear_frames(error.__traceback__)
            if known is error:
                raise
            raise known from error


@contextmanager
def _stop_on_signals(stop_signal: StopSignal) -> Iterator[None]:
    """Only the main thread can catch signals. A second Ctrl-C raises, and leaves the job to stop in the background."""
    first_interrupt: float | None = None

    def on_interrupt(_number: int, _frame: FrameType | None) -> None:
        nonlocal first_interrupt
        stop_signal.signalled, first_interrupt = Reason.INTERRUPT, first_interrupt or time.monotonic()
        if time.monotonic() - first_interrupt > SECONDS_BETWEEN_INTERRUPTS:
            raise KeyboardInterrupt

    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    # None is a handler from outside Python, which could not be put back.
    catching = threading.current_thread() is threading.main_thread() and None not in handlers.values()
    try:
        if catching:
            stop_signal.catch_signals()
            signal.signal(signal.SIGINT, on_interrupt)
        yield
    except BaseException:
        stop_signal.signalled = Reason.INTERRUPT
        raise
    finally:
        for number, handler in handlers.items() if catching else ():
            signal.signal(number, handler)


@contextmanager
def _console_logging() -> Iterator[None]:
    """Print what the program prints, unless the caller has given the `arcring` logger a level or handlers."""
    package = logging.getLogger("arcring")
    handlers, level, propagate = package.handlers, package.level, package.propagate
    is_main = dist.get_rank() == 0 if dist.is_initialized() else is_main_process()
    before = threading.enumerate()
    configure_logging(is_main)
    started = [each for each in threading.enumerate() if each.name == "arcring-console" and each not in before]
    if is_main:
        package.setLevel(level or logging.INFO)
    if handlers:
        package.handlers, package.propagate = handlers, propagate
    try:
        yield
    finally:
        package.handlers, package.propagate = handlers, propagate
        package.setLevel(level)
        for thread in started:  # It ends once its handler is gone.
            thread.join()
