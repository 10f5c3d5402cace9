"""Signals, error messages and exit status of every distributed command. Importing this does not import torch."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from arcring.errors import UserError
from arcring.runtime.failures import explain
from arcring.runtime.stopping import WORK_THREAD, StopSignal, die_with_parent

SECONDS_FOR_MAIN_TO_REPORT = 4.0


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _leads_node() -> bool:
    return int(os.environ.get("LOCAL_RANK", 0)) == 0


def run_program(body: Callable[[StopSignal], None]) -> None:
    """Run `body` with signals turned into stop requests, and report a known failure in one message for the job."""
    stop_signal = StopSignal(on_lost_rank=_exit_for_lost_rank)
    stop_signal.catch_signals()
    stop_signal.listen_in_all_threads()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # A rank would otherwise go on running when torchrun dies.
        die_with_parent()
    try:
        body(stop_signal)
    except SystemExit as exit_:  # The flag parser has printed its message, on rank 0.
        if not exit_.code:
            raise
        _another_reports(stop_signal)
        _tell_other_nodes("its flags cannot be read.")
        _exit(UserError.exit_status)
    except Exception as error:
        known = explain(error)
        if known is None:
            traceback.print_exc()
        elif not _another_reports(stop_signal):
            print(f"arcring: error: {known}", file=sys.stderr)
        _tell_other_nodes(str(known or repr(error)))
        _exit(known.exit_status if known else 1)
    if _has_abandoned_work():
        _exit(0)


def _tell_other_nodes(message: str) -> None:
    """torchrun ends this node's other ranks, but those of other nodes would wait for this one to start."""
    if os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ.get("WORLD_SIZE")):
        from arcring.runtime.rendezvous import has_tried_to_meet, report_failure

        if not has_tried_to_meet():
            report_failure(message)


def _exit_for_lost_rank(cause: str) -> None:
    """Called from another thread, while the main one is stuck in an exchange."""
    if _leads_node():
        print(f"arcring: error: lost another rank: {cause}. See its log; the same command resumes.", file=sys.stderr)
    _exit(1)


def _another_reports(stop_signal: StopSignal) -> bool:
    """Wait for rank 0 or this node's first rank to print the error and exit, which torchrun tells us by a signal."""
    deadline = time.monotonic() + SECONDS_FOR_MAIN_TO_REPORT * (1 if _leads_node() else 2)
    while not is_main_process() and time.monotonic() < deadline:
        if stop_signal.signalled:
            return True
        time.sleep(0.05)
    return False


def _has_abandoned_work() -> bool:
    threads = [thread for thread in threading.enumerate() if thread.name == WORK_THREAD]
    for thread in threads:
        thread.join(1)  # Abandoned work ends at once, unless it is inside a long call.
    return any(thread.is_alive() for thread in threads)


def _exit(status: int) -> NoReturn:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and not _has_abandoned_work():
        sys.exit(status)
    # A normal exit would join threads and groups that may be waiting for a rank that is gone, or still computing.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
